import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import timm
import torch
import webdataset
from helpers import assert_same, error_of, evaluation_split, linf, toy_images, words, write_folders
from PIL import Image
from safetensors.torch import load_file

import linf_plugins
from linf_plugins.data import eval_batches
from linf_plugins.runs import Run
from linf_plugins.training.stepper import Stepper
from linf_plugins.utils.files import atomic

DISTANCE = "--model-kwargs width=64 --epochs 3 -b 16 --crop-pad 1 --weight-decay 0.01 --attacks none"
VIT = "--preset pyramid-vit-cifar10 --img-size 8 --attack-steps 2 "
VIT += "--model-kwargs patch_size=4 embed_dim=16 depth=1 --epochs 3 -b 16 -j 0"
RESNET = "--model test_resnet --img-size 16 --epochs 3 -b 16 -j 0"


def weights(name):
    return load_file(f"runs/{name}/model.safetensors")


@pytest.mark.slow
def test_the_default_run_certifies_and_writes_every_file():
    assert linf("train") == 0
    (folder,) = Path("runs").iterdir()
    released = "args.yaml command.txt config.json last.pth.tar model.safetensors report.html results.json summary.csv"
    assert {path.name for path in folder.iterdir()} == {*released.split(), "README.md", "model_best.pth.tar"}
    results = json.loads((folder / "results.json").read_text())
    assert 69.5 <= results["certified"] <= results["worst_case"] <= results["pgd"] < results["clean"]
    assert (results["format_version"], results["eps"], results["images"]) == (3, 0.1, 2000)
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    images, labels = next(eval_batches(evaluation_split(), model.pretrained_cfg, 2000))
    assert linf_plugins.certify(model, images, labels, 0.1).certified.sum() == round(20 * results["certified"])


@pytest.mark.parametrize(
    "flags",
    [
        "--loss hinge --hinge-mix 0.75 --weight-decay 0.005",
        "--loss cross-entropy --opt lamb --sched wsd --warmup-epochs 1 --lr 0.1",
        "--relaxation lse",
        "--relaxation lse --torchcompile aot_eager",
        "--relaxation none",
        "--model linf_dist_hybrid_tiny --amp --amp-dtype bfloat16",
        "--model linf_sortnet_tiny --relaxation lse",
        "--model linf_sortnet_hybrid_tiny",
        "--model linf_dist_conv_tiny --model-kwargs width=4 head_width=32",
        "--model relu_mlp_tiny",
        "--model relu_mlp_tiny --loss crown-ibp",
        "--model relu_conv_tiny --loss crown-ibp",
        "--model groupsort_mlp_tiny",
    ],
)
@pytest.mark.slow
def test_every_method_learns_to_certify(small_data, flags):
    assert (
        linf(
            "train --experiment run --model-kwargs width=64 --eps 0.03 --epochs 12 -b 16 --attacks pgd",
            flags,
            "--data-dir",
            small_data,
        )
        == 0
    )
    assert Run(Path("runs/run")).results()["certified"] > 80


@pytest.mark.parametrize(
    "flags",
    [
        DISTANCE,
        f"{DISTANCE} --model linf_sortnet_hybrid_tiny --relaxation lse",
        f"{VIT} --mixup 0.5 --cutmix 1 --aa rand-m9-n2 --reprob 0.5 --model-ema --model-ema-decay 0.1 --amp "
        "--grad-accum-steps 2",
        f"{RESNET} --adversary universal-pyramid --channels-last",
    ],
)
def test_ctrl_c_and_resume_end_with_the_same_weights(small_data, flags, monkeypatch, capsys):
    assert linf("train --experiment whole", flags, "--data-dir", small_data) == 0
    update = Stepper.update
    with monkeypatch.context() as patch:
        patch.setattr(
            Stepper,
            "update",
            lambda self, step: (step == 5 and os.kill(os.getpid(), signal.SIGINT), update(self, step)),
        )
        assert linf("train --experiment broken", flags, "--data-dir", small_data) == 130
    assert "linf train --resume runs/broken" in capsys.readouterr().err
    assert "add --resume" in error_of(capsys, "train --experiment broken")
    assert "--epochs was 3" in error_of(capsys, "train --resume runs/broken --epochs 4")
    assert "unfinished" in error_of(capsys, "eval runs/broken")
    assert linf("train --resume", flags, "--data-dir", small_data) == 0
    assert_same(weights("broken"), weights("whole"))
    whole, broken = ([row["train_loss"] for row in Run(Path("runs", name)).summary()] for name in ("whole", "broken"))
    assert whole == broken


@pytest.mark.skipif(platform.machine() != "x86_64", reason="denormals are only slow, and only flushed, on x86")
def test_moments_of_idle_weights_decay_to_zero_and_not_to_denormals(small_data):
    flags = "--model-kwargs width=64 --relaxation none --epochs 3 -b 16 --opt-betas 0.001 0.001 --attacks none"
    assert linf("train --experiment idle", flags, "--data-dir", small_data) == 0
    states = torch.load("runs/idle/last.pth.tar")["optimizer"]["state"].values()
    moments = torch.cat([state[key].flatten() for state in states for key in ("exp_avg", "exp_avg_sq")]).abs()
    assert moments[moments > 0].min() >= torch.finfo(torch.float32).tiny


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(small_data):
    flags = DISTANCE, "--epochs 25 --data-dir", small_data
    command = [sys.executable, *words("-m linf_plugins train --experiment killed", *flags)]
    with subprocess.Popen(command, env={**os.environ, "OMP_NUM_THREADS": str(torch.get_num_threads())}) as process:
        while not Path("runs/killed/last.pth.tar").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert not Run(Path("runs/killed")).finished
    assert linf("train --resume runs/killed/last.pth.tar") == linf("train --experiment whole", *flags) == 0
    assert_same(weights("killed"), weights("whole"))


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), atomic(path) as partial:
        partial.write_text("ne")
        raise OSError("the disk is full")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_finished_run_is_never_overwritten(distance_run, capsys):
    before = {path: path.read_bytes() for path in distance_run.iterdir()}
    assert "never overwritten" in error_of(capsys, "train --experiment distance --output", distance_run.parent)
    assert linf("train --resume", distance_run) == 0
    assert {path: path.read_bytes() for path in distance_run.iterdir()} == before


def test_a_runs_args_yaml_reproduces_it(distance_run):
    assert linf("train --output runs --config", distance_run / "args.yaml") == 0
    assert_same(weights("distance"), load_file(distance_run / "model.safetensors"))


def test_a_non_finite_loss_stops_with_a_message(small_data, capsys):
    assert linf("train --experiment run --lr 1e38", DISTANCE, "--data-dir", small_data) == 1
    assert "try a lower --lr" in capsys.readouterr().err
    assert not Run(Path("runs/run")).finished


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--epohcs 3", "--epohcs; did you mean --epochs"),
        ("--epochs three", "--epochs three: expected a whole number"),
        ("--eps 8", "8/255"),
        ("--preset fashion-mnist-quik", "did you mean fashion-mnist-quick"),
        ("--data-dir nowhere", "nowhere does not exist"),
        ("--data-dir .", "neither IDX files nor class folders"),
        ("--model linf_dist_tinny", "linf_dist_tinny"),
        ("--model-kwargs widht=3", "argument widht"),
        ("--opt adamm", "cannot create --opt adamm"),
        ("--device cdua", "cdua"),
        ("--aa rnad", "rnad"),
        ("--num-classes 3", "10 class"),
        ("--loss interval", "does not suit"),
        ("--mixup 0.2", "certified method does not accept --mixup"),
        ("--adversary pyramid", "--adversary is for ordinary models"),
        ("--initial-checkpoint absent.pth", "absent.pth"),
        ("--resume nothing", "no linf run to resume in nothing"),
    ],
)
def test_a_mistake_prints_one_line_and_writes_nothing(flags, named, capsys):
    assert named in error_of(capsys, "train", flags)
    assert not Path("runs").exists()


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("executed"),)


def test_damaged_runs_are_named_and_no_code_is_unpickled(distance_run, capsys):
    for name in ("model.safetensors", "config.json", "args.yaml", "last.pth.tar"):
        copy = Path(shutil.copytree(distance_run, f"cut-{name}"))
        (copy / name).write_bytes((copy / name).read_bytes()[:200])
        if name == "last.pth.tar":
            (copy / "results.json").unlink()
        assert f"{name} is truncated" in error_of(capsys, "train --resume" if name == "last.pth.tar" else "eval", copy)
    torch.save({"format_version": 1, "payload": Payload()}, copy / "last.pth.tar")
    assert "more than tensors" in error_of(capsys, "train --resume", copy)
    assert not Path("executed").exists()
    torch.save({"format_version": 99}, copy / "last.pth.tar")
    assert "upgrade" in error_of(capsys, "train --resume", copy)


def test_fine_tuning_at_a_new_size_and_class_count(vit_run, tmp_path):
    data = write_folders(tmp_path / "data", ("a", "b", "c", "d"), count=40, seed=2)
    assert (
        linf(
            f"train --experiment tuned --model local-dir:{vit_run} --pretrained --img-size 12 --epochs 1 -j 0 "
            "--sched none --lr 0 --data-dir",
            data,
        )
        == 0
    )
    tuned = timm.create_model("local-dir:runs/tuned", pretrained=True)
    assert tuned(torch.rand(1, 3, 12, 12)).shape == (1, 4)
    assert tuned.pretrained_cfg["label_names"] == [
        "a",
        "b",
        "c",
        "d",
    ]
    assert_same(
        tuned.blocks[0].attn.qkv.weight.data, load_file(vit_run / "model.safetensors")["blocks.0.attn.qkv.weight"]
    )


def test_a_streamed_dataset(tmp_path):
    for split, count in (("train", 64), ("val", 21)):
        with webdataset.TarWriter(f"{split}.tar") as shard:
            for n, (pixels, label) in enumerate(zip(*toy_images(count), strict=True)):
                shard.write({"__key__": str(n), "png": Image.fromarray(pixels), "cls": int(label)})
    flags = "--dataset wds/ --train-split train.tar|64 --val-split val.tar|21 "
    flags += "--num-classes 3 --epochs 25 --crop-pad 0 -j 0 --data-dir"
    assert linf("train --experiment run", DISTANCE, flags, tmp_path) == 0
    assert (results := Run(Path("runs/run")).results())["images"] == 21
    assert results["clean"] > 80
