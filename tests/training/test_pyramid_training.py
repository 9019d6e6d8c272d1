import copy

import pytest
import torch
from helpers import assert_same, stepper_of, tiny_resnet, tiny_vit
from timm.layers import DropPath
from timm.optim import create_optimizer_v2
from timm.task import ClassificationTask
from torch import nn
from torch.nn import functional as F

from linf_plugins import PyramidAttack, PyramidTask, UsageError, with_normalization

DROPS = dict.fromkeys(("drop_rate", "pos_drop_rate", "proj_drop_rate", "attn_drop_rate", "drop_path_rate"), 0.3)


LEVELS = {"pyramid_scales": [4, 2, 1], "pyramid_multipliers": [20, 10, 1], "pyramid_eps": 6 / 255}
ADVERSARIES = {
    "none": {},
    "pixel": {"attack_alpha": 1 / 255, "attack_steps": 3},
    "pyramid": {**LEVELS, "attack_alpha": 1 / 255, "attack_steps": 3},
    "universal-pyramid": {**LEVELS, "attack_alpha": 1 / 255},
}


def stepper_for(model, adversary="none", **settings):
    whole_batch = {} if adversary == "none" else {"attack_fraction": 1}
    return stepper_of(model, adversary=adversary, **ADVERSARIES[adversary] | whole_batch | {"smoothing": 0} | settings)


def batch(count=8, classes=5):
    return torch.rand(count, 3, 8, 8), torch.arange(count) % classes


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def test_without_an_adversary_a_step_is_timms():
    ours, (images, labels) = tiny_vit(**DROPS), batch()
    theirs = copy.deepcopy(ours)
    stepper, optimizer = stepper_for(ours, smoothing=0.1), create_optimizer_v2(theirs, "adamw", 1e-3, 0.05)
    torch.manual_seed(1)
    stepper.backward([(images, labels)])
    stepper.update(0)
    torch.manual_seed(1)
    ClassificationTask(theirs, criterion_kwargs={"smoothing": 0.1})((images - 0.5) / 0.5, labels)["loss"].backward()
    optimizer.step()
    assert_same(ours.state_dict(), theirs.state_dict())


def test_with_a_weight_of_zero_timms_loop_gives_the_same_weights_and_moving_average():
    initial = tiny_vit(**DROPS)
    states = []
    for create_task in (ClassificationTask, lambda model: PyramidTask(model, weight=0)):
        torch.manual_seed(1)
        task = create_task(copy.deepcopy(initial))
        task.setup_ema(decay=0.99)
        optimizer = create_optimizer_v2(task.get_trainable_module(), "adamw", 1e-2)
        for step in range(1, 6):
            optimizer.zero_grad()
            task(*batch())["loss"].backward()
            optimizer.step()
            task.update_ema(step=step)
        states.append([task.get_trainable_module(ema=ema).state_dict() for ema in (False, True)])
    assert_same(*states)


def masks_of_two_steps(**settings):
    """For each step and each pass, what every dropout and stochastic-depth layer zeroed."""
    model, passes = tiny_vit(**DROPS), []
    for block in model.blocks:
        block.attn.fused_attn = False
    model.register_forward_pre_hook(lambda *_: passes.append([]))
    for module in model.modules():
        if isinstance(module, nn.Dropout | DropPath):
            module.register_forward_hook(lambda _, inputs, output: passes[-1].append((output == 0).flatten()))
    stepper, same = stepper_for(model, **settings), batch()
    stepper.backward([same])  # it also counts the classes, in a pass of its own
    passes.clear()
    for _ in range(2):
        stepper.backward([same])
    assert all(module.training for module in model.modules())
    masks = [torch.cat(masks) for masks in passes]
    steps = masks[: len(masks) // 2], masks[len(masks) // 2 :]
    # With a fraction, a step starts with the pass over the images that are not attacked.
    return [torch.stack(step[1:] if "attack_fraction" in settings else step) for step in steps]


@pytest.mark.parametrize(("adversary", "passes"), [("pyramid", 4), ("pixel", 4), ("universal-pyramid", 2)])
@pytest.mark.parametrize("options", [{}, {"attack_fraction": 0.25}])
def test_masks_are_equal_within_a_step_and_differ_between_steps(adversary, passes, options):
    first, second = masks_of_two_steps(adversary=adversary, **options)
    assert len(first) == passes and first[0].float().mean() > 0.2
    assert (first == first[0]).all() and (second == second[0]).all() and (first[0] != second[0]).any()


def test_unmatched_passes_have_no_dropout():
    (clean, *others), _ = masks_of_two_steps(adversary="pyramid", matched_dropout=False)
    assert clean.any() and len(others) == 4 and not torch.stack(others).any()


@pytest.mark.parametrize(
    "options", [{}, {"grad_checkpointing": True}, pytest.param({"torchcompile": "aot_eager"}, marks=pytest.mark.slow)]
)
def test_the_gradient_is_that_of_clean_plus_weighted_adversarial(options):
    model, (images, labels) = tiny_vit(num_classes=2).double(), batch(classes=2)
    images, twin = images.double(), with_normalization(copy.deepcopy(model))
    stepper_for(model, adversary="pyramid", adversarial_weight=0.5, **options).backward([(images, labels)])
    attack = PyramidAttack(twin, (4, 2, 1), steps=3)
    attack.set_mode_targeted_random(quiet=True)
    (F.cross_entropy(twin(images), labels) + 0.5 * F.cross_entropy(twin(attack(images, labels)), labels)).backward()
    assert_same(gradients(model), gradients(twin), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(
    ("fraction", "size", "count"), [(0.5, 8, 4), (0.3, 10, 3), (0.01, 8, 1), (0.9, 8, 7), (0.5, 1, 1)]
)
def test_a_fraction_attacks_the_start_of_the_batch_and_keeps_the_whole_clean_loss(fraction, size, count):
    model = tiny_vit(num_classes=2).double()
    twin = copy.deepcopy(model)
    images, labels = batch(size, classes=2)
    images = images.double()
    levels = {"scales": (4, 2, 1), "multipliers": (20, 10, 1), "eps": 6 / 255, "alpha": 1 / 255, "steps": 3}
    result = PyramidTask(model, fraction=fraction, weight=0.5, **levels)(images, labels)
    result["loss"].backward()

    attack = PyramidAttack(twin, **levels)
    attack.set_mode_targeted_random(quiet=True)
    adversarial = attack(images[:count], labels[:count])
    (F.cross_entropy(twin(images), labels) + 0.5 * F.cross_entropy(twin(adversarial), labels[:count])).backward()
    assert_same(result["output"], twin(images), rtol=1e-6, atol=1e-9)
    assert_same(gradients(model), gradients(twin), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("has_running_statistics", [True, False])
def test_a_fraction_is_refused_with_batchnorm(has_running_statistics):
    norm = torch.nn.BatchNorm2d(3, track_running_stats=has_running_statistics)
    with pytest.raises(UsageError, match="BatchNorm statistics"):
        PyramidTask(torch.nn.Sequential(norm, tiny_vit()), fraction=0.5)


def test_the_two_parts_of_a_batch_have_different_masks():
    images, labels = batch(1)
    task = PyramidTask(tiny_vit(**DROPS), fraction=0.5)
    attacked, others = task(images.expand(8, -1, -1, -1), labels.expand(8))["output"].chunk(2)
    assert not torch.equal(attacked, others)


@pytest.mark.parametrize("adversary", ["pyramid", "universal-pyramid"])
def test_batchnorm_keeps_separate_statistics(adversary):
    model, (images, labels) = tiny_resnet(), batch()
    twin = copy.deepcopy(model)
    stepper = stepper_for(model, adversary=adversary)
    stepper.backward([(images, labels)])
    twin((images - 0.5) / 0.5)
    assert_same(model.state_dict(), twin.state_dict())
    assert stepper.task.get_task_state()["bn1.num_batches_tracked"] == 1


def test_a_lazy_batchnorm_gets_separate_statistics_too():
    model = nn.Sequential(nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(5))
    task = PyramidTask(model)
    task(*batch())["loss"].backward()
    assert model[0].num_batches_tracked == 1
    assert task.get_task_state()["0.running_mean"].shape == (3,)


def test_the_universal_pyramid_climbs_the_loss():
    model, (images, labels) = tiny_vit(), batch()
    stepper = stepper_for(model, adversary="universal-pyramid", lr=0)
    losses = []
    for step in range(8):
        losses.append(float(stepper.backward([(images, labels)])))
        stepper.update(step)
    assert losses[0] < losses[1] < losses[-1]
    assert [float(level.abs().max()) for level in stepper.task.universal.levels] == pytest.approx([6 / 255] * 3)


def test_accumulation_equals_one_large_batch():
    model, (images, labels) = tiny_vit(num_classes=2).double(), batch(classes=2)
    images, twin = images.double(), copy.deepcopy(model)
    stepper_for(model, adversary="pyramid", grad_accum_steps=2).backward(
        zip(images.chunk(2), labels.chunk(2), strict=True)
    )
    stepper_for(twin, adversary="pyramid").backward([(images, labels)])
    assert_same(gradients(model), gradients(twin), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mixed_precision_and_clipping(dtype):
    model, same = tiny_vit(), batch()
    twin = copy.deepcopy(model)
    for net, amp in ((model, True), (twin, False)):
        stepper = stepper_for(net, amp=amp, amp_dtype=dtype, clip_grad=0.01)
        stepper.backward([same])
        stepper.update(0)
    ours, exact = (torch.cat([grad.flatten() for grad in gradients(net)]) for net in (model, twin))
    assert ours.norm() == pytest.approx(0.01, rel=1e-3) and 0 < (ours - exact).norm() < 5e-4
