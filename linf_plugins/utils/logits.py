"""Convert model outputs to logits, and labels to class indices."""

import warnings
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from .errors import UsageError, as_usage_error
from .modules import dtype_of, eval_mode


def extract_logits(output: object) -> Tensor:
    """Return the logits from a tensor, from a mapping or an object with `logits`, or from the start of a tuple."""
    found = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if isinstance(found, tuple | list) and found:
        found = found[0]
    if not isinstance(found, Tensor):
        raise UsageError(f"the model must return logits, but returns a {type(output).__name__} with none in it")
    return found


def class_logits(output: object, batch_size: int) -> Tensor:
    """Return logits of shape (batch, classes). A single logit z is the score of class 1, and becomes (0, z).

    A model that ends in `squeeze()` drops either axis if its length is 1. Only the batch size tells which is left.
    """
    logits = extract_logits(output)
    shape = tuple(logits.shape)
    if logits.ndim < 2:
        logits = logits.reshape(1, -1) if batch_size == 1 else logits.reshape(-1, 1)
    if logits.ndim != 2 or len(logits) != batch_size:
        raise UsageError(
            f"the model must return (batch, classes) logits, but returns the shape {shape} for a batch of {batch_size}"
        )
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


class ClassLogits(nn.Module):
    """Adapt any model for attacks: it takes float32, returns `class_logits`, and always has an input gradient."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.training = module.training

    def forward(self, x: Tensor) -> Tensor:
        inputs = x.to(dtype_of(self.module), copy=True)  # the model may change its input in place
        logits = class_logits(self.module(inputs), len(x)).float()
        return logits + 0 * x.flatten(1)[:, :1] if x.requires_grad else logits


@torch.no_grad()
def predict_classes(model: nn.Module, inputs: Tensor) -> Tensor:
    """Return the predicted classes, with -1 where a logit is NaN, which argmax would treat as the largest."""
    logits = class_logits(model(inputs.clone()), len(inputs))  # the model may change its input in place
    is_number = ~logits.isnan().any(1)
    if not is_number.all():
        warnings.warn("some logits are NaN, and their images count as misclassified", stacklevel=1)
    return logits.argmax(1).where(is_number, -1)


def squeeze_labels(labels: Tensor) -> Tensor:
    """Reshape labels of shape (N, 1), as MedMNIST and Keras store them, to (N,)."""
    return labels[:, 0] if labels.shape[1:] == (1,) else labels


def class_indices(labels: object, count: int, classes: int | None = None) -> Tensor:
    """Validate the labels of `count` inputs, and return them as int64. This synchronises with the device."""
    if isinstance(labels, np.ndarray):
        labels = labels.copy()  # torch rejects negative strides, and warns about read-only arrays
    indices = squeeze_labels(torch.as_tensor(labels))
    if indices.shape != (count,) or (indices.is_floating_point() and not torch.equal(indices, indices.round())):
        found = f"{indices.dtype} {tuple(indices.shape)}"
        raise UsageError(f"expected one class index for each of {count} images, but labels are {found}")
    indices = indices.long()
    if count and (indices.min() < 0 or (classes and indices.max() >= classes)):
        allowed = f"lie in 0 to {classes - 1}" if classes else "not be negative"
        raise UsageError(f"labels must {allowed}, but range over {int(indices.min())} to {int(indices.max())}")
    return indices


def count_classes(model: nn.Module, inputs: Tensor) -> int:
    """Return the number of logits, from a forward pass on the first input that leaves the model unchanged."""
    refusal = f"the model does not take {inputs.dtype} inputs of shape {tuple(inputs.shape[1:])}"
    with torch.no_grad(), eval_mode(model), as_usage_error(refusal):
        output = model(inputs[:1].to(dtype_of(model), copy=True))
    torch.clear_autocast_cache()  # otherwise training could reuse these casts of the weights, which have no gradient
    return class_logits(output, 1).shape[1]
