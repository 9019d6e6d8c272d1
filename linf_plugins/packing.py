"""`pack_weights`."""

import os
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from .evaluation import EvalConfig
from .evaluation.models import load_models, training_inputs
from .layers import Distance
from .layers.branches import nets_by_prefix
from .loading import Model
from .models import ChainNet
from .models.weight_packing import pack_matrix
from .ops import lp_distance
from .runs import check_outputs, output_file
from .utils.errors import UsageError
from .utils.files import write_bytes
from .utils.values import number, parse_value

_BATCH = 1000


@torch.enable_grad()
def needed_weights(weight: Tensor, inputs: Tensor, fill: Tensor) -> Tensor:
    """The weights that give a neuron's distance on some input, and those whose stand-in would exceed it."""
    weight, kept = weight.detach().clone().requires_grad_(), torch.zeros_like(weight, dtype=torch.bool)
    for batch in inputs.split(_BATCH):
        distances = lp_distance(batch, weight)
        kept |= torch.autograd.grad(distances, weight, 1 + torch.rand_like(distances))[0] != 0  # random: none cancel
        # The most that a stand-in exceeds a distance by is itself an ℓ∞ distance, taken along the batch, once a
        # shift has made every difference positive.
        reach, shift = (batch - fill).abs(), distances.detach().max()
        kept |= lp_distance(distances.detach().T, reach.T + shift) > shift
    return kept


def _packed(net: Any, inputs: Tensor) -> dict[str, Tensor]:
    blocks: Any = net.blocks if isinstance(net, ChainNet) else None
    if blocks is None or any(type(block[0]) is not Distance or block[0].keep < 1 for block in blocks):
        raise UsageError("only fully connected ℓ∞-dist nets, and ensembles of them, can be packed")
    stored = {key: value if key.startswith("normalize") else value.half() for key, value in net.state_dict().items()}
    inputs = net.stem(net.normalize(inputs)).flatten(1)
    for n, block in enumerate(blocks):
        key, fill = f"blocks.{n}.0.weight", (inputs.amin(0) + inputs.amax(0)) / 2
        stored |= pack_matrix(key, stored.pop(key), needed_weights(net.get_parameter(key), inputs, fill), fill)
        inputs = torch.cat([block(batch) for batch in inputs.split(_BATCH)])
    return stored


def pack_weights(model: Model, file: str | os.PathLike, data_dir: Any = None, noise: float | None = None) -> None:
    """Store an ℓ∞-dist net's weights in a fraction of the space, in the format of those inside the package.

    A hidden neuron keeps the weights that it needs for the same output on every training image, and on a noisy copy of
    each. The others move to the middle of their input's range. The head stays whole, and all weights become float16.
    The result is a slightly different network, so evaluate it anew.

    Args:
        model: A fully connected net, or an ensemble of them, as for `evaluate`.
        file: The safetensors file to write.
        data_dir: The data that it was trained on. By default a run's own, or for a Fashion-MNIST model the sample.
        noise: How far each pixel of a copy moves. By default the model's radius.

    Example:
        >>> linf_plugins.pack_weights("linf_dist_tiny.e01_fmnist", "packed.safetensors")  # doctest: +SKIP
    """
    path = parse_value("file", file, output_file)
    with load_models([model], None, EvalConfig(device="cpu")) as (loaded,), torch.no_grad(), torch.random.fork_rng([]):
        description, own = loaded.description, loaded.run.args() if loaded.run else {}
        check_outputs([path], [*loaded.files, data_dir, own.get("data_dir")])
        images = torch.cat(list(training_inputs(loaded, data_dir)))
        torch.manual_seed(0)
        size = parse_value("noise", (description.eps or 0.1) if noise is None else noise, number())
        noisy = (images + size * torch.randn_like(images).sign()).clamp(*description.domain or (-torch.inf, torch.inf))
        nets = nets_by_prefix(loaded.model)
        both = torch.cat([images, noisy])
        stored = {prefix + key: value for prefix, net in nets.items() for key, value in _packed(net, both).items()}
    write_bytes(path, safetensors.torch.save(stored))
