"""`limit` takes the first examples, or a representative sample if their order depends on the class."""

import numpy as np
import pytest
import torch
from helpers import evaluation_split
from torch.utils.data import DataLoader, Dataset, default_collate

import linf_plugins
from linf_plugins.data import eval_batches

ROWS = torch.rand(2000, 4, generator=torch.Generator().manual_seed(0))
SORTED = torch.arange(2000) // 200
NEARLY_SORTED = SORTED.where(torch.arange(2000) % 50 > 0, 9 - SORTED)


class Rows(Dataset):
    def __init__(self, labels):
        self.classes_of_rows = labels

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index], self.classes_of_rows[index]


FORMS = {
    "arrays": lambda labels: (ROWS, labels),
    "dataset": Rows,
    "loader": lambda labels: DataLoader(Rows(labels), 64, collate_fn=lambda items: default_collate(items)),
    "generator": lambda labels: zip(ROWS.split(64), labels.split(64), strict=True),
}


def limited(data, limit):
    batches = eval_batches(evaluation_split(data).first(limit), {"input_size": (4,), "crop_pct": 1}, 64, limit=limit)
    return map(torch.cat, zip(*batches, strict=True))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("labels", [SORTED, NEARLY_SORTED], ids=["sorted", "nearly sorted"])
def test_sorted_data_gives_a_representative_sample(form, labels):
    _, chosen = limited(FORMS[form](labels), 200)
    assert len(chosen) == 200
    assert np.bincount(chosen) == pytest.approx([20] * 10, abs=3)


@pytest.mark.parametrize("form", FORMS)
def test_shuffled_data_gives_its_first_examples(form):
    rows, _ = limited(FORMS[form](SORTED[torch.randperm(2000)]), 200)
    assert torch.equal(rows, ROWS[:200])


def test_evaluate_reports_every_class_of_a_sorted_dataset():
    results = linf_plugins.evaluate(torch.nn.Linear(4, 10), Rows(SORTED), limit=200, attacks="none", workers=0)
    assert len(results["per_class"]) == 10
