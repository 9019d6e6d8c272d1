"""The format of packaged weights, which leaves out those that never give a neuron its distance.

In place of a matrix KEY, a file may hold:

- `KEY.kept`: a bit for each weight, as `numpy.packbits` lays them out along each row.
- `KEY.values`: the weights whose bit is set, row by row.
- `KEY.fill`: for each input, the value of all its other weights.

`recipes/pack_weights.py` writes such files.
"""

import numpy as np
import torch
from torch import Tensor


def unpacked(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """The same weights, with every matrix whole."""
    whole = dict(state_dict)
    for key in [name.removesuffix(".kept") for name in state_dict if name.endswith(".weight.kept")]:
        bits, values, fill = (whole.pop(f"{key}.{part}") for part in ("kept", "values", "fill"))
        kept = torch.from_numpy(np.unpackbits(bits.numpy(), axis=1, count=len(fill))).bool()
        whole[key] = fill.expand(kept.shape).masked_scatter(kept, values)
    return whole
