"""Learning about a model by running it once."""

import torch
from torch import Tensor, nn

from ..utils.errors import refusals_of
from .borrowing import dtype_of, evaluating
from .logits import class_logits


def count_classes(model: nn.Module, inputs: Tensor) -> int:
    """From a pass over the first input, which changes nothing."""
    refusal = f"the model does not take {inputs.dtype} inputs of shape {tuple(inputs.shape[1:])}"
    with torch.no_grad(), evaluating(model), refusals_of(refusal):
        output = model(inputs[:1].to(dtype_of(model), copy=True))
    torch.clear_autocast_cache()  # or a training pass could reuse these casts of the weights, which have no gradient
    return class_logits(output).shape[1]
