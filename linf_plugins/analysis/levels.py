"""An image, each level of its pyramid, and the result, with the predictions before and after."""

import textwrap

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from .canvas import Sample, grid, literal, show

_IMAGES = 3
_CANDIDATES = 16


@torch.no_grad()
def examples(sample: Sample) -> tuple[Tensor, Tensor]:
    """Of the first few images, those that the model gets right come first: the others need no attack."""
    images, labels = sample.first(_CANDIDATES)
    chosen = (sample.model(images).argmax(1) != labels).int().argsort(stable=True)[:_IMAGES]
    return images[chosen], labels[chosen]


def _name(sample: Sample, label: int) -> str:
    return textwrap.shorten(sample.class_name(label).replace("_", " "), 18, placeholder="…")


@torch.no_grad()
def _write_prediction(axes: Axes, sample: Sample, image: Tensor, label: int) -> None:
    confidence, guess = sample.model(image[None])[0].float().softmax(0).max(0)
    is_right = int(guess) == label
    text = f"{'✓' if is_right else '✗'} {_name(sample, int(guess))}, {float(confidence):.0%}"
    axes.set_xlabel(literal(text), color="darkgreen" if is_right else "firebrick", fontsize="small")


def pyramid_levels(sample: Sample) -> Figure:
    images, labels = examples(sample)
    attack = sample.pyramid()
    adversarial, levels = attack(images, labels, return_levels=True)
    figure, rows = grid(len(images), len(levels) + 2, 1.9, 2.2)
    for n, (first, *middle, last) in enumerate(rows):
        show(first, images[n], "" if n else "image")
        for axes, scale, level in zip(middle, attack.scales, levels, strict=True):
            size = float(level.abs().max())  # each level is stretched to the whole range
            show(
                axes, 0.5 + level[n] / (2 * size or 1), "" if n else f"{scale} × {scale} blocks\n±{255 * size:.3g}/255"
            )
        show(last, adversarial[n], "" if n else "attacked")
        label = int(labels[n])
        first.set_ylabel(literal(_name(sample, label)))
        _write_prediction(first, sample, images[n], label)
        _write_prediction(last, sample, adversarial[n], label)
    return figure
