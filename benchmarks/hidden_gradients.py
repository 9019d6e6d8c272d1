"""Measure the worst case and the CPU time of the default evaluation.

The models are a certified network, an ordinary network, and copies of that which keep its predictions but hide its
gradients. The copies should get the same worst case as the original.

python benchmarks/hidden_gradients.py [--eps 0.05] [--limit 500] [--repeats 3] [--models NAME ...]
"""

import argparse
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import linf_plugins

Disguise = Callable[[nn.Module, Tensor], Tensor]

DISGUISES: dict[str, Disguise] = {
    "ordinary": lambda net, x: net(x),
    "scaled-logits": lambda net, x: 100 * net(x),
    "rounded-input": lambda net, x: net((255 * x).round() / 255),
}
MODELS = ("certified", *DISGUISES)


class Disguised(nn.Module):
    def __init__(self, net: nn.Module, disguise: Disguise) -> None:
        super().__init__()
        self.net = net
        self.disguise = disguise

    def forward(self, x: Tensor) -> Tensor:
        return self.disguise(self.net, x)


def train_ordinary_network() -> nn.Module:
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Conv2d(1, 8, 5, 2), nn.ReLU(), nn.Flatten(), nn.Linear(1152, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    batches = list(DataLoader(linf_plugins.load_dataset(), 100))
    for images, labels in batches * 5:
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()
    return net


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--eps", type=float, default=0.05, help="for the ordinary network and its copies")
    parser.add_argument("--limit", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=3, help="the shortest time is reported")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    args = parser.parse_args()

    test = next(iter(DataLoader(linf_plugins.load_dataset(train=False), 10**4)))
    net = train_ordinary_network()
    for name in args.models:
        model = "linf_dist_tiny.e01_fmnist" if name == "certified" else Disguised(net, DISGUISES[name])
        eps = None if name == "certified" else args.eps
        times = []
        for _ in range(args.repeats):
            start = time.process_time()
            results = linf_plugins.evaluate(model, test, eps=eps, limit=args.limit)
            times.append(time.process_time() - start)
        print(f"{name}: clean {results['clean']:.1f}, worst case {results['worst_case']:.1f}, {min(times):.3f} s")


if __name__ == "__main__":
    main()
