"""Labels that would score far higher with permuted classes are refused."""

import numpy as np
import pytest
import torch
from helpers import evaluation_split
from torch import nn

from linf_plugins import UsageError, evaluate

NAME = "linf_dist_tiny.e01_fmnist"


class Echo(nn.Module):
    def forward(self, x):
        return x


def accuracy(predictions, labels, classes, **settings):
    """Evaluate a model that makes the given predictions."""
    rows = 0.5 * nn.functional.one_hot(torch.as_tensor(predictions), classes).float()
    return evaluate(Echo(), (rows, labels), **settings)["clean"]


@pytest.mark.parametrize(
    ("permutation", "shown"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 8, 9, 0], "Trouser → T-shirt"),
        ([0, 8, 2, 3, 4, 5, 6, 7, 1, 9], "Trouser → Bag, Bag → Tr"),
    ],
    ids=["rotated", "one swap"],
)
def test_permuted_classes_are_refused_and_shown(permutation, shown):
    sample = evaluation_split().items
    data = sample.inputs[:300], np.array(permutation)[sample.labels[:300]]
    with pytest.raises(UsageError, match=shown):
        evaluate(NAME, data, attacks=[])
    assert evaluate(NAME, data, attacks=[], check_class_order=False)["clean"] < 75


def test_fifty_images_reveal_a_permutation_of_every_class():
    sample = evaluation_split().items
    with pytest.raises(UsageError, match="number their classes differently"):
        evaluate(NAME, (sample.inputs[:50], (sample.labels[:50] + 3) % 10), attacks=[])


def test_a_subset_of_classes_that_was_renumbered_is_refused():
    labels = np.arange(100) % 2
    with pytest.raises(UsageError, match=r"0\.0% as labelled, but 100\.0% .* 0 → 4, 1 → 6\."):
        accuracy(4 + 2 * labels, labels, 10)


@pytest.mark.parametrize("classes", [2, 3, 10, 100])
def test_guessing_is_never_refused(classes):
    generator = np.random.default_rng(classes)
    for count in (10, 30, 100, 1000):
        for _ in range(5):
            predictions, labels = generator.integers(classes, size=(2, count))
            assert accuracy(predictions, labels, classes) == pytest.approx(100 * np.mean(predictions == labels))


def test_a_model_that_always_predicts_the_rare_class_is_not_refused():
    labels = (np.arange(1000) < 50).astype(int)
    assert accuracy(np.ones(1000, int), labels, 2) == 5


def test_a_model_that_merges_two_classes_is_not_refused():
    labels = np.arange(1000) % 10
    assert accuracy(np.where(labels == 6, 0, labels), labels, 10) == 90


def test_a_missing_class_that_shifts_only_the_last_label_is_refused():
    labels = np.arange(270) % 9
    with pytest.raises(UsageError, match=r"as follows: 8 → 9\."):
        accuracy(np.where(labels == 8, 9, labels), labels, 10)


def test_another_class_may_be_mistaken_for_an_absent_one():
    labels = np.arange(240) % 8
    assert accuracy(np.where(labels == 3, 9, labels), labels, 10) == 87.5
