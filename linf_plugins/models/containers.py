"""A model as the list of layers that it runs."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..layers import Sequential

Parts = Callable[[Any], Iterable[nn.Module]]


def methods_of(kind: type) -> dict[str, Any]:
    """The code that can decide a module's output. It is noted at registration, so that a later patch shows."""
    names = [name for name in dir(kind) if name in ("forward", "__call__") or not hasattr(nn.Module, name)]
    members = {name: inspect.getattr_static(kind, name) for name in names}
    return {name: member for name, member in members.items() if callable(member) or isinstance(member, property)}


@dataclass(frozen=True)
class Container:
    parts: Parts
    methods: dict[str, Any]


CONTAINERS: dict[type, Container] = {}


def register_container(kind: type, parts: Parts) -> None:
    """`parts` must be what the container's `forward` runs, in order, and all that it does."""
    CONTAINERS[kind] = Container(parts, methods_of(kind))


def modules_run_by(model: nn.Module) -> Iterator[nn.Module]:
    """Containers and layers, in order. Types are exact: a subclass may run anything, so it is not opened."""
    yield model
    if container := CONTAINERS.get(type(model)):
        for part in container.parts(model):
            yield from modules_run_by(part)


def layers_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in modules_run_by(model) if type(module) not in CONTAINERS]


register_container(nn.Sequential, iter)
register_container(Sequential, iter)
register_container(nn.Identity, lambda _: ())
