"""Under Lightning, accelerate and an optimiser with a closure, the tasks give the weights of a plain loop."""

import pytest
import safetensors.torch
import timm
import torch
from helpers import assert_same, tiny_vit, toy_tensors
from torch.utils.data import DataLoader, TensorDataset

from linf_plugins import CertifiedTask, PyramidTask

IMAGES, LABELS = toy_tensors(64)
LOADER = DataLoader(TensorDataset(IMAGES, LABELS % 2), 16)  # with two classes, the random target is known
EPOCHS = 2


def certified():
    torch.manual_seed(0)
    model = timm.create_model("linf_dist_tiny", img_size=8, width=64, num_classes=2)
    task = CertifiedTask(model, 0.05, EPOCHS * len(LOADER))
    return task, task.create_optimizer()


def pyramid():
    torch.manual_seed(0)
    task = PyramidTask(tiny_vit(in_chans=1, depth=1, num_classes=2), universal=True)
    return task, torch.optim.AdamW(task.parameters())


each_task = pytest.mark.parametrize("make", [certified, pyramid])


def an_epoch(task, optimizer, backward=torch.Tensor.backward):
    for images, labels in LOADER:
        optimizer.zero_grad()
        backward(task(images, labels)["loss"])
        optimizer.step()


def after_a_plain_loop(make):
    task, optimizer = make()
    for _ in range(EPOCHS):
        an_epoch(task, optimizer)
    return task.state_dict()


@each_task
def test_an_optimiser_with_a_closure(make):
    task, optimizer = make()
    for images, labels in [*LOADER] * EPOCHS:

        def closure(images=images, labels=labels):
            optimizer.zero_grad()
            (loss := task(images, labels)["loss"]).backward()
            return loss

        optimizer.step(closure)
    assert_same(task.state_dict(), after_a_plain_loop(make))


@each_task
def test_safetensors_saves_and_resumes_a_task(make):
    first, second = make(), make()
    an_epoch(*first)
    safetensors.torch.save_file(first[0].state_dict(), "task.safetensors")
    second[0].load_state_dict(safetensors.torch.load_file("task.safetensors"))
    second[1].load_state_dict(first[1].state_dict())
    an_epoch(*second)
    assert_same(second[0].state_dict(), after_a_plain_loop(make))


@pytest.mark.slow
@each_task
def test_accelerate_trains_saves_and_resumes(make):
    from accelerate import Accelerator

    for epoch in range(EPOCHS):
        accelerator = Accelerator(cpu=True)
        task, optimizer = accelerator.prepare(*make())
        if epoch:
            accelerator.load_state("state")
        an_epoch(task, optimizer, accelerator.backward)
        accelerator.save_state("state")
    assert_same(task.state_dict(), after_a_plain_loop(make))


@pytest.mark.slow
@each_task
def test_lightning_validates_first_trains_saves_and_resumes(make):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.task, self.optimizer = make()

        def training_step(self, batch):
            return self.task(*batch)["loss"]

        def validation_step(self, batch):
            self.task(*batch)

        def configure_optimizers(self):
            return self.optimizer

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    for epoch in range(EPOCHS):
        module, trainer = Module(), lightning.Trainer(accelerator="cpu", max_epochs=epoch + 1, **quiet)
        trainer.fit(module, LOADER, LOADER, ckpt_path="last.ckpt" if epoch else None)
        trainer.save_checkpoint("last.ckpt")
    assert_same(module.task.state_dict(), after_a_plain_loop(make))
