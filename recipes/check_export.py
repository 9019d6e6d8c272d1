"""Export models to ONNX, and compare onnxruntime's logits with ours on a whole test set, given as one batch.

    python recipes/check_export.py MODEL [MODEL ...] --data-dir DIR

onnxruntime runs in a separate process, so that its peak memory can be measured. That measurement needs Linux.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import linf_plugins

RUNTIME = """
import re, numpy, onnxruntime
(logits,) = onnxruntime.InferenceSession("net.onnx").run(None, {"images": numpy.load("images.npy")})
numpy.save("logits.npy", logits)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", help="timm names or folders")
    parser.add_argument("--data-dir")
    args = parser.parse_args()
    dataset = linf_plugins.load_dataset(args.data_dir, train=False)
    images = torch.stack([dataset[n][0] for n in range(len(dataset))])
    for name in args.models:
        model = linf_plugins.load_model(name)
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            linf_plugins.export(model, Path(folder, "net.onnx"))
            np.save(Path(folder, "images.npy"), images.numpy())
            kibibytes = int(subprocess.check_output([sys.executable, "-c", RUNTIME], cwd=folder))
            theirs = np.load(Path(folder, "logits.npy"))
            ours = model(images).numpy()
        different = int((theirs.view(np.int32) != ours.view(np.int32)).sum())
        print(f"{name}: {different} of {ours.size:,} logits differ; peak memory {kibibytes * 1024 / 1e9:.2f} GB")
