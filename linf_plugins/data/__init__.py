"""`open_data`, and loaders that yield pixels in [0, 1]."""

from .augment import Augmentation
from .classes import match_classes
from .config import DataConfig, SplitConfig
from .loaders import Shard, TrainLoader, eval_batches
from .opening import open_data, training_splits
from .split import Split, Splits

__all__ = [
    "Augmentation",
    "DataConfig",
    "Shard",
    "Split",
    "SplitConfig",
    "Splits",
    "TrainLoader",
    "eval_batches",
    "match_classes",
    "open_data",
    "training_splits",
]
