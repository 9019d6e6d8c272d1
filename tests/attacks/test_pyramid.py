import copy

import pytest
import torch
import torchattacks
from helpers import OUTPUT_FORMS, Returning, assert_same, tiny_resnet, tiny_vit
from torch import nn
from torch.nn import functional as F

from linf_plugins import PyramidAttack, with_normalization
from linf_plugins.attacks import Pyramid, random_targets

MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
SMALL = {"scales": (4, 2, 1), "multipliers": (4, 2, 1)}


@pytest.fixture
def model():
    return with_normalization(tiny_vit()).eval()


@pytest.fixture
def batch():
    return torch.rand(6, 3, 8, 8), torch.arange(6) % 5


def test_defaults_are_the_papers(model):
    attack = torchattacks.PyramidAttack(model)
    assert isinstance(attack, torchattacks.attack.Attack) and not attack.targeted
    assert (attack.scales, attack.multipliers, attack.eps, attack.alpha, attack.steps) == (
        (32, 16, 1),
        (20, 10, 1),
        6 / 255,
        1 / 255,
        5,
    )


@pytest.mark.parametrize("size", [(8, 8), (7, 10), (3, 2)])
def test_matches_the_formula_under_autograd(size):
    scales, multipliers, limits = (4, 3, 1), (20, 10, 1), (0.004, 0.01, 0.02)
    net = nn.Sequential(nn.Flatten(), nn.Linear(2 * size[0] * size[1], 9), nn.Tanh(), nn.Linear(9, 3)).double()
    images, labels = torch.rand(4, 2, *size).double(), torch.tensor([0, 1, 2, 0])
    deltas = [torch.zeros(4, 2, -(-size[0] // s), -(-size[1] // s)).double().requires_grad_() for s in scales]

    def levels():
        return [
            m * torch.kron(d, d.new_ones(s, s))[..., : size[0], : size[1]]
            for d, s, m in zip(deltas, scales, multipliers, strict=True)
        ]

    for _ in range(5):
        grads = torch.autograd.grad(F.cross_entropy(net((images + sum(levels())).clamp(0, 1)), labels), deltas)
        for delta, grad, limit in zip(deltas, grads, limits, strict=True):
            delta.data.add_(grad.sign() / 255).clamp_(-limit, limit)

    adversarial, ours = PyramidAttack(net, scales, multipliers, limits)(images, labels, return_levels=True)
    assert_same((adversarial, ours), ((images + sum(levels())).clamp(0, 1), tuple(levels())), rtol=0, atol=1e-12)


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_black_and_white_pixels_move(model, value):
    images = torch.full((2, 3, 8, 8), value)
    assert (PyramidAttack(model, (1,), (1,))(images, torch.tensor([0, 1])) != value).float().mean() > 0.3


def test_modes_move_the_loss_the_right_way(model, batch):
    images, labels = batch
    attack, clean = PyramidAttack(model, **SMALL), F.cross_entropy(model(images), labels, reduction="none")
    assert (F.cross_entropy(model(attack(images, labels)), labels, reduction="none") > clean).all()
    attack.set_mode_targeted_by_label(quiet=True)
    toward = attack(images, labels)
    assert (F.cross_entropy(model(toward), labels, reduction="none") < clean).all()
    attack.set_mode_targeted_by_function(lambda _, truth: (truth + 1) % 5, quiet=True)
    assert_same(attack(images, (labels - 1) % 5), toward)


@pytest.mark.parametrize("soft", [False, True])
def test_random_mode_aims_at_another_class_with_no_extra_pass(batch, soft):
    net, passes = with_normalization(tiny_vit(num_classes=2)), []
    images, labels = batch[0], batch[1] % 2
    by_label, at_random = PyramidAttack(net, **SMALL), PyramidAttack(net, **SMALL)
    by_label.set_mode_targeted_by_label(quiet=True)
    at_random.set_mode_targeted_random(quiet=True)
    expected = by_label(images, 1 - labels)
    net.register_forward_hook(lambda *_: passes.append(1))
    assert_same(at_random(images, F.one_hot(labels).float() if soft else labels), expected)
    assert len(passes) == 5


def test_random_targets_cover_the_other_classes():
    assert set(random_targets(torch.full((200,), 2), 4).tolist()) == {0, 1, 3}
    assert set(random_targets(torch.tensor([[0.6, 0.05, 0.3, 0.05]]).expand(200, 4), 4).tolist()) == {1, 3}


@pytest.mark.parametrize("budget", [{"eps": 0}, {"steps": 0}, {"alpha": 0}])
@pytest.mark.parametrize("normalised", [False, True])
def test_zero_budget_returns_the_images(model, batch, budget, normalised):
    attack, (images, labels) = PyramidAttack(model, **budget), batch
    if normalised:
        attack.set_normalization_used(MEAN, STD)
        images = attack.normalize(images * (images > 0.5))  # black must not trip the range check
    assert_same(attack(images, labels), images)


def test_normalization_used_equals_a_wrapped_model(batch):
    vit, (images, labels) = tiny_vit().double(), batch
    attack = PyramidAttack(vit, **SMALL)
    attack.set_normalization_used(MEAN, STD)
    expected = PyramidAttack(with_normalization(vit, MEAN, STD).double(), **SMALL)(images.double(), labels)
    assert_same(
        attack.inverse_normalize(attack(attack.normalize(images.double()), labels)), expected, rtol=0, atol=1e-6
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_same_seeded_result_without_autograd(model, batch, mode):
    attack = PyramidAttack(model, **SMALL)
    attack.set_mode_targeted_random(quiet=True)
    torch.manual_seed(1)
    expected = attack(*batch)
    torch.manual_seed(1)
    with mode():
        assert_same(attack(*(tensor.clone() for tensor in batch)), expected)


@pytest.mark.parametrize("fails", [False, True])
def test_leaves_the_model_as_it_was(batch, fails):
    net = tiny_resnet().train()
    net.layer1.eval().requires_grad_(False)
    net.fc.weight.grad = torch.ones_like(net.fc.weight)

    def snapshot():
        flags = [module.training for module in net.modules()] + [p.requires_grad for p in net.parameters()]
        return copy.deepcopy((flags, net.state_dict(), [p.grad for p in net.parameters()]))

    before, attack = snapshot(), PyramidAttack(net, **SMALL)
    attack.set_model_training_mode(model_training=True, batchnorm_training=True)
    attack.set_normalization_used([0.0], [1.0])
    if fails:
        with pytest.raises(ValueError, match="labels must lie"):
            attack(batch[0], batch[1] + 99)
    else:
        attack.save([batch], verbose=False, return_verbose=True)
    assert_same(snapshot(), before)
    assert attack._normalization_applied is True


def test_multiattack_and_save(model, batch, tmp_path):
    images = batch[0].contiguous(memory_format=torch.channels_last)
    labels, attack = model(images).argmax(1), PyramidAttack(model, **SMALL, eps=[0.1, 0.1, 0.1], alpha=0.02)
    both = torchattacks.MultiAttack([torchattacks.VANILA(model), attack])(images, labels)
    assert (model(both).argmax(1) != labels).any()
    attack.save([(images, labels)], tmp_path / "saved.pt")
    assert_same(next(iter(attack.load(tmp_path / "saved.pt")))[0], attack(images, labels))


@pytest.mark.parametrize("factor", [-2, 255])
def test_pixels_out_of_range_are_refused(model, batch, factor):
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        PyramidAttack(model)(factor * batch[0], batch[1])


@pytest.mark.parametrize(
    "change",
    [{"scales": (2,)}, {"scales": (0, 1)}, {"eps": 6}, {"eps": (0.1,)}, {"steps": -1}, {"multipliers": (1, -1)}],
)
def test_bad_settings_are_named(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        Pyramid(**{"scales": (2, 1), "multipliers": (2, 1), "eps": 0.1, "alpha": 0.1, "steps": 1} | change)


def test_a_single_logit_is_attacked(batch):
    net, labels = nn.Sequential(nn.Flatten(), nn.Linear(batch[0][0].numel(), 1)), torch.arange(len(batch[0])) % 2
    for given in (labels, labels.float(), labels[:, None].float()):
        moved = (net(PyramidAttack(net, **SMALL)(batch[0], given)) - net(batch[0]))[:, 0]
        assert (moved[labels == 0] > 0).all() and (moved[labels == 1] < 0).all()


@pytest.mark.parametrize("mode", ["default", "targeted_random", "targeted_by_label", "targeted_least_likely"])
def test_a_column_of_labels_is_as_a_row(model, batch, mode):
    getattr(attack := PyramidAttack(model, **SMALL), f"set_mode_{mode}")()
    results = [(torch.manual_seed(0), attack(batch[0], labels))[1] for labels in (batch[1], batch[1][:, None])]
    assert_same(*results)


@pytest.mark.parametrize(
    "labels", [lambda y: y - 100, lambda y: y + 0.5, lambda y: torch.rand(len(y), 2), lambda y: y[1:]]
)
def test_labels_that_are_no_classes_are_refused(model, batch, labels):
    with pytest.raises(ValueError, match="labels"):
        PyramidAttack(model, **SMALL)(batch[0], labels(batch[1]))


@pytest.mark.parametrize("form", OUTPUT_FORMS)
def test_logits_are_found_in_any_output(model, batch, form):
    assert_same(PyramidAttack(Returning(model, form), **SMALL)(*batch), PyramidAttack(model, **SMALL)(*batch))


def test_a_custom_loss_is_what_is_raised(model, batch):
    adversarial = PyramidAttack(model, **SMALL, loss=lambda logits, labels: logits[:, 0])(*batch)
    assert (model(adversarial)[:, 0] > model(batch[0])[:, 0]).all()
