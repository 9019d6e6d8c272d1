"""The settings of `evaluate`, `compare` and `plot`. A field is a keyword, and a flag of the command."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..data.corruptions import SEVERITIES
from ..errors import UsageError
from ..evaluation import ATTACKS
from ..evaluation.adversaries import PGD_STEPS
from ..options import Options, flag
from ..training.settings import FIELDS
from ..values import Choice, Several, boolean, number, text, value_range, whole


def as_in_training(name: str, help: str | None = None) -> Any:
    entry = FIELDS[name]
    return flag(entry.default, entry.metadata["parse"], help or entry.metadata["help"], *entry.metadata["aliases"])


def output_file(value: Any) -> Path:
    """Checked before the work starts, so that a typo loses no results."""
    path = Path(text(value)).expanduser()
    if path.is_dir():
        raise UsageError("that is a folder")
    if not path.parent.is_dir():
        raise UsageError(f"the folder {path.parent} does not exist")
    return path


def _domain(value: Any) -> Any:
    return "own" if value in ("own", ["own"]) else value_range(value)


_domain.nargs = "+"  # type: ignore[attr-defined]


def _radii(value: Any) -> float | list[float]:
    """One radius stays a number, and a list stays a list."""
    radii = list(dict.fromkeys(Several(number())(value)))
    if not radii:
        raise UsageError("expected at least one radius")
    is_one = len(value.split()) == 1 if isinstance(value, str) else not np.ndim(value)
    return radii[0] if is_one else radii


@dataclass(frozen=True)
class Loading(Options):
    """Which weights, and which images."""

    data_dir: str | None = as_in_training("data_dir", "the images; by default a run's own, or else the packaged sample")
    dataset: str | None = as_in_training("dataset")
    dataset_download: bool = as_in_training("dataset_download")
    class_map: str | None = as_in_training("class_map")
    split: str | None = flag(None, text, "by default test, or else validation, or else the whole folder")
    limit: int | None = flag(None, whole(1), "take the first so many images")
    batch_size: int | None = flag(None, whole(1), "by default 256, or 16 for images above 64 × 64", "-b")
    workers: int = as_in_training("workers")
    device: str | None = as_in_training("device", "by default a module's own, and else cuda where there is one")
    seed: int = as_in_training("seed", "of the attacks")
    model_kwargs: dict[str, Any] | None = as_in_training("model_kwargs")
    num_classes: int | None = as_in_training("num_classes", "of the weights in --checkpoint")
    img_size: int | None = as_in_training("img_size", "by default the model's, or else the images' own")
    in_chans: int | None = as_in_training("in_chans")
    input_size: list[int] | None = as_in_training("input_size")
    crop_pct: float | None = as_in_training("crop_pct")
    mean: list[float] | None = as_in_training("mean", "by default a timm model's own; other modules take [0, 1]")
    std: list[float] | None = as_in_training("std")
    eps: float | list[float] | None = flag(None, _radii, "one radius or several; by default that of the weights")
    domain: Any = flag("own", _domain, "the least and greatest value of an input, or none; own is the run's, or 0 to 1")

    def radii(self, usual: float | None) -> Sequence[float | None]:
        if isinstance(self.eps, list):
            return self.eps
        return [usual if self.eps is None else self.eps]


@dataclass(frozen=True)
class Measuring(Loading):
    """What is measured."""

    attacks: list[str] | None = flag(None, Several(Choice(ATTACKS, ("none",))), "the attacks to run, or none")
    pgd_steps: int = flag(PGD_STEPS, whole(1), "the steps of the pgd attack")
    pgd_restarts: int = flag(1, whole(1, 10**6), "its random starts; an image must survive them all")
    audit: bool = flag(False, boolean, "attack the certified images too, and fail if one breaks")
    corrupt: bool = flag(False, boolean, "also apply ImageNet-C's fifteen corruptions on the fly")
    severities: Sequence[int] = flag(SEVERITIES, Several(whole(1, 5)), "of the corruptions")


def _labels(value: Any) -> list[str]:
    """One text is one label, spaces and all."""
    return Several(text)([value] if isinstance(value, str) else value)


_labels.nargs = "+"  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Tabulating(Options):
    """How `compare` lays its table out."""

    group_seeds: bool = flag(False, boolean, "one row of mean ± std for runs that differ only in their seed")
    labels: list[str] | None = flag(None, _labels, "a name for each row")
    columns: list[str] | None = flag(None, Several(text), "the columns, in order, such as: clean pgd certified")
    intervals: bool = flag(True, boolean, "Wilson 95%% intervals")
    dataset_name: str | None = flag(None, text, "what the table calls the data; by default its folder's name")
