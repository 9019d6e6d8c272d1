"""What a loop asks of a training method. This base class is ordinary classification."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from timm.task import ClassificationTask
from timm.utils import ModelEmaV3
from torch import Tensor, nn

from ...models.normalized import bare_model, unwrap_model
from ...utils.logits import extract_logits
from ...utils.modules import device_of

_STATE = "method_state."
_EMA_MEMORY = 20
"""A moving average reaches back over at most about one part in so many of the steps so far."""


class Task(ClassificationTask):
    """A training method, as a timm task. A subclass replaces `losses`, and any of the hooks.

    A plain call adds the losses up. `train` backpropagates each before it asks for the next.

    Args:
        model: The network.
        criterion: The loss, as for timm's `ClassificationTask`.
        criterion_kwargs: Or the arguments from which timm makes one.
        device: By default the model's.
        dtype: As for timm.
        verbose: As for timm.

    Example:
        >>> class NoisyTask(Task):
        ...     def losses(self, images, target):
        ...         noisy = (images + 0.1 * torch.randn_like(images)).clamp(0, 1)
        ...         yield self.criterion(self.logits(noisy), target)
        >>> task = NoisyTask(torch.nn.Linear(4, 2))
        >>> task(torch.rand(8, 4), torch.randint(2, (8,)))["loss"].backward()
    """

    branches = 1
    """How many losses `losses` yields. The loop synchronises processes on the last."""
    has_phases = False
    """Whether a step's cost changes as the run goes on."""

    def __init__(
        self,
        model: nn.Module,
        criterion: Any = None,
        criterion_kwargs: dict[str, Any] | None = None,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
        verbose: bool = False,
    ) -> None:
        super().__init__(model, criterion, criterion_kwargs, torch.device(device or device_of(model)), dtype, verbose)
        self.reported: dict[str, Tensor] = {}
        """What `losses` has to tell besides the losses: `output`, and numbers worth logging."""
        self.settled: dict[str, Any] = {}
        """The settings that it has decided itself, for the run to record."""

    @property
    def network(self) -> nn.Module:
        """The model as it was given, without what compiles and distributes it."""
        return unwrap_model(self.trainable_module)

    @property
    def model(self) -> Any:
        """The network without its normalisation: what is saved."""
        return bare_model(self.network)

    def logits(self, images: Tensor) -> Tensor:
        self.reported["output"] = extract_logits(self.trainable_module(images))
        return self.reported["output"]

    def losses(self, images: Tensor, target: Tensor) -> Iterator[Tensor]:
        yield self.criterion(self.logits(images), target)

    def take_report(self) -> dict[str, Tensor]:
        report, self.reported = self.reported, {}
        return report

    def forward(self, input: Tensor, target: Tensor) -> dict[str, Tensor]:
        loss = torch.stack(list(self.losses(input, target))).sum()
        return {"loss": loss, **self.take_report()}

    def check_loop(self, settings: Mapping[str, Any], joint_batch: int | None = None) -> None:
        """Refuse those of the user's settings of the loop under which this method cannot learn."""

    def parameter_groups(self, weight_decay: float) -> nn.Module | list[dict[str, Any]]:
        """Parameter groups, or a model for timm to group."""
        return self.model

    def before_step(self, progress: float) -> dict[str, float]:
        """Set the schedules for a step this far through the run, and return the values worth logging."""
        return {}

    def after_backward(self, lr: float) -> None:
        """Called once the gradients are complete, before the optimiser's step."""

    def after_epoch(self) -> None:
        """Called on every process before a checkpoint at the end of an epoch."""

    def own_state(self) -> dict[str, Tensor]:
        """What a checkpoint must hold for the task, besides the model."""
        return {}

    def load_own_state(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.own_state().items():
            tensor.detach().copy_(state[name])

    # The task's own state goes into torch's state_dict, and into timm's checkpoints.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """As tensors under keys of their own, since safetensors can hold nothing else."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + _STATE + name: tensor for name, tensor in self.get_task_state().items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        keys = [key for key in state_dict if key.startswith(prefix + _STATE)]
        own = {key.removeprefix(prefix + _STATE): state_dict.pop(key) for key in keys}
        self.load_task_state(own or state_dict.pop(f"{prefix}_extra_state", None))  # format version 1 had it there
        super()._load_from_state_dict(state_dict, prefix, *args)

    def get_task_state(self, module: nn.Module | None = None, ema: bool = False) -> dict[str, Any]:
        return {} if ema else {name: tensor.detach().clone() for name, tensor in self.own_state().items()}

    def load_task_state(
        self, state: Any, strict: bool = True, module: nn.Module | None = None, ema: bool = False
    ) -> None:
        if state and not ema:
            self.load_own_state(state)

    # timm unwraps by the attribute name `module`, which would take a user's own model apart, and our normalisation off.

    def averaged_model(self) -> Any:
        """The bare moving average if there is one, and else the bare model."""
        return bare_model(self.trainable_module_ema.module) if self.has_ema() else self.model

    def setup_ema(
        self, decay: float = 0.9999, use_warmup: bool = False, device: Any = None, **kwargs: Any
    ) -> nn.Module:
        self.trainable_module_ema = ModelEmaV3(self.network, decay, use_warmup=use_warmup, device=device, **kwargs)
        self.ema_decay = decay
        return self.trainable_module_ema

    def update_ema(self, step: int | None = None) -> None:
        """timm's decay is meant for 100,000s of steps. In a short run it would keep the untrained weights."""
        if self.has_ema():
            if step is not None:
                self.trainable_module_ema.decay = min(self.ema_decay, step / (step + _EMA_MEMORY))
            self.trainable_module_ema.update(self.network, step=step)

    def get_checkpoint_state(self, ema: bool = False, unwrap_fn: Any = None) -> dict[str, Any]:
        return super().get_checkpoint_state(ema, lambda _: self.averaged_model() if ema else self.model)

    def load_checkpoint_state(
        self, state_dict: dict[str, Any], task_state: Any = None, ema: bool = False, strict: bool = True
    ) -> None:
        (self.averaged_model() if ema else self.model).load_state_dict(state_dict, strict=strict)
        self.load_task_state(task_state, ema=ema)
