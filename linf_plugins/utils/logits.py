"""Convert model outputs to logits, and labels to class indices."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .errors import UsageError, as_usage_error
from .modules import dtype_of, eval_mode


def extract_logits(output: Any) -> Tensor:
    """A tensor itself, the `logits` of a mapping or a transformers output, or the first of a tuple."""
    found = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if isinstance(found, tuple | list) and found:
        found = found[0]
    if not isinstance(found, Tensor):
        raise UsageError(f"the model must return logits, but returns a {type(output).__name__} with none in it")
    return found


def class_logits(output: Any) -> Tensor:
    """(batch, classes). A single logit z speaks for class 1, and becomes (0, z)."""
    logits = extract_logits(output)
    if logits.ndim == 1 or logits.shape[1:] == (1,):
        logits = logits.reshape(-1, 1)
        return torch.cat([torch.zeros_like(logits), logits], 1)
    if logits.ndim != 2:
        raise UsageError(f"the model must return (batch, classes) logits, but returns the shape {tuple(logits.shape)}")
    return logits


class ClassLogits(nn.Module):
    """Any model, as attacks expect it: float32 in, `class_logits` out, and with a gradient, if only one of zeros."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.training = module, module.training

    def forward(self, x: Tensor) -> Tensor:
        logits = class_logits(self.module(x.to(dtype_of(self.module), copy=True))).float()  # it may work in place
        return logits + 0 * x.flatten(1)[:, :1] if x.requires_grad else logits


def squeeze_labels(labels: Tensor) -> Tensor:
    """Labels of shape (N, 1), as MedMNIST and Keras have them, as (N,)."""
    return labels[:, 0] if labels.shape[1:] == (1,) else labels


def class_indices(labels: Any, count: int, classes: int | None = None) -> Tensor:
    """One int64 for each of `count` inputs, or an error. The labels are read, so a GPU is waited for."""
    labels = squeeze_labels(torch.as_tensor(labels))
    if labels.shape != (count,) or (labels.is_floating_point() and not torch.equal(labels, labels.round())):
        raise UsageError(
            f"expected one class index for each of {count} images, but labels are {labels.dtype} {tuple(labels.shape)}"
        )
    labels = labels.long()
    if count and (labels.min() < 0 or (classes and labels.max() >= classes)):
        allowed = f"lie in 0 to {classes - 1}" if classes else "not be negative"
        raise UsageError(f"labels must {allowed}, but range over {int(labels.min())} to {int(labels.max())}")
    return labels


def count_classes(model: nn.Module, inputs: Tensor) -> int:
    """From a pass over the first input, which changes nothing."""
    refusal = f"the model does not take {inputs.dtype} inputs of shape {tuple(inputs.shape[1:])}"
    with torch.no_grad(), eval_mode(model), as_usage_error(refusal):
        output = model(inputs[:1].to(dtype_of(model), copy=True))
    torch.clear_autocast_cache()  # or a training pass could reuse these casts of the weights, which have no gradient
    return class_logits(output).shape[1]
