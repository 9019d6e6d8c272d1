from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same, error_of, linf

import linf_plugins
from linf_plugins.evaluation import EvalConfig, Evaluator
from linf_plugins.loading import open_model
from linf_plugins.report import figures
from linf_plugins.report.figures.attention import attention
from linf_plugins.report.figures.frequency import NOISE_RMS, band_noise, spectrum
from linf_plugins.report.figures.levels import examples


def sample(run):
    return figures.Sample.of(Evaluator(EvalConfig(workers=0)), open_model(run))


@pytest.mark.parametrize("figure", ["radius", "examples", "training", "pyramid", "attention", "fourier", "noise"])
def test_every_figure_in_every_format(figure, distance_run, vit_run):
    models = {"radius": [distance_run], "examples": [distance_run], "pyramid": [vit_run], "attention": [vit_run]}.get(
        figure, [distance_run, vit_run]
    )
    assert linf("plot", figure, *models, "--limit 8 -o f.png f.svg f.PDF") == 0
    assert [Path(name).read_bytes()[:4] for name in ("f.png", "f.svg", "f.PDF")] == [b"\x89PNG", b"<?xm", b"%PDF"]


def test_unsuitable_requests_are_named(distance_run, vit_run, capsys):
    assert "no certificates" in error_of(capsys, "plot radius", vit_run)
    assert "VisionTransformer" in error_of(capsys, "plot attention", distance_run)
    assert "png, svg, pdf" in error_of(capsys, "plot noise", vit_run, "-o f.gif")


def test_the_radius_curve_passes_through_the_measured_accuracies(distance_run):
    shown = sample(distance_run)
    results, curve = shown.loaded.run.results(), figures.radius_curves([shown], [0.1]).axes[0].lines[0].get_data()
    assert np.interp([0, 0.1], *curve) == pytest.approx([results["clean"], results["certified"]], abs=2.3)  # one image


@torch.no_grad()
def test_attention_is_the_class_tokens(vit_run):
    shown = sample(vit_run)
    vit, (images, _) = shown.loaded.model, shown.first(2)
    tokens = vit.blocks[0].norm1(vit._pos_embed(vit.patch_embed(shown.model.module.normalize(images))))
    query, key, _ = vit.blocks[0].attn.qkv(tokens).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    expected = (query @ key.mT / 8**0.5).softmax(-1).mean(1)[:, 0, 1:].reshape(2, 2, 2)
    assert_same(attention(shown, images), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("low_pass", [True, False])
def test_noise_has_its_power_and_its_band(low_pass):
    noise = band_noise(torch.zeros(2, 3, 16, 16), 0.25, low_pass, torch.Generator().manual_seed(0))
    heat = spectrum(noise)
    assert noise.square().mean().sqrt() == pytest.approx(NOISE_RMS)
    assert heat[:, 6:11, 6:11].sum() / heat.sum() == pytest.approx(float(low_pass), abs=1e-4)


def test_each_radius_has_a_labelled_line(distance_run):
    (axes,) = linf_plugins.plot("radius", distance_run, eps=[8 / 255, 0.2]).axes
    assert [(text.get_text(), text.xy[0]) for text in axes.texts] == [("ε = 8/255", 8 / 255), ("ε = 0.2", 0.2)]


def test_the_training_figure_shows_the_epochs_at_infinity(distance_run):
    axes = linf_plugins.plot("training", distance_run).axes[2]
    *finite, infinity = (label.get_text() for label in axes.get_yticklabels())
    assert infinity == "∞" and finite == ["5", "10", "20", "50", "100"]
    epochs, heights = axes.lines[0].get_data()
    exact = [row["epoch"] for row in sample(distance_run).loaded.history if row["p"] == np.inf]
    assert exact and list(np.array(epochs)[np.array(heights) == axes.get_yticks()[-1]]) == exact


def test_the_pyramid_figure_shows_both_predictions(vit_run):
    shown = sample(vit_run)
    images, labels = examples(shown)
    rows = np.reshape(figures.pyramid_levels(shown).axes, (3, -1))
    for column, inputs in ((0, images), (-1, shown.pyramid()(images, labels))):
        guesses = shown.model(inputs).argmax(1)
        expected = [
            f"{'✓' if guess == label else '✗'} class {guess}" for guess, label in zip(guesses, labels, strict=True)
        ]
        assert [axes.get_xlabel().partition(",")[0] for axes in rows[:, column]] == expected


def test_the_attacks_curve_never_passes_below_the_certified_one(distance_run):
    certified, attacked, _ = linf_plugins.plot("radius", distance_run).axes[0].lines
    (radii, lower), (attacked_at, upper) = map(np.array, certified.get_data()), map(np.array, attacked.get_data())
    assert attacked.get_drawstyle() == "steps-post" and upper[-1] < upper[0] == lower[0]
    assert (upper[np.searchsorted(attacked_at, radii, "right") - 1] >= lower - 1e-4).all()


def test_the_examples_show_each_prediction_and_radius(distance_run):
    top, bottom = np.reshape(linf_plugins.plot("examples", distance_run, eps=0.15).axes, (2, -1))
    model = sample(distance_run).model
    for before, after in zip(top, bottom, strict=True):
        image, twin = (torch.tensor(axes.images[0].get_array().data[None, None, ..., 0]) for axes in (before, after))
        radius = float(linf_plugins.certified_radius(model, image))
        assert before.get_xlabel().endswith(f"class {int(model(image).argmax())}\nradius {radius:.3f}")
        assert after.get_xlabel().endswith(f"class {int(model(twin).argmax())}") and (twin - image).abs().max() < 0.1501
    assert {axes.get_xlabel()[0] for axes in bottom} == {"✓", "✗"}
