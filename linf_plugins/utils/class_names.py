"""The class names of the standard datasets, and when two lists of classes agree."""

import re
import unicodedata
from collections.abc import Sequence

CLASS_NAMES = {
    "mnist": list("0123456789"),
    "fashion-mnist": [
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ],
    "cifar10": ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"],
}
"""The class names of each dataset, in the order of its labels."""


def class_key(name: str) -> str:
    """Return a key that is equal for two spellings of one class name, such as `T-shirt/top` and `t_shirt_top`.

    Case and the separators between words are ignored. Signs and symbols are kept, as in `HER2+`, `C#` and `1.5`.
    """
    key = re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()
    key = re.sub(r"(?<=[^\W\d])(, | - |[-/,.'])(?=[^\W\d])|(?<=[^\W\d])-(?=\d)|(?<=\d)-(?=[^\W\d])", "", key)
    return re.sub(r"(?<!\d) | (?!\d)", "", key)


def are_indices(names: Sequence[str] | None) -> bool:
    """Return True if there are no names, or if they only repeat the class indices."""
    return not names or list(names) == [str(n) for n in range(len(names))]


def has_standard_order(names: Sequence[str] | None) -> bool:
    """Return True if integer labels can only mean these classes in this order."""
    return are_indices(names) or list(names or ()) in CLASS_NAMES.values()
