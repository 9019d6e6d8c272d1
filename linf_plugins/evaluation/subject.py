"""The model under evaluation, and how a dataset's classes map to its logits."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_input_data_config
from timm.utils import unwrap_model
from torch import nn

from ..data import Split
from ..errors import UsageError
from ..layers import ClassSubset
from ..models import TAG_RADII, ChainNet, with_normalization
from ..runs import Run, create_model, has_fixed_size


@dataclass(frozen=True)
class Subject:
    name: str
    model: nn.Module
    """In evaluation mode, and taking [0, 1]."""
    config: dict[str, Any]
    """timm's data config."""
    run: Run | None = None

    @property
    def bare(self) -> Any:
        return unwrap_model(self.model)

    @property
    def label(self) -> str:
        return self.run.folder.resolve().name if self.run else self.name

    @property
    def takes_small_images(self) -> bool:
        return self.config["input_size"][1] * self.config["input_size"][2] <= 64 * 64

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def eps(self) -> float | None:
        """The radius that the weights were made for, where that is known."""
        return self.run.args()["eps"] if self.run else TAG_RADII.get(self.bare.pretrained_cfg.get("tag"))

    @property
    def history(self) -> list[dict[str, float]]:
        """A row for each epoch, if it was trained here."""
        return self.run.summary() if self.run else []

    def class_names(self, like: Sequence[str]) -> Sequence[str] | None:
        """What the model calls its classes: the folders that it was trained on, or ImageNet's WordNet ids."""
        if (subset := infer_imagenet_subset(self.bare)) and all(re.fullmatch(r"n\d{8}", name) for name in like):
            known = self.bare.pretrained_cfg.get("label_names") or ()
            return known if set(like) <= set(known) else ImageNetInfo(subset).label_names()
        if names := self.bare.pretrained_cfg.get("label_names"):
            return list(names.values()) if isinstance(names, dict) else names
        return (
            [str(n) for n in range(self.bare.num_classes)]
            if all(name.isdecimal() and int(name) < self.bare.num_classes and name == str(int(name)) for name in like)
            else None
        )

    def facing(self, split: Split, mask: bool = True) -> tuple[nn.Module, Split]:
        """The model and the split, with classes numbered alike.

        Where folders hold only some classes, only their logits count.
        """
        if not split.names:
            return self.model, split
        names = self.class_names(split.names)
        if names is None:
            if len(split.names) != self.bare.num_classes:
                raise UsageError(
                    f"{self.name} has {self.bare.num_classes} unnamed classes, "
                    f"so the {len(split.names)} class folders cannot be matched to them"
                )
            return self.model, split
        split = split.labelled_as(names, self.name) if list(split.names) != list(names) else split
        present = [] if split.relabel is None else split.relabel.tolist()
        if not mask or not 1 < len(present) < len(names):
            return self.model, split
        masked = nn.Sequential(self.model, ClassSubset(present)).to(self.device).eval()
        return masked, replace(split, relabel=None, num_classes=len(present))


def load_subject(
    name: str, device: torch.device, checkpoint: str | None = None, data: dict[str, Any] | None = None, **kwargs: Any
) -> Subject:
    """A run folder, or a timm name with its pretrained weights or those of `checkpoint`."""
    run = Run(Path(name.removeprefix("local-dir:")).expanduser())
    if run.started and not run.finished:
        raise UsageError(f"{run.folder} is an unfinished run; finish it with linf train --resume {run.folder}")
    is_folder = run.folder.is_dir() and (run.finished or (run.folder / "config.json").is_file())
    source = run.model_name if is_folder else name
    if (size := (data or {}).get("img_size")) and has_fixed_size(source, **kwargs):
        kwargs["img_size"] = size
    model = create_model(source, pretrained=not checkpoint, checkpoint_path=checkpoint, **kwargs)
    if not checkpoint and model.num_classes != model.pretrained_cfg["num_classes"]:
        raise UsageError(
            f"the weights of {name} have {model.pretrained_cfg['num_classes']} classes, not {model.num_classes}"
        )
    config = resolve_input_data_config(model, data)
    takes_pixels = model if isinstance(model, ChainNet) else with_normalization(model, config["mean"], config["std"])
    return Subject(name, takes_pixels.to(device).eval(), config, run if run.started else None)
