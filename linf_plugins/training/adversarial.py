"""Adversarial training: clean + λ · adversarial, with the same dropout in every pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from ..attacks import Pyramid, random_targets
from ..attacks.state import frozen, kept_modes
from ..layers import DualStatistics
from .task import Task


class MatchedRandomness:
    """Rewinds the generator, so that whole passes over one batch draw the same masks.

    It is not wound forward again: after the last pass it stands where one pass leaves it, and the next batch gets new
    masks.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.cpu_state = torch.get_rng_state()
        self.device_state = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def rewind(self) -> None:
        torch.set_rng_state(self.cpu_state)
        if self.device_state is not None:
            torch.get_device_module(self.device).set_rng_state(self.device_state, self.device)


class AdversarialTask(Task):
    """Each image is attacked toward a random class.

    With `matched` off, only the clean pass has dropout and stochastic depth.
    """

    branches = 2

    def __init__(
        self, module: nn.Module, pyramid: Pyramid, weight: float = 1.0, matched: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(module, **kwargs)
        self.pyramid, self.weight, self.matched = pyramid, weight, matched
        self.statistics = DualStatistics(self.model)
        self.shares_clean_pass = matched and pyramid.steps > 0

    def compile(self, backend: str = "inductor", mode: str | None = None, **kwargs: Any) -> Any:  # type: ignore[override]
        self.shares_clean_pass = False  # a compiled backward reuses its saved tensors' memory, so cannot run twice
        if backend == "inductor":  # its own random numbers need not agree between the attack's graph and the others
            kwargs["options"] = {"fallback_random": True}
        return super().compile(backend, mode, **kwargs)

    @contextmanager
    def _adversarial_pass(self, masks: MatchedRandomness, keep_statistics: bool = True) -> Iterator[None]:
        masks.rewind()
        with self.statistics.in_use(keep_statistics), kept_modes(self.model):
            if not self.matched:
                normalising = {module for module, _ in self.statistics.owners.values()}
                for module in self.model.modules():
                    module.training &= module in normalising
            yield

    def losses(self, images: Tensor, target: Tensor) -> Iterator[Tensor]:
        goal = random_targets(target, self.model.num_classes)
        masks = MatchedRandomness(images.device)

        def closeness(logits: Tensor) -> Tensor:
            return -F.cross_entropy(logits.float(), goal, reduction="sum")

        logits = self.trainable_module(clean := images.detach().requires_grad_(self.shares_clean_pass))
        first = torch.autograd.grad(closeness(logits), clean, retain_graph=True)[0] if self.shares_clean_pass else None
        yield self.criterion(logits, target)
        del logits, clean

        # DistributedDataParallel must not see the attack's passes: it would wait for their weight gradients.
        local = self.trainable_module
        local = local.module if isinstance(local, DistributedDataParallel) else local

        def loss(perturbed: Tensor) -> Tensor:
            masks.rewind()
            return closeness(local(perturbed))

        with self._adversarial_pass(masks, keep_statistics=False), frozen(self.model):
            adversarial = self.pyramid.attack(loss, images, first)[0]
        del first
        with self._adversarial_pass(masks):  # lasts through backward, where checkpointing runs the layers again
            yield self.weight * self.criterion(self.trainable_module(adversarial), target)

    def after_epoch(self) -> None:
        for tensor in self.statistics.tensors.values():
            if distributed.is_initialized() and tensor.is_floating_point():
                distributed.all_reduce(tensor)
                tensor /= distributed.get_world_size()

    def _own_tensors(self) -> dict[str, Tensor]:
        return self.statistics.tensors


class UniversalTask(AdversarialTask):
    """One pyramid for all images, which climbs the step's own gradient (Chiang et al., arXiv 2312.16339)."""

    def __init__(self, module: nn.Module, pyramid: Pyramid, input_size: tuple[int, ...], **kwargs: Any) -> None:
        super().__init__(module, pyramid, **kwargs)
        self.gradient = torch.zeros(1, *input_size, device=self.device)
        self.levels = pyramid.zeros(self.gradient)

    def losses(self, images: Tensor, target: Tensor) -> Iterator[Tensor]:
        masks = MatchedRandomness(images.device)
        yield self(images, target)["loss"]
        adversarial, passes = self.pyramid.apply(images, self.levels)
        with self._adversarial_pass(masks):
            yield self.weight * self(adversarial.requires_grad_(), target)["loss"]
        self.gradient += (adversarial.grad * passes).sum(0)  # type: ignore[operator]

    def after_backward(self, lr: float) -> None:
        if distributed.is_initialized():
            distributed.all_reduce(self.gradient)
        self.levels = self.pyramid.ascend(self.levels, self.gradient)
        self.gradient.zero_()

    def _own_tensors(self) -> dict[str, Tensor]:
        return super()._own_tensors() | {f"pyramid.{n}": level for n, level in enumerate(self.levels)}
