"""From settings to a model, a loader, a task and an optimiser."""

from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from timm.data import Mixup, resolve_input_data_config
from timm.layers import convert_sync_batchnorm
from timm.optim import create_optimizer_v2

from ..attacks import Pyramid
from ..data import Augmentation, Shard, Split, TrainLoader, describe_images
from ..errors import UsageError
from ..models import ChainNet, with_normalization
from ..runs import create_model, has_fixed_size
from .adversarial import AdversarialTask, UniversalTask
from .certified import CertifiedTask
from .presets import family_defaults
from .settings import AdversarialTraining, Settings
from .stepper import Stepper
from .task import Task


def _statistics(split: Split, channels: int) -> tuple[list[float], list[float]]:
    """A mean for each channel, and one std for all, so that the ℓ∞ ball keeps its shape."""
    images = (image.convert("L" if channels == 1 else "RGB") for image in split.examples(1024))
    moments = [
        (pixels.mean((0, 1)), (pixels**2).mean((0, 1)))
        for pixels in (np.atleast_3d(np.asarray(image)) / 255 for image in images)
    ]
    mean, square = np.mean(moments, 0)
    return mean.round(4).tolist(), [max(0.01, round(float(np.sqrt(np.abs(square - mean**2).mean())), 4))]


def fit_to_data(settings: Settings, train: Split, shard: Shard) -> Settings:
    """Fill in what the flags leave to the data."""
    kwargs = settings.model_kwargs or {}
    classes = settings.num_classes or kwargs.get("num_classes") or train.num_classes
    if not classes:
        raise UsageError("the dataset does not say how many classes it has; give --num-classes")
    if classes < max(2, train.num_classes or 0):
        raise UsageError(
            f"the data has {train.num_classes} class(es), and the model {classes}: it needs one for each, "
            "and two at least"
        )
    if train.streamed and not len(train):
        raise UsageError("the streamed dataset does not say how long it is; give --train-num-samples")
    fitting = len(train) // (settings.grad_accum_steps * (1 if train.streamed else shard.world_size))
    batch_size = min(settings.batch_size, fitting - fitting % 2)
    if not batch_size:
        raise UsageError(f"{len(train)} training image(s) are too few for one update")
    settings = replace(settings, num_classes=classes, batch_size=batch_size)
    if not family_defaults(settings.model) or settings.pretrained or settings.model.startswith("local-dir:"):
        return settings
    size = settings.input_size
    if not size:
        channels, *sides = describe_images(train)
        side = settings.img_size or kwargs.get("img_size") or sides
        size = [
            settings.in_chans or kwargs.get("in_chans") or channels,
            *(side if isinstance(side, list) else (side, side)),
        ]
    mean, std = (settings.mean, settings.std) if settings.mean and settings.std else _statistics(train, size[0])
    return replace(settings, input_size=size, mean=settings.mean or mean, std=settings.std or std)


def build_model(settings: Settings, load_weights: bool) -> Any:
    certified, size = bool(family_defaults(settings.model)), settings.input_size
    kwargs: dict[str, Any] = {
        "pretrained": settings.pretrained and load_weights,
        "checkpoint_path": settings.initial_checkpoint if load_weights else None,
        "num_classes": settings.num_classes,
        "in_chans": size[0] if size else settings.in_chans,
        "drop_rate": settings.drop,
        "drop_path_rate": settings.drop_path,
        "global_pool": settings.gp,
        **({"mean": settings.mean, "std": settings.std} if certified else {}),
    }
    sides = size[1:] if size else settings.img_size
    if sides and (certified or has_fixed_size(settings.model, **settings.model_kwargs or {})):
        kwargs["img_size"] = sides
    torch.manual_seed(settings.seed)
    return create_model(settings.model, **kwargs | (settings.model_kwargs or {}))


def data_config(model: Any, settings: Settings) -> dict[str, Any]:
    given: dict[str, Any] = {
        key: getattr(settings, key) for key in ("input_size", "img_size", "crop_pct", "interpolation")
    }
    if settings.input_size:
        del given["img_size"]
    if not isinstance(model, ChainNet):  # those keep their mean and std inside
        given |= {"mean": settings.mean, "std": settings.std}
        if settings.train_crop_mode == "pad":
            given["crop_pct"] = settings.crop_pct or 1.0
    return resolve_input_data_config(model, given)


def build_loader(
    settings: Settings, split: Split, config: dict[str, Any], device: torch.device, shard: Shard
) -> TrainLoader:
    chosen = {entry.name: getattr(settings, entry.name) for entry in fields(Augmentation)}
    augmentation = Augmentation("centre") if settings.no_aug else Augmentation(**chosen)
    return TrainLoader(
        split,
        config,
        augmentation,
        settings.batch_size,
        seed=settings.seed,
        device=device,
        workers=settings.workers,
        shard=shard,
    )


def build_mixup(settings: Settings) -> Mixup | None:
    if not settings.mixup and not settings.cutmix:
        return None
    return Mixup(
        settings.mixup,
        settings.cutmix,
        prob=settings.mixup_prob,
        switch_prob=settings.mixup_switch_prob,
        mode=settings.mixup_mode,
        label_smoothing=settings.smoothing,
        num_classes=settings.num_classes,
    )


def build_pyramid(settings: AdversarialTraining) -> Pyramid:
    if settings.adversary == "pixel":
        return Pyramid([1], [1], settings.pixel_eps, settings.attack_alpha, settings.attack_steps)
    eps = settings.pyramid_eps[0] if len(settings.pyramid_eps) == 1 else settings.pyramid_eps
    return Pyramid(
        settings.pyramid_scales, settings.pyramid_multipliers, eps, settings.attack_alpha, settings.attack_steps
    )


def build_task(model: Any, settings: Settings, config: dict[str, Any]) -> Task:
    mixes = bool(settings.mixup or settings.cutmix)
    if isinstance(model, ChainNet):
        if settings.adversary != "none":
            raise UsageError(f"--adversary is for ordinary timm models; {settings.model} is trained for certificates")
        if mixes or settings.smoothing:
            raise UsageError(
                "certified training needs one true class for each image: no --mixup, --cutmix or --smoothing"
            )
        return CertifiedTask(model, settings, settings.eps or 0.0, settings.weight_decay)
    module = with_normalization(model, config["mean"], config["std"])
    criterion = {"smoothing": settings.smoothing, "soft_targets": mixes}
    if settings.adversary == "none":
        return Task(module, criterion_kwargs=criterion)
    branch: dict[str, Any] = {
        "weight": settings.adversarial_weight,
        "matched": settings.matched_dropout,
        "criterion_kwargs": criterion,
    }
    if settings.adversary == "universal-pyramid":
        return UniversalTask(module, build_pyramid(settings), config["input_size"], **branch)
    return AdversarialTask(module, build_pyramid(settings), **branch)


def build_stepper(
    model: Any, settings: Settings, config: dict[str, Any], device: torch.device, shard: Shard
) -> Stepper:
    model.to(device, memory_format=torch.channels_last if settings.channels_last else torch.preserve_format)
    if settings.grad_checkpointing:
        model.set_grad_checkpointing()
    if settings.sync_bn and shard.world_size > 1:
        model = convert_sync_batchnorm(model)
    task = build_task(model.train(), settings, config)
    given = {
        "eps": settings.opt_eps,
        "betas": settings.opt_betas and tuple(settings.opt_betas),
        "layer_decay": settings.layer_decay,
    }
    kwargs: dict[str, Any] = {key: value for key, value in given.items() if value is not None} | (
        settings.opt_kwargs or {}
    )
    if isinstance(model, ChainNet) and settings.opt.lower() in ("adam", "adamw"):
        kwargs.setdefault("fused", True)  # at p = ∞ the unfused optimiser takes longer than the layers
    try:
        optimizer = create_optimizer_v2(
            task.optimised(), settings.opt, settings.lr, settings.weight_decay, settings.momentum, **kwargs
        )
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot create --opt {settings.opt}: {error}") from error
    if settings.model_ema:
        task.setup_ema(settings.model_ema_decay, settings.model_ema_warmup)
    if settings.torchcompile:
        if settings.torchcompile not in torch.compiler.list_backends(exclude_tags=()):
            raise UsageError(f"--torchcompile {settings.torchcompile} is not a back end of torch.compile")
        task.compile(settings.torchcompile)
    if shard.world_size > 1:
        task.prepare_distributed([device] if device.type == "cuda" else None, forward_sync_buffers=False)
    amp_dtype = getattr(torch, settings.amp_dtype) if settings.amp else None
    return Stepper(task, optimizer, amp_dtype, settings.grad_accum_steps, settings.clip_grad, settings.clip_mode)
