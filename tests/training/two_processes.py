"""A script that test_distributed.py starts with torchrun. Every check raises if it fails."""

import copy
import os
import sys
import time
from functools import partial
from pathlib import Path

import torch
from helpers import assert_same, linf, scrambled, stepper_of, tiny_resnet, tiny_vit
from torch import distributed
from torch.nn.parallel import DistributedDataParallel as DDP

from linf_plugins import CertifiedTask, PyramidTask
from linf_plugins.extend import Task, register_method
from linf_plugins.training.trainer import Trainer

RANK = int(os.environ["RANK"])
# Without a mean and std, a new model takes those of its first batch, which is smaller with two processes.
NET = {"in_chans": 3, "img_size": 8, "mean": [0.5], "std": [0.25]}


def assert_same_in_both_processes(tensor):
    both = [torch.empty_like(tensor) for _ in range(2)]
    distributed.all_gather(both, tensor)
    assert_same(*both)


class TwoLossesFromOnePass(Task):
    def losses(self, images, target):
        logits = self.logits(images)
        yield self.criterion(logits, target)
        yield logits.square().mean()


def check_custom_task(joint, own):
    register_method("two-losses", lambda model, plan: TwoLossesFromOnePass(model))
    model = tiny_vit(num_classes=2).double()
    settings = {"method": "two-losses", "opt": "sgd", "lr": 0.01}
    assert_same(gradients(model, settings, 2, own), gradients(model, settings, 1, joint), rtol=1e-5, atol=1e-7)


def gradients(model, settings, world_size, batches):
    stepper = stepper_of(copy.deepcopy(model), world_size, **settings)
    for step in range(2):
        stepper.backward(batches)
        stepper.update(step)
    return torch.cat([p.grad.flatten() for p in stepper.task.trainable_module.parameters() if p.requires_grad])


def train_in_custom_loop(task, batch):
    if isinstance(task, CertifiedTask):
        optimizer = task.manage(torch.optim.SGD(task.parameters(), 0.01))
    else:
        optimizer = torch.optim.SGD(task.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        with task.no_sync():
            task(*batch)["loss"].backward()
        task(*batch)["loss"].backward()
        optimizer.step()
    return dict(task.model.named_parameters())


def check_custom_loops(joint, own):
    """Check calling a task directly, with the model wrapped in DDP by the task or by the user."""
    pyramid = partial(PyramidTask, scales=(4, 2, 1))
    cases = [(scrambled("linf_dist_tiny", **NET), partial(CertifiedTask, eps=0.1, steps=3))]
    cases += [(tiny_vit(num_classes=2), make) for make in (partial(pyramid, steps=2), partial(pyramid, universal=True))]
    for model, make in cases:
        alone = train_in_custom_loop(make(copy.deepcopy(model.double())), joint)
        for task in (make(copy.deepcopy(model)).prepare_distributed(), make(DDP(copy.deepcopy(model)))):
            assert_same(train_in_custom_loop(task, own), alone, rtol=1e-5, atol=1e-7)
    weights = train_in_custom_loop(pyramid(DDP(tiny_resnet().double())), own)  # DDP broadcasts BatchNorm's buffers
    assert_same_in_both_processes(weights["fc.weight"].data)


def check_gradients():
    distributed.init_process_group("gloo")
    torch.manual_seed(0)
    images, labels = torch.rand(8, 3, 8, 8).double(), torch.arange(8) % 2  # two classes: the random target is known
    joint, own = [(images, labels)], [(images.chunk(2)[RANK], labels.chunk(2)[RANK])]
    pyramid = {"attack_fraction": 1, "opt": "sgd", "lr": 0.01, "smoothing": 0, "pyramid_scales": [4, 2, 1]}
    certified = {"opt": "adamw", "lr": 0.01, "opt_eps": 1e-3, "eps": 0.1}
    cases = [
        (scrambled("linf_dist_tiny", **NET), certified),
        (scrambled("linf_dist_hybrid_tiny", **NET), certified),
        (tiny_vit(num_classes=2), {"opt": "sgd", "lr": 0.01}),
        (tiny_vit(num_classes=2), {**pyramid, "adversary": "pyramid", "attack_steps": 2}),
        (tiny_vit(num_classes=2), {**pyramid, "adversary": "universal-pyramid"}),
    ]
    for model, settings in cases:
        shared = gradients(model.double(), settings, 2, own)
        assert_same(shared, gradients(model, settings, 1, joint), rtol=1e-5, atol=1e-7)

    mine = gradients(tiny_resnet().double(), {**pyramid, "adversary": "pyramid", "grad_accum_steps": 2}, 2, own * 2)
    assert_same_in_both_processes(mine)
    check_custom_task(joint, own)
    check_custom_loops(joint[0], own[0])
    distributed.destroy_process_group()


def train(*flags):
    """Run `linf train`. If STOP_AT is set, interrupt only the second process, at that step."""
    step = Trainer.step

    def interrupted(trainer, batches, stop):
        if RANK == 1 and trainer.progress.step == int(os.environ.get("STOP_AT", -1)):
            stop.set()
        return step(trainer, batches, stop)

    Trainer.step = interrupted
    assert linf("train", *map(Path, flags)) == (130 if "STOP_AT" in os.environ else 0)


def dry_run(*flags):
    """Estimate a run's time while one process has a much faster clock, so that alone it would take fewer steps."""
    clock = time.perf_counter
    time.perf_counter = lambda: clock() * (1 + 20 * RANK)
    assert linf("train --dry-run", *map(Path, flags)) == 0


globals()[sys.argv[1]](*sys.argv[2:])
