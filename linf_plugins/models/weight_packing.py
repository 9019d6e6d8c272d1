"""The packed format of weights, which omits the weights that never determine a neuron's distance.

In place of a matrix KEY, a file may hold:

- `KEY.kept`: a bit for each weight, as `numpy.packbits` lays them out along each row.
- `KEY.values`: the weights whose bit is set, row by row.
- `KEY.fill`: for each column, the value of the weights whose bit is not set.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from ..utils.errors import UsageError

_PARTS = ("kept", "values", "fill")


def _unpack_matrix(key: str, stored: dict[str, Tensor], shape: torch.Size | None) -> Tensor:
    """Return the dense matrix. Sizes are checked first, because each bit unpacks to a 32-bit float."""
    if shape is None or len(shape) != 2:
        raise UsageError(f"the weights are for a different depth or architecture: the model has no matrix {key}")
    bits, values, fill = (stored.get(f"{key}.{part}", torch.empty(0)) for part in _PARTS)
    if (bits.dtype, bits.shape, fill.shape) != (torch.uint8, (shape[0], math.ceil(shape[1] / 8)), shape[1:]):
        raise UsageError(
            f"the weights are for a different width, or are truncated: the model's {key} is {tuple(shape)}, "
            f"but the file has {tuple(bits.shape)} bytes in its bit mask, for {fill.numel():,} inputs"
        )
    kept = torch.from_numpy(np.unpackbits(bits.numpy(), axis=1, count=len(fill))).bool()
    if values.shape != (int(kept.sum()),) or values.dtype != fill.dtype:
        raise UsageError(f"the packed {key} is damaged: it keeps {kept.sum():,} weights, but holds {values.numel():,}")
    return fill.expand(shape).masked_scatter(kept, values)


def unpack_state_dict(stored: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict with every packed matrix made dense."""
    shapes = {key: tensor.shape for key, tensor in model.named_parameters()}
    unpacked = dict(stored)
    for key in [name.removesuffix(".kept") for name in stored if name.endswith(".weight.kept")]:
        unpacked[key] = _unpack_matrix(key, stored, shapes.get(key))
        for part in _PARTS:
            unpacked.pop(f"{key}.{part}", None)
    return unpacked
