"""Images beside their adversarial twins, with the predictions and the certified radii."""

import torch
from matplotlib.figure import Figure
from torch import Tensor

from ...certification import search_radius
from ...evaluation.results import radius_text
from ...utils.errors import UsageError
from .canvas import Sample, grid, literal, show, write_prediction

_IMAGES = 8
_CANDIDATES = 128


def _of_each_kind(is_right: Tensor, survives: Tensor) -> Tensor:
    """Images that hold, images that the attack breaks and images that are wrong anyway take turns."""
    kinds = torch.where(is_right, 1 - survives.long(), 2).cpu()
    turns = (torch.nn.functional.one_hot(kinds, 3).cumsum(0)).gather(1, kinds[:, None])[:, 0]
    chosen = (3 * turns + kinds).argsort()[:_IMAGES]
    return chosen[kinds[chosen].argsort(stable=True)]


def adversarial_examples(sample: Sample, eps: float | None) -> Figure:
    if not eps:
        raise UsageError("the examples need a radius: give --eps, such as 0.1 or 8/255")
    (images, labels), model = sample.first(_CANDIDATES), sample.model
    twins = sample.judge(eps).adversarial(images, labels)
    with torch.no_grad():
        chosen = _of_each_kind(model(images).argmax(1) == labels, model(twins).argmax(1) == labels)
    images, twins = images[chosen], twins[chosen]
    radii = None if sample.loaded.why_not_certifiable else search_radius(model, images).tolist()
    figure, (top, bottom) = grid(2, len(images), 1.6, 2.3)
    for n, label in enumerate(labels[chosen].tolist()):
        show(top[n], images[n], sample.short_name(label))
        write_prediction(top[n], sample, images[n], label, "" if radii is None else f"\nradius {radii[n]:.3f}")
        show(bottom[n], twins[n])
        write_prediction(bottom[n], sample, twins[n], label)
    top[0].set_ylabel("image")
    bottom[0].set_ylabel(f"attacked, ε = {radius_text(eps)}")
    figure.suptitle(literal(f"{sample.label} on {sample.pair.split.dataset}"))
    return figure
