"""Time a hybrid net's training step with 10, 200 and 1,000 classes, in CPU time: python benchmarks/many_classes.py"""

import statistics
import time
from collections.abc import Callable

import timm
import torch

import linf_plugins

BATCH_SIZE = 256
ROUNDS = 15


def create_step(classes: int) -> Callable[[], float]:
    """Return a function that takes one training step at the first relaxation, and returns its duration."""
    model = timm.create_model("linf_dist_hybrid_tiny", num_classes=classes, width=512, head_width=512)
    task = linf_plugins.CertifiedTask(model, eps=0.1, steps=10**6)
    optimizer = task.create_optimizer()
    images = torch.rand(BATCH_SIZE, 1, 28, 28)
    labels = torch.randint(classes, (BATCH_SIZE,))

    def step() -> float:
        start = time.process_time()
        optimizer.zero_grad()
        task(images, labels)["loss"].backward()
        optimizer.step()
        return time.process_time() - start

    return step


if __name__ == "__main__":
    steps = {classes: create_step(classes) for classes in (10, 200, 1000)}
    rounds = [{classes: step() for classes, step in steps.items()} for _ in range(ROUNDS)]
    seconds = {classes: statistics.median(times[classes] for times in rounds) for classes in steps}
    for classes, duration in seconds.items():
        print(f"{classes} classes: {1e3 * duration:.1f} ms, {duration / seconds[10]:.2f} steps with 10")
