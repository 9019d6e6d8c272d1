"""What the figures share."""

import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from timm.data import ImageNetInfo
from torch import Tensor, nn

from ..attacks import PyramidAttack
from ..attacks.pyramid import one_or_each, scales_for
from ..evaluation import Subject
from ..layers import ClassSubset

FORMATS = ("png", "svg", "pdf")


@dataclass(frozen=True)
class Sample:
    """A model, and the images to show it."""

    subject: Subject
    model: nn.Module
    """The subject's model, with its logits numbered like the labels."""
    batches: Callable[[], Iterable[tuple[Tensor, Tensor]]]

    @property
    def label(self) -> str:
        return self.subject.label

    def class_name(self, label: int) -> str:
        subsets = [layer for layer in self.model.children() if isinstance(layer, ClassSubset)]
        if subsets and self.model is not self.subject.model:
            label = int(subsets[0].classes[label])
        names, subset = self.subject.label_names or self.subject.usual_names, self.subject.imagenet_subset
        if subset and not names:
            return ImageNetInfo(subset).index_to_description(label).partition(",")[0]
        return names[label] if label < len(names) else f"class {label}"

    def first(self, count: int) -> tuple[Tensor, Tensor]:
        images, labels = next(iter(self.batches()))
        return images[:count], labels[:count]

    def pyramid(self) -> PyramidAttack:
        """The adversary that the run trained with. Otherwise the paper's, with blocks shrunk to suit small images."""
        record, side = self.subject.record, min(self.subject.config["input_size"][1:])
        if "pyramid" not in record.adversary:
            return PyramidAttack(self.model, scales_for(side))
        multipliers = [record.attack_strength * multiplier for multiplier in record.pyramid_multipliers]
        return PyramidAttack(
            self.model,
            record.pyramid_scales,
            multipliers,
            one_or_each(record.pyramid_eps),
            record.attack_alpha,
            record.attack_steps,
        )

    @property
    def has_images(self) -> bool:
        """Whether the inputs are grey or RGB pictures in [0, 1]."""
        size = self.subject.config["input_size"]
        return len(size) == 3 and size[0] in (1, 3) and self.subject.record.domain == [0, 1]


def literal(name: str) -> str:
    """matplotlib would read what stands between two dollar signs as mathematics."""
    return name.replace("$", r"\$")


def grid(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    """A figure and a 2-d array of axes, each of about this size in inches."""
    figure = Figure((columns * width, rows * height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def finish_plot(axes: Axes, across: str, up: str, labels: Sequence[str] = ()) -> None:
    """`labels` name the first lines that were drawn."""
    axes.set(xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if labels:
        axes.legend(axes.lines[: len(labels)], map(literal, labels), frameon=False, fontsize="small")


def show(axes: Axes, image: Tensor, title: str = "", **style: Any) -> Any:
    """A (C, H, W) image in [0, 1], or with a `cmap` an (H, W) map."""
    pixels = image.detach().float().cpu()
    if pixels.ndim == 3:
        pixels = pixels.expand(3, -1, -1).permute(1, 2, 0).clamp(0, 1)
    axes.set(xticks=[], yticks=[])
    axes.set_title(literal(title), fontsize="medium")
    return axes.imshow(pixels.numpy(), interpolation="nearest", **style)


def seeded() -> Any:
    return torch.Generator().manual_seed(0)


def render(figure: Figure, format: str) -> bytes:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # names in scripts that the font lacks
        figure.savefig(content := io.BytesIO(), format=format, dpi=130)
    return content.getvalue()
