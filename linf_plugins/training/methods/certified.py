"""Certified training: a loss on margins, under a relaxation that tightens until the network is exact.

`CertifiedTraining` is the method itself, which `train` builds from a resolved `CertifiedConfig`. `CertifiedTask` adds
what a user's own loop needs: it resolves keywords, creates the optimiser, and advances the schedules.
"""

import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any, Self, Unpack

import torch
from timm.optim import param_groups_weight_decay
from torch import Tensor, distributed, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ...certification.rules import lipschitz_constant
from ...data import DataConfig, Split, open_data
from ...data.holdout import extend_record, with_whole_record
from ...layers import Distance, Ensemble, MeanShift, recompute_means
from ...layers.domain import Domain
from ...layers.sequential import has_relaxation
from ...models import ChainNet
from ...models.containers import layers_of
from ...models.description import Description, get_description, set_description
from ...models.input_statistics import fit_normalization
from ...models.normalized import bare_model, unwrap_model
from ...models.recognition import remember_weights
from ...ops import denormals_flushed, lp_decay_direction
from ...utils.errors import UsageError
from ...utils.keywords import CertifiedSettings, OptimizerSettings
from ...utils.logits import class_indices, squeeze_labels
from ...utils.options import Values, as_flag, check_radius, flag, parse_settings
from ...utils.values import boolean, fraction, integer, number, one_of, parse_value
from ..config import DEFAULT_RELAXATION, RELAXATIONS, TrainConfig
from ..optimizers import OptimizerConfig, create_optimizer, with_scaled_rate
from ..schedules import Tightening, learning_rates, warm_up
from ..settings import resolve_task
from . import margin_losses as losses
from .margin_losses import LogitsAndBounds, first_interval_layer
from .task import FLAGS, Method, MethodConfig, Plan, Task, add_method

LOOP_KEYS = (
    *("warmup_epochs", "decay_epochs", "decay_milestones", "clip_grad", "clip_mode", "layer_decay"),
    *("model_ema", "model_ema_decay", "model_ema_warmup"),
)
"""The fields of `OptimizerConfig` that only a training loop can honour."""
_SCALE_INVARIANT_OPTIMIZERS = re.compile("adam|lamb|lion|rmsprop|adafactor|muon", re.IGNORECASE)
"""These move each weight by about the learning rate, however small its gradient is."""


@dataclass(frozen=True)
class CertifiedConfig(MethodConfig):
    """The settings of certified training. Each family has tuned defaults, which override the ones here."""

    loss: str | None = flag(
        None,
        one_of("scaled", "hinge", "cross-entropy", "interval", "crown-ibp"),
        "by default scaled, or interval for hybrid and ReLU nets",
    )
    train_eps: float | None = flag(None, number(), "the training radius; by default --eps times --train-eps-factor")
    train_eps_factor: float = flag(1.0, number(), "the training radius as a multiple of --eps")
    eps_warmup: float = flag(0.0, fraction, "the fraction of the run over which the training radius grows from 0")
    balance_classes: bool = flag(True, boolean, "upweight any class that is less than half as common as another")
    hinge_mix: float = flag(
        1.0, fraction, "the hinge's weight on the worst class; the rest is on the mean over classes", needs="loss=hinge"
    )
    kappa: float = flag(
        0.5,
        fraction,
        "the interval loss's weight on the worst case; the rest is on the clean loss",
        needs="loss=interval|crown-ibp",
    )
    ce_start: float = flag(0.5, number(1e-12), "the scaled loss's initial weight on cross-entropy", needs="loss=scaled")
    ce_end: float = flag(0.01, number(1e-12), "the scaled loss's final weight on cross-entropy", needs="loss=scaled")
    scale_lr: float = flag(
        0.2, number(), "the learning rate of the scaled loss's scale, as a multiple of --lr", needs="loss=scaled"
    )
    scale_decay: float = flag(0.0, number(), "the weight decay of the scaled loss's scale", needs="loss=scaled")
    head_lr: float = flag(
        1.0, number(), "the learning rate of a hybrid net's head, as a multiple of --lr", needs="loss=interval"
    )
    lp_decay: float | None = flag(None, number(), "the decay of distance weights; by default --weight-decay")
    decay_p: float | None = flag(None, number(1), "the p of the ℓp weight decay; by default the relaxation's p")
    relaxation: str = flag(DEFAULT_RELAXATION, one_of(*RELAXATIONS), "the smooth approximation of the maximum")
    p_start: float = flag(8.0, number(1), "the initial p, rounded to a whole number", needs="relaxation=lp|lse")
    p_end: float = flag(1000.0, number(1), "the last finite p", needs="relaxation=lp|lse")
    temperature_start: float = flag(3.5, number(1e-3), "log-sum-exp's initial temperature", needs="relaxation=lse")
    temperature_end: float = flag(24.0, number(1e-3), "log-sum-exp's final temperature", needs="relaxation=lse")
    fading_gain: float = flag(
        0.0,
        number(),
        "c in 1 + c (1/t − 1/t_end), a factor on each hidden layer's output at temperature t",
        needs="relaxation=lse",
    )
    lse_share: float = flag(
        1.0,
        number(0.01, 1),
        "the fraction of the tightening phase that uses log-sum-exp; the rest uses ℓp",
        needs="relaxation=lse",
    )
    relaxed_fraction: float = flag(0.06, fraction, "the fraction of the run at the initial relaxation")
    exact_fraction: float = flag(0.1, fraction, "the fraction of the run, at its end, at p = ∞")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.relaxed_fraction + self.exact_fraction > 1:
            raise UsageError("--relaxed-fraction and --exact-fraction add up to more than the whole run")

    def complete(self, model: nn.Module, input_size: tuple[int, ...] | None) -> Self:
        """Choose the loss that suits the model's layers, and turn the relaxation off if no layer has one."""
        if isinstance(bare_model(model), Ensemble):
            raise UsageError("cannot train an ensemble for certificates; train each member, and then combine them")
        layers = layers_of(model)
        lipschitz_layers = first_interval_layer(layers)
        if lipschitz_layers == len(layers):
            suitable = ["scaled", "hinge", "cross-entropy"]
        else:
            suitable = ["interval"] if lipschitz_layers else ["interval", "crown-ibp"]
        loss = self.loss or suitable[0]
        if loss not in suitable:
            raise UsageError(f"--loss {loss} does not suit this model, which requires {' or '.join(suitable)}")
        return replace(self, loss=loss, relaxation=self.relaxation if has_relaxation(model) else "none")

    def check(self, run: TrainConfig, typed: Values, model: nn.Module) -> None:
        if run.eps is None and not self.train_eps:
            raise UsageError("certified training needs a radius, but none is set; give --eps, such as 0.1 or 8/255")
        check_radius("train_eps", self.train_eps, run.domain)
        if _distance_layers(model) and not _SCALE_INVARIANT_OPTIMIZERS.search(run.opt):
            raise UsageError(
                f"distance weights have tiny gradients, and do not learn under --opt {run.opt}; "
                "use a variant of adam, or lamb, lion, rmsprop, adafactor or muon"
            )
        for name in ("layer_decay", "gp"):
            if typed.get(name):
                raise UsageError(f"the certified method does not accept {as_flag(name)}")

    def summary(self) -> dict[str, object]:
        return {"loss": self.loss, "relaxation": self.relaxation}


def _distance_layers(model: nn.Module) -> list[Distance]:
    return [layer for layer in model.modules() if isinstance(layer, Distance)]


@torch.no_grad()
def lp_decay_(weight: Tensor, p: float, rate: float) -> None:
    """Apply w −= rate · (|w| / ‖w‖p)^(p − 2) · w to each neuron, which is a gradient step on ½‖w‖p²."""
    weight.sub_(lp_decay_direction(weight, p), alpha=rate)


def _cpu_scalar(value: float) -> Tensor:
    """Wrap a scheduled value in a tensor, so that torch.compile does not recompile when it changes."""
    return torch.tensor(value, device="cpu")


class CertifiedTraining(Task):
    """The certified method. The loop that runs it calls `before_step` and `after_backward`."""

    def __init__(self, model: nn.Module, plan: Plan, config: CertifiedConfig) -> None:
        super().__init__(LogitsAndBounds(model.train(), plan.run.domain))
        self.config = config
        self.steps = plan.steps
        self.domain = plan.run.domain
        self.weight_decay = plan.run.weight_decay
        self.eps = plan.run.eps or 0.0
        self.train_eps = self.eps * config.train_eps_factor if config.train_eps is None else config.train_eps
        self.is_relaxed = config.relaxation != "none"
        self.has_phases = self.is_relaxed
        self.tightening = Tightening(config.relaxed_fraction, config.exact_fraction)
        self.class_counts = torch.zeros(0, dtype=torch.int64)
        self.has_seen_data = False
        self.scale.requires_grad_(config.loss == "scaled")
        self.before_step(0.0)

    @property
    def bounds(self) -> Any:
        """The `LogitsAndBounds` module that a step runs."""
        return unwrap_model(self.trainable_module)

    @property
    def network(self) -> nn.Module:
        return self.bounds.module

    @property
    def scale(self) -> Tensor:
        """The learned multiplier of the logits in the scaled loss."""
        return self.bounds.scale

    @property
    def is_hybrid(self) -> bool:
        """Whether Lipschitz layers with weights lead into a head that is bounded by intervals."""
        body = nn.ModuleList(self.bounds.lipschitz_layers)
        return bool(self.bounds.interval_layers and list(body.parameters()))

    def get_eval_model(self, module: nn.Module | None = None, ema: bool = False) -> nn.Module | None:
        return super().get_eval_model(module, ema) if module or ema else self.network

    def prepare_distributed(self, device_ids: list | None = None, **ddp_kwargs: Any) -> Self:
        for layer in self.modules():  # this includes the moving average, whose means are recomputed
            if isinstance(layer, MeanShift):
                layer.synchronized = True
        # Given device_ids, DistributedDataParallel would move p to the GPU, and each layer would wait to read it.
        super().prepare_distributed(None, **ddp_kwargs)
        return self

    def before_step(self, progress: float) -> dict[str, float]:
        config = self.config
        self.p = self.tightening.p(config.p_start, config.p_end, progress) if self.is_relaxed else math.inf
        self.relaxation = {} if self.p == math.inf else {"p": self.p}
        temperature = self.tightening.temperature(
            config.temperature_start, config.temperature_end, config.lse_share, progress
        )
        if self.relaxation and config.relaxation == "lse" and temperature:
            self.relaxation["temperature"] = temperature
        self.eps_scale = warm_up(config.eps_warmup, progress)
        self.ce_weight = self.tightening.between(config.ce_start, config.ce_end, progress)
        return {"p": self.p, **self.relaxation} if self.is_relaxed else {}

    def losses(self, images: Tensor, target: Tensor) -> Iterator[Tensor]:
        self._note_training()
        if hasattr(self.model, "check_shape"):
            self.model.check_shape(images)
        if not self.has_seen_data and torch.is_grad_enabled():  # some trainers validate before the first step
            self._fit_normalization(images)
        order = target.argsort(stable=True) if images.is_cpu and self._benefits_from_sorting() else None
        if order is not None:
            images = images[order]
            target = target[order]

        eps = self.eps_scale * self.train_eps
        relaxation = {name: _cpu_scalar(value) for name, value in self.relaxation.items()}
        logits, least_margins = self.trainable_module(
            images, target, _cpu_scalar(eps), self._crown_weight(), self._fading_gain(), **relaxation
        )
        self.reported["output"] = logits if order is None else logits[order.argsort()]

        margins = losses.margins_of(logits.float(), target)
        self.required_margin = 2 * eps * self.bounds.gain
        if least_margins is None:  # the whole network is Lipschitz
            least_margins = (margins - self.required_margin).scatter(1, target[:, None], 0.0)
        loss = self.margin_loss(margins, least_margins, target)
        if self.config.balance_classes and loss.shape == target.shape:
            loss = loss * self._example_weights(target, logits.shape[1])
        yield loss.mean()

    def margin_loss(self, margins: Tensor, least_margins: Tensor, target: Tensor) -> Tensor:
        """Return the loss of each example. Override this method to train with a loss of your own.

        Args:
            margins: The true class's logit minus each class's, of shape (batch, classes). The true class's entry is 0.
            least_margins: A lower bound on the margins within the training radius. An example is certified if none
                of its entries is negative.
            target: The true classes.

        Examples:
            >>> class SquaredHinge(linf_plugins.CertifiedTask):
            ...     def margin_loss(self, margins, least_margins, target):
            ...         return least_margins.amin(1).square()
        """
        if self.config.loss == "scaled":
            return losses.scaled(margins, target, self.required_margin, self.scale, self.ce_weight)
        if self.config.loss == "hinge":
            return losses.hinge(least_margins, self.config.hinge_mix)
        if self.config.loss == "cross-entropy":
            return losses.cross_entropy(least_margins, target)
        return losses.interval(margins, least_margins, target, self.config.kappa)

    def _fit_normalization(self, images: Tensor) -> None:
        """Give an untrained model the first batch's statistics. They determine the margin that a radius requires."""
        if isinstance(self.model, ChainNet):
            fit_normalization(self.model, images, self.eps, self.domain)
            if isinstance(self.trainable_module, DistributedDataParallel):
                for buffer in self.model.normalize.buffers():
                    distributed.broadcast(buffer, group=self.trainable_module.process_group, group_src=0)
            if self.has_ema():
                self.averaged_model().normalize.load_state_dict(self.model.normalize.state_dict())
        self.bounds.gain = lipschitz_constant(self.bounds.lipschitz_layers)
        self.has_seen_data = True

    def _benefits_from_sorting(self) -> bool:
        """Return True if sorting a batch by class speeds up the CPU kernels without changing what is learned.

        The ℓp kernels skip more inputs when neighbouring rows are similar. In a SortNet, however, neighbouring rows
        share a dropout mask, which must not correlate with the class.
        """
        return self.relaxation.keys() == {"p"} and all(layer.keep == 1 for layer in _distance_layers(self.model))

    def _crown_weight(self) -> Tensor | None:
        """Return the weight of the CROWN-IBP bound, which falls to 0 as the radius warms up."""
        if self.config.loss != "crown-ibp" or self.eps_scale >= 1:
            return None
        return _cpu_scalar(1 - self.eps_scale)

    def _fading_gain(self) -> Tensor | None:
        temperature = self.relaxation.get("temperature")
        if not (self.config.fading_gain and temperature):
            return None
        return _cpu_scalar(1 + self.config.fading_gain * (1 / temperature - 1 / self.config.temperature_end))

    def _example_weights(self, target: Tensor, classes: int) -> Tensor:
        """Return class-balancing weights, scaled to a mean of 1 over the labels seen so far."""
        if len(self.class_counts) != classes:
            self.class_counts = target.new_zeros(classes)
        self.class_counts = self.class_counts.to(target.device)
        if torch.is_grad_enabled():
            seen = target.new_zeros(classes).index_add_(0, target, torch.ones_like(target))
            if isinstance(self.trainable_module, DistributedDataParallel):
                distributed.all_reduce(seen, group=self.trainable_module.process_group)
            self.class_counts += seen
        weights = losses.class_weights(self.class_counts)
        counts = self.class_counts + 1
        return weights[target] * (counts.sum() / (weights * counts).sum())

    def after_backward(self, lr: float) -> None:
        decay = self.weight_decay if self.config.lp_decay is None else self.config.lp_decay
        for layer in _distance_layers(self.model):
            if decay and layer.weight.requires_grad:
                lp_decay_(layer.weight, self.config.decay_p or self.p, lr * decay)

    def parameter_groups(self, weight_decay: float) -> list[Values]:
        config = self.config
        distance_weights = {layer.weight for layer in _distance_layers(self.model)}  # ℓ2 decay harms them
        exempt = {name for name, parameter in self.model.named_parameters() if parameter in distance_weights}
        groups = param_groups_weight_decay(self.model, weight_decay, no_weight_decay_list=exempt)
        if self.is_hybrid and config.head_lr != 1:
            head = nn.ModuleList(self.bounds.interval_layers)
            groups = with_scaled_rate(groups, head.parameters(), config.head_lr)
        if self.scale.requires_grad:
            groups.append({"params": [self.scale], "weight_decay": config.scale_decay, "lr_scale": config.scale_lr})
        return groups

    def own_state(self) -> dict[str, Tensor]:
        return {"scale": self.scale, "class_counts": self.class_counts}

    def load_own_state(self, state: dict[str, Tensor]) -> None:
        self.scale.detach().copy_(state["scale"])
        self.class_counts = state.get("class_counts", self.class_counts[:0]).clone()  # format version 1 has none
        self.has_seen_data = False


CERTIFIED = add_method(Method("certified", CertifiedConfig, CertifiedTraining, uses_criterion=False))


class CertifiedTask(CertifiedTraining):
    """Train a certifiable network in your own loop, with the method and the defaults of `linf train`.

    Calling the task returns the `loss` and the relaxed network's `output`. The optimiser from `create_optimizer`
    advances the schedules, and `finish` prepares the model for `certify`. To use a loss of your own, override
    `margin_loss`.

    The task puts the model in training mode. An untrained model from `timm.create_model` that was given no `mean` and
    `std` uses those of the first batch.

    Args:
        model: A network that `certify` supports: one of the families, or a `Sequential` of layers with rules.
        eps: The radius to certify.
        steps: The number of updates in the whole run.
        **settings: `domain`, `weight_decay`, and any flag in the group "certified training" of `linf train --help`,
            such as `relaxation="lse"`. The defaults come from the model's family and its description. A setting that
            would have no effect is refused.

    Examples:
        >>> model = timm.create_model("linf_dist_tiny", in_features=4, width=32, num_classes=2)
        >>> rows = torch.rand(256, 4)
        >>> loader = list(zip(rows.split(32), (rows[:, 0] > 0.5).long().split(32)))
        >>> task = linf_plugins.CertifiedTask(model, eps=0.05, steps=3 * len(loader))
        >>> optimizer = task.create_optimizer()
        >>> for epoch in range(3):
        ...     for inputs, labels in loader:
        ...         optimizer.zero_grad()
        ...         task(inputs, labels)["loss"].backward()
        ...         optimizer.step()
        >>> task.finish(loader) is model
        True
    """

    def __init__(self, model: nn.Module, eps: float, steps: int, **settings: Unpack[CertifiedSettings]) -> None:
        network = model.module if isinstance(model, DistributedDataParallel) else model
        if unwrap_model(network) is not network:
            raise UsageError("give CertifiedTask the model itself, and then call task.compile()")
        accepted = {name: FLAGS[name] for name in ("eps", *CertifiedSettings.__annotations__)}
        given = {name: value for name, value in settings.items() if (name, value) != ("weight_decay", None)}
        keywords = parse_settings(accepted, {"eps": eps, **given}, "CertifiedTask")
        resolved = resolve_task(CERTIFIED, network, keywords, "CertifiedTask")
        plan = Plan(parse_value("steps", steps, integer(1)), F.cross_entropy, (), resolved.config)
        super().__init__(network, plan, resolved.method)
        self._describe(network)
        self.keywords = keywords
        self.step = 0
        self.is_managed = False
        self._last_weights: list[list[float]] | None = None
        if isinstance(model, DistributedDataParallel):  # a step runs the layers directly, and would bypass it
            self.prepare_distributed(process_group=model.process_group)

    def forward(self, input: Tensor, target: Tensor) -> dict[str, Tensor]:
        if input.is_cpu or not self.has_seen_data:  # on an accelerator only once, since reading values waits for it
            Domain.of(self.domain, input, tolerance=1e-5)
            class_indices(target, len(input), getattr(self.model, "num_classes", None))
        if not self.is_managed and torch.is_grad_enabled():
            self._check_weights_unchanged()
        return super().forward(input, squeeze_labels(target).long())

    def _describe(self, network: nn.Module, examples: Split | None = None) -> Description:
        """Record the task's radius and domain, and its examples if they are known. Return the description."""
        description = get_description(network).with_changes(eps=self.eps, domain=self.domain, dataset=None)
        if examples is not None:
            description = description.with_changes(training_data=extend_record(description.training_data, examples))
            if examples.names and len(examples.names) == getattr(self.model, "num_classes", None):
                description = description.with_changes(label_names=list(examples.names))
        set_description(bare_model(network), description)
        return description

    def _check_weights_unchanged(self) -> None:
        """Raise if an optimiser that does not advance the schedules has updated the model."""
        weights = [parameter.detach().flatten()[:8].tolist() for parameter in self.model.parameters()]
        if self._last_weights not in (None, weights):
            raise UsageError(
                "the weights have changed, but not by an optimiser that CertifiedTask manages, so the relaxation would "
                "never tighten; use task.create_optimizer(), or pass your own through task.manage(optimizer)"
            )
        self._last_weights = weights

    def own_state(self) -> dict[str, Tensor]:
        return {**super().own_state(), "step": torch.tensor(self.step, device="cpu")}

    def load_own_state(self, state: dict[str, Tensor]) -> None:
        super().load_own_state(state)
        self.step = int(state.get("step", 0))
        self._last_weights = None
        self.before_step(self.step / self.steps)

    def create_optimizer(self, **settings: Unpack[OptimizerSettings]) -> Optimizer:
        """Create the tuned optimiser. Its `step()` also applies ℓp weight decay and advances all schedules.

        Args:
            **settings: Flags of `linf train` for the optimiser and its schedule, such as `lr=0.02` or `opt="lamb"`.
                With `sched="none"` it leaves the learning rate to you, for example to a torch scheduler.
        """
        given = parse_settings(OptimizerConfig.flags(), settings, "create_optimizer")
        for name in given:
            if name in LOOP_KEYS:
                raise UsageError(f"create_optimizer does not accept {name}: your loop handles epochs, clipping and EMA")
        config = resolve_task(CERTIFIED, self.network, self.keywords | given, "create_optimizer").config
        self.weight_decay = config.weight_decay
        optimizer = create_optimizer(self.parameter_groups(config.weight_decay), config, fused=True)
        if config.sched != "none":
            return self.manage(optimizer, _exclusive_schedule(optimizer, config, self.steps))
        for group in optimizer.param_groups:  # torch's schedulers do not read lr_scale
            group["lr"] *= group.pop("lr_scale", 1)
        return self.manage(optimizer)

    def manage(self, optimizer: Optimizer, set_learning_rates: Callable[[int], None] | None = None) -> Optimizer:
        """Make your own optimiser's `step()` also decay the distance weights and advance the relaxation.

        Args:
            optimizer: It should hold `task.parameters()`, and apply no weight decay of its own to distance weights.
            set_learning_rates: A function that is called with the index of each step, before that step is taken.
        """
        plain_step = optimizer.step
        distance_weights = {layer.weight for layer in _distance_layers(self.model)}
        groups = enumerate(optimizer.param_groups)
        decayed_group = next((index for index, group in groups if distance_weights.intersection(group["params"])), 0)

        def step(optimizer: Optimizer, closure: Callable[[], Tensor] | None = None, **kwargs: Any) -> float | None:
            if self.step == self.steps:
                warnings.warn(f"the run has passed the {self.steps:,} steps given to CertifiedTask", stacklevel=2)
            if set_learning_rates:
                set_learning_rates(min(self.step, self.steps))
            if closure:  # compute the gradients before the decay, as a plain loop does
                kwargs["closure"] = _precompute_closure(closure)
            self.is_managed = True
            with denormals_flushed(self.device):
                self.after_backward(optimizer.param_groups[decayed_group]["lr"])
                result = plain_step(**kwargs)
            self.step += 1
            self.before_step(self.step / self.steps)
            return result

        vars(step).update(getattr(plain_step, "__dict__", {}))  # torch's schedulers mark the function that they wrap
        optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]
        return optimizer

    def finish(self, loader: Iterable[Tensor | Sequence[Tensor]]) -> nn.Module:
        """Recompute the running means for the exact network, and return the model in evaluation mode.

        Args:
            loader: Training batches, as (inputs, labels) or inputs alone. If they have labels and can be read again,
                the model records them and their class names, so that `evaluate` does not score them as held out.
        """
        if self.p < math.inf and self.tightening.exact_fraction:
            warnings.warn(
                f"only {self.step:,} of {self.steps:,} steps were taken, so the exact network was never trained",
                stacklevel=2,
            )
        examples = _examples_of(loader)
        averages = [self.trainable_module_ema.module] if self.has_ema() else []
        for network in (self.network, *averages):
            inputs = (batch if isinstance(batch, Tensor) else batch[0] for batch in loader)
            recompute_means(network, (batch.to(self.device) for batch in inputs))
            remember_weights(bare_model(network), self._describe(network, examples))
        return self.network


def _examples_of(loader: Iterable) -> Split | None:
    """Return a loader's examples with their training record, or None if it is not a dataset that `evaluate` reads."""
    if isinstance(loader, Iterator):
        return None
    try:
        examples = open_data(loader, DataConfig()).for_evaluation(None).indexed()
        return None if examples is None else with_whole_record(examples)
    except UsageError:
        return None


def _exclusive_schedule(optimizer: Optimizer, config: OptimizerConfig, steps: int) -> Callable[[int], None]:
    """Return a function that sets the learning rates, and raises rather than overwrite another scheduler's."""
    schedule = learning_rates(optimizer, config, epochs=1, steps_per_epoch=steps)

    def remember_rates() -> None:
        for group in optimizer.param_groups:  # kept in the group, so that it is saved and loaded with the rate
            group["scheduled_lr"] = group["lr"]

    def set_learning_rates(step: int) -> None:
        has_torch_scheduler = hasattr(optimizer.step, "_wrapped_by_lr_sched")
        was_changed = any(group["lr"] != group.get("scheduled_lr", group["lr"]) for group in optimizer.param_groups)
        if has_torch_scheduler or was_changed:
            raise UsageError(
                "this optimiser has its own learning-rate schedule, which would overwrite yours; "
                'to use a scheduler or lr_find, call task.create_optimizer(sched="none")'
            )
        schedule(step)
        remember_rates()

    remember_rates()
    return set_learning_rates


def _precompute_closure(closure: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Call a closure now. The returned one replays that result once, and then calls it again, as L-BFGS requires."""
    with torch.enable_grad():
        results = [closure()]
    return lambda: results.pop() if results else closure()
