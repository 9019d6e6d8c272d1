"""The format of packaged weights, which leaves out those that never give a neuron its distance.

In place of a matrix KEY, a file may hold:

- `KEY.kept`: a bit for each weight, as `numpy.packbits` lays them out along each row.
- `KEY.values`: the weights whose bit is set, row by row.
- `KEY.fill`: for each input, the value of all its other weights.

`linf_plugins.pack_weights` writes such files.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from ..utils.errors import UsageError

_PARTS = ("kept", "values", "fill")


def pack_matrix(key: str, weight: Tensor, kept: Tensor, fill: Tensor) -> dict[str, Tensor]:
    parts = torch.from_numpy(np.packbits(kept.numpy(), axis=1)), weight[kept].half(), fill.half()
    return {f"{key}.{name}": part for name, part in zip(_PARTS, parts, strict=True)}


def _matrix(key: str, stored: dict[str, Tensor], shape: torch.Size | None) -> Tensor:
    """The sizes are checked first, since the bits unpack to 32 times their size."""
    if shape is None or len(shape) != 2:
        raise UsageError(f"the weights are for a different depth or architecture: the model has no matrix {key}")
    bits, values, fill = (stored.get(f"{key}.{part}", torch.empty(0)) for part in _PARTS)
    if (bits.dtype, bits.shape, fill.shape) != (torch.uint8, (shape[0], math.ceil(shape[1] / 8)), shape[1:]):
        raise UsageError(
            f"the weights are for a different width, or are cut short: the model's {key} is {tuple(shape)}, "
            f"but the file has {tuple(bits.shape)} bytes of bits, for {fill.numel():,} inputs"
        )
    kept = torch.from_numpy(np.unpackbits(bits.numpy(), axis=1, count=len(fill))).bool()
    if values.shape != (int(kept.sum()),) or values.dtype != fill.dtype:
        raise UsageError(f"the packed {key} is damaged: it keeps {kept.sum():,} weights, but holds {values.numel():,}")
    return fill.expand(shape).masked_scatter(kept, values)


def unpack_state_dict(stored: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """The same weights, with every matrix whole."""
    shapes, whole = {key: tensor.shape for key, tensor in model.named_parameters()}, dict(stored)
    for key in [name.removesuffix(".kept") for name in stored if name.endswith(".weight.kept")]:
        whole[key] = _matrix(key, stored, shapes.get(key))
        for part in _PARTS:
            whole.pop(f"{key}.{part}", None)
    return whole
