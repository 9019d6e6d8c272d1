"""The named test sets of the pyramid paper's table, and how each is read and scored."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..data import Source, corruptions
from ..data.imagenet_variants import CLASSES, read_numbered, read_objectnet, read_real
from ..errors import UsageError
from .accuracy import Protocol
from .subject import Subject
from .suite import Suite

Score = tuple[float, int | None]
"""A percentage, and the number of images if each counts once."""
Measurement = Callable[[], Score]


class _LargestOfEach(nn.Module):
    """A logit for each group of classes."""

    def __init__(self, module: nn.Module, groups: list[list[int]]) -> None:
        super().__init__()
        self.module, self.groups = module, groups

    def forward(self, x: Tensor) -> Tensor:
        logits = self.module(x)
        return torch.stack([logits[:, group].amax(1) for group in self.groups], 1)


def _for_imagenet(subject: Subject, name: str) -> None:
    if subject.num_classes != CLASSES:
        raise UsageError(
            f"{name} is for models of ImageNet's 1,000 classes, and {subject.name} has {subject.num_classes}"
        )


def _accuracy(suite: Suite, subject: Subject, model: nn.Module, split: Any) -> Measurement:
    def measure() -> Score:
        results = suite.measure(subject, model, split, Path(suite.data_dir or "").name).results()
        return results["clean"], results["images"]

    return measure


def _class_folders(suite: Suite, subject: Subject) -> Measurement:
    return _accuracy(suite, subject, *suite.images_for(subject))


def _stylized(suite: Suite, subject: Subject) -> Measurement:
    """Its images are cropped already."""
    return _class_folders(suite, replace(subject, config={**subject.config, "crop_pct": 1.0}))


def _v2(suite: Suite, subject: Subject) -> Measurement:
    _for_imagenet(subject, "ImageNet-V2")
    return _accuracy(suite, subject, subject.model, read_numbered(Source(suite.data_dir).for_evaluation(None)))


def _objectnet(suite: Suite, subject: Subject) -> Measurement:
    _for_imagenet(subject, "ObjectNet")
    split, groups = read_objectnet(Path(str(suite.data_dir)))
    return _accuracy(suite, subject, _LargestOfEach(subject.model, groups), split)


def _real(suite: Suite, subject: Subject) -> Measurement:
    _for_imagenet(subject, "ImageNet-ReaL")
    split, accepted = read_real(Path(str(suite.data_dir)))
    if not len(split):
        raise UsageError(f"ReaL has no label for any image in {suite.data_dir}")

    @torch.no_grad()
    def measure() -> Score:
        right = 0
        for images, numbers in suite.batches(subject, split):
            guesses = subject.model(images).argmax(1).tolist()
            right += sum(guess in accepted[n] for guess, n in zip(guesses, numbers.tolist(), strict=True))
        count = min(len(split), suite.limit or len(split))
        return 100 * right / count, count

    return measure


def _mean_corruption_error(suite: Suite, subject: Subject) -> Measurement:
    _for_imagenet(subject, "mCE")
    if missing := corruptions.ALEXNET_ERRORS.keys() - corruptions.stored_corruptions(suite.data_dir).keys():
        raise UsageError(f"mCE needs all of ImageNet-C, and {suite.data_dir} has no {min(missing)}")
    return lambda: (replace(suite, severities=corruptions.SEVERITIES).run(subject)[0]["mce"], None)


def _any_folder(suite: Suite, subject: Subject) -> Measurement:
    if corruptions.stored_corruptions(suite.data_dir):
        return lambda: (suite.run(subject)[0]["corrupted"], None)
    return _class_folders(suite, subject)


@dataclass(frozen=True)
class NamedSet:
    label: str
    prepare: Callable[[Suite, Subject], Measurement] = _any_folder
    """It opens the data, so that a mistake is found before anything is measured."""


NAMED_SETS = {
    "imagenet": NamedSet("ImageNet"),
    "real": NamedSet("ReaL", _real),
    "v2": NamedSet("V2", _v2),
    "objectnet": NamedSet("ObjectNet", _objectnet),
    "a": NamedSet("A"),
    "c": NamedSet("C, mCE", _mean_corruption_error),
    "r": NamedSet("R"),
    "sketch": NamedSet("Sketch"),
    "stylized": NamedSet("Stylized", _stylized),
}
"""Any other name stands for class folders, or a corrupted copy."""


def named_set(name: str) -> NamedSet:
    return NAMED_SETS.get(name.lower(), NamedSet(name))


def prepared(sets: Iterable[tuple[str, str]], suite: Suite, subject: Subject) -> Callable[[], dict[str, Any]]:
    """A call that scores the model on each set: under `test_sets`, by label, a `score` and its `images`."""
    plain = replace(suite, protocol=Protocol(), dataset=None, given=None, split=None, corrupt=False)
    pending = {
        named_set(name).label: named_set(name).prepare(replace(plain, data_dir=folder), subject)
        for name, folder in sets
    }

    def measure() -> dict[str, Any]:
        scores = {label: measurement() for label, measurement in pending.items()}
        return {"test_sets": {label: {"score": score, "images": images} for label, (score, images) in scores.items()}}

    return measure
