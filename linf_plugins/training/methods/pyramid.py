"""Pyramid adversarial training (Herrmann et al., CVPR 2022): its settings, its task and each value of `--adversary`.

The loss is clean + λ · adversarial, with the same dropout masks in every forward pass of a step.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from timm.loss import BinaryCrossEntropy
from torch import Tensor, distributed, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from ...attacks import Pyramid, random_targets
from ...attacks.base import ROUND_OFF, Loss
from ...attacks.pyramid import cross_entropy, per_level, sigmoid_cross_entropy
from ...layers import DualStatistics, Normalize
from ...models.description import get_description, record_normalization
from ...models.normalized import normalizes_input
from ...utils.errors import UsageError
from ...utils.logits import class_logits, count_classes, extract_logits, squeeze_labels
from ...utils.modules import MatchedRandomness, freeze_parameters, preserve_modes, without_checkpointing
from ...utils.options import Values, flag
from ...utils.values import ListOf, boolean, fraction, integer, number, parse_value, radius
from ..schedules import rise_and_fall
from ..settings import resolve_task
from .task import Criterion, Method, MethodConfig, Plan, Task, add_method

Perturbation = Literal["attack", "universal", "random"]

_LARGE_SIDE = 128
"""Images of at least this size get the defaults of the authors' code, and smaller ones `pyramid-vit-randaugment`'s."""


@dataclass(frozen=True)
class AdversaryConfig(MethodConfig):
    """The settings of the adversarial branch."""

    adversarial_weight: float = flag(1.0, number(), "λ in the loss, clean + λ · adversarial; 0 skips the second branch")
    matched_dropout: bool = flag(
        True, boolean, "use the same dropout masks in every pass; otherwise only the clean pass has dropout"
    )
    pyramid_scales: Sequence[int] | None = flag(
        None,
        ListOf(integer(1)),
        "the block size of each level; by default 32 16 1, or below 128 pixels the side, a quarter of it and 1",
    )
    pyramid_multipliers: Sequence[float] | None = flag(
        None, ListOf(number()), "the multiplier of each level; by default 20 10 1, or below 128 pixels 4 1.6 1.6"
    )
    pyramid_eps: Sequence[float] = flag(
        (3 / 255,), ListOf(radius), "the limit of each level before its multiplier: one for all, or one for each"
    )
    pixel_eps: float = flag(2 / 255, radius, "the radius of the pixel adversary")
    attack_alpha: float | None = flag(
        None, radius, "the attack's step size; by default 0.5/255, or below 128 pixels its limit divided by its steps"
    )
    attack_steps: int | None = flag(None, integer(0), "the number of attack steps; by default 5, or below 128 pixels 1")
    attack_targeted: bool = flag(True, boolean, "attack toward a random class; otherwise away from the true one")
    attack_fraction: float | None = flag(
        None,
        number(0.001, 1),
        "the fraction of each batch that is attacked; by default 1, or 0.5 below 128 pixels; must be 1 with BatchNorm",
    )
    attack_strength: float = flag(1.0, number(), "a factor on the whole perturbation")
    attack_warmup: float = flag(0.0, fraction, "the fraction of the run over which the strength grows from 0")
    attack_cooldown: float = flag(0.0, fraction, "the final fraction of the run, over which the strength falls to 0")

    def create_pyramid(self, side: int) -> Pyramid:
        """Return the pyramid for images whose shorter side is `side`."""
        if side >= _LARGE_SIDE:
            scales: Sequence[int] = (32, 16, 1)
            multipliers: Sequence[float] = (20, 10, 1)
            steps = 5 if self.attack_steps is None else self.attack_steps
            alpha = 0.5 / 255
        else:
            scales = (side, max(1, side // 4), 1)
            multipliers = (4, 1.6, 1.6)
            steps = 1 if self.attack_steps is None else self.attack_steps
            alpha = max(self.pyramid_eps, default=0.0) / max(1, steps)
        return Pyramid(
            scales if self.pyramid_scales is None else self.pyramid_scales,
            multipliers if self.pyramid_multipliers is None else self.pyramid_multipliers,
            per_level(self.pyramid_eps),
            alpha if self.attack_alpha is None else self.attack_alpha,
            steps,
        )

    def complete(self, model: nn.Module, input_size: tuple[int, ...] | None) -> Self:
        """Fill in the defaults that depend on the size of the images."""
        if input_size is None:
            return self
        if len(input_size) != 3:
            raise UsageError(f"--adversary needs images, but the inputs have the shape {input_size}")
        pyramid = self.create_pyramid(min(input_size[1:]))
        attacks_half = min(input_size[1:]) < _LARGE_SIDE and not _has_batch_statistics(model)
        return replace(
            self,
            attack_fraction=self.attack_fraction or (0.5 if attacks_half else 1.0),
            pyramid_scales=pyramid.scales,
            pyramid_multipliers=pyramid.multipliers,
            attack_alpha=pyramid.alpha,
            attack_steps=pyramid.steps,
        )

    def summary(self) -> dict[str, object]:
        return {
            "adversarial_weight": self.adversarial_weight,
            "attack_fraction": self.attack_fraction,
            "pyramid_scales": self.pyramid_scales,
            "attack_alpha": self.attack_alpha,
            "attack_steps": self.attack_steps,
        }


@dataclass(frozen=True)
class PixelConfig(AdversaryConfig):
    """The settings of the pixel adversary, which is a pyramid with one level."""

    def create_pyramid(self, side: int) -> Pyramid:
        one_level = replace(self, pyramid_scales=[1], pyramid_multipliers=[1], pyramid_eps=[self.pixel_eps])
        return AdversaryConfig.create_pyramid(one_level, side)


class UniversalPyramid:
    """One pyramid for all images, learned from the training step's own gradient (Chiang et al., arXiv 2312.16339)."""

    def __init__(self) -> None:
        self.levels: list[Tensor] = []
        """The levels, whose shapes are set by the first batch."""
        self.gradient: Tensor | None = None
        """The gradient of the loss with respect to the pixels, summed over the backward passes since the last step."""

    def apply(self, pyramid: Pyramid, images: Tensor) -> Tensor:
        """Return the perturbed images. Their gradient is collected when a loss on them is backpropagated."""
        zeros = pyramid.zeros(images[:1])
        self.levels = [level.to(images) for level in self.levels] or zeros
        if [level.shape for level in self.levels] != [level.shape for level in zeros]:
            raise UsageError(
                f"the universal pyramid was learned for a different image size, not {tuple(images.shape[1:])}"
            )
        perturbed, passes = pyramid.apply(images, self.levels)

        def collect(gradient: Tensor) -> None:
            total = (gradient * passes).sum(0, keepdim=True)
            self.gradient = total if self.gradient is None else self.gradient + total

        perturbed.requires_grad_().register_hook(collect)
        return perturbed

    def ascend(self, pyramid: Pyramid, shared: bool) -> None:
        """Take one step of sign gradient ascent. If `shared` is set, all processes take the same step."""
        if self.gradient is None:
            return
        if shared:
            distributed.all_reduce(self.gradient)
        self.levels = pyramid.ascend(self.levels, self.gradient.to(self.levels[0]))
        self.gradient = None

    def state(self) -> dict[str, Tensor]:
        pending = {} if self.gradient is None else {"pyramid_gradient": self.gradient}
        return {f"pyramid.{n}": level for n, level in enumerate(self.levels)} | pending

    def load_state(self, state: dict[str, Tensor]) -> None:
        self.levels = [tensor for name, tensor in state.items() if name.startswith("pyramid.")]
        self.gradient = state.get("pyramid_gradient")


class AdversarialTask(Task):
    """The task that `train` runs, built from resolved settings. `PyramidTask` documents its behaviour."""

    def __init__(
        self,
        model: nn.Module,
        config: AdversaryConfig,
        perturbation: Perturbation,
        total_steps: int,
        *task_args: Any,
    ) -> None:
        if (config.attack_fraction or 1) < 1 and _has_batch_statistics(model):
            raise UsageError(
                "attacking a fraction of each batch divides the clean pass in two, which would change this model's "
                "BatchNorm statistics; attack the whole batch"
            )
        super().__init__(model, *task_args)
        self.config = config
        self.perturbation = perturbation
        self.total_steps = total_steps
        self.calls = 0
        self.normalize: Normalize | None = None
        """The normalisation that the batches already have, if any."""
        self.side = _LARGE_SIDE  # replaced by the size of the first batch's images
        self.universal = UniversalPyramid() if perturbation == "universal" else None
        is_sigmoid = isinstance(self.criterion, BinaryCrossEntropy | nn.BCEWithLogitsLoss)
        self.attack_loss: Loss = sigmoid_cross_entropy if is_sigmoid else cross_entropy
        self.statistics = DualStatistics(self.model)
        self.classes: int | None = None
        self.before_step(0.0)

    def before_step(self, progress: float) -> dict[str, float]:
        config = self.config
        self.strength = config.attack_strength * rise_and_fall(config.attack_warmup, config.attack_cooldown, progress)
        self.pyramid = config.create_pyramid(self.side).scaled(self.strength)
        return {"strength": self.strength}

    def forward(self, input: Tensor, target: Tensor) -> dict[str, Tensor]:
        if not torch.is_grad_enabled():  # validation
            return {"loss": self.criterion(self.logits(input), _criterion_target(target)), **self.take_report()}
        self._check_range(input)
        self._fit_pyramid(input)
        self.after_backward(0.0)  # for the previous call, because the user's loop runs no hooks
        self.before_step(self.calls / self.total_steps)
        self.calls += 1
        clean, *adversarial = self.losses(input, target, one_backward=True)
        return {"loss": sum(adversarial, clean), **self.take_report()}

    def _fit_pyramid(self, images: Tensor) -> None:
        """Rebuild the pyramid if the size of the images has changed, because its defaults depend on that."""
        side = min(images.shape[2:])
        if side != self.side:
            self.side = side
            self.pyramid = self.config.create_pyramid(side).scaled(self.strength)

    def _check_range(self, images: Tensor) -> None:
        """Check the pixel range. An accelerator is checked only once, because the host must wait for the result."""
        if images.ndim != 4 or not images.is_floating_point():
            raise UsageError(f"expected a floating-point batch of images, but got {images.dtype} {tuple(images.shape)}")
        if self.normalize is None and (images.is_cpu or self.classes is None):
            low, high = (float(end) for end in images.detach().aminmax())
            if not -ROUND_OFF <= low <= high <= 1 + ROUND_OFF:
                raise UsageError(
                    f"images must lie in [0, 1], but range over [{low:.3g}, {high:.3g}]; "
                    "if the loader normalises them, as timm's does, give PyramidTask its mean= and std="
                )

    def losses(self, images: Tensor, target: Tensor, one_backward: bool = False) -> Iterator[Tensor]:
        """Yield the clean and the adversarial loss. With `one_backward`, the caller backpropagates their sum."""
        labels = squeeze_labels(target)
        target = _criterion_target(target)
        if self.classes is None:
            self.classes = count_classes(self.network, images)
        if not self.config.adversarial_weight:  # draw no random numbers, so that the run equals a standard one
            yield self._branch_loss("clean", self.logits(images), target)
            return
        self._fit_pyramid(images)
        count = max(1, round((self.config.attack_fraction or 1) * len(images)))
        objective = self._attack_objective(labels[:count], self.classes)
        # Replaying the generators reproduces the masks only for a batch of the same shape. So the images that are not
        # attacked get a forward pass of their own, which also keeps them out of the attack's backward pass.
        others = self.logits(images[count:]) if count < len(images) else None
        masks = MatchedRandomness(images.device)

        clean = images[:count].detach().requires_grad_(self._can_reuse_clean_pass())
        logits = self.logits(clean) if others is None else extract_logits(self._local_module()(clean))
        gradient = torch.autograd.grad(objective(logits), clean, retain_graph=True)[0] if clean.requires_grad else None
        if others is not None:
            logits = torch.cat([logits, others])
            self.reported["output"] = logits
        yield self._branch_loss("clean", logits, target)
        del logits, others, clean

        adversarial = self._perturb(images[:count], objective, masks, gradient)
        del gradient
        # DistributedDataParallel must see one forward pass for each backward pass.
        module = self._local_module() if one_backward else self.trainable_module
        # Checkpointing reruns layers in the backward pass. With `one_backward`, that is after this context has ended.
        needs_context = self.statistics.owners or not self.config.matched_dropout
        checkpointing = without_checkpointing(self.model) if one_backward and needs_context else nullcontext()
        with self._adversarial_pass(masks), checkpointing:
            logits = extract_logits(module(adversarial))
            yield self.config.adversarial_weight * self._branch_loss("adversarial", logits, target[:count])

    def _branch_loss(self, branch: str, logits: Tensor, target: Tensor) -> Tensor:
        """Return the loss of one branch, and report it together with the branch's accuracy."""
        loss = self.criterion(logits, target)
        labels = squeeze_labels(target)
        predictions = class_logits(logits.detach(), len(labels)).argmax(1)
        is_correct = predictions == (labels.argmax(1) if labels.ndim == 2 else labels)
        self.reported |= {f"{branch}_loss": loss.detach(), f"{branch}_accuracy": 100 * is_correct.float().mean()}
        return loss

    def _attack_objective(self, labels: Tensor, classes: int) -> Callable[[Tensor], Tensor]:
        """Return the function of the logits that the attack maximises."""
        attack_labels = labels if labels.ndim == 2 else labels.long()
        if self.config.attack_targeted and self.perturbation == "attack":
            attack_labels = random_targets(attack_labels, classes)
        sign = -1 if self.config.attack_targeted else 1
        return lambda logits: sign * self.attack_loss(class_logits(logits, len(labels)).float(), attack_labels).sum()

    def _local_module(self) -> nn.Module:
        """Return the trainable module without DistributedDataParallel, which must not see the attack's passes."""
        module = self.trainable_module
        return module.module if isinstance(module, DistributedDataParallel) else module

    def _can_reuse_clean_pass(self) -> bool:
        """Return True if the attack's first gradient can come from the clean pass, which is then differentiated twice.

        A compiled backward pass overwrites its saved tensors, and a static graph allows only one backward pass.
        """
        is_eager = self._local_module() is self.network and self.network._compiled_call_impl is None
        is_static = getattr(self.trainable_module, "static_graph", False)
        has_steps = self.perturbation == "attack" and self.pyramid.steps > 0
        return has_steps and self.config.matched_dropout and is_eager and not is_static

    def _perturb(
        self,
        images: Tensor,
        objective: Callable[[Tensor], Tensor],
        masks: MatchedRandomness,
        first_gradient: Tensor | None,
    ) -> Tensor:
        """Return the adversarial examples, normalised as `images` are. The pyramid itself works in pixel units."""
        images = images.detach()
        normalize = self.normalize
        pixels = images if normalize is None else images / normalize.scale + normalize.mean

        def renormalize(perturbed: Tensor) -> Tensor:
            if normalize is None:
                return perturbed
            return (images + (perturbed - pixels) * normalize.scale).to(images.dtype)

        def loss(perturbed: Tensor) -> Tensor:
            masks.rewind()
            return objective(extract_logits(self._local_module()(renormalize(perturbed))))

        if self.universal is not None:
            return renormalize(self.universal.apply(self.pyramid, pixels))
        if self.perturbation == "random":  # drawn after the clean pass, so it is independent of the masks
            return renormalize(self.pyramid.apply(pixels, self.pyramid.random(pixels))[0])
        if first_gradient is not None and normalize is not None:
            first_gradient = first_gradient * normalize.scale
        with self._adversarial_pass(masks, keep_statistics=False), freeze_parameters(self.model):
            return renormalize(self.pyramid.attack(loss, pixels, first_gradient)[0])

    @contextmanager
    def _adversarial_pass(self, masks: MatchedRandomness, keep_statistics: bool = True) -> Iterator[None]:
        """Within this context, the model uses the clean pass's masks and the adversarial BatchNorm statistics."""
        with masks.replay(), self.statistics.in_use(keep_statistics), preserve_modes(self.model):
            if not self.config.matched_dropout:
                norm_layers = {module for module, _ in self.statistics.owners.values()}
                for module in self.model.modules():
                    module.training &= module in norm_layers
            yield

    def compile(self, backend: str = "inductor", mode: str | None = None, **kwargs: Any) -> Any:  # type: ignore[override]
        if backend == "inductor":  # Inductor's own random numbers may differ between the attack's graph and the others
            options = torch._inductor.list_mode_options(mode or "default") | kwargs.pop("options", {})
            return super().compile(backend, options=options | {"fallback_random": True}, **kwargs)
        return super().compile(backend, mode, **kwargs)

    def after_backward(self, lr: float) -> None:
        if self.universal is not None:
            self.universal.ascend(self.pyramid, shared=isinstance(self.trainable_module, DistributedDataParallel))

    def after_epoch(self) -> None:
        for tensor in self.statistics.tensors.values():
            if isinstance(self.trainable_module, DistributedDataParallel) and tensor.is_floating_point():
                distributed.all_reduce(tensor)
                tensor /= distributed.get_world_size()

    def own_state(self) -> dict[str, Tensor]:
        learned = self.universal.state() if self.universal else {}
        return {**self.statistics.tensors, **learned, "calls": torch.tensor(self.calls, device="cpu")}

    def load_own_state(self, state: dict[str, Tensor]) -> None:
        self.statistics.tensors.update({name: state[name].clone() for name in self.statistics.owners if name in state})
        if self.universal:
            self.universal.load_state(state)
        self.calls = int(state.get("calls", 0))


def _has_batch_statistics(model: nn.Module) -> bool:
    """Return True if dividing a batch between two forward passes changes the model's outputs or running statistics."""
    return bool(DualStatistics(model).owners) or any(isinstance(layer, _BatchNorm) for layer in model.modules())


def _criterion_target(target: Tensor) -> Tensor:
    """Flatten a column of class indices. A column of floats is left alone, because a loss on one logit expects it."""
    return target if target.is_floating_point() else squeeze_labels(target)


class PyramidTask(AdversarialTask):
    """Pyramid adversarial training (Herrmann et al., CVPR 2022). It is a drop-in for timm's `ClassificationTask`.

    A call returns `loss`, which is clean + weight · adversarial, the clean `output`, and each branch's loss and
    accuracy. Each image is attacked toward a random class. For images of 128 pixels or more, the defaults are those of
    the authors' code, at half the strength of `PyramidAttack`'s. Smaller images get a gentler pyramid, which was
    tuned on CIFAR-10. BatchNorm keeps separate statistics for the second branch.

    Args:
        model: The network to train. It receives the batches unchanged.
        criterion: The loss of both branches, as for timm's task.
        criterion_kwargs: The arguments from which timm creates a loss function, if `criterion` is None.
        device: The task's device. Defaults to the model's.
        dtype: As for timm's task.
        verbose: As for timm's task.
        mean: The mean that the loader normalised the batches with. Without it, the batches must lie in [0, 1].
            The model's `pretrained_cfg` records this normalisation, for `evaluate`.
        std: The standard deviation that the loader normalised the batches with.
        scales: Each level's block size, in pixels. By default 32, 16 and 1, or for small images the side, a
            quarter of it, and 1. `scales=(1,), multipliers=(1,)` is the pixel adversary.
        multipliers: How much each level is amplified. By default 20, 10 and 1, or for small images 4, 1.6 and 1.6.
        eps: The limit of each level before it is amplified, in pixel units.
        alpha: The attack's step size. By default 0.5/255, or for small images `eps / steps`.
        steps: The attack's number of steps. By default five, or for small images one.
        weight: λ, the weight of the adversarial loss. At 0, the adversarial branch is skipped. Use 0.1 for a
            pretrained model.
        fraction: The fraction of each batch to attack, from its start, rounded to at least one image. Those images
            get a clean forward pass of their own, so a model with BatchNorm needs a fraction of 1.
        matched: Whether every pass has the same dropout masks. If not, only the clean pass has any.
        universal: Learn one pyramid for all images from the step's own gradient, with no attack steps.
        random: Add noise of the attack's size instead of attacking, as the paper's control does.
        targeted: If False, attack away from the true class, which leaks the label.
        strength: Multiplies the whole perturbation.
        warmup: The fraction of the run over which the strength grows from 0.
        cooldown: The final fraction of the run, over which the strength falls to 0.
        total_steps: The number of calls in the run, which `warmup` and `cooldown` need.
        attack_loss: `loss(logits, labels)`; by default cross-entropy, with a sigmoid if `criterion` has one.

    Examples:
        >>> vit = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=1, num_classes=10)
        >>> task = linf_plugins.PyramidTask(vit, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5), scales=(16, 8, 1))
        >>> task(2 * torch.rand(4, 3, 32, 32) - 1, torch.tensor([0, 1, 2, 3]))["loss"].backward()
    """

    def __init__(
        self,
        model: nn.Module,
        criterion: Criterion | None = None,
        criterion_kwargs: Values | None = None,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
        verbose: bool = False,
        *,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        scales: Sequence[int] | None = None,
        multipliers: Sequence[float] | None = None,
        eps: float | Sequence[float] = 3 / 255,
        alpha: float | None = None,
        steps: int | None = None,
        weight: float = 1.0,
        fraction: float = 1.0,
        matched: bool = True,
        universal: bool = False,
        random: bool = False,
        targeted: bool = True,
        strength: float = 1.0,
        warmup: float = 0.0,
        cooldown: float = 0.0,
        total_steps: int | None = None,
        attack_loss: Loss | None = None,
    ) -> None:
        if universal and random:
            raise UsageError("the pyramid is either universal or random, and cannot be both")
        if (warmup or cooldown) and not total_steps:
            raise UsageError("warmup and cooldown are fractions of the run, so give its length as total_steps")
        perturbation: Perturbation = "attack"
        if universal or random:
            perturbation = "universal" if universal else "random"
        flags = {
            "pyramid_scales": scales,
            "pyramid_multipliers": multipliers,
            "pyramid_eps": eps,
            "attack_alpha": alpha,
            "attack_steps": steps,
            "adversarial_weight": weight,
            "attack_fraction": fraction,
            "matched_dropout": matched,
            "attack_strength": strength,
            "attack_warmup": warmup,
            "attack_cooldown": cooldown,
        }
        if not targeted:
            flags["attack_targeted"] = False
        config = resolve_task(_PYRAMID_METHODS[perturbation], model, flags, "PyramidTask").method
        total_steps = parse_value("total_steps", total_steps or 1, integer(1))
        super().__init__(model, config, perturbation, total_steps, criterion, criterion_kwargs, device, dtype, verbose)
        self.attack_loss = attack_loss or self.attack_loss
        self.normalize = self._create_normalization(mean, std)

    def _describe_as_trained_further(self, model: nn.Module) -> None:
        super()._describe_as_trained_further(model)
        if self.normalize is not None:
            mean = self.normalize.mean.flatten().tolist()
            std = self.normalize.scale.reciprocal().flatten().tolist()
        elif normalizes_input(self.network):
            description = get_description(self.network)
            mean = list(description.mean)
            std = list(description.std)
        else:
            mean = [0.0]
            std = [1.0]
        record_normalization(model, mean, std)

    def _create_normalization(self, mean: Sequence[float] | None, std: Sequence[float] | None) -> Normalize | None:
        if mean is None and std is None:
            return None
        if mean is None or std is None:
            raise UsageError("normalised batches need both mean and std")
        if normalizes_input(self.network):
            raise UsageError(
                "this model normalises its own input, so its batches must lie in [0, 1], with no mean or std"
            )
        channels = max(torch.as_tensor(values).numel() for values in (mean, std))
        return Normalize(mean, std, channels).to(self.device)


def _add_adversary(name: str, config: type[AdversaryConfig], perturbation: Perturbation) -> Method[AdversaryConfig]:
    """Register a value of `--adversary`, with the flags that have an effect on it."""
    unused = {"pyramid_scales", "pyramid_multipliers", "pyramid_eps"} if config is PixelConfig else {"pixel_eps"}
    if perturbation != "attack":
        unused.add("attack_targeted")
    if perturbation == "universal":
        unused.add("attack_steps")

    def create(model: nn.Module, plan: Plan, resolved: AdversaryConfig) -> AdversarialTask:
        return AdversarialTask(model, resolved, perturbation, plan.steps, plan.criterion)

    flags = [each for each in config.flags() if each not in unused]
    return add_method(Method(name, config, create, flags, is_adversary=True))


_PYRAMID_METHODS = {
    "attack": _add_adversary("pyramid", AdversaryConfig, "attack"),
    "universal": _add_adversary("universal-pyramid", AdversaryConfig, "universal"),
    "random": _add_adversary("random-pyramid", AdversaryConfig, "random"),
}
_add_adversary("pixel", PixelConfig, "attack")
_add_adversary("random-pixel", PixelConfig, "random")
