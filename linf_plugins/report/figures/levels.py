"""An image, each level of its pyramid, and the result, with the predictions before and after."""

import torch
from matplotlib.figure import Figure
from torch import Tensor

from .canvas import Sample, grid, literal, show, write_prediction

_IMAGES = 3
_CANDIDATES = 16


@torch.no_grad()
def examples(sample: Sample) -> tuple[Tensor, Tensor]:
    """Of the first few images, those that the model gets right come first: the others need no attack."""
    images, labels = sample.first(_CANDIDATES)
    chosen = (sample.model(images).argmax(1) != labels).int().argsort(stable=True)[:_IMAGES]
    return images[chosen], labels[chosen]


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
        first.set_ylabel(literal(sample.short_name(label)))
        write_prediction(first, sample, images[n], label)
        write_prediction(last, sample, adversarial[n], label)
    return figure
