"""The training methods that `train` knows, by name."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...utils.errors import UsageError
from .classification import ClassificationConfig
from .task import Task


@dataclass(frozen=True)
class Plan:
    """What a method is told about the run."""

    steps: int
    """The number of updates."""
    criterion: Any
    """timm's loss for the run's smoothing and mixup."""
    input_size: tuple[int, ...]


@dataclass(frozen=True)
class Method:
    """`create` and `flags` are the arguments of `register_method`."""

    create: Callable[..., Task]
    flags: tuple[str, ...]
    uses_criterion: bool = True

    @property
    def settings(self) -> tuple[str, ...]:
        """All that it takes, beside those that every run has."""
        return (*self.flags, *(ClassificationConfig.flags() if self.uses_criterion else ()))


METHODS: dict[str, Method] = {}


def register_method(name: str, create: Callable[..., Task], flags: Sequence[str] = ()) -> None:
    """Add a training method, which `train(..., method=name)` then runs.

    Args:
        name: Its value of `--method`, in lower case.
        create: `(model, plan, **keywords) -> Task`. The model takes [0, 1]. `plan.steps` is the number of updates,
            and `plan.criterion` the run's loss. The keywords are `flags`, and the user's `--method-kwargs`.
        flags: The settings of `train` that it reads, such as `"eps"`. Those of other methods are refused.

    Example:
        >>> class InvertedTask(Task):
        ...     def losses(self, images, target):
        ...         yield self.criterion(self.logits(1 - images), target)
        >>> register_method("inverted", lambda model, plan: InvertedTask(model, plan.criterion))
    """
    if name in METHODS or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise UsageError(f"a method needs a name of its own, in lower case and without spaces, and {name!r} is not one")
    METHODS[name] = Method(create, tuple(flags))


register_method("standard", lambda model, plan: Task(model, plan.criterion))
