"""The pyramid that training takes for images of a given size."""

from collections.abc import Sequence

from ...attacks import Pyramid

LARGE_SIDE = 128


def pyramid_for(
    side: int,
    *,
    scales: Sequence[int] | None,
    multipliers: Sequence[float] | None,
    eps: float | Sequence[float],
    alpha: float | None,
    steps: int | None,
) -> Pyramid:
    """What is None comes from the authors' code for large images, and from `pyramid-vit-randaugment` for small ones."""
    is_large = side >= LARGE_SIDE
    if scales is None:
        scales = (32, 16, 1) if is_large else (side, max(1, side // 4), 1)
    if multipliers is None:
        multipliers = (20, 10, 1) if is_large else (4, 1.6, 1.6)
    if steps is None:
        steps = 5 if is_large else 1
    pyramid = Pyramid(scales, multipliers, eps, 0.5 / 255 if alpha is None else alpha, steps)
    if alpha is None and not is_large:
        pyramid.alpha = max(pyramid.limits) / max(1, pyramid.steps)
    return pyramid
