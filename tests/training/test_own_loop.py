"""The two tasks in a user's own loop."""

import copy
import io
import math

import pytest
import timm
import torch
from helpers import assert_same, scrambled, tiny_resnet, tiny_vit, toy_tensors
from timm.loss import BinaryCrossEntropy, SoftTargetCrossEntropy
from timm.task import ClassificationTask
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from linf_plugins import (
    CertifiedTask,
    PyramidAttack,
    PyramidTask,
    UsageError,
    certify,
    load_dataset,
    train,
    with_normalization,
)
from linf_plugins.certification import Interval
from linf_plugins.training.methods import margin_losses as losses
from linf_plugins.training.methods.margin_losses import least_margins
from linf_plugins.training.stepper import Stepper

SMALL = {"scales": (4, 2, 1)}
MEAN, STD = torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.2, 0.3, 0.25])
DROPS = dict.fromkeys(("drop_rate", "proj_drop_rate", "drop_path_rate"), 0.3)


def loop(task, optimizer, batches):
    for images, labels in batches:
        optimizer.zero_grad()
        task(images, labels)["loss"].backward()
        optimizer.step()


def gradients(model):
    return [parameter.grad for parameter in model.parameters() if parameter.requires_grad]


def net(name="linf_dist_tiny", **kwargs):
    torch.manual_seed(0)
    return timm.create_model(name, **{"img_size": 8, "width": 64, "num_classes": 3, **kwargs})


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("linf_dist_tiny", {}),
        ("linf_dist_hybrid_tiny", {"relaxation": "lse"}),
        ("relu_mlp_tiny", {"loss": "crown-ibp"}),
    ],
)
def test_the_own_loop_takes_the_steps_that_train_takes(name, settings, monkeypatch):
    seen, backward = [], Stepper.backward
    monkeypatch.setattr(Stepper, "backward", lambda self, batches: backward(self, seen.extend(batches) or seen[-1:]))
    theirs = train(
        net(name, mean=0.5, std=0.25),
        toy_tensors(),
        toy_tensors(9, seed=1),
        eps=0.05,
        epochs=3,
        batch_size=32,
        attacks=[],
        **settings,
    )
    task = CertifiedTask(ours := net(name, mean=0.5, std=0.25), eps=0.05, steps=12, **settings)
    loop(task, task.create_optimizer(), seen)
    assert task.finish(seen) is ours
    assert not ours.training
    assert_same(dict(ours.named_parameters()), dict(theirs.model.named_parameters()))


def certified_by_the_own_loop(seed):
    torch.manual_seed(seed)
    model = timm.create_model("linf_dist_tiny", depth=2, width=256)
    loader = DataLoader(load_dataset(), 256, shuffle=True)
    test = next(iter(DataLoader(load_dataset(train=False), 2000)))
    task = CertifiedTask(model, eps=0.1, steps=20 * len(loader))
    optimizer = task.create_optimizer()
    for _ in range(20):
        loop(task, optimizer, loader)
    task.finish(loader)
    return 100 * certify(model, *test, 0.1).certified.float().mean().item()


@pytest.mark.slow
def test_the_own_loop_certifies_within_a_point_of_the_command():
    """Seeds have a standard deviation of 0.3, so one pair of runs is now and then a point apart."""
    gaps = [train(attacks=[], seed=seed).results["certified"] - certified_by_the_own_loop(seed) for seed in (0, 1)]
    assert sum(gaps) / len(gaps) < 1


def test_a_fresh_model_starts_as_it_would_under_the_command():
    images, labels = toy_tensors()
    fresh, tuned = net("linf_dist_hybrid_tiny"), net("linf_dist_hybrid_tiny", diagonal=-3, init_std=0.05)
    task = CertifiedTask(fresh, 0.1, 9)
    task.setup_ema()
    task(images, labels)
    assert_same(dict(fresh.named_parameters()), dict(tuned.named_parameters()))
    for model in (fresh, task.averaged_model()):
        measured = model.normalize.mean.squeeze(), 1 / model.normalize.scale.squeeze()
        assert_same(measured, (images.mean(), images.std()), rtol=1e-3, atol=0)


def test_statistics_that_were_given_or_loaded_are_kept():
    given = net(diagonal=-10, mean=0.5, std=0.25)
    trained = net()
    trained(toy_tensors(8)[0]).sum().backward()
    loaded_later = net()
    tasks = [CertifiedTask(model, 0.1, 9) for model in (given, trained, loaded_later)]
    loaded_later.load_state_dict(trained.state_dict())
    for task in tasks:
        task(*toy_tensors(8))
        assert task.model.normalize.scale == 4
    assert given.blocks[1][0].weight[0, 0] == -10


def test_state_dicts_resume_the_own_loop():
    batches = list(zip(*(part.split(16) for part in toy_tensors()), strict=True))
    whole, first, second = (CertifiedTask(net(), 0.05, 8) for _ in range(3))
    loop(whole, whole.create_optimizer(), batches)
    loop(first, optimizer := first.create_optimizer(), batches[:5])
    torch.save([first.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    optimizer = second.create_optimizer()
    for owner, state in zip((second, optimizer), torch.load(io.BytesIO(file.getvalue())), strict=True):
        owner.load_state_dict(state)
    loop(second, optimizer, batches[5:])
    assert_same(second.state_dict(), whole.state_dict())


def test_autocast_a_scaler_and_accumulation():
    images, labels = toy_tensors()
    task, scaler = CertifiedTask(model := net("linf_dist_hybrid_tiny"), 0.03, 40), torch.amp.GradScaler("cpu", 8.0)
    optimizer = task.create_optimizer()
    for _ in range(40):
        optimizer.zero_grad()
        for batch in zip(images.chunk(2), labels.chunk(2), strict=True):
            with torch.autocast("cpu"):
                loss = task(*batch)["loss"] / 2
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    task.finish([images])
    assert task.step == 40
    assert certify(model, images, labels, 0.03).certified.float().mean() > 0.8


def test_the_temperature_and_p_reach_the_model():
    model, (images, labels) = net(), toy_tensors(8)
    for relaxation, given in (("lse", {"p": 2, "temperature": 2}), ("lp", {"p": 4}), ("none", {})):
        output = CertifiedTask(model, 0.1, 9, relaxation=relaxation)(images, labels)["output"]
        assert_same(output, model(images, **given), rtol=1e-6, atol=0)  # a batch's mean is summed in another order


@pytest.mark.parametrize(("name", "is_sorted"), [("linf_dist_tiny", True), ("linf_sortnet_tiny", False)])
def test_rows_reach_the_kernels_by_class_unless_they_share_masks(name, is_sorted):
    model, images, labels, seen = net(name, mean=0, std=1), torch.rand(6, 1, 8, 8), torch.arange(6) % 3, []
    model.blocks[0][0].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    CertifiedTask(model, 0.1, 9)(images, labels)
    assert_same(seen[0], images.flatten(1)[[0, 3, 1, 4, 2, 5] if is_sorted else slice(None)])


@pytest.mark.parametrize("head_lr", [0, 0.5, 3])
def test_head_lr_scales_the_heads_steps_and_leaves_the_body_and_its_decay(head_lr):
    def first_step(head_lr):
        task = CertifiedTask(model := net("linf_dist_hybrid_tiny"), 0.1, 9, head_lr=head_lr, weight_decay=0.5)
        before = copy.deepcopy(dict(model.named_parameters()))
        loop(task, task.create_optimizer(), [toy_tensors(8)])
        return {name: (parameter - before[name]).detach() for name, parameter in model.named_parameters()}

    usual, scaled = first_step(1), first_step(head_lr)
    for name, step in usual.items():
        assert step.abs().max() > 1e-3
        assert_same(scaled[name], step * (1 if name.startswith("blocks") else head_lr), rtol=0, atol=1e-5)


def test_the_crown_share_reaches_the_bound():
    model = scrambled("relu_mlp_tiny", mean=0.5, std=0.25)
    images = torch.rand(8, 1, 2, 2)
    labels = torch.arange(8) % 3
    task = CertifiedTask(model, 0.1, 9, loss="crown-ibp", train_eps=0.4, eps_warmup=1, kappa=1)
    task.before_step(0.25)
    box = Interval(*(model.normalize((images + step).clamp(0, 1)).flatten(1) for step in (-0.1, 0.1)))
    layers = [*model.blocks[0], *model.blocks[1], model.head]
    ibp, mixed = (F.cross_entropy(-least_margins(layers, box, labels, share), labels) for share in (None, 0.75))
    assert task(images, labels)["loss"].item() == pytest.approx(mixed.item(), rel=1e-5)
    assert mixed < 0.95 * ibp


def test_the_hinge_asks_for_the_margin_that_eps_needs_after_normalisation():
    model, (images, labels) = net(std=0.2), toy_tensors(8)
    result = CertifiedTask(model, 0.1, 9, loss="hinge", train_eps=0.3)(images, labels)
    expected = (
        (2 * 0.3 / 0.2 - losses.margins_of(result["output"], labels).scatter(1, labels[:, None], 9))
        .relu()
        .amax(1)
        .mean()
    )
    assert result["loss"].item() == pytest.approx(expected.item())


def test_mistakes_in_the_loop_are_reported():
    (images, labels), task = toy_tensors(8), CertifiedTask(net(), 0.1, 4)
    with pytest.raises(UsageError, match=r"\[0, 1\]"):
        task(4 * images - 2, labels)
    with pytest.raises(UsageError, match="create_optimizer"):
        loop(task, torch.optim.Adam(task.parameters()), [(images, labels)] * 2)
    with pytest.warns(UserWarning, match="only 0 of 4 steps"):
        task.finish([images])
    with pytest.warns(UserWarning, match="passed the 4 steps"):
        task = CertifiedTask(net(), 0.1, 4)
        loop(task, task.manage(torch.optim.Adam(task.parameters())), [(images, labels)] * 5)
    assert task.p == math.inf
    for call, message in (
        (lambda: CertifiedTask(tiny_vit(), 0.1, 4), "Sequential"),
        (lambda: CertifiedTask(net(), 8, 4), "8/255"),
    ):
        with pytest.raises(UsageError, match=message):
            call()


def batch(classes=2):
    return torch.rand(8, 3, 8, 8).double(), torch.arange(8) % classes  # with two classes the random target is known


def normalised(images):
    return (images - MEAN[:, None, None]) / STD[:, None, None]


@pytest.mark.parametrize("criterion", [None, BinaryCrossEntropy(0, sum_classes=True)], ids=["softmax", "sigmoid"])
def test_swapping_timms_task_adds_the_adversarial_branch(criterion):
    model, (images, labels) = tiny_vit(num_classes=2).double(), batch()
    twin = copy.deepcopy(model)
    pyramid = SMALL | {"steps": 2, "multipliers": (20, 10, 1), "eps": 3 / 255, "alpha": 0.5 / 255}
    result = PyramidTask(model, criterion, mean=MEAN, std=STD, weight=0.5, **pyramid)(normalised(images), labels)
    result["loss"].backward()

    attack = PyramidAttack(with_normalization(twin, MEAN, STD), loss=criterion, **pyramid)
    attack.set_mode_targeted_random(quiet=True)
    clean, adversarial = (
        ClassificationTask(twin, criterion)(normalised(x), labels) for x in (images, attack(images, labels))
    )
    (clean["loss"] + 0.5 * adversarial["loss"]).backward()
    assert_same(gradients(model), gradients(twin), rtol=1e-4, atol=1e-6)
    assert_same(result["output"], clean["output"])
    assert result["adversarial_loss"] > result["clean_loss"] + 1e-3


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (lambda: tiny_vit(**DROPS), {}),
        (lambda: tiny_vit(**DROPS), {"matched": False}),
        (lambda: tiny_vit(**DROPS), {"random": True}),
        (lambda: tiny_vit(**DROPS), {"universal": True}),
        (tiny_resnet, {}),
    ],
)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_plain_call_is_what_the_built_in_loop_does(model, options, checkpointing):
    (first := model().double()).set_grad_checkpointing(checkpointing and model is not tiny_resnet)
    options = options if "universal" in options else {"steps": 2, **options}
    ours, theirs = (PyramidTask(copy.deepcopy(first), **SMALL, **options) for _ in range(2))
    stepper, optimizer, same = (
        Stepper(theirs, torch.optim.SGD(theirs.parameters(), 0.1)),
        torch.optim.SGD(ours.parameters(), 0.1),
        batch(5),
    )
    torch.manual_seed(1)
    loop(ours, optimizer, [same] * 3)
    torch.manual_seed(1)
    for step in range(3):
        stepper.backward([same])
        stepper.update(step)
    assert_same(ours.model.state_dict(), theirs.model.state_dict(), rtol=1e-6, atol=1e-9)


def adversarial_inputs(calls, total=None, **options):
    """What the last pass of each call added to the images."""
    model, passes, added = tiny_vit(num_classes=2).double(), [], []
    model.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].detach()))
    task, images = PyramidTask(model, total_steps=total, **SMALL | options), 0.5 + 0 * batch()[0]
    for _ in range(calls):
        task(images, batch()[1])["loss"].backward()
        added.append(passes[-1] - images)
    return torch.stack(added)


def test_the_strength_rises_and_falls():
    added = adversarial_inputs(
        8, 8, scales=(1,), multipliers=(2,), steps=1, alpha=0.01, strength=0.5, warmup=0.5, cooldown=0.25
    )
    assert added.abs().amax((1, 2, 3, 4)).tolist() == pytest.approx([0, 0.0025, 0.005, 0.0075, 0.01, 0.01, 0.01, 0.005])


def test_random_noise_has_the_attacks_size_and_blocks_and_is_new_each_time():
    added = adversarial_inputs(2, random=True, scales=(4,), multipliers=(10,), alpha=0.5 / 255, steps=2)
    assert_same(added.abs(), torch.full_like(added, 10 / 255), rtol=1e-6, atol=0)
    assert_same(added, added[..., ::4, ::4].repeat_interleave(4, -1).repeat_interleave(4, -2))
    assert 0.3 < (added[0] == added[1]).float().mean() < 0.7


def test_the_untargeted_attack_raises_the_true_classs_loss_most():
    model, same = tiny_vit().double(), batch(5)
    targeted, untargeted = (PyramidTask(model, targeted=t, **SMALL)(*same)["adversarial_loss"] for t in (True, False))
    assert untargeted > targeted


def test_the_universal_pyramid_is_in_the_state_dict():
    first, second = (PyramidTask(tiny_vit().double(), universal=True, **SMALL) for _ in range(2))
    for _ in range(2):
        first(*(same := batch()))["loss"].backward()
    second.load_state_dict(first.state_dict())
    assert_same(second(*same)["adversarial_loss"], (result := first(*same))["adversarial_loss"])
    assert result["adversarial_loss"] != result["clean_loss"]


def test_timms_batches_with_mixup_erasing_autocast_and_an_average():
    model, (images, labels) = tiny_vit(), batch(5)
    images = normalised(images).float()
    images[:, :, :2, :2] = 9  # erased, far outside the pixel range
    task = PyramidTask(model, SoftTargetCrossEntropy(), mean=MEAN, std=STD, strength=0, **SMALL)
    task.setup_ema()
    with torch.autocast("cpu"):
        result = task(images, F.one_hot(labels).float().lerp(F.one_hot(labels).flip(0).float(), 0.3))
    result["loss"].backward()
    task.update_ema(1)
    assert all(gradient is not None for gradient in gradients(model))
    assert result["adversarial_loss"] == result["clean_loss"]
    assert task.get_checkpoint_state(ema=True)["state_dict_ema"].keys() == model.state_dict().keys()
    with torch.no_grad():
        assert task(images, F.one_hot(labels).float()).keys() == {"loss", "output"}


def test_normalised_batches_without_their_mean_are_refused():
    with pytest.raises(UsageError, match="mean= and std="):
        PyramidTask(tiny_vit(), nn.CrossEntropyLoss())(normalised(batch()[0]).float(), batch()[1])
    with pytest.raises(UsageError, match="normalises its own input"):
        PyramidTask(with_normalization(tiny_vit()), mean=MEAN, std=STD)
