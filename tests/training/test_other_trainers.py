"""Under Lightning, accelerate and an optimiser with a closure, the tasks give the weights of a plain loop."""

import pytest
import safetensors.torch
import timm
import torch
from helpers import assert_same, tiny_vit, toy_tensors
from timm.utils import ModelEmaV3
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torch.utils.data import DataLoader, TensorDataset

from linf_plugins import CertifiedTask, PyramidTask, UsageError

IMAGES, LABELS = toy_tensors(64)
LOADER = DataLoader(TensorDataset(IMAGES, LABELS % 2), 16)  # with two classes, the random target is known
EPOCHS = 2
QUIET_TRAINER = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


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

    for epoch in range(EPOCHS):
        module, trainer = Module(), lightning.Trainer(accelerator="cpu", max_epochs=epoch + 1, **QUIET_TRAINER)
        trainer.fit(module, LOADER, LOADER, ckpt_path="last.ckpt" if epoch else None)
        trainer.save_checkpoint("last.ckpt")
    assert_same(module.task.state_dict(), after_a_plain_loop(make))


def certified_task():
    model = timm.create_model("linf_dist_tiny", img_size=8, width=8, num_classes=2)
    return CertifiedTask(model, 0.05, EPOCHS * len(LOADER))


def set_rates_by_hand(optimizer):
    for group in optimizer.param_groups:
        group["lr"] = 0.001


@pytest.mark.parametrize(
    "schedule", [lambda optimizer: StepLR(optimizer, 100), set_rates_by_hand], ids=["torch", "own"]
)
def test_the_tuned_schedule_refuses_to_overwrite_another(schedule):
    task = certified_task()
    optimizer = task.create_optimizer()
    schedule(optimizer)
    with pytest.raises(UsageError, match='sched="none"'):
        an_epoch(task, optimizer)
    assert task.step == 0


def test_without_the_tuned_schedule_a_torch_scheduler_sets_the_rates():
    task = certified_task()
    optimizer = task.create_optimizer(sched="none", lr=0.04)
    scheduler = LambdaLR(optimizer, lambda epoch: 0.5**epoch)
    for _ in range(EPOCHS):
        an_epoch(task, optimizer)
        rates = [group["lr"] for group in optimizer.param_groups]
        scheduler.step()
    assert rates == pytest.approx([0.02, 0.02 * 0.2])  # the loss's scale keeps its relative rate
    assert task.step == EPOCHS * len(LOADER)


def test_the_task_averages_weights_as_timm_does():
    task = certified_task()
    task.setup_ema(decay=0.99)
    reference = ModelEmaV3(task.network, decay=0.99)
    optimizer = task.create_optimizer()
    for step in (2, 3):
        an_epoch(task, optimizer)
        task.update_ema(step)
        reference.update(task.network, step)
    assert_same(dict(task.averaged_model().named_parameters()), dict(reference.module.named_parameters()))


@pytest.mark.slow
def test_lightnings_lr_find_needs_the_tuned_schedule_off():
    import lightning
    from lightning.pytorch.tuner import Tuner

    class Module(lightning.LightningModule):
        def __init__(self, sched):
            super().__init__()
            self.task = certified_task()
            self.sched = sched
            self.lr = 0.05
            self.rates = []

        def training_step(self, batch):
            return self.task(*batch)["loss"]

        def on_train_batch_end(self, *_):
            self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])

        def configure_optimizers(self):
            return self.task.create_optimizer(sched=self.sched, lr=self.lr)

    def lr_find(module):
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, **QUIET_TRAINER)
        Tuner(trainer).lr_find(module, LOADER, min_lr=1e-6, max_lr=1e-3, num_training=6)

    with pytest.raises(UsageError, match='sched="none"'):
        lr_find(Module("cosine"))
    module = Module("none")
    lr_find(module)
    assert module.rates == sorted(module.rates)
    assert module.rates[0] < 1e-4
    assert module.task.step == 0
