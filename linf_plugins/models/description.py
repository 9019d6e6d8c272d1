"""A model's description: the input it expects, the meaning of its logits, and what it was trained on.

The description is stored in timm's `pretrained_cfg`. timm rejects unknown keys, so the fields that it has no key for
are stored as JSON in one of its `notes`. That way they survive `save_for_hf`, `local-dir:` and the Hugging Face Hub.
Each layer with weights holds the note too, so that the training record and the domain follow it into another module.
"""

import json
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from timm.data import resolve_input_data_config
from timm.models import get_model_input_config
from torch import nn

from ..layers import Ensemble, Normalize, Sequential
from ..layers.branches import shared_label_names
from ..utils.errors import UsageError, as_usage_error
from ..utils.options import Options, check_radius, flag
from ..utils.values import ListOf, as_list, boolean, integer, number, string, value_range
from .normalized import Normalized, bare_model, normalizes_input, unwrap_model

Json = dict[str, Any]
"""A JSON object, such as a `config.json` or a `pretrained_cfg`."""

METADATA_KEY = "linf_plugins"
"""Our key in the metadata of a state dict or of a safetensors file."""
_LAYER_NOTE = "_linf_plugins_note"
"""The attribute of a layer, and the key in a state dict's metadata, that holds the note of the layer's model."""
_HAS_OTHER_WEIGHTS = "_linf_plugins_has_other_weights"
"""The attribute of a module that has loaded a state dict without a description since it was described."""
WEIGHT_DIGESTS = "_linf_plugins_weight_digests"
"""The attribute of a layer, and the key in a state dict's metadata, that identifies the weights its note is about."""
_CFG_BEFORE_RECOGNITION = "_linf_plugins_previous_cfg"
_NOTE_PREFIX = "linf_plugins: "
_NOTE_FIELDS = ("input_size", "eps", "domain", "dataset", "pixel_max", "feature_names", "training_data", "plugins")
_DATA_CONFIG_FIELDS = ("input_size", "mean", "std", "crop_pct", "crop_mode", "interpolation")
_INPUT_FIELDS = (*_DATA_CONFIG_FIELDS, "domain", "pixel_max", "feature_names")


def _parse_object(value: object) -> Json:
    if not isinstance(value, dict):
        raise UsageError("expected a list of JSON objects")
    return value


@dataclass(frozen=True, repr=False)
class Description(Options):
    """The facts about a model that supply every command's defaults. None means unknown, or for `domain` unbounded."""

    input_size: Sequence[int] | None = flag(None, ListOf(integer(1)), "shape of one input")
    mean: Sequence[float] = flag((0.0,), ListOf(number(-math.inf)), "mean to subtract before the bare model")
    std: Sequence[float] = flag((1.0,), ListOf(number()), "std to divide by before the bare model")
    crop_pct: float = flag(1.0, number(), "fraction of the image that the centre crop keeps")
    crop_mode: str = flag("center", string, "timm's crop mode")
    interpolation: str = flag("bilinear", string, "timm's interpolation mode")
    label_names: Sequence[str] | None = flag(None, ListOf(str), "class name of each logit")
    eps: float | None = flag(None, number(), "radius that the model was trained for")
    domain: Sequence[float] | None = flag((0.0, 1.0), value_range, "smallest and largest value of an input")
    dataset: str | None = flag(None, string, "name of the training data")
    pixel_max: float | None = flag(None, number(), "value of white in the training data")
    feature_names: Sequence[str] | None = flag(None, ListOf(str), "column names of tabular training data")
    training_data: Sequence[Json] | None = flag(None, ListOf(_parse_object), "record of each set it was trained on")
    plugins: Sequence[str] = flag((), ListOf(string), "plugin modules that it was created with")
    is_recorded: bool = flag(False, boolean, "true if this package wrote the description, false for timm's defaults")
    is_domain_assumed: bool = flag(False, boolean, "true if neither training nor the user has stated the domain")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_radius("eps", self.eps, self.domain)

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if name != "training_data")  # it is long
        return f"Description({', '.join(shown)})"

    @property
    def data_config(self) -> Json:
        """The preprocessing, as timm's `resolve_data_config` would return it."""
        values = {key: getattr(self, key) for key in _DATA_CONFIG_FIELDS}
        return {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}

    @property
    def takes_images(self) -> bool:
        """Whether an input has channels, a height and a width."""
        return len(self.input_size or ()) == 3

    @property
    def is_tabular(self) -> bool:
        """Whether an input is a vector of features."""
        return len(self.input_size or ()) == 1

    @property
    def needs_normalization(self) -> bool:
        """Whether `mean` and `std` change the input."""
        return any(self.mean) or any(value != 1 for value in self.std)

    def with_changes(self, **changes: Any) -> Self:
        """Return a changed copy. A domain that is given here is no longer an assumption."""
        return replace(self, **changes, is_domain_assumed=self.is_domain_assumed and "domain" not in changes)

    def proof_domain(self, has_integer_pixels: bool = False) -> Sequence[float] | None:
        """Return the domain that certificates cover.

        An assumed domain serves to check the units of inputs and to limit attacks, but a certificate never relies on
        it: the weights may have lost a wider one. Only integer pixels are known to stay within [0, 1].
        """
        if self.domain is None or not self.is_domain_assumed or has_integer_pixels:
            return self.domain
        warnings.warn(
            "the model does not record its domain, so its certificates allow inputs of any size; if no input can "
            "leave [0, 1], give domain=(0, 1), which may certify more",
            stacklevel=1,
        )
        return None

    def as_pretrained_cfg(self) -> Json:
        """Return the entries of a `pretrained_cfg` that hold this description."""
        keys = (*_NOTE_FIELDS, "is_domain_assumed") if self.is_domain_assumed else _NOTE_FIELDS
        note = _NOTE_PREFIX + json.dumps({key: getattr(self, key) for key in keys})
        config = {**self.data_config, "label_names": self.label_names, "notes": (note,)}
        if not self.takes_images:  # timm accepts only image shapes
            del config["input_size"]
        return config

    @classmethod
    def from_pretrained_cfg(cls, config: Mapping[str, Any]) -> Self:
        """Return the description that a `pretrained_cfg` holds."""
        values = {key: config[key] for key in (*_DATA_CONFIG_FIELDS, "label_names") if config.get(key) is not None}
        names = values.get("label_names")
        if isinstance(names, dict):  # timm allows a mapping from class indices
            values["label_names"] = [names.get(n, names.get(str(n), n)) for n in range(1 + max(map(int, names)))]
        for note in _own_notes(config):
            with as_usage_error("the model's description is damaged"):
                values |= {**json.loads(note.removeprefix(_NOTE_PREFIX)), "is_recorded": True}
        return cls.from_mapping(values)


def _own_notes(config: Mapping[str, object]) -> list[str]:
    return [note for note in as_list(config.get("notes")) if str(note).startswith(_NOTE_PREFIX)]


def _read_note(note: str) -> Description:
    return Description.from_pretrained_cfg({"notes": (note,)})


def get_pretrained_cfg(model: nn.Module) -> Json:
    """Return the module's own `pretrained_cfg`, or an empty dict."""
    return getattr(model, "pretrained_cfg", {})


def _update_pretrained_cfg(model: nn.Module, entries: Json) -> None:
    vars(model)["pretrained_cfg"] = get_pretrained_cfg(model) | entries
    attach_description(model)


def _set_layer_note(layer: nn.Module, note: str) -> None:
    vars(layer)[_LAYER_NOTE] = note
    vars(layer).pop(WEIGHT_DIGESTS, None)
    carry_description_in_state_dict(layer)


def attach_description(model: nn.Module) -> None:
    """Make the description in a model's `pretrained_cfg` travel with its state dict, and with each of its layers."""
    for layer in model.modules():
        for name in (_LAYER_NOTE, WEIGHT_DIGESTS, _HAS_OTHER_WEIGHTS, _CFG_BEFORE_RECOGNITION):
            vars(layer).pop(name, None)
    for note in _own_notes(get_pretrained_cfg(model)):
        carry_description_in_state_dict(model)
        for layer in model.modules():
            if list(layer.parameters(recurse=False)):
                _set_layer_note(layer, note)


def revise_training_records(model: nn.Module, revise: Callable[[Sequence[Json]], list[Json]]) -> None:
    """Replace each training record that the model or any of its parts holds with `revise(record)`."""

    @cache
    def revised(note: str) -> str:
        description = _read_note(note)
        if not description.training_data:
            return note
        return replace(description, training_data=revise(description.training_data)).as_pretrained_cfg()["notes"][0]

    for part in model.modules():
        config = get_pretrained_cfg(part)
        for note in _own_notes(config):
            vars(part)["pretrained_cfg"] = config | {"notes": (revised(note),)}
            carry_description_in_state_dict(part)
        if _LAYER_NOTE in vars(part):
            _set_layer_note(part, revised(vars(part)[_LAYER_NOTE]))


def record_normalization(model: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
    """Store the normalisation that a bare model is being trained with, if it differs from the one that it records."""
    description = get_description(model)
    pairs = ((description.mean, mean), (description.std, std))
    is_same = all(len(old) in (1, len(new)) and np.allclose(old, new) for old, new in pairs)
    if not (is_same or normalizes_input(model)):
        vars(model)["pretrained_cfg"] = get_pretrained_cfg(model) | {"mean": tuple(mean), "std": tuple(std)}


def forget_class_names(model: nn.Module) -> None:
    """Remove the class names of a model and its parts, whose logits are being trained on labels of unknown meaning."""
    for part in model.modules():
        if get_pretrained_cfg(part).get("label_names"):
            vars(part)["pretrained_cfg"] = get_pretrained_cfg(part) | {"label_names": None}


def is_from_timm(model: nn.Module) -> bool:
    """Return True if `timm.create_model` built the module."""
    return "architecture" in get_pretrained_cfg(model)


def set_description(model: nn.Module, description: Description) -> None:
    """Store a description on a bare model."""
    _update_pretrained_cfg(model, {**description.as_pretrained_cfg(), "tag": None})


def description_entries(config: Json) -> Json:
    """Return the `pretrained_cfg` entries that hold the description in a `config.json`."""
    stored = config.get("pretrained_cfg", {})
    entries = {key: stored[key] for key in (*_DATA_CONFIG_FIELDS, "label_names", "notes") if stored.get(key)}
    return {"label_names": config.get("label_names"), "notes": None} | entries


def adopt_description(model: nn.Module, config: Json) -> None:
    """Store the description from a `config.json` on a bare model, in place of that of its previous weights."""
    _update_pretrained_cfg(model, description_entries(config))


def is_described(module: nn.Module) -> bool:
    """Return True if the module has a description of its own that is known to belong to its present weights."""
    return bool(_own_notes(get_pretrained_cfg(module))) and _HAS_OTHER_WEIGHTS not in vars(module)


def note_other_weights(module: nn.Module) -> None:
    """Let recognised weights replace the module's description. It is kept if they are not recognised."""
    if is_described(module):
        vars(module)[_HAS_OTHER_WEIGHTS] = True


def adopt_recognized(module: nn.Module, config: Json, has_same_layout: bool) -> None:
    """Describe a module whose weights were recognised. Loading other weights into it undoes this."""
    if has_same_layout:
        previous = get_pretrained_cfg(module)
        adopt_description(module, config)
        vars(module)[_CFG_BEFORE_RECOGNITION] = previous
        return
    for note in _own_notes(description_entries(config)):
        for layer in module.modules():
            if _LAYER_NOTE not in vars(layer) and list(layer.parameters(recurse=False)):
                _set_layer_note(layer, note)


def carry_description_in_state_dict(model: nn.Module) -> None:
    """Make `state_dict` and `load_state_dict` transfer the description, in metadata that `torch.save` keeps."""
    if isinstance(model, torch.jit.ScriptModule):  # it accepts no hooks
        return
    if _save_description not in model._state_dict_hooks.values():
        model.register_state_dict_post_hook(_save_description)
        model.register_load_state_dict_pre_hook(_load_description)


def _save_description(model: nn.Module, state_dict: object, prefix: str, metadata: Json) -> None:
    config = get_pretrained_cfg(model)
    if _own_notes(config):
        metadata[METADATA_KEY] = {"pretrained_cfg": description_entries({"pretrained_cfg": config})}
    for name in (_LAYER_NOTE, WEIGHT_DIGESTS):
        if name in vars(model):
            metadata[name] = vars(model)[name]


def _load_description(model: nn.Module, state_dict: object, prefix: str, metadata: Json, *_: object) -> None:
    if _CFG_BEFORE_RECOGNITION in vars(model):
        vars(model)["pretrained_cfg"] = vars(model)[_CFG_BEFORE_RECOGNITION]
        if not get_pretrained_cfg(model):
            del vars(model)["pretrained_cfg"]
        attach_description(model)
    note_other_weights(model)  # a description in the metadata clears this
    restore_description(model, metadata)


def restore_description(module: nn.Module, metadata: Json) -> None:
    """Give a module the description, if any, in its entry of a state dict's metadata."""
    if METADATA_KEY in metadata:
        adopt_description(module, metadata[METADATA_KEY])
    if _LAYER_NOTE in metadata:
        _set_layer_note(module, metadata[_LAYER_NOTE])
    if WEIGHT_DIGESTS in metadata:
        vars(module)[WEIGHT_DIGESTS] = metadata[WEIGHT_DIGESTS]


def _merge_provenance(descriptions: Iterable[Description]) -> Json:
    """Return the `training_data` and `plugins` of a model that is made of the described models."""
    records: dict[str, Json] = {}
    plugins: set[str] = set()
    for description in descriptions:
        records |= {json.dumps(record, sort_keys=True): record for record in description.training_data or ()}
        plugins.update(description.plugins)
    return {"training_data": list(records.values()) or None, "plugins": sorted(plugins)}


def shared_description(members: Sequence[nn.Module]) -> Description:
    """Return the description of an ensemble, whose members must accept the same input.

    The ensemble has a radius or a dataset only if all of its members share it.
    """
    descriptions = [get_description(member) for member in members]
    for n, member in enumerate(members):
        if normalizes_input(member):
            descriptions[n] = replace(descriptions[n], mean=(0.0,), std=(1.0,))
    fields: Json = _merge_provenance(descriptions) | {"label_names": shared_label_names(members)}
    for name in _INPUT_FIELDS:
        values = [getattr(each, name) for each in descriptions if _specifies(each, name)]
        for value in values:
            if value != values[0]:
                raise UsageError(f"an ensemble's members accept different inputs: {name} is {values[0]} and {value}")
            fields[name] = value
    for name in ("eps", "dataset"):
        if len({getattr(each, name) for each in descriptions}) > 1:
            fields[name] = None
    fields["is_recorded"] = any(each.is_recorded for each in descriptions)
    fields["is_domain_assumed"] = any(each.is_domain_assumed for each in descriptions)
    return replace(descriptions[0], **fields)


def _specifies(description: Description, field: str) -> bool:
    """Return False if a field only holds its default, which must not contradict another member's value."""
    return bool(description.input_size) or (field == "domain" and description.is_recorded)


def _described_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost submodules that have a `pretrained_cfg`."""
    for child in module.children():
        if get_pretrained_cfg(child):
            yield child
        else:
            yield from _described_parts(child)


def find_unapplied_normalization(wrapper: nn.Module) -> Description | None:
    """Return the description of a trained part whose input normalisation the wrapper is not known to apply."""
    for module in wrapper.modules():
        if isinstance(module, Normalize) or getattr(module, "original_name", None) == "Normalize":  # after TorchScript
            return None
    parts = map(get_description, _described_parts(wrapper))
    return next((part for part in parts if part.is_recorded and part.needs_normalization), None)


def _describe_wrapper(wrapper: nn.Module) -> Description:
    """Return what a user's module inherits from the described models inside it."""
    parts = [get_description(part) for part in _described_parts(wrapper)]
    if not parts:
        return Description()
    provenance = _merge_provenance(parts)
    if type(wrapper) in (nn.Sequential, Sequential):
        first = get_description(next(wrapper.children()))
        if first.is_recorded and not first.needs_normalization:
            # The first layer receives the input unchanged, but later layers may rearrange the classes.
            return replace(first, label_names=None, dataset=None, **provenance)
    return Description(**provenance)


def _describe_bare_model(model: nn.Module) -> Description:
    config = get_pretrained_cfg(model)
    if normalizes_input(model):
        description = Description.from_pretrained_cfg(config)
        input_size = getattr(model, "input_shape", description.input_size)
        return replace(description, mean=(0.0,), std=(1.0,), input_size=input_size)
    if is_from_timm(model):  # its channels and size may differ from those of its pretrained weights
        built_size = {"input_size": get_model_input_config(model)["input_size"]}
        return Description.from_pretrained_cfg(config | resolve_input_data_config(model, built_size))
    if config:
        return Description.from_pretrained_cfg(config)
    if type(model) is Ensemble:
        return shared_description(list(model.members))
    return _describe_wrapper(model)


def _descriptions_of_moved_layers(model: nn.Module) -> list[Description]:
    """Return what is known about layers that were trained as a part of another module."""
    own = _own_notes(get_pretrained_cfg(model))
    notes = dict.fromkeys(vars(layer).get(_LAYER_NOTE) for layer in model.modules())
    return [_read_note(note) for note in notes if note and note not in own]


def _assume_domain(description: Description, parts: Sequence[Description]) -> Description:
    """Give a model that records no domain [0, 1], or no limits if its input is tabular or a part has another domain."""
    is_unit = not description.is_tabular and all(part.domain == [0, 1] for part in parts)
    return replace(description, domain=(0.0, 1.0) if is_unit else None, is_domain_assumed=True)


def get_description(model: nn.Module) -> Description:
    """Return the description of any module, wrapped or not. It reads no file and does not run the model.

    `mean` and `std` are the normalisation that belongs in front of the bare model.
    """
    bare = bare_model(model)
    description = _describe_bare_model(bare)
    layers = _descriptions_of_moved_layers(bare)
    if layers:
        description = replace(description, **_merge_provenance([description, *layers]))
    if not description.is_recorded:
        description = _assume_domain(description, [*layers, *map(get_description, _described_parts(bare))])
    if any(_HAS_OTHER_WEIGHTS in vars(part) for part in bare.modules()):
        description = replace(description, is_domain_assumed=True)
    names = description.label_names
    if names and getattr(bare, "num_classes", len(names)) != len(names):  # the head has been replaced
        description = replace(description, label_names=None, dataset=None)
    wrapper = unwrap_model(model)
    if isinstance(wrapper, Normalized):
        std = [1 / scale for scale in wrapper.normalize.scale.flatten().tolist()]
        description = replace(description, mean=wrapper.normalize.mean.flatten().tolist(), std=std)
    return description


def add_normalization(model: nn.Module, description: Description) -> nn.Module:
    """Wrap a bare model in the input normalisation from its description, if it needs one."""
    if not description.needs_normalization:
        return model
    return Normalized(model, description.mean, description.std, description.is_tabular)


def with_normalization(
    model: nn.Module, mean: Sequence[float] | None = None, std: Sequence[float] | None = None
) -> nn.Module:
    """Put normalisation in front of a model, so that it accepts pixels in [0, 1]. The weights are shared.

    Args:
        model: Any model. One that is known to accept [0, 1] already is returned unchanged.
        mean: One number for each channel. The default comes from the model's `pretrained_cfg`.
        std: One number for each channel. The default comes from the model's `pretrained_cfg`.

    Examples:
        >>> resnet = linf_plugins.with_normalization(timm.create_model("test_resnet"))
        >>> resnet(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 1000])
    """
    if normalizes_input(model):
        if mean is not None or std is not None:
            raise UsageError("this model normalises its own input, so mean and std cannot be given")
        return model
    if (mean is None or std is None) and not hasattr(bare_model(model), "pretrained_cfg"):
        raise UsageError(f"{type(model).__name__} has no pretrained_cfg, so pass mean and std")
    own = get_description(model)
    return Normalized(model, own.mean if mean is None else mean, own.std if std is None else std, own.is_tabular)
