"""The weights inside the package, and the datasets that they were trained on."""

from pathlib import Path
from typing import Any

from ..utils.values import normalize_name
from .description import Description
from .family import default_cfg

SAMPLE_NAME = "Fashion-MNIST sample"
CLASS_NAMES = {
    "mnist": list("0123456789"),
    "fashion-mnist": [
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ],
    "cifar10": ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"],
}
"""In the order of each dataset's own labels."""


def pretrained_cfg(name: str, dataset: str, eps: float, **entries: Any) -> dict[str, dict[str, Any]]:
    """For `generate_default_cfgs`. An architecture's first name is what `pretrained=True` loads without a tag."""
    size = (3, 32, 32) if dataset == "cifar10" else (1, 28, 28)
    description = Description(input_size=size, label_names=CLASS_NAMES[dataset], eps=eps, dataset=dataset)
    file = Path(__file__).parent / "weights" / f"{name}.safetensors"
    return {name: default_cfg(size, file=str(file), license="mit", **entries) | description.as_pretrained_cfg()}


def is_trained_on_fashion_mnist(description: Description) -> bool:
    """Whether a model may meet the packaged Fashion-MNIST images unasked. Others only share their shape."""
    return normalize_name(description.dataset or "").startswith("fashionmnist")
