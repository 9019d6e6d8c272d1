import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import assert_same, linf, words
from safetensors.torch import load_file

from linf_plugins.runs import Run, read_json

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent


def torchrun(*parts, **environment):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    environment = {**os.environ, "PYTHONPATH": str(HERE.parent), "CUDA_VISIBLE_DEVICES": "", **environment}
    subprocess.run([*launcher, *words(*parts)], env=environment, check=True, timeout=400)


def test_gradients_equal_those_of_one_process():
    torchrun(HERE / "two_processes.py", "check_gradients")


def test_evaluation_counts_each_image_once_and_resuming_is_exact(small_data):
    flags = (
        "--model-kwargs width=64 --epochs 3 -b 8 --crop-pad 1 --model-ema --model-ema-decay 0.5 --data-dir",
        small_data,
    )
    torchrun("-m linf_plugins train --experiment whole", *flags)
    torchrun(HERE / "two_processes.py", "train --experiment broken", *flags, STOP_AT="10")
    assert Run(Path("runs/broken")).checkpoint()["record"]["step"] == 11
    torchrun(HERE / "two_processes.py", "train --resume runs/broken")
    assert_same(load_file("runs/whole/model.safetensors"), load_file("runs/broken/model.safetensors"))
    assert linf("eval runs/whole --attacks none --json alone.json") == 0
    shared, alone = Run(Path("runs/whole")).results(), read_json(Path("alone.json"))
    assert [shared[key] for key in ("images", "clean", "certified")] == [45, alone["clean"], alone["certified"]]
