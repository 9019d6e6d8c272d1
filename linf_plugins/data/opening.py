"""Open a path, a named dataset or a Python object, and choose the splits to train and evaluate on."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.functional import to_tensor

from ..utils.errors import UsageError
from ..utils.options import flag
from ..utils.values import fraction, integer, is_path, one_of, string
from . import holdout, readers
from .classes import apply_class_map, check_training_classes, count_classes_in, locate_class_map, match_classes
from .images import as_pillow
from .readers.arrays import with_features
from .readers.folders import check_folders_are_classes
from .records import DEFAULT_HOLDOUT, TrainingRecord, describe_source
from .split import TEST, TRAIN, VALIDATION, WHOLE, DataConfig, Split, Splits, check_pixel_max_applies, role_of

_FOLDER_DATASETS = ("folder", "torch/folder", "torch/image_folder")


@dataclass(frozen=True)
class SplitConfig(DataConfig):
    """Which examples a run is trained on, and which it is validated on."""

    val_data_dir: str | None = flag(None, string, "the validation data, if it is not under --data-dir")
    train_split: str | None = flag(None, string, "the split to train on")
    val_split: str | None = flag(None, string, "the split to validate on (default: validation, or else test)")
    holdout: float = flag(0.0, fraction, "validate on this fraction of the training data instead, for tuning")
    holdout_by: str = flag(
        "content", one_of("content", "position"), "how the holdout is chosen; earlier releases chose it by position"
    )
    train_subset: int | None = flag(None, integer(2), "train on only this many examples, the same for every seed")
    train_num_samples: int | None = flag(None, integer(1), "the length of a streamed dataset", needs="dataset")


def with_data(settings: dict[str, Any], data: object) -> dict[str, Any]:
    """Return a call's settings, with its `data` argument as `data_dir` if that is a path."""
    if data is not None and (settings.get("data_dir") or (settings.get("dataset") and not is_path(data))):
        raise UsageError("the data was given twice: as an argument, and as data_dir or dataset")
    return {**settings, "data_dir": data} if is_path(data) else settings


def open_data(data: object, config: DataConfig, **stream: Any) -> Splits:
    """Return the splits of `data`, a path or a Python object.

    If `data` is None, the config names the data, by default the bundled sample. `stream` holds the arguments for a
    streamed timm dataset that is trained on.
    """
    if isinstance(data, str | os.PathLike):
        config = replace(config, data_dir=os.fspath(data))
        data = None
    if data is not None:
        splits = readers.from_python(data, config)
    elif config.dataset and config.dataset not in _FOLDER_DATASETS:
        splits = readers.from_name(config, **stream)
    elif config.data_dir:
        splits = readers.from_path(Path(config.data_dir).expanduser(), config)
    else:
        splits = readers.bundled_sample()
    if data is None:
        splits = splits.then(partial(replace, source=describe_source(config.data_dir, config.dataset)))
    if config.class_map:
        splits = splits.then(partial(apply_class_map, path=locate_class_map(config.class_map, config.data_dir)))
    return splits


def _given_validation(splits: Splits, config: SplitConfig, val_data: object) -> Split | None:
    """Return the validation split, or else the test split. Return None if examples must be held out instead."""
    val_data = config.val_data_dir if val_data is None else val_data
    if config.holdout:
        if val_data is not None or config.val_split:
            raise UsageError("--holdout conflicts with --val-split and with validation data; give only one of them")
        return None
    if val_data is not None:
        class_map = config.class_map and str(locate_class_map(config.class_map, config.data_dir))
        splits = open_data(val_data, replace(config, dataset=None, class_map=class_map))
    if not config.val_split and not splits.has(VALIDATION):
        splits.check_labelled(VALIDATION, ", or choose other images with --val-split or --holdout")
        if val_data is None and not splits.has(TEST):
            return None
    return splits.get(config.val_split, VALIDATION + TEST)


def _unused_test_split(splits: Splits, train: Split, validation: Split | None) -> Split | None:
    """Return the test split that `evaluate` will choose later, if the run itself does not use it."""
    if splits.has(TEST) and "test" not in (train.role, None if validation is None else validation.role):
        with suppress(UsageError):  # a faulty test split must not prevent training
            return splits.get(None, TEST)
    return None


def _divide(splits: Splits, train: Split, config: SplitConfig, val_data: object) -> list[Split]:
    validation = _given_validation(splits, config, val_data)
    if validation is not None and train.names:
        validation = match_classes(validation, train.names, len(train.names), "the training data")
    elif validation is not None and train.wrapped_names:
        names = train.wrapped_names
        if list(validation.names or validation.wrapped_names or names) != list(names):
            validation = match_classes(validation, names, len(names), "the training data")
        validation = replace(validation, wrapped_names=names)
    if train.streamed:
        if validation is None or config.train_subset:
            raise UsageError(
                "a stream cannot be divided; name the validation data with --val-split, or pass a Dataset, such as "
                "loader.dataset"
            )
        return [train, validation]
    held_fraction = config.holdout or DEFAULT_HOLDOUT
    if config.holdout_by == "position":
        parts = holdout.divide_by_position(train, validation, held_fraction, config.train_subset)
        return [replace(part, is_from_earlier_run=True) for part in parts]
    test = _unused_test_split(splits, train, validation)
    return list(holdout.divide_by_content(train, validation, held_fraction, config.train_subset, test))


def _open_for_training(config: SplitConfig, train_data: object, **stream: Any) -> tuple[Splits, Split]:
    splits = open_data(
        train_data, config, train_split=config.train_split, num_samples=config.train_num_samples, **stream
    )
    return splits, splits.get(config.train_split, TRAIN)


def training_splits(
    config: SplitConfig,
    train_data: object = None,
    val_data: object = None,
    read_feature_names: Callable[[], Sequence[str] | None] = lambda: None,
    **stream: Any,
) -> list[Split]:
    """Return the training split and the validation split, with the same class numbering.

    Pass both to `record_training` once the starting model is known. `read_feature_names` returns that model's columns.
    A table with the same columns is put in their order first, because the holdout depends on it. Columns without names
    are taken to be the model's, as they are in evaluation.
    """
    splits, train = _open_for_training(config, train_data, **stream)
    if config.holdout_by == "content":  # an earlier release's run must still resume
        check_folders_are_classes(train)
    check_training_classes(train)
    if len(train.shape or ()) == 1 and config.holdout_by == "content":
        known = list(read_feature_names() or ())
        if not train.feature_names and train.shape == (len(known),):
            train = replace(train, feature_names=known)
        elif known and set(known) == set(train.feature_names or ()):
            train = with_features(train, known, "the model")
    return _divide(splits, train, config, val_data)


def _training_split_if_any(splits: Splits, name: str | None = None) -> Split | None:
    if splits.read_any is None:  # a timm dataset might start a download
        with suppress(UsageError):
            return splits.get(name, TRAIN)
    return None


def validation_split(config: SplitConfig, record: TrainingRecord, owner: str, has_own_class_map: bool = True) -> Split:
    """Return the examples that a run is evaluated on by default. `config` holds the run's settings.

    The model stores the class order that its own class map gave it, so that file now only selects classes.
    """
    splits = open_data(None, config)
    split = _given_validation(splits, config, None)
    if split is not None:
        split = holdout.select_held_out(
            split, record, owner, partial(_training_split_if_any, splits, config.train_split)
        )
    elif record:
        split = holdout.select_held_out(splits.get(config.train_split, TRAIN), record, owner)
        if split.role != "holdout":
            raise UsageError(f"{split.origin} is not the data that {owner} was trained on; name it with --data-dir")
    else:
        split = training_splits(config)[1]
    return replace(split, is_mapped=False) if has_own_class_map else split


def evaluation_split(splits: Splits, name: str | None, record: TrainingRecord, owner: str) -> Split:
    """Return the named split, by default the test split, without the examples that the model was trained on.

    Only the name "train" returns training examples. It also applies to data that has no splits.
    """
    if name and role_of(name) == "train":
        is_undivided = splits.has([WHOLE]) and not splits.has(TRAIN)
        return holdout.select_trained_on(splits.get(None if is_undivided else name, ()), record, owner)
    if not name and splits.has(TRAIN) and not splits.has([*TEST, *VALIDATION, WHOLE]):
        split = holdout.select_held_out(splits.get(None, TRAIN), record, owner)
        if split.role == "holdout":
            return split
    split = splits.for_evaluation(name)
    return holdout.select_held_out(split, record, owner, partial(_training_split_if_any, splits, "train"))


class SplitDataset(Dataset):
    """A split as a torch `Dataset`, with torchvision's attributes `transform`, `targets` and `classes`."""

    def __init__(self, split: Split, transform: Callable) -> None:
        self.split = split
        self.transform = transform
        self.targets = split.labels().tolist()
        self.classes = list(split.names or map(str, range(count_classes_in(split) or 0)))
        files = getattr(split.items, "files", None)
        self.files = files and [files[position] for position in split.positions().tolist()]
        self._positions = split.positions()

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[object, int]:
        image, _ = self.split.items[int(self._positions[index])]
        is_float = isinstance(image, Tensor) and image.is_floating_point()
        if not is_float:
            image = as_pillow(image)
        if not (is_float and self.transform is to_tensor):
            image = self.transform(image)
        return image, self.targets[index]


def load_dataset(
    data_dir: str | os.PathLike | None = None,
    *,
    train: bool = True,
    dataset: str | None = None,
    transform: Callable = to_tensor,
    **settings: Any,
) -> Dataset:
    """Return the examples that `train` would read, as a torch `Dataset` for your own training loop.

    Args:
        data_dir: A path in any layout that `--data-dir` accepts. The default is the bundled Fashion-MNIST sample.
        train: Whether to return the training split. If false, the validation split is returned.
        dataset: The name of a dataset, as for `--dataset`.
        transform: A function from a PIL image to an input. The default returns a float tensor in [0, 1]. Images with
            more than 8 bits reach it as such tensors.
        **settings: Any other flag in the "data" group of `linf train --help`, such as `pixel_max=4095`.

    Examples:
        >>> image, label = linf_plugins.load_dataset(train=False)[0]
        >>> image.shape, label
        (torch.Size([1, 28, 28]), 9)
    """
    config = SplitConfig.from_keywords({"data_dir": data_dir, "dataset": dataset, **settings}, "load_dataset")
    splits, training = _open_for_training(config, None, batch_size=1, seed=0)
    split = _divide(splits, training, config, None)[0 if train else 1]
    check_pixel_max_applies(config.pixel_max, split)
    if split.streamed:
        split.items.transform = transform
        return split.items
    return SplitDataset(split, transform)
