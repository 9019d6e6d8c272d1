"""What the figures share."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import Tensor, nn

from ...attacks import PyramidAttack
from ...attacks.pyramid import per_level, scales_for
from ...data import Batch, Shard
from ...evaluation import Evaluator, ModelOnData
from ...evaluation.accuracy import Judge
from ...loading import LoadedModel

_SMALL_IMAGES = 1000
_LARGE_IMAGES = 64


@dataclass(frozen=True)
class Sample:
    """A model, and the images to show it."""

    evaluator: Evaluator
    pair: ModelOnData

    @classmethod
    def of(cls, evaluator: Evaluator, loaded: LoadedModel, count: int | None = None) -> "Sample":
        """By default a fair sample of 1,000 of the evaluator's images, or of 64 large ones."""
        pair = evaluator.pair(loaded)
        count = count or (_SMALL_IMAGES if pair.has_small_images else _LARGE_IMAGES)
        config = replace(pair.config, limit=min(count, pair.config.limit or count))
        return cls(
            evaluator, replace(pair, split=pair.split.representative_sample(count), config=config, shard=Shard())
        )

    @property
    def loaded(self) -> LoadedModel:
        return self.pair.loaded

    @property
    def model(self) -> nn.Module:
        return self.pair.model

    @property
    def label(self) -> str:
        return self.loaded.label

    @property
    def has_images(self) -> bool:
        """Whether the inputs are grey or RGB pictures in [0, 1]."""
        description = self.loaded.description
        return description.takes_images and (description.input_size or ())[0] in (1, 3) and description.domain == [0, 1]

    def batches(self) -> Iterator[Batch]:
        return self.pair.batches()

    def first(self, count: int) -> Batch:
        images, labels = next(self.batches())
        return images[:count], labels[:count]

    def short_name(self, label: int) -> str:
        name = self.pair.class_name(label)
        if subset := infer_imagenet_subset({"num_classes": self.loaded.num_classes}):
            info = ImageNetInfo(subset)
            if name in info.label_names() or (name.isdecimal() and self.pair.classes == info.num_classes()):
                name = info.index_to_description(label) if name.isdecimal() else info.label_name_to_description(name)
        name = f"class {name}" if name.isdecimal() else name.partition(",")[0].replace("_", " ")
        return textwrap.shorten(name, 18, placeholder="…")

    def judge(self, eps: float) -> Judge:
        """With the evaluation's attacks that keep within a radius, but for AutoAttack, which would take hours."""
        attacks = self.evaluator.config.attacks
        quick = self.evaluator.changed(audit=False, attacks=None if "autoattack" in (attacks or ()) else attacks)
        judge = quick.judge(self.pair, eps)
        judge.inspect(self.first(256)[0], Shard())
        judge.attacks = judge.bounded
        return judge

    def pyramid(self) -> PyramidAttack:
        """The adversary that the run trained with. Otherwise the paper's, with blocks shrunk to suit small images."""
        args = self.loaded.run.args() if self.loaded.run else {}
        if "pyramid" not in args.get("adversary", ""):
            return PyramidAttack(self.model, scales_for(min((self.loaded.description.input_size or ())[1:])))
        multipliers = [args.get("attack_strength", 1) * multiplier for multiplier in args["pyramid_multipliers"]]
        limits, steps = per_level(args["pyramid_eps"]), args.get("attack_steps", 5)
        return PyramidAttack(self.model, args["pyramid_scales"], multipliers, limits, args["attack_alpha"], steps)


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


@torch.no_grad()
def write_prediction(axes: Axes, sample: Sample, image: Tensor, label: int, more: str = "") -> None:
    guess = int(sample.model(image[None]).argmax())
    text = f"{'✓' if guess == label else '✗'} {sample.short_name(guess)}{more}"
    axes.set_xlabel(literal(text), color="darkgreen" if guess == label else "firebrick", fontsize="small")


def seeded() -> Any:
    return torch.Generator().manual_seed(0)


def render(figure: Figure, format: str) -> bytes:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # names in scripts that the font lacks
        figure.savefig(content := io.BytesIO(), format=format, dpi=130)
    return content.getvalue()
