"""What the loop asks of a training method. This base class is ordinary classification."""

from collections.abc import Iterator
from typing import Any

from timm.task import ClassificationTask
from timm.utils import ModelEmaV3, unwrap_model
from torch import Tensor, nn


class Task(ClassificationTask):
    """`trainable_module` takes [0, 1], and wraps the bare timm model as `.module` where it is not that model itself."""

    branches = 1
    """How many losses `losses` yields. The loop synchronises processes on the last."""

    def __init__(self, module: nn.Module, **kwargs: Any) -> None:
        super().__init__(module, device=next(module.parameters()).device, verbose=False, **kwargs)

    @property
    def model(self) -> Any:
        return unwrap_model(self.trainable_module)

    def optimised(self) -> nn.Module | list[dict[str, Any]]:
        """Parameter groups, or a model for timm to group."""
        return self.model

    def before_step(self, progress: float) -> dict[str, float]:
        """Set the schedules for a step this far through the run, and return the values worth logging."""
        return {}

    def losses(self, images: Tensor, target: Tensor) -> Iterator[Tensor]:
        """Each loss is backpropagated before the next is asked for, so one graph is alive at a time."""
        yield self(images, target)["loss"]

    def after_backward(self, lr: float) -> None:
        """Called once the gradients are complete, before the optimiser's step."""

    def after_epoch(self) -> None:
        """Called on every process before a checkpoint at the end of an epoch."""

    def _own_tensors(self) -> dict[str, Tensor]:
        """What a checkpoint must hold for the task, besides the model."""
        return {}

    def get_task_state(self, module: nn.Module | None = None, ema: bool = False) -> dict[str, Any]:
        return {} if ema else {name: tensor.detach() for name, tensor in self._own_tensors().items()}

    def load_task_state(
        self, state: Any, strict: bool = True, module: nn.Module | None = None, ema: bool = False
    ) -> None:
        for name, tensor in self.get_task_state(ema=ema).items():
            tensor.copy_(state[name])

    def setup_ema(
        self, decay: float = 0.9999, use_warmup: bool = False, device: Any = None, **kwargs: Any
    ) -> nn.Module:
        # timm would copy the wrapper, and then pair its tensors with the bare model's.
        self.trainable_module_ema = ModelEmaV3(self.model, decay, use_warmup=use_warmup, device=device, **kwargs)
        return self.trainable_module_ema
