"""Flatten a model into the list of layers that it runs."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..layers import Sequential

Parts = Callable[[Any], Iterable[nn.Module]]


def methods_of(kind: type) -> dict[str, object]:
    """Return the methods that can affect a module's output. Registration stores them, to detect later patching."""
    names = [name for name in dir(kind) if name in ("forward", "__call__") or not hasattr(nn.Module, name)]
    members = {name: inspect.getattr_static(kind, name) for name in names}
    return {name: member for name, member in members.items() if callable(member) or isinstance(member, property)}


@dataclass(frozen=True)
class Container:
    """A registered type of module that does nothing but run its parts in order."""

    parts: Parts
    methods: dict[str, object]


CONTAINERS: dict[type, Container] = {}


def register_container(kind: type, parts: Parts) -> None:
    """Register a container type. Its `forward` must run `parts(module)` in order, and do nothing else."""
    CONTAINERS[kind] = Container(parts, methods_of(kind))


def modules_run_by(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the containers and layers in order. A container's subclass may run anything, so it counts as a layer."""
    yield model
    if type(model) in CONTAINERS:
        for part in CONTAINERS[type(model)].parts(model):
            yield from modules_run_by(part)


def layers_of(model: nn.Module) -> list[nn.Module]:
    """Return the layers that a model runs, in order and without their containers."""
    return [module for module in modules_run_by(model) if type(module) not in CONTAINERS]


register_container(nn.Sequential, iter)
register_container(Sequential, iter)
register_container(nn.Identity, lambda _: ())
