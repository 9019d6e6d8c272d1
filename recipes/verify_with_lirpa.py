"""Compare the verdicts of `certify` with those of auto_LiRPA's interval bounds, on the first images of a test set.

    python recipes/verify_with_lirpa.py MODEL --eps EPS --data-dir DIR [--limit 200]

Install auto_LiRPA from https://github.com/Verified-Intelligence/auto_LiRPA first. It receives only a graph of PyTorch's
own operations, so none of this package's kernels or rules take part in its verdicts. The exit status is 1 if a verdict
differs by more than a rounding tie.
"""

import argparse
import sys
from fractions import Fraction

import torch
from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm
from torch import Tensor

import linf_plugins

TIE = 1e-4
"""auto_LiRPA does not model rounding, so verdicts may differ where its margin is this close to 0."""


def worst_margins(bounded: BoundedModule, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Return auto_LiRPA's lower bound on how far each label's logit leads all others."""
    box = PerturbationLpNorm(x_L=(images - eps).clamp(0, 1), x_U=(images + eps).clamp(0, 1))
    lower, upper = bounded.compute_bounds(x=(BoundedTensor(images, box),), method="IBP")
    rivals = upper.scatter(1, labels[:, None], -torch.inf).amax(1)
    return lower.gather(1, labels[:, None])[:, 0] - rivals


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a plain or pruned ℓ∞-dist net, or an ensemble of them: a timm name or a folder")
    parser.add_argument("--eps", type=Fraction, required=True, help="the radius, such as 0.3 or 8/255")
    parser.add_argument("--data-dir", help="the dataset; by default the bundled Fashion-MNIST sample")
    parser.add_argument("--limit", type=int, default=200, help="the number of test images")
    parser.add_argument("--batch-size", type=int, default=20, help="use 2 for a large net that is not pruned")
    args = parser.parse_args()

    model = linf_plugins.load_model(args.model)
    eps = float(args.eps)
    dataset = torch.utils.data.Subset(linf_plugins.load_dataset(args.data_dir, train=False), range(args.limit))
    bounded = BoundedModule(linf_plugins.to_plain_torch(model), dataset[0][0][None])
    ours = []
    margins = []
    for images, labels in torch.utils.data.DataLoader(dataset, args.batch_size):
        ours.append(linf_plugins.certify(model, images, labels, eps).certified)
        margins.append(worst_margins(bounded, images, labels, eps))
    certified = torch.cat(ours)
    margin = torch.cat(margins)
    differs = certified != (margin > 0)
    ties = differs & (margin.abs() < TIE)
    print(f"{len(margin)} images at ε = {eps:.4g}: certify proves {certified.sum()}, auto_LiRPA {(margin > 0).sum()}")
    print(f"{differs.sum()} verdicts differ, of which {ties.sum()} are rounding ties")
    return int((differs & ~ties).any())


if __name__ == "__main__":
    sys.exit(main())
