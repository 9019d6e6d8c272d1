"""Whether an adversary had anything to regularise."""

from dataclasses import replace

from ..data import Split
from ..evaluation import Evaluator
from ..loading import LoadedModel

_IMAGES = 2000
_FITTED = 90
"""A training accuracy that counts as fitted, whatever the held-out one is."""
_SHARE_OF_ERROR = 0.5
"""Below that accuracy, a model has fitted if its training error is at most this share of its held-out error."""


def training_accuracy(loaded: LoadedModel, train: Split, evaluator: Evaluator) -> float:
    """On a sample, without augmentation: under RandAugment or mixup, the batches' accuracy stays low in any case."""
    plain = evaluator.without_attacks().changed(limit=_IMAGES)
    pair = plain.pair(replace(loaded), train.representative_sample(_IMAGES))
    return plain.verdicts(pair, plain.judge(pair, None)).percentages()["clean"]


def advice_on_fit(training: float, held_out: float) -> str | None:
    if training >= _FITTED or 100 - training <= _SHARE_OF_ERROR * (100 - held_out):
        return None
    return (
        f"The model has not fitted its training data: it is right on {training:.1f}% of those images, and on "
        f"{held_out:.1f}% of the held-out ones. So the adversary is probably costing accuracy. Raise --epochs or "
        "lower --attack-strength, and compare with --adversary none."
    )
