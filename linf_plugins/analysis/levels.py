"""An image, each level of its pyramid, and the result."""

from matplotlib.figure import Figure

from .canvas import Sample, grid, show

_IMAGES = 3


def pyramid_levels(sample: Sample) -> Figure:
    images, labels = sample.first(_IMAGES)
    attack = sample.pyramid()
    adversarial, levels = attack(images, labels, return_levels=True)
    figure, rows = grid(len(images), len(levels) + 2, 1.9, 2.0)
    for n, (first, *middle, last) in enumerate(rows):
        show(first, images[n], "" if n else "image")
        for axes, scale, level in zip(middle, attack.scales, levels, strict=True):
            size = float(level.abs().max())  # each level is stretched to the whole range
            show(
                axes, 0.5 + level[n] / (2 * size or 1), "" if n else f"{scale} × {scale} blocks\n±{255 * size:.3g}/255"
            )
        show(last, adversarial[n], "" if n else "attacked")
    return figure
