"""The settings of `evaluate`, `compare` and `plot`. A field is a keyword, and a flag of the command."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data import DataConfig
from ..data.readers.corruptions import SEVERITIES
from ..loading import ModelConfig
from ..utils.errors import UsageError
from ..utils.options import Options, flag
from ..utils.values import Choice, ListOf, boolean, integer, number, string, value_range
from .attacks import ATTACKS, PGD_STEPS

attack_names = ListOf(Choice(ATTACKS, ("none",)))


def _domain(value: Any) -> Any:
    return "own" if value in ("own", ["own"]) else value_range(value)


_domain.nargs = "+"  # type: ignore[attr-defined]


def _radii(value: Any) -> float | list[float]:
    """One radius stays a number, and a list stays a list."""
    radii = list(dict.fromkeys(ListOf(number())(value)))
    if not radii:
        raise UsageError("expected at least one radius")
    is_one = len(value.split()) == 1 if isinstance(value, str) else not np.ndim(value)
    return radii[0] if is_one else radii


@dataclass(frozen=True)
class AttackConfig(Options):
    attacks: list[str] | None = flag(None, attack_names, "by default pgd, and for ℓ∞-dist nets relaxed")
    pgd_steps: int = flag(PGD_STEPS, integer(1), "the steps of the pgd attack")
    pgd_restarts: int = flag(1, integer(1, 10**6), "its random starts; an image must survive them all")
    audit: bool = flag(False, boolean, "attack the certified images too, and fail if one breaks")
    seed: int = flag(42, integer(0), "of the attacks")


@dataclass(frozen=True)
class EvalConfig(AttackConfig, ModelConfig, DataConfig):
    split: str | None = flag(None, string, "by default test, or else validation, or else the whole folder")
    limit: int | None = flag(None, integer(1), "take the first so many images, or if they are sorted a fair sample")
    mask_logits: bool = flag(False, boolean, "count only the logits of the classes that the data has")
    batch_size: int | None = flag(None, integer(1), "by default 256, or 16 for images above 64 × 64", "-b")
    device: str | None = flag(None, string, "by default a module's own, and else cuda where there is one")
    eps: float | list[float] | None = flag(None, _radii, "one radius or several; by default that of the weights")
    domain: Any = flag("own", _domain, "the least and greatest value of an input, or none; own is the model's")
    corrupt: bool = flag(False, boolean, "also apply ImageNet-C's fifteen corruptions on the fly")
    severities: Sequence[int] = flag(SEVERITIES, ListOf(integer(1, 5)), "of the corruptions")

    def radii(self, usual: float | None) -> Sequence[float | None]:
        if isinstance(self.eps, list):
            return self.eps
        return [usual if self.eps is None else self.eps]
