"""Tell the user when an adversary probably cost accuracy."""

from ..data import Split
from ..evaluation import EvalConfig, Evaluation
from ..loading import LoadedModel
from .methods.pyramid import AdversaryConfig
from .settings import Settings

_SAMPLE_SIZE = 2000
_FITTED_ACCURACY = 90
"""A model with this training accuracy has fitted its data, whatever its held-out accuracy is."""
_FITTED_ERROR_RATIO = 0.5
"""A less accurate model has fitted its data if its training error is at most this fraction of its held-out error."""
_MAX_FINE_TUNING_WEIGHT = 0.3


def training_accuracy(loaded: LoadedModel, train: Split, config: EvalConfig) -> float:
    """Return the accuracy on a sample of the training data, without the augmentation that lowers it in training."""
    return Evaluation.bind(loaded, train.representative_sample(_SAMPLE_SIZE), config).accuracy()["clean"]


def advise(settings: Settings, training: float, held_out: float) -> str:
    """Return all the advice for a finished run, given its training and held-out accuracy. It may be empty."""
    method = settings.method
    if isinstance(method, AdversaryConfig) and not (method.adversarial_weight and method.attack_strength):
        return ""
    advice = [_advice_on_fit(training, held_out)]
    if isinstance(method, AdversaryConfig) and settings.config.is_fine_tuning:
        advice.append(_advice_on_fine_tuning(method.adversarial_weight))
    return " ".join(filter(None, advice))


def _advice_on_fine_tuning(weight: float) -> str | None:
    """Return advice for a pretrained model whose adversarial loss had a large weight, or None."""
    if weight <= _MAX_FINE_TUNING_WEIGHT:
        return None
    return (
        f"An adversarial weight of {weight:g} can cost a pretrained model accuracy on a small dataset, even if it "
        "overfits. Compare with --adversarial-weight 0.1, and with --adversary none."
    )


def _advice_on_fit(training: float, held_out: float) -> str | None:
    """Return advice for a model that has underfitted, or None, given its training and held-out accuracy."""
    if training >= _FITTED_ACCURACY or 100 - training <= _FITTED_ERROR_RATIO * (100 - held_out):
        return None
    return (
        f"The model has not fitted its training data: it is right on {training:.1f}% of those images, and on "
        f"{held_out:.1f}% of the held-out ones. So the adversary is probably costing accuracy. Raise --epochs or "
        "lower --attack-strength, and compare with --adversary none."
    )
