"""`Evaluation` keeps each image's outcome, and identifies the images across models."""

from pathlib import Path

import pytest
from helpers import assert_same, toy_tensors, write_folders
from torch import nn

from linf_plugins import evaluate
from linf_plugins.evaluation import EvalConfig, Evaluation, load_models
from linf_plugins.evaluation.attacks import Attacker

NAME = "linf_dist_tiny.e01_fmnist"


@pytest.fixture
def evaluation():
    config = EvalConfig(limit=60, attacks=["pgd"], batch_size=16)
    with load_models([NAME], None, config) as (loaded,):
        yield Evaluation.bind(loaded, None, config)


def test_results_are_the_means_of_the_outcomes_and_are_measured_once(evaluation, monkeypatch):
    results = evaluation.results(0.1)
    monkeypatch.setattr(Attacker, "attack", lambda *_: pytest.fail("it attacked again"))
    outcomes = evaluation.outcomes(0.1)
    for measure in ("clean", "pgd", "worst_case", "certified"):
        assert 100 * outcomes.scores(measure).mean() == pytest.approx(results[measure])
    assert evaluation.accuracy(0.1) == {key: results[key] for key in ("images", "clean", "certified")}


def test_the_examples_agree_with_the_verdicts(evaluation):
    outcomes = evaluation.outcomes(0.1)
    examples = outcomes.examples
    rows = examples.rows.numpy()
    assert_same(examples.images, evaluation.first(60)[0][rows])
    assert (examples.adversarial - examples.images).abs().max() == pytest.approx(0.1)
    assert_same(evaluation.model(examples.adversarial).argmax(1), examples.adversarial_predictions)
    survives = (examples.adversarial_predictions == examples.labels).numpy()
    assert survives.tolist() == outcomes.verdicts["worst_case"][rows].tolist()
    assert (examples.attacked.numpy() & ~survives).any()
    is_undecided = outcomes.verdicts["clean"] & ~outcomes.verdicts["certified"]
    assert examples.attacked.tolist() == is_undecided[rows].tolist()


def test_survival_lies_between_the_certified_and_the_clean_accuracy(evaluation):
    sample = evaluation.sample(30)
    large, small = sample.survival([0.15, 0.05])
    radii = sample.certified_radii()
    assert ((radii >= 0.15) <= large).all()
    assert (large <= small).all()
    assert (small <= (radii >= 0)).all()
    assert large.sum() < small.sum()


def ids_of(data, **settings):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, 3))
    return evaluate(model, data, workers=0, **settings).outcomes.image_ids.tolist()


def test_image_ids_ignore_preprocessing_but_not_the_data():
    first, second = (write_folders(Path(str(seed)), "012", seed=seed) for seed in (0, 1))
    ids = ids_of(first, input_size=(1, 8, 8))
    assert len(set(ids)) == 12
    assert ids_of(first, input_size=(1, 16, 16)) == ids
    assert set(ids_of(first, input_size=(1, 8, 8), limit=6)) < set(ids)
    assert not set(ids_of(second, input_size=(1, 8, 8))) & set(ids)


def test_image_ids_follow_the_images_of_a_shuffled_stream():
    images, labels = toy_tensors(10)
    ids = ids_of(iter([(images, labels)]))
    assert ids_of(iter([(images.flip(0), labels.flip(0))])) == ids[::-1]
    assert len(set(ids_of(iter([(images, labels)] * 2)))) == 20
