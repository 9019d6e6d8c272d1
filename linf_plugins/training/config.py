"""The settings that every run has. A field is a flag of `linf train`, a key of a preset, and a line of `args.yaml`.

Each method has further settings, beside its task.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..data import AugmentationConfig, SplitConfig
from ..evaluation.config import attack_names
from ..loading import ModelConfig
from ..utils.options import Options, flag
from ..utils.values import Choice, ListOf, boolean, fraction, integer, keywords, number, one_of, string, value_range
from .methods import ADVERSARIES, METHODS
from .optimizers import OptimizerConfig


def _back_end(value: Any) -> str | None:
    """`torchcompile=True` is the bare flag."""
    return {True: "inductor", False: None}[value] if isinstance(value, bool) else string(value)


def _amp_dtype(value: Any) -> str:
    return one_of("float16", "bfloat16")(str(value).removeprefix("torch."))


@dataclass(frozen=True)
class StartConfig(ModelConfig):
    """The model that a run starts from."""

    model: str | None = flag(
        None, string, "a timm name, or a run folder to start from; by default a small linf_dist_tiny"
    )
    pretrained: bool = flag(False, boolean, "start from the named model's weights, as a run folder always does")
    initial_checkpoint: str | None = flag(None, string, "start from the weights in this file")
    gp: str | None = flag(None, string, "the global pooling")
    drop: float = flag(0.0, fraction, "dropout before the classifier")
    drop_path: float | None = flag(None, fraction, "stochastic depth")
    drop_block: float | None = flag(None, fraction, "DropBlock's rate")
    bn_momentum: float | None = flag(None, fraction, "for models that take it")
    bn_eps: float | None = flag(None, number(), "for models that take it")
    head_init_scale: float | None = flag(None, number(), "multiplies the classifier's first weights")
    head_init_bias: float | None = flag(None, number(-math.inf), "where the classifier's bias starts")


@dataclass(frozen=True)
class RunConfig(Options):
    output: str = flag("runs", string, "the run lands in OUTPUT/EXPERIMENT")
    experiment: str | None = flag(None, string, "by default the time and the model")
    method: str | None = flag(None, Choice(METHODS), "by default certified for a certifiable model, else --adversary")
    adversary: str = flag("none", one_of("none", *ADVERSARIES), "what perturbs the images of a second branch")
    method_kwargs: dict[str, Any] | None = flag(None, keywords, "KEY=VALUE arguments of a method that a plugin adds")
    epochs: int = flag(300, integer(1), "more where there is little data; schedules stretch with the run")
    cooldown_epochs: int = flag(
        0,
        integer(0),
        "further epochs at --min-lr, after a cosine, tanh or poly schedule",
        needs="sched=cosine|tanh|poly",
    )
    batch_size: int = flag(128, integer(1), "for each process; less where there is little data", "-b")
    validation_batch_size: int | None = flag(None, integer(1), "by default --batch-size", "-vb")
    grad_accum_steps: int = flag(1, integer(1), "batches in one update")
    lr_base: float | None = flag(
        None, number(), "in place of --lr: the rate at --lr-base-size, scaled to the joint batch"
    )
    lr_base_size: int = flag(256, integer(1), "see --lr-base", needs="lr_base")
    lr_base_scale: str | None = flag(
        None, one_of("linear", "sqrt"), "by default sqrt for Adam's kin and LAMB, else linear", needs="lr_base"
    )
    seed: int = flag(42, integer(0), "the run depends on nothing else that is random")
    device: str | None = flag(None, string, "by default cuda where there is one")
    amp: bool = flag(False, boolean, "mixed precision")
    amp_dtype: str = flag("float16", _amp_dtype, "the type of --amp: float16 or bfloat16", needs="amp")
    torchcompile: str | None = flag(None, _back_end, "compile the model, by default with inductor")
    grad_checkpointing: bool = flag(False, boolean, "recompute activations to save memory")
    channels_last: bool = flag(False, boolean, "the channels-last memory layout")
    sync_bn: bool = flag(False, boolean, "BatchNorm over all GPUs' batches")
    recovery_interval: int = flag(0, integer(0), "also write a checkpoint every so many updates")
    val_interval: int = flag(1, integer(1), "epochs between evaluations")
    eps: float | None = flag(None, number(), "the radius of evaluation, such as 0.1 or 8/255")
    attacks: list[str] | None = flag(None, attack_names, "the final evaluation's; by default as in linf eval")
    domain: Sequence[float] | None = flag((0.0, 1.0), value_range, "the least and greatest value of an input, or none")


@dataclass(frozen=True)
class LoggingConfig(Options):
    log_interval: int | None = flag(None, integer(1), "also log every so many updates")
    log_tensorboard: bool = flag(False, boolean, "log to RUN/tensorboard")
    log_wandb: bool = flag(False, boolean, "log to Weights & Biases")
    wandb_project: str | None = flag(None, string, "its project", needs="log_wandb")
    wandb_tags: list[str] | None = flag(None, ListOf(string), "its tags", needs="log_wandb")
    wandb_resume_id: str | None = flag(None, string, "a run of its own to go on with", needs="log_wandb")
    eval_metric: str | None = flag(
        None,
        one_of("top1", "clean", "top5", "loss", "certified"),
        "what chooses model_best.pth.tar, on validation images; by default certified where there is that, else top1",
    )
    checkpoint_hist: int = flag(0, integer(0), "also keep the weights of so many of the best epochs")


@dataclass(frozen=True)
class TrainConfig(SplitConfig, StartConfig, RunConfig, LoggingConfig, OptimizerConfig, AugmentationConfig):
    @property
    def total_epochs(self) -> int:
        """As in timm, only some schedules are followed by the cooldown."""
        return self.epochs + (self.cooldown_epochs if self.sched in ("cosine", "tanh", "poly") else 0)
