"""One update of the weights. It never asks which method it is running."""

import inspect
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from timm.utils import dispatch_clip_grad
from torch import Tensor
from torch.optim import Optimizer

from ..layers.sequential import has_relaxation
from ..ops import denormals_flushed
from ..utils.errors import UsageError, as_usage_error
from .methods import Task
from .optimizers import learning_rate


@dataclass
class Stepper:
    task: Task
    optimizer: Optimizer
    amp_dtype: torch.dtype | None = None
    accumulation: int = 1
    clip_grad: float | None = None
    clip_mode: str = "norm"

    def __post_init__(self) -> None:
        self.scaler = torch.amp.GradScaler(self.task.device.type, enabled=self.amp_dtype == torch.float16)
        self.has_distances = has_relaxation(self.task.network)
        self.measures: dict[str, Tensor] = {}
        """The numbers that the task reported in the last update."""

    @property
    def lr(self) -> float:
        return learning_rate(self.optimizer)

    def backward(self, batches: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
        """Fill the gradients from `accumulation` batches, and return the mean loss."""
        self.optimizer.zero_grad()
        self.measures = {}
        left, total = self.accumulation * self.task.branches, torch.zeros((), device=self.task.device)
        for images, target in batches:
            losses = self.task.losses(images, target)
            for _ in range(self.task.branches):
                left -= 1
                with self.task.no_sync() if left else nullcontext():
                    with torch.autocast(self.task.device.type, self.amp_dtype, enabled=self.amp_dtype is not None):
                        loss = next(losses) / self.accumulation
                    self.scaler.scale(loss).backward()
                total += loss.detach()
            next(losses, None)  # let the task finish
            for name, value in self.task.take_report().items():
                if not value.ndim:
                    self.measures[name] = self.measures.get(name, 0) + value.detach().float() / self.accumulation
        if left:
            raise UsageError("the dataset ended before its stated length; check --train-num-samples")
        return total

    def update(self, step: int) -> None:
        if self.clip_grad is not None:
            self.scaler.unscale_(self.optimizer)
            parameters = self.task.get_clip_parameters(exclude_head=self.clip_mode == "agc")
            dispatch_clip_grad(list(parameters), self.clip_grad, self.clip_mode)
        # Most distance weights get no gradient, so their moments decay to denormals, and rounding keeps them there.
        with denormals_flushed(self.task.device) if self.has_distances else nullcontext():
            self.task.after_backward(self.lr)
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.task.update_ema(step + 1)

    def distribute(self, device: torch.device) -> None:
        """Buffers are averaged at the end of an epoch, and not broadcast in every step."""
        keywords = inspect.signature(torch.nn.parallel.DistributedDataParallel).parameters
        keyword = (
            "forward_sync_buffers" if "forward_sync_buffers" in keywords else "broadcast_buffers"
        )  # in older torch
        self.task.prepare_distributed([device] if device.type == "cuda" else None, **{keyword: False})

    def state_dict(self) -> dict[str, Any]:
        """In the layout of timm's checkpoints."""
        weights = self.task.get_checkpoint_state() | self.task.get_checkpoint_state(ema=True)
        return {**weights, "optimizer": self.optimizer.state_dict(), "amp_scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with as_usage_error("the checkpoint does not fit the model"):
            self.task.model.load_state_dict(state["state_dict"])
        self.task.load_task_state(state.get("task_state"))
        if self.task.has_ema():
            self.task.load_checkpoint_state(state["state_dict_ema"], ema=True)
        self.optimizer.load_state_dict(state["optimizer"])
        self.scaler.load_state_dict(state["amp_scaler"])
