import pytest
import timm
import torch

from linf_plugins.training import assembly, preset_names, resolve


@pytest.mark.parametrize("name", preset_names())
@pytest.mark.filterwarnings("ignore:.*random VQ encoder")
def test_every_preset_builds(name):
    settings = resolve(name, {"num_classes": 10, "pretrained": False})
    with torch.device("meta"):
        model = assembly.build_model(settings, load_weights=False)
    config = assembly.data_config(model, settings)
    assert model.num_classes == 10 and timm.is_model(settings.model)
    assert settings.input_size in (None, list(config["input_size"]))


def test_the_papers_numbers():
    cifar, tiny, vit = (resolve(name, {}) for name in ("cifar10", "tiny-imagenet-hybrid", "pyramid-vit-b16"))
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


def test_the_later_papers_numbers():
    scaled, sortnet = resolve("scaled-cifar10-e16", {}), resolve("sortnet-cifar10-e2", {})
    assert (scaled.loss, scaled.eps, scaled.train_eps, scaled.ce_end) == ("scaled", 16 / 255, 0.15685, 0.0002)
    assert (scaled.lr, scaled.weight_decay, scaled.epochs, scaled.lr_hold) == (0.03, 0, 1300, 0)
    assert sortnet.model_kwargs == {"depth": 6, "diagonal": -10, "keep": 0.75}
    assert (sortnet.train_eps, sortnet.ce_start, sortnet.epochs, sortnet.p_start) == (0.03137, 1, 3000, 8)


def test_flags_win_and_model_arguments_stay_with_their_architecture():
    smaller = resolve("pyramid-vit-b16", {"model": "vit_tiny_patch16_224", "epochs": 2, "model_kwargs": {"depth": 1}})
    assert (smaller.epochs, smaller.model_kwargs) == (2, {"proj_drop_rate": 0.1, "pos_drop_rate": 0.1, "depth": 1})
    assert not resolve("pyramid-vit-b16", {"model": "resnet18"}).model_kwargs


def test_a_relaxation_brings_its_own_defaults(tmp_path):
    (path := tmp_path / "own.yaml").write_text("lr: 0.5\nlse: {lr: 0.25}")
    assert [resolve(str(path), {"relaxation": name}).lr for name in ("lp", "lse")] == [0.5, 0.25]
    assert resolve(str(path), {"relaxation": "lse", "lr": 1.0}).lr == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    ["batch-size: 64\nlr: 1e-2\neps: 8/255", "---\r\nbatch_size: '64'  # ε\r\n\r\nlr: .01\r\n--eps: 8 / 255\r\n"],
)
def test_presets_as_people_save_them(tmp_path, text, encoding):
    (path := tmp_path / "own.yaml").write_text(text, encoding)
    settings = resolve(str(path), {})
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
        pytest.param("#" * 70_000, "64 KiB", id="large"),
    ],
)
def test_faults_in_a_preset_are_named(tmp_path, text, message):
    (path := tmp_path / "own.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"(?s)own.yaml.*{message}"):
        resolve(str(path), {})
