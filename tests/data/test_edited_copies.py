"""Edited copies of training examples are refused in any order, and independent examples are not."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from torch.nn import functional as F

from linf_plugins import UsageError
from linf_plugins.data import DataConfig, SplitConfig, evaluation_split, open_data, training_splits


def scored(data, train):
    return len(evaluation_split(open_data(data, DataConfig()), None, train.record, "the model"))


def scaled_split(seed):
    train, test, train_labels, test_labels = train_test_split(*load_breast_cancer(return_X_y=True), random_state=seed)
    scaler = StandardScaler().fit(train)
    return (scaler.transform(train), train_labels), (scaler.transform(test), test_labels)


def test_a_second_split_with_its_own_scaler_is_refused():
    first_train, first_test = scaled_split(0)
    _, second_test = scaled_split(1)
    train, _ = training_splits(SplitConfig(), first_train)
    assert scored(first_test, train) == 143
    with pytest.raises(UsageError, match="edited"):
        scored(second_test, train)
    with pytest.raises(UsageError, match="edited copies"):
        training_splits(SplitConfig(), first_train, second_test)


def test_a_resized_and_shuffled_part_of_the_training_images_is_refused():
    sample = open_data(None, DataConfig()).get("train", ())
    images = sample.items.inputs[:1200]
    labels = sample.labels()[:1200]
    train, _ = training_splits(SplitConfig(), (images[:600], labels[:600]))
    resized = F.interpolate(images.float(), 32, mode="bilinear").round().byte()
    part = np.random.default_rng(0).permutation(np.flatnonzero(labels[:600] < 3))
    with pytest.raises(UsageError, match="edited"):
        scored((resized[torch.from_numpy(part)], labels[part]), train)
    assert scored((resized[600:], labels[600:]), train) == 600
