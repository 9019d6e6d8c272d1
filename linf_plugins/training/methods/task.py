"""The interface between a training loop and a training method, and the registry of methods."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import Field, dataclass, field, make_dataclass
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import torch
from timm.task import ClassificationTask
from timm.utils import ModelEmaV3
from torch import Tensor, nn

from ...data.records import without_holdouts
from ...loading import recover_descriptions
from ...models.description import forget_class_names, revise_training_records
from ...models.normalized import bare_model, unwrap_model
from ...utils.errors import UsageError
from ...utils.logits import extract_logits
from ...utils.modules import device_of
from ...utils.options import Options, Values

if TYPE_CHECKING:
    from ..config import TrainConfig

Criterion = Callable[[Tensor, Tensor], Tensor]
_STATE_PREFIX = "method_state."


class Task(ClassificationTask):
    """The base class of training methods. It extends timm's task, and by itself does ordinary classification.

    A subclass overrides `losses`, and optionally the hooks `before_step`, `after_backward` and `after_epoch`. Calling
    the task returns the sum of the losses. `train` instead backpropagates each loss before it asks for the next, which
    saves memory.

    A task in your own loop cannot tell which data it is given. Once it has trained a model, `evaluate` no longer treats
    any of the model's earlier training data as held out.

    Args:
        model: The network to train.
        criterion: The loss function, as for timm's `ClassificationTask`.
        criterion_kwargs: The arguments from which timm creates a loss function, if `criterion` is None.
        device: The task's device. Defaults to the model's.
        dtype: As for timm's task.
        verbose: As for timm's task.

    Examples:
        >>> class NoisyTask(Task):
        ...     def losses(self, images, target):
        ...         noisy = (images + 0.1 * torch.randn_like(images)).clamp(0, 1)
        ...         yield self.criterion(self.logits(noisy), target)
        >>> task = NoisyTask(torch.nn.Linear(4, 2))
        >>> task(torch.rand(8, 4), torch.randint(2, (8,)))["loss"].backward()
    """

    has_phases = False
    """Whether the cost of a step changes during the run."""
    has_known_data = False
    """Whether `train` runs the task, and so records the data itself."""

    def __init__(
        self,
        model: nn.Module,
        criterion: Criterion | None = None,
        criterion_kwargs: Values | None = None,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
        verbose: bool = False,
    ) -> None:
        super().__init__(model, criterion, criterion_kwargs, torch.device(device or device_of(model)), dtype, verbose)
        self.reported: dict[str, Tensor] = {}
        """The other results of `losses`: the logits under `output`, and scalars to log."""
        self._revised_config: object = False
        self.register_forward_pre_hook(_before_call)  # a subclass may override `forward`

    @property
    def network(self) -> nn.Module:
        """The model as it was given, without the wrappers of `torch.compile` and DistributedDataParallel."""
        return unwrap_model(self.trainable_module)

    @property
    def model(self) -> Any:
        """The network without its input normalisation. This is what a run saves."""
        return bare_model(self.network)

    def _note_training(self) -> None:
        """Void the holdouts and class names of a model that is trained on unknown data, until it loads weights."""
        if self.has_known_data or not torch.is_grad_enabled():
            return
        if self._revised_config is not getattr(self.model, "pretrained_cfg", None):
            self._revise_descriptions()

    @torch.compiler.disable
    def _revise_descriptions(self) -> None:
        for model in {self.model, self.averaged_model()}:
            self._describe_as_trained_further(model)
        self._revised_config = getattr(self.model, "pretrained_cfg", None)

    def _describe_as_trained_further(self, model: nn.Module) -> None:
        recover_descriptions(model)
        revise_training_records(model, without_holdouts)
        forget_class_names(model)

    def logits(self, images: Tensor) -> Tensor:
        """Run the model, and return its logits. They are also reported as the task's `output`."""
        self._note_training()
        self.reported["output"] = extract_logits(self.trainable_module(images))
        return self.reported["output"]

    def losses(self, images: Tensor, target: Tensor) -> Iterator[Tensor]:
        """Yield each loss of one batch."""
        yield self.criterion(self.logits(images), target)

    def take_report(self) -> dict[str, Tensor]:
        """Return `reported`, and clear it."""
        report = self.reported
        self.reported = {}
        return report

    def forward(self, input: Tensor, target: Tensor) -> dict[str, Tensor]:
        loss = torch.stack(list(self.losses(input, target))).sum()
        return {"loss": loss, **self.take_report()}

    def parameter_groups(self, weight_decay: float) -> nn.Module | list[Values]:
        """Return the optimiser's parameter groups, or a model for timm to group."""
        return self.model

    def before_step(self, progress: float) -> dict[str, float]:
        """Set the schedules for a step at `progress` (0 to 1) through the run, and return the values to log."""
        return {}

    def after_backward(self, lr: float) -> None:
        """Run once the gradients are complete, before the optimiser's step."""

    def after_epoch(self) -> None:
        """Run on every process at the end of an epoch, before the checkpoint is written."""

    def own_state(self) -> dict[str, Tensor]:
        """Return the tensors, other than the model's, that a checkpoint must hold to resume the task."""
        return {}

    def load_own_state(self, state: dict[str, Tensor]) -> None:
        """Restore what `own_state` returned."""
        for name, tensor in self.own_state().items():
            tensor.detach().copy_(state[name])

    # These methods put `own_state` into torch's state_dict and into timm's checkpoints.

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        # One key for each tensor, because safetensors cannot store torch's nested extra state.
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + _STATE_PREFIX + name: tensor for name, tensor in self.get_task_state().items()})

    def _load_from_state_dict(self, state_dict: Values, prefix: str, *args: Any) -> None:
        keys = [key for key in state_dict if key.startswith(prefix + _STATE_PREFIX)]
        state = {key.removeprefix(prefix + _STATE_PREFIX): state_dict.pop(key) for key in keys}
        self.load_task_state(state or state_dict.pop(f"{prefix}_extra_state", None))  # the key of format version 1
        super()._load_from_state_dict(state_dict, prefix, *args)

    def get_task_state(self, module: nn.Module | None = None, ema: bool = False) -> dict[str, Tensor]:
        return {} if ema else {name: tensor.detach().clone() for name, tensor in self.own_state().items()}

    def load_task_state(
        self, state: dict[str, Tensor] | None, strict: bool = True, module: nn.Module | None = None, ema: bool = False
    ) -> None:
        if state and not ema:
            self.load_own_state(state)

    # timm unwraps any attribute named `module`. That would strip our normalisation, and take apart a user's model
    # that has such an attribute. The methods below behave like timm's, but unwrap only real wrappers.

    def averaged_model(self) -> Any:
        """Return the moving average of `model`, or `model` itself if there is none."""
        return bare_model(self.trainable_module_ema.module) if self.has_ema() else self.model

    def setup_ema(
        self, decay: float = 0.9999, use_warmup: bool = False, device: torch.device | None = None, **kwargs: Any
    ) -> nn.Module:
        self.trainable_module_ema = ModelEmaV3(self.network, decay, use_warmup=use_warmup, device=device, **kwargs)
        return self.trainable_module_ema

    def update_ema(self, step: int | None = None) -> None:
        if self.has_ema():
            self.trainable_module_ema.update(self.network, step=step)

    def get_checkpoint_state(self, ema: bool = False, unwrap_fn: Callable | None = None) -> Values:
        return super().get_checkpoint_state(ema, lambda _: self.averaged_model() if ema else self.model)

    def load_checkpoint_state(
        self, state_dict: Values, task_state: dict[str, Tensor] | None = None, ema: bool = False, strict: bool = True
    ) -> None:
        model = self.averaged_model() if ema else self.model
        model.load_state_dict(state_dict, strict=strict)
        self.load_task_state(task_state, ema=ema)


def _before_call(task: Task, inputs: object) -> None:
    task._note_training()


@dataclass(frozen=True)
class MethodConfig(Options):
    """The base class of a method's own settings. Its hooks are pure functions, called before the task is built."""

    def complete(self, model: nn.Module, input_size: tuple[int, ...] | None) -> Self:
        """Return a copy with the defaults that depend on the model, or on the size of its input, filled in."""
        return self

    def check(self, run: "TrainConfig", typed: Values, model: nn.Module) -> None:
        """Raise if the method cannot learn under the run's settings. `typed` holds those that the user wrote."""

    def summary(self) -> dict[str, object]:
        """Return the settings to show in the one-line description of a run."""
        return {}


@dataclass(frozen=True)
class Plan:
    """What a method is told about the run.

    Attributes:
        steps: The number of updates.
        criterion: timm's loss function for the run's label smoothing and mixup.
        input_size: The shape of one input.
        run: The settings that all methods share.
    """

    steps: int
    criterion: Criterion
    input_size: tuple[int, ...]
    run: "TrainConfig"


Config = TypeVar("Config", bound=MethodConfig)


@dataclass(frozen=True)
class Method(Generic[Config]):
    """An entry in the registry of training methods.

    Attributes:
        name: Its value of `--method`.
        config: The class of its settings.
        create: Builds the task from the model, the plan and the resolved config.
        flags: The fields of `config` that it reads, or None for all. A run refuses the others.
        uses_criterion: Whether it reads `Plan.criterion`, and so accepts the flags of `ClassificationConfig`.
        is_adversary: Whether its name is also a value of `--adversary`.
        accepts_kwargs: Whether it reads `--method-kwargs`.
    """

    name: str
    config: type[Config]
    create: Callable[[nn.Module, Plan, Config], Task]
    flags: Sequence[str] | None = None
    uses_criterion: bool = True
    is_adversary: bool = False
    accepts_kwargs: bool = False


METHODS: dict[str, Method] = {}
ADVERSARIES: list[str] = []
FLAGS: dict[str, Field] = {}
"""Every setting of `train`, by name: those in `config.py`, and those of each registered method."""


def add_method(method: Method[Config]) -> Method[Config]:
    """Register a method and its settings, and return it."""
    if method.name in METHODS or not re.fullmatch(r"[a-z][a-z0-9_-]*", method.name):
        raise UsageError(f"a method's name must be unique, in lower case and without spaces, but is {method.name!r}")
    METHODS[method.name] = method
    if method.is_adversary:
        ADVERSARIES.append(method.name)
    for name, entry in method.config.flags().items():
        FLAGS.setdefault(name, entry)
    return method


def register_method(name: str, create: Callable[..., Task], flags: Sequence[str] = ()) -> None:
    """Register a training method, which `train(..., method=name)` then runs.

    Args:
        name: Its value of `--method`, in lower case.
        create: `(model, plan, **keywords) -> Task`. The model accepts inputs in [0, 1]. `plan.steps` is the number of
            updates, and `plan.criterion` is the run's loss function. The keywords are `flags` and the user's
            `--method-kwargs`.
        flags: The settings of `train` that the method reads, such as `"eps"`. Other methods' settings are refused.

    Examples:
        >>> class InvertedTask(Task):
        ...     def losses(self, images, target):
        ...         yield self.criterion(self.logits(1 - images), target)
        >>> register_method("inverted", lambda model, plan: InvertedTask(model, plan.criterion))
    """
    unknown = [each for each in flags if each not in FLAGS]
    if unknown:
        raise UsageError(f"{unknown[0]!r} is not a setting of train; pass a method's own arguments as --method-kwargs")
    fields = [(each, object, field(default=FLAGS[each].default, metadata=FLAGS[each].metadata)) for each in flags]
    config_class = make_dataclass("PluginConfig", fields, bases=(MethodConfig,), frozen=True)

    def create_task(model: nn.Module, plan: Plan, config: MethodConfig) -> Task:
        values = vars(config) | vars(plan.run)  # the run's values include those that depend on the data
        keywords = {each: values[each] for each in flags}
        extra = plan.run.method_kwargs or {}
        try:
            return create(model, plan, **keywords | extra)
        except TypeError as error:
            for key in extra:
                if f"unexpected keyword argument {key!r}" in str(error):
                    raise UsageError(f"--method-kwargs: the {name} method has no argument {key}") from error
            raise

    add_method(Method(name, config_class, create_task, accepts_kwargs=True))


register_method("standard", lambda model, plan: Task(model, plan.criterion))
