"""Certified training: a loss on margins, under a relaxation that tightens until the network is exact."""

import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from types import MethodType
from typing import Any

import torch
from timm.optim import param_groups_weight_decay
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ...certification.rules import lipschitz_constant
from ...layers import Distance, Ensemble, MeanShift, recompute_means
from ...layers.domain import UNIT_RANGE, Domain
from ...layers.sequential import has_relaxation
from ...models import ChainNet
from ...models.description import get_description, set_description
from ...models.input_statistics import fit_normalization, weight_sample
from ...models.normalized import bare_model, unwrap_model
from ...ops import denormals_flushed, lp_decay_direction
from ...utils.errors import UsageError
from ...utils.logits import class_indices, squeeze_labels
from ...utils.options import as_flag, check_radius, parse_settings
from ...utils.values import integer, number, parse_value, value_range
from ..optimizers import OptimizerConfig, create_optimizer, learning_rate, with_scaled_rate
from ..schedules import Tightening, learning_rates, warm_up
from . import losses
from .certified_config import CertifiedConfig
from .defaults import defaults_for, tuned
from .margin_module import LogitsAndBounds
from .registry import METHODS, Method, Plan
from .task import Task

_OF_EPOCHS = ("warmup_epochs", "decay_epochs", "decay_milestones")
_OF_THE_LOOP = ("clip_grad", "clip_mode", "layer_decay", "model_ema", "model_ema_decay", "model_ema_warmup")
_EVEN_STEPS = re.compile("adam|lamb|lion|rmsprop|adafactor|muon", re.IGNORECASE)
"""Optimisers that move each weight by about the learning rate, however small its gradient."""


@torch.no_grad()
def lp_decay_(weight: Tensor, p: float, rate: float) -> None:
    """w −= rate · (|w| / ‖w‖p)^(p − 2) · w for each neuron, which is a step down ½‖w‖p²."""
    weight.sub_(lp_decay_direction(weight, p), alpha=rate)


def _called_ahead(closure: Callable[[], Any]) -> Callable[[], Any]:
    """Call it now. The result answers the optimiser's first call, and later ones, such as L-BFGS's, go through."""
    with torch.enable_grad():
        results = [closure()]
    return lambda: results.pop() if results else closure()


class CertifiedTask(Task):
    """Train a certifiable network in your own loop, as `linf train` does. It puts the model in training mode.

    A call returns `loss` and the relaxed network's `output`. The optimiser from `create_optimizer` advances the
    schedules, and `finish` leaves the model ready for `certify`.

    A family's model that is fresh from `timm.create_model`, with no `mean` and `std`, takes those of the first batch.
    For a loss of your own, override `margin_loss`.

    Args:
        model: A network that `certify` can prove: one of the families, or a `Sequential` of layers with rules.
        eps: The radius to certify.
        steps: The number of updates in the whole run.
        domain: The least and greatest value of an input, or None.
        weight_decay: ℓp decay for distance weights, and ℓ2 decay for the rest.
        **settings: Any flag in the group "certified training" of `linf train --help`, such as `relaxation="lse"`.
            What is not given has the default that was tuned for the model's family.

    Example:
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

    def __init__(
        self,
        model: nn.Module,
        eps: float,
        steps: int,
        *,
        domain: Any = UNIT_RANGE,
        weight_decay: float | None = None,
        **settings: Any,
    ) -> None:
        network = model.module if isinstance(model, DistributedDataParallel) else model
        if unwrap_model(network) is not network:
            raise UsageError("give CertifiedTask the model itself, and then call task.compile()")
        if isinstance(bare_model(network), Ensemble):
            raise UsageError("cannot train an ensemble for certificates; train its members apart, and then join them")
        ends = parse_value("domain", domain, value_range)
        super().__init__(LogitsAndBounds(network.train(), ends))
        self.domain, self.steps, self.step = ends, parse_value("steps", steps, integer(1)), 0
        given = parse_settings(CertifiedConfig.flags(), settings, "CertifiedTask")
        self.defaults = defaults_for(network)
        self.config = tuned(CertifiedConfig, self.defaults, given)
        if weight_decay is None:
            weight_decay = self._optimizer_config({}).weight_decay
        self.weight_decay, self.eps = (
            parse_value("weight_decay", weight_decay, number()),
            parse_value("eps", eps, number()),
        )
        self.train_eps, self.loss = self._training_radius(self.eps), self._chosen_loss()
        self.scale.requires_grad_(self.loss == "scaled")
        self.relaxes = self.has_phases = has_relaxation(network) and self.config.relaxation != "none"
        self.settled = {"loss": self.loss, "relaxation": self.config.relaxation if self.relaxes else "none"}
        self.tightening = Tightening(self.config.relaxed_fraction, self.config.exact_fraction)
        self.class_counts = torch.zeros(0, dtype=torch.int64)
        self.has_run = self.has_stepped = False
        self._weights_before_any_step: list | None = None
        self.before_step(0.0)
        if isinstance(model, DistributedDataParallel):  # a step runs the layers, and would pass that wrapper by
            self.prepare_distributed(model.device_ids, process_group=model.process_group)

    def _training_radius(self, eps: float) -> float:
        check_radius("eps", eps, self.domain)
        check_radius("train_eps", self.config.train_eps, self.domain)
        return eps * self.config.train_eps_factor if self.config.train_eps is None else self.config.train_eps

    def _chosen_loss(self) -> str:
        if not self.bounds.interval_layers:
            suitable = ["scaled", "hinge", "cross-entropy"]
        else:
            suitable = ["interval"] if self.bounds.lipschitz_layers else ["interval", "crown-ibp"]
        loss = self.config.loss or suitable[0]
        if loss not in suitable:
            raise UsageError(f"--loss {loss} does not suit this model, which takes {' or '.join(suitable)}")
        return loss

    @property
    def bounds(self) -> Any:
        return unwrap_model(self.trainable_module)

    @property
    def network(self) -> nn.Module:
        return self.bounds.module

    @property
    def scale(self) -> Tensor:
        return self.bounds.scale

    @property
    def is_hybrid(self) -> bool:
        """Whether Lipschitz layers with weights lead into a head that is bounded by intervals."""
        body = nn.ModuleList(self.bounds.lipschitz_layers)
        return bool(self.bounds.interval_layers and list(body.parameters()))

    def get_eval_model(self, module: nn.Module | None = None, ema: bool = False) -> nn.Module | None:
        return super().get_eval_model(module, ema) if module or ema else self.network

    def prepare_distributed(self, device_ids: list | None = None, **ddp_kwargs: Any) -> "CertifiedTask":
        for layer in self.modules():  # the moving average's too, whose means are recomputed
            if isinstance(layer, MeanShift):
                layer.synchronized = True
        super().prepare_distributed(device_ids, **ddp_kwargs)
        return self

    # The method

    def before_step(self, progress: float) -> dict[str, float]:
        config, tightening = self.config, self.tightening
        self.p = tightening.p(config.p_start, config.p_end, progress, self.device) if self.relaxes else math.inf
        self.relaxation = {} if self.p == math.inf else {"p": self.p}
        temperature = tightening.temperature(
            config.temperature_start, config.temperature_end, config.lse_share, progress
        )
        if self.relaxation and config.relaxation == "lse" and temperature:
            self.relaxation["temperature"] = temperature
        self.warmup_fraction = warm_up(config.eps_warmup, progress)
        self.ce_weight = tightening.between(config.ce_start, config.ce_end, progress)
        return {"p": self.p, **self.relaxation} if self.relaxes else {}

    def _begin(self, images: Tensor) -> None:
        """Settle the normalisation, which says what margin a radius needs."""
        if isinstance(self.model, ChainNet):
            fit_normalization(self.model, images, self.eps, self.domain)
            if isinstance(shared := self.trainable_module, DistributedDataParallel):
                for buffer in self.model.normalize.buffers():
                    distributed.broadcast(buffer, group=shared.process_group, group_src=0)
            if self.has_ema():
                self.averaged_model().normalize.load_state_dict(self.model.normalize.state_dict())
        self.bounds.gain, self.has_run = lipschitz_constant(self.bounds.lipschitz_layers), True

    def _gains_from_sorting(self) -> bool:
        """Under ℓp, a CPU visits fewer inputs where neighbouring rows are alike, as those of one class are.

        SortNet's neighbouring rows share a mask, which should not follow the classes.
        """
        return self.relaxation.keys() == {"p"} and all(layer.keep == 1 for layer in self._distance_layers())

    def losses(self, images: Tensor, target: Tensor) -> Iterator[Tensor]:
        if check_shape := getattr(self.model, "check_shape", None):
            check_shape(images)
        if not self.has_run and torch.is_grad_enabled():  # a trainer may validate first
            self._begin(images)
        # As tensors, changing values do not make torch.compile start again.
        relaxation = {name: torch.tensor(value, device="cpu") for name, value in self.relaxation.items()}
        uses_crown = self.loss == "crown-ibp" and self.warmup_fraction < 1
        crown_share = torch.tensor(1 - self.warmup_fraction, device="cpu") if uses_crown else None
        eps = self.warmup_fraction * self.train_eps
        order = target.argsort(stable=True) if images.is_cpu and self._gains_from_sorting() else None
        if order is not None:
            images, target = images[order], target[order]
        fading_gain = None
        if self.config.fading_gain and (t := self.relaxation.get("temperature")):
            fading_gain = torch.tensor(
                1 + self.config.fading_gain * (1 / t - 1 / self.config.temperature_end), device="cpu"
            )
        logits, least = self.trainable_module(
            images, target, torch.tensor(eps, device="cpu"), crown_share, fading_gain, **relaxation
        )
        self.reported["output"] = logits if order is None else logits[order.argsort()]
        margins, self.wanted_margin = losses.margins_of(logits.float(), target), 2 * eps * self.bounds.gain
        if least is None:
            least = (margins - self.wanted_margin).scatter(1, target[:, None], 0.0)
        loss = self.margin_loss(margins, least, target)
        if self.config.balance_classes and loss.shape == target.shape:
            loss = loss * self._example_weights(target, logits.shape[1])
        yield loss.mean()

    def margin_loss(self, margins: Tensor, least_margins: Tensor, target: Tensor) -> Tensor:
        """The loss of each example. It is the one method to override for a loss of your own.

        Args:
            margins: (batch, classes): by how much the true class's logit leads each class's. Over itself, that is 0.
            least_margins: A lower bound on those within the radius of training. None is negative if it is robust.
            target: The true classes.

        Example:
            >>> class SquaredHinge(linf_plugins.CertifiedTask):
            ...     def margin_loss(self, margins, least_margins, target):
            ...         return least_margins.amin(1).square()
        """
        if self.loss == "scaled":
            return losses.scaled(margins, target, self.wanted_margin, self.scale, self.ce_weight)
        if self.loss == "hinge":
            return losses.hinge(least_margins, self.config.hinge_mix)
        if self.loss == "cross-entropy":
            return losses.cross_entropy(least_margins, target)
        return losses.interval(margins, least_margins, target, self.config.kappa)

    def _example_weights(self, target: Tensor, classes: int) -> Tensor:
        """From the labels that training has seen so far. Over those, the weights' mean is 1."""
        if len(self.class_counts) != classes:
            self.class_counts = target.new_zeros(classes)
        self.class_counts = self.class_counts.to(target.device)
        if torch.is_grad_enabled():
            seen = target.new_zeros(classes).index_add_(0, target, torch.ones_like(target))
            if isinstance(shared := self.trainable_module, DistributedDataParallel):
                distributed.all_reduce(seen, group=shared.process_group)
            self.class_counts += seen
        weights, counts = losses.class_weights(self.class_counts), self.class_counts + 1
        return weights[target] * (counts.sum() / (weights * counts).sum())

    def after_backward(self, lr: float) -> None:
        decay = self.weight_decay if self.config.lp_decay is None else self.config.lp_decay
        for layer in self._distance_layers():
            if decay and layer.weight.requires_grad:
                lp_decay_(layer.weight, self.config.decay_p or self.p, lr * decay)

    def _distance_layers(self) -> list[Distance]:
        return [layer for layer in self.model.modules() if isinstance(layer, Distance)]

    def check_loop(self, settings: Mapping[str, Any], joint_batch: int | None = None) -> None:
        if self._distance_layers() and not _EVEN_STEPS.search(opt := settings.get("opt", "adamw")):
            raise UsageError(
                f"distance weights have tiny gradients, and do not learn under --opt {opt}; "
                "take one of Adam's kin, lamb, lion, rmsprop, adafactor or muon"
            )
        if joint_batch == 1 and any(isinstance(layer, MeanShift) for layer in self.model.modules()):
            raise UsageError("the mean shift leaves nothing of a batch of one; give a --batch-size of 2 or more")
        if unused := [name for name in ("layer_decay", "gp") if settings.get(name)]:
            raise UsageError(f"the certified method takes no {as_flag(unused[0])}")
        if settings.get("train_eps") is not None and "train_eps_factor" in settings:
            raise UsageError("--train-eps and --train-eps-factor each set the radius of training; give one")

    def parameter_groups(self, weight_decay: float) -> list[dict[str, Any]]:
        distances = {id(layer.weight) for layer in self._distance_layers()}  # ℓ2 decay harms them
        exempt = {name for name, parameter in self.model.named_parameters() if id(parameter) in distances}
        groups = param_groups_weight_decay(self.model, weight_decay, no_weight_decay_list=exempt)
        if self.is_hybrid and self.config.head_lr != 1:
            head = nn.ModuleList(self.bounds.interval_layers)
            groups = with_scaled_rate(groups, head.parameters(), self.config.head_lr)
        if self.scale.requires_grad:
            config = self.config
            groups.append({"params": [self.scale], "weight_decay": config.scale_decay, "lr_scale": config.scale_lr})
        return groups

    def own_state(self) -> dict[str, Tensor]:
        return {"scale": self.scale, "step": torch.tensor(self.step, device="cpu"), "class_counts": self.class_counts}

    def load_own_state(self, state: dict[str, Tensor]) -> None:
        self.scale.detach().copy_(state["scale"])
        self.class_counts = state.get("class_counts", self.class_counts[:0]).clone()
        self.step, self.has_run, self._weights_before_any_step = int(state.get("step", 0)), False, None
        self.before_step(self.step / self.steps)

    def update_ema(self, step: int | None = None) -> None:
        super().update_ema(self.step if step is None else step)

    # The user's own loop

    def forward(self, input: Tensor, target: Tensor) -> dict[str, Tensor]:
        if input.is_cpu or not self.has_run:  # on an accelerator only once, since reading values waits for it
            Domain.of(self.domain, input, tolerance=1e-5)
            class_indices(target, len(input), getattr(self.model, "num_classes", None))
        if not self.has_stepped and torch.is_grad_enabled():
            self._check_is_managed()
        return super().forward(input, squeeze_labels(target).long())

    def _check_is_managed(self) -> None:
        weights, before = weight_sample(self.model), self._weights_before_any_step
        if before is not None and weights != before:
            raise UsageError(
                "the weights have changed, but not by an optimiser that CertifiedTask manages, so the relaxation would "
                "never tighten; use task.create_optimizer(), or pass your own through task.manage(optimizer)"
            )
        self._weights_before_any_step = weights

    def _optimizer_config(self, settings: dict[str, Any]) -> OptimizerConfig:
        return tuned(OptimizerConfig, self.defaults, {"relaxation": self.config.relaxation, **settings})

    def create_optimizer(self, **settings: Any) -> Optimizer:
        """The tuned optimiser. Its `step()` also sets the learning rate, decays, and advances the schedules.

        Args:
            **settings: Flags of `linf train` for the optimiser and its schedule, such as `lr=0.02` or `opt="lamb"`.
        """
        given = parse_settings(OptimizerConfig.flags(), settings, "create_optimizer")
        if unusable := [name for name in given if name in _OF_EPOCHS + _OF_THE_LOOP]:
            raise UsageError(f"create_optimizer takes no {unusable[0]}: epochs, clipping and averaging are the loop's")
        self.check_loop(given)
        chosen = self._optimizer_config({"weight_decay": self.weight_decay, **given})
        self.weight_decay = chosen.weight_decay
        optimizer = create_optimizer(self.parameter_groups(chosen.weight_decay), chosen, fused=True)
        return self.manage(optimizer, learning_rates(optimizer, chosen, epochs=1, steps_per_epoch=self.steps))

    def manage(self, optimizer: Optimizer, set_learning_rates: Callable[[int], None] | None = None) -> Optimizer:
        """Make the `step()` of your own optimiser also decay the distance weights and advance the schedules.

        Args:
            optimizer: It should hold `task.parameters()`, and leave the distance weights free of its own decay.
            set_learning_rates: Called with the number of each step, before it is taken.
        """
        plain_step = optimizer.step

        def step(optimizer: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
            if self.step == self.steps:
                warnings.warn(
                    f"the run has passed the {self.steps:,} steps that CertifiedTask was told of", stacklevel=2
                )
            if set_learning_rates:
                set_learning_rates(min(self.step, self.steps))
            if closure:  # as in a plain loop, the gradients come before the decay
                kwargs["closure"] = _called_ahead(closure)
            self.has_stepped = True
            with denormals_flushed(self.device):
                self.after_backward(learning_rate(optimizer))
                result = plain_step(**kwargs)
            self.step += 1
            self.before_step(self.step / self.steps)
            return result

        vars(step).update(getattr(plain_step, "__dict__", {}))  # torch's schedulers leave a mark there
        optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]
        return optimizer

    def finish(self, loader: Iterable[Any]) -> nn.Module:
        """Recompute the running means for the exact network, and leave it in evaluation mode. It returns the model.

        Args:
            loader: Training batches, as (inputs, labels) or as inputs alone. It is read once, and once more for an EMA.
        """
        if self.relaxes and self.p < math.inf and self.tightening.exact_fraction:
            warnings.warn(
                f"only {self.step:,} of {self.steps:,} steps were taken, so the exact network was never trained",
                stacklevel=2,
            )
        averages = [self.trainable_module_ema.module] if self.has_ema() else []
        for network in (self.network, *averages):
            inputs = (batch if isinstance(batch, Tensor) else batch[0] for batch in loader)
            recompute_means(network, (batch.to(self.device) for batch in inputs))
        description = replace(get_description(self.network), eps=self.eps, domain=self.domain, dataset=None)
        set_description(self.model, description)
        return self.network


def _create(model: nn.Module, plan: Plan, eps: float | None, **settings: Any) -> CertifiedTask:
    return CertifiedTask(model, eps or 0.0, plan.steps, **settings)


METHODS["certified"] = Method(
    _create, ("eps", "domain", "weight_decay", *CertifiedConfig.flags()), uses_criterion=False
)
