"""Learning about a model by running it once."""

import torch
from torch import Tensor, nn

from ..errors import UsageError
from .borrowing import evaluating
from .logits import class_logits


def count_classes(model: nn.Module, inputs: Tensor) -> int:
    """From a pass over the first input, which changes nothing."""
    with torch.no_grad(), evaluating(model):
        try:
            output = model(inputs[:1])
        except (AssertionError, RuntimeError) as error:
            if not any(word in str(error) for word in ("shape", "size", "channels", "dimension", "match", "type")):
                raise
            raise UsageError(
                f"the model does not take float32 inputs of shape {tuple(inputs.shape[1:])}: {error}"
            ) from error
    return class_logits(output).shape[1]
