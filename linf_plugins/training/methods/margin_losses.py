"""The losses of certified training, and the differentiable bounds on margins that they use.

A margin is the true class's logit minus another class's, so it is 0 for the true class itself. Each loss returns one
value for each example. The bounds here ignore rounding; proofs use those in `certification`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...certification import Interval
from ...certification.margins import folded_margins, worst_margin
from ...certification.rules import first_without_rule, lipschitz_constant, rules_for, training_boxes
from ...layers import Distance, DistanceHead
from ...layers.sequential import run_layers
from ...models.containers import layers_of
from ...utils.errors import UsageError
from ...utils.modules import device_of

_MAX_FOLDED_CLASSES = 16
"""With more classes than this, the last layer is folded into only the `_RIVALS` smallest margins of each example."""
_RIVALS = 8


def margins_of(logits: Tensor, target: Tensor) -> Tensor:
    """Return the margin of the true class over each class."""
    return logits.gather(1, target[:, None]) - logits


def cross_entropy(margins: Tensor, target: Tensor) -> Tensor:
    """Return the cross-entropy of any logits that have these margins."""
    return F.cross_entropy(-margins, target, reduction="none")


def hinge(least_margins: Tensor, mix: float) -> Tensor:
    """Return the multi-class hinge loss, with weight `mix` on the worst class and the rest on the mean over classes."""
    shortfall = (-least_margins).relu()
    return mix * shortfall.amax(1) + (1 - mix) * shortfall.mean(1)


def scaled(margins: Tensor, target: Tensor, target_margin: float, scale: Tensor, weight: float) -> Tensor:
    """Return a clipped hinge loss plus scaled cross-entropy. Only the latter has a gradient for misclassifications."""
    clipped = (1 - worst_margin(margins, target) / max(target_margin, torch.finfo(margins.dtype).eps)).clamp(0, 1)
    return clipped + weight * cross_entropy(scale * margins, target)


def interval(margins: Tensor, least_margins: Tensor, target: Tensor, kappa: float) -> Tensor:
    """Return the IBP loss: weight `kappa` on the worst-case cross-entropy, and the rest on the clean one."""
    return kappa * cross_entropy(least_margins, target) + (1 - kappa) * cross_entropy(margins, target)


def class_weights(counts: Tensor) -> Tensor:
    """Return weights of at least 1 that give every class at least half the total weight of the most common one."""
    counts = counts + 10  # so that no class looks rare in the first few batches of balanced data
    return (counts.max() / (2 * counts)).clamp_min(1)


def first_interval_layer(layers: Sequence[nn.Module]) -> int:
    """Return the index at which interval bounds take over from the Lipschitz bound, or `len(layers)` if they do not."""
    not_lipschitz = first_without_rule("gain", layers)
    if not_lipschitz is None:
        return len(layers)
    if first_without_rule("training", layers) is None:
        return 0
    first = next(n for n, layer in enumerate(layers) if first_without_rule("gain", [layer]) is not None)
    unbounded = first_without_rule("training", layers[first:])
    if unbounded is not None:
        raise UsageError(
            f"cannot train for certificates: from its first {type(not_lipschitz).__name__} on, the model is not "
            f"Lipschitz and needs interval bounds, but a {type(unbounded).__name__} has no rule for them in training"
        )
    return first


def _crown_margins(layers: Sequence[nn.Module], inputs: Sequence[Interval], slopes: Tensor, offset: Tensor) -> Tensor:
    """Bound the margins `slopes @ output + offset` by propagating them backward as far as the layers' rules allow."""
    box = inputs[-1]
    for layer, before in zip(reversed(layers), reversed(inputs[:-1]), strict=True):
        rules = rules_for(layer)
        if rules.affine and before.lower.ndim == 2:
            weight, bias = rules.affine(layer, before.lower.dtype)
            offset = offset + slopes @ bias
            slopes = slopes @ weight
        elif rules.transposed:
            slopes, added = rules.transposed(layer, slopes, before.lower.shape[1:])
            offset = offset + added
        elif rules.lines:  # a margin that decreases with an activation is bounded by the line above it
            below, above, intercept = (each.flatten(1) for each in rules.lines(layer, before))
            offset = offset + (slopes.clamp_max(0) @ intercept[..., None]).squeeze(-1)
            slopes = slopes * torch.where(slopes < 0, above[:, None], below[:, None])
        else:
            break
        box = before
    lower, upper = (end.flatten(1)[..., None] for end in box)
    return offset + (slopes @ (upper + lower) / 2 - slopes.abs() @ (upper - lower) / 2).squeeze(-1)


def _linear_margins(weight: Tensor, bias: Tensor, box: Interval, target: Tensor) -> Tensor:
    """Return lower bounds on the margins of a final linear layer over a box of its inputs.

    Folding the layer into every margin is exact, but needs a batch × classes × features tensor. With many classes,
    only each example's strongest rivals are folded, and the other margins keep their looser interval bounds.
    """
    centre = (box.upper + box.lower) / 2
    radius = (box.upper - box.lower) / 2
    if len(weight) <= _MAX_FOLDED_CLASSES:
        return folded_margins(weight, bias, centre, radius, target)

    margins = margins_of(F.linear(centre, weight, bias), target)
    logit_radius = F.linear(radius, weight.abs())
    bounds = margins - logit_radius - logit_radius.gather(1, target[:, None])
    rivals = bounds.detach().scatter(1, target[:, None], torch.inf).topk(_RIVALS, largest=False, sorted=False).indices
    differences = F.embedding(target, weight)[:, None] - F.embedding(rivals, weight)
    folded = margins.gather(1, rivals) - (differences.abs() * radius[:, None]).sum(2)
    return bounds.scatter(1, rivals, folded.to(bounds.dtype)).scatter(1, target[:, None], 0.0)


def least_margins(
    layers: Sequence[nn.Module], box: Interval, target: Tensor, crown_weight: Tensor | None = None
) -> Tensor:
    """Return lower bounds on the margins by IBP, mixed with CROWN-IBP's tighter bounds if `crown_weight` is given."""
    *body, last = layers
    affine = rules_for(last).affine
    if not affine:
        lower, upper = training_boxes(layers, box)[-1]
        return (lower.gather(1, target[:, None]) - upper).scatter(1, target[:, None], 0.0)
    boxes = training_boxes(body, box)
    weight, bias = affine(last, boxes[-1].lower.dtype)
    bounds = _linear_margins(weight, bias, boxes[-1], target)
    if crown_weight is None:
        return bounds
    tighter = _crown_margins(body, boxes, weight[target, None] - weight, bias[target, None] - bias)
    return bounds + crown_weight * (tighter - bounds)


class LogitsAndBounds(nn.Module):
    """The part of a certified training step that is compiled and distributed.

    It runs the same list of layers that a proof will bound, and holds the scale that the scaled loss learns.
    """

    def __init__(self, module: nn.Module, domain: Sequence[float] | None) -> None:
        super().__init__()
        self.module = module
        self.domain = domain
        layers = layers_of(module)
        first = first_interval_layer(layers)
        self.lipschitz_layers = layers[:first]
        self.interval_layers = layers[first:]
        self.scale = nn.Parameter(torch.ones((), device=device_of(module)))
        self.gain = lipschitz_constant(self.lipschitz_layers)

    def forward(
        self,
        images: Tensor,
        target: Tensor,
        eps: Tensor,
        crown_weight: Tensor | None,
        fading_gain: Tensor | None,
        **relaxation: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the logits and, if the network needs interval bounds, lower bounds on its margins within `eps`."""
        checkpointing = getattr(self.module, "grad_checkpointing", False)
        features = images
        for layer in self.lipschitz_layers:
            features = run_layers([layer], features, relaxation, checkpointing)
            if fading_gain is not None and isinstance(layer, Distance) and not isinstance(layer, DistanceHead):
                features = features * fading_gain
        if not self.interval_layers:
            return features, None
        box = Interval(features - eps * self.gain, features + eps * self.gain)
        if self.domain and not self.lipschitz_layers:
            box = Interval(box.lower.clamp(*self.domain), box.upper.clamp(*self.domain))
        logits = run_layers(self.interval_layers, features, relaxation, checkpointing)
        return logits, least_margins(self.interval_layers, box, target, crown_weight)
