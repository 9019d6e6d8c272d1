"""The device that a run is on, and the processes that share it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from timm.utils.distributed import init_distributed_device_so
from torch import distributed

from ..data import Shard
from ..utils.modules import choose_device


@contextmanager
def processes(device: str | None) -> Iterator[tuple[torch.device, Shard]]:
    """Join the other processes, if `torchrun` started any. A group that the caller has made is used, and left open."""
    if distributed.is_initialized():
        yield choose_device(device), Shard(distributed.get_rank(), distributed.get_world_size())
    elif int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield choose_device(device), Shard()
    else:
        # Not choose_device: every process would open a context on the first GPU.
        world = init_distributed_device_so(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        try:
            yield torch.device(world["device"]), Shard(world["global_rank"], world["world_size"])
        finally:
            distributed.destroy_process_group()


@contextmanager
def fast_arithmetic(wanted: bool) -> Iterator[None]:
    """TF32 and cuDNN's benchmark mode, as in timm's train.py. They are for ordinary models, and only inside."""
    if not wanted:
        yield
        return
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.fp32_precision, cudnn.benchmark  # reading `allow_tf32` raises once a program has set this
    matmul.fp32_precision, cudnn.benchmark = "tf32", True
    try:
        yield
    finally:
        matmul.fp32_precision, cudnn.benchmark = before
