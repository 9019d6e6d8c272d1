"""From settings to a model, a loader, a task and an optimiser."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch
from timm.data import Mixup
from timm.layers import convert_sync_batchnorm
from timm.loss import create_classification_loss
from torch import nn

from ..certification import is_certifiable
from ..data import Augmentation, Shard, Source, Split, TrainLoader
from ..data import config as data_configs
from ..errors import UsageError
from ..layers.ensemble import members_of
from ..models.normalized import bare_model
from ..runs import create_model, has_fixed_size
from ..runs.record import is_stand_in
from .defaults import family_behind
from .methods import METHODS, Plan
from .optimizers import create_optimizer
from .settings import Settings
from .stepper import Stepper
from .task import Task


def build_model(settings: Settings, load_weights: bool) -> Any:
    certified, size = bool(family_behind(settings.model)), settings.input_size
    kwargs: dict[str, Any] = {
        "pretrained": settings.pretrained and load_weights,
        "checkpoint_path": settings.initial_checkpoint if load_weights else None,
        "num_classes": settings.num_classes,
        "in_chans": size[0] if size else settings.in_chans,
        "drop_rate": settings.drop,
        "drop_path_rate": settings.drop_path,
        "drop_block_rate": settings.drop_block,
        "bn_momentum": settings.bn_momentum,
        "bn_eps": settings.bn_eps,
        "global_pool": settings.gp,
    }
    if certified:
        kwargs |= {"mean": settings.mean, "std": settings.std}
    sides = size[1:] if size else settings.img_size
    if sides and (certified or has_fixed_size(settings.model, **settings.model_kwargs or {})):
        kwargs["img_size"] = sides
    torch.manual_seed(settings.seed)
    return create_model(settings.model, **kwargs | (settings.model_kwargs or {}))


@torch.no_grad()
def start_head(model: Any, scale: float | None, bias: float | None) -> None:
    head: Any = model.get_classifier() if hasattr(model, "get_classifier") else None
    if scale is not None:
        if getattr(head, "weight", None) is None:
            raise UsageError("--head-init-scale needs a model whose get_classifier() gives a layer with weights")
        for parameter in head.parameters():
            parameter.mul_(scale)
    if bias is not None:
        if getattr(head, "bias", None) is None:
            raise UsageError("--head-init-bias needs a model whose get_classifier() gives a layer with a bias")
        head.bias.fill_(bias)


def data_config(model: Any, settings: Settings, train: Split | None = None) -> dict[str, Any]:
    given = {key: getattr(settings, key) for key in data_configs.KEYS}
    if not is_stand_in(settings.model):
        del given["in_chans"]  # the model was built with it
    if settings.train_crop_mode == "pad" and not is_certifiable(model):
        given["crop_pct"] = settings.crop_pct or 1.0
    images: Callable[[], Split] = lambda: train or Source().for_evaluation(None)  # noqa: E731
    return data_configs.data_config(model, given, images, train.shape if train else None)


def build_loader(
    settings: Settings, split: Split, config: dict[str, Any], device: torch.device, shard: Shard
) -> TrainLoader:
    chosen = {entry.name: getattr(settings, entry.name) for entry in fields(Augmentation)}
    if settings.no_aug or len(config["input_size"]) != 3:
        chosen = {"train_crop_mode": "none", "train_interpolation": settings.train_interpolation}
    return TrainLoader(
        split,
        config,
        Augmentation(**chosen),
        settings.batch_size,
        seed=settings.seed,
        device=device,
        workers=settings.workers,
        shard=shard,
        repeats=settings.aug_repeats or 1,
    )


def build_mixup(settings: Settings) -> Mixup | None:
    if not settings.mixes:
        return None
    return Mixup(
        settings.mixup,
        settings.cutmix,
        settings.cutmix_minmax,
        prob=settings.mixup_prob,
        switch_prob=settings.mixup_switch_prob,
        mode=settings.mixup_mode,
        label_smoothing=settings.smoothing,
        num_classes=settings.num_classes,
    )


def method_for(model: nn.Module, settings: Settings) -> str:
    """`--method`, or else certified training for a model that can be proved, and `--adversary` for any other."""
    adversary = None if settings.adversary == "none" else settings.adversary
    if adversary and settings.method not in (None, adversary):
        raise UsageError(f"--adversary {adversary} and --method {settings.method} are two methods; choose one")
    method = settings.method or ("certified" if is_certifiable(model) else adversary or "standard")
    if method == "certified" and members_of(bare_model(model)):
        raise UsageError("cannot train an ensemble for certificates; train its members apart, and then join them")
    if method == "certified" and adversary:
        raise UsageError(f"--adversary is for ordinary timm models; {settings.model} is trained for certificates")
    if method == "certified" and (settings.mixes or settings.smoothing):
        raise UsageError("certified training needs one true class for each image: no --mixup, --cutmix or --smoothing")
    return method


def build_task(model: nn.Module, settings: Settings, config: dict[str, Any], steps: int) -> Task:
    name = method_for(model, settings)
    method, extra = METHODS[name], settings.method_kwargs or {}
    criterion = create_classification_loss(
        "bce" if settings.bce_loss else "ce",
        smoothing=settings.smoothing,
        soft_targets=settings.mixes,
        bce_target_thresh=settings.bce_target_thresh if settings.bce_loss else None,
        bce_sum=settings.bce_loss and settings.bce_sum,
    )
    arguments = data_configs.taking_pixels(model, config), Plan(steps, criterion)
    keywords = {flag: getattr(settings, flag) for flag in method.flags} | extra
    try:
        return method.create(*arguments, **keywords)
    except TypeError as error:
        if unknown := [key for key in extra if f"unexpected keyword argument {key!r}" in str(error)]:
            raise UsageError(f"--method-kwargs: the {name} method takes no argument {unknown[0]}") from error
        raise


def _distribute(task: Task, device: torch.device) -> None:
    """Buffers are averaged at the end of an epoch, and not broadcast in every step."""
    keywords = inspect.signature(nn.parallel.DistributedDataParallel).parameters
    keyword = "forward_sync_buffers" if "forward_sync_buffers" in keywords else "broadcast_buffers"  # in older torch
    task.prepare_distributed([device] if device.type == "cuda" else None, **{keyword: False})


def build_stepper(
    model: Any, settings: Settings, config: dict[str, Any], device: torch.device, shard: Shard, steps: int = 1
) -> Stepper:
    model.to(device, memory_format=torch.channels_last if settings.channels_last else torch.preserve_format)
    if settings.grad_checkpointing:
        if not hasattr(bare_model(model), "set_grad_checkpointing"):
            raise UsageError("--grad-checkpointing needs a model with timm's set_grad_checkpointing()")
        bare_model(model).set_grad_checkpointing()
    if settings.sync_bn and shard.world_size > 1:
        model = convert_sync_batchnorm(model)
    task = build_task(model.train(), settings, config, steps)
    optimizer = create_optimizer(task.optimised(settings.weight_decay), settings, fused=is_certifiable(model))
    if settings.model_ema:
        task.setup_ema(settings.model_ema_decay, settings.model_ema_warmup)
    if settings.torchcompile:
        if settings.torchcompile not in torch.compiler.list_backends(exclude_tags=()):
            raise UsageError(f"--torchcompile {settings.torchcompile} is not a back end of torch.compile")
        task.compile(settings.torchcompile)
    if shard.world_size > 1:
        _distribute(task, device)
    amp_dtype = getattr(torch, settings.amp_dtype) if settings.amp else None
    return Stepper(task, optimizer, amp_dtype, settings.grad_accum_steps, settings.clip_grad, settings.clip_mode)
