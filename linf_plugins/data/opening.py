"""Open a path, a named dataset or a Python object, and choose its splits."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.functional import to_tensor

from ..utils.errors import UsageError
from ..utils.options import flag
from ..utils.values import fraction, integer, is_path, string
from . import readers
from .classes import apply_class_map, count_classes_in, locate_class_map, match_classes
from .images import as_pillow
from .split import TEST, TRAIN, VALIDATION, DataConfig, Split, Splits

DEFAULT_HOLDOUT = 0.1


@dataclass(frozen=True)
class SplitConfig(DataConfig):
    """What a run trains on, and what it is evaluated on."""

    val_data_dir: str | None = flag(None, string, "the images to evaluate on, if they are not under --data-dir")
    train_split: str | None = flag(None, string, "the split to train on")
    val_split: str | None = flag(None, string, "the split to evaluate on; by default validation, or else test")
    holdout: float = flag(0.0, fraction, "evaluate on this share of the training images instead, for tuning")
    train_subset: int | None = flag(None, integer(2), "train on only so many images, the same for every seed")
    train_num_samples: int | None = flag(None, integer(1), "the length of a streamed dataset", needs="dataset")


def with_data(settings: dict[str, Any], data: Any) -> dict[str, Any]:
    """A call's settings, given its `data` argument. A path is the same as `data_dir`."""
    if data is not None and (settings.get("data_dir") or (settings.get("dataset") and not is_path(data))):
        raise UsageError("the data was given twice: as an argument, and as data_dir or dataset")
    return {**settings, "data_dir": data} if is_path(data) else settings


def open_data(data: Any, config: DataConfig, **stream: Any) -> Splits:
    """`data` is a path or a Python object. If it is None, the config names the data, or else it is the sample.

    `stream` goes to a streamed timm dataset that is trained on.
    """
    if is_path(data):
        data, config = None, replace(config, data_dir=data)
    if data is not None:
        splits = readers.from_python(data, config)
    elif config.dataset and config.dataset not in ("folder", "torch/folder", "torch/image_folder"):
        splits = readers.by_name(config, **stream)
    else:
        splits = readers.from_path(Path(config.data_dir).expanduser(), config) if config.data_dir else readers.sample()
    if not config.class_map:
        return splits
    class_map = partial(apply_class_map, path=locate_class_map(config.class_map, config.data_dir))
    return replace(splits, finish=lambda split: class_map(splits.finish(split)))


def _divided(split: Split, share: float) -> tuple[Split, Split]:
    if len(split) < 3 and not split.streamed:
        raise UsageError(f"{len(split)} image(s) are too few to train on and hold some out")
    order = np.random.default_rng(0).permutation(len(split))  # the same for every seed, so that runs compare
    count = min(max(1, round(share * len(split))), len(split) - 2)
    held_out = replace(split, role="holdout", dataset=f"{split.dataset}, held out from training")
    return split.subset(np.sort(order[count:])), held_out.subset(np.sort(order[:count]))


def _fixed_subset(split: Split, count: int) -> Split:
    """The same images for every seed. A smaller subset lies within a larger one."""
    if count > len(split):
        raise UsageError(f"--train-subset is {count:,}, but there are only {len(split):,} training images")
    return split.subset(np.sort(np.random.default_rng(1).permutation(len(split))[:count]))


def _held_out(splits: Splits, config: SplitConfig, val_data: Any) -> Split | None:
    """Validation images are preferred to test images. None if there are neither."""
    if val_data is not None:
        class_map = config.class_map and str(locate_class_map(config.class_map, config.data_dir))
        splits = open_data(val_data, replace(config, dataset=None, class_map=class_map))
    if not config.val_split and not splits.has(VALIDATION):
        splits.check_labelled(VALIDATION, ", or choose other images with --val-split or --holdout")
        if val_data is None and not splits.has(TEST):
            return None
    return splits.get(config.val_split, VALIDATION + TEST)


def training_splits(config: SplitConfig, train_data: Any = None, val_data: Any = None, **stream: Any) -> list[Split]:
    """The training images and the held-out ones, with their classes numbered alike."""
    val_data = config.val_data_dir if val_data is None else val_data
    if config.holdout and (val_data is not None or config.val_split):
        raise UsageError("--holdout and --val-split or the validation data each name the held-out images; give one")
    splits = open_data(
        train_data, config, train_split=config.train_split, num_samples=config.train_num_samples, **stream
    )
    train = splits.get(config.train_split, TRAIN)
    for name in train.names or ():
        if any("\ud800" <= character <= "\udfff" for character in name):
            raise UsageError(f"the name of the class folder {name!a} in {train.origin} is not UTF-8; rename it")
    held_out = None if config.holdout else _held_out(splits, config, val_data)
    if held_out is None:
        train, held_out = _divided(train, config.holdout or DEFAULT_HOLDOUT)
    elif train.names:
        held_out = match_classes(held_out, train.names, len(train.names), "the training data")
    return [_fixed_subset(train, config.train_subset) if config.train_subset else train, held_out]


class _Transformed(Dataset):
    def __init__(self, split: Split, transform: Callable) -> None:
        self.split, self.transform, self.targets = split, transform, split.labels().tolist()
        self.classes = list(split.names or map(str, range(count_classes_in(split) or 0)))

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image, _ = self.split.items[int(self.split.positions(np.asarray(index)))]
        if not (isinstance(image, Tensor) and image.is_floating_point()):
            image = self.transform(as_pillow(image))
        elif self.transform is not to_tensor:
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
    """The images that `train` would read, as a torch `Dataset` for your own loop.

    Args:
        data_dir: A path in any layout that `--data-dir` takes. By default the packaged sample of Fashion-MNIST.
        train: Whether to take the training images, or the held-out ones.
        dataset: A dataset's name, as for `--dataset`.
        transform: From a PIL image to an input. By default a float tensor in [0, 1]. Images of more than 8 bits are
            such tensors already.
        **settings: Any other flag in the group "data" of `linf train --help`, such as `pixel_max=4095`.

    Example:
        >>> image, label = linf_plugins.load_dataset(train=False)[0]
        >>> image.shape, label
        (torch.Size([1, 28, 28]), 9)
    """
    config = SplitConfig.from_keywords({"data_dir": data_dir, "dataset": dataset, **settings}, "load_dataset")
    split = training_splits(config, batch_size=1, seed=0)[0 if train else 1]
    if split.streamed:
        split.items.transform = transform
        return split.items
    return _Transformed(split, transform)
