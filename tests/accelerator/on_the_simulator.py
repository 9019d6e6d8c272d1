"""Tests on the simulated accelerator. test_simulated.py runs them in a separate process."""

import copy
import re
from pathlib import Path

import pytest
import timm
import torch
from accelerator import simulator
from accelerator.methods import METHODS, VIT
from helpers import CERTIFIABLE, assert_same, linf, scrambled, tiny_vit, toy_tensors, write_folders
from safetensors.torch import load_file
from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore

import linf_plugins
from linf_plugins.data.decoding import as_floats
from linf_plugins.ops import reference
from linf_plugins.runs import Run
from linf_plugins.training.stepper import Stepper
from linf_plugins.training.trainer import Trainer
from linf_plugins.utils.modules import device_of

simulator.install()

IN_LOG_SUM_EXP = re.compile(r"at (log_sum_exp|reference)\.py")
COMMON = "--device sim -j 0 -b 32 --epochs 2 --val-interval 9"


def test_the_simulator_is_strict():
    on_device = torch.arange(4.0).to("sim")
    with pytest.raises(RuntimeError, match="same device"):
        on_device + torch.ones(4)
    for waiting in (
        lambda: on_device.sum().item(),
        on_device.tolist,
        on_device.nonzero,
        lambda: on_device[on_device > 1],
        lambda: on_device[torch.arange(2)],
        lambda: torch.ones(2).to("sim", non_blocking=True),
        lambda: on_device.new_tensor([1.0]),
    ):
        simulator.waits.clear()
        waiting()
        assert len(simulator.waits) == 1
    simulator.waits.clear()
    state = torch.get_rng_state()
    total = torch.ones(4).pin_memory().to("sim", non_blocking=True) * torch.rand(4, device="sim") * torch.tensor(2.0)
    assert not simulator.waits
    assert total.device.type == "sim"
    assert torch.equal(state, torch.get_rng_state())


def test_waits_inside_a_custom_operator_are_counted():
    x, weight, p = torch.rand(4, 8).to("sim"), torch.rand(3, 8).to("sim"), torch.tensor(8.0)
    counts = []
    for order in (p, p.to("sim")):
        simulator.waits.clear()
        linf_plugins.lp_distance(x, weight, order)
        counts.append(len(simulator.waits))
    assert counts[0] == 0
    assert counts[1] > 0


@pytest.fixture
def waits(monkeypatch):
    """Record the host's waits in each training step."""
    step = Trainer.step
    recorded = []

    def counted(*args):
        simulator.waits.clear()
        result = step(*args)
        recorded.append(list(simulator.waits))
        return result

    monkeypatch.setattr(Trainer, "step", counted)
    return recorded


@pytest.fixture
def process_group():
    """Pretend to be the first of two processes. The collective calls do nothing."""
    distributed.init_process_group("sim:fake,cpu:fake", rank=0, world_size=2, store=FakeStore())
    yield
    distributed.destroy_process_group()


@pytest.mark.parametrize("flags", [METHODS[0], METHODS[2], f"{VIT} --adversary universal-pyramid"])
def test_a_distributed_step_waits_once(flags, small_data, process_group, waits, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "_check_evaluation", lambda self: None)  # It needs answers from the other process.
    monkeypatch.setattr(Trainer, "_validate_if_due", stop)
    monkeypatch.setattr(distributed, "broadcast_object_list", lambda objects: None)
    assert linf("train", COMMON, flags, "-b 16 --data-dir", small_data) == 130
    assert [len(step) for step in waits[1:]] == [1, 1, 1], waits


def test_a_certified_task_never_waits_under_ddp_with_device_ids(process_group):
    images, labels = (part.to("sim") for part in toy_tensors(16))
    net = timm.create_model("linf_dist_tiny", img_size=8, width=64, num_classes=3).to("sim")
    task = linf_plugins.CertifiedTask(net, 0.1, steps=3, relaxation="lp").prepare_distributed([0])
    optimizer = task.create_optimizer()
    for _ in range(2):
        simulator.waits.clear()
        with task.no_sync():
            task(images, labels)["loss"].backward()
        optimizer.step()
    assert not simulator.waits


@pytest.mark.parametrize("flags", METHODS)
def test_every_method_trains_and_waits_once_in_a_step(flags, small_data, waits):
    assert linf("train --experiment run", COMMON, flags, "--data-dir", small_data) == 0
    # The first step also sets things up. Without Triton, log-sum-exp searches for underflowed entries on the host.
    others = [[wait for wait in step if "lse" not in flags or not IN_LOG_SUM_EXP.search(wait)] for step in waits[1:]]
    assert {len(step) for step in others} == {1}, others
    assert linf("eval runs/run --attacks none --device cpu --json cpu.json") == 0
    on_cpu, on_device = linf_plugins.runs.read_json(Path("cpu.json")), Run(Path("runs/run")).results()
    assert (on_cpu["clean"], on_cpu.get("certified")) == (on_device["clean"], on_device.get("certified"))


@pytest.mark.parametrize("relaxation", ["lp", "lse"])
def test_training_losses_match_those_on_a_cpu(relaxation, small_data):
    for device in ("cpu", "sim"):
        flags = f"--model-kwargs width=64 --relaxation {relaxation} --attacks none --experiment {device}"
        assert linf("train", COMMON, flags, f"--device {device} --data-dir", small_data) == 0
    on_cpu, on_device = ([row["train_loss"] for row in Run(Path("runs", name)).summary()] for name in ("cpu", "sim"))
    assert on_device == pytest.approx(on_cpu, rel=0.03)


@pytest.mark.parametrize("flags", [METHODS[3], f"{VIT} --adversary universal-pyramid", METHODS[-1]])
def test_resuming_is_exact(flags, small_data, monkeypatch):
    command = ("train", COMMON, flags, "--recovery-interval 1 --attacks none --data-dir", small_data)
    update = Stepper.update
    assert linf(*command, "--experiment whole") == 0
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Stepper, "update", lambda self, step: (1 / (step - 5), update(self, step)))
        linf(*command, "--experiment broken")
    assert linf("train --resume runs/broken") == 0
    assert_same(load_file("runs/broken/model.safetensors"), load_file("runs/whole/model.safetensors"))


@pytest.mark.parametrize("name", CERTIFIABLE)
def test_proofs_match_those_on_a_cpu(name):
    model, images = scrambled(name), torch.rand(20, 1, 2, 2)
    labels = model(images).argmax(1)
    moved = copy.deepcopy(model).to("sim")
    for eps in (0.01, torch.full((1, 2, 2), 0.05)):
        proof = linf_plugins.certify(moved, images.to("sim"), labels, eps)
        assert_same(
            [part.cpu() for part in proof], list(linf_plugins.certify(model, images, labels, eps)), rtol=0, atol=1e-6
        )


@pytest.mark.parametrize(("model_device", "input_device"), [("sim", "cpu"), ("cpu", "sim")])
class TestInputsOnAnotherDevice:
    @pytest.fixture
    def model(self, distance_run, model_device):
        return linf_plugins.load_model(distance_run, device=model_device)

    @pytest.fixture
    def data(self, input_device):
        return tuple(part.to(input_device) for part in toy_tensors(12, seed=2))

    def test_proofs_return_to_the_device_of_the_inputs(self, model, data, input_device):
        images, labels = data
        eps = torch.full((1, 8, 8), 0.05).to(input_device)
        results = [*linf_plugins.certify(model, images, labels, eps), linf_plugins.certified_radius(model, images, 0.1)]
        assert {result.device.type for result in results} == {input_device}

    def test_attacks_return_on_the_device_of_the_model(self, model, data, model_device):
        for attack in (
            linf_plugins.RelaxedPGD(model, eps=0.1, steps=2),
            linf_plugins.PyramidAttack(model, scales=(4, 2, 1), steps=1),
        ):
            assert attack(*data).device.type == model_device

    def test_evaluate(self, model, data, distance_run):
        expected = linf_plugins.evaluate(distance_run, toy_tensors(12, seed=2), attacks=[], device="cpu")
        assert linf_plugins.evaluate(model, data, attacks=[])["certified"] == expected["certified"]

    def test_train_returns_the_module_to_its_device(self, model, data, model_device, input_device):
        run = linf_plugins.train(model, data, holdout=0.25, epochs=1, attacks=[], device=input_device)
        assert device_of(run.model).type == model_device

    def test_ensemble_prune_and_export(self, model, data, model_device):
        joined = linf_plugins.ensemble([model, model, model], median=True, data=data)
        pruned = linf_plugins.prune(model, data, rounds=1)
        images = data[0].to(model_device)
        logits = model(images).cpu()
        assert_same(joined(images.cpu()).argmax(1), logits.argmax(1))
        assert pruned(images.cpu()).shape == (12, 3)
        assert_same(linf_plugins.to_plain_torch(model)(images).cpu(), logits)
        assert device_of(model).type == model_device


def test_evaluation_tables_and_figures(distance_run, vit_run):
    flags = "--device sim -j 0 --limit 4"
    assert linf("compare", distance_run, vit_run, flags, "--eps 0.5 --attacks pgd relaxed --output out") == 0
    assert linf("eval", distance_run, flags, "--eps 0.8 --attacks autoattack") == 0
    assert linf("eval", distance_run, flags, "--audit --attacks pgd --corrupt --severities 1") == 0
    for figure in ("radius", "training", "pyramid", "attention", "fourier", "noise"):
        assert linf("plot", figure, distance_run if figure == "radius" else vit_run, flags) == 0


def test_class_folders_rows_and_a_module_that_goes_back_to_its_device():
    write_folders(Path("data/train"), count=30)
    write_folders(Path("data/val"), ("ant", "cat"), seed=1)
    run = linf_plugins.train(None, "data", device="sim", epochs=1, model_kwargs={"width": 8}, workers=0)
    assert run.model.head.weight.is_cpu
    results = linf_plugins.evaluate(run.model, "data/val", device="sim", workers=0, attacks=["pgd"], mask_logits=True)
    assert results["classes"] == 2
    rows, net = 5 * torch.randn(40, 3), timm.create_model("linf_dist_tiny", in_features=3, width=8, num_classes=2)
    linf_plugins.train(net, (rows, rows[:, 0] > 0), device="sim", epochs=1, domain=None)
    assert net.head.weight.is_cpu
    net.to("sim")
    new_rows = torch.randn_like(rows)
    assert linf_plugins.evaluate(net, (new_rows, new_rows[:, 0] > 0), device="cpu", attacks=["pgd"])["images"] == 40
    assert net.head.weight.device.type == "sim"


def test_tasks_in_a_custom_loop_never_wait_after_their_first_step():
    images, labels = (part.to("sim") for part in toy_tensors(16))
    net = timm.create_model("linf_dist_tiny", img_size=8, width=64, num_classes=3).to("sim")
    certified = linf_plugins.CertifiedTask(net, 0.1, steps=3, relaxation="lp")
    pyramid = linf_plugins.PyramidTask(tiny_vit(in_chans=1, drop_rate=0.1).to("sim"), mean=[0.5], std=[0.5], steps=2)
    for task, optimizer in (
        (certified, certified.create_optimizer()),
        (pyramid, torch.optim.SGD(pyramid.parameters())),
    ):
        for step in range(3):
            simulator.waits.clear()
            task(images, labels)["loss"].backward()
            optimizer.step()
            assert not (step and simulator.waits)
    assert not certified.finish([toy_tensors(16)]).training


def test_pixels_match_those_on_a_cpu_bit_for_bit():
    pixels = torch.arange(256, dtype=torch.uint8)
    assert_same(as_floats(pixels.to("sim")).cpu(), pixels / 255)
    assert not torch.equal((pixels.float().to("sim") / 255).cpu(), pixels / 255)


def test_log_sum_exp_repairs_only_its_lost_entries_and_the_exact_pass_takes_few_blocks(monkeypatch):
    x, weight, sizes, smooth = torch.randn(6, 8), torch.randn(5, 8), [], reference._smooth_maximum
    x[0, 0] = weight[0, 0] = 50
    monkeypatch.setattr(reference, "_smooth_maximum", lambda d, t: sizes.append(len(d)) or smooth(d, t))
    result = linf_plugins.lse_distance(x.to("sim"), weight.to("sim"), 4)
    assert sizes == [1]
    assert_same(result.cpu(), smooth(x[:, None] - weight, 4), rtol=1e-4, atol=1e-4)
    assert len(list(reference._blocks(*(torch.empty(rows, 5120, device="meta") for rows in (512, 5120))))) == 256
