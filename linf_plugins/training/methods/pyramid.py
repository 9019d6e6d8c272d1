"""Pyramid adversarial training: clean + λ · adversarial, with the same dropout in every pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from timm.loss import BinaryCrossEntropy
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from ...attacks import random_targets
from ...attacks.base import ROUND_OFF
from ...attacks.pyramid import cross_entropy, sigmoid_cross_entropy
from ...layers import DualStatistics, Normalize
from ...models.normalized import normalizes_input
from ...utils.errors import UsageError
from ...utils.logits import class_logits, count_classes, extract_logits, squeeze_labels
from ...utils.modules import MatchedRandomness, freeze_parameters, preserve_modes, without_checkpointing
from ...utils.values import fraction, integer, number, parse_value
from ..schedules import rise_and_fall
from .default_pyramid import LARGE_SIDE, pyramid_for
from .task import Task
from .universal import UniversalPyramid


class PyramidTask(Task):
    """Pyramid adversarial training (Herrmann et al., CVPR 2022). It stands wherever timm's `ClassificationTask` does.

    A call returns `loss`, which is clean + weight · adversarial, the clean `output`, and each branch's loss and
    accuracy. Each image is attacked toward a random class. From 128 pixels on, the defaults are those of the
    authors' code, which is half the strength of `PyramidAttack`'s. Smaller images get a gentler pyramid, which was
    tuned on CIFAR-10. BatchNorm keeps separate statistics for the second branch.

    Args:
        model: The network. It is given the batches as they come.
        criterion: The loss of both branches, as for timm's task.
        criterion_kwargs: Or the arguments from which timm makes one.
        device: By default the model's.
        dtype: As for timm.
        verbose: As for timm.
        mean: What the batches were normalised with, as timm's are. Without it they must lie in [0, 1].
        std: The same.
        scales: Each level's block size, in pixels. By default 32, 16 and 1, or for small images the side, a
            quarter of it, and 1. `scales=(1,), multipliers=(1,)` is the pixel adversary.
        multipliers: How much each level is amplified. By default 20, 10 and 1, or for small images 4, 1.6 and 1.6.
        eps: The limit of each level before it is amplified, in pixel units.
        alpha: The attack's step size. By default 0.5/255, or for small images what reaches `eps` in `steps`.
        steps: The attack's number of steps. By default five, or for small images one.
        weight: λ.
        matched: Whether every pass has the same dropout masks. If not, only the clean pass has any.
        universal: Learn one pyramid for all images from the step's own gradient, with no attack steps.
        random: Add noise of the attack's size in place of the attack: the paper's control.
        targeted: If False, attack away from the true class, which leaks the label.
        strength: Multiplies the whole perturbation.
        warmup: The share of the run over which the strength grows from 0.
        cooldown: The share of the run, at its end, over which it falls to 0.
        total_steps: The calls in the run, which `warmup` and `cooldown` need.
        attack_loss: `loss(logits, labels)`; by default sigmoid cross-entropy if `criterion` is that, else softmax.

    Example:
        >>> vit = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=1, num_classes=10)
        >>> task = linf_plugins.PyramidTask(vit, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5), scales=(16, 8, 1))
        >>> task(2 * torch.rand(4, 3, 32, 32) - 1, torch.tensor([0, 1, 2, 3]))["loss"].backward()
    """

    branches = 2

    def __init__(
        self,
        model: nn.Module,
        criterion: Any = None,
        criterion_kwargs: dict[str, Any] | None = None,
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
        matched: bool = True,
        universal: bool = False,
        random: bool = False,
        targeted: bool = True,
        strength: float = 1.0,
        warmup: float = 0.0,
        cooldown: float = 0.0,
        total_steps: int | None = None,
        attack_loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(model, criterion, criterion_kwargs, device, dtype, verbose)
        if universal and random:
            raise UsageError("the pyramid is either universal or random, and cannot be both")
        if (warmup or cooldown) and not total_steps:
            raise UsageError("warmup and cooldown are shares of the run, so give its length as total_steps")
        self.normalize = self._normalization(mean, std)
        self.pyramid_for = partial(
            pyramid_for, scales=scales, multipliers=multipliers, eps=eps, alpha=alpha, steps=steps
        )
        self.side = LARGE_SIDE  # until a batch shows it
        self.full_pyramid = self.pyramid_for(self.side)
        self.weight, self.strength = (
            parse_value("weight", weight, number()),
            parse_value("strength", strength, number()),
        )
        self.warmup, self.cooldown = (
            parse_value("warmup", warmup, fraction),
            parse_value("cooldown", cooldown, fraction),
        )
        self.total_steps, self.calls = parse_value("total_steps", total_steps or 1, integer(1)), 0
        self.matched, self.random, self.targeted = matched, random, targeted
        self.universal = UniversalPyramid() if universal else None
        is_sigmoid = isinstance(self.criterion, BinaryCrossEntropy | nn.BCEWithLogitsLoss)
        self.attack_loss = attack_loss or (sigmoid_cross_entropy if is_sigmoid else cross_entropy)
        self.statistics = DualStatistics(self.model)
        self.classes: int | None = None
        self.before_step(0.0)

    def _normalization(self, mean: Any, std: Any) -> Normalize | None:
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

    def before_step(self, progress: float) -> dict[str, float]:
        self.current_strength = self.strength * rise_and_fall(self.warmup, self.cooldown, progress)
        self.pyramid = self.full_pyramid.scaled(self.current_strength)
        return {"strength": self.current_strength}

    def forward(self, input: Tensor, target: Tensor) -> dict[str, Tensor]:
        if not torch.is_grad_enabled():  # validation
            return {"loss": self.criterion(self.logits(input), _for_criterion(target)), **self.take_report()}
        self._check_range(input)
        self._suit_pyramid_to(input)
        self.after_backward(0.0)  # that of the call before
        self.before_step(self.calls / self.total_steps)
        self.calls += 1
        clean, adversarial = self.losses(input, target, one_backward=True)
        return {"loss": clean + adversarial, **self.take_report()}

    def _suit_pyramid_to(self, images: Tensor) -> None:
        if (side := min(images.shape[2:])) != self.side:
            self.side, self.full_pyramid = side, self.pyramid_for(side)
            self.pyramid = self.full_pyramid.scaled(self.current_strength)

    def _check_range(self, images: Tensor) -> None:
        """On an accelerator only once, since reading the range waits for it."""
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
        """With `one_backward`, the caller adds the losses up before it backpropagates."""
        target, labels = _for_criterion(target), squeeze_labels(target)
        self._suit_pyramid_to(images)
        aim = self._aim(images, labels)
        masks = MatchedRandomness(images.device)

        clean = images.detach().requires_grad_(self._shares_clean_pass())
        logits = self.logits(clean)
        first = torch.autograd.grad(aim(logits), clean, retain_graph=True)[0] if clean.requires_grad else None
        yield self._scored("clean", logits, target)
        del logits, clean

        adversarial = self._perturbed(images, aim, masks, first)
        del first
        # DistributedDataParallel must see one forward pass for each backward pass.
        module = self._local_module() if one_backward else self.trainable_module
        # Checkpointing runs layers again in backward, which with `one_backward` comes after this pass's settings end.
        has_settings = self.statistics.tensors or not self.matched
        plainly = without_checkpointing(self.model) if one_backward and has_settings else nullcontext()
        with self._adversarial_pass(masks), plainly:
            yield self.weight * self._scored("adversarial", extract_logits(module(adversarial)), target)

    def _scored(self, branch: str, logits: Tensor, target: Tensor) -> Tensor:
        loss, labels = self.criterion(logits, target), squeeze_labels(target)
        is_right = class_logits(logits.detach()).argmax(1) == (labels.argmax(1) if labels.ndim == 2 else labels)
        self.reported |= {f"{branch}_loss": loss.detach(), f"{branch}_accuracy": 100 * is_right.float().mean()}
        return loss

    def _attacks(self) -> bool:
        return not self.random and self.universal is None

    def _aim(self, images: Tensor, labels: Tensor) -> Callable[[Tensor], Tensor]:
        """What the attack raises, as a function of the logits."""
        if self.classes is None:
            self.classes = count_classes(self.network, images)
        goal = labels if labels.ndim == 2 else labels.long()
        if self.targeted and self._attacks():
            goal = random_targets(goal, self.classes)
        sign = -1 if self.targeted else 1
        return lambda logits: sign * self.attack_loss(class_logits(logits).float(), goal).sum()

    def _local_module(self) -> nn.Module:
        module = self.trainable_module
        return module.module if isinstance(module, DistributedDataParallel) else module

    def _shares_clean_pass(self) -> bool:
        """Whether the attack's first gradient can come from the clean pass, which is then differentiated twice.

        A compiled backward reuses its saved tensors' memory, and a static graph allows only one backward.
        """
        is_plain = self._local_module() is self.network and self.network._compiled_call_impl is None
        is_static = getattr(self.trainable_module, "static_graph", False)
        return self._attacks() and self.matched and self.pyramid.steps > 0 and is_plain and not is_static

    def _perturbed(
        self, images: Tensor, aim: Callable[[Tensor], Tensor], masks: MatchedRandomness, first: Tensor | None
    ) -> Tensor:
        images, normalize = images.detach(), self.normalize
        pixels = images if normalize is None else images / normalize.scale + normalize.mean

        def as_batch(perturbed: Tensor) -> Tensor:
            if normalize is None:
                return perturbed
            return (images + (perturbed - pixels) * normalize.scale).to(images.dtype)

        def objective(perturbed: Tensor) -> Tensor:
            masks.rewind()
            return aim(extract_logits(self._local_module()(as_batch(perturbed))))

        if self.universal is not None:
            return as_batch(self.universal.apply(self.pyramid, pixels))
        if self.random:  # drawn after the clean pass, and so unrelated to the masks
            noisy = self.pyramid.apply(pixels, self.pyramid.random(pixels))[0]
            return as_batch(noisy)
        if first is not None and normalize is not None:
            first = first * normalize.scale
        with self._adversarial_pass(masks, keep_statistics=False), freeze_parameters(self.model):
            return as_batch(self.pyramid.attack(objective, pixels, first)[0])

    @contextmanager
    def _adversarial_pass(self, masks: MatchedRandomness, keep_statistics: bool = True) -> Iterator[None]:
        with masks.replay(), self.statistics.in_use(keep_statistics), preserve_modes(self.model):
            if not self.matched:
                normalising = {module for module, _ in self.statistics.owners.values()}
                for module in self.model.modules():
                    module.training &= module in normalising
            yield

    def compile(self, backend: str = "inductor", mode: str | None = None, **kwargs: Any) -> Any:  # type: ignore[override]
        if backend == "inductor":  # its own random numbers need not agree between the attack's graph and the others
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
        for name, tensor in self.statistics.tensors.items():
            tensor.copy_(state[name])
        if self.universal:
            self.universal.load_state(state)
        self.calls = int(state.get("calls", 0))


def _for_criterion(target: Tensor) -> Tensor:
    """A column of floats is what a loss on one logit takes. A column of integers is class indices."""
    return target if target.is_floating_point() else squeeze_labels(target)
