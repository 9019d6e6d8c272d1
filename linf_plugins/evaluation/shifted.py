"""The named test sets of the pyramid paper's table, and how each is read and scored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..data import corruptions
from ..data.readers.imagenet_variants import CLASSES, read_objectnet, read_real
from ..loading import LoadedModel
from ..utils.errors import UsageError
from .evaluator import Evaluator, ModelOnData

Score = dict[str, Any]
"""A `score` in percent, and the number of `images` if each counts once."""
Measurement = Callable[[], Score]


class _LargestOfEach(nn.Module):
    """A logit for each group of classes."""

    def __init__(self, module: nn.Module, groups: list[list[int]]) -> None:
        super().__init__()
        self.module, self.groups = module, groups

    def forward(self, x: Tensor) -> Tensor:
        logits = self.module(x)
        return torch.stack([logits[:, group].amax(1) for group in self.groups], 1)


def _accuracy(evaluator: Evaluator, pair: ModelOnData) -> Measurement:
    def measure() -> Score:
        results = evaluator.accuracy(pair, pair.split.dataset)
        masked = {"masked_logits": True} if pair.classes != pair.loaded.num_classes else {}
        return {"score": results["clean"], "images": results["images"], **masked}

    return measure


def _any_folder(evaluator: Evaluator, loaded: LoadedModel) -> Measurement:
    if corruptions.stored_corruptions(evaluator.config.data_dir):
        return lambda: {"score": evaluator.run(loaded, None)[0]["corrupted"], "images": None}
    return _accuracy(evaluator, evaluator.pair(loaded))


def _masked(evaluator: Evaluator, loaded: LoadedModel) -> Measurement:
    return _any_folder(evaluator.changed(mask_logits=True), loaded)


def _uncropped(evaluator: Evaluator, loaded: LoadedModel) -> Measurement:
    return _any_folder(evaluator, loaded.described(crop_pct=1.0))


def _for_imagenet(evaluator: Evaluator, loaded: LoadedModel, read: Callable) -> tuple[ModelOnData, list[list[int]]]:
    split, classes = read(Path(str(evaluator.config.data_dir)))
    pair = evaluator.pair(loaded, split)
    if pair.classes != CLASSES:
        raise UsageError(
            f"{evaluator.config.data_dir} is for ImageNet's 1,000 classes, and {loaded.name} has {pair.classes}"
        )
    return pair, classes


def _objectnet(evaluator: Evaluator, loaded: LoadedModel) -> Measurement:
    pair, groups = _for_imagenet(evaluator, loaded, read_objectnet)
    return _accuracy(evaluator, replace(pair, model=_LargestOfEach(pair.model, groups), classes=len(groups)))


def _real(evaluator: Evaluator, loaded: LoadedModel) -> Measurement:
    pair, accepted = _for_imagenet(evaluator, loaded, read_real)

    def measure() -> Score:
        numbered = replace(pair, classes=None)  # a label is the number of the image
        verdicts = evaluator.verdicts(numbered, evaluator.judge(numbered, None), "ReaL")
        right = sum(guess in accepted[n] for guess, n in zip(verdicts.predictions, verdicts.labels, strict=True))
        return {"score": 100 * right / len(verdicts), "images": len(verdicts)}

    return measure


def _mean_corruption_error(evaluator: Evaluator, loaded: LoadedModel) -> Measurement:
    folder = evaluator.config.data_dir
    if missing := corruptions.ALEXNET_ERRORS.keys() - corruptions.stored_corruptions(folder).keys():
        raise UsageError(f"mCE needs all of ImageNet-C, and {folder} has no {min(missing)}")
    if loaded.description.input_size and loaded.num_classes != CLASSES:
        raise UsageError(f"mCE is for ImageNet's 1,000 classes, and {loaded.name} has {loaded.num_classes}")
    whole = evaluator.changed(severities=corruptions.SEVERITIES)
    return lambda: {"score": whole.run(loaded, None)[0].get("mce"), "images": None}


@dataclass(frozen=True)
class NamedSet:
    label: str
    prepare: Callable[[Evaluator, LoadedModel], Measurement] = _any_folder
    """It opens the data, so that a mistake is found before anything is measured."""


NAMED_SETS = {
    "imagenet": NamedSet("ImageNet"),
    "real": NamedSet("ReaL", _real),
    "v2": NamedSet("V2"),
    "objectnet": NamedSet("ObjectNet", _objectnet),
    "a": NamedSet("A", _masked),
    "c": NamedSet("C, mCE", _mean_corruption_error),
    "r": NamedSet("R", _masked),
    "sketch": NamedSet("Sketch"),
    "stylized": NamedSet("Stylized", _uncropped),
}
"""Any other name stands for class folders, or a corrupted copy."""


def named_set(name: str) -> NamedSet:
    return NAMED_SETS.get(name.lower(), NamedSet(name))


def prepare_sets(folders: Mapping[str, str], evaluator: Evaluator, loaded: LoadedModel) -> dict[str, Measurement]:
    """By each set's label, a call that scores the model on it."""
    plain = replace(evaluator.without_attacks().config, dataset=None, split=None, corrupt=False)
    return {
        named_set(name).label: named_set(name).prepare(Evaluator(replace(plain, data_dir=folder)), loaded)
        for name, folder in folders.items()
    }
