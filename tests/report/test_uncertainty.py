import numpy as np
import pytest
from scipy import stats

from linf_plugins.report.uncertainty import accuracy_interval, is_at_chance, paired_difference

TRIALS = 1000


def simulate(generator, difficulty, skill, seeds, seed_std, own_std=0.3, noise_std=0.3):
    """Return verdicts of shape (seeds, images) from a probit model, and the true accuracy in percent."""
    images = len(difficulty)
    latent = skill + difficulty + generator.normal(0, own_std, images)
    latent = latent + generator.normal(0, seed_std, (seeds, 1)) + generator.normal(0, noise_std, (seeds, images))
    total_std = np.sqrt(1 + own_std**2 + seed_std**2 + noise_std**2)
    return (latent > 0).astype(float), 100 * stats.norm.cdf(skill / total_std)


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize(
    ("images", "seed_std"),
    [
        pytest.param(60, 0.02, id="images dominate"),
        pytest.param(300, 0.07, id="both matter"),
        pytest.param(300, 0.3, id="seeds dominate"),
    ],
)
def test_the_paired_interval_covers_the_true_difference(seeds, images, seed_std):
    generator = np.random.default_rng(0)
    covered = 0
    for _ in range(TRIALS):
        difficulty = generator.normal(size=images)
        scores, accuracy = simulate(generator, difficulty, 0.5, seeds, seed_std)
        baseline, baseline_accuracy = simulate(generator, difficulty, 0.35, seeds, seed_std)
        difference = paired_difference(scores, baseline)
        covered += difference["low"] <= accuracy - baseline_accuracy <= difference["high"]
    assert 0.93 <= covered / TRIALS <= 0.98


@pytest.mark.parametrize("images", [30, 300])
def test_with_one_seed_the_interval_covers_the_sampling_of_images(images):
    generator = np.random.default_rng(0)
    covered = 0
    for _ in range(TRIALS):
        difficulty = generator.normal(size=images)
        scores, accuracy = simulate(generator, difficulty, 0.5, 1, 0.0)
        baseline, baseline_accuracy = simulate(generator, difficulty, 0.2, 1, 0.0)
        difference = paired_difference(scores, baseline)
        covered += difference["low"] <= accuracy - baseline_accuracy <= difference["high"]
    assert 0.93 <= covered / TRIALS <= 0.99


@pytest.mark.parametrize(("images", "seed_std"), [(60, 0.02), (300, 0.07), (300, 0.3)])
def test_the_interval_of_a_grouped_row_covers_its_true_accuracy(images, seed_std):
    generator = np.random.default_rng(0)
    covered = 0
    for _ in range(TRIALS):
        scores, accuracy = simulate(generator, generator.normal(size=images), 0.5, 3, seed_std)
        by_seed = 100 * scores.mean(1)
        low, high = accuracy_interval(by_seed.mean(), images, by_seed.std(ddof=1), seeds=3)
        covered += low <= accuracy <= high
    assert 0.92 <= covered / TRIALS <= 0.985


def test_pairing_narrows_the_interval_when_errors_are_correlated():
    generator = np.random.default_rng(0)
    difficulty = generator.normal(size=500)
    scores, _ = simulate(generator, difficulty, 0.5, 5, 0.02)
    baseline, _ = simulate(generator, difficulty, 0.35, 5, 0.02)
    paired = paired_difference(scores, baseline)
    unpaired = stats.ttest_ind(100 * scores.mean(0), 100 * baseline.mean(0)).confidence_interval()
    assert paired["high"] - paired["low"] < 0.7 * (unpaired.high - unpaired.low)


def test_averaged_scores_of_single_seeds_get_the_paired_t_interval():
    scores, baseline = np.random.default_rng(0).random((2, 1, 40))
    expected = stats.ttest_rel(100 * scores[0], 100 * baseline[0]).confidence_interval()
    difference = paired_difference(scores, baseline)
    assert (difference["low"], difference["high"]) == pytest.approx(tuple(expected))


def test_agreement_on_a_few_images_is_not_certainty():
    difference = paired_difference(np.ones((1, 20)), np.ones((1, 20)))
    assert difference["mean"] == 0
    assert difference["high"] > 10


def test_one_seed_gets_the_wilson_interval():
    expected = stats.binomtest(31, 60).proportion_ci(method="wilson")
    assert accuracy_interval(100 * 31 / 60, 60) == pytest.approx((100 * expected.low, 100 * expected.high))


@pytest.mark.parametrize(
    ("matrix", "expected"),
    [
        pytest.param([[95, 0], [5, 0]], True, id="always the majority class"),
        pytest.param([[28, 22], [24, 26]], True, id="a coin"),
        pytest.param([[85, 10], [0, 5]], False, id="below the majority's share, but informative"),
        pytest.param([[35, 15], [15, 35]], False, id="weak"),
    ],
)
def test_chance_is_judged_against_the_class_frequencies(matrix, expected):
    confusion = {name: dict(zip("ab", row, strict=True)) for name, row in zip("ab", matrix, strict=True)}
    assert is_at_chance({"images": 100, "clean": np.trace(matrix), "confusion": confusion}) is expected
