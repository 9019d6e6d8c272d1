"""A family of certifiable models: its class, its timm names, and the settings that train it well."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from timm.models import build_model_with_cfg, register_model
from torch import Tensor

from ..layers.branches import nets_by_prefix
from ..utils.errors import UsageError
from .chain_net import ChainNet
from .containers import register_container
from .input_statistics import defer_normalization
from .weight_packing import unpack_state_dict


def _name_first_and_last_layers(model: Any) -> None:
    """They depend on the depth, and on an ensemble's members."""
    nets = nets_by_prefix(model)
    first = {prefix: next(iter(dict(net.named_parameters())), "head.") for prefix, net in nets.items()}
    layers = {
        "first_conv": tuple(prefix + name.rpartition(".")[0] for prefix, name in first.items()),
        "classifier": tuple(f"{prefix}head" for prefix in nets),
    }
    model.pretrained_cfg |= {key: names if len(names) > 1 else names[0] for key, names in layers.items()}


def build(construct: Callable[..., Any], name: str, pretrained: bool, **kwargs: Any) -> Any:
    """timm's `build_model_with_cfg`, for a model that normalises its own input."""
    config = kwargs.get("pretrained_cfg")
    is_saved = isinstance(config, dict) and "source" in config
    if pretrained and isinstance(config, dict) and config.get("source") == "local-dir":
        check_weights_exist(Path(config["file"]))
    model = build_model_with_cfg(construct, name, pretrained, pretrained_filter_fn=fitting_weights, **kwargs)
    if not (pretrained or is_saved):  # timm has given it the config of the packaged weights, which it does not hold
        for key in ("label_names", "notes"):
            model.pretrained_cfg.pop(key, None)
    if not kwargs.get("features_only"):
        _name_first_and_last_layers(model)
    return model


@dataclass(frozen=True)
class Family:
    """What `register_family` returns. `model` registers an entry point, and `build` is that entry point's body."""

    net: type[ChainNet]
    defaults: Mapping[str, Any]

    def model(self, entry_point: Callable[..., Any]) -> Callable[..., Any]:
        """A decorator to use in place of timm's `register_model`."""
        _BY_NAME[entry_point.__name__] = self
        return register_model(entry_point)

    def build(self, name: str, pretrained: bool, **kwargs: Any) -> Any:
        device, dtype = kwargs.pop("device", None), kwargs.pop("dtype", None)
        features = {"feature_cls": "getter", "out_indices": None}
        with torch.device(device or torch.get_default_device()):
            model = build(self.net, name, pretrained, feature_cfg=features, **kwargs).to(dtype=dtype)
        if not pretrained and isinstance(model, ChainNet):
            defer_normalization(model, [name for name in ("mean", "std") if kwargs.get(name) is None])
        return model


_BY_NAME: dict[str, Family] = {}
_BY_CLASS: dict[type, Family] = {}


def register_family(net: type[ChainNet], defaults: Mapping[str, Any] | None = None) -> Family:
    """Make a subclass of `ChainNet` one that `certify` proves and `train` trains.

    Args:
        net: The class. It supplies layers, each of which needs rules, and must not replace how they are run.
        defaults: Flags of `linf train` that suit it, written as in a preset.

    Returns:
        The family, whose `model` and `build` register its timm names.

    Example:
        >>> class WideNet(ChainNet):
        ...     def new_block(self, inputs, outputs, first):
        ...         return Sequential(Distance(inputs, outputs), MeanShift(outputs))
        ...     def new_head(self, classes):
        ...         return DistanceHead(self.num_features, classes)
        >>> family = register_family(WideNet, defaults={"lr": 0.05})
        >>> net = WideNet(depth=2, width=16, img_size=4).eval()
        >>> linf_plugins.certify(net, torch.rand(1, 3, 4, 4), [0], eps=0.01).radius.shape
        torch.Size([1])
    """
    for name in ("__call__", "forward", "forward_features", "forward_head", "chain"):
        if getattr(net, name, None) is not getattr(ChainNet, name):
            raise UsageError(f"{net.__name__} must inherit {name} from ChainNet, or a proof would not be about it")
    register_container(net, ChainNet.chain)
    _BY_CLASS[net] = Family(net, defaults or {})
    return _BY_CLASS[net]


def get_family(architecture: str) -> Family | None:
    return _BY_NAME.get(architecture)


def family_of(model: object) -> Family | None:
    return _BY_CLASS.get(type(model))


def default_cfg(input_size: tuple[int, int, int], **entries: Any) -> dict[str, Any]:
    """A `pretrained_cfg` for a family's model, which leaves images in [0, 1] and uncropped.

    Args:
        input_size: The default channels, height and width.
        **entries: Further keys, such as `file`.

    Example:
        >>> default_cfgs = timm.models.generate_default_cfgs({"wide_net.untrained": default_cfg((1, 28, 28))})
    """
    return {
        "input_size": input_size,
        "fixed_input_size": True,
        "num_classes": 10,
        "mean": (0.0,) * input_size[0],
        "std": (1.0,) * input_size[0],
        "crop_pct": 1.0,
        "interpolation": "bilinear",
        "pool_size": None,
        "first_conv": "blocks.0.0",
        "classifier": "head",
        **entries,
    }


def check_weights_exist(folder: Path) -> None:
    """timm would fall back on the checkpoint, which has neither the moving average nor the final running means."""
    if (folder / "last.pth.tar").exists() and not any(folder.glob("*model.*")):
        raise UsageError(f"{folder / 'model.safetensors'} is missing")


def fitting_weights(stored: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """The stored weights, whole, if they are for this model.

    timm would load 8 × 8 weights for 4 × 16 images, and after a change of head, weights of any depth.
    """
    trained, wanted = tuple(model.pretrained_cfg["input_size"]), model.input_shape
    if len(wanted) == 3 and trained != wanted:
        raise UsageError(f"the weights were trained on images of shape {trained}, and cannot serve {wanted}")
    state_dict = unpack_state_dict(stored, model)
    own = {key: tensor for key, tensor in model.state_dict().items() if not key.startswith("head.")}
    if odd := sorted(key for key in state_dict.keys() ^ own.keys() if not key.startswith("head.")):
        raise UsageError(f"the weights are for a different depth or architecture: only one of the two has {odd[0]}")
    if odd := [key for key in own if own[key].shape != state_dict[key].shape]:
        raise UsageError(f"the weights are for a different width: {odd[0]} is {tuple(state_dict[odd[0]].shape)}")
    return state_dict
