"""The settings that say where data is, and how to read it."""

from dataclasses import dataclass

from ..utils.options import Options, flag
from ..utils.system import usable_cores
from ..utils.values import boolean, fraction, integer, number, one_of, string

_DEFAULT_WORKERS = min(4, usable_cores() // 2)


@dataclass(frozen=True)
class DataConfig(Options):
    data_dir: str | None = flag(None, string, "class folders, an .npz file, or IDX or CIFAR files")
    dataset: str | None = flag(None, string, "mnist, fashion-mnist or cifar10, or a timm dataset such as hfds/NAME")
    dataset_download: bool = flag(False, boolean, "download the timm dataset", needs="dataset")
    class_map: str | None = flag(None, string, "a file with the classes' names, one on each line, in the logits' order")
    pixel_max: float | None = flag(None, number(1), "the value of white in integer pixels, such as 4095 for 12 bits")
    channels: str | None = flag(None, one_of("first", "last"), "where an array's channels are, if its shape is unclear")
    label_column: str | None = flag(None, string, "a DataFrame's labels; by default label, target, class or y")
    workers: int = flag(_DEFAULT_WORKERS, integer(0, 1024), "processes that decode images", "-j")


@dataclass(frozen=True)
class SplitConfig(DataConfig):
    """What a run trains on, and what it is evaluated on."""

    val_data_dir: str | None = flag(None, string, "the images to evaluate on, if they are not under --data-dir")
    train_split: str | None = flag(None, string, "the split to train on")
    val_split: str | None = flag(None, string, "the split to evaluate on; by default validation, or else test")
    holdout: float = flag(0.0, fraction, "evaluate on this share of the training images instead, for tuning")
    train_subset: int | None = flag(None, integer(2), "train on only so many images, the same for every seed")
    train_num_samples: int | None = flag(None, integer(1), "the length of a streamed dataset", needs="dataset")
