"""Datasets: reading them, matching their classes to a model's, and loading them in batches."""

from .augment import AugmentationConfig, idle_augmentations
from .classes import count_classes_in, locate_class_map, match_classes, match_names, ordered_class_names
from .decoding import native_shape, shape_for_a_new_model
from .holdout import record_training
from .loaders import Shard, TrainLoader, eval_batches
from .opening import (
    SplitConfig,
    evaluation_split,
    load_dataset,
    open_data,
    training_splits,
    validation_split,
    with_data,
)
from .readers import corruptions
from .readers.arrays import with_features
from .readers.named import DATASETS
from .records import legacy_record, training_fingerprint
from .split import PYTHON_ONLY, Batch, DataConfig, Split, Splits

__all__ = [
    "DATASETS",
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
    "evaluation_split",
    "idle_augmentations",
    "legacy_record",
    "load_dataset",
    "locate_class_map",
    "match_classes",
    "match_names",
    "native_shape",
    "open_data",
    "ordered_class_names",
    "record_training",
    "shape_for_a_new_model",
    "training_fingerprint",
    "training_splits",
    "validation_split",
    "with_data",
    "with_features",
]
