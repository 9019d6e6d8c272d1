"""Support for tracing with `torch.fx`, and a clear refusal of TorchScript."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn, TypeVar

from torch import Tensor, fx, nn

from ..utils.errors import UsageError

Forward = TypeVar("Forward", bound=Callable[..., Tensor])


def leaf(forward: Forward) -> Forward:
    """Decorate a `forward` that branches on its input, so that any tracer records the layer as a single call."""

    @wraps(forward)
    def run_or_record(layer: nn.Module, x: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(x, fx.Proxy) and type(layer).forward is run_or_record:  # a subclass's forward may do more
            tracer: Any = x.tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(layer), (x, *args), kwargs)
        return forward(layer, x, *args, **kwargs)

    return run_or_record  # type: ignore[return-value]


@fx.wrap
def _reject_relaxation(x: Tensor, relaxation: Any) -> Tensor:
    if relaxation:
        raise UsageError(f"a traced network cannot be relaxed, so it takes no {next(iter(relaxation))}")
    return x


def exact_if_traced(x: Tensor, relaxation: Any) -> tuple[Tensor, dict[str, Any]]:
    """Drop the relaxation during tracing, where `**relaxation` is a single proxy that cannot be unpacked."""
    return (_reject_relaxation(x, relaxation), {}) if isinstance(relaxation, fx.Proxy) else (x, relaxation)


def refuse_torchscript(module: nn.Module) -> NoReturn:
    """Raise an error that names the alternatives. Assign this function to a class's `__prepare_scriptable__`."""
    raise UsageError(
        f"TorchScript is deprecated, and cannot compile a {type(module).__name__}; use torch.compile or torch.export, "
        "or for a certifiable model linf_plugins.to_plain_torch or linf export"
    )
