"""Copies to an accelerator that the host does not wait for."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

Batch = tuple[Tensor, Tensor]


def to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A copy from ordinary memory would wait for all the device's pending work. One from pinned memory does not."""
    if not tensor.is_cpu or torch.device(device).type in ("cpu", "mps"):  # Apple's GPUs have no pinned memory
        return tensor.to(device)
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def prefetch(batches: Iterable[Batch], device: torch.device | str) -> Iterator[Batch]:
    """Each batch is on its way to the device before the one before it is used."""
    if torch.device(device).type == "cpu":
        yield from batches
        return
    waiting: list[Batch] = []
    for images, labels in batches:
        waiting.append((to_device(images, device), to_device(labels, device)))
        if len(waiting) == 2:
            yield waiting.pop(0)
    yield from waiting
