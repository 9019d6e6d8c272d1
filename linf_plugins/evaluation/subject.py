"""The model under evaluation, and how a dataset's classes map to its logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from timm.data import infer_imagenet_subset
from torch import Tensor, nn

from ..data import Split
from ..layers import ClassSubset
from ..layers.borrowing import device_of
from ..layers.logits import ClassLogits
from ..layers.probing import count_classes
from ..models.normalized import bare_model
from ..models.packaged import FASHION_CLASSES
from ..runs import Record, Run
from .class_matching import logits_for


@dataclass(frozen=True)
class Subject:
    name: str
    model: nn.Module
    """In evaluation mode, taking [0, 1], and returning a tensor of logits."""
    config: dict[str, Any]
    """timm's data config."""
    run: Run | None = None
    record: Record = field(default_factory=Record)
    """How the weights were made, as far as that is known."""
    knows_its_images: bool = False
    """Whether the record says what the model was trained and evaluated on."""
    usual_names: Sequence[str] = ()
    """For packaged weights, what their dataset's classes are called."""

    @property
    def bare(self) -> Any:
        return bare_model(self.model.module if isinstance(self.model, ClassLogits) else self.model)

    @property
    def example(self) -> Tensor:
        """A batch of one input."""
        return torch.zeros(1, *self.config["input_size"], device=self.device)

    @cached_property
    def num_classes(self) -> int:
        return count_classes(self.bare, self.example)

    @property
    def label_names(self) -> Sequence[str]:
        names = getattr(self.bare, "pretrained_cfg", {}).get("label_names") or ()
        return list(names.values()) if isinstance(names, dict) else names

    @property
    def imagenet_subset(self) -> str | None:
        return infer_imagenet_subset({"num_classes": self.num_classes})

    @property
    def label(self) -> str:
        return self.run.folder.resolve().name if self.run else self.name

    @property
    def takes_small_images(self) -> bool:
        return math.prod(self.config["input_size"][1:]) <= 64 * 64

    @property
    def suits_the_sample(self) -> bool:
        """Whether it may meet the packaged Fashion-MNIST images unasked. Weights for MNIST only share their shape."""
        return tuple(self.config["input_size"]) == (1, 28, 28) and self.usual_names in ((), FASHION_CLASSES)

    @property
    def device(self) -> torch.device:
        return device_of(self.model)

    @property
    def eps(self) -> float | None:
        """The radius that the weights were made for, where that is known."""
        return self.record.eps

    @property
    def history(self) -> list[dict[str, float]]:
        """A row for each epoch, if it was trained here."""
        return self.run.summary() if self.run else []

    def facing(self, split: Split, mask: bool = True) -> tuple[nn.Module, Split]:
        """The model and the split, with classes numbered alike.

        Where folders hold only some classes, only their logits count.
        """
        if not split.names or split.is_mapped:
            return self.model, split
        present = logits_for(split, self.name, self.num_classes, self.label_names, self.usual_names)
        if not mask or not 1 < len(present) < self.num_classes:
            return self.model, replace(split, relabel=np.array(present), num_classes=self.num_classes)
        masked = nn.Sequential(self.model, ClassSubset(present)).to(self.device).eval()
        return masked, replace(split, relabel=None, num_classes=len(present))
