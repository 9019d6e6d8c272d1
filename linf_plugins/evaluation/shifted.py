"""The named test sets of the pyramid paper's table, and how each one is read and scored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..data import Split, corruptions
from ..data.readers.imagenet_variants import CLASSES, read_objectnet, read_real
from ..loading import LoadedModel
from ..utils.errors import UsageError
from .config import AttackConfig, EvalConfig
from .evaluator import Evaluation
from .results import Results

Scorer = Callable[[], Results]
"""Returns a `score` in percent, and the number of `images` unless the set holds several copies of each."""


class _MaxOverGroups(nn.Module):
    """Return one logit for each group of classes: the largest in the group."""

    def __init__(self, module: nn.Module, groups: list[list[int]]) -> None:
        super().__init__()
        self.module = module
        self.groups = groups

    def forward(self, x: Tensor) -> Tensor:
        logits = self.module(x)
        return torch.stack([logits[:, group].amax(1) for group in self.groups], 1)


def _accuracy_scorer(evaluation: Evaluation) -> Scorer:
    def measure() -> Results:
        measured = evaluation.results(None)
        results = Results(score=measured["clean"], images=None if evaluation.is_corrupted_copy else measured["images"])
        if "masked_logits" in measured:
            results["masked_logits"] = True
        results.outcomes = measured.outcomes
        return results

    return measure


def _prepare_folder(config: EvalConfig, loaded: LoadedModel) -> Scorer:
    return _accuracy_scorer(Evaluation.bind(loaded, None, config))


def _prepare_masked(config: EvalConfig, loaded: LoadedModel) -> Scorer:
    return _prepare_folder(replace(config, mask_logits=True), loaded)


def _prepare_uncropped(config: EvalConfig, loaded: LoadedModel) -> Scorer:
    return _prepare_folder(config, loaded.described(crop_pct=1.0))


def _bind_to_imagenet_model(config: EvalConfig, loaded: LoadedModel, split: Split) -> Evaluation:
    evaluation = Evaluation.bind(loaded, split, config)
    if evaluation.classes != CLASSES:
        raise UsageError(
            f"{config.data_dir} is for ImageNet's 1,000 classes, and {loaded.name} has {evaluation.classes}"
        )
    return evaluation


def _prepare_objectnet(config: EvalConfig, loaded: LoadedModel) -> Scorer:
    split, groups = read_objectnet(Path(str(config.data_dir)))
    evaluation = _bind_to_imagenet_model(config, loaded, split)
    grouped = replace(evaluation, model=_MaxOverGroups(evaluation.model, groups), classes=len(groups))
    return _accuracy_scorer(grouped)


def _prepare_real(config: EvalConfig, loaded: LoadedModel) -> Scorer:
    split, accepted = read_real(Path(str(config.data_dir)))
    evaluation = replace(_bind_to_imagenet_model(config, loaded, split), classes=None)  # a label is an image's number

    def measure() -> Results:
        evaluation.check(None)
        outcomes = evaluation.classify(label="ReaL")
        pairs = zip(outcomes.predictions.tolist(), outcomes.labels.tolist(), strict=True)
        is_correct = np.array([prediction in accepted[number] for prediction, number in pairs])
        results = Results(score=100 * int(is_correct.sum()) / len(outcomes), images=len(outcomes))
        if evaluation.image_ids is not None:
            results.outcomes = replace(outcomes, image_ids=evaluation.image_ids, verdicts={"clean": is_correct})
        return results

    return measure


def _prepare_imagenet_c(config: EvalConfig, loaded: LoadedModel) -> Scorer:
    missing = corruptions.ALEXNET_ERRORS.keys() - corruptions.stored_corruptions(config.data_dir).keys()
    if missing:
        raise UsageError(f"mCE needs all of ImageNet-C, and {config.data_dir} has no {min(missing)}")
    evaluation = Evaluation.bind(loaded, None, replace(config, severities=corruptions.SEVERITIES))
    if evaluation.loaded.num_classes != CLASSES:
        raise UsageError(f"mCE is for ImageNet's 1,000 classes, and {loaded.name} has {evaluation.loaded.num_classes}")
    return lambda: Results(score=evaluation.results(None)["mce"], images=None)


@dataclass(frozen=True)
class NamedSet:
    """A test set with its own column in a comparison."""

    label: str
    prepare: Callable[[EvalConfig, LoadedModel], Scorer] = _prepare_folder
    """Opens the data, so that a mistake is found before anything is measured."""


NAMED_SETS = {
    "imagenet": NamedSet("ImageNet"),
    "real": NamedSet("ReaL", _prepare_real),
    "v2": NamedSet("V2"),
    "objectnet": NamedSet("ObjectNet", _prepare_objectnet),
    "a": NamedSet("A", _prepare_masked),
    "c": NamedSet("C, mCE", _prepare_imagenet_c),
    "r": NamedSet("R", _prepare_masked),
    "sketch": NamedSet("Sketch"),
    "stylized": NamedSet("Stylized", _prepare_uncropped),
}


def named_set(name: str) -> NamedSet:
    """Return the test set of this name. An unknown name stands for class folders or a corrupted copy."""
    return NAMED_SETS.get(name.lower(), NamedSet(name))


def prepare_sets(folders: Mapping[str, str], config: EvalConfig, loaded: LoadedModel) -> dict[str, Scorer]:
    """Open each test set, and return a function that scores the model on it, by the set's label."""
    plain = replace(config, **vars(AttackConfig()), dataset=None, split=None, corrupt=False)
    scorers = {}
    for name, folder in folders.items():
        severities = config.severities if corruptions.stored_corruptions(folder) else corruptions.SEVERITIES
        test_set = named_set(name)
        scorers[test_set.label] = test_set.prepare(replace(plain, data_dir=folder, severities=severities), loaded)
    return scorers
