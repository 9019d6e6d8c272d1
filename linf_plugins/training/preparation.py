"""From settings to a `Trainer`: the data is opened, the model built, and the defaults fitted to both."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from timm.layers import convert_sync_batchnorm
from timm.optim import get_optimizer_info
from torch import nn

from ..certification import is_certifiable
from ..data import (
    IMAGE_AUGMENTATIONS,
    Shard,
    Split,
    TrainLoader,
    eval_batches,
    match_classes,
    shape_for_a_new_model,
    training_splits,
)
from ..data.classes import count_classes_in, ordered_class_names
from ..data.readers.arrays import with_features
from ..loading import LoadedModel, ModelConfig, open_model
from ..models import ChainNet
from ..models.creation import architecture_of
from ..models.description import is_from_timm
from ..models.family import get_family
from ..models.input_statistics import fit_normalization
from ..models.pretrained import SAMPLE_NAME, is_trained_on_fashion_mnist
from ..utils.errors import UsageError
from ..utils.options import as_flag, check_needs
from .config import TrainConfig
from .methods import METHODS, ClassificationConfig, Plan
from .optimizers import create_optimizer
from .presets import FLAGS, Settings
from .stepper import Stepper

_MIN_UPDATES = 300
_MIN_BATCH = 16
_STATISTICS_EXAMPLES = 1024
_RATE_OF_SGD = 0.03
"""No recipe gives AdamW so high a rate, for a timm model."""
_OF_BUILDING = {
    "drop": "drop_rate",
    "drop_path": "drop_path_rate",
    "drop_block": "drop_block_rate",
    "bn_momentum": "bn_momentum",
    "bn_eps": "bn_eps",
    "gp": "global_pool",
}
"""Each flag, and timm's argument for it."""


def with_length(settings: Settings, train: Split, shard: Shard) -> Settings:
    """Little data makes few updates. So the default batch shrinks, and then the default run grows, to make enough."""
    config = settings.config
    if train.streamed and not len(train):
        raise UsageError(
            "training draws its own batches, and must know how many there are: for a streamed dataset give "
            "--train-num-samples, and for a loader with a sampler or collate_fn of its own pass loader.dataset"
        )
    examples = len(train) // (config.grad_accum_steps * (1 if train.streamed else shard.world_size))
    batch_size = config.batch_size
    if "batch_size" not in settings.chosen:
        while batch_size > _MIN_BATCH and config.epochs * (examples // batch_size) < _MIN_UPDATES:
            batch_size //= 2
    if not (batch_size := min(batch_size, examples - examples % 2)):
        raise UsageError(f"{len(train)} training image(s) are too few for one update")
    settings = settings.changed(batch_size=batch_size)
    settings = settings.with_defaults(epochs=max(config.epochs, math.ceil(_MIN_UPDATES / (examples // batch_size))))
    return settings.with_defaults(val_interval=config.val_interval * (settings.config.epochs // config.epochs))


def _with_peak_rate(settings: Settings, loaded: LoadedModel, processes: int) -> Settings:
    """`--lr`, or `--lr-base` as timm scales it."""
    config = settings.config
    is_default_optimizer = "opt" not in settings.chosen and config.method != "certified" and is_from_timm(loaded.model)
    if is_default_optimizer and (config.lr_base or config.lr) >= _RATE_OF_SGD and settings.chosen & {"lr", "lr_base"}:
        raise UsageError(
            f"a rate of {config.lr_base or config.lr:g} suits SGD, which is timm's default, but the default here is "
            "AdamW; give --opt sgd or --opt adamw"
        )
    if config.lr_base is None:
        return settings
    ratio = config.batch_size * config.grad_accum_steps * processes / config.lr_base_size
    is_adaptive = "ada" in config.opt.lower() or "lamb" in config.opt.lower()
    scale = config.lr_base_scale or ("sqrt" if is_adaptive else "linear")
    return settings.changed(lr=config.lr_base * (math.sqrt(ratio) if scale == "sqrt" else ratio))


def _with_shape(settings: Settings, train: Split) -> Settings:
    """The classes of a model that is built by name, and the input of a new one of a family."""
    config, kwargs = settings.config, settings.config.model_kwargs or {}
    if not (classes := config.num_classes or kwargs.get("num_classes") or count_classes_in(train)):
        raise UsageError("the dataset does not say how many classes it has; give --num-classes")
    if classes == 1:
        raise UsageError("the data has one class, and training needs two at least")
    settings = settings.changed(num_classes=classes)
    if config.pretrained or config.input_size or not get_family(architecture_of(str(config.model))):
        return settings
    channels, *sides = shape_for_a_new_model(train)
    if not sides:
        return settings.changed(model_kwargs={**kwargs, "in_features": channels})
    if len(sides) != 2:
        raise UsageError(f"the families take rows or images, but the inputs have the shape {(channels, *sides)}")
    side = config.img_size or kwargs.get("img_size") or sides
    channels = config.in_chans or kwargs.get("in_chans") or channels
    return settings.changed(input_size=[channels, *(side if isinstance(side, list) else (side, side))])


def build_model(settings: Settings, module: nn.Module | None = None, resumed_from: Path | None = None) -> LoadedModel:
    """A resumed run takes only its description from its checkpoint here. The trainer loads the rest."""
    config, kwargs = settings.config, {}
    model_config, checkpoint = ModelConfig.from_mapping(vars(config)), resumed_from or config.initial_checkpoint
    has_weights = config.pretrained or bool(config.initial_checkpoint) or module is not None
    if module is None:
        kwargs = {argument: getattr(config, name) for name, argument in _OF_BUILDING.items() if getattr(config, name)}
    elif name := next((name for name in _OF_BUILDING if getattr(config, name)), None):
        raise UsageError(f"{type(module).__name__} is built already, so it takes no {as_flag(name)}")
    if isinstance(module, ChainNet) or (module is None and get_family(architecture_of(str(config.model)))):
        statistics = {name: value for name in ("mean", "std") if (value := getattr(config, name))}
        if not (has_weights and settings.typed.keys() & statistics.keys()):  # if they were typed, they are refused
            model_config = replace(model_config, mean=None, std=None)
        if not has_weights:
            kwargs |= statistics
    torch.manual_seed(config.seed)
    source = str(config.model) if module is None else module
    loaded = open_model(source, model_config, checkpoint, pretrained=has_weights and not resumed_from, **kwargs)
    if not resumed_from:
        _start_head(loaded.model, config.head_init_scale, config.head_init_bias)
    return loaded


@torch.no_grad()
def _start_head(model: Any, scale: float | None, bias: float | None) -> None:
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


def align_classes_with_model(splits: list[Split], loaded: LoadedModel) -> list[Split]:
    """Classes and columns that the model knows already keep their places. Otherwise the data's own order counts."""
    description, train = loaded.description, splits[0]
    if (features := train.feature_names) is not None:
        is_known = set(features) == set(description.feature_names or ())
        names = list((description.feature_names if is_known else features) or ())
        splits = [with_features(split, names, "the training data") for split in splits]
    if train.names and description.label_names and not all(name.isdecimal() for name in train.names):
        try:
            return [match_classes(split, description.label_names, loaded.num_classes, loaded.name) for split in splits]
        except UsageError:  # they are new classes
            return splits
    return splits


def prepare(
    settings: Settings, objects: dict[str, Any], device: torch.device, shard: Shard, resumed_from: Path | None = None
) -> tuple[Settings, LoadedModel, Split, Split]:
    """The settings as they will run, the model with the description that it will have, and the data."""
    config, module = settings.config, objects.get("model")
    stream = {"batch_size": config.batch_size, "seed": config.seed}
    train, held_out = training_splits(config, objects.get("train_data"), objects.get("val_data"), **stream)
    settings = with_length(settings, train, shard)
    settings = _with_shape(settings, train) if module is None else settings
    loaded = build_model(settings, module, resumed_from).sized_for(train)
    loaded.model.to(device)

    start = loaded.description
    if train.dataset == SAMPLE_NAME and start.dataset and not is_trained_on_fashion_mnist(start):
        raise UsageError(f"{loaded.name} was trained on {start.dataset}; give --data-dir or --dataset to train it on")
    if start.is_recorded:
        settings = settings.with_defaults(domain=start.domain, **({} if start.eps is None else {"eps": start.eps}))
    settings = _with_peak_rate(settings, loaded, shard.world_size)
    config = settings.config
    has_radius = config.eps is not None or settings.of_method.get("train_eps") or resumed_from
    if config.method == "certified" and is_certifiable(loaded.model) and not has_radius:
        raise UsageError("certified training needs a radius, and eps is empty; give --eps, such as 0.1 or 8/255")

    train, held_out = (split.within(config.domain) for split in align_classes_with_model([train, held_out], loaded))
    classes = loaded.num_classes
    needed = len(train.names) if train.names else 0 if train.streamed else int(train.labels().max()) + 1
    if classes < needed:
        raise UsageError(f"the data has {needed:,} classes, by its names or its largest label, and the model {classes}")
    names = train.names and ordered_class_names(dict(enumerate(train.names)), classes)
    is_uncropped = config.train_crop_mode == "pad" and not is_certifiable(loaded.model) and not config.crop_pct
    loaded = loaded.described(
        label_names=names,
        eps=config.eps,
        domain=config.domain,
        dataset=train.dataset,
        pixel_max=config.pixel_max,
        feature_names=train.feature_names,
        crop_pct=1.0 if is_uncropped else start.crop_pct,
        is_recorded=True,
    )
    if isinstance(loaded.model, ChainNet) and not resumed_from:
        sample = train.representative_sample(_STATISTICS_EXAMPLES)
        batches = eval_batches(sample, loaded.description.data_config, _STATISTICS_EXAMPLES, device=device)
        fit_normalization(loaded.model, next(batches)[0], config.eps or 0.0, config.domain)
    return settings, loaded, train, held_out


def build_loader(config: TrainConfig, loaded: LoadedModel, train: Split, shard: Shard) -> TrainLoader:
    return TrainLoader(
        train,
        loaded.description.data_config,
        config,
        config.batch_size,
        classes=loaded.num_classes,
        seed=config.seed,
        device=loaded.device,
        workers=config.workers,
        shard=shard,
    )


def build_stepper(settings: Settings, loaded: LoadedModel, steps: int = 1, world_size: int = 1) -> Stepper:
    config, network, device = settings.config, loaded.model, loaded.device
    network.to(memory_format=torch.channels_last if config.channels_last else torch.preserve_format)
    if config.grad_checkpointing:
        if not hasattr(network, "set_grad_checkpointing"):
            raise UsageError("--grad-checkpointing needs a model with timm's set_grad_checkpointing()")
        network.set_grad_checkpointing()
    if config.sync_bn and world_size > 1:
        convert_sync_batchnorm(network)
    method, values, extra = METHODS[str(config.method)], settings.as_dict(), config.method_kwargs or {}
    criterion = ClassificationConfig.from_mapping(values).create_criterion()
    plan = Plan(steps, criterion, tuple(loaded.description.input_size or ()))
    try:
        task = method.create(loaded.on_pixels.train(), plan, **{name: values[name] for name in method.flags} | extra)
    except TypeError as error:
        if unknown := [key for key in extra if f"unexpected keyword argument {key!r}" in str(error)]:
            raise UsageError(f"--method-kwargs: the {config.method} method takes no argument {unknown[0]}") from error
        raise
    optimizer = create_optimizer(task.parameter_groups(config.weight_decay), config, fused=is_certifiable(network))
    if config.model_ema:
        task.setup_ema(config.model_ema_decay, config.model_ema_warmup)
    if config.torchcompile:
        if config.torchcompile not in torch.compiler.list_backends(exclude_tags=()):
            raise UsageError(f"--torchcompile {config.torchcompile} is not a back end of torch.compile")
        task.compile(config.torchcompile)
    amp_dtype = getattr(torch, config.amp_dtype) if config.amp else None
    stepper = Stepper(task, optimizer, amp_dtype, config.grad_accum_steps, config.clip_grad, config.clip_mode)
    if world_size > 1:
        stepper.distribute(device)
    return stepper


def reject_unused_flags(settings: Settings, loaded: LoadedModel, settled: dict[str, Any]) -> None:
    """Once the method has `settled` what it decides itself."""
    config, typed = settings.config, settings.typed
    for name in typed.keys() & settled.keys():
        if typed[name] not in (None, settled[name]):
            raise UsageError(f"{as_flag(name)} {typed[name]} does not suit this model, which takes {settled[name]}")
    check_needs(FLAGS, typed, settings.as_dict() | settled)
    augmenting = [name for name in IMAGE_AUGMENTATIONS if typed.get(name)]
    if augmenting and (config.no_aug or not loaded.description.takes_images):
        raise UsageError(f"{as_flag(augmenting[0])} is for images that are augmented, and these inputs are not")
    info = get_optimizer_info(config.opt.lower().split("_")[-1])
    for name, is_taken in (("momentum", info.has_momentum), ("opt_betas", info.has_betas), ("opt_eps", info.has_eps)):
        if name in typed and not is_taken:
            raise UsageError(f"--opt {config.opt} takes no {as_flag(name)}")
