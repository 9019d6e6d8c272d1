"""Certified training: a loss on margins, under a relaxation that tightens until the network is exact."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from types import MethodType
from typing import Any

import torch
from timm.optim import param_groups_weight_decay
from torch import Tensor, distributed, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..errors import UsageError
from ..layers import Distance, MeanShift, recompute_means
from ..layers.domain import UNIT_RANGE, Domain
from ..layers.logits import class_indices, without_unit_column
from ..layers.sequential import has_relaxation
from ..models import ChainNet
from ..models.normalized import without_wrappers
from ..ops import denormals_flushed, lp_decay_direction
from ..options import check_radius
from ..values import number, parsed, value_range, whole
from . import losses
from .bounds import lipschitz_constant
from .defaults import defaults_for
from .fresh_start import fit_normalization, is_untouched, retune
from .margin_module import LogitsAndBounds
from .methods import Plan, register_method
from .optimizers import create_optimizer, learning_rate, with_scaled_rate
from .presets import tuned
from .schedules import Tightening, learning_rates, warm_up
from .settings import CertifiedTraining, Optimisation
from .task import Task

_OF_EPOCHS = ("warmup_epochs", "decay_epochs", "decay_milestones")
_OF_THE_LOOP = ("clip_grad", "clip_mode", "layer_decay", "model_ema", "model_ema_decay", "model_ema_warmup")


@torch.no_grad()
def lp_decay_(weight: Tensor, p: float, rate: float) -> None:
    """w −= rate · (|w| / ‖w‖p)^(p − 2) · w for each neuron, which is a step down ½‖w‖p²."""
    weight.sub_(lp_decay_direction(weight, p), alpha=rate)


class CertifiedTask(Task):
    """Train a certifiable network in your own loop, as `linf train` does. It puts the model in training mode.

    A call returns `loss` and the relaxed network's `output`. The optimiser from `create_optimizer` advances the
    schedules, and `finish` leaves the model ready for `certify`.

    A family's model that is fresh from `timm.create_model` starts as it would under `linf train`: unless they were
    given, it gets the tuned `diagonal` and `init_std`, and the first batch's `mean` and `std`.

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
        if without_wrappers(network) is not network:
            raise UsageError("give CertifiedTask the model itself, and then call task.compile()")
        ends = parsed("domain", domain, value_range)
        super().__init__(LogitsAndBounds(network.train(), ends))
        self.domain, self.steps, self.step = ends, parsed("steps", steps, whole(1)), 0
        self.defaults, given = defaults_for(network), CertifiedTraining.parse(settings, "CertifiedTask")
        self.settings = tuned(CertifiedTraining, self.defaults, given)
        if weight_decay is None:
            weight_decay = self._optimisation({}).weight_decay
        self.weight_decay = parsed("weight_decay", weight_decay, number())
        self.train_eps = self._training_radius(parsed("eps", eps, number()))
        self.loss = self._chosen_loss()
        self.scale.requires_grad_(self.loss == "scaled")
        self.relaxes = has_relaxation(network) and self.settings.relaxation != "none"
        self.tightening = Tightening(self.settings.relaxed_fraction, self.settings.exact_fraction)
        self.has_optimizer = self.has_run = False
        self.unsaid = retune(network)
        self.before_step(0.0)
        if isinstance(model, DistributedDataParallel):  # a step runs the layers, and would pass that wrapper by
            self.prepare_distributed(model.device_ids, process_group=model.process_group)

    def _training_radius(self, eps: float) -> float:
        check_radius("eps", eps, self.domain)
        check_radius("train_eps", self.settings.train_eps, self.domain)
        return eps * self.settings.train_eps_factor if self.settings.train_eps is None else self.settings.train_eps

    def _chosen_loss(self) -> str:
        if not self.bounds.interval_layers:
            suitable = ["scaled", "hinge", "cross-entropy"]
        else:
            suitable = ["interval"] if self.bounds.lipschitz_layers else ["interval", "crown-ibp"]
        loss = self.settings.loss or suitable[0]
        if loss not in suitable:
            raise UsageError(f"--loss {loss} does not suit this model, which takes {' or '.join(suitable)}")
        return loss

    @property
    def bounds(self) -> Any:
        return without_wrappers(self.trainable_module)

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
        settings, tightening = self.settings, self.tightening
        self.p = tightening.p(settings.p_start, settings.p_end, progress, self.device) if self.relaxes else math.inf
        self.relaxation = {} if self.p == math.inf else {"p": self.p}
        temperature = tightening.temperature(
            settings.temperature_start, settings.temperature_end, settings.lse_share, progress
        )
        if self.relaxation and settings.relaxation == "lse" and temperature:
            self.relaxation["temperature"] = temperature
        self.warmth = warm_up(settings.eps_warmup, progress)
        self.ce_weight = tightening.between(settings.ce_start, settings.ce_end, progress)
        return {"p": self.p, **self.relaxation} if self.relaxes else {}

    def _begin(self, images: Tensor) -> None:
        """Settle the normalisation, which says what margin a radius needs."""
        if self.unsaid and is_untouched(self.network):
            fit_normalization(self.model.normalize, images, self.unsaid)
        if isinstance(self.model, ChainNet):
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
        if not self.has_run:
            self._begin(images)
        # As tensors, changing values do not make torch.compile start again.
        relaxation = {name: torch.tensor(value, device="cpu") for name, value in self.relaxation.items()}
        uses_crown = self.loss == "crown-ibp" and self.warmth < 1
        crown_share = torch.tensor(1 - self.warmth, device="cpu") if uses_crown else None
        eps = self.warmth * self.train_eps
        order = target.argsort(stable=True) if images.is_cpu and self._gains_from_sorting() else None
        if order is not None:
            images, target = images[order], target[order]
        logits, least = self.trainable_module(
            images, target, torch.tensor(eps, device="cpu"), crown_share, **relaxation
        )
        self.reported["output"] = logits if order is None else logits[order.argsort()]
        margins, wanted = losses.margins_of(logits.float(), target), 2 * eps * self.bounds.gain
        if least is not None:
            yield losses.interval(margins, least, target, self.settings.kappa)
        elif self.loss == "scaled":
            yield losses.scaled(margins, target, wanted, self.scale, self.ce_weight)
        elif self.loss == "hinge":
            yield losses.hinge(margins, target, wanted, self.settings.hinge_mix)
        else:
            yield F.cross_entropy(losses.shortfall(margins, target, wanted), target)

    def after_backward(self, lr: float) -> None:
        decay = self.weight_decay if self.settings.lp_decay is None else self.settings.lp_decay
        for layer in self._distance_layers():
            if decay and layer.weight.requires_grad:
                lp_decay_(layer.weight, self.settings.decay_p or self.p, lr * decay)

    def _distance_layers(self) -> list[Distance]:
        return [layer for layer in self.model.modules() if isinstance(layer, Distance)]

    def optimised(self, weight_decay: float) -> list[dict[str, Any]]:
        distances = {id(layer.weight) for layer in self._distance_layers()}  # ℓ2 decay harms them
        exempt = {name for name, parameter in self.model.named_parameters() if id(parameter) in distances}
        groups = param_groups_weight_decay(self.model, weight_decay, no_weight_decay_list=exempt)
        if self.is_hybrid and self.settings.head_lr != 1:
            head = nn.ModuleList(self.bounds.interval_layers)
            groups = with_scaled_rate(groups, head.parameters(), self.settings.head_lr)
        if self.scale.requires_grad:
            settings = self.settings
            groups.append({"params": [self.scale], "weight_decay": settings.scale_decay, "lr_scale": settings.scale_lr})
        return groups

    def own_state(self) -> dict[str, Tensor]:
        return {"scale": self.scale, "step": torch.tensor(self.step, device="cpu")}

    def load_own_state(self, state: dict[str, Tensor]) -> None:
        self.scale.detach().copy_(state["scale"])
        self.step, self.has_run = int(state.get("step", 0)), False
        self.before_step(self.step / self.steps)

    # The user's own loop

    def forward(self, input: Tensor, target: Tensor) -> dict[str, Tensor]:
        if input.is_cpu or not self.has_run:  # on an accelerator only once, since reading values waits for it
            Domain.of(self.domain, input, tolerance=1e-5)
            class_indices(target, len(input), getattr(self.model, "num_classes", None))
        if self.has_run and not self.has_optimizer and torch.is_grad_enabled():
            warnings.warn(
                "nothing advances CertifiedTask's schedules: use task.create_optimizer(), or task.manage(optimizer)",
                stacklevel=1,
            )
        return super().forward(input, without_unit_column(target).long())

    def _optimisation(self, settings: dict[str, Any]) -> Optimisation:
        return tuned(Optimisation, self.defaults, {"relaxation": self.settings.relaxation, **settings})

    def create_optimizer(self, **settings: Any) -> Optimizer:
        """The tuned optimiser. Its `step()` also sets the learning rate, decays, and advances the schedules.

        Args:
            **settings: Flags of `linf train` for the optimiser and its schedule, such as `lr=0.02` or `opt="lamb"`.
        """
        given = Optimisation.parse(settings, "create_optimizer")
        if unusable := [name for name in given if name in _OF_EPOCHS + _OF_THE_LOOP]:
            raise UsageError(f"create_optimizer takes no {unusable[0]}: epochs, clipping and averaging are the loop's")
        chosen = self._optimisation({"weight_decay": self.weight_decay, **given})
        self.weight_decay = chosen.weight_decay
        optimizer = create_optimizer(self.optimised(chosen.weight_decay), chosen, fused=True)
        return self.manage(optimizer, learning_rates(optimizer, chosen, epochs=1, steps_per_epoch=self.steps))

    def manage(self, optimizer: Optimizer, set_learning_rates: Callable[[int], None] | None = None) -> Optimizer:
        """Make the `step()` of your own optimiser also decay the distance weights and advance the schedules.

        Args:
            optimizer: It should hold `task.parameters()`, and leave the distance weights free of its own decay.
            set_learning_rates: Called with the number of each step, before it is taken.
        """
        plain_step = optimizer.step

        def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if self.step == self.steps:
                warnings.warn(
                    f"the run has passed the {self.steps:,} steps that CertifiedTask was told of", stacklevel=2
                )
            if set_learning_rates:
                set_learning_rates(min(self.step, self.steps))
            with denormals_flushed(self.device):
                self.after_backward(learning_rate(optimizer))
                result = plain_step(*args, **kwargs)
            self.step += 1
            self.before_step(self.step / self.steps)
            return result

        vars(step).update(getattr(plain_step, "__dict__", {}))  # torch's schedulers leave a mark there
        optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]
        self.has_optimizer = True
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
        return self.network


def _create(model: nn.Module, plan: Plan, eps: float | None, **settings: Any) -> CertifiedTask:
    return CertifiedTask(model, eps or 0.0, plan.steps, **settings)


register_method("certified", _create, ("eps", "domain", "weight_decay", *(f.name for f in fields(CertifiedTraining))))
