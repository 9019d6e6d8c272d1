import pytest
import timm
import torch
import torchattacks
from helpers import assert_same, evaluation_split, scrambled, tiny_vit

from linf_plugins import RelaxedPGD, UsageError, certify
from linf_plugins.data import eval_batches
from linf_plugins.layers import DistanceHead, Sequential


def test_it_breaks_more_than_plain_pgd_and_nothing_that_is_certified():
    model = timm.create_model("linf_dist_tiny.e01_fmnist", pretrained=True).eval()
    images, labels = next(eval_batches(evaluation_split(), model.pretrained_cfg, 96))
    attacks = torchattacks.RelaxedPGD(model, 0.1, steps=20), torchattacks.PGD(model, 0.1, 0.025, 20)
    ours, theirs = (attack(images, labels) for attack in attacks)
    assert (ours - images).abs().max() <= 0.1 + 1e-6 and 0 <= ours.min() <= ours.max() <= 1
    survives = model(ours).argmax(1) == labels
    assert survives.sum() < (model(theirs).argmax(1) == labels).sum()
    assert survives[certify(model, images, labels, 0.1).certified].all()  # and it left no hook behind


@pytest.fixture
def three_centres():
    net = Sequential(DistanceHead(2, 3))
    net[0].weight.data = torch.tensor([[0.0, 0.0], [10.0, 0.0], [0.0, -14.0]])
    return net


def test_rows_targets_and_a_radius_for_each_feature(three_centres):
    row = torch.zeros(1, 2)
    assert three_centres(RelaxedPGD(three_centres, 8, domain=None)(row, [0])).argmax(1) == 1
    attack = RelaxedPGD(three_centres, torch.tensor([0.0, 8.0]), domain=None)
    attack.set_mode_targeted_by_label(quiet=True)
    with torch.inference_mode():
        adversarial = attack(row, torch.tensor([[2]]))
    assert adversarial[0, 0] == 0 and three_centres(adversarial).argmax(1) == 2 and three_centres.training


def test_a_custom_loss_is_what_is_raised(three_centres):
    adversarial = RelaxedPGD(three_centres, 1, loss=lambda logits, _: logits[:, 2], domain=None)(torch.zeros(1, 2), [0])
    assert adversarial[0, 1] == -1


def test_a_zero_budget_returns_the_images():
    images = torch.rand(4, 1, 2, 2)
    assert_same(RelaxedPGD(scrambled("linf_sortnet_tiny"), 0, steps=2)(images), images)


def test_mistakes_are_named():
    with pytest.raises(UsageError, match="torchattacks.PGD"):
        RelaxedPGD(tiny_vit())
    for eps, factor, message in ((8, 1, "8 / 255"), (0.1, 255, r"\[0, 1\]")):
        with pytest.raises(UsageError, match=message):
            RelaxedPGD(scrambled("linf_dist_tiny"), eps)(factor * torch.rand(2, 1, 2, 2), [0, 1])
