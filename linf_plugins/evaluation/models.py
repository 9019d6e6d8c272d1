"""Load the models of one command, and choose the data that each is evaluated on."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from ..data import (
    DataConfig,
    Split,
    SplitConfig,
    Splits,
    corruptions,
    evaluation_split,
    locate_class_map,
    open_data,
    training_splits,
    validation_split,
    with_features,
)
from ..data.holdout import select_trained_on
from ..data.split import check_pixel_max_applies
from ..loading import LoadedModel, Model, ModelConfig, is_factory, open_model, saved_path
from ..models.pretrained import is_trained_on_fashion_mnist
from ..utils.errors import UsageError
from ..utils.modules import choose_device, device_of, eval_mode, on_device
from ..utils.values import as_list, is_path
from .config import EvalConfig

_CONSTRUCTION_SETTINGS = ("model_kwargs", "num_classes", "mean", "std")


def _has_own_weights(model: Model) -> bool:
    """Return True for a folder, a file, or a timm name with a tag."""
    return not isinstance(model, nn.Module) and not is_factory(model) and (bool(saved_path(model)) or "." in str(model))


def _assign_checkpoints(models: Sequence[Model], bare: list[int], files: list[Path]) -> dict[int, Path]:
    """Map the models' indices to checkpoints.

    `bare` lists the models that have no weights of their own. A single file is loaded into each of them. Several files
    are assigned to them in order or, if the counts differ, to all models that are not saved folders or files.
    """
    if len(files) <= 1:
        return dict.fromkeys(bare, files[0]) if files else {}
    for indices in (bare, [index for index, model in enumerate(models) if not saved_path(model)]):
        if len(indices) == len(files):
            return dict(zip(indices, files, strict=True))
    raise UsageError(f"there are {len(files)} checkpoints, for {len(bare)} models that have no weights of their own")


@contextmanager
def load_models(models: Sequence[Model], checkpoint: object, config: EvalConfig) -> Iterator[list[LoadedModel]]:
    """Load the models and put them in evaluation mode. On exit, a module gets back its own modes and device.

    `checkpoint`, and the settings that build and normalise a model, apply to the models that have no weights of their
    own, or to all models if there are no such models.
    """
    if not models:
        raise UsageError("there are no models")
    bare = [index for index, model in enumerate(models) if not _has_own_weights(model)] or list(range(len(models)))
    checkpoints = _assign_checkpoints(models, bare, as_list(checkpoint))
    bare_config = ModelConfig.from_mapping(vars(config))
    saved_config = replace(bare_config, **dict.fromkeys(_CONSTRUCTION_SETTINGS))
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        ready = []
        for index, model in enumerate(models):
            is_bare = index in bare or index in checkpoints
            loaded = open_model(model, bare_config if is_bare else saved_config, checkpoints.get(index))
            loaded.check_weights()
            keeps_device = isinstance(model, nn.Module) and not config.device
            device = device_of(loaded.model) if keeps_device else choose_device(config.device)
            stack.enter_context(on_device(loaded.model, device))
            stack.enter_context(eval_mode(loaded.model))
            if config.domain != "own":
                # The model's own radius may be invalid in the new domain, so it is dropped if another was given.
                eps = loaded.description.eps if config.eps is None else None
                loaded = loaded.described(domain=config.domain, eps=eps)
            ready.append(loaded)
        yield ready


def input_paths(config: EvalConfig, models: Sequence[LoadedModel]) -> list[str | Path]:
    """Return the files and folders that evaluating these models may read."""
    sources = [vars(config), *(loaded.run.args() for loaded in models if loaded.run)]
    keys = ("data_dir", "val_data_dir", "class_map")
    paths = [source[key] for source in sources for key in keys if source.get(key)]
    if config.class_map:
        paths.append(locate_class_map(config.class_map, config.data_dir))
    return [*paths, *(file for loaded in models for file in loaded.files)]


def prepare_inputs(loaded: LoadedModel, split: Split) -> Split:
    """Order a table's columns as the model expects them, and check the values against the model's domain."""
    description = loaded.description
    if description.feature_names:
        split = with_features(split, list(description.feature_names), loaded.name)
    return split.within(description.domain)


def _with_model_defaults(config: EvalConfig, loaded: LoadedModel) -> EvalConfig:
    """Fill in the settings for reading data that the model records, unless the user gave them."""
    run_settings = loaded.run.args() if loaded.run else {}
    return replace(
        config,
        pixel_max=config.pixel_max or loaded.description.pixel_max,
        label_column=config.label_column or run_settings.get("label_column"),
    )


def _data_location(config: DataConfig) -> tuple[str | None, Path | None]:
    return config.dataset, Path(config.data_dir).expanduser().resolve() if config.data_dir else None


class DataSource:
    """The data that a command was given. It is opened once, however many models are evaluated on it.

    Every evaluation gets its images from `split_for`, which leaves out those that the model was trained on.
    """

    def __init__(self, data: object, config: EvalConfig) -> None:
        self.data = None if is_path(data) else data
        self.config = replace(config, data_dir=str(data)) if is_path(data) else config
        self._opened: dict[tuple[float | None, str | None], Splits] = {}

    def corrupted_copy(self) -> Splits | None:
        """Return the data if it is a stored corrupted copy of a dataset, unless --split names one part of it."""
        if self.data is None and not self.config.split and corruptions.stored_corruptions(self.config.data_dir):
            return open_data(None, self.config)
        return None

    @property
    def _is_given(self) -> bool:
        return self.data is not None or bool(self.config.data_dir or self.config.dataset)

    def _run_config(self, loaded: LoadedModel) -> SplitConfig | None:
        """Return the run's data settings if its own data is to be read: by default, or because the user named it."""
        run = loaded.run
        if run is None or self.data is not None or (run.imported and self._is_given):
            return None
        overrides = {name: getattr(self.config, name) for name in ("class_map", "pixel_max", "channels")}
        settings = run.args() | {name: value for name, value in overrides.items() if value}
        settings |= {"dataset_download": self.config.dataset_download, "workers": self.config.workers}
        own = SplitConfig.from_mapping(settings)
        was_given_in_python = bool(set(run.record().in_python) - {"model"})
        if self._is_given:
            return own if not was_given_in_python and _data_location(own) == _data_location(self.config) else None
        if was_given_in_python:
            raise UsageError(f"give --data-dir or --dataset: {loaded.name} was evaluated on data given in Python")
        if run.imported and not (own.data_dir or own.dataset):
            raise UsageError(f"give --data-dir or --dataset: {loaded.name} was imported without any")
        return own

    def _split_of_run(self, loaded: LoadedModel, own: SplitConfig) -> Split:
        record = loaded.description.training_data
        # The run's class map may have been reordered since, so the names that the model stores take precedence.
        match_by_name = bool(loaded.description.label_names) and not self.config.class_map
        is_imported = loaded.run is not None and loaded.run.imported
        if not (self._is_given or self.config.split or is_imported):
            return validation_split(own, record, loaded.name, has_own_class_map=match_by_name)
        split = evaluation_split(open_data(None, own), self.config.split, record, loaded.name)
        return replace(split, is_mapped=False) if match_by_name else split

    def split_for(self, loaded: LoadedModel) -> Split:
        """Return the images to evaluate the model on."""
        if isinstance(self.data, Split):
            return self.data
        split = self._open_split(loaded)
        check_pixel_max_applies(self.config.pixel_max, split)
        return split

    def _open_split(self, loaded: LoadedModel) -> Split:
        own = self._run_config(loaded)
        if own is not None:
            return self._split_of_run(loaded, own)
        description = loaded.description
        if not (self._is_given or is_trained_on_fashion_mnist(description)):
            origin = f"was trained on {description.dataset}" if description.dataset else "does not name its data"
            raise UsageError(f"give --data-dir or --dataset: {loaded.name} {origin}")
        config = _with_model_defaults(self.config, loaded)
        key = config.pixel_max, config.label_column
        if key not in self._opened:
            self._opened[key] = open_data(self.data, config)
        return evaluation_split(self._opened[key], config.split, description.training_data, loaded.name)


def training_split(loaded: LoadedModel, data: object) -> Split:
    """Return the model's training examples: from `data`, or else a run's own data or the bundled sample."""
    description = loaded.description
    own = SplitConfig.from_mapping(loaded.run.args()) if loaded.run else None
    is_own_path = own and is_path(data) and _data_location(own) == _data_location(DataConfig(data_dir=str(data)))
    if own and (data is None or is_own_path):
        config = own
    else:
        config = SplitConfig.from_mapping(vars(_with_model_defaults(EvalConfig(), loaded)))
    if data is None and not (config.data_dir or config.dataset or is_trained_on_fashion_mnist(description)):
        raise UsageError(f"give --data-dir, with the data that {loaded.name} was trained on")
    train, held_out = training_splits(config, data, None, lambda: description.feature_names)
    if config is not own and not train.streamed:
        # If the model has its own holdout in this data, leave that out, and not a newly drawn one.
        whole = held_out.divided_from or train
        trained_on = select_trained_on(whole, description.training_data, loaded.name)
        if len(trained_on) < len(whole):
            train = replace(trained_on, record=())
    return prepare_inputs(loaded, train)
