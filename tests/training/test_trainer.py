import math
import time
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from helpers import assert_same, error_of, linf, stepper_of, tiny_vit, toy_tensors
from timm.utils import accuracy
from torch.nn import functional as F

import linf_plugins
from linf_plugins.data import AugmentationConfig, DataConfig, TrainLoader, open_data
from linf_plugins.extend import Task, register_method
from linf_plugins.runs import Run
from linf_plugins.training.methods.task import METHODS
from linf_plugins.training.trainer import CheckpointTimer

TINY = "train --epochs 4 -b 32 --model-kwargs width=64 -j 0 --attacks none --experiment a --data-dir"
RUN = Run(Path("runs/a"))


def trained(epochs=4, model=None, **settings):
    """Train a ViT, with four updates in each epoch."""
    torch.manual_seed(0)
    data = toy_tensors(), toy_tensors(45, seed=1)
    return linf_plugins.train(model or tiny_vit(depth=1), *data, epochs=epochs, batch_size=32, workers=0, **settings)


@pytest.mark.parametrize(("metric", "best"), [("certified", max), ("top1", max), ("loss", min)])
def test_the_best_epochs_are_kept(metric, best, small_data, capsys):
    assert (
        linf(TINY, small_data, "--holdout 0.3 --epochs 12 --val-interval 1 --checkpoint-hist 2 --eval-metric", metric)
        == 0
    )
    rows, key = RUN.summary(), "eval_" + metric.replace("top1", "clean")
    first = best(rows, key=lambda row: row[key])
    second = best((row for row in rows if row is not first), key=lambda row: row[key])
    assert set(RUN.folder.glob("checkpoint-*")) == {RUN.epoch_path(int(row["epoch"])) for row in (first, second)}
    assert torch.load(RUN.best_path, weights_only=True)["epoch"] == first["epoch"]
    results = linf_plugins.evaluate(RUN.folder, checkpoint=RUN.best_path, attacks="none")
    assert (results["clean"], results["certified"]) == (first["eval_clean"], first["eval_certified"])
    assert "only weights" in error_of(capsys, "train --resume", RUN.best_path)


def test_the_held_out_loss_and_top5_are_timms():
    images = torch.rand(60, 3, 8, 8)
    labels = torch.arange(60) % 20
    data = (torch.rand_like(images), labels), (images, labels)
    run = linf_plugins.train(tiny_vit(num_classes=20), *data, epochs=1, workers=0, experiment="a", eval_metric="top5")
    logits = run.model(images)
    (top5,) = accuracy(logits, labels, topk=(5,))
    (row,) = RUN.summary()
    assert 0 < top5 < 100
    assert row["eval_top5"] == pytest.approx(top5.item())
    assert row["eval_loss"] == pytest.approx(F.cross_entropy(logits, labels).item())


def test_ranking_by_certificates_needs_a_certifiable_model():
    with pytest.raises(linf_plugins.UsageError, match="needs a certifiable model"):
        trained(eval_metric="certified")


@pytest.mark.parametrize(
    ("settings", "lr"),
    [
        (dict(opt="sgd"), 0.1 * 64 / 256),
        (dict(opt="adamw"), 0.1 * math.sqrt(64 / 256)),
        (dict(opt="adamw", lr_base_scale="linear", lr_base_size=32), 0.2),
    ],
)
def test_lr_base_scales_as_in_timm(settings, lr):
    trained(1, experiment="a", lr_base=0.1, grad_accum_steps=2, sched="none", **settings)
    assert RUN.summary()[0]["lr"] == pytest.approx(lr)


def test_lr_wins_over_lr_base_but_a_presets_does_not(small_data, capsys):
    assert linf(TINY, small_data, "--epochs 1 --lr-base 1 --lr 0.01") == 0
    assert linf(TINY, small_data, "--epochs 1 --lr-base 0.5 --lr-base-size 128 --experiment b") == 0
    assert (RUN.args()["lr"], Run(Path("runs/b")).args()["lr"]) == (0.01, 0.25)


def test_the_cooldown_adds_epochs_at_the_least_rate():
    trained(2, experiment="a", cooldown_epochs=2, min_lr=1e-5)
    assert [row["lr"] == 1e-5 for row in RUN.summary()] == [False, False, True, True]


def test_mixup_stops_when_it_is_told_to():
    seen, model = [], tiny_vit(depth=1, num_classes=3)
    model.register_forward_pre_hook(lambda net, inputs: seen.append(inputs[0]) if net.training else None)
    trained(3, model, mixup=50, mixup_off_epoch=2, no_aug=True, mean=0, std=1)
    is_mixed = [not torch.allclose(255 * batch, (255 * batch).round(), atol=1e-3) for batch in seen if len(batch) == 32]
    assert is_mixed == [True] * 8 + [False] * 4


def test_aug_repeats_draws_a_third_of_the_images_three_times():
    split, config = (
        open_data((torch.rand(24, 2), torch.arange(24)), DataConfig()).for_evaluation(),
        {"input_size": (2,), "crop_pct": 1.0},
    )
    loader = TrainLoader(split, config, AugmentationConfig(no_aug=True, aug_repeats=3), 6)
    assert np.unique([labels for _, labels in loader.epoch(0)], return_counts=True)[1].tolist() == [3] * 8


@pytest.mark.slow
def test_each_further_flag_of_timms_changes_the_weights(small_data):
    resnet = "train --model test_resnet --img-size 32 --epochs 1 -b 32 -j 0 --bce-loss --data-dir"
    flags = ["", "--aug-repeats 2", "--cutmix-minmax 0.2 0.8", "--bce-target-thresh 0.2"]
    flags += ["--lr-noise 0.1", "--head-init-scale 0.1", "--drop-block 0.5"]
    flags += ["--color-jitter-prob 0.5", "--gaussian-blur-prob 1", "--grayscale-prob 0.5"]
    flags += [f"--model test_efficientnet {flag}" for flag in ("", "--bn-momentum 0.5", "--bn-eps 0.1")]
    for n, flag in enumerate(flags):
        assert linf(resnet, small_data, flag, f"--experiment {n}") == 0
    assert len({path.read_bytes() for path in Path("runs").glob("*/model.safetensors")}) == len(flags)


def test_the_model_card_has_the_results_and_no_path(distance_run, small_data):
    card = (distance_run / "README.md").read_text("utf-8")
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "timm"
    assert f"| Certified | {Run(distance_run).results()['certified']:.2f}% |" in card
    assert small_data.name in card and str(small_data.parent) not in card


class TwoPasses(Task):
    def losses(self, images, target):
        yield self.criterion(self.logits(images), target)
        yield self.logits(1 - images).square().mean()


class OnePass(Task):
    def losses(self, images, target):
        logits = self.logits(images)
        yield self.criterion(logits, target)
        yield logits.square().mean()


class Varying(TwoPasses):
    def losses(self, images, target):
        for _ in range(1 + int(target[0])):
            yield from super().losses(images, target)


@pytest.mark.parametrize("kind", [TwoPasses, OnePass, Varying])
def test_every_loss_that_a_task_yields_is_trained(kind):
    class Summed(kind):
        def losses(self, images, target):
            yield sum(super().losses(images, target))

    with mock.patch.dict(METHODS):
        register_method("separate", lambda model, plan: kind(model))
        register_method("summed", lambda model, plan: Summed(model))
        separate, summed = (trained(1, method=name, opt="sgd", lr=0.01) for name in ("separate", "summed"))
    assert_same(separate.model.state_dict(), summed.model.state_dict(), rtol=1e-4, atol=1e-6)
    losses = [Run(run.folder).summary()[0]["train_loss"] for run in (separate, summed)]
    assert losses[0] == pytest.approx(losses[1])


@pytest.mark.parametrize("settings", [{"adversary": "none"}, {"adversary": "pyramid", "attack_fraction": 1}])
def test_a_graph_is_freed_before_the_next_loss_is_computed(settings):
    model = tiny_vit()
    stepper = stepper_of(model, **settings, grad_accum_steps=2)
    saved, alive = [], []

    class Activation:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            saved.append(weakref.ref(self))

    model.register_forward_pre_hook(lambda *_: alive.append(sum(reference() is not None for reference in saved)))
    with torch.autograd.graph.saved_tensors_hooks(Activation, lambda activation: activation.tensor):
        stepper.backward([(torch.rand(4, 3, 8, 8), torch.arange(4))] * 2)
    assert max(alive) < len(saved) / len(alive) / 4


def simulated_checkpoints(monkeypatch, step_seconds, steps_per_epoch, write_seconds, steps):
    """Return the times at which checkpoints are written on a simulated clock, and the length of the run."""
    now = 0.0
    monkeypatch.setattr(time, "perf_counter", lambda: now)
    timer = CheckpointTimer()
    written = []
    for step in range(1, steps + 1):
        now += step_seconds
        if timer.is_due(ends_epoch=step % steps_per_epoch == 0):
            with timer.writing():
                written.append(now)
                now += write_seconds
    return written, now


def test_a_small_model_is_saved_after_every_epoch(monkeypatch):
    written, _ = simulated_checkpoints(monkeypatch, 0.01, steps_per_epoch=100, write_seconds=0.02, steps=3000)
    assert len(written) == 30


@pytest.mark.parametrize("steps_per_epoch", [100, 100_000])
def test_large_checkpoints_are_regular_and_take_a_fiftieth_of_a_run(steps_per_epoch, monkeypatch):
    written, length = simulated_checkpoints(monkeypatch, 0.1, steps_per_epoch, write_seconds=10, steps=80_000)
    assert 10 * len(written) < 0.022 * length
    assert np.diff([0, *written, length]).max() < 611


def test_the_last_epoch_is_saved_even_when_no_checkpoint_is_due(small_data, monkeypatch):
    monkeypatch.setattr(CheckpointTimer, "is_due", lambda self, ends_epoch: False)
    write, steps = Run.write_checkpoint, []

    def record(run, state, path=None):
        steps.extend([] if path else [state["record"]["step"]])
        write(run, state, path)

    monkeypatch.setattr(Run, "write_checkpoint", record)
    assert linf(TINY, small_data) == 0
    assert steps == [16]
    assert len(RUN.summary()) == 4
