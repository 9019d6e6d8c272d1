"""Warnings for flags that were typed, but that the chosen model, method or other flags leave without effect."""

import warnings
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from timm.optim import get_optimizer_info
from torch import nn

from ..certification import is_certifiable
from ..layers.sequential import has_relaxation
from ..models.normalized import normalizes_input
from ..options import spelled
from ..runs.record import is_stand_in
from .certified_task import CertifiedTask
from .methods import METHODS
from .settings import FIELDS, Augmenting, Settings
from .task import Task

Reasons = Iterator[tuple[str, bool, str]]
"""The names of some flags; whether they have an effect; and the rest of the sentence "… has no effect"."""

_AUGMENTING = [entry.name for entry in fields(Augmenting)]
_MIXING = "mixup cutmix cutmix_minmax mixup_off_epoch mixup_prob mixup_switch_prob mixup_mode smoothing"
_NOT_OF_PICTURES = f"{_MIXING} no_aug aug_repeats bce_loss bce_sum bce_target_thresh"
_OF_PICTURES = " ".join(name for name in _AUGMENTING if name not in _NOT_OF_PICTURES.split())
_OF_EVERY_METHOD = {"eps", "domain", "weight_decay"}


def _of_the_method(method: str, task: Task) -> Reasons:
    of_others = {name for other in METHODS.values() for name in other.flags} - set(METHODS[method].flags)
    yield " ".join(of_others - _OF_EVERY_METHOD), False, f"under the {method} method"
    if not isinstance(task, CertifiedTask):
        return
    settings, under_loss = task.settings, f"under the {task.loss} loss"
    yield "layer_decay bce_loss bce_sum bce_target_thresh sync_bn", False, "in certified training"
    yield "hinge_mix", task.loss == "hinge", under_loss
    yield "kappa", task.loss in ("interval", "crown-ibp"), under_loss
    yield "ce_start ce_end scale_lr scale_decay", task.loss == "scaled", under_loss
    yield "head_lr", task.is_hybrid, "on a model that is not a hybrid"
    yield "train_eps_factor", settings.train_eps is None, "beside --train-eps"
    temperatures = "temperature_start temperature_end lse_share"
    yield (
        f"relaxation p_start p_end {temperatures} lp_decay decay_p",
        has_relaxation(task.model),
        "with no distance layer",
    )
    yield "p_start p_end", task.relaxes, "with no relaxation"
    yield "relaxed_fraction exact_fraction", task.relaxes or task.loss == "scaled", "with no relaxation"
    yield temperatures, settings.relaxation == "lse", "without --relaxation lse"
    yield "decay_p", bool(task.weight_decay or settings.lp_decay), "with no decay"


def _of_the_model(settings: Settings, model: nn.Module) -> Reasons:
    is_own, normalizes = is_stand_in(settings.model), normalizes_input(model)
    of_building = "model_kwargs pretrained num_classes gp drop drop_path drop_block bn_momentum bn_eps"
    yield of_building, not is_own, "on a module that is built already"
    yield "bn_eps", not is_certifiable(model), "on a model with no BatchNorm"
    yield "gp", not is_certifiable(model), "on a model with nothing to pool"
    loads = is_own or settings.pretrained or bool(settings.initial_checkpoint)
    yield "mean std", not (normalizes and loads), "on weights that bring their own normalisation"
    yield (
        "eps",
        is_certifiable(model) or bool(settings.attacks),
        "here: it is the radius of --attacks, and there are none",
    )


def _of_the_optimiser(settings: Settings) -> Reasons:
    info, with_opt = get_optimizer_info(settings.opt.lower().split("_")[-1]), f"with --opt {settings.opt}"
    yield "momentum", info.has_momentum, with_opt
    yield "opt_betas", info.has_betas, with_opt
    yield "opt_eps", info.has_eps, with_opt
    sched, with_sched = settings.sched, f"with --sched {settings.sched}"
    yield "decay_epochs", sched in ("step", "wsd", "rsqrt"), with_sched
    yield "decay_milestones", sched == "multistep", with_sched
    yield "decay_rate", sched in ("step", "multistep", "poly"), with_sched
    yield "min_lr", sched not in ("step", "multistep", "constant", "none"), with_sched
    yield "cooldown_epochs", settings.total_epochs > settings.epochs, with_sched
    yield "lr_base", settings.lr_base is not None, "beside --lr"
    yield "lr_base_size lr_base_scale", settings.lr_base is not None, "without --lr-base"
    yield "lr_noise_pct lr_noise_std", bool(settings.lr_noise), "without --lr-noise"
    compares = settings.val_interval < settings.total_epochs
    yield "eval_metric checkpoint_hist", compares, f"with --val-interval {settings.val_interval}, which evaluates once"
    yield "wandb_project wandb_tags wandb_resume_id", settings.log_wandb, "without --log-wandb"
    yield "warmup_fraction warmup_epochs warmup_lr lr_hold", sched != "none", with_sched
    yield "warmup_fraction", settings.warmup_epochs is None, "beside --warmup-epochs"
    yield "warmup_lr", bool(settings.warmup_fraction or settings.warmup_epochs), "with no warm-up"
    yield "clip_mode", settings.clip_grad is not None, "without --clip-grad"
    yield "amp_dtype", settings.amp, "without --amp"
    yield "model_ema_decay model_ema_warmup", settings.model_ema, "without --model-ema"
    yield "bce_sum bce_target_thresh", settings.bce_loss, "without --bce-loss"


def _of_the_data(settings: Settings, input_size: tuple[int, ...]) -> Reasons:
    pads = settings.train_crop_mode == "pad"
    yield _OF_PICTURES, len(input_size) == 3, "on inputs that are not images"
    yield _OF_PICTURES.replace("train_interpolation", ""), not settings.no_aug, "beside --no-aug"
    yield "scale ratio", not pads, "with --train-crop-mode pad"
    yield "pad_mode", bool(settings.crop_pad), "without --crop-pad"
    yield "crop_prob", bool(settings.crop_pad) or (pads and (settings.crop_pct or 1) < 1), "without --crop-pad"
    yield "color_jitter color_jitter_prob", not settings.aa or "3a" in settings.aa, "beside --aa"
    yield "color_jitter_prob", bool(settings.color_jitter), "without --color-jitter"
    yield "remode recount", bool(settings.reprob), "without --reprob"
    yield "mixup_prob mixup_mode mixup_off_epoch", settings.mixes, "without --mixup or --cutmix"
    yield "cutmix", not settings.cutmix_minmax, "beside --cutmix-minmax"
    cuts = settings.cutmix or settings.cutmix_minmax
    yield "mixup_switch_prob", bool(settings.mixup and cuts), "without both --mixup and --cutmix"
    yield "dataset_download train_num_samples", bool(settings.dataset), "without --dataset"
    yield "class_map", not is_stand_in(settings.dataset), "on data that is given in Python"
    yield "val_split val_data_dir", not settings.holdout, "beside --holdout"


def _turns_off(name: str, value: Any) -> bool:
    """Asking for none of something is never in vain."""
    return value is None or value == "none" or (not value and (name in _AUGMENTING or not FIELDS[name].default))


def warn_of_ignored_flags(
    typed: dict[str, Any], settings: Settings, method: str, task: Task, input_size: tuple[int, ...]
) -> None:
    reasons = [
        *_of_the_method(method, task),
        *_of_the_model(settings, task.model),
        *_of_the_optimiser(settings),
        *_of_the_data(settings, input_size),
    ]
    for name, value in typed.items():
        why = next((why for names, acts, why in reasons if not acts and name in names.split()), None)
        if why and not _turns_off(name, value):
            warnings.warn(f"{spelled(name)} has no effect {why}", stacklevel=1)
