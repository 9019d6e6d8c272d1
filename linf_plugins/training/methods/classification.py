"""Ordinary training, and the loss that the adversarial methods share with it."""

from dataclasses import dataclass
from typing import Any

from timm.data import Mixup
from timm.loss import create_classification_loss

from ...utils.errors import UsageError
from ...utils.options import Options, flag
from ...utils.values import ListOf, boolean, fraction, integer, number, one_of


@dataclass(frozen=True)
class ClassificationConfig(Options):
    """timm's loss, and the mixing of labels."""

    mixup: float = flag(0.0, number(), "mixup's alpha")
    cutmix: float = flag(0.0, number(), "cutmix's alpha")
    cutmix_minmax: list[float] | None = flag(
        None, ListOf(fraction, 2), "the range of cutmix's sides; it turns cutmix on"
    )
    mixup_off_epoch: int = flag(
        0, integer(0), "stop mixup and cutmix after so many epochs; 0 for never", needs="mixup|cutmix|cutmix_minmax"
    )
    mixup_prob: float = flag(1.0, fraction, "the chance of mixup or cutmix", needs="mixup|cutmix|cutmix_minmax")
    mixup_switch_prob: float = flag(
        0.5, fraction, "the chance of cutmix, where both are on", needs="cutmix|cutmix_minmax"
    )
    mixup_mode: str = flag(
        "batch", one_of("batch", "pair", "elem"), "what shares one mixing ratio", needs="mixup|cutmix|cutmix_minmax"
    )
    smoothing: float = flag(0.1, number(0, 0.999), "label smoothing")
    bce_loss: bool = flag(False, boolean, "sigmoid cross-entropy, for the adversary too")
    bce_sum: bool = flag(False, boolean, "sum that loss over the classes", needs="bce_loss")
    bce_target_thresh: float | None = flag(
        None, fraction, "make its targets 1 above this, and else 0", needs="bce_loss"
    )

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix or self.cutmix_minmax)

    def create_criterion(self) -> Any:
        return create_classification_loss(
            "bce" if self.bce_loss else "ce",
            smoothing=self.smoothing,
            soft_targets=self.mixes,
            bce_target_thresh=self.bce_target_thresh if self.bce_loss else None,
            bce_sum=self.bce_loss and self.bce_sum,
        )

    def create_mixup(self, classes: int, batch_size: int) -> Mixup | None:
        if not self.mixes:
            return None
        if batch_size % 2:
            raise UsageError(f"mixup and cutmix need an even --batch-size, not {batch_size}")
        if self.cutmix_minmax and not self.cutmix_minmax[0] < self.cutmix_minmax[1]:
            raise UsageError("--cutmix-minmax takes the smaller share, and then the larger")
        return Mixup(
            self.mixup,
            self.cutmix,
            self.cutmix_minmax,
            prob=self.mixup_prob,
            switch_prob=self.mixup_switch_prob,
            mode=self.mixup_mode,
            label_smoothing=self.smoothing,
            num_classes=classes,
        )
