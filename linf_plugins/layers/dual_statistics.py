"""A second set of running statistics, kept outside the model so that it stays a plain timm model."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

_NAMES = ("running_mean", "running_var", "num_batches_tracked")


class DualStatistics:
    """A copy of every running statistic in a model, for the adversarial branch of training (AdvProp).

    timm's `SplitBatchNorm2d` splits each batch by position, so it cannot be used for separate forward passes.

    Args:
        model: A network with BatchNorm or the like.

    Examples:
        >>> norm = torch.nn.BatchNorm1d(3)
        >>> with DualStatistics(norm).in_use():
        ...     _ = norm(torch.rand(4, 3))
        >>> int(norm.num_batches_tracked)
        0
    """

    def __init__(self, model: nn.Module) -> None:
        self.owners = {
            f"{prefix}.{name}": (module, name)
            for prefix, module in model.named_modules()
            for name, _ in module.named_buffers(recurse=False)
            if name in _NAMES
        }
        self.tensors: dict[str, Tensor] = {}
        self._copy_new_statistics()

    def _copy_new_statistics(self) -> None:
        """Copy the statistics that have no copy yet. A lazy layer has its own only after its first call."""
        for key, (module, name) in self.owners.items():
            if key not in self.tensors and not is_lazy(getattr(module, name)):
                self.tensors[key] = getattr(module, name).clone()

    @contextmanager
    def in_use(self, keep_updates: bool = True) -> Iterator[None]:
        """Within this context, the model reads and updates the copy instead of its own statistics."""
        self._copy_new_statistics()
        originals = {key: getattr(module, name) for key, (module, name) in self.owners.items()}
        try:
            for key in self.tensors:
                module, name = self.owners[key]
                self.tensors[key] = self.tensors[key].to(originals[key])  # the model may have moved
                setattr(module, name, self.tensors[key] if keep_updates else self.tensors[key].clone())
            yield
        finally:
            for key, (module, name) in self.owners.items():
                setattr(module, name, originals[key])
