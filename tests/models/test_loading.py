"""`load_model` accepts every form of a model, and refuses bad ones before it allocates or imports anything."""

import json
import sys
from pathlib import Path

import pytest
import timm
import torch
from helpers import assert_same, error_of, scrambled, tiny_vit
from safetensors.torch import save_file

import linf_plugins
from linf_plugins import UsageError, load_model
from linf_plugins.models import Description, family, get_description
from linf_plugins.runs.saved_model import config_for, write_model, write_weights


def test_a_loaded_model_is_in_eval_mode_and_supplies_its_radius():
    model = load_model("linf_dist_tiny.e01_fmnist")
    images = torch.rand(4, 1, 28, 28)
    assert not any(module.training for module in model.modules())
    assert get_description(model).eps == 0.1
    assert_same(linf_plugins.certify(model, images).radius, linf_plugins.certify(model, images, eps=0.1).radius)


def test_a_timm_model_is_put_behind_its_normalisation():
    vit = tiny_vit()
    images = torch.rand(2, 3, 8, 8)
    assert_same(load_model(vit)(images), vit((images - 0.5) / 0.5))


def test_overrides_become_part_of_the_description():
    description = get_description(load_model(tiny_vit(), mean=[0.25] * 3, crop_pct=0.5))
    assert description.mean == [0.25] * 3
    assert description.crop_pct == 0.5


def test_a_factory_is_loaded_with_its_checkpoint():
    Path("own_factory.py").write_text("import torch\ndef build(width): return torch.nn.Linear(2, width)")
    layer = torch.nn.Linear(2, 3)
    torch.save(layer.state_dict(), "layer.pth")
    assert_same(load_model("own_factory:build", checkpoint="layer.pth", model_kwargs={"width": 3}).weight, layer.weight)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (3, {}, "not a int"),
        ("no_such_net", {}, "neither a run folder nor a timm model"),
        ("relu_mlp_tiny", {}, "No pretrained weights"),
        ("linf_dist_tiny.e01_fmnist", {"num_classes": 3}, "have 10 classes, not 3"),
        ("linf_dist_tiny.e01_fmnist", {"mean": [0.5]}, "normalises its own input"),
        ("linf_dist_tiny.e01_fmnist", {"imgsize": 8}, "did you mean img_size"),
    ],
)
def test_bad_arguments_are_refused(model, settings, message):
    with pytest.raises(UsageError, match=message):
        load_model(model, **settings)


LARGE_ENSEMBLE = {
    "architecture": "linf_ensemble",
    "model_args": {"members": [{"architecture": "linf_dist_tiny", "width": 3000}] * 100},
    "pretrained_cfg": {"input_size": [1, 28, 28], "fixed_input_size": True, "num_classes": 10},
}
LARGE_VIT = {"architecture": "vit_tiny_patch16_224", "model_args": {"embed_dim": 3072}, "pretrained_cfg": {}}


@pytest.mark.parametrize(
    ("config", "load"),
    [
        (LARGE_ENSEMBLE, load_model),
        (LARGE_ENSEMBLE, lambda folder: load_model(folder / "model.safetensors")),
        (LARGE_ENSEMBLE, lambda folder: timm.create_model(f"local-dir:{folder}", pretrained=True)),
        (LARGE_VIT, load_model),
    ],
)
def test_a_small_config_for_a_huge_model_is_refused_before_allocation(config, load):
    def forbid_allocation(module, name, parameter):
        assert parameter is None or parameter.is_meta

    folder = Path("huge")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file({"x": torch.zeros(1)}, folder / "model.safetensors")
    with (
        torch.nn.modules.module.register_module_parameter_registration_hook(forbid_allocation),
        pytest.raises(UsageError, match="weights, but huge.* holds only"),
    ):
        load(folder)


def test_a_transformers_repository_is_refused(monkeypatch, capsys):
    config = Path("config.json")
    config.write_text(json.dumps({"architectures": ["ViTForImageClassification"], "model_type": "vit"}))
    monkeypatch.setattr(timm.models._hub, "download_from_hf", lambda *args, **kwargs: config)
    for command in ("eval", "train --pretrained --model"):
        assert "is not a timm model" in error_of(capsys, command, "hf-hub:someone/vit")


PLUGIN = """
from pathlib import Path
from linf_plugins.models.linf_dist import PLAIN

Path("imported").touch()

@PLAIN.model
def plugin_net(pretrained=False, **kwargs):
    return PLAIN.build("plugin_net", pretrained, **{"depth": 2, **kwargs})
"""


@pytest.mark.parametrize("source", ["net", "net/model.safetensors", "both"])
def test_a_missing_plugin_is_named_and_never_imported(source, monkeypatch):
    Path("net_plugin.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(".")
    __import__("net_plugin")
    model = scrambled("plugin_net")
    Path("net").mkdir()
    write_model(Path("net"), model, get_description(model))
    linf_plugins.ensemble(["net", "net"], "both")
    del sys.modules["net_plugin"], timm.models._registry._model_entrypoints["plugin_net"]
    del timm.models._registry._model_to_module["plugin_net"], timm.models._registry._module_to_models["net_plugin"]
    Path("imported").unlink()

    with pytest.raises(UsageError, match="--plugin net_plugin"):
        load_model(source)
    assert not Path("imported").exists()


def test_a_packaged_tag_is_built_with_the_arguments_in_its_file(tmp_path, monkeypatch):
    model = scrambled("linf_dist_tiny", img_size=28, num_classes=10)
    both = linf_plugins.ensemble([model, model])
    file = tmp_path / "tag.safetensors"
    write_weights(file, both.state_dict(), config_for(both, Description(input_size=(1, 28, 28))))
    monkeypatch.setattr(family, "WEIGHTS_FOLDER", tmp_path)
    monkeypatch.setattr(timm.models._registry._model_pretrained_cfgs["linf_ensemble.untrained"], "file", str(file))

    loaded = load_model("linf_ensemble.untrained")

    assert_same(loaded.state_dict(), both.state_dict())
    assert config_for(loaded, get_description(loaded))["model_args"]["members"][0]["width"] == 8
