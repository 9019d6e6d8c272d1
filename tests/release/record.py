"""Record a release: tiny runs, finished and interrupted, other saved models, and the examples of its docs.

Run it with the released package installed, and commit the folder that it writes:

    python tests/release/record.py CHECKOUT_OF_THE_RELEASE tests/release/COMMIT
"""

import os
import re
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import timm
import torch
from safetensors.torch import save_file

import linf_plugins
from linf_plugins.layers import Distance, DistanceHead, MeanShift, Sequential
from linf_plugins.training.stepper import Stepper

sys.path.insert(0, os.fspath(Path(__file__).parent.parent))
from helpers import toy_tensors, write_folders

COMMON = "--epochs 2 -b 1000 -j 0 --val-interval 1 --output ."
VIT = "--model vit_tiny_patch16_224 --img-size 8 --model-kwargs patch_size=4 embed_dim=9 depth=1 --mean 0.2 0.2 0.2 "
VIT += "--train-crop-mode pad --color-jitter 0 --opt adamw --lr 0.02 --attack-steps 2"
RUNS = {
    "certified": "--model-kwargs width=16 --img-size 12 --crop-pad 1 --eps 8/255 --model-ema --model-ema-decay 0.5",
    "hybrid": "--model linf_dist_hybrid_tiny --model-kwargs width=16 head_width=8 --img-size 12 --relaxation lse",
    "pyramid": f"{VIT} --method pyramid --pyramid-scales 4 2 1",
    "holdout": "--model-kwargs width=16 --img-size 12 --holdout 0.1 -b 900",
}
STOP_AT = 14


def linf(words):
    return linf_plugins.main(words.split())


def record_runs():
    update = Stepper.update

    def interrupted(stepper, step):
        if step == STOP_AT:
            os.kill(os.getpid(), signal.SIGINT)
        update(stepper, step)

    for name, flags in RUNS.items():
        assert linf(f"train {COMMON} {flags} --experiment {name}") == 0
        with mock.patch.object(Stepper, "update", interrupted):
            assert linf(f"train {COMMON} {flags} --experiment {name}-unfinished") == 130


def own_net():
    return Sequential(torch.nn.Flatten(), Distance(64, 8, diagonal=-3), MeanShift(8), DistanceHead(8, 3))


def record_other_models():
    """Each goes into a folder of `models`, with its `logits.safetensors` for some inputs."""
    quick = {"epochs": 8, "batch_size": 16, "workers": 0, "output": "models", "eps": 0.05}
    small = {**quick, "model_kwargs": {"width": 16}}
    folders = write_folders(Path("data"), ("cat", "ant", "bee"), count=96)
    images, labels = toy_tensors()
    rows = 9 * images.flatten(1)[:, :5]
    linf_plugins.train(None, folders, experiment="named", checkpoint_hist=1, val_interval=4, **small)
    linf_plugins.train("linf_dist_tiny", (rows, labels), experiment="rows", domain=None, **small)
    own = linf_plugins.train(own_net(), (images, labels), experiment="own", **quick).model
    linf_plugins.ensemble(["models/named", "models/named"], "models/ensemble")
    linf_plugins.train(None, folders, experiment="member", seed=[1, 2], **small)
    linf_plugins.ensemble(["models/named", "models/member-1", "models/member-2"], "models/median", median=True)
    shutil.rmtree("models/member-2")
    shutil.rmtree("models/member-1")
    linf_plugins.evaluate("models/named", attacks="none", workers=0, per_image="held-out.csv")
    torch.save({"fc_dist.0.weight": torch.randn(3, 64), "fc_dist.0.bias": torch.randn(3)}, "theirs.pth")
    assert linf("import theirs.pth --input-size 1 8 8 --mean 0.3 --std 0.4 --output models --experiment imported") == 0
    linf_plugins.prune("models/named", output="models/pruned")
    for folder in Path("models").iterdir():
        model = own if folder.name == "own" else timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        inputs = (rows if folder.name == "rows" else images)[:6].clone()
        save_file({"inputs": inputs, "logits": model(inputs).detach()}, folder / "logits.safetensors")
    shutil.rmtree(folders)
    Path("theirs.pth").unlink()


def record_examples(checkout):
    """The fenced blocks of each page."""
    Path("examples").mkdir()
    for page in (checkout / "README.md", *checkout.glob("docs/*.md")):
        if blocks := re.findall(r"^```\w+\n.*?^```\n", page.read_text("utf-8"), re.DOTALL | re.MULTILINE):
            Path("examples", page.name).write_text("\n".join(blocks), "utf-8")


def tidy():
    """Reports are large, and nothing reads them. Paths are made relative."""
    for report in Path().rglob("report.html"):
        report.unlink()
    for path in (*Path().rglob("args.yaml"), *Path().rglob("results.json"), Path("held-out.csv")):
        path.write_text(path.read_text("utf-8").replace(f"{Path.cwd()}/", ""), "utf-8")


if __name__ == "__main__":
    checkout, folder = (Path(word).resolve() for word in sys.argv[1:])
    folder.mkdir()
    os.chdir(folder)
    record_examples(checkout)
    record_runs()
    record_other_models()
    tidy()
