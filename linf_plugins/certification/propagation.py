"""Check that a model runs exactly the layers that it lists, and propagate bounds through them."""

import inspect
from collections.abc import Sequence
from types import MethodType

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from ..layers.branches import members_of
from ..models.containers import CONTAINERS, layers_of, modules_run_by
from ..utils.errors import UsageError
from .bounds import SAFE_SIZE, Drift, Interval
from .rules import RULES, rules_for

PLAIN_TENSORS = (Tensor, nn.Parameter)
"""The tensor types that a model may hold. A subclass, such as a quantised weight, may compute anything."""


def is_certifiable(model: nn.Module) -> bool:
    """Return True if every layer has rules. A proof may still be refused, for example because of a hook."""
    return all(type(layer) in RULES and all(map(is_certifiable, members_of(layer))) for layer in layers_of(model))


def why_not_certifiable(model: nn.Module) -> str | None:
    """Return the reason why `certify` refuses a model in evaluation mode, or None if it accepts it."""
    try:
        certifiable_layers(model)
    except UsageError as error:
        return str(error)
    return None


def _is_bound_to(attribute: object, method: object, module: nn.Module) -> bool:
    """Return True if `attribute` is the class's own method, which accelerate's `unwrap_model` leaves on an instance."""
    return isinstance(attribute, MethodType) and attribute.__func__ is method and attribute.__self__ is module


def _check_code(module: nn.Module) -> None:
    """Raise if the module may run other code than it did when its rules were registered."""
    kind = type(module)
    methods = CONTAINERS[kind].methods if kind in CONTAINERS else rules_for(module).methods
    refusal = f"cannot certify a {kind.__name__}"
    if module._forward_hooks or module._forward_pre_hooks:
        raise UsageError(f"{refusal} with forward hooks: they may change its output")
    if module._compiled_call_impl is not None:
        raise UsageError(f"{refusal} that has been compiled: torch.compile may round differently")
    for name, attribute in (vars(module) | module._modules).items():
        is_method = name in methods or name in ("_call_impl", "_wrapped_call_impl")
        if is_method and not _is_bound_to(attribute, methods.get(name), module):
            raise UsageError(f"{refusal} whose {name} has been replaced: it may change the output")
    for name, method in methods.items():
        if inspect.getattr_static(kind, name, None) is not method:
            raise UsageError(f"{refusal} after {name} has been replaced on its class: it may change the output")


def _check_tensors(module: nn.Module) -> None:
    """Raise unless the module's own floating-point tensors are plain float32."""
    refusal = f"proofs are for float32 networks, but a {type(module).__name__} holds"
    attributes = [value for value in vars(module).values() if isinstance(value, Tensor)]
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False), *attributes):
        if type(tensor) not in PLAIN_TENSORS:
            raise UsageError(f"{refusal} a {type(tensor).__name__}")
        if tensor.is_floating_point() and tensor.dtype != torch.float32:
            raise UsageError(f"{refusal} {tensor.dtype}; call model.float()")


def certifiable_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers of the model, or raise an error that says why it cannot be certified."""
    if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
        raise UsageError("cannot certify while forward hooks are registered for all modules: they may change outputs")
    for module in modules_run_by(model):
        _check_code(module)
        _check_tensors(module)
    layers = layers_of(model)
    for layer in layers:
        for member in members_of(layer):
            certifiable_layers(member)
    if model.training or any(layer.training for layer in layers):
        raise UsageError(
            "cannot certify a model in training mode, where the output depends on the batch; call model.eval()"
        )
    return layers


def _cannot_overflow(box: Interval) -> Tensor:
    return (box.lower.flatten(1).amin(1) > -SAFE_SIZE) & (box.upper.flatten(1).amax(1) < SAFE_SIZE)


def propagate_layers(layers: Sequence[nn.Module], box: Interval) -> Interval:
    """Bound the output of the layers. If any value could overflow or is NaN, that input's bounds are NaN."""
    safe = _cannot_overflow(box)
    for layer in layers:
        box = Interval(*rules_for(layer).interval(layer, box))
        if len(box.lower) != len(safe):
            raise UsageError(f"cannot certify a model whose {type(layer).__name__} changes the size of the batch")
        safe &= _cannot_overflow(box)
    safe = safe.reshape(-1, *[1] * (box.lower.ndim - 1))
    return Interval(box.lower.where(safe, torch.nan), box.upper.where(safe, torch.nan))


def propagate_drift(layers: Sequence[nn.Module], drift: Drift) -> Drift:
    """Run the layers and bound how far their output can move. A layer without a drift rule makes the bound infinite."""
    for layer in layers:
        rule = rules_for(layer).drift
        if rule:
            drift = rule(layer, drift)
        else:
            drift = drift._replace(value=layer(drift.value), offset=drift.offset + torch.inf)
    return drift


@torch.no_grad()
def propagate(model: nn.Module, box: Interval) -> Interval:
    """Return bounds on the output of the model over a box of inputs."""
    return propagate_layers(certifiable_layers(model), box)
