"""Datasets: reading them, matching their classes to a model's, and loading them in batches."""

from .augment import IMAGE_AUGMENTATIONS, AugmentationConfig
from .classes import count_classes_in, locate_class_map, match_classes, ordered_class_names
from .decoding import own_shape, shape_for_a_new_model
from .loaders import Shard, TrainLoader, eval_batches
from .opening import SplitConfig, load_dataset, open_data, training_splits, with_data
from .readers import corruptions
from .readers.arrays import with_features
from .readers.named import DATASETS
from .split import PYTHON_ONLY, Batch, DataConfig, Split, Splits

__all__ = [
    "DATASETS",
    "IMAGE_AUGMENTATIONS",
    "PYTHON_ONLY",
    "AugmentationConfig",
    "Batch",
    "DataConfig",
    "Shard",
    "Split",
    "SplitConfig",
    "Splits",
    "TrainLoader",
    "corruptions",
    "count_classes_in",
    "eval_batches",
    "load_dataset",
    "locate_class_map",
    "match_classes",
    "open_data",
    "ordered_class_names",
    "own_shape",
    "shape_for_a_new_model",
    "training_splits",
    "with_data",
    "with_features",
]
