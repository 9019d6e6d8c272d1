"""Every setting of a run. A field is a flag of `linf train`, a key of a preset, and a line of `args.yaml`."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from ..errors import UsageError
from ..evaluation import ATTACKS
from ..options import Options, check_radius, domain_flag, flag
from ..values import Choice, Several, boolean, keywords, number, one_of, radius, share, side, text, whole
from .methods import METHODS

DEFAULT_WORKERS = min(4, (os.cpu_count() or 1) // 2)
RELAXATIONS = ("lp", "lse", "none")
_ADVERSARIES = ("none", "pixel", "pyramid", "universal-pyramid", "random-pixel", "random-pyramid")


def _back_end(value: Any) -> str | None:
    """`torchcompile=True` is the bare flag."""
    return {True: "inductor", False: None}[value] if isinstance(value, bool) else text(value)


def _amp_dtype(value: Any) -> str:
    return one_of("float16", "bfloat16")(str(value).removeprefix("torch."))


@dataclass(frozen=True)
class Data(Options):
    data_dir: str | None = flag(
        None, text, "class folders, an .npz file, or IDX or CIFAR files; by default a Fashion-MNIST sample"
    )
    val_data_dir: str | None = flag(None, text, "the images to evaluate on, if they are not under --data-dir")
    dataset: str | None = flag(None, text, "a timm dataset, such as torch/cifar10 or hfds/NAME")
    dataset_download: bool = flag(False, boolean, "download the timm dataset")
    class_map: str | None = flag(None, text, "a file with the class folders' names, one on each line, in order")
    train_split: str | None = flag(None, text, "the split to train on")
    val_split: str | None = flag(None, text, "the split to evaluate on; by default validation, or else test")
    holdout: float = flag(0.0, share, "evaluate on this share of the training images instead, for tuning")
    train_subset: int | None = flag(None, whole(2), "train on only so many images, the same for every seed")
    domain: Sequence[float] | None = domain_flag()
    train_num_samples: int | None = flag(None, whole(1), "the length of a streamed dataset")
    workers: int = flag(DEFAULT_WORKERS, whole(0, 1024), "processes that decode images", "-j")


@dataclass(frozen=True)
class Model(Options):
    model: str = flag("linf_dist_tiny", text, "a timm name, or local-dir:RUN")
    model_kwargs: dict[str, Any] | None = flag(None, keywords, "KEY=VALUE arguments of the model, such as depth=3")
    pretrained: bool = flag(False, boolean, "start from the model's weights")
    initial_checkpoint: str | None = flag(None, text, "start from the weights in this file")
    num_classes: int | None = flag(None, whole(2, 10**7), "by default the dataset's")
    img_size: int | None = flag(None, side, "by default the data's for a certifiable model, else the model's")
    in_chans: int | None = flag(None, whole(1, 8192), "1 or 3, unless the data is given as tensors")
    input_size: list[int] | None = flag(None, Several(side, 3), "channels, height and width")
    mean: list[float] | None = flag(
        None, Several(number(-math.inf)), "by default measured for a certifiable model, else the model's"
    )
    std: list[float] | None = flag(None, Several(number()), "as for --mean")
    crop_pct: float | None = flag(None, number(0.01, 2), "the centre crop at evaluation")
    interpolation: str | None = flag(
        None, one_of("nearest", "bilinear", "bicubic", "lanczos"), "resizing at evaluation"
    )
    gp: str | None = flag(None, text, "the global pooling")
    drop: float = flag(0.0, share, "dropout before the classifier")
    drop_path: float | None = flag(None, share, "stochastic depth")
    drop_block: float | None = flag(None, share, "DropBlock's rate")
    bn_momentum: float | None = flag(None, share, "for models that take it")
    bn_eps: float | None = flag(None, number(), "for models that take it")
    head_init_scale: float | None = flag(None, number(), "multiplies the classifier's first weights")
    head_init_bias: float | None = flag(None, number(-math.inf), "where the classifier's bias starts")


@dataclass(frozen=True)
class Running(Options):
    output: str = flag("runs", text, "the run lands in OUTPUT/EXPERIMENT")
    experiment: str | None = flag(None, text, "by default the time and the model")
    method: str | None = flag(None, Choice(METHODS), "by default certified for a certifiable model, else --adversary")
    method_kwargs: dict[str, Any] | None = flag(None, keywords, "KEY=VALUE arguments of a method that a plugin adds")
    epochs: int = flag(300, whole(1), "schedules are fractions of the run, and stretch with it")
    cooldown_epochs: int = flag(0, whole(0), "further epochs at --min-lr, after a cosine, tanh or poly schedule")
    batch_size: int = flag(128, whole(1), "for each process", "-b")
    validation_batch_size: int | None = flag(None, whole(1), "by default --batch-size", "-vb")
    grad_accum_steps: int = flag(1, whole(1), "batches in one update")
    lr_base: float | None = flag(
        None, number(), "in place of --lr: the rate at --lr-base-size, scaled to the joint batch"
    )
    lr_base_size: int = flag(256, whole(1), "see --lr-base")
    lr_base_scale: str | None = flag(
        None, one_of("linear", "sqrt"), "by default sqrt for Adam's kin and LAMB, else linear"
    )
    seed: int = flag(42, whole(0), "the run depends on nothing else that is random")
    device: str | None = flag(None, text, "by default cuda where there is one")
    amp: bool = flag(False, boolean, "mixed precision")
    amp_dtype: str = flag("float16", _amp_dtype, "the type of --amp: float16 or bfloat16")
    torchcompile: str | None = flag(None, _back_end, "compile the model, by default with inductor")
    grad_checkpointing: bool = flag(False, boolean, "recompute activations to save memory")
    channels_last: bool = flag(False, boolean, "the channels-last memory layout")
    sync_bn: bool = flag(False, boolean, "BatchNorm over all GPUs' batches")
    pin_mem: bool = flag(False, boolean, "for timm's recipes; batches for a GPU are always pinned")
    sched_on_updates: bool = flag(False, boolean, "for timm's recipes; schedulers always step on updates")
    recovery_interval: int = flag(0, whole(0), "also write a checkpoint every so many updates")
    val_interval: int = flag(1, whole(1), "epochs between evaluations")
    eps: float | None = flag(None, number(), "the radius of evaluation, such as 0.1 or 8/255")
    attacks: list[str] | None = flag(None, Several(Choice(ATTACKS, ("none",))), "the attacks of the final evaluation")


@dataclass(frozen=True)
class Watching(Options):
    log_interval: int | None = flag(None, whole(1), "also log every so many updates")
    log_tensorboard: bool = flag(False, boolean, "log to RUN/tensorboard")
    log_wandb: bool = flag(False, boolean, "log to Weights & Biases")
    wandb_project: str | None = flag(None, text, "its project")
    wandb_tags: list[str] | None = flag(None, Several(text), "its tags")
    wandb_resume_id: str | None = flag(None, text, "a run of its own to go on with")
    eval_metric: str | None = flag(
        None,
        one_of("top1", "clean", "top5", "loss", "certified"),
        "what chooses model_best.pth.tar; by default certified where there is that, else top1",
    )
    checkpoint_hist: int = flag(0, whole(0), "also keep the weights of so many of the best epochs")


@dataclass(frozen=True)
class Optimisation(Options):
    opt: str = flag("adamw", text, "a timm optimiser")
    lr: float = flag(1e-3, number(), "the peak learning rate")
    opt_eps: float | None = flag(None, number(), "the optimiser's epsilon")
    opt_betas: list[float] | None = flag(None, Several(share), "the optimiser's betas")
    opt_kwargs: dict[str, Any] | None = flag(None, keywords, "KEY=VALUE arguments of the optimiser")
    momentum: float = flag(0.9, share, "for optimisers that have one")
    weight_decay: float = flag(0.05, number(), "ℓp decay for distance weights, ℓ2 decay for the rest")
    layer_decay: float | None = flag(None, share, "layer-wise decay of the learning rate")
    clip_grad: float | None = flag(None, number(), "the gradient's limit")
    clip_mode: str = flag("norm", one_of("norm", "value", "agc"), "how --clip-grad applies")
    sched: str = flag(
        "cosine",
        one_of("cosine", "tanh", "poly", "step", "multistep", "wsd", "rsqrt", "constant", "none"),
        "a timm scheduler, stepped on every update",
    )
    warmup_fraction: float = flag(0.05, share, "the share of the run that warms the learning rate up")
    warmup_epochs: float | None = flag(None, number(), "the same in epochs; it wins over --warmup-fraction")
    warmup_lr: float = flag(1e-6, number(), "where the warm-up starts")
    lr_hold: float = flag(0.0, number(0, 0.99), "the share of the run at the peak, before the scheduler starts")
    min_lr: float = flag(0.0, number(), "where the scheduler ends")
    lr_noise: list[float] | None = flag(None, Several(share), "the shares of the run at which noise starts, and ends")
    lr_noise_pct: float = flag(0.67, number(0.01, 1), "the noise's limit, as a share of the rate")
    lr_noise_std: float = flag(1.0, number(0, 10), "and its spread")
    decay_epochs: float | None = flag(None, number(), "for the step and wsd schedulers")
    decay_milestones: list[float] | None = flag(None, Several(number()), "epochs, for the multistep scheduler")
    decay_rate: float = flag(0.1, number(), "for the step schedulers; the power of poly", "--dr")
    model_ema: bool = flag(False, boolean, "evaluate and save a moving average of the weights")
    model_ema_decay: float = flag(0.9998, share, "the average's decay")
    model_ema_warmup: bool = flag(False, boolean, "start the average with a small decay")


@dataclass(frozen=True)
class Augmenting(Options):
    no_aug: bool = flag(False, boolean, "no crops, flips, colour changes or erasing")
    train_crop_mode: str = flag(
        "rrc", one_of("pad", "rrc", "rkrc", "rkrr"), "pad is a random window of the padded image; the others are timm's"
    )
    crop_pad: int = flag(0, whole(0, 256), "pixels of padding on each side")
    crop_prob: float = flag(1.0, share, "the chance that pad's window is random, and not the central one")
    pad_mode: str = flag("edge", one_of("edge", "zeros"), "what the padding holds")
    scale: list[float] | None = flag(None, Several(number(), 2), "the range of a random crop's area")
    ratio: list[float] | None = flag(None, Several(number(), 2), "the range of a random crop's aspect")
    hflip: float = flag(0.5, share, "the chance of a horizontal flip")
    vflip: float = flag(0.0, share, "the chance of a vertical flip")
    color_jitter: float = flag(0.4, number(), "the strength of colour jitter; --aa turns it off")
    color_jitter_prob: float | None = flag(None, share, "the chance of colour jitter; by default always")
    grayscale_prob: float = flag(0.0, share, "the chance of turning an image grey")
    gaussian_blur_prob: float = flag(0.0, share, "the chance of blurring it")
    aug_repeats: float = flag(0.0, number(), "draw each image so many times in a row; an epoch keeps its length")
    aa: str | None = flag(None, text, "a RandAugment or AutoAugment policy, such as rand-m9-n2")
    train_interpolation: str = flag("random", one_of("random", "bilinear", "bicubic"), "resizing in training")
    reprob: float = flag(0.0, share, "the chance of random erasing")
    remode: str = flag("pixel", one_of("pixel", "rand", "const"), "what erasing fills in")
    recount: int = flag(1, whole(1, 1000), "the most erased blocks")
    mixup: float = flag(0.0, number(), "mixup's alpha")
    cutmix: float = flag(0.0, number(), "cutmix's alpha")
    cutmix_minmax: list[float] | None = flag(None, Several(share, 2), "the range of cutmix's sides; it turns cutmix on")
    mixup_off_epoch: int = flag(0, whole(0), "stop mixup and cutmix after so many epochs; 0 for never")
    mixup_prob: float = flag(1.0, share, "the chance of mixup or cutmix")
    mixup_switch_prob: float = flag(0.5, share, "the chance of cutmix, where both are on")
    mixup_mode: str = flag("batch", one_of("batch", "pair", "elem"), "what shares one mixing ratio")
    smoothing: float = flag(0.1, number(0, 0.999), "label smoothing")
    bce_loss: bool = flag(False, boolean, "sigmoid cross-entropy, for the adversary too")
    bce_sum: bool = flag(False, boolean, "sum that loss over the classes")
    bce_target_thresh: float | None = flag(None, share, "make its targets 1 above this, and else 0")

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix or self.cutmix_minmax)


@dataclass(frozen=True)
class CertifiedTraining(Options):
    loss: str | None = flag(
        None,
        one_of("scaled", "hinge", "cross-entropy", "interval", "crown-ibp"),
        "by default scaled, or interval for hybrid and ReLU nets",
    )
    train_eps: float | None = flag(None, number(), "the radius of training; by default --eps times --train-eps-factor")
    train_eps_factor: float = flag(1.0, number(), "see --train-eps")
    eps_warmup: float = flag(0.0, share, "the share of the run over which the training radius grows from 0")
    hinge_mix: float = flag(1.0, share, "the hinge's weight on the worst class; the rest goes to the mean over classes")
    kappa: float = flag(0.5, share, "the interval loss's weight on the worst case; the rest goes to the clean loss")
    ce_start: float = flag(
        0.5, number(1e-12), "the scaled loss's weight on cross-entropy, as the relaxation starts to tighten"
    )
    ce_end: float = flag(0.01, number(1e-12), "and as it ends")
    scale_lr: float = flag(0.2, number(), "the learning rate of the scaled loss's scale, as a share of --lr")
    scale_decay: float = flag(0.0, number(), "the weight decay of that scale")
    head_lr: float = flag(1.0, number(), "the learning rate of a hybrid net's head, as a multiple of --lr")
    lp_decay: float | None = flag(None, number(), "the decay of distance weights; by default --weight-decay")
    decay_p: float | None = flag(None, number(1), "the norm that distance weights decay in; by default the current p")
    relaxation: str = flag("lp", one_of(*RELAXATIONS), "what stands in for the maximum in training")
    p_start: float = flag(8.0, number(1), "the first p")
    p_end: float = flag(1000.0, number(1), "the last finite p")
    temperature_start: float = flag(3.5, number(1e-3), "log-sum-exp's first temperature")
    temperature_end: float = flag(24.0, number(1e-3), "and its last")
    lse_share: float = flag(1.0, number(0.01, 1), "the share of the tightening under log-sum-exp; ℓp takes the rest")
    relaxed_fraction: float = flag(0.06, share, "the share of the run that stays at the first relaxation")
    exact_fraction: float = flag(0.1, share, "the share of the run, at its end, at p = ∞")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.relaxed_fraction + self.exact_fraction > 1:
            raise UsageError("--relaxed-fraction and --exact-fraction add up to more than the whole run")


@dataclass(frozen=True)
class AdversarialTraining(Options):
    adversary: str = flag("none", one_of(*_ADVERSARIES), "what perturbs the images of the second branch")
    adversarial_weight: float = flag(1.0, number(), "λ in clean + λ · adversarial")
    matched_dropout: bool = flag(True, boolean, "the same masks in every pass; otherwise only the clean pass has any")
    pyramid_scales: Sequence[int] = flag((32, 16, 1), Several(whole(1)), "each level's block size")
    pyramid_multipliers: Sequence[float] = flag(
        (20.0, 10.0, 1.0), Several(number()), "how much each level is amplified"
    )
    pyramid_eps: Sequence[float] = flag(
        (6 / 255,), Several(radius), "the limit of each level: one for all, or one for each"
    )
    pixel_eps: float = flag(4 / 255, radius, "the limit of the pixel adversary")
    attack_alpha: float = flag(1 / 255, radius, "the adversary's step size")
    attack_steps: int = flag(5, whole(0), "the adversary's number of steps")
    attack_targeted: bool = flag(True, boolean, "attack toward a random class; otherwise away from the true one")
    attack_strength: float = flag(1.0, number(), "multiplies the whole perturbation")
    attack_warmup: float = flag(0.0, share, "the share of the run over which the strength grows from 0")
    attack_cooldown: float = flag(0.0, share, "the share of the run, at its end, over which it falls to 0")


GROUPS = (Data, Model, Running, Watching, Optimisation, Augmenting, CertifiedTraining, AdversarialTraining)


@dataclass(frozen=True)
class Settings(Data, Model, Running, Watching, Optimisation, Augmenting, CertifiedTraining, AdversarialTraining):
    def __post_init__(self) -> None:
        super().__post_init__()
        check_radius("eps", self.eps, self.domain)
        if self.mixes and self.batch_size % 2:
            raise UsageError(f"mixup and cutmix need an even --batch-size, not {self.batch_size}")
        if self.cutmix_minmax and not self.cutmix_minmax[0] < self.cutmix_minmax[1]:
            raise UsageError("--cutmix-minmax takes the smaller share, and then the larger")
        if 0 < self.aug_repeats < 1:
            raise UsageError("--aug-repeats must be 0 for none, or at least 1")

    @property
    def total_epochs(self) -> int:
        """As in timm, only some schedules are followed by the cooldown."""
        return self.epochs + (self.cooldown_epochs if self.sched in ("cosine", "tanh", "poly") else 0)


FIELDS = {entry.name: entry for entry in fields(Settings)}
