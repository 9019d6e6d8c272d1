"""Write and read `config.json` and `model.safetensors`, which make a complete model without the rest of a run."""

import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import timm
import torch
from timm.layers import DropBlock2d, DropPath, FrozenBatchNormAct2d
from timm.models._hub import save_config_for_hf
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from ..models.creation import CHECKSUM_KEY, checksum, list_architectures, read_embedded_config
from ..models.description import METADATA_KEY, Description, Json, description_entries, is_from_timm
from ..models.recognition import remember_weights
from ..utils.errors import UsageError
from ..utils.files import read_json, write_bytes, write_text
from ..utils.modules import MatchedRandomness, device_of, dtype_of, eval_mode
from ..version import __version__
from .formats import FORMAT_VERSION, migrate_config

_INITIAL_WEIGHTS_KEYS = ("tag", "description", "label_names", "label_descriptions")
"""Keys of a `pretrained_cfg` that describe the weights which the model started from."""
_DROPOUTS = (nn.modules.dropout._DropoutNd, DropPath, DropBlock2d)
"""These do nothing in evaluation. timm leaves drop rates out of a config."""
_BATCH_NORMS = (nn.modules.batchnorm._BatchNorm, FrozenBatchNorm2d, FrozenBatchNormAct2d)
"""These are interchangeable in evaluation. `--sync-bn` and timm's `freeze` replace one with another."""
_TRAINING_OPTIONS = re.compile(r"(, )?(inplace|momentum)=[^,]*")
_LOGIT_TOLERANCE = 1e-4


def _list_layers(model: nn.Module) -> list[object]:
    """Return the type and the printed options of each layer, without the differences that only affect training."""
    layers: list[object] = []
    for layer in model.modules():
        if isinstance(layer, _BATCH_NORMS):
            layers.append(layer.eps)
        elif type(layer) is not nn.Identity and not isinstance(layer, _DROPOUTS):
            layers.append((type(layer), _TRAINING_OPTIONS.sub("", layer.extra_repr())))
    return layers


def _rebuilds_model(folder: Path, model: nn.Module, input_size: Sequence[int]) -> bool:
    """Return True if the config in a folder, with the model's weights, gives the same layers and the same logits."""
    device = device_of(model)
    dtype = dtype_of(model)
    randomness = MatchedRandomness(device)
    with randomness.replay(), eval_mode(model), torch.no_grad():
        try:
            rebuilt = timm.create_model(f"local-dir:{folder}").to(device, dtype).eval()
            if _list_layers(rebuilt) != _list_layers(model):
                return False
            # Shared tensors keep their memory format, so both models run the same kernels.
            rebuilt.load_state_dict(model.state_dict(), assign=True)
            probe = torch.rand(2, *input_size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
            outputs = []
            for network in (model, rebuilt):
                randomness.rewind()
                outputs.append(network(probe))
            torch.testing.assert_close(*outputs, rtol=_LOGIT_TOLERANCE, atol=_LOGIT_TOLERANCE, equal_nan=True)
        except torch.OutOfMemoryError:
            raise
        except (AssertionError, RuntimeError, TypeError, ValueError, UsageError):
            return False
    return True


def timm_config(model: nn.Module, description: Description) -> Json:
    """Return the config from which timm can rebuild the model.

    It is empty if timm did not build the model, if it did so from arguments that JSON cannot hold, or if the model has
    been modified since, so that the config would give another network.
    """
    if not is_from_timm(model):
        return {}
    data_config = description.data_config if description.takes_images else None
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "config.json")
        try:
            save_config_for_hf(model, str(path), data_config=data_config)
        except ValueError:
            return {}
        config = read_json(path)
        config.get("model_args", {}).pop("vq_encoder", None)  # a local path, and the weights include the encoder
        for key in _INITIAL_WEIGHTS_KEYS:
            config["pretrained_cfg"].pop(key, None)
        path.write_text(json.dumps(config))
        input_size = description.input_size or config["pretrained_cfg"]["input_size"]
        return config if _rebuilds_model(path.parent, model, input_size) else {}


def _registering_modules(config: Json) -> set[str]:
    """Return the plugin modules that registered the architectures in a config."""
    modules = {timm.model_entrypoint(name).__module__ for name in list_architectures(config) if timm.is_model(name)}
    return {module for module in modules if module.partition(".")[0] not in ("timm", "linf_plugins", "__main__")}


def config_for(model: nn.Module, description: Description) -> Json:
    """Return the model's config, which is stored in `config.json` and inside every weights file."""
    config = timm_config(model, description)
    plugins = sorted({*description.plugins, *_registering_modules(config)})
    entries = replace(description, plugins=plugins).as_pretrained_cfg()
    label_names = entries.pop("label_names")
    if label_names:
        config["label_names"] = label_names
    config["pretrained_cfg"] = config.get("pretrained_cfg", {}) | entries
    config["linf_plugins"] = {  # a summary for people to read
        "format_version": FORMAT_VERSION,
        "eps": description.eps,
        "domain": description.domain,
        "versions": {"linf_plugins": __version__, "torch": str(torch.__version__), "timm": timm.__version__},
    }
    return json.loads(json.dumps(config))


def write_weights(path: Path, tensors: Mapping[str, Tensor], config: Json) -> None:
    """Write a safetensors file that holds the model's config and a checksum in its metadata."""
    # safetensors refuses tensors that share memory, so they are copied.
    copies = {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    # One entry holds both, because safetensors writes several entries in a random order.
    metadata = {METADATA_KEY: json.dumps(config | {CHECKSUM_KEY: checksum(copies)})}
    # Its own `save_file` would make the file private to its owner.
    write_bytes(path, safetensors.torch.save(copies, metadata))


def write_model(folder: Path, model: nn.Module, description: Description) -> None:
    """Save a bare model in an existing folder, from which `local-dir:` can load it."""
    config = config_for(model, description)
    write_weights(folder / "model.safetensors", model.state_dict(), config)
    write_text(folder / "config.json", json.dumps(config, indent=2) + "\n")
    remember_weights(model, config_description(config))


def read_config(folder: Path) -> Json:
    """Return a folder's `config.json` in the current format, or an empty dict if it has none."""
    path = folder / "config.json"
    return migrate_config(read_json(path), folder) if path.is_file() else {}


def config_description(config: Json) -> Description:
    """Return the description in a config."""
    entries = description_entries(config)
    if None in entries.get("input_size", ()):  # `config_from_args` may leave the channels to the architecture
        del entries["input_size"]
    return Description.from_pretrained_cfg(entries)


def check_config_matches_weights(folder: Path, config: Json) -> None:
    """Refuse a `config.json` that contradicts the description inside `model.safetensors`.

    Class names are not compared, so that a user can rename the classes in `config.json`.
    """
    path = folder / "model.safetensors"
    embedded = read_embedded_config(path) if path.is_file() else {}
    if not embedded:
        return
    outer = vars(config_description(config))
    for name, value in vars(config_description(embedded)).items():
        if name != "label_names" and value != outer[name]:
            raise UsageError(
                f"{folder / 'config.json'} does not describe the weights beside it: they differ in {name}; "
                f"restore the file, or give {path} as the model"
            )


def config_from_args(args: Json, default_channels: int | None = 3) -> Json:
    """Return the config that the arguments of timm's train.py describe."""
    args = {key: value for key, value in args.items() if value not in (None, "")}
    if "model" not in args:
        return {}
    side = args.get("img_size")
    channels, *sides = args.get("input_size") or (args.get("in_chans", default_channels), side, side)
    model_args = {"num_classes": args.get("num_classes"), "global_pool": args.get("gp"), "in_chans": channels}
    cfg: Json = {key: args[key] for key in ("mean", "std", "crop_pct", "interpolation") if key in args}
    if all(sides):
        cfg["input_size"] = [channels, *sides]
    return {
        "architecture": args["model"],
        "model_args": model_args | args.get("model_kwargs", {}),
        "pretrained_cfg": cfg,
    }
