"""Time a run of `fashion-mnist-cpu` in this tree and in an earlier commit, from steps at points of its schedule.

    python benchmarks/against_commit.py COMMIT --data-dir FASHION_MNIST

Each version runs in a process of its own. They take turns on the same batch of training images, so that a busy spell
slows both alike. Version 0.1 has no public way to take one step, so this script uses the package's private names.
"""

import argparse
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch

ROOT = Path(__file__).parent.parent
POINTS, ROUNDS, BATCH = 16, 7, 512
WEIGHTS = {
    "trained": {"model": "linf_dist_mini.e01_fmnist_cpu", "pretrained": True, "model_kwargs": {}},
    "untrained": {},
}


def use_version(folder: Path) -> None:
    sys.path.insert(0, str(folder))
    import linf_plugins

    if not Path(linf_plugins.__file__).is_relative_to(folder):
        raise ImportError(f"wanted the package in {folder}, but got {linf_plugins.__file__}")


@cache
def stepper_for(weights: str) -> Any:
    """With no learning rate, steps leave the weights as they are."""
    from linf_plugins.data import Shard
    from linf_plugins.training import assembly, resolve

    torch.manual_seed(0)
    settings = resolve("fashion-mnist-cpu", {"num_classes": 10, "lr": 0, **WEIGHTS[weights]})
    model = assembly.build_model(settings, load_weights=settings.pretrained)
    return assembly.build_stepper(model, settings, assembly.data_config(model, settings), torch.device("cpu"), Shard())


def time_step(weights: str, progress: float, images: Any, labels: Any) -> tuple[float, float]:
    """p, and the milliseconds of the second of two steps. The first warms the caches."""
    stepper, batch = stepper_for(weights), (torch.from_numpy(images), torch.from_numpy(labels))
    p = stepper.task.before_step(progress)["p"]
    for _ in range(2):
        start = time.perf_counter()
        stepper.backward([batch])
        stepper.update(0)
    return p, 1e3 * (time.perf_counter() - start)


def first_batch(data_dir: str) -> tuple[Any, Any]:
    import linf_plugins

    loader = torch.utils.data.DataLoader(linf_plugins.load_dataset(data_dir), BATCH)
    images, labels = next(iter(loader))
    return images.numpy(), labels.numpy()


def report(weights: str, versions: list[ProcessPoolExecutor], batch: tuple[Any, Any]) -> None:
    print(f"\n{weights} weights\n{'p':>9} {'then, ms':>9} {'now, ms':>9}")
    rows = []
    for point in range(POINTS):
        step = (time_step, weights, (point + 0.5) / POINTS, *batch)
        rounds = [[version.submit(*step).result() for version in versions] for _ in range(ROUNDS)]
        then, now = (median(ms for _, ms in results) for results in zip(*rounds, strict=True))
        print(f"{rounds[0][1][0]:9.0f} {then:9.0f} {now:9.0f}", flush=True)
        rows.append((then, now))
    then, now = map(mean, zip(*rows, strict=True))
    print(f"{'whole run':>9} {then:9.0f} {now:9.0f}   {then / now:.2f} times as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("--data-dir", required=True)
    args = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch:
        archive, earlier = Path(scratch, "package.tar"), Path(scratch)
        subprocess.run(["git", "archive", "--output", archive, args.commit, "linf_plugins"], cwd=ROOT, check=True)
        shutil.unpack_archive(archive, earlier, filter="data")
        with (
            ProcessPoolExecutor(1, spawn, use_version, (earlier,)) as then,
            ProcessPoolExecutor(1, spawn, use_version, (ROOT.resolve(),)) as now,
        ):
            batch = now.submit(first_batch, args.data_dir).result()
            for weights in WEIGHTS:
                report(weights, [then, now], batch)
