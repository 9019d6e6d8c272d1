"""The settings that all training methods share.

Each field is a flag of `linf train`, a keyword of `train`, a key of a preset and a line of `args.yaml`. A method's own
settings are defined beside its task, in `methods/`. After changing a field, run `tests/training/write_keywords.py`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from timm.data import Mixup
from timm.loss import create_classification_loss

from ..data import AugmentationConfig, SplitConfig
from ..evaluation import attack_names
from ..loading import ModelConfig
from ..utils.errors import UsageError
from ..utils.options import Options, Values, flag
from ..utils.values import Choice, ListOf, boolean, fraction, integer, keywords, number, one_of, string, value_range
from .methods.task import ADVERSARIES, FLAGS, METHODS, Criterion
from .optimizers import OptimizerConfig

RELAXATIONS = ("lp", "lse", "none")
"""The values of `--relaxation`. A preset may have a section for each."""
DEFAULT_RELAXATION = "lp"
_MIXING = "mixup|cutmix|cutmix_minmax"


def _compile_backend(value: object) -> str | None:
    """Parse `--torchcompile`. True stands for the bare flag."""
    if isinstance(value, bool):
        return "inductor" if value else None
    return string(value)


def _amp_dtype(value: object) -> str:
    return one_of("float16", "bfloat16")(str(value).removeprefix("torch."))


@dataclass(frozen=True)
class StartConfig(ModelConfig):
    """The model that a run starts from."""

    model: str | None = flag(None, string, "a timm name, or a run folder to fine-tune; by default linf_dist_tiny")
    pretrained: bool = flag(
        False, boolean, "start from the named model's weights, with defaults for fine-tuning; on for a run folder"
    )
    initial_checkpoint: str | None = flag(None, string, "start from the weights in this file")
    freeze_layers: int = flag(
        0, integer(-1000), "do not train the first N layers, as --layer-decay counts them; -1 trains only the head"
    )
    gp: str | None = flag(None, string, "the type of global pooling")
    drop: float = flag(0.0, fraction, "the dropout rate before the classifier")
    drop_path: float | None = flag(None, fraction, "the stochastic depth rate")
    drop_block: float | None = flag(None, fraction, "the DropBlock rate")
    bn_momentum: float | None = flag(None, fraction, "the momentum of the normalisation layers")
    bn_eps: float | None = flag(None, number(), "the epsilon of the normalisation layers")
    head_init_scale: float | None = flag(None, number(), "multiply the classifier's initial weights by this")
    head_init_bias: float | None = flag(None, number(-math.inf), "the classifier's initial bias")


@dataclass(frozen=True)
class RunConfig(Options):
    """The method, length, location and device of a run."""

    output: str = flag("runs", string, "the run is written to OUTPUT/EXPERIMENT")
    experiment: str | None = flag(None, string, "the run's name; by default the time and the model")
    method: str | None = flag(
        None, Choice(METHODS), "the training method; by default certified for a certifiable model, else --adversary"
    )
    adversary: str = flag("none", Choice(ADVERSARIES, ("none",)), "add a loss on adversarial examples of this kind")
    method_kwargs: Values | None = flag(None, keywords, "KEY=VALUE arguments of a plugin's method")
    epochs: int = flag(300, integer(1), "the number of epochs; the default grows for a small dataset")
    cooldown_epochs: int = flag(
        0, integer(0), "extra epochs at --min-lr, after a cosine, tanh or poly schedule", needs="sched=cosine|tanh|poly"
    )
    batch_size: int = flag(128, integer(1), "the batch size per process; the default shrinks for a small dataset", "-b")
    validation_batch_size: int | None = flag(None, integer(1), "by default --batch-size", "-vb")
    grad_accum_steps: int = flag(1, integer(1), "the number of batches per update")
    lr_base: float | None = flag(
        None, number(), "instead of --lr: the learning rate at --lr-base-size, scaled to the global batch size"
    )
    lr_base_size: int = flag(256, integer(1), "the batch size that --lr-base refers to", needs="lr_base")
    lr_base_scale: str | None = flag(
        None,
        one_of("linear", "sqrt"),
        "how --lr-base scales; by default sqrt for Adam variants and LAMB, else linear",
        needs="lr_base",
    )
    seed: int = flag(42, integer(0), "the random seed")
    device: str | None = flag(None, string, "by default cuda if it is available")
    amp: bool = flag(False, boolean, "use mixed precision")
    amp_dtype: str = flag("float16", _amp_dtype, "the type for --amp: float16 or bfloat16", needs="amp")
    torchcompile: str | None = flag(None, _compile_backend, "compile the model with this backend, or with inductor")
    grad_checkpointing: bool = flag(False, boolean, "recompute activations to save memory")
    channels_last: bool = flag(False, boolean, "use the channels-last memory layout")
    sync_bn: bool = flag(False, boolean, "synchronise BatchNorm across GPUs")
    recovery_interval: int = flag(0, integer(0), "also write a checkpoint after every this many updates")
    val_interval: int = flag(1, integer(1), "the number of epochs between validations")
    eps: float | None = flag(None, number(), "the radius to evaluate at, such as 0.1 or 8/255")
    attacks: list[str] | None = flag(None, attack_names, "the attacks of the final evaluation; by default linf eval's")
    check_class_order: bool = flag(
        True, boolean, "fail if the validation classes appear to be numbered differently from the training classes"
    )
    domain: Sequence[float] | None = flag((0.0, 1.0), value_range, "the minimum and maximum of an input, or none")


@dataclass(frozen=True)
class LoggingConfig(Options):
    """What a run logs, and which epochs it keeps."""

    log_interval: int | None = flag(None, integer(1), "also log after every this many updates")
    log_tensorboard: bool = flag(False, boolean, "log to RUN/tensorboard")
    log_wandb: bool = flag(False, boolean, "log to Weights & Biases")
    wandb_project: str | None = flag(None, string, "the W&B project", needs="log_wandb")
    wandb_tags: list[str] | None = flag(None, ListOf(string), "the W&B tags", needs="log_wandb")
    wandb_resume_id: str | None = flag(None, string, "the id of a W&B run to continue", needs="log_wandb")
    eval_metric: str | None = flag(
        None,
        one_of("top1", "clean", "top5", "loss", "certified"),
        "the validation metric that selects model_best.pth.tar; by default certified if it is measured, else top1",
    )
    checkpoint_hist: int = flag(0, integer(0), "also keep the weights of this many of the best epochs")


@dataclass(frozen=True)
class TrainConfig(SplitConfig, StartConfig, RunConfig, LoggingConfig, OptimizerConfig, AugmentationConfig):
    """The settings that every run has, whatever its method."""

    @property
    def is_fine_tuning(self) -> bool:
        """Whether the run starts from saved weights, and does not train for certificates."""
        return bool(self.pretrained or self.initial_checkpoint) and self.method != "certified"

    @property
    def total_epochs(self) -> int:
        """The number of epochs including the cooldown, which as in timm follows only some schedules."""
        return self.epochs + (self.cooldown_epochs if self.sched in ("cosine", "tanh", "poly") else 0)


@dataclass(frozen=True)
class ClassificationConfig(Options):
    """The loss function and the mixup of ordinary and adversarial training. The flags are timm's."""

    mixup: float = flag(0.0, number(), "mixup's alpha")
    cutmix: float = flag(0.0, number(), "cutmix's alpha")
    cutmix_minmax: list[float] | None = flag(
        None, ListOf(fraction, 2), "the range of the side of cutmix's box, as fractions; it enables cutmix"
    )
    mixup_off_epoch: int = flag(0, integer(0), "stop mixup and cutmix after this epoch; 0 for never", needs=_MIXING)
    mixup_prob: float = flag(1.0, fraction, "the probability of mixup or cutmix", needs=_MIXING)
    mixup_switch_prob: float = flag(
        0.5, fraction, "the probability of cutmix when both are enabled", needs="cutmix|cutmix_minmax"
    )
    mixup_mode: str = flag("batch", one_of("batch", "pair", "elem"), "the scope of a mixing ratio", needs=_MIXING)
    smoothing: float = flag(0.1, number(0, 0.999), "label smoothing")
    bce_loss: bool = flag(False, boolean, "use sigmoid cross-entropy, for the adversary too")
    bce_sum: bool = flag(False, boolean, "sum --bce-loss over the classes", needs="bce_loss")
    bce_target_thresh: float | None = flag(
        None, fraction, "binarise the targets of --bce-loss at this threshold", needs="bce_loss"
    )

    @property
    def mixes(self) -> bool:
        """Whether mixup or cutmix is enabled."""
        return bool(self.mixup or self.cutmix or self.cutmix_minmax)

    def create_criterion(self) -> Criterion:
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
            raise UsageError("--cutmix-minmax expects the smaller fraction and then the larger")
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


FLAGS.update(TrainConfig.flags() | ClassificationConfig.flags())
