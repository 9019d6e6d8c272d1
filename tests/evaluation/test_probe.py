"""The probe, on models that keep an ordinary model's predictions but would mislead an evaluation."""

import copy
from dataclasses import replace

import pytest
import timm
import torch
from helpers import toy_tensors
from torch import nn

import linf_plugins
from linf_plugins import UsageError, evaluate
from linf_plugins.evaluation import ATTACKS
from linf_plugins.layers import Dense

TEST = toy_tensors(60, seed=1)
EPS = 0.145


class Changed(nn.Module):
    def __init__(self, net, before=lambda x: x, after=lambda logits: logits):
        super().__init__()
        self.net, self.before, self.after = net, before, after

    def forward(self, x):
        return self.after(self.net(self.before(x)))


class WithoutGradients(Changed):
    @torch.no_grad()
    def forward(self, x):
        return self.net(x)


@pytest.fixture(scope="module")
def ordinary():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 3))
    optimizer, (images, labels) = torch.optim.Adam(net.parameters(), 0.01), toy_tensors()
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()
    return net.eval()


@pytest.fixture(scope="module")
def truth(ordinary):
    results = evaluate(ordinary, TEST, eps=EPS)
    assert results["clean"] == 100
    assert 10 < results["worst_case"] < 60
    assert "square" not in results  # it costs nothing where the gradients serve
    return results["worst_case"]


@pytest.mark.parametrize(
    "disguise",
    [
        lambda net: Changed(net, before=lambda x: (255 * x).round() / 255),
        lambda net: Changed(net, before=lambda x: x + 0.002 * torch.sin(1e5 * x)),
        lambda net: Changed(net, before=lambda x: torch.from_numpy(x.detach().numpy())),
        WithoutGradients,
    ],
    ids=["rounding", "rough", "through numpy", "no_grad"],
)
def test_useless_gradients_bring_an_attack_that_needs_none(disguise, ordinary, truth):
    results = evaluate(disguise(ordinary), TEST, eps=EPS)
    assert results["gradients_mislead"]
    assert abs(results["worst_case"] - truth) < 10 < results["pgd"] - truth


def on_last_rows(change):
    return lambda x: torch.cat([x[..., :5, :], change(x[..., 5:, :])], 2)


@pytest.mark.parametrize(
    "hide",
    [
        on_last_rows(lambda x: (255 * x).round() / 255),
        on_last_rows(torch.detach),
        lambda x: x.where(x > 0.4, x.detach()),
    ],
    ids=["rounded rows", "detached rows", "detached dark pixels"],
)
def test_inputs_without_a_gradient_are_searched(hide, ordinary, truth, monkeypatch):
    monkeypatch.setitem(ATTACKS, "square", replace(ATTACKS["square"], run=lambda model, images, *_: images))  # is slow
    results = evaluate(Changed(ordinary, before=hide), TEST, eps=EPS)
    assert results["gradients_mislead"]
    assert abs(results["worst_case"] - truth) < 4 < results["pgd"] - truth


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3)],
        lambda: [nn.Conv2d(1, 2, 3, 2), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(2, 3)],
        lambda: [Changed(nn.Flatten(), before=lambda x: (x - 0.5).relu()), nn.Linear(64, 3)],
        lambda: [Changed(timm.create_model("linf_dist_tiny", img_size=8, width=32, num_classes=3))],
    ],
    ids=["max pooling", "global max pooling", "relu", "distance layers"],
)
@pytest.mark.filterwarnings("ignore:cannot certify")
def test_gradients_that_are_sparse_by_nature_need_no_search(layers):
    torch.manual_seed(0)
    model = nn.Sequential(*layers()).eval()
    wrong_labels = (model(TEST[0]).argmax(1) + 1) % 3  # leaves nothing to attack after the probe
    assert "search" not in evaluate(model, (TEST[0], wrong_labels), eps=EPS, check_class_order=False)


@pytest.mark.parametrize("attack", ["pgd", "relaxed", "pyramid"])
@pytest.mark.parametrize("identity", [lambda x: x.sqrt() ** 2, lambda x: 1 - (1 - x).sqrt() ** 2], ids=["0", "1"])
def test_nan_gradients_at_black_and_white_pixels_do_not_weaken_an_attack(attack, identity, ordinary):
    torch.manual_seed(0)
    net = timm.create_model("linf_dist_tiny", img_size=8, width=32).eval() if attack == "relaxed" else ordinary
    images = TEST[0].round()
    labels = net(images).argmax(1)

    def mean_change(model):
        torch.manual_seed(0)
        return (ATTACKS[attack].run(model, images, labels, 0.02) - images).abs().mean().item()

    assert mean_change(Changed(net, before=identity)) == pytest.approx(mean_change(net), rel=0.1)


@pytest.mark.parametrize("scale", [1e-3, 100, 1e6])
def test_the_scale_of_the_logits_does_not_matter(scale, ordinary, truth):
    assert evaluate(Changed(ordinary, after=lambda logits: scale * logits), TEST, eps=EPS)["worst_case"] == truth


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_are_evaluated(dtype, ordinary, truth):
    assert abs(evaluate(copy.deepcopy(ordinary).to(dtype), TEST, eps=EPS)["worst_case"] - truth) < 6


def test_a_random_model_is_refused_also_before_training(ordinary):
    noisy = Changed(copy.deepcopy(ordinary), before=lambda x: x + 0.1 * torch.randn_like(x))
    for call in (evaluate, linf_plugins.train):
        with pytest.raises(UsageError, match="differ between calls"):
            call(noisy, TEST)


def test_the_probe_does_not_depend_on_the_batch_size(ordinary, truth, monkeypatch):
    """PGD breaks the first image from its random start, so that image alone shows no problem."""
    images, labels = TEST
    steps = torch.linspace(0, 1, 200).reshape(-1, 1, 1, 1)
    path = images[0].lerp(images[1], steps)
    nearest = path[ordinary(path).argmax(1) == labels[0]][-1]
    data = torch.cat([nearest[None], images[1:12]]), labels[:12]
    rounding = Changed(ordinary, before=lambda x: (255 * x).round() / 255)
    # Square would take 5,000 queries for each image, so a stand-in attacks the model without its rounding.
    pgd = ATTACKS["pgd"]
    monkeypatch.setitem(
        ATTACKS, "square", replace(pgd, run=lambda _, *args: pgd.run(ordinary, *args), by_default=False)
    )
    one_by_one, together = (evaluate(rounding, data, eps=EPS, batch_size=size) for size in (1, 12))
    assert one_by_one["gradients_mislead"]
    assert one_by_one["worst_case"] == together["worst_case"] < together["pgd"]


@pytest.mark.parametrize("attacks", [None, ["square"]])
@pytest.mark.parametrize(
    "saturate",
    [
        lambda logits: logits.softmax(1),
        lambda logits: (100 * logits).softmax(1),
        lambda logits: nn.functional.one_hot(logits.argmax(1), 3).float(),
        lambda logits: 10 * nn.functional.one_hot(logits.argmax(1), 3).float() - 2,
        lambda logits: (100 * (logits - logits.mean(1, keepdim=True) - 2)).tanh(),
    ],
    ids=["softmax", "saturated softmax", "one-hot", "scaled one-hot", "tanh"],
)
def test_saturated_outputs_are_refused_under_attack(saturate, attacks, ordinary):
    model = Changed(ordinary, after=saturate)
    with pytest.raises(UsageError, match="return the logits instead"):
        evaluate(model, TEST, eps=EPS / 2, attacks=attacks)
    assert evaluate(model, TEST, eps=EPS, attacks=[])["clean"] == 100


@pytest.mark.parametrize(
    "limit",
    [
        lambda logits: (logits - 1).relu(),
        lambda logits: logits.clamp(-3, 3),
        lambda logits: logits.clamp(-3, 3) + torch.tensor([0.0, 0.1, 0.2]),
        lambda logits: torch.fake_quantize_per_tensor_affine(logits, 0.025, 128, 0, 255),
    ],
    ids=["relu", "clamp", "clamp by class", "quantised"],
)
def test_logits_that_are_pinned_at_a_limit_are_refused_under_attack(limit, ordinary):
    with pytest.raises(UsageError, match="return the logits instead"):
        evaluate(Changed(ordinary, after=limit), TEST, eps=EPS)


@pytest.mark.parametrize(
    "change",
    [
        lambda logits: logits.log_softmax(1),
        lambda logits: (100 * logits).log_softmax(1),
        lambda logits: nn.functional.pad(logits, (0, 2), value=-1e4),
        lambda logits: logits.clamp(-100, 100),
    ],
    ids=["log-probabilities", "confident log-probabilities", "masked classes", "unused clamp"],
)
def test_outputs_that_keep_the_margin_are_logits(change, ordinary, truth):
    assert evaluate(Changed(ordinary, after=change), TEST, eps=EPS)["worst_case"] == truth


@pytest.mark.parametrize(
    "activation",
    [
        lambda logits: nn.functional.leaky_relu(logits - 2),
        lambda logits: nn.functional.softplus(logits, beta=3),
        lambda logits: torch.maximum(logits - 2, 0.01 * (logits - 2)).log_softmax(1),
    ],
    ids=["leaky relu", "softplus", "by hand"],
)
def test_an_activation_on_the_logits_does_not_weaken_the_attack(activation, ordinary, truth):
    assert evaluate(Changed(ordinary, after=activation), TEST, eps=EPS)["pgd"] <= truth


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("slope", [200, 400, 800])
def test_features_that_are_stranded_in_a_flat_region_are_moved(slope, seed, monkeypatch):
    monkeypatch.setitem(ATTACKS, "square", replace(ATTACKS["square"], run=lambda model, images, *_: images))  # is slow
    torch.manual_seed(seed)
    layer = nn.Linear(64, 1, bias=False)
    model = Changed(nn.Sequential(nn.Flatten(), layer), before=lambda x: (slope * (x - 0.5)).sigmoid() - 0.5)
    labels = torch.arange(100) % 2
    towards_label = (2 * labels - 1).reshape(-1, 1, 1, 1) * layer.weight.detach().sign().reshape(1, 8, 8)
    images = (0.5 + 0.07 * towards_label + 0.12 * torch.randn(100, 1, 8, 8)).clamp(0, 1)
    worst = (images - 0.06 * towards_label).clamp(0, 1)  # exact, because the model is monotonic in each pixel
    exact = int(((model(worst)[:, 0] > 0) == labels).sum())
    results = evaluate(model, (images, labels), eps=0.06, seed=seed)
    assert results["worst_case"] == pytest.approx(exact, abs=1)


def test_a_flat_model_that_is_not_saturated_is_evaluated(ordinary):
    quantised = Changed(ordinary, before=lambda x: (255 * x).round() / 255)
    assert evaluate(quantised, (TEST[0][:6], TEST[1][:6]), eps=0.4 / 255)["worst_case"] == 100


def test_a_binary_model_must_return_a_logit_and_not_a_probability(ordinary):
    data = TEST[0], (TEST[1] == 1).long()

    def logit(logits):
        return logits[:, 1] - logits[:, [0, 2]].amax(1)

    assert evaluate(Changed(ordinary, after=logit), data)["clean"] == 100
    with pytest.raises(UsageError, match="remove the final sigmoid"):
        evaluate(Changed(ordinary, after=lambda logits: logit(logits).sigmoid()), data)
    small_logits = Changed(ordinary, after=lambda logits: 0.5 + 0.01 * logit(logits))
    assert evaluate(small_logits, data)["clean"] == pytest.approx(100 / 3)


@pytest.mark.parametrize("batch_size", [1, 3, 11])
@pytest.mark.parametrize("outputs", [1, 2, 3])
def test_squeezed_logits_give_the_same_figures(outputs, batch_size, ordinary):
    data = TEST[0][:12], TEST[1][:12].clamp_max(max(outputs - 1, 1))
    plain = Changed(ordinary, after=lambda logits: logits[:, :outputs])
    settings = {"eps": 0.05, "batch_size": batch_size, "pgd_steps": 3}
    expected = evaluate(plain, data, **settings)
    results = evaluate(Changed(plain, after=torch.squeeze), data, **settings)
    for key in ("classes", "clean", "worst_case"):
        assert results[key] == expected[key]


def test_a_single_logit_from_certifiable_layers_scores_class_1():
    layer = Dense(1, 1)
    layer.weight.data.fill_(1)
    layer.bias.data.fill_(-0.5)
    assert evaluate(layer, (torch.tensor([[0.2], [0.7], [0.9]]), [0, 1, 1]))["clean"] == 100


@pytest.mark.parametrize("batch_size", [1, 60])
def test_batch_statistics_are_refused(batch_size, ordinary):
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1, track_running_stats=False), ordinary)
    with pytest.raises(UsageError, match="track_running_stats=True"):
        evaluate(model, TEST, batch_size=batch_size)


def test_a_stream_that_can_be_read_once_loses_no_images_to_the_probe(ordinary, truth):
    stream = zip(TEST[0].split(7), TEST[1].split(7), strict=True)
    results = evaluate(ordinary, stream, eps=EPS)
    assert (results["images"], results["worst_case"]) == (60, truth)


def test_train_runs_the_attacks_that_eval_runs(distance_run, capsys):
    measures = ("worst_case", "clean", "pgd", "relaxed", "certified")
    trained, evaluated = linf_plugins.train(resume=distance_run).results, evaluate(distance_run)
    assert [trained[key] for key in measures] == [evaluated[key] for key in measures]
    for words in (["train", "--resume"], ["eval"]):
        assert linf_plugins.main([*words, str(distance_run)]) == 0
        assert capsys.readouterr().out.splitlines()[3].startswith("worst case")
