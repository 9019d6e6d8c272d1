"""`export`."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch

from ..certification.rules import is_reproducible
from ..evaluation import EvalConfig
from ..evaluation.models import load_models
from ..layers import Dense, DenseConv, Distance, DistanceConv, Normalize
from ..loading import LoadedModel, Model
from ..runs import check_outputs, output_file
from ..utils.errors import UsageError, as_usage_error
from ..utils.files import write_bytes
from ..utils.values import ListOf, integer, parse_value
from .onnx_file import as_onnx, logits_of
from .plain_torch import exportable_layers

input_shape = ListOf(integer(1))
_TRIAL_INPUTS = 4


def _own_shape(loaded: LoadedModel) -> Sequence[int]:
    first = exportable_layers(loaded.on_pixels)[0]
    if stated := loaded.description.input_size:
        return stated
    if isinstance(first, Distance | Dense) and not isinstance(first, DistanceConv | DenseConv):
        return [first.in_features]
    if isinstance(first, Normalize) and first.mean.ndim == 1:
        return first.mean.shape
    raise UsageError(f"{loaded.name} does not say what it takes; give --input-size, such as 3 32 32")


def export(
    model: Model,
    onnx: str | os.PathLike,
    *,
    checkpoint: str | os.PathLike | None = None,
    model_kwargs: dict[str, Any] | None = None,
    input_size: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Write a certifiable model as an ONNX file for any batch size, as `linf export` does.

    The file is run with onnxruntime before it is written, and refused if its logits are not the model's.

    Args:
        model: As for `evaluate`.
        onnx: The file. Its input is `images`, not normalised, and its output `logits`.
        checkpoint: As for `evaluate`.
        model_kwargs: As for `evaluate`.
        input_size: The shape of one input, for a module that does not say.

    Returns:
        `input_size`, `eps`, and `bit_exact`: whether the file's logits are the model's bit for bit, both by its
        layers' rules and in that trial, so that its proofs carry over.

    Example:
        >>> linf_plugins.export(timm.create_model("linf_dist_tiny", depth=2, width=8), "net.onnx")["bit_exact"]
        True
    """
    path = parse_value("onnx", onnx, output_file)
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise UsageError(f"exporting needs the onnx extra: pip install {' '.join(missing)}")
    with load_models([model], checkpoint, EvalConfig(model_kwargs=model_kwargs, device="cpu")) as (loaded,):
        check_outputs([path], loaded.files)
        exportable_layers(network := loaded.on_pixels.eval())
        shape = parse_value("input_size", input_size, input_shape) if input_size else list(_own_shape(loaded))
        images = torch.rand(_TRIAL_INPUTS, *shape, generator=torch.Generator().manual_seed(0))
        with as_usage_error(f"{loaded.name} does not take inputs of shape {tuple(shape)}"), torch.no_grad():
            expected = network(images)
        exported = as_onnx(network, shape)
    logits = logits_of(exported, images)
    if logits.shape != expected.shape or (logits - expected).abs().max() > 1e-3 * expected.abs().max():
        raise UsageError(f"onnxruntime gives other logits than {loaded.name} does, so no file was written")
    is_exact = is_reproducible(network) and torch.equal(logits, expected)
    notes = {"input_size": shape, "eps": loaded.description.eps, "bit_exact": is_exact}
    for key, value in notes.items():
        exported.metadata_props.add(key=key, value=str(value))
    write_bytes(path, exported.SerializeToString())
    return notes
