import pytest
import timm
import torch
from helpers import settings_of
from timm.data import rand_augment_transform

from linf_plugins.training.preparation import build_model, build_stepper
from linf_plugins.training.schedules import learning_rates
from linf_plugins.training.settings import complete_method, preset_names, resolve


@pytest.mark.parametrize("name", preset_names())
@pytest.mark.filterwarnings("ignore:.*random VQ encoder")
def test_every_preset_builds(name):
    settings = resolve(name, {"num_classes": 10, "pretrained": False})
    with torch.device("meta"):
        loaded = build_model(settings)
    assert loaded.model.num_classes == 10
    assert timm.is_model(settings.config.model)
    assert settings.config.input_size in (None, list(loaded.description.input_size))


def test_the_papers_numbers():
    cifar, tiny, vit = (settings_of(name) for name in ("cifar10", "tiny-imagenet-hybrid", "pyramid-vit-b16"))
    assert (cifar.model_kwargs, cifar.eps, cifar.train_eps, cifar.epochs) == (
        {"depth": 6, "diagonal": -10},
        8 / 255,
        0.1568,
        800,
    )
    assert (cifar.relaxation, cifar.relaxed_fraction, cifar.exact_fraction, cifar.opt_eps) == (
        "lp",
        1 / 8,
        1 / 16,
        1e-10,
    )
    assert (tiny.lr, tiny.kappa, tiny.eps_warmup, tiny.model_kwargs["depth"]) == (0.04, 1, 0.4, 5)
    assert (vit.pyramid_eps, vit.attack_alpha, 8 * vit.batch_size * vit.grad_accum_steps) == (
        [3 / 255],
        0.5 / 255,
        4096,
    )


# Layers, ε, ε in training, the three phases' epochs, and the padding.
PAPERS = {
    "mnist": (5, 0.3, 0.45, (50, 300, 50), 1, "zeros"),
    "mnist-hybrid": (4, 0.3, 0.35, (50, 300, 50), 1, "zeros"),
    "fashion-mnist": (5, 0.1, 0.225, (50, 300, 50), 1, "zeros"),
    "fashion-mnist-hybrid": (4, 0.1, 0.11, (50, 300, 50), 1, "zeros"),
    "cifar10": (6, 8 / 255, 0.1568, (100, 650, 50), 4, "zeros"),
    "cifar10-hybrid": (5, 8 / 255, 0.03451, (100, 650, 50), 4, "zeros"),
    "tiny-imagenet-hybrid": (5, 1 / 255, 0.005, (100, 350, 50), 0, "zeros"),
    "scaled-mnist-e01": (5, 0.1, 0.3, (25, 375, 50), 1, "edge"),
    "scaled-mnist-e03": (5, 0.3, 0.45, (25, 375, 50), 1, "edge"),
    "scaled-cifar10-e2": (6, 2 / 255, 0.03922, (100, 1150, 50), 3, "edge"),
    "scaled-cifar10-e8": (6, 8 / 255, 0.09411, (100, 1150, 50), 3, "edge"),
    "scaled-cifar10-e16": (6, 16 / 255, 0.15685, (100, 1150, 50), 3, "edge"),
    "sortnet-mnist-e01": (5, 0.1, 0.3, (100, 1350, 50), 1, "edge"),
    "sortnet-mnist-e03": (5, 0.3, 0.45, (100, 1350, 50), 1, "edge"),
    "sortnet-cifar10-e2": (6, 2 / 255, 0.03137, (200, 2750, 50), 3, "edge"),
    "sortnet-cifar10-e8": (6, 8 / 255, 0.09411, (200, 2750, 50), 3, "edge"),
}


@pytest.mark.parametrize("name", PAPERS)
def test_each_papers_preset(name):
    s = settings_of(name)
    first, last = round(s.relaxed_fraction * s.epochs), round(s.exact_fraction * s.epochs)
    phases = first, s.epochs - first - last, last
    assert (s.model_kwargs["depth"], s.eps, s.train_eps, phases, s.crop_pad, s.pad_mode) == PAPERS[name]
    assert (s.p_start, s.p_end, s.batch_size, s.opt_betas, s.head_lr) == (8, 1000, 512, [0.9, 0.99], 1)


@pytest.mark.parametrize(
    ("name", "rates", "decays", "weights", "kwargs"),
    [
        ("scaled-cifar10-e16", [0.03, 0.006], [0, 0], (0.1, 0.0002), {"diagonal": -10}),
        ("sortnet-cifar10-e2", [0.02, 0.02], [0, 0.02], (1, 0.01), {"diagonal": 0, "keep": 0.75}),
        ("sortnet-mnist-e03", [0.02, 0.02], [0, 0.02], (0.02, 0.0002), {"diagonal": -10, "keep": 0.75}),
    ],
)
def test_what_the_later_papers_decay_and_how_fast_the_scale_learns(name, rates, decays, weights, kwargs):
    settings = resolve(
        name, {"num_classes": 3, "input_size": [len(settings_of(name).mean), 2, 2], "model_kwargs": "width=16"}
    )
    assert (settings.method.ce_start, settings.method.ce_end) == weights
    assert kwargs.items() <= settings.config.model_kwargs.items()
    loaded = build_model(settings)
    stepper = build_stepper(complete_method(settings, loaded.model, None), loaded)
    model = stepper.task.model
    learning_rates(stepper.optimizer, settings.config, 1, 100)(0)
    first, *_, scale = [group for group in stepper.optimizer.param_groups if group["params"]]
    assert [first["lr"], scale["lr"]] == pytest.approx(rates)
    assert [
        first["weight_decay"],
        scale["weight_decay"],
    ] == decays
    before = model.blocks[1][0].weight.clone()
    stepper.task.after_backward(lr=1.0)
    assert torch.equal(model.blocks[1][0].weight, before)


def test_the_vit_preset_is_the_authors_recipe():
    vit = settings_of("pyramid-vit-b16")
    transform = rand_augment_transform(vit.aa, {})
    assert {operation.prob for operation in transform.ops} == {1}
    assert transform.num_layers == 2
    assert (vit.bce_loss, vit.bce_sum, vit.head_init_bias, vit.crop_pct) == (True, True, -6.9, 0.875)


def test_flags_win_and_model_arguments_stay_with_their_architecture():
    smaller = settings_of(
        "pyramid-vit-b16", **{"model": "vit_tiny_patch16_224", "epochs": 2, "model_kwargs": {"depth": 1}}
    )
    assert (smaller.epochs, smaller.model_kwargs) == (2, {"proj_drop_rate": 0.1, "pos_drop_rate": 0.1, "depth": 1})
    assert not settings_of("pyramid-vit-b16", **{"model": "resnet18"}).model_kwargs


def test_a_relaxation_brings_its_own_defaults(tmp_path):
    (path := tmp_path / "own.yaml").write_text("lr: 0.5\nlse: {lr: 0.25}")
    assert [settings_of(str(path), **{"relaxation": name}).lr for name in ("lp", "lse")] == [0.5, 0.25]
    assert settings_of(str(path), **{"relaxation": "lse", "lr": 1.0}).lr == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    ["batch-size: 64\nlr: 1e-2\neps: 8/255", "---\r\nbatch_size: '64'  # ε\r\n\r\nlr: .01\r\n--eps: 8 / 255\r\n"],
)
def test_presets_are_read_in_any_encoding_and_spelling(tmp_path, text, encoding):
    (path := tmp_path / "own.yaml").write_text(text, encoding)
    settings = settings_of(str(path))
    assert (settings.batch_size, settings.lr, settings.eps) == (64, 0.01, 8 / 255)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epohcs: 3", "unknown key 'epohcs'; did you mean epochs"),
        ("epochs: 2.5", "epochs is 2.5; expected a whole number"),
        ("epochs: yes", "epochs is True"),
        ("lr:", "lr is None"),
        ("lr: 0,05", "lr is '0,05'"),
        ("eps: 8", "8/255"),
        ("lr: 1\nlr: 2", "lr is set twice"),
        ("opt-eps: 1\nopt_eps: 2", "opt_eps is set twice"),
        ("base: mnsit", "did you mean mnist"),
        ("mean: [0.5,", "not valid YAML"),
        ("a: &a [1]\nb: *a", "aliases"),
        ("lr: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("", "must hold lines"),
        pytest.param("#" * 5_000_000, "4 MiB", id="large"),
    ],
)
def test_faults_in_a_preset_are_named(tmp_path, text, message):
    (path := tmp_path / "own.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"(?s)own.yaml.*{message}"):
        settings_of(str(path))
