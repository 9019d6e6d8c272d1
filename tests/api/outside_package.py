"""A plugin as a user would write it: one file, which imports only public names."""

import torch
import torchattacks
from timm.models import generate_default_cfgs

from linf_plugins import extend, layers


class Halve(torch.nn.Module):
    def forward(self, x):
        return x * 0.5


extend.register_layer(
    Halve,
    lambda layer, box: extend.Interval(layer(box.lower), layer(box.upper)),
    drift=lambda layer, drift: drift.rounded(layer(drift.value), gain=0.5),
    gain=lambda layer: 0.5,
    flops=lambda layer, output: output.numel(),
)


class HalvingNet(extend.ChainNet):
    def new_block(self, inputs, outputs, first):
        return layers.Sequential(layers.Distance(inputs, outputs, diagonal=-3), layers.MeanShift(outputs), Halve())

    def new_head(self, classes):
        return layers.DistanceHead(self.num_features, classes)


FAMILY = extend.register_family(HalvingNet, {"lr": 0.07, "train-eps-factor": 1.5, "p-start": 4, "p-end": 40})
default_cfgs = generate_default_cfgs({"halving_net.untrained": extend.default_cfg((1, 28, 28))})


@FAMILY.model
def halving_net(pretrained=False, **kwargs):
    return FAMILY.build("halving_net", pretrained, **{"depth": 2, "width": 64, **kwargs})


class ShiftedLabels(extend.Task):
    def __init__(self, model, criterion, shift):
        super().__init__(model, criterion)
        self.shift = shift

    def losses(self, images, target):
        logits = self.logits(images)
        self.reported["largest_logit"] = logits.max()
        yield self.criterion(logits, (target + self.shift) % logits.shape[1])


extend.register_method("shifted", lambda model, plan, shift=0: ShiftedLabels(model, plan.criterion, shift))
extend.register_attack("one-step", lambda model, x, y, eps: torchattacks.FGSM(model, eps)(x, y), label="One step")
