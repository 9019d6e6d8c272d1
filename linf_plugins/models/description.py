"""What a model takes, what its logits mean and what it was trained for. It lies in timm's `pretrained_cfg`.

timm refuses keys that it does not know, so what it has no key for goes into one of its `notes`, as JSON. That way the
description survives `save_for_hf`, `local-dir:` and the hub.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from timm.data import resolve_input_data_config
from torch import nn

from ..layers import Ensemble
from ..layers.branches import shared_label_names
from ..utils.errors import UsageError, as_usage_error
from ..utils.options import Options, check_radius, flag
from ..utils.values import ListOf, as_list, boolean, integer, number, string, value_range
from .normalized import Normalized, bare_model, normalizes_input, unwrap_model

_NOTE = "linf_plugins: "
_DATA_CONFIG = ("input_size", "mean", "std", "crop_pct", "crop_mode", "interpolation")
DESCRIPTION_KEYS = (*_DATA_CONFIG, "label_names", "notes")
_IN_THE_NOTE = ("input_size", "eps", "domain", "dataset", "pixel_max", "feature_names", "training_data", "plugins")


def _parse_record(entry: object) -> dict:
    if not isinstance(entry, dict):
        raise UsageError("expected a list of JSON objects")
    return entry


@dataclass(frozen=True, repr=False)
class Description(Options):
    """None stands for what is not known."""

    input_size: Sequence[int] | None = flag(None, ListOf(integer(1)), "the shape of one input")
    mean: Sequence[float] = flag((0.0,), ListOf(number(-math.inf)), "of the normalisation that goes in front")
    std: Sequence[float] = flag((1.0,), ListOf(number()), "the same")
    crop_pct: float = flag(1.0, number(), "the centre crop")
    crop_mode: str = flag("center", string, "as in timm")
    interpolation: str = flag("bilinear", string, "as in timm")
    label_names: Sequence[str] | None = flag(None, ListOf(str), "a name for each logit")
    eps: float | None = flag(None, number(), "the radius that it was trained for")
    domain: Sequence[float] | None = flag((0.0, 1.0), value_range, "the least and greatest value of an input")
    dataset: str | None = flag(None, string, "the name of the data that it was trained on")
    pixel_max: float | None = flag(None, number(), "the value of white in that data")
    feature_names: Sequence[str] | None = flag(None, ListOf(str), "the columns of the table that it was trained on")
    training_data: Sequence[dict] | None = flag(None, ListOf(_parse_record), "a record of each training set")
    plugins: Sequence[str] = flag((), ListOf(string), "the plugin modules that were imported when it was trained")
    is_recorded: bool = flag(False, boolean, "whether this package wrote it; if not, timm's defaults stand in")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_radius("eps", self.eps, self.domain)

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if name != "training_data")
        return f"Description({', '.join(shown)})"

    @property
    def data_config(self) -> dict[str, Any]:
        """timm's, once the input's size is known."""
        values = {key: getattr(self, key) for key in _DATA_CONFIG}
        return {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}

    @property
    def takes_images(self) -> bool:
        return len(self.input_size or ()) == 3

    def as_pretrained_cfg(self) -> dict[str, Any]:
        note = _NOTE + json.dumps({key: getattr(self, key) for key in _IN_THE_NOTE})
        config = {**self.data_config, "label_names": self.label_names, "notes": (note,)}
        if not self.takes_images:  # timm knows no other shape
            del config["input_size"]
        return config

    @classmethod
    def from_pretrained_cfg(cls, config: Mapping[str, Any]) -> "Description":
        values = {key: config[key] for key in (*_DATA_CONFIG, "label_names") if config.get(key) is not None}
        if isinstance(names := values.get("label_names"), dict):  # timm allows a mapping from numbers
            values["label_names"] = [names.get(n, names.get(str(n), n)) for n in range(1 + max(map(int, names)))]
        for note in as_list(config.get("notes")):
            if note.startswith(_NOTE):
                with as_usage_error("the model's description is damaged"):
                    values |= {**json.loads(note.removeprefix(_NOTE)), "is_recorded": True}
        return cls.from_mapping(values)


def set_description(model: Any, description: Description) -> None:
    """Make a bare model carry the description."""
    model.pretrained_cfg = {**getattr(model, "pretrained_cfg", {}), **description.as_pretrained_cfg(), "tag": None}


def is_from_timm(model: nn.Module) -> bool:
    return "architecture" in getattr(model, "pretrained_cfg", {})


def shared_description(members: Sequence[nn.Module]) -> Description:
    """That of an ensemble. Its members must take the same inputs; a radius or dataset is kept if all have it."""
    descriptions = [get_description(member) for member in members]
    for n, member in enumerate(members):
        if normalizes_input(member):
            descriptions[n] = replace(descriptions[n], mean=(0.0,), std=(1.0,))
    shared = replace(descriptions[0], label_names=shared_label_names(members))
    for name in (*_DATA_CONFIG, "domain", "pixel_max", "feature_names"):
        values = [getattr(each, name) for each in descriptions if each.input_size]
        if others := [value for value in values if value != values[0]]:
            raise UsageError(f"an ensemble's members take different inputs: {name} is {values[0]} and {others[0]}")
        shared = replace(shared, **{name: values[0]}) if values else shared
    differing = [name for name in ("eps", "dataset") if len({getattr(each, name) for each in descriptions}) > 1]
    return replace(shared, **dict.fromkeys(differing))  # type: ignore[arg-type]


def get_description(model: nn.Module) -> Description:
    """What any module says of itself. The mean and std are those that go in front of the bare model."""
    wrapper, network = unwrap_model(model), bare_model(model)
    config = getattr(network, "pretrained_cfg", {})
    if type(network) is Ensemble and not config:
        description = shared_description(list(network.members))
    elif normalizes_input(network):
        description = replace(Description.from_pretrained_cfg(config), mean=(0.0,), std=(1.0,))
        description = replace(description, input_size=getattr(network, "input_shape", description.input_size))
    elif is_from_timm(network):  # its channels and size may have been changed since its weights were made
        description = Description.from_pretrained_cfg(config | resolve_input_data_config(network))
    else:
        description = Description.from_pretrained_cfg(config)
    if (names := description.label_names) and getattr(network, "num_classes", len(names)) != len(names):
        description = replace(description, label_names=None, dataset=None)  # it has a new head
    if isinstance(wrapper, Normalized):
        mean, scale = (values.flatten().tolist() for values in (wrapper.normalize.mean, wrapper.normalize.scale))
        description = replace(description, mean=mean, std=[1 / each for each in scale])
    return description


def add_normalization(network: nn.Module, description: Description) -> nn.Module:
    """A bare model, made to take [0, 1]."""
    changes_nothing = not any(description.mean) and all(value == 1 for value in description.std)
    return network if changes_nothing else Normalized(network, description.mean, description.std)


def with_normalization(
    model: nn.Module, mean: Sequence[float] | None = None, std: Sequence[float] | None = None
) -> nn.Module:
    """Put normalisation in front of a model, so that it takes pixels in [0, 1]. The weights are shared.

    Args:
        model: Any model. One that is known to take [0, 1] already comes back as it is.
        mean: One number for each channel; by default that of the model's `pretrained_cfg`.
        std: The same.

    Example:
        >>> resnet = linf_plugins.with_normalization(timm.create_model("test_resnet"))
        >>> resnet(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 1000])
    """
    if normalizes_input(model):
        if mean is not None or std is not None:
            raise UsageError("this model normalises its own input, so mean and std cannot be given")
        return model
    if (mean is None or std is None) and not hasattr(bare_model(model), "pretrained_cfg"):
        raise UsageError(f"{type(model).__name__} has no pretrained_cfg to take them from, so pass mean and std")
    own = get_description(model)
    return Normalized(model, own.mean if mean is None else mean, own.std if std is None else std)
