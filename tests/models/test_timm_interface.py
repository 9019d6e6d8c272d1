"""Our models implement timm's model interface."""

import json
from pathlib import Path

import pytest
import timm
import torch
from helpers import CERTIFIABLE, CONNECTED, assert_same, scrambled, tiny_vit
from safetensors.torch import save_file
from timm.data import resolve_input_data_config
from timm.models import create_feature_extractor, get_graph_node_names, save_for_hf
from timm.optim import create_optimizer_v2

import linf_plugins
from linf_plugins import VQEncoder

each_family = pytest.mark.parametrize("name", CERTIFIABLE)
IMAGES = torch.rand(3, 1, 2, 2, generator=torch.Generator().manual_seed(0))


def test_the_architectures_are_registered():
    families = [
        f"linf_{family}_{size}"
        for family in ("dist", "dist_hybrid", "dist_conv", "sortnet", "sortnet_hybrid")
        for size in ("tiny", "small", "base")
    ]
    assert set(families) <= set(timm.list_models("linf_*"))
    base = timm.create_model("linf_dist_base", device="meta")
    assert [tuple(p.shape) for p in base.parameters()] == [(5120, 3072), *[(5120, 5120)] * 4, (10, 5120), (10,)]


@each_family
def test_features_head_and_classifier(name):
    model = scrambled(name)
    features = model.forward_features(IMAGES)
    assert_same(model.forward_head(features), model(IMAGES))
    pre_logits = model.forward_head(features, pre_logits=True)
    assert features.shape == (3, model.num_features)
    assert pre_logits.shape == (3, model.head_hidden_size)
    model.reset_classifier(7)
    assert model(IMAGES).shape == (3, 7)
    assert not model.get_classifier().training
    model.reset_classifier(0)
    assert_same(model(IMAGES), pre_logits)
    assert scrambled(name, num_classes=0)(IMAGES).shape == pre_logits.shape


SMALL_VIT = {"img_size": 32, "embed_dim": 24, "depth": 1, "num_heads": 2, "code_dim": 8, "codes": 4}
OURS = [name for name in timm.list_models() if timm.model_entrypoint(name).__module__.startswith("linf_plugins")]
every_name = pytest.mark.parametrize("name", OURS)


def small(name, **kwargs):
    """Return a small model in evaluation mode, and a batch for it."""
    sizes = SMALL_VIT if "vit" in name else {"width": 4, "img_size": 4}
    model = timm.create_model(name, **sizes | kwargs).eval()
    return model, torch.rand(2, *resolve_input_data_config(model)["input_size"])


@every_name
def test_the_config_and_the_sizes_agree_with_the_model(name):
    model, images = small(name)
    tag = ".untrained" if name == "linf_ensemble" else ""  # its other tags have their own members
    for config in (model.pretrained_cfg, timm.get_pretrained_cfg(name + tag).to_dict()):
        first, last = (
            [names] if isinstance(names, str) else names for names in (config["first_conv"], config["classifier"])
        )
        weights = [key.removesuffix(".weight") for key in model.state_dict() if key.endswith(".weight")]
        assert (first[0], last[-1]) == (weights[0], weights[-1])
        assert {*first, *last} <= set(weights)
        assert config["pool_size"] is None  # the features are not a map
    features = model.forward_features(images)
    assert_same(model.forward_head(features), model(images))
    assert features.shape[-1] == model.num_features == small(name, num_classes=0)[0](images).shape[1]
    model.reset_classifier(0)
    assert_same(model(images), model.forward_head(features, pre_logits=True))
    assert model(images).shape == (2, model.head_hidden_size)


def test_a_saved_ensemble_names_the_first_layer_of_each_member():
    members = [timm.create_model("linf_dist_tiny", img_size=4, depth=2, width=4) for _ in range(3)]
    linf_plugins.ensemble(members, "saved")
    config = json.loads(Path("saved/config.json").read_text())["pretrained_cfg"]
    assert config["first_conv"] == [f"members.{n}.blocks.0.0" for n in range(3)]


def test_a_net_of_one_layer_names_it_as_its_first():
    assert timm.create_model("linf_dist_tiny", depth=1).pretrained_cfg["first_conv"] == "head"


@every_name
@pytest.mark.filterwarnings("ignore:the VQ encoder")
def test_fx_traces_it_forward_and_backward(name):
    model, images = small(name)
    last = [nodes[-1] for nodes in get_graph_node_names(model)]
    extractor = create_feature_extractor(model, {last[1]: "logits"})
    traced = torch.fx.symbolic_trace(model)
    assert_same([extractor(images)["logits"], traced(images)], [model(images)] * 2)
    gradients = []
    for net in (model, traced):
        torch.manual_seed(0)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        gradients.append(torch.autograd.grad(net.train()(images).square().sum(), weights))
    assert_same(*gradients)


def test_a_feature_extractor_reaches_inner_layers_and_a_trace_takes_no_relaxation():
    model = scrambled("linf_dist_tiny")
    features = create_feature_extractor(model, ["blocks.0", "blocks.1.0"])(IMAGES)
    assert_same(features["blocks.0"], model.forward_intermediates(IMAGES)[1][0].flatten(1))
    assert_same(features["blocks.1.0"], model.blocks[1][0](features["blocks.0"]))
    with pytest.raises(linf_plugins.UsageError, match="takes no p"):
        torch.fx.symbolic_trace(model)(IMAGES, p=8)


@pytest.mark.parametrize("name", [*CERTIFIABLE, "linf_ensemble", "discrete_vit_tiny_patch16_224"])
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_is_refused(name):
    with pytest.raises(linf_plugins.UsageError, match="TorchScript.*torch.export"):
        torch.jit.script(small(name)[0])


def test_the_papers_convolutional_net():
    model = timm.create_model("linf_dist_conv_base", features_only=True, head_width=8)
    maps = [tuple(features.shape[1:]) for features in model(torch.rand(1, 3, 32, 32))]
    assert maps == [(96, 32, 32)] * 2 + [(192, 16, 16)] * 3 + [(8, 1, 1)]
    assert model.feature_info.reduction() == [1, 1, 2, 2, 2, 32]
    assert scrambled("linf_dist_conv_tiny", img_size=(5, 3))(torch.rand(2, 1, 5, 3)).shape == (2, 3)


@pytest.mark.parametrize("name", CONNECTED)
@pytest.mark.parametrize(("kwargs", "count"), [({}, 2), ({"out_indices": (0,)}, 1)])
def test_features_only(name, kwargs, count):
    model = timm.create_model(name, features_only=True, img_size=2, width=8, **kwargs)
    assert [tuple(features.shape) for features in model(IMAGES)] == [(3, 8, 1, 1)] * count
    assert model.feature_info.channels() == [8] * count


@each_family
def test_save_and_reload(name, tmp_path):
    model = scrambled(name, mean=0.3, std=0.2, depth=4)
    save_for_hf(model, tmp_path, safe_serialization=True)
    json.loads((tmp_path / "config.json").read_text(), parse_constant=pytest.fail)
    loaded = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    assert_same(loaded(IMAGES), model(IMAGES))
    config = resolve_input_data_config(loaded)
    assert (config["input_size"], config["mean"], config["std"], config["crop_pct"]) == ((1, 2, 2), (0,), (1,), 1)
    retargeted = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, num_classes=5).eval()
    assert_same(retargeted.forward_features(IMAGES), model.forward_features(IMAGES))


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [({"img_size": (1, 4)}, "trained on"), ({"in_chans": 3}, "trained on"), ({"depth": 4, "num_classes": 5}, "depth")],
)
def test_weights_that_do_not_fit_are_refused(kwargs, message, tmp_path):
    save_for_hf(scrambled("linf_dist_tiny"), tmp_path, safe_serialization=True)
    with pytest.raises(ValueError, match=message):
        timm.create_model(f"local-dir:{tmp_path}", pretrained=True, **kwargs)


def test_arguments_of_timms_training_script():
    model = timm.create_model(
        "linf_dist_tiny", width=8, in_chans=3, drop_rate=0.0, global_pool="avg", bn_momentum=0.2, bn_eps=1e-3
    )
    assert model(torch.rand(2, 3, 28, 28)).shape == (2, 10)
    assert not any(
        group["weight_decay"] for group in create_optimizer_v2(model, "adamw", weight_decay=0.1).param_groups
    )
    with pytest.raises(ValueError, match="no dropout"):
        timm.create_model("linf_dist_tiny", drop_rate=0.1)


def test_wrong_image_shape_is_named():
    with pytest.raises(ValueError, match=r"\(1, 2, 2\).*\(3, 1, 1, 4\)"):
        scrambled("linf_dist_tiny")(IMAGES.reshape(3, 1, 1, 4))


@pytest.mark.parametrize("relaxation", [{"p": 8}, {"temperature": 2}])
def test_the_relaxation_is_not_state(relaxation):
    model = scrambled("linf_dist_tiny")
    exact = model(IMAGES)
    assert not torch.equal(model(IMAGES, **relaxation), exact)
    assert_same(model(IMAGES), exact)


@each_family
def test_autocast_does_not_reach_inference(name):
    model = scrambled(name)
    with torch.autocast("cpu"):
        inside = model(IMAGES)
    assert_same(inside, model(IMAGES))


def test_checkpointing_changes_neither_gradients_nor_means():
    results = []
    for checkpointing in (False, True):
        torch.manual_seed(0)
        model = scrambled("linf_dist_tiny").train()
        model.set_grad_checkpointing(checkpointing)
        model(IMAGES, p=8)[0].sum().backward()
        results.append([*model.buffers(), *(p.grad for p in model.parameters())])
    assert_same(*results)


def test_with_normalization_applies_the_models_mean_and_std_once():
    vit = tiny_vit().eval()
    images = torch.rand(2, 3, 8, 8)
    wrapped = linf_plugins.with_normalization(vit)
    assert_same(wrapped(images), vit((images - 0.5) / 0.5))
    assert not wrapped.training
    assert linf_plugins.with_normalization(wrapped) is wrapped
    with pytest.raises(ValueError, match="pass mean and std"):
        linf_plugins.with_normalization(torch.nn.Linear(1, 1))


def test_discrete_vit_keeps_its_encoder_frozen_and_saves_it(tmp_path):
    encoder = VQEncoder(3, 4, codes=16, code_dim=8)
    images = torch.randn(2, 3, 8, 8)
    save_file(encoder.state_dict(), file := tmp_path / "vq.safetensors")
    shape = {"img_size": 8, "patch_size": 4, "embed_dim": 24, "depth": 1, "codes": 16, "code_dim": 8}
    model = timm.create_model("discrete_vit_tiny_patch16_224", vq_encoder=str(file), **shape).eval()
    assert_same(model.patch_embed(images)[..., 16:], encoder.vectors()[encoder(images)].flatten(1, 2))
    model(images).sum().backward()
    assert model.patch_embed.embedding.weight.grad.any()
    assert all(p.grad is not None for p in model.parameters())
    assert not list(model.patch_embed.encoder.parameters())
    save_for_hf(model, tmp_path / "saved", safe_serialization=True)
    file.unlink()
    assert_same(timm.create_model(f"local-dir:{tmp_path}/saved", pretrained=True).eval()(images), model(images))
    untrained = timm.create_model("discrete_vit_tiny_patch16_224", **shape)
    with pytest.raises(linf_plugins.UsageError, match="vq_encoder"):
        linf_plugins.train(untrained, (torch.rand(8, *images.shape[1:]), torch.arange(8) % 2))
