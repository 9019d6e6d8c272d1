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
TINY = "--model-kwargs width=8 --epochs 2 -b 16 -j 0 --attacks none --data-dir"


def torchrun(*parts, **environment):
    """Run a command in two CPU processes that talk over the loopback interface, and return what it printed."""
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    search_path = os.pathsep.join(map(str, HERE.parents[:2]))
    environment = {**os.environ, "PYTHONPATH": search_path, "CUDA_VISIBLE_DEVICES": "", **environment}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    done = subprocess.run([*launcher, *words(*parts)], env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout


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


def test_a_dry_run_takes_the_same_steps_in_every_process(small_data):
    printed = torchrun(HERE / "two_processes.py", "dry_run", TINY, small_data)
    assert printed.count("Time: about") == 1
    assert not Path("runs").exists()


def test_several_seeds_stop_and_resume_together(small_data):
    command = (HERE / "two_processes.py", "train --seed 0 1 2 --experiment e")
    torchrun(*command, TINY, small_data, STOP_AT="2")
    assert [path.name for path in Path("runs").iterdir()] == ["e-0"]
    printed = torchrun(*command, "--resume")
    assert printed.count("Runs:") == 1
    for seed in range(3):
        settings = Run(Path(f"runs/e-{seed}")).results()["settings"]
        assert (settings["seed"], settings["epochs"]) == (seed, 2)


def test_a_sweep_trains_every_point_and_prints_one_table(small_data):
    printed = torchrun("-m linf_plugins train --sweep lr=0.01,0.02 --holdout 0.2 --experiment grid", TINY, small_data)
    results = [read_json(path) for path in Path("runs").rglob("results.json")]
    assert sorted(each["settings"]["lr"] for each in results) == [0.01, 0.02]
    lines = [line for line in printed.splitlines() if line.strip()]
    assert lines
    assert len(set(lines)) == len(lines)
