import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import assert_same, error_of, linf, scrambled, toy_tensors, write_folders
from safetensors.torch import load_file, save_file
from torch import nn

import linf_plugins
from linf_plugins.certification import Interval, propagate
from linf_plugins.layers import DistanceHead, Ensemble, SparseDistance, recompute_means
from linf_plugins.models.description import get_description

EPS = 0.002


@torch.no_grad()
def net(name="linf_dist_mini", **kwargs):
    """Return a random net that is centred on the toy images, since otherwise a few terms would always win."""
    model = scrambled(name, **{"img_size": 8, "width": 48, **kwargs})
    images = toy_tensors(70)[0]
    for weight in model.parameters():
        weight *= 0.3
    recompute_means(model, [images])
    model.head.bias += model(images).mean(0) * (1 if isinstance(model.head, DistanceHead) else -1)
    return model


def count_terms(model):
    return sum(len(layer.indices) for layer in model.modules() if isinstance(layer, SparseDistance))


def prune_on_all(model, images, **kwargs):
    """Prune with a stored validation split, so that no training image is held out."""
    labels = np.arange(len(images)) % 3
    np.savez("data.npz", x_train=images.numpy(), y_train=labels, x_test=images[:3].numpy() / 2, y_test=labels[:3])
    return linf_plugins.prune(model, "data.npz", **{"eps": EPS, **kwargs})


MODELS = {
    "plain": net,
    "one layer": lambda: net(depth=1),
    "no centring": lambda: net(centring="none"),
    "hybrid": lambda: net("linf_dist_hybrid_tiny", head_width=8),
    "stems": lambda: net(stem="pooled", downsample=2),
    "median": lambda: Ensemble([net(), net(depth=2), net(stem="pooled"), net(width=20)], median=True).eval(),
    "mixed mean": lambda: Ensemble([net(), net("linf_dist_hybrid_tiny", head_width=8)]).eval(),
}


@pytest.mark.parametrize("kind", MODELS)
def test_training_images_keep_their_predictions_and_certificates(kind):
    model = MODELS[kind]()
    images = toy_tensors(70)[0]
    pruned = prune_on_all(model, images, output="small")

    before = linf_plugins.certify(model, images, eps=EPS)
    after = linf_plugins.certify(pruned, images, eps=EPS)
    assert before.certified.any()
    assert len(before.prediction.unique()) > 1
    assert_same(after.prediction, before.prediction)
    assert after.certified[before.certified].all()
    weights = sum(weight.numel() for weight in model.parameters())
    assert count_terms(pruned) < weights

    unseen = torch.rand(9, 1, 8, 8)
    assert_same(timm.create_model("local-dir:small", pretrained=True).eval()(unseen), pruned(unseen))


def test_no_bound_on_a_training_margin_gets_worse_in_further_rounds():
    model = net()
    images = toy_tensors(70)[0]
    prediction = model(images).argmax(1, keepdim=True)

    def margins(network):
        lower, upper = propagate(network, Interval.around(images, 0.05))
        return (lower.gather(1, prediction) - upper).scatter(1, prediction, 0)

    once = prune_on_all(model, images, eps=0.05, rounds=1)
    often = prune_on_all(model, images, eps=0.05, rounds=4)
    again = prune_on_all(often, images, eps=0.05)
    assert count_terms(again) <= count_terms(often) < count_terms(once)
    for pruned in (once, often, again):
        assert (margins(pruned) >= margins(model) - 1e-5).all()


def test_the_source_and_the_random_state_are_left_alone():
    model = net().train()
    weights = {key: value.clone() for key, value in model.state_dict().items()}
    state = torch.get_rng_state()
    prune_on_all(model, toy_tensors(30)[0], half=True)
    assert model.training
    assert_same(dict(model.state_dict()), weights)
    assert_same(torch.get_rng_state(), state)


def test_half_precision_files_hold_exactly_the_returned_net():
    pruned = prune_on_all(net(), toy_tensors(30)[0], half=True, output="small")
    stored = load_file("small/model.safetensors")
    assert stored["blocks.0.0.weight"].dtype == torch.float16
    assert stored["blocks.0.0.indices"].dtype == torch.int16
    assert_same(list(linf_plugins.load_model("small").parameters()), list(pruned.parameters()))


def test_half_precision_also_rounds_the_mlp_of_a_hybrid():
    hybrid = net("linf_dist_hybrid_tiny")
    pruned = prune_on_all(hybrid, toy_tensors(30)[0], half=True)
    assert_same(pruned.head.weight, hybrid.head.weight.half().float())
    assert not torch.equal(pruned.head.weight, hybrid.head.weight)


@pytest.mark.slow
def test_tabular_input_keeps_its_domain():
    rows = 5 * torch.randn(60, 6)
    data = rows, (rows[:, 0] > 0).long()
    run = linf_plugins.train(None, data, domain=None, eps=0.5, epochs=2, model_kwargs={"width": 12}, attacks=[])
    pruned = linf_plugins.prune(run.folder, data)
    assert get_description(pruned).domain is None
    assert (pruned(rows).argmax(1) == run.model(rows).argmax(1)).float().mean() > 0.9


@pytest.fixture(scope="module")
def pruned_run(distance_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pruned") / "small"
    assert linf("prune", distance_run, "--output", folder) == 0
    return folder


def test_a_pruned_run_keeps_its_description_and_accuracy(distance_run, pruned_run, small_data):
    descriptions = [get_description(linf_plugins.load_model(folder)) for folder in (distance_run, pruned_run)]
    assert descriptions[0].training_data
    assert descriptions[1] == descriptions[0]
    before = json.loads((distance_run / "results.json").read_text())
    after = linf_plugins.evaluate(pruned_run, small_data, audit=True, pgd_steps=5, attacks=["pgd"])
    assert after["certified"] == pytest.approx(before["certified"], abs=7)


def test_images_that_were_pruned_on_are_never_scored_as_held_out(distance_run):
    fresh = toy_tensors(100, seed=5)
    assert linf_plugins.evaluate(distance_run, fresh, attacks=[])["images"] == 100
    pruned = linf_plugins.prune(distance_run, fresh)
    assert linf_plugins.evaluate(pruned, fresh, attacks=[])["images"] < 20


@pytest.mark.slow
def test_a_runs_holdout_stays_held_out_when_its_data_is_named_again():
    data = toy_tensors(100)
    run = linf_plugins.train(None, data, holdout=0.4, epochs=1, model_kwargs={"width": 8}, attacks=[])
    pruned = linf_plugins.prune(run.folder, data)
    results = linf_plugins.evaluate(pruned, data, attacks=[], check_class_order=False)
    assert results["images"] == run.results["images"]


@pytest.mark.slow
def test_a_tables_holdout_stays_held_out_when_its_columns_are_reordered():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame(torch.rand(200, 3).numpy(), columns=["a", "b", "c"])
    table["label"] = (table["a"] > 0.5).astype(int)
    run = linf_plugins.train(None, table, epochs=1, eps=0.01, model_kwargs={"width": 8}, attacks=[])
    reordered = table[["c", "label", "a", "b"]]
    pruned = linf_plugins.prune(run.folder, reordered)
    results = linf_plugins.evaluate(pruned, reordered, attacks=[], check_class_order=False)
    assert results["images"] == run.results["images"]
    assert linf_plugins.export(pruned, "net.onnx")["feature_names"] == ["a", "b", "c"]


@pytest.mark.slow
def test_a_runs_class_map_applies_when_its_folder_is_named_again():
    folder = write_folders(Path("images"), count=90)
    Path("map.txt").write_text("cat\nant\n")
    run = linf_plugins.train(None, folder, class_map="map.txt", epochs=1, model_kwargs={"width": 8}, attacks=[])
    assert_same(linf_plugins.prune(run.folder, folder).state_dict(), linf_plugins.prune(run.folder).state_dict())


def test_the_relaxed_attack_breaks_only_uncertified_images(pruned_run):
    model = linf_plugins.load_model(pruned_run)
    images, labels = toy_tensors(60, seed=3)
    for eps in (0.05, 0.5):
        adversarial = linf_plugins.RelaxedPGD(model, eps=eps, steps=10)(images, labels)
        survives = model(adversarial).argmax(1) == labels
        assert survives[linf_plugins.certify(model, images, labels, eps).certified].all()
    assert not survives.any()


def test_pruned_and_dense_nets_form_a_median(pruned_run, distance_run, small_data):
    median = linf_plugins.ensemble([pruned_run, distance_run, pruned_run], "median", median=True, data=small_data)
    images = toy_tensors(20, seed=3)[0]
    assert_same(linf_plugins.load_model("median")(images), median(images))
    assert_same(median(images).argmax(1), linf_plugins.load_model(pruned_run)(images).argmax(1))


def test_a_file_with_a_damaged_index_is_refused(pruned_run, small_data, capsys):
    Path("damaged").mkdir()
    Path("damaged/config.json").write_bytes((pruned_run / "config.json").read_bytes())
    stored = load_file(pruned_run / "model.safetensors")
    stored["blocks.0.0.indices"][-1] = 64
    save_file(stored, "damaged/model.safetensors")
    assert "outside its 64 inputs" in error_of(capsys, "eval damaged --data-dir", small_data)
    with pytest.raises(linf_plugins.UsageError, match="outside its 64 inputs"):
        timm.create_model("local-dir:damaged", pretrained=True)


def with_an_extra_layer():
    model = net()
    model.blocks[0].append(nn.ReLU())
    return model


@pytest.mark.parametrize(
    "create",
    [
        lambda: net("linf_sortnet_tiny"),
        lambda: net("relu_mlp_tiny"),
        lambda: net("linf_dist_conv_tiny", width=4, head_width=4),
        lambda: net(centring="batch-norm"),
        with_an_extra_layer,
    ],
)
def test_other_models_are_refused(create):
    with pytest.raises(linf_plugins.UsageError, match="only the fully connected"):
        linf_plugins.prune(create(), toy_tensors(30), eps=0.1)


def test_mistakes_are_refused_before_any_work(distance_run, capsys):
    assert "overwritten" in error_of(capsys, "prune", distance_run, "--output", distance_run)
    assert "rounds" in error_of(capsys, "prune", distance_run, "--output small --rounds 0")
    assert "pixel units" in error_of(capsys, "prune", distance_run, "--output small --eps 8")
    assert "give --data-dir" in error_of(capsys, "prune linf_dist_mini.e03_mnist --output small")
    assert not Path("small").exists()
