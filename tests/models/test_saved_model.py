"""A saved model loads as the network that was saved, or does not load."""

from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
from helpers import toy_tensors
from timm.layers import convert_sync_batchnorm
from torch import nn

import linf_plugins
from linf_plugins import UsageError, load_model
from linf_plugins.models import get_description
from linf_plugins.runs.saved_model import config_for, write_model

IMAGES = {"in_chans": 1, "img_size": 8, "num_classes": 10}


def sortnet():
    return timm.create_model("linf_sortnet_tiny", width=16, **IMAGES)


def vit(**kwargs):
    return timm.create_model("test_vit", patch_size=4, embed_dim=16, depth=2, **IMAGES, **kwargs)


def resnet(**kwargs):
    return timm.create_model("test_resnet", **kwargs)


def names_architecture(model):
    return "architecture" in config_for(model, get_description(model))


@pytest.mark.parametrize(
    ("create", "modify"),
    [
        (sortnet, lambda model: model.blocks[0].append(nn.Hardtanh(-100, 100))),
        (sortnet, lambda model: setattr(model.blocks[1][0], "keep", 0.5)),
        (vit, lambda model: setattr(model.blocks[0].mlp, "act", nn.ReLU())),
        (vit, lambda model: setattr(model.blocks[0], "forward", lambda x, **_: x)),
        (vit, lambda model: model.head.register_forward_hook(lambda _, __, logits: -logits)),
        (resnet, lambda model: setattr(model.conv1[0], "stride", (1, 1))),
    ],
)
def test_a_modified_model_names_no_architecture(create, modify):
    model = create()
    assert names_architecture(model)
    modify(model)
    assert not names_architecture(model)


def test_changes_that_only_affect_training_keep_the_architecture():
    frozen = resnet()
    timm.utils.freeze(frozen, "layer1")
    assert names_architecture(frozen)
    assert names_architecture(convert_sync_batchnorm(resnet(drop_block_rate=0.1)))
    assert names_architecture(resnet().to(memory_format=torch.channels_last))
    assert names_architecture(vit(drop_rate=0.1, drop_path_rate=0.1).double())


def test_saving_leaves_the_generator_and_the_mode_alone():
    model = sortnet()
    state = torch.get_rng_state()
    write_model(Path(), model, get_description(model))
    assert torch.equal(torch.get_rng_state(), state)
    assert model.training


def test_the_run_of_a_modified_model_needs_the_module_again():
    def create():
        model = vit()
        model.blocks[0].mlp.act = nn.Tanh()
        return model

    settings = {"epochs": 1, "batch_size": 32, "attacks": "none", "workers": 0, "check_class_order": False}
    run = linf_plugins.train(create(), toy_tensors(120), **settings)
    with pytest.raises(UsageError, match="pass the module again"):
        load_model(run.folder)
    images = torch.rand(2, 1, 8, 8)
    assert torch.equal(load_model(create(), checkpoint=run.folder / "model.safetensors")(images), run.model(images))


@pytest.mark.parametrize("create", [sortnet, vit])
@pytest.mark.parametrize("source", [".", "model.safetensors"])
def test_damaged_tensors_are_refused(create, source):
    model = create()
    write_model(Path(), model, get_description(model))
    load_model(source)
    file = Path("model.safetensors")
    content = bytearray(file.read_bytes())
    content[-600] ^= 1
    file.write_bytes(content)
    with pytest.raises(UsageError, match="do not match their checksum"):
        load_model(source)


def test_weights_without_a_checksum_load():
    model = sortnet()
    write_model(Path(), model, get_description(model))
    safetensors.torch.save_file(model.state_dict(), "model.safetensors")
    assert torch.equal(load_model(".").head.weight, model.head.weight)


@pytest.mark.parametrize("shape", [{"in_chans": 1, "img_size": 4}, {"in_features": 5}])
def test_other_channels_cause_no_warning_from_timm(shape, caplog):
    assert names_architecture(timm.create_model("linf_dist_base", width=8, **shape))
    assert not caplog.records
