"""The weights that ship inside the package, and the datasets that they were trained on.

To add a tag, put `ARCHITECTURE.TAG.safetensors` in `weights/` and add a line to `PACKAGED_WEIGHTS`. If the file was
written by `write_model` or `write_weights`, the tag is built with the `model_args` that the file records. The tag
counts as trained on its dataset's whole training split, whose record `tests/models/write_packaged_records.py` writes.
"""

import json
from functools import cache
from typing import NamedTuple

from ..utils.class_names import CLASS_NAMES
from ..utils.values import normalize_name
from .description import Description, Json
from .family import WEIGHTS_FOLDER, default_cfg, member_layer_names

SAMPLE_NAME = "Fashion-MNIST sample"
PACKAGED_RECORDS = {
    "mnist": ["mnist"],
    "fashion-mnist": ["fashion-mnist", "fashion-mnist-sample"],
    "cifar10": ["cifar10"],
    "tiny-imagenet": ["tiny-imagenet"],
}
"""The entries in the training record of each dataset. A tag holds only their names, so that importing reads no file."""
_INPUT_SIZES = {
    "mnist": (1, 28, 28),
    "fashion-mnist": (1, 28, 28),
    "cifar10": (3, 32, 32),
    "tiny-imagenet": (3, 64, 64),
}


class PackagedWeights(NamedTuple):
    """What a packaged tag was trained for. `members` is the size of an ensemble."""

    dataset: str
    eps: float
    members: int = 0


PACKAGED_WEIGHTS = {
    "linf_dist_tiny.e01_fmnist": PackagedWeights("fashion-mnist", 0.1),
    "linf_dist_mini.e01_fmnist_cpu": PackagedWeights("fashion-mnist", 0.1),
    "linf_dist_mini.e03_mnist": PackagedWeights("mnist", 0.3),
    "linf_dist_little.e8_cifar10": PackagedWeights("cifar10", 8 / 255),
    "linf_ensemble_mini.e01_fmnist": PackagedWeights("fashion-mnist", 0.1, members=4),
    "linf_ensemble5_mini.e01_fmnist_median": PackagedWeights("fashion-mnist", 0.1, members=5),
    "linf_ensemble7_mini.e03_mnist_median": PackagedWeights("mnist", 0.3, members=7),
    "linf_ensemble3_little.e8_cifar10_median": PackagedWeights("cifar10", 8 / 255, members=3),
    "linf_ensemble.e03_mnist": PackagedWeights("mnist", 0.3, members=9),
    "linf_ensemble.e01_fmnist": PackagedWeights("fashion-mnist", 0.1, members=13),
    "linf_pruned.e1_tinyimagenet": PackagedWeights("tiny-imagenet", 1 / 255),
    "linf_ensemble.e8_cifar10": PackagedWeights("cifar10", 8 / 255, members=5),
}
"""Add new tags at the end: an architecture's first tag is the one that `pretrained=True` loads by default."""


def _packaged_cfg(name: str, weights: PackagedWeights) -> Json:
    size = _INPUT_SIZES[weights.dataset]
    names = CLASS_NAMES[weights.dataset]
    record = [{"method": "packaged", "name": entry} for entry in PACKAGED_RECORDS[weights.dataset]]
    description = Description(
        input_size=size, label_names=names, eps=weights.eps, dataset=weights.dataset, training_data=record
    )
    file = WEIGHTS_FOLDER / f"{name}.safetensors"
    config = default_cfg(size, file=str(file), num_classes=len(names), license="mit")
    if weights.members:
        config |= member_layer_names(weights.members)
    return config | description.as_pretrained_cfg()


def packaged_cfgs() -> dict[str, Json]:
    """Return the `pretrained_cfg` of every packaged tag, for `generate_default_cfgs`.

    timm looks up only the architectures that a module registers, so every module can include all of the tags.
    """
    return {name: _packaged_cfg(name, weights) for name, weights in PACKAGED_WEIGHTS.items()}


@cache
def read_packaged_record(name: str) -> Json:
    """Return the entry of a training record that ships with the package under this name."""
    if not any(name in entries for entries in PACKAGED_RECORDS.values()):
        raise ValueError(f"the package has no record of {name!r}")
    return json.loads((WEIGHTS_FOLDER / f"{name}.json").read_text())


def is_trained_on_fashion_mnist(description: Description) -> bool:
    """Return True if the model was trained on Fashion-MNIST, so the bundled sample is a valid default."""
    return normalize_name(description.dataset or "").startswith("fashionmnist")
