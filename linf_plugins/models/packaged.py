"""The weights inside the package: where they are, and what each tag was trained for."""

from pathlib import Path
from typing import Any

from .family import default_cfg

FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_DIGITS = tuple("0123456789")
_CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")

TAG_RADII = {"e01_fmnist": 0.1, "e01_fmnist_cpu": 0.1, "e03_mnist": 0.3, "e8_cifar10": 8 / 255}
"""The radius that each tag's weights were trained to certify."""
TAG_CLASSES = {
    "e01_fmnist": FASHION_CLASSES,
    "e01_fmnist_cpu": FASHION_CLASSES,
    "e03_mnist": _DIGITS,
    "e8_cifar10": _CIFAR_CLASSES,
}


def packaged_cfgs(input_size: tuple[int, int, int], *names: str, **entries: Any) -> dict[str, dict[str, Any]]:
    """For `generate_default_cfgs`. An architecture's first name is what `pretrained=True` loads without a tag."""
    folder = Path(__file__).parent / "weights"
    return {
        name: default_cfg(input_size, file=str(folder / f"{name}.safetensors"), license="mit", **entries)
        for name in names
    }
