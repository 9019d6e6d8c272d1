from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same, error_of, linf

import linf_plugins
from linf_plugins import plot
from linf_plugins.evaluation import EvalConfig, Evaluation
from linf_plugins.loading import open_model
from linf_plugins.report.curves import NOISE_RMS, Series, band_noise, radius_curves
from linf_plugins.report.images import attention, spectrum
from linf_plugins.runs import Run


def evaluation_of(run):
    loaded = open_model(run)
    loaded.model.eval()
    return Evaluation.bind(loaded, config=EvalConfig(workers=0))


def shown_image(axes, channels=1):
    return torch.tensor(axes.images[0].get_array().data).permute(2, 0, 1)[None, :channels]


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].texts]


@pytest.mark.parametrize("figure", ["radius", "examples", "training", "pyramid", "attention", "fourier", "noise"])
def test_every_figure_is_written(figure, distance_run, vit_run):
    models = {"radius": [distance_run], "examples": [distance_run], "pyramid": [vit_run], "attention": [vit_run]}
    assert linf("plot", figure, *models.get(figure, [distance_run, vit_run]), "--limit 4") == 0
    assert Path(f"{figure}.png").read_bytes().startswith(b"\x89PNG")


def test_the_extension_chooses_the_format(distance_run):
    assert linf("plot training", distance_run, "-o f.svg f.PDF") == 0
    assert Path("f.svg").read_bytes().startswith(b"<?xml")
    assert Path("f.PDF").read_bytes().startswith(b"%PDF")


def test_unsuitable_requests_are_refused(distance_run, vit_run, capsys):
    assert "no certificates" in error_of(capsys, "plot radius", vit_run)
    assert "VisionTransformer" in error_of(capsys, "plot attention", distance_run)
    assert "png, svg, pdf" in error_of(capsys, "plot noise", vit_run, "-o f.gif")
    assert "only to the radius and examples" in error_of(capsys, "plot noise", vit_run, "--attacks pgd")
    assert "its own budget" in error_of(capsys, "plot radius", distance_run, "--attacks pyramid")


def test_the_radius_curve_passes_through_the_measured_accuracies(distance_run):
    results = Run(distance_run).results()
    (curve, _) = plot("radius", distance_run, attacks=["none"]).axes[0].lines
    one_image = 100 / results["images"]
    expected = [results["clean"], results["certified"]]
    assert np.interp([0, 0.1], *curve.get_data()) == pytest.approx(expected, abs=1.01 * one_image)


def test_the_attacked_points_are_dense_and_never_below_the_certified_curve(distance_run):
    certified, attacked, _ = plot("radius", distance_run, limit=12, attacks=["pgd"], pgd_steps=3).axes[0].lines
    radii, lower = certified.get_data()
    attacked_radii, upper = attacked.get_data()
    assert len(attacked_radii) > 40
    assert upper[-1] < upper[0] == lower[0]
    assert (upper >= lower[np.searchsorted(radii, attacked_radii)] - 1e-9).all()


def test_the_page_shows_the_attacks_that_the_table_reports(distance_run):
    evaluation = evaluation_of(distance_run)
    _, attacked, _ = radius_curves([Series("net", [evaluation])], [0.2], sweep_attacks=False).axes[0].lines
    assert attacked.get_xydata().tolist() == [[0.2, pytest.approx(evaluation.results(0.2)["worst_case"])]]


def test_each_radius_has_a_labelled_line(distance_run):
    (axes,) = plot("radius", distance_run, eps=[8 / 255, 0.2], attacks=["none"]).axes
    assert [(text.get_text(), text.xy[0]) for text in axes.texts] == [("ε = 8/255", 8 / 255), ("ε = 0.2", 0.2)]


def test_seeds_are_averaged_and_labelled(seed_runs):
    figure = plot("training", seed_runs, group_seeds=True, labels=["_Ours", "Slower"])
    assert legend_of(figure) == ["_Ours: mean and range of 3 seeds", "Slower"]
    losses = [[row["train_loss"] for row in Run(run).summary()] for run in seed_runs[:3]]
    assert figure.axes[0].lines[0].get_ydata() == pytest.approx(np.mean(losses, axis=0))


def test_the_labels_of_the_training_figure_do_not_collide(seed_runs):
    figure = plot("training", seed_runs, labels=[f"a rather long name for run number {n}" * 2 for n in range(4)])
    figure.draw_without_rendering()
    boxes = [artist.get_tightbbox() for artist in (*figure.axes, *figure.legends)]
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


def test_the_training_figure_shows_the_epochs_at_infinity(distance_run):
    axes = plot("training", distance_run).axes[2]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["5", "10", "20", "50", "100", "∞"]
    epochs, heights = map(np.array, axes.lines[0].get_data())
    exact = [row["epoch"] for row in Run(distance_run).summary() if row["p"] == np.inf]
    assert exact
    assert list(epochs[heights == axes.get_yticks()[-1]]) == exact


@torch.no_grad()
def test_attention_is_that_of_the_class_token(vit_run):
    evaluation = evaluation_of(vit_run)
    vit = evaluation.loaded.model
    images, _ = evaluation.first(2)
    captured = []
    with vit.blocks[-1].attn.qkv.register_forward_hook(lambda _layer, _inputs, output: captured.append(output)):
        evaluation.model(images)
    query, key, _ = captured[0].unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    expected = (query @ key.mT / 8**0.5).softmax(-1).mean(1)[:, 0, 1:].reshape(2, 2, 2)
    assert_same(attention(evaluation, images), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("low_pass", [True, False])
def test_noise_has_the_stated_power_and_band(low_pass):
    noise = band_noise(torch.zeros(2, 3, 16, 16), 0.25, low_pass, torch.Generator().manual_seed(0))
    amplitudes = spectrum(noise)
    assert noise.square().mean().sqrt() == pytest.approx(NOISE_RMS)
    assert amplitudes[:, 6:11, 6:11].sum() / amplitudes.sum() == pytest.approx(float(low_pass), abs=1e-4)


def test_the_pyramid_figure_shows_the_prediction_of_each_image(vit_run):
    evaluation = evaluation_of(vit_run)
    rows = np.reshape(plot("pyramid", vit_run).axes, (3, -1))
    for axes in rows[:, [0, -1]].flat:
        prediction = evaluation.model(shown_image(axes, evaluation.loaded.description.input_size[0])).argmax()
        assert axes.get_xlabel().endswith(f"class {int(prediction)}")


def test_the_examples_show_each_prediction_and_radius(distance_run):
    top, bottom = np.reshape(plot("examples", distance_run, eps=0.15).axes, (2, -1))
    model = evaluation_of(distance_run).model
    for before, after in zip(top, bottom, strict=True):
        image = shown_image(before)
        radius = int(1000 * float(linf_plugins.certified_radius(model, image))) / 1000  # rounded down
        assert before.get_xlabel().endswith(f"class {int(model(image).argmax())}\nradius {radius:.3f}")
        if before.get_xlabel().startswith("✓"):
            adversarial = shown_image(after)
            assert after.get_xlabel().endswith(f"class {int(model(adversarial).argmax())}")
            assert 0 < (adversarial - image).abs().max() < 0.1501
    assert {"✓", "✗"} <= {axes.get_xlabel()[:1] for axes in bottom}


def test_examples_without_attacks_are_not_called_attacked(distance_run):
    figure = plot("examples", distance_run, attacks=["none"])
    assert figure.axes[0].get_gridspec().nrows == 1
    assert [axes.get_ylabel() for axes in figure.axes if axes.get_ylabel()] == ["image"]


@pytest.mark.slow
def test_examples_come_from_the_attack_that_was_asked_for(distance_run):
    figures = [plot("examples", distance_run, eps=0.4, limit=3, attacks=[name]) for name in ("autoattack", "pgd")]
    assert figures[0].get_suptitle().endswith("under AutoAttack")
    autoattack, pgd = (torch.cat([shown_image(axes) for axes in figure.axes if axes.images]) for figure in figures)
    assert not torch.equal(autoattack, pgd)
