"""What the rest of the package may know about how a run was made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ..options import Options, check_radius, domain_flag, field_name, flag
from ..values import Several, number, radius, share, text, whole


def stand_in(thing: object) -> str:
    """How `args.yaml` names a model or a dataset that was given as a Python object."""
    return f"<{type(thing).__name__}>"


def is_stand_in(name: str | None) -> bool:
    return bool(name and name.startswith("<"))


def data_name(data_dir: str | None, dataset: str | None) -> str:
    """What tables call the data. A folder named for its split goes with the one above it."""
    if is_stand_in(dataset) or is_stand_in(data_dir):
        return "data given in Python"
    if dataset or not data_dir:
        return dataset or "Fashion-MNIST sample"
    path = Path(data_dir).expanduser().resolve()
    is_split = path.name.lower() in ("train", "val", "valid", "validation", "test")
    return f"{path.parent.name}/{path.name}" if is_split else path.name.removesuffix(".npz")


@dataclass(frozen=True)
class Record(Options):
    """Keys of `args.yaml` that belong to the format. One that an earlier release did not write has its default."""

    eps: float | None = flag(None, number(), "the radius that the weights were made for")
    domain: Sequence[float] | None = domain_flag()
    data_dir: str | None = flag(None, text, "the data's folder")
    val_data_dir: str | None = flag(None, text, "the held-out images' folder, if it is another")
    dataset: str | None = flag(None, text, "the timm dataset")
    class_map: str | None = flag(None, text, "the file that numbered the classes")
    train_split: str | None = flag(None, text, "the split that was trained on")
    val_split: str | None = flag(None, text, "the split that was evaluated on")
    holdout: float = flag(0.0, share, "the share of the training images that was evaluated on")
    adversary: str = flag("none", text, "what perturbed the second branch")
    pyramid_scales: Sequence[int] = flag((32, 16, 1), Several(whole(1)), "each level's block size")
    pyramid_multipliers: Sequence[float] = flag((20, 10, 1), Several(number()), "each level's amplification")
    pyramid_eps: Sequence[float] = flag((6 / 255,), Several(radius), "each level's limit")
    attack_alpha: float = flag(1 / 255, radius, "the step size")
    attack_steps: int = flag(5, whole(0), "the number of steps")
    attack_strength: float = flag(1.0, number(), "what the multipliers were multiplied by")

    @property
    def data_name(self) -> str:
        """That of the images which the run was evaluated on."""
        if self.holdout:
            return f"{data_name(self.data_dir, self.dataset)}, held out from training"
        return data_name(self.val_data_dir, None) if self.val_data_dir else data_name(self.data_dir, self.dataset)

    @classmethod
    def of(cls, args: Mapping[str, Any], origin: str) -> "Record":
        names = {entry.name for entry in fields(cls)}
        record = cls(**cls.parse({key: value for key, value in args.items() if field_name(key) in names}, origin))
        check_radius(f"{origin}: eps", record.eps, record.domain)
        return record
