"""One update of the weights, for any training method."""

import inspect
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from timm.utils import dispatch_clip_grad
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..layers.sequential import has_relaxation
from ..ops import denormals_flushed, load_backend
from ..utils.errors import UsageError, as_usage_error
from .distributed import average_gradients
from .methods.task import Task
from .optimizers import learning_rate

_EMA_HORIZON = 20
"""The moving average of the weights covers at most about 1/20 of the steps taken so far."""


def ema_decay_cap(updates: int) -> float:
    """Return the highest decay that the moving average uses after this many updates."""
    return updates / (updates + _EMA_HORIZON)


@dataclass
class Stepper:
    """Run a task's forward and backward passes and the optimiser's step, with accumulation, AMP, clipping and EMA."""

    task: Task
    optimizer: Optimizer
    amp_dtype: torch.dtype | None = None
    accumulation: int = 1
    clip_grad: float | None = None
    clip_mode: str = "norm"

    def __post_init__(self) -> None:
        self.scaler = torch.amp.GradScaler(self.task.device.type, enabled=self.amp_dtype == torch.float16)
        self.has_distances = has_relaxation(self.task.model)
        if self.has_distances:
            load_backend(self.task.device)  # if its kernels are not available, warn before training starts
        self.is_distributed = False
        self.max_ema_decay = self.task.trainable_module_ema.decay if self.task.has_ema() else None
        self.metrics: dict[str, Tensor] = {}
        """The scalars that the task reported during the last call of `backward`, averaged over its batches."""

    @property
    def lr(self) -> float:
        return learning_rate(self.optimizer)

    def backward(self, batches: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
        """Compute the gradients from `accumulation` batches, and return the mean loss."""
        self.optimizer.zero_grad()
        self.metrics = {}
        # DistributedDataParallel must know in advance which backward pass is the last, but a task may yield any number
        # of losses. So its own reduction stays off, and the gradients are averaged once they are complete.
        with self.task.no_sync():
            losses = [self._backward_batch(images, target) for images, target in batches]
        if len(losses) < self.accumulation:
            raise UsageError("the dataset ended before its stated length; check --train-num-samples")
        if self.is_distributed:
            average_gradients(parameter for group in self.optimizer.param_groups for parameter in group["params"])
        return torch.stack(losses).sum()

    def _backward_batch(self, images: Tensor, target: Tensor) -> Tensor:
        """Backpropagate each loss of one batch before the task computes the next, and return their sum."""
        total = torch.zeros((), device=self.task.device)
        scalars: dict[str, Tensor] = {}
        losses = self.task.losses(images, target)
        while True:
            with torch.autocast(self.task.device.type, self.amp_dtype, enabled=self.amp_dtype is not None):
                loss = next(losses, None)
            scalars |= {name: value.detach() for name, value in self.task.take_report().items() if not value.ndim}
            if loss is None:
                break
            loss = loss / self.accumulation
            # The next loss may come from the same forward pass. If not, `del` frees the graph before the next one.
            self.scaler.scale(loss).backward(retain_graph=True)
            total += loss.detach()
            del loss
        for name, value in scalars.items():
            self.metrics[name] = self.metrics.get(name, 0) + value.float() / self.accumulation
        return total

    def update(self, step: int) -> None:
        """Clip the gradients, and update the weights and their moving average. `step` counts from 0."""
        if self.clip_grad is not None:
            self.scaler.unscale_(self.optimizer)
            parameters = self.task.get_clip_parameters(exclude_head=self.clip_mode == "agc")
            dispatch_clip_grad(list(parameters), self.clip_grad, self.clip_mode)
        # Most distance weights get no gradient, so their moments decay to denormals, and rounding keeps them there.
        with denormals_flushed(self.task.device) if self.has_distances else nullcontext():
            self.task.after_backward(self.lr)
            self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.max_ema_decay is not None:
            # timm's decay suits runs of 100,000s of steps. In a short run it would preserve the untrained weights.
            updates = step + 1
            self.task.trainable_module_ema.decay = min(self.max_ema_decay, ema_decay_cap(updates))
            self.task.update_ema(updates)

    def distribute(self) -> None:
        """Wrap the task's model in DistributedDataParallel, which also copies rank 0's weights to every process."""
        # The trainer averages buffers after each epoch, so they need no broadcast in every step.
        is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        sync_buffers = "forward_sync_buffers" if is_renamed else "broadcast_buffers"
        # With device_ids, it would move scalars such as p to the GPU, and each layer would wait to read them back.
        self.task.prepare_distributed(None, **{sync_buffers: False})
        self.is_distributed = True

    def state_dict(self) -> dict[str, Any]:
        """Return the weights and the optimiser's state, in the layout of timm's checkpoints."""
        weights = self.task.get_checkpoint_state() | self.task.get_checkpoint_state(ema=True)
        return {**weights, "optimizer": self.optimizer.state_dict(), "amp_scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with as_usage_error("the checkpoint does not fit the model"):
            self.task.load_checkpoint_state(state["state_dict"], state.get("task_state"))
        if self.task.has_ema():
            self.task.load_checkpoint_state(state["state_dict_ema"], ema=True)
        self.optimizer.load_state_dict(state["optimizer"])
        self.scaler.load_state_dict(state["amp_scaler"])
