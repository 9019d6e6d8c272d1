"""The settings of `evaluate`, `compare` and `plot`. Each field is both a keyword and a command-line flag."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ..data import DataConfig
from ..data.readers.corruptions import SEVERITIES
from ..loading import ModelConfig
from ..utils.errors import UsageError
from ..utils.options import Options, flag
from ..utils.values import Choice, ListOf, boolean, integer, number, string, value_range
from .attacks import ATTACKS, PGD_STEPS

attack_names = ListOf(Choice(ATTACKS, ("none",)))

_PER_FEATURE_RADII = "evaluation takes one radius for all features; for a radius per feature, use linf_plugins.certify"


def _parse_domain(value: object) -> list[float] | str | None:
    is_own = isinstance(value, str | list) and value in ("own", ["own"])
    return "own" if is_own else value_range(value)


_parse_domain.nargs = "+"  # type: ignore[attr-defined]


def _parse_radii(value: object) -> float | list[float]:
    """Return one radius as a number, and a list of radii as a list."""
    if isinstance(value, Tensor | np.ndarray):
        value = value.tolist()
    is_list = isinstance(value, list | tuple | range)
    if isinstance(value, list | tuple) and any(isinstance(entry, list | tuple) for entry in value):
        raise UsageError(_PER_FEATURE_RADII)
    radii = ListOf(number())(value)
    if not radii:
        raise UsageError("expected at least one radius")
    return radii if is_list or len(radii) > 1 else radii[0]


@dataclass(frozen=True)
class AttackConfig(Options):
    """The settings of the attacks."""

    attacks: list[str] | None = flag(None, attack_names, "the attacks; by default pgd, plus relaxed for ℓ∞-dist nets")
    pgd_steps: int = flag(PGD_STEPS, integer(1), "the number of steps of the pgd attack")
    pgd_restarts: int = flag(1, integer(1, 10**6), "the number of random starts of pgd; an image must survive all")
    audit: bool = flag(False, boolean, "also attack every certified image, and fail if an attack succeeds")
    seed: int = flag(42, integer(0), "the random seed of the attacks")

    @property
    def has_attacks_set(self) -> bool:
        """Whether the user asked for at least one attack by name."""
        return bool(set(self.attacks or ()) - {"none"})


@dataclass(frozen=True)
class EvalConfig(AttackConfig, ModelConfig, DataConfig):
    """All the settings of an evaluation."""

    split: str | None = flag(
        None, string, "by default the split that a run validated on; with a data flag, test, or else validation"
    )
    limit: int | None = flag(None, integer(1), "evaluate the first N images, or a sample if sorted by class")
    mask_logits: bool = flag(False, boolean, "count only the logits of the classes that occur in the data")
    check_class_order: bool = flag(True, boolean, "refuse labels that would score far higher with permuted classes")
    batch_size: int | None = flag(None, integer(1), "by default 256, or 16 for images above 64 × 64", "-b")
    device: str | None = flag(None, string, "by default a module's own device, or else cuda if it is available")
    eps: float | list[float] | None = flag(None, _parse_radii, "one radius or several; by default the model's own")
    domain: Sequence[float] | str | None = flag(
        "own", _parse_domain, "the lowest and highest input value, or none for no limits; by default the model's own"
    )
    corrupt: bool = flag(False, boolean, "also apply ImageNet-C's fifteen corruptions on the fly")
    severities: Sequence[int] = flag(SEVERITIES, ListOf(integer(1, 5)), "the severities of the corruptions")

    def radii(self, default: float | None) -> Sequence[float | None]:
        """Return the distinct radii to evaluate at."""
        if isinstance(self.eps, list):
            return list(dict.fromkeys(self.eps))
        return [default if self.eps is None else self.eps]

    def check_radii_are_not_per_feature(self, input_size: Sequence[int]) -> None:
        """Refuse a list of radii that `certify` would read as one radius for each feature."""
        if isinstance(self.eps, list) and len(self.eps) > 1 and list(input_size) == [len(self.eps)]:
            raise UsageError(
                f"eps has one value for each of the {len(self.eps)} features, but {_PER_FEATURE_RADII}. To evaluate "
                "at these radii in turn, give them in separate calls"
            )
