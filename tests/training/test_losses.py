import pytest
import torch
from helpers import assert_same

from linf_plugins import CertifiedTask
from linf_plugins.layers import Dense, Sequential


class RecordingTask(CertifiedTask):
    def margin_loss(self, margins, least_margins, target):
        self.least_margins = least_margins
        return super().margin_loss(margins, least_margins, target)


@pytest.mark.parametrize(("classes", "least_exact"), [(10, 10), (200, 9)])
def test_the_margin_bounds_are_sound_and_exact_for_the_strongest_rivals(classes, least_exact):
    head = Dense(12, classes)
    inputs = torch.randn(32, 12)
    labels = torch.randint(classes, (32,))
    task = RecordingTask(Sequential(head), eps=0.1, steps=1, domain=None, train_eps=0.1, eps_warmup=0)
    task(inputs, labels)["loss"].backward()

    weight, _ = head.affine(torch.float32)
    differences = weight[labels, None] - weight
    exact = (differences * (inputs[:, None] - 0.1 * differences.sign())).sum(2)  # at the worst corner for each class
    assert (task.least_margins <= exact + 1e-5).all()
    assert ((task.least_margins - exact).abs() < 1e-5).sum(1).min() >= least_exact
    worst = exact.scatter(1, labels[:, None], torch.inf).argmin(1, keepdim=True)
    assert_same(task.least_margins.gather(1, worst), exact.gather(1, worst), rtol=0, atol=1e-5)
    assert head.weight.grad.abs().sum() > 0
