"""Families of certifiable models. A family is a class, its timm names, and the settings that train it well."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from timm.models import build_model_with_cfg, register_model, resolve_pretrained_cfg
from timm.models._input import update_model_args
from torch import Tensor, nn

from ..layers.branches import nets_by_prefix
from ..utils.errors import UsageError
from .chain_net import ChainNet
from .containers import register_container
from .creation import check_final_weights, check_size_against_file, read_embedded_config
from .description import Json, attach_description, get_description, get_pretrained_cfg, is_described
from .recognition import remember_weights
from .weight_packing import unpack_state_dict

WEIGHTS_FOLDER = Path(__file__).parent / "weights"
EntryPoint = TypeVar("EntryPoint", bound=Callable[..., nn.Module])


def _name_first_and_last_layers(model: nn.Module) -> None:
    """Set timm's `first_conv` and `classifier`, which depend on the depth and on an ensemble's members."""
    first_layers = []
    heads = []
    for prefix, net in nets_by_prefix(model).items():
        first_parameter = next(iter(dict(net.named_parameters())), "head.")
        first_layers.append(prefix + first_parameter.rpartition(".")[0])
        heads.append(f"{prefix}head")
    for key, names in (("first_conv", first_layers), ("classifier", heads)):
        get_pretrained_cfg(model)[key] = tuple(names) if len(names) > 1 else names[0]
    # timm saves a config with the `first_conv` of the model's traits.
    vars(model).setdefault("_traits", {})["first_conv"] = get_pretrained_cfg(model)["first_conv"]


def _fit_statistics_to_channels(model: nn.Module) -> None:
    """Give the `pretrained_cfg` a neutral mean and std for the model's channels, if its own are for another number."""
    config = get_pretrained_cfg(model)
    channels = getattr(model, "in_chans", None)
    for key, neutral in (("mean", 0.0), ("std", 1.0)):
        if channels and len(config.get(key) or ()) not in (1, channels):
            config[key] = (neutral,) * channels


def _filter_weights(stored: dict[str, Tensor], model: ChainNet) -> dict[str, Tensor]:
    """Return the stored weights unpacked, or raise if they are not for this model.

    timm alone would load 8 × 8 weights for 4 × 16 images, and after a change of head, weights of any depth.
    """
    trained_shape = tuple(get_pretrained_cfg(model)["input_size"])
    if len(model.input_shape) == 3 and trained_shape != model.input_shape:
        raise UsageError(f"the weights were trained on images of shape {trained_shape}, not {model.input_shape}")
    state_dict = unpack_state_dict(stored, model)
    own = {key: tensor for key, tensor in model.state_dict().items() if not key.startswith("head.")}
    unmatched = sorted(key for key in state_dict.keys() ^ own.keys() if not key.startswith("head."))
    if unmatched:
        raise UsageError(f"the weights are for a different depth or architecture: only one side has {unmatched[0]}")
    for key, tensor in own.items():
        if tensor.shape != state_dict[key].shape:
            raise UsageError(f"the weights are for a different width or stem: {key} is {tuple(state_dict[key].shape)}")
    return state_dict


def _packaged_model_args(name: str, tag: str | None) -> Json:
    """Return the arguments that the weights file of a packaged tag records, if any."""
    file = Path(resolve_pretrained_cfg(name, tag).file or "")
    if file.parent != WEIGHTS_FOLDER or not file.is_file():
        return {}
    return read_embedded_config(file).get("model_args", {})


def build(model_class: type[nn.Module], name: str, pretrained: bool, **kwargs: Any) -> nn.Module:
    """Call timm's `build_model_with_cfg` for a model that normalises its own input, and check its weights."""
    config = kwargs.get("pretrained_cfg")  # None, a tag, or the config of a saved model
    is_saved = isinstance(config, dict) and "source" in config
    packaged_args = {}
    if isinstance(config, str) or (config is None and pretrained):
        packaged_args = _packaged_model_args(name, config)
    create = partial(build_model_with_cfg, model_class, name, pretrained_filter_fn=_filter_weights)
    if pretrained and isinstance(config, dict) and config.get("source") == "local-dir":
        check_final_weights(Path(config["file"]))
        check_size_against_file(lambda: create(False, **copy.deepcopy(kwargs)), Path(config["file"]))
    model = create(pretrained, **packaged_args | kwargs)
    update_model_args(model, **packaged_args)
    _fit_statistics_to_channels(model)
    if not (pretrained or is_saved):  # timm has attached the config of packaged weights that were not loaded
        for key in ("label_names", "notes"):
            get_pretrained_cfg(model).pop(key, None)
    if pretrained:
        attach_description(model)
        if is_described(model):
            remember_weights(model, get_description(model))
    if not kwargs.get("features_only"):
        _name_first_and_last_layers(model)
    return model


@dataclass(frozen=True)
class Family:
    """The result of `register_family`: a model class, and the defaults of `linf train` for it."""

    net: type[ChainNet]
    defaults: Mapping[str, Any]

    def model(self, entry_point: EntryPoint) -> EntryPoint:
        """Register an entry point of this family. Use it as a decorator, in place of timm's `register_model`."""
        _BY_NAME[entry_point.__name__] = self
        register_model(entry_point)
        return entry_point

    def build(self, name: str, pretrained: bool, **kwargs: Any) -> Any:
        """Build a model of this family. This is the body of an entry point."""
        device = kwargs.pop("device", None) or torch.get_default_device()
        dtype = kwargs.pop("dtype", None)
        feature_cfg = {"feature_cls": "getter", "out_indices": None}
        with torch.device(device):
            model = build(self.net, name, pretrained, feature_cfg=feature_cfg, **kwargs).to(dtype=dtype)
        if not pretrained and isinstance(model, ChainNet):
            model.defer_normalization([key for key in ("mean", "std") if kwargs.get(key) is None])
        return model


_BY_NAME: dict[str, Family] = {}
_BY_CLASS: dict[type, Family] = {}


def register_family(net: type[ChainNet], defaults: Mapping[str, Any] | None = None) -> Family:
    """Register a subclass of `ChainNet`, so that `certify` and `train` accept it.

    Args:
        net: The class. Each of its layers needs registered rules, and it must not override how they are run.
        defaults: Defaults for the flags of `linf train`, written as in a preset.

    Returns:
        The family, whose `model` and `build` register its timm names.

    Examples:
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
            raise UsageError(f"{net.__name__} must inherit {name} from ChainNet, or its certificates would not hold")
    register_container(net, ChainNet.chain)
    _BY_CLASS[net] = Family(net, defaults or {})
    return _BY_CLASS[net]


def get_family(architecture: str) -> Family | None:
    """Return the family that registered a timm name, if any."""
    return _BY_NAME.get(architecture)


def family_of(model: object) -> Family | None:
    """Return the family that registered the model's exact class, if any."""
    return _BY_CLASS.get(type(model))


def default_cfg(input_size: tuple[int, int, int], **entries: object) -> Json:
    """Return a `pretrained_cfg` for a family's model. It leaves images in [0, 1] and uncropped.

    Args:
        input_size: Default channels, height and width.
        **entries: Further keys, such as `file`.

    Examples:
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


def member_layer_names(num_members: int) -> dict[str, tuple[str, ...]]:
    """Return the `first_conv` and `classifier` entries of an ensemble's `pretrained_cfg`."""
    layers = {"first_conv": "blocks.0.0", "classifier": "head"}
    return {key: tuple(f"members.{n}.{name}" for n in range(num_members)) for key, name in layers.items()}
