"""The data-dependent step: open the data, build the model, and complete the settings that depend on them.

The settings that `prepare` returns are final. `build_loader` and `build_stepper` only read them.
"""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from timm.layers import convert_sync_batchnorm
from torch import nn

from ..certification import is_certifiable
from ..data import (
    Shard,
    Split,
    TrainLoader,
    count_classes_in,
    eval_batches,
    idle_augmentations,
    match_classes,
    ordered_class_names,
    record_training,
    shape_for_a_new_model,
    training_splits,
    with_features,
)
from ..data.hashing import describe_transform
from ..data.opening import DEFAULT_HOLDOUT
from ..data.split import check_pixel_max_applies
from ..layers import MeanShift
from ..loading import LoadedModel, ModelConfig, open_model, read_description
from ..models import ChainNet, Description
from ..models.creation import architecture_of
from ..models.description import is_from_timm
from ..models.family import get_family
from ..models.input_statistics import fit_normalization
from ..models.pretrained import SAMPLE_NAME, is_trained_on_fashion_mnist
from ..utils.errors import UsageError
from ..utils.options import Values, as_flag
from .config import TrainConfig
from .methods.task import METHODS, Plan
from .optimizers import create_optimizer, fine_tuning_rate, freeze_layers
from .settings import Settings, check_settings, complete_method, initial_description
from .stepper import Stepper, ema_decay_cap

MIN_UPDATES = 300
MIN_FINE_TUNING_UPDATES = 1000
MIN_BATCH_SIZE = 16
_MEMORY_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")
_STATISTICS_EXAMPLES = 1024
_MIN_SGD_RATE = 0.03
"""No recipe trains a timm model with AdamW at this learning rate or higher."""
_MODEL_ARGUMENTS = {
    "drop": "drop_rate",
    "drop_path": "drop_path_rate",
    "drop_block": "drop_block_rate",
    "bn_momentum": "bn_momentum",
    "bn_eps": "bn_eps",
    "gp": "global_pool",
}
"""The argument of `timm.create_model` for each of these flags."""


@dataclass(frozen=True)
class Inputs:
    """The inputs of a run that are not settings: Python objects, and the plugin modules that it depends on."""

    model: nn.Module | None = None
    train_data: object = None
    val_data: object = None
    plugins: tuple[str, ...] = ()

    @property
    def objects(self) -> list[str]:
        """The names of the arguments that were given as objects."""
        return [name for name in ("model", "train_data", "val_data") if getattr(self, name) is not None]

    def digest(self, train: Split) -> str | None:
        """Return a hash of what neither the settings nor the examples show, such as dropout rates and transforms."""
        layers = "" if self.model is None else str(self.model)
        text = _MEMORY_ADDRESS.sub("", layers + describe_transform(train))
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16] if text else None

    def open_splits(self, config: TrainConfig, own_weights: Path | None = None) -> list[Split]:
        """Return the training examples and the held-out ones. `own_weights` is a file of a run that has started."""

        def read_feature_names() -> Sequence[str] | None:
            start = read_description(own_weights) if own_weights else initial_description(vars(config), self.model)
            return start.feature_names

        return training_splits(
            config, self.train_data, self.val_data, read_feature_names, batch_size=config.batch_size, seed=config.seed
        )


@dataclass(frozen=True)
class Prepared:
    """The result of `prepare`.

    Attributes:
        settings: The run's final settings.
        loaded: The model, with the description that it will be saved with.
        train: The training examples, with their classes numbered as the model's are.
        held_out: The validation examples, likewise, without any that the initial weights were trained on.
        fingerprint: A hash of the data as it was opened.
    """

    settings: Settings
    loaded: LoadedModel
    train: Split
    held_out: Split
    fingerprint: str


def fingerprint(splits: list[Split]) -> str:
    """Return a hash that changes if the training examples or the held-out ones do."""
    return "-".join(split.fingerprint() for split in splits)


def prepare(
    settings: Settings,
    inputs: Inputs,
    device: torch.device,
    shard: Shard,
    resumed_from: Path | None = None,
    needs_validation: bool = False,
) -> Prepared:
    """Complete and check the settings against the data and the model. It writes nothing.

    Args:
        settings: The result of `resolve`.
        inputs: The objects that the user passed.
        device: Where the model is placed.
        shard: This process's rank, and the number of processes.
        resumed_from: The checkpoint of a resumed run.
        needs_validation: Whether to hold out training examples rather than evaluate on a test set.
    """
    train, held_out = inputs.open_splits(settings.config, resumed_from)
    if needs_validation and held_out.role in ("test", "train"):
        settings = _fill_in(settings, {"holdout": _holdout_for_ranking(settings, inputs, held_out)})
        train, held_out = inputs.open_splits(settings.config, resumed_from)
    if "pixel_max" in settings.typed and not settings.is_saved:
        check_pixel_max_applies(settings.config.pixel_max, train, held_out)
    data_fingerprint = fingerprint([train, held_out])
    settings = _fill_in(settings, _run_length(settings, train, shard))
    if inputs.model is None:
        settings = _fill_in(settings, _input_shape(settings.config, train))
        settings = _fill_in(settings, {"num_classes": _num_classes(settings, train)})
    settings = _fill_in(settings, {"lr": _peak_rate(settings.config, shard.world_size)})
    loaded = build_model(settings, inputs.model, resumed_from).sized_for(train)
    loaded.model.to(device)
    has_own_rate = "lr" in settings.explicit or settings.config.lr_base is not None
    if settings.config.is_fine_tuning and not has_own_rate and not is_certifiable(loaded.model):
        settings = _fill_in(settings, {"lr": fine_tuning_rate(loaded.model)})
    settings = complete_method(settings, loaded.on_pixels, tuple(loaded.description.input_size or ()))

    config = settings.config
    check_settings(settings, loaded.on_pixels)
    _check_model_suits_settings(settings, loaded, shard)
    start = loaded.description
    if train.dataset == SAMPLE_NAME and start.dataset and not is_trained_on_fashion_mnist(start):
        raise UsageError(f"{loaded.name} was trained on {start.dataset}; give --data-dir or --dataset to fine-tune it")

    held_out, record = record_training(train, held_out, start.training_data, loaded.name)
    loaded = loaded.described(training_data=record or None)
    train, held_out = (split.within(config.domain) for split in align_classes_with_model([train, held_out], loaded))
    loaded = _describe(loaded, config, train).described(plugins=sorted({*(start.plugins or ()), *inputs.plugins}))
    _check_settings_affect_run(settings, loaded, train, shard)
    if isinstance(loaded.model, ChainNet) and not resumed_from:
        sample = train.representative_sample(_STATISTICS_EXAMPLES)
        images, _ = next(eval_batches(sample, loaded.description.data_config, _STATISTICS_EXAMPLES, device=device))
        fit_normalization(loaded.model, images, config.eps or 0.0, config.domain)
    return Prepared(settings, loaded, train, held_out, data_fingerprint)


def _fill_in(settings: Settings, values: Values) -> Settings:
    return replace(settings, config=replace(settings.config, **values))


def _holdout_for_ranking(settings: Settings, inputs: Inputs, held_out: Split) -> float:
    """Return the fraction to hold out instead of `held_out`, unless the user chose those examples."""
    config = settings.config
    if config.val_split or config.val_data_dir or inputs.val_data is not None or "holdout" in settings.typed:
        raise UsageError(
            f"a sweep ranks its runs, so it must not evaluate them on a {held_out.role} set; "
            "give validation data instead, or --holdout 0.1 to use part of the training data"
        )
    return DEFAULT_HOLDOUT


def _examples_per_pass(config: TrainConfig, train: Split, shard: Shard) -> int:
    """Return the number of examples that, divided by the batch size, gives the updates in an epoch."""
    processes = 1 if train.streamed else shard.world_size  # a stream's length is that of this process's part
    return len(train) // (config.grad_accum_steps * processes)


def _run_length(settings: Settings, train: Split, shard: Shard) -> Values:
    """Return the batch size and the epochs. For enough updates, a default batch shrinks and a default run grows."""
    config = settings.config
    if train.streamed and not len(train):
        raise UsageError(
            "training draws its own batches, and needs the dataset's length: for a streamed dataset give "
            "--train-num-samples, and for a loader with its own sampler or collate_fn pass loader.dataset"
        )
    examples = _examples_per_pass(config, train, shard)
    min_updates = MIN_FINE_TUNING_UPDATES if config.is_fine_tuning else MIN_UPDATES
    batch_size = config.batch_size
    if "batch_size" not in settings.explicit:
        while batch_size > MIN_BATCH_SIZE and config.epochs * (examples // batch_size) < min_updates:
            batch_size //= 2
    batch_size = min(batch_size, examples - examples % 2)  # mixup needs an even batch
    if not batch_size:
        raise UsageError(f"{len(train)} training image(s) are too few for one update")

    epochs = config.epochs
    if "epochs" not in settings.explicit:
        epochs = max(epochs, math.ceil(min_updates / (examples // batch_size)))
    val_interval = config.val_interval
    if "val_interval" not in settings.explicit:
        val_interval *= epochs // config.epochs
    return {"batch_size": batch_size, "epochs": epochs, "val_interval": val_interval}


def _input_shape(config: TrainConfig, train: Split) -> Values:
    """Return the settings that fit a new model of one of our families to the data. Other models have their own size."""
    if config.pretrained or config.input_size or not get_family(architecture_of(str(config.model))):
        return {}
    kwargs = config.model_kwargs or {}
    channels, *sides = shape_for_a_new_model(train)
    if not sides:
        return {"model_kwargs": {**kwargs, "in_features": channels}}
    if len(sides) != 2:
        raise UsageError(f"{config.model} accepts rows or images, but the inputs have the shape {(channels, *sides)}")
    size = config.img_size or kwargs.get("img_size") or sides
    channels = config.in_chans or kwargs.get("in_chans") or channels
    return {"input_size": [channels, *(size if isinstance(size, list) else (size, size))]}


def _num_classes(settings: Settings, train: Split) -> int:
    """Return the size of the head. A fine-tuned model keeps its head if that has every class of the data."""
    config = settings.config
    requested = config.num_classes or (config.model_kwargs or {}).get("num_classes")
    classes = requested or count_classes_in(train)
    if not classes:
        raise UsageError("the dataset does not say how many classes it has; give --num-classes")
    if classes == 1:
        raise UsageError("the data has one class, and training needs at least two")
    if requested:
        return classes
    start = initial_description(vars(config), None)
    if train.names:
        return len(start.label_names or ()) if _has_classes_of(start, train) else classes
    if start.is_recorded:  # labels without names are the model's class indices, as they are in evaluation
        return max(classes, len(start.label_names or ()) or build_model(settings).num_classes)
    return classes


def _has_classes_of(description: Description, split: Split) -> bool:
    """Return True if every class name of the split is one of the model's."""
    known = description.label_names
    split = replace(split, names=split.names or split.wrapped_names)
    if not (known and split.names):
        return False
    if all(name.isdecimal() for name in split.names):  # `match_classes` would also accept these as mere indices
        return set(split.names) <= set(known)
    try:
        match_classes(split, known, len(known), "the model")
    except UsageError:
        return False
    return True


def _peak_rate(config: TrainConfig, processes: int) -> float:
    """Return `--lr`, or `--lr-base` scaled as timm scales it."""
    if config.lr_base is None:
        return config.lr
    ratio = config.batch_size * config.grad_accum_steps * processes / config.lr_base_size
    is_adaptive = "ada" in config.opt.lower() or "lamb" in config.opt.lower()
    scale = config.lr_base_scale or ("sqrt" if is_adaptive else "linear")
    return config.lr_base * (math.sqrt(ratio) if scale == "sqrt" else ratio)


def _check_model_suits_settings(settings: Settings, loaded: LoadedModel, shard: Shard) -> None:
    config = settings.config
    rate = config.lr_base or config.lr
    has_only_rate = "opt" not in settings.explicit and settings.explicit.keys() & {"lr", "lr_base"}
    if has_only_rate and rate >= _MIN_SGD_RATE and config.method != "certified" and is_from_timm(loaded.model):
        raise UsageError(
            f"a learning rate of {rate:g} suits SGD, which is timm's default, but the default here is AdamW; "
            "give --opt sgd or --opt adamw"
        )
    has_mean_shift = any(isinstance(layer, MeanShift) for layer in loaded.model.modules())
    if has_mean_shift and config.batch_size * shard.world_size == 1:
        raise UsageError("the mean shift turns a batch of one into zeros; give a --batch-size of 2 or more")
    if config.freeze_layers and (has_mean_shift or config.method == "certified"):
        raise UsageError("--freeze-layers is for ordinary models, but this model is trained for certificates")
    if config.grad_checkpointing and not hasattr(loaded.model, "set_grad_checkpointing"):
        raise UsageError("--grad-checkpointing needs a model with timm's set_grad_checkpointing()")
    if config.torchcompile and config.torchcompile not in torch.compiler.list_backends(exclude_tags=()):
        raise UsageError(f"--torchcompile {config.torchcompile} is not a backend of torch.compile")


def _check_settings_affect_run(settings: Settings, loaded: LoadedModel, train: Split, shard: Shard) -> None:
    """Raise if the inputs or the run's length leave a setting that the user wrote without effect."""
    config = settings.config
    for name, circumstance in idle_augmentations(config, loaded.description.data_config).items():
        is_neutral = (name, getattr(config, name)) in (("crop_prob", 1), ("train_interpolation", "random"))
        if settings.typed.get(name) and not is_neutral:
            raise UsageError(f"{as_flag(name)} has no effect {circumstance}")
    updates = config.total_epochs * (_examples_per_pass(config, train, shard) // config.batch_size)
    cap = ema_decay_cap(updates)
    decay = config.model_ema_decay
    if "model_ema_decay" in settings.typed and decay != TrainConfig.model_ema_decay and decay > cap:
        raise UsageError(
            f"--model-ema-decay {decay:g} has no effect, because the decay is capped at {cap:.4g} in a run of "
            f"{updates:,} updates; lower it, or leave it out"
        )


def align_classes_with_model(splits: list[Split], loaded: LoadedModel) -> list[Split]:
    """Reorder the classes and the columns as the model has them, if it knows them all. Otherwise keep their order."""
    description = loaded.description
    train = splits[0]
    if train.feature_names is not None:
        known = description.feature_names or ()
        names = list(known if set(known) == set(train.feature_names) else train.feature_names)
        splits = [with_features(split, names, "the training data") for split in splits]
    if not _has_classes_of(description, train):
        return splits
    return [match_classes(split, description.label_names, loaded.num_classes, loaded.name) for split in splits]


def _describe(loaded: LoadedModel, config: TrainConfig, train: Split) -> LoadedModel:
    """Return the model with the description that its checkpoints will carry."""
    classes = loaded.num_classes
    needed = len(train.names or ())
    if not (train.names or train.streamed):
        needed = int(train.labels().max()) + 1
    if classes < needed:
        raise UsageError(f"the data has {needed:,} classes, by its names or its largest label, and the model {classes}")
    # timm's centre crop suits only a model that was trained on random resized crops.
    sees_whole_images = config.no_aug or config.train_crop_mode == "pad"
    is_uncropped = sees_whole_images and not is_certifiable(loaded.model) and not config.crop_pct
    return loaded.described(
        label_names=train.names and ordered_class_names(dict(enumerate(train.names)), classes),
        eps=config.eps,
        domain=config.domain,
        dataset=train.dataset,
        pixel_max=config.pixel_max,
        feature_names=train.feature_names,
        crop_pct=1.0 if is_uncropped else loaded.description.crop_pct,
        crop_mode="squash" if is_uncropped and config.no_aug else loaded.description.crop_mode,
        is_recorded=True,
    )


def build_model(settings: Settings, module: nn.Module | None = None, resumed_from: Path | None = None) -> LoadedModel:
    """Build the model that a run starts from. A resumed run gets only its description here, and its weights later."""
    config = settings.config
    arguments = [name for name in _MODEL_ARGUMENTS if getattr(config, name)]
    if arguments and module is not None:
        raise UsageError(f"{type(module).__name__} is built already, so it does not accept {as_flag(arguments[0])}")
    kwargs = {_MODEL_ARGUMENTS[name]: getattr(config, name) for name in arguments}
    model_config = ModelConfig.from_mapping(vars(config))
    has_weights = config.pretrained or bool(config.initial_checkpoint) or module is not None
    if config.freeze_layers and not has_weights:
        raise UsageError("--freeze-layers would keep random weights; add --pretrained or --initial-checkpoint")

    # Our families normalise inside the model. A new one is built with a preset's statistics, and a trained one keeps
    # its own. If the user typed others, they stay in the config, and `open_model` refuses them.
    if isinstance(module, ChainNet) or (module is None and get_family(architecture_of(str(config.model)))):
        statistics = {name: getattr(config, name) for name in ("mean", "std") if getattr(config, name)}
        if not (has_weights and settings.typed.keys() & statistics.keys()):
            model_config = replace(model_config, mean=None, std=None)
        if not has_weights:
            kwargs |= statistics

    torch.manual_seed(config.seed)
    source = str(config.model) if module is None else module
    checkpoint = resumed_from or config.initial_checkpoint
    loaded = open_model(source, model_config, checkpoint, pretrained=has_weights and not resumed_from, **kwargs)
    if not resumed_from:
        _initialize_head(loaded, config.head_init_scale, config.head_init_bias)
    return loaded


@torch.no_grad()
def _initialize_head(loaded: LoadedModel, scale: float | None, bias: float | None) -> None:
    head = loaded.model.get_classifier() if hasattr(loaded.model, "get_classifier") else nn.Identity()
    if scale is not None:
        if getattr(head, "weight", None) is None:
            raise UsageError("--head-init-scale needs a model whose get_classifier() returns a layer with weights")
        for parameter in head.parameters():
            parameter.mul_(scale)
    if bias is not None:
        if getattr(head, "bias", None) is None:
            raise UsageError("--head-init-bias needs a model whose get_classifier() returns a layer with a bias")
        head.get_parameter("bias").fill_(bias)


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
    """Build the task and the optimiser. `settings` must have been through `prepare`, or at least `complete_method`."""
    config = settings.config
    model = loaded.model
    model.to(memory_format=torch.channels_last if config.channels_last else torch.preserve_format)
    if config.grad_checkpointing:
        model.set_grad_checkpointing()
    if config.sync_bn and world_size > 1:
        convert_sync_batchnorm(model)
    on_pixels = loaded.on_pixels.train()
    if config.freeze_layers:
        freeze_layers(model, config.freeze_layers)

    plan = Plan(steps, settings.classification.create_criterion(), tuple(loaded.description.input_size or ()), config)
    task = METHODS[str(config.method)].create(on_pixels, plan, settings.method)
    task.has_known_data = True
    optimizer = create_optimizer(task.parameter_groups(config.weight_decay), config, fused=is_certifiable(model))
    if config.model_ema:
        task.setup_ema(config.model_ema_decay, config.model_ema_warmup)
    if config.torchcompile:
        task.compile(config.torchcompile)
    amp_dtype = getattr(torch, config.amp_dtype) if config.amp else None
    stepper = Stepper(task, optimizer, amp_dtype, config.grad_accum_steps, config.clip_grad, config.clip_mode)
    if world_size > 1:
        stepper.distribute()
    return stepper
