"""Prune a model, and compare its accuracy, size and speed with the dense model's.

    python benchmarks/pruning.py MODEL PRUNED --data-dir DIR

PRUNED is a folder, which is written unless it exists. Times are CPU seconds on one thread. The two models take turns,
and the best of several calls is reported.
"""

import argparse
import contextlib
import io
import resource
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import onnxruntime
import torch

import linf_plugins
from linf_plugins.layers import SparseDistance

BATCH = 1024
ONNX_BATCH = 64


def cpu_seconds(call: Callable[[], object], calls: int = 1) -> float:
    start = time.process_time()
    for _ in range(calls):
        call()
    return (time.process_time() - start) / calls


def compare(name: str, contenders: Sequence[Callable[[], object]], turns: int, calls: int = 1) -> None:
    """Print the best times of the dense and the pruned model. An untimed first turn loads the kernels."""
    times = [[cpu_seconds(call, calls) for call in contenders] for _ in range(turns + 1)][1:]
    dense, pruned = map(min, zip(*times, strict=True))
    print(f"{name:32} {1000 * dense:10.2f} ms {1000 * pruned:10.2f} ms {dense / pruned:7.1f} ×", flush=True)


def run_eval(model: str, data_dir: str, limit: int) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        status = linf_plugins.main(["eval", model, "--data-dir", data_dir, "--limit", str(limit), "--attacks", "none"])
    assert status == 0


def compare_onnx(names: Sequence[str], images: torch.Tensor, turns: int) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "net.onnx")
        for name in names:
            info = linf_plugins.export(name, path)
            print(f"ONNX file of {name}: {path.stat().st_size / 1e6:.2f} MB, bit-exact: {info['bit_exact']}")
            sessions.append(onnxruntime.InferenceSession(path, options))
    for size in (1, ONNX_BATCH):
        inputs = {"images": images[:size].numpy()}
        calls = [partial(session.run, None, inputs) for session in sessions]
        compare(f"onnxruntime, {size}", calls, turns, calls=10 if size == 1 else 1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("pruned")
    parser.add_argument("--data-dir", required=True)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--skip", nargs="*", default=[], choices=["accuracy", "python", "eval", "onnx"])
    args = parser.parse_args()
    torch.set_num_threads(1)

    if not Path(args.pruned).exists():
        seconds = cpu_seconds(partial(linf_plugins.prune, args.model, args.data_dir, args.pruned))
        gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(f"Pruned in {seconds:.0f} s, with a peak of {gigabytes:.1f} GB", flush=True)
    names = [args.model, args.pruned]
    models = [linf_plugins.load_model(name) for name in names]
    weights = sum(weight.numel() for weight in models[0].parameters())
    terms = sum(len(layer.indices) for layer in models[1].modules() if isinstance(layer, SparseDistance))
    size = Path(args.pruned, "model.safetensors").stat().st_size
    print(f"{weights:,} weights, {terms:,} terms, in a file of {size / 1e6:.2f} MB")
    if "accuracy" not in args.skip:
        for name in names:
            results = linf_plugins.evaluate(name, args.data_dir, attacks=[])
            print(f"{name}: {results['clean']:.2f} clean, {results['certified']:.2f} certified", flush=True)

    dataset = linf_plugins.load_dataset(args.data_dir, train=False)
    images, labels = next(iter(torch.utils.data.DataLoader(dataset, BATCH)))
    for size in (1, BATCH):
        calls = 20 if size == 1 else 1
        if "python" not in args.skip:
            compare(f"forward, {size}", [partial(model, images[:size]) for model in models], args.turns, calls)
            proofs = [partial(linf_plugins.certify, model, images[:size], labels[:size]) for model in models]
            compare(f"certify, {size}", proofs, args.turns, calls)
        if "eval" not in args.skip:
            commands = [partial(run_eval, name, args.data_dir, size) for name in names]
            compare(f"linf eval --attacks none, {size}", commands, args.turns)
    if "onnx" not in args.skip:
        compare_onnx(names, images, args.turns)


if __name__ == "__main__":
    main()
