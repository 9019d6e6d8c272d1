"""Store an ℓ∞-dist net's weights in a fraction of the space, in the format of those inside the package.

    python recipes/pack_weights.py MODEL FILE --data-dir DIR

A hidden neuron keeps the weights that it needs for the same output on every training image, and on a noisy copy of
each. The others move to the middle of their input's range. The head stays whole, and all weights become float16. The
result is a slightly different network, so evaluate it anew. An ensemble's members are packed one by one.
"""

import argparse

import numpy as np
import timm
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

import linf_plugins
from linf_plugins.layers import Ensemble

BATCH = 1000


def needed(weight: Tensor, inputs: Tensor, fill: Tensor) -> Tensor:
    """The weights that give a neuron's distance on some input, and those whose stand-in would exceed it."""
    weight, kept = weight.clone().requires_grad_(), torch.zeros_like(weight, dtype=torch.bool)
    for batch in inputs.split(BATCH):
        distances = linf_plugins.lp_distance(batch, weight)
        kept |= torch.autograd.grad(distances, weight, 1 + torch.rand_like(distances))[0] != 0  # random: none cancel
        # The most that a stand-in exceeds a distance by is itself an ℓ∞ distance, taken along the batch, once a
        # shift has made every difference positive.
        reach, shift = (batch - fill).abs(), distances.detach().max()
        kept |= linf_plugins.lp_distance(distances.detach().T, reach.T + shift) > shift
    return kept


def packed(net: nn.Module, images: Tensor) -> dict[str, Tensor]:
    stored = {key: value if key.startswith("normalize") else value.half() for key, value in net.state_dict().items()}
    inputs = net.normalize(images).flatten(1)
    for number, block in enumerate(net.blocks):
        key, fill = f"blocks.{number}.0.weight", (inputs.amin(0) + inputs.amax(0)) / 2
        kept = needed(block[0].weight, inputs, fill)
        stored[f"{key}.kept"] = torch.from_numpy(np.packbits(kept.numpy(), axis=1))
        stored[f"{key}.values"], stored[f"{key}.fill"] = stored.pop(key)[kept], fill.half()
        inputs = torch.cat([block(batch) for batch in inputs.split(BATCH)])
        print(f"{key}: {kept.float().mean():.1%} kept")
    return stored


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a fully connected net or an ensemble of them: a timm name, or local-dir:RUN")
    parser.add_argument("file")
    parser.add_argument("--data-dir")
    parser.add_argument("--noise", type=float, default=0.1, help="how far each pixel of a copy moves: the net's radius")
    args = parser.parse_args()
    torch.manual_seed(0)
    model = timm.create_model(args.model, pretrained=True).eval().requires_grad_(False)
    images = torch.stack([image for image, _ in linf_plugins.load_dataset(args.data_dir)])
    noisy = (images + args.noise * torch.randn_like(images).sign()).clamp(0, 1)
    images = torch.cat([images, noisy])

    if isinstance(model, Ensemble):
        members = [packed(member, images) for member in model.members]
        stored = {f"members.{n}.{key}": value for n, member in enumerate(members) for key, value in member.items()}
    else:
        stored = packed(model, images)
    save_file(stored, args.file)
