"""Recognise weights by their values, and give them back the description that a copy has lost.

A plain `dict` of tensors, `safetensors.torch.load_file`, TorchScript and `torch.export` all keep only the tensors. So
the description of every finished model that this package saves or loads is also stored in the user's cache folder,
under a digest of its weights. Weights that are not found there stay undescribed, and no certificate assumes anything
about them; see `Description.proof_domain`.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from ..utils.files import cache_folder, write_text
from .description import WEIGHT_DIGESTS, Description, Json, adopt_recognized, is_described

_SAMPLED_VALUES = 1024
_PRECISIONS = (torch.float32, torch.float16, torch.bfloat16)
"""A copy that was cast to one of these is recognised too."""


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.blake2b(b"\n".join(parts), digest_size=12).hexdigest()


def _weights_of(module: nn.Module, recurse: bool = True) -> list[Tensor]:
    """Return the parameters whose values can be read."""
    weights = (weight for weight in module.parameters(recurse) if type(weight) in (nn.Parameter, Tensor))
    return [weight for weight in weights if weight.is_floating_point() and not (weight.is_meta or weight.is_sparse)]


def _sample(weight: Tensor, precision: torch.dtype) -> bytes:
    step = (weight.numel() // _SAMPLED_VALUES) | 1  # an odd step does not stay in one column of a typical matrix
    return weight.detach().flatten()[::step].cpu().to(precision).float().numpy().tobytes()


def _layout_digest(module: nn.Module) -> str:
    """Return a digest of the names and types of a module's parts. TorchScript preserves both."""
    parts = module.named_modules()
    return _digest(f"{name} {getattr(part, 'original_name', type(part).__name__)}".encode() for name, part in parts)


def _layer_digest(layer: nn.Module, precision: torch.dtype) -> str:
    return _digest(_sample(weight, precision) for weight in _weights_of(layer, recurse=False))


def has_changed_weights(model: nn.Module) -> bool:
    """Return True if any layer's weights have changed since `remember_weights`, as they do in a user's own loop."""
    layers = [layer for layer in model.modules() if WEIGHT_DIGESTS in vars(layer)]
    return any(_layer_digest(layer, torch.float32) not in vars(layer)[WEIGHT_DIGESTS] for layer in layers)


def remember_weights(model: nn.Module, description: Description) -> None:
    """Store the description of a bare model whose weights are final. An unwritable cache folder is ignored."""
    weights = _weights_of(model)
    if not weights:
        return
    for layer in model.modules():
        if _weights_of(layer, recurse=False):
            vars(layer)[WEIGHT_DIGESTS] = [_layer_digest(layer, precision) for precision in _PRECISIONS]
    digests = [_digest(sorted(_sample(weight, precision) for weight in weights)) for precision in _PRECISIONS]
    path = cache_folder("descriptions") / f"{'-'.join([_layout_digest(model), *digests])}.json"
    entries = description.as_pretrained_cfg()
    text = json.dumps({"label_names": entries.pop("label_names"), "pretrained_cfg": entries})
    with suppress(OSError):
        if not path.is_file() or path.read_text(errors="replace") != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, text)


def _description_files() -> list[Path]:
    with suppress(OSError):
        return sorted(cache_folder("descriptions").glob("[0-9a-f]*.json"))
    return []


def _files_by_digest() -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {}
    for path in _description_files():
        for digest in path.stem.split("-")[1:]:
            files.setdefault(digest, []).append(path)
    return files


def with_records_of_fine_tunes(record: Sequence[Json]) -> list[Json]:
    """Return a training record, extended by that of every remembered model whose record includes it."""
    extended = list(record)
    for path in _description_files():
        with suppress(OSError, ValueError, KeyError):
            other = Description.from_pretrained_cfg(json.loads(path.read_text())["pretrained_cfg"]).training_data or ()
            if all(entry in other for entry in record):
                extended += [entry for entry in other if entry not in extended]
    return extended


def recognize_weights(model: nn.Module) -> None:
    """Give each undescribed part of a module the description that is stored for its weights, if there is one.

    The same weights in another arrangement of layers may receive other input, so they get only what moved layers keep.
    """
    if is_described(model):
        return
    files = _files_by_digest()
    sample = cache(partial(_sample, precision=torch.float32))
    pending = [model] if files else []
    while pending:
        part = pending.pop()
        if is_described(part):
            continue
        paths = files.get(_digest(sorted(map(sample, _weights_of(part)))), [])
        same_layout = [path for path in paths if path.name.startswith(_layout_digest(part))]
        for path in (same_layout or paths)[:1]:
            with suppress(OSError, ValueError):
                adopt_recognized(part, json.loads(path.read_text()), has_same_layout=bool(same_layout))
        if not same_layout:
            pending += part.children()
