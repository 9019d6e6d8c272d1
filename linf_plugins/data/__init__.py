"""Datasets, and loaders that yield pixels in [0, 1]."""

from .augment import Augmentation
from .loaders import Shard, TrainLoader, eval_batches
from .sources import Source
from .split import Split, describe_images

__all__ = ["Augmentation", "Shard", "Source", "Split", "TrainLoader", "describe_images", "eval_batches"]
