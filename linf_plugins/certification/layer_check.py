"""`check_layer`: test the registered rules of a layer against what the layer computes."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..models.containers import layers_of
from ..utils.errors import UsageError
from .bounds import Drift, Interval, largest_in_row
from .propagation import certifiable_layers, propagate_drift, propagate_layers
from .rules import first_without_rule, is_reproducible, lipschitz_constant, plain_copy, rules_for, training_boxes

_MAX_INPUTS = 256
_RADII = (0.0, 1e-7, 1e-5, 1e-2, 0.3, 3.0)
"""The half-widths of the boxes, relative to the inputs' magnitude. The smallest ones isolate rounding errors."""
_RANDOM_POINTS = 3
_PARAMETER_SHIFTS = (0.0, 10.0, -10.0)
_STATISTICS_SCALES = (0.1, 10.0)
_TRAINING_PASSES = 50
_TOLERANCE = 1e-4
"""The relative error allowed for rules that may ignore rounding, and for the width of the bounds on a point."""


class _RuleError(Exception):
    """A rule failed. Its arguments are the rule's name and what was wrong."""


def _run(layer: nn.Module, inputs: Tensor) -> Tensor:
    return layer(inputs.clone())  # the layer may work in place


def _slack(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Return, for each input, an error that rounding cannot exceed in a well-conditioned layer."""
    return _TOLERANCE * (1 + largest_in_row(inputs) + largest_in_row(outputs))


def _excess(outputs: Tensor, bounds: Interval) -> Tensor:
    """Return how far each input's output lies outside the bounds. NaN bounds claim nothing, so they count as 0."""
    excess = (bounds.lower.double() - outputs).maximum(outputs - bounds.upper.double())
    return excess.nan_to_num(0.0).flatten(1).amax(1)


def _rescaled(inputs: Tensor) -> Iterator[Tensor]:
    """Yield the inputs at several scales and offsets, since rounding errors depend on both."""
    yield inputs
    yield 1e-3 * inputs
    yield 3 * (inputs - inputs.mean())
    yield 1e3 * (inputs - inputs.mean())
    yield inputs + 1e3


def _steepest_signs(layer: nn.Module, inputs: Tensor) -> Tensor:
    """Return the signs of the gradient of one random output for each input, or ones if there is no gradient."""
    with torch.enable_grad():
        inputs = inputs.clone().requires_grad_()
        outputs = _run(layer, inputs).flatten(1)
        if not outputs.requires_grad:
            return torch.ones_like(inputs)
        chosen = outputs.gather(1, torch.randint(outputs.shape[1], (len(inputs), 1)))
        return torch.autograd.grad(chosen.sum(), inputs, materialize_grads=True)[0].sign()


def _points_in(layer: nn.Module, centre: Tensor, box: Interval) -> list[Tensor]:
    """Return the centre, the corners that move an output most, and random corners and interior points."""
    rising = _steepest_signs(layer, centre) > 0
    points = [centre, *box, box.upper.where(rising, box.lower), box.lower.where(rising, box.upper)]
    for _ in range(_RANDOM_POINTS):
        points.append(box.lower.where(torch.rand_like(centre) < 0.5, box.upper))
        points.append(box.lower.lerp(box.upper, torch.rand_like(centre)).clamp(*box))
    return points


def _check_interval(layer: nn.Module, box: Interval, outputs: list[Tensor]) -> None:
    bounds = propagate_layers(layers_of(layer), box.clone())
    if bounds.lower.shape != outputs[0].shape or bounds.upper.shape != outputs[0].shape:
        raise _RuleError("interval", f"its bounds do not have the shape of the output, {tuple(outputs[0].shape)}")
    excess = torch.stack([_excess(output, bounds) for output in outputs]).amax(0)
    if (excess > 0).any():
        is_rounding = (excess <= _slack(box.magnitude(), bounds.magnitude())).all()
        cause = ", which suggests that it ignores float32 rounding" if is_rounding else ""
        raise _RuleError("interval", f"an output lies {excess.max():.3g} outside its bounds{cause}")


def _check_training(layer: nn.Module, box: Interval, outputs: list[Tensor]) -> None:
    bounds = training_boxes(layers_of(layer), box.clone())[-1]
    for output in outputs:
        excess = _excess(output, bounds)
        if (excess > _slack(box.magnitude(), output)).any():
            raise _RuleError("training", f"an output lies {excess.max():.3g} outside its bounds")


def _check_gain(layer: nn.Module, points: list[Tensor], outputs: list[Tensor]) -> None:
    gain = lipschitz_constant(layers_of(layer))
    for point, output in zip(points[1:], outputs[1:], strict=True):
        input_change = largest_in_row(point.double() - points[0])
        output_change = largest_in_row(output.double() - outputs[0])
        too_large = output_change > gain * input_change + _slack(gain * point, output)
        if too_large.any():
            worst = (output_change - gain * input_change).where(too_large, 0).argmax()
            change = f"the output moves by {output_change[worst]:.6g} when the input moves by {input_change[worst]:.6g}"
            raise _RuleError("gain", f"it is {gain:.4g}, but {change}")


def _check_drift(layer: nn.Module, points: list[Tensor], outputs: list[Tensor]) -> None:
    for point, output in zip(points[1:], outputs[1:], strict=True):
        input_change = largest_in_row(point.double() - points[0])
        # Earlier layers pass on a slope and an offset, so split the change between the two: 2 · (d / 4) + d / 2.
        incoming = Drift.at(points[0].clone())._replace(slope=2.0, offset=input_change / 2)
        drift = propagate_drift(layers_of(layer), incoming)
        if not drift.value.allclose(outputs[0], rtol=0, atol=0, equal_nan=True):
            raise _RuleError("drift", "its value is not the layer's output, bit for bit")
        excess = largest_in_row(output.double() - outputs[0]) - (drift.slope * input_change / 4 + drift.offset)
        too_large = (excess > 0) & (input_change / 4 <= drift.reach)
        if too_large.any():
            is_rounding = (excess <= _slack(point, output))[too_large].all()
            cause = ", which suggests that it ignores float32 rounding" if is_rounding else ""
            raise _RuleError("drift", f"the output moves {excess[too_large].max():.3g} further than it allows{cause}")


def _has_rule(layer: nn.Module, rule: str) -> bool:
    return first_without_rule(rule, layers_of(layer)) is None


def _check_soundness(layer: nn.Module, inputs: Tensor) -> None:
    """Check every rule that bounds the layer, from the widest boxes to the narrowest."""
    for centre in _rescaled(inputs):
        magnitude = float(centre.abs().max()) or 1.0
        for radius in reversed(_RADII):
            box = Interval(centre - radius * magnitude, centre + radius * magnitude)
            points = _points_in(layer, centre, box)
            outputs = [_run(layer, point) for point in points]
            _check_interval(layer, box, outputs)
            if _has_rule(layer, "training"):
                _check_training(layer, box, outputs)
            if _has_rule(layer, "gain"):
                _check_gain(layer, points, outputs)
            if _has_rule(layer, "drift"):
                _check_drift(layer, points, outputs)


def _check_tightness(layer: nn.Module, inputs: Tensor) -> None:
    """Check that the bounds for a single point have almost no width, since infinite bounds would be sound too."""
    layers = layers_of(layer)
    slack = _slack(inputs, _run(layer, inputs))
    point = Interval(inputs, inputs)
    bounds = {"interval": propagate_layers(layers, point.clone())}
    if _has_rule(layer, "training"):
        bounds["training"] = training_boxes(layers, point.clone())[-1]
    for rule, (lower, upper) in bounds.items():
        width = largest_in_row(upper - lower)
        if not (width <= slack).all():
            raise _RuleError(rule, f"it is not tight: its bounds on a single point are {width.max():.3g} wide")
    if not _has_rule(layer, "drift"):
        return
    drift = propagate_drift(layers, Drift.at(inputs.clone()))
    if not (drift.offset <= slack).all():
        raise _RuleError("drift", f"it is not tight: it allows {drift.offset.max():.3g} for rounding")
    gain = lipschitz_constant(layers)
    if _has_rule(layer, "gain") and abs(gain - drift.slope) > 0.01 * drift.slope:
        raise _RuleError("gain", f"it is {gain:.4g}, but the Lipschitz constant of the drift rule is {drift.slope:.4g}")


def _check_equal(rule: str, actual: Tensor, expected: Tensor, slack: Tensor | float) -> None:
    if actual.shape != expected.shape or not (largest_in_row(actual - expected) <= slack).all():
        raise _RuleError(rule, "it does not compute the layer's output")


def _check_other_forms(layer: nn.Module, inputs: Tensor) -> None:
    """Check the rules that restate the layer for export and for CROWN-IBP."""
    outputs = _run(layer, inputs)
    slack = _slack(inputs, outputs)
    _check_equal("plain", _run(plain_copy(layer).eval(), inputs), outputs, 0.0 if is_reproducible(layer) else slack)
    if layers_of(layer) != [layer]:
        return
    rules = rules_for(layer)
    if rules.affine:
        weight, bias = rules.affine(layer, torch.float64)
        _check_equal("affine", inputs.double() @ weight.T + bias, outputs, slack)
    if rules.transposed:
        functions = nn.functional.normalize(torch.randn(len(inputs), 4, outputs[0].numel()), p=1, dim=2)
        slopes, offset = rules.transposed(layer, functions, inputs.shape[1:])
        expected = (functions @ outputs.flatten(1)[..., None])[..., 0]
        _check_equal("transposed", (slopes @ inputs.flatten(1)[..., None])[..., 0] + offset, expected, slack)
    if rules.lines:
        box = Interval(inputs - 3 * torch.rand_like(inputs), inputs + 3 * torch.rand_like(inputs))
        below, above, intercept = rules.lines(layer, box)
        for point in _points_in(layer, inputs, box):
            if (_excess(_run(layer, point), Interval(below * point, above * point + intercept)) > slack).any():
                raise _RuleError("lines", "the layer does not lie between its two lines")


def _variants(layer: nn.Module, inputs: Tensor) -> Iterator[tuple[str, nn.Module]]:
    """Yield the layer, and copies in states that training could reach, each with a phrase for error messages."""
    yield "", layer
    for shift in _PARAMETER_SHIFTS if list(layer.parameters()) else ():
        variant = copy.deepcopy(layer)
        for parameter in variant.parameters():
            parameter.add_(shift + 3 * torch.randn_like(parameter))
        yield " once noise is added to its parameters", variant
    for scale in _STATISTICS_SCALES if list(layer.buffers()) else ():
        variant = copy.deepcopy(layer).train()
        for _ in range(_TRAINING_PASSES):
            _run(variant, scale * inputs)
        if not all(map(torch.equal, variant.buffers(), layer.buffers())):
            yield " once training has updated its buffers", variant.eval()


def check_layer(layer: nn.Module, inputs: Tensor) -> None:
    """Test the rules that were registered for a layer, and raise if one is unsound or not tight.

    The layer runs on corners and interior points of boxes around the inputs, at scales from a single float32 step
    upward. Each bounding rule must contain every output, and be tight for a zero-width box. Initial values can hide a
    mistake, so the checks are repeated with other parameters, and after training mode has updated the buffers. They are
    seeded, and run on CPU copies of the layer. Passing them is evidence, not proof, so check a trained layer too.

    Args:
        layer: A layer whose type was given to `register_layer`, or a `Sequential` of such layers.
        inputs: A batch of typical inputs. At most 256 are used.

    Raises:
        UsageError: If a rule fails. The message names the rule.

    Examples:
        >>> check_layer(Distance(8, 4), torch.rand(64, 8))
    """
    if not (isinstance(inputs, Tensor) and inputs.ndim >= 2 and inputs.numel() and inputs.isfinite().all()):
        raise UsageError("inputs must be a finite, non-empty tensor with the batch first, such as torch.rand(64, 8)")
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        inputs = inputs[:_MAX_INPUTS].to("cpu", torch.float32, copy=True)
        layer = copy.deepcopy(layer).cpu().eval()
        certifiable_layers(layer)
        for condition, variant in _variants(layer, inputs):
            try:
                _check_soundness(variant, inputs)
                _check_tightness(variant, inputs)
                _check_other_forms(variant, inputs)
            except _RuleError as error:
                rule, problem = error.args
                raise UsageError(f"the {rule} rule of {type(layer).__name__} fails{condition}: {problem}") from None
