"""The device that a run trains on, and communication between the processes that `torchrun` starts."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from timm.utils.distributed import init_distributed_device_so
from torch import Tensor, distributed

from ..data import Shard
from ..utils.errors import as_usage_error
from ..utils.modules import choose_device, default_device


@contextmanager
def processes(device: str | None) -> Iterator[tuple[torch.device, Shard]]:
    """Join the other processes if `torchrun` started any, and yield this process's device and shard.

    A process group that the caller created is used and left open. Under `torchrun` the group cannot be created a
    second time, so enter this once around all runs.
    """
    if distributed.is_initialized():
        yield choose_device(device), Shard(distributed.get_rank(), distributed.get_world_size())
    elif int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield choose_device(device), Shard()
    else:
        # timm selects this process's GPU first. Otherwise every process would open a context on GPU 0.
        with as_usage_error("cannot start distributed training; each process needs a device of its own"):
            world = init_distributed_device_so(device or default_device())
        try:
            yield choose_device(world["device"]), Shard(world["global_rank"], world["world_size"])
        finally:
            distributed.destroy_process_group()


def is_primary() -> bool:
    """Return True in the process that prints and writes files: rank 0, or the only process."""
    return not distributed.is_initialized() or distributed.get_rank() == 0


def max_over_processes(value: float, device: torch.device) -> float:
    """Return the largest value that any process passes. Decisions based on it are the same in all processes."""
    if not distributed.is_initialized():
        return value
    largest = torch.tensor(float(value), device=device)
    distributed.all_reduce(largest, distributed.ReduceOp.MAX)
    return largest.item()


@torch.no_grad()
def average_gradients(parameters: Iterable[Tensor]) -> None:
    """Replace each gradient by its mean over all processes, in one collective call."""
    gradients = []
    for parameter in parameters:
        if parameter.requires_grad:
            if parameter.grad is None:  # Another process may have used this parameter.
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    distributed.all_reduce(flat.div_(distributed.get_world_size()))
    means = flat.split([gradient.numel() for gradient in gradients])
    for gradient, mean in zip(gradients, means, strict=True):
        gradient.copy_(mean.view_as(gradient))


@contextmanager
def fast_arithmetic(enabled: bool) -> Iterator[None]:
    """Turn on TF32 and cuDNN's benchmark mode temporarily, as timm's train.py does for the whole process."""
    if not enabled:
        yield
        return
    matmul = torch.backends.cuda.matmul
    was_benchmarking = torch.backends.cudnn.benchmark
    precision = matmul.fp32_precision
    # torch has an older and a newer TF32 switch, and reading the older one raises while they disagree. Inductor reads
    # it in torch 2.9 and 2.10 (pytorch#166387), so set the older one, which keeps both in step.
    try:
        allowed_tf32 = matmul.allow_tf32
    except RuntimeError:
        allowed_tf32 = precision != "tf32"
    if not allowed_tf32:
        matmul.allow_tf32 = True
    matmul.fp32_precision = "tf32"
    torch.backends.cudnn.benchmark = True
    try:
        yield
    finally:
        if not allowed_tf32:
            matmul.allow_tf32 = False
        matmul.fp32_precision = precision
        torch.backends.cudnn.benchmark = was_benchmarking
