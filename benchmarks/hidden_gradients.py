"""The default worst case of an ordinary network, and of copies that keep its predictions and hide its gradients.

python benchmarks/hidden_gradients.py [--eps 0.05] [--limit 500]
"""

import argparse
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import linf_plugins


class Disguised(nn.Module):
    def __init__(self, net: nn.Module, run: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.net, self.run = net, run

    def forward(self, x: Tensor) -> Tensor:
        return self.run(self.net, x)


DISGUISES: dict[str, Callable[[nn.Module, Tensor], Tensor]] = {
    "as it is": lambda net, x: net(x),
    "logits × 100": lambda net, x: 100 * net(x),
    "input rounded to 8 bits": lambda net, x: net((255 * x).round() / 255),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--eps", type=float, default=0.05)
    parser.add_argument("--limit", type=int, default=500)
    args = parser.parse_args()
    train, test = (next(iter(torch.utils.data.DataLoader(linf_plugins.load_dataset(train=t), 10**4))) for t in (1, 0))
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Conv2d(1, 8, 5, 2), nn.ReLU(), nn.Flatten(), nn.Linear(1152, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    for images, labels in [*zip(train[0].split(100), train[1].split(100), strict=True)] * 5:
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()
    linf_plugins.evaluate(net, test, eps=args.eps, limit=8)  # so that no import is timed
    for name, run in DISGUISES.items():
        start = time.perf_counter()
        results = linf_plugins.evaluate(Disguised(net, run), test, eps=args.eps, limit=args.limit)
        seconds = time.perf_counter() - start
        print(f"{name}: clean {results['clean']:.1f}, worst case {results['worst_case']:.1f}, {seconds:.2f} s")
