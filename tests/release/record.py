"""Record a release: tiny runs, finished and interrupted, and every name that it promises.

Run it with the released package installed, and commit the folder that it writes:

    python tests/release/record.py tests/release/COMMIT
"""

import contextlib
import importlib
import inspect
import io
import json
import os
import re
import signal
import sys
from pathlib import Path
from unittest import mock

import timm

from linf_plugins.cli import main
from linf_plugins.training import preset_names
from linf_plugins.training.stepper import Stepper

COMMON = "--epochs 2 -b 1000 -j 0 --output ."
VIT = "--preset pyramid-vit-cifar10 --img-size 8 --model-kwargs patch_size=4 embed_dim=8 depth=1 "
VIT += "--pyramid-scales 4 2 1 --attack-steps 2 --lr 0.02"
RUNS = {
    "certified": "--model-kwargs width=16 --img-size 12 --crop-pad 1 --eps 8/255 --model-ema --model-ema-decay 0.5",
    "sortnet": "--model linf_sortnet_hybrid_tiny --model-kwargs width=16 head_width=8 --img-size 12 --eps 0.02",
    "pyramid": VIT,
    "universal": f"{VIT} --adversary universal-pyramid",
}
STOP_AT = 14
ROOMS = "analysis attacks bench certification cli data evaluation layers models ops report training"
COMMANDS = "train eval compare plot import bench"


def record_runs():
    update = Stepper.update

    def interrupted(stepper, step):
        if step == STOP_AT:
            os.kill(os.getpid(), signal.SIGINT)
        update(stepper, step)

    for name, flags in RUNS.items():
        assert main(f"train {flags} {COMMON} --experiment {name}".split()) == 0
        Path(name, "report.html").unlink()  # it is large, and nothing reads it
        with mock.patch.object(Stepper, "update", interrupted):
            assert main(f"train {flags} {COMMON} --experiment {name}-unfinished".split()) == 130


def flags_of(command):
    with contextlib.redirect_stdout(text := io.StringIO()), contextlib.suppress(SystemExit):
        main([command, "--help"])
    lines = re.findall(r"^  (-.*?)(?:  |$)", text.getvalue(), re.MULTILINE)
    return sorted({flag for line in lines for flag in re.findall(r"(?:^|, )(--?[\w-]+)", line)})


def arguments_of(thing):
    """Each argument's name and default, in order."""
    parameters = inspect.signature(thing).parameters.values()
    return [f"{p.name}={p.default!r}" if p.default is not p.empty else p.name for p in parameters]


def has_arguments(thing):
    return callable(thing) and not (isinstance(thing, type) and issubclass(thing, Exception))


def surface():
    package = importlib.import_module("linf_plugins")
    ours = [name for name in timm.list_models() if timm.model_entrypoint(name).__module__.startswith("linf_plugins")]
    public = {name: getattr(package, name) for name in package.__all__}
    return {
        "calls": {name: arguments_of(thing) for name, thing in public.items() if has_arguments(thing)},
        "rooms": {room: sorted(importlib.import_module(f"linf_plugins.{room}").__all__) for room in ROOMS.split()},
        "models": ours + timm.list_pretrained("linf_*"),
        "presets": preset_names(),
        "flags": {command: flags_of(command) for command in COMMANDS.split()},
    }


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()
    os.chdir(folder)
    Path("surface.json").write_text(json.dumps(surface(), indent=1) + "\n")
    record_runs()
