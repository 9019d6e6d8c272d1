"""`export`."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from ..errors import UsageError, refusals_of
from ..evaluation import Subject
from ..exporting import as_onnx, is_bit_exact
from ..exporting.plain_torch import exportable_layers
from ..files import write_bytes
from ..layers import Dense, DenseConv, Distance, DistanceConv, Normalize
from ..values import Several, parsed, whole
from .evaluation_settings import Loading, output_file
from .subjects import Model, loaded

input_shape = Several(whole(1))


def _own_shape(subject: Subject) -> Sequence[int]:
    first = exportable_layers(subject.model)[0]
    if stated := getattr(subject.bare, "input_shape", None):
        return stated
    if isinstance(first, Distance | Dense) and not isinstance(first, DistanceConv | DenseConv):
        return [first.in_features]
    if isinstance(first, Normalize) and first.mean.ndim == 1:
        return first.mean.shape
    raise UsageError(f"{subject.name} does not say what it takes; give --input-size, such as 3 32 32")


def export(
    model: Model,
    onnx: str | os.PathLike,
    *,
    checkpoint: str | os.PathLike | None = None,
    model_kwargs: dict[str, Any] | None = None,
    input_size: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Write a certifiable model as an ONNX file for any batch size, as `linf export` does.

    Args:
        model: As for `evaluate`.
        onnx: The file. Its input is `images`, not normalised, and its output `logits`.
        checkpoint: As for `evaluate`.
        model_kwargs: As for `evaluate`.
        input_size: The shape of one input, for a module that does not say.

    Returns:
        `input_size`, `eps`, and `bit_exact`: whether the file's logits are the model's, so that its proofs carry over.

    Example:
        >>> linf_plugins.export(timm.create_model("linf_dist_tiny", depth=2, width=8), "net.onnx")["bit_exact"]
        True
    """
    path = parsed("onnx", onnx, output_file)
    with loaded([model], [checkpoint], None, Loading(model_kwargs=model_kwargs, device="cpu")) as opened:
        (subject,) = opened.subjects
        exportable_layers(subject.model)
        shape = parsed("input_size", input_size, input_shape) if input_size else list(_own_shape(subject))
        with refusals_of(f"{subject.name} does not take inputs of shape {tuple(shape)}"), torch.no_grad():
            subject.model(torch.zeros(1, *shape))
        notes = {"input_size": shape, "eps": subject.eps, "bit_exact": is_bit_exact(subject.model)}
        write_bytes(path, as_onnx(subject.model, shape, {key: str(value) for key, value in notes.items()}))
    return notes
