"""Examples that are equal by chance are independent, and examples that were copied are not."""

import json

import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.model_selection import train_test_split

from linf_plugins import UsageError
from linf_plugins.data import DataConfig, SplitConfig, evaluation_split, open_data, training_splits

KINDS = ["counts", "binary", "survey", "one feature", "one-hot", "mostly zero", "binary images"]
pytestmark = pytest.mark.filterwarnings("error")


def draw(kind, count, seed=0):
    generator = np.random.default_rng(seed)
    labels = generator.integers(0, 2, count)
    normal = generator.normal(size=(count, 16)) + labels[:, None]
    inputs = {
        "counts": np.column_stack([(40 + 10 * normal[:, 0]).round(), generator.poisson(2 + 3 * labels)]),
        "binary": normal[:, :6] > 0.5,
        "survey": (2.5 + normal[:, :5]).round().clip(1, 5),
        "one feature": (10 * normal[:, :1]).round(),
        "one-hot": np.eye(8)[generator.integers(0, 8, count)],
        "mostly zero": normal[:, 1:] * (normal[:, :1] > 0.5),
        "binary images": normal.reshape(-1, 1, 4, 4) > 0.5,
    }[kind]
    return inputs.astype(np.float32), labels


def scored(data, train):
    return evaluation_split(open_data(data, DataConfig()), None, json.loads(json.dumps(train.record)), "the model")


def rows_of(data, split):
    return sorted((data[0][n].ravel().tolist(), data[1][n]) for n in split.positions())


@pytest.mark.parametrize("kind", KINDS)
def test_independent_examples_are_all_used(kind):
    train, validation = training_splits(SplitConfig(), draw(kind, 1500), draw(kind, 400, seed=1))
    assert (len(train), len(validation)) == (1500, 400)
    assert validation.role not in ("train", "holdout")
    for count in (30, 300, 1500, 5000):
        assert len(scored(draw(kind, count, seed=count), train)) == count
    with pytest.raises(UsageError, match="--split train"):
        scored(draw(kind, 1500), train)


@pytest.mark.parametrize("kind", KINDS)
def test_the_training_data_is_scored_on_its_holdout(kind):
    data = draw(kind, 1000)
    train, held_out = training_splits(SplitConfig(), data)
    assert np.bincount(held_out.labels()) == pytest.approx(np.bincount(data[1]) / 10, abs=1)
    assert scored(data, train).positions().tolist() == held_out.positions().tolist()
    order = np.random.default_rng(1).permutation(1000)
    shuffled = (data[0][order], data[1][order])
    assert rows_of(shuffled, scored(shuffled, train)) == rows_of(data, held_out)
    assert len(scored(draw(kind, 300, seed=1), train)) == 300


def test_the_holdout_is_a_sample_of_rows_and_not_of_patterns():
    data = draw("binary", 2000)
    held_out = training_splits(SplitConfig(), data)[1]
    assert len(np.unique(data[0][held_out.positions()], axis=0)) > 45


@pytest.mark.parametrize("kind", KINDS)
def test_changed_training_data_is_refused(kind):
    inputs, labels = draw(kind, 1000)
    train, _ = training_splits(SplitConfig(), (inputs, labels))
    for indices in (np.arange(1, 1000), np.arange(500, 600), np.arange(1100) % 1000, train.positions()):
        with pytest.raises(UsageError, match="--split train"):
            scored((inputs[indices], labels[indices]), train)


def test_validation_data_from_the_training_table_is_labelled_or_refused():
    inputs, labels = draw("survey", 500)
    assert training_splits(SplitConfig(), (inputs, labels), (inputs, labels))[1].role == "train"
    with pytest.raises(UsageError, match="repeats part of the training data"):
        training_splits(SplitConfig(), (inputs, labels), (inputs[400:], labels[400:]))


def test_a_shuffled_part_is_refused_where_coincidences_are_few():
    inputs, labels = draw("binary images", 1000)
    train, _ = training_splits(SplitConfig(), (inputs, labels))
    part = np.random.default_rng(1).permutation(1000)[:700]
    with pytest.raises(UsageError, match="--split train"):
        scored((inputs[part], labels[part]), train)


@pytest.mark.parametrize("table", ["iris", "survey"])
def test_the_test_part_of_a_second_random_split_is_refused(table):
    generator = np.random.default_rng(0)
    survey = generator.integers(0, 5, (400, 6)).astype(float), generator.integers(0, 2, 400)
    data = load_iris(return_X_y=True) if table == "iris" else survey
    train_inputs, test_inputs, train_labels, test_labels = train_test_split(*data, random_state=0)
    train, _ = training_splits(SplitConfig(), (train_inputs, train_labels), (test_inputs, test_labels))
    assert len(scored((test_inputs, test_labels), train)) == len(test_labels)
    for seed in range(1, 6):
        _, inputs, _, labels = train_test_split(*data, random_state=seed)
        with pytest.raises(UsageError, match="--split train"):
            scored((inputs, labels), train)


@pytest.mark.parametrize("features", [1, 2, 30])
def test_copies_in_oversampled_continuous_data_stay_on_one_side(features):
    rows = np.random.default_rng(0).normal(size=(200, features))
    train, held_out = training_splits(SplitConfig(), (np.tile(rows, (3, 1)), np.arange(600) % 2))
    assert set(train.positions() % 200).isdisjoint(held_out.positions() % 200)
