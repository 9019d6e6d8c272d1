"""ℓ∞-dist nets (Zhang, Cai, Lu, He and Wang, ICML 2021), plain and with an MLP head."""

from typing import Any

from timm.models import generate_default_cfgs
from torch import nn

from ..layers import Dense, Distance, DistanceHead, MeanShift, Sequential, Standardize
from ..layers.shapes import check_size
from ..utils.errors import UsageError
from .chain_net import ChainNet
from .family import default_cfg, register_family
from .pretrained import pretrained_cfg

_CENTRINGS = {"mean-shift": MeanShift, "batch-norm": Standardize, "none": nn.Identity}


class DistanceNet(ChainNet):
    """`depth` distance layers, the last of which gives the logits. `model(x, p=8)` runs the ℓp relaxation.

    With `keep` below 1, all layers but the first are SortNet's.
    """

    def __init__(
        self,
        *,
        diagonal: float = -3.0,
        keep: float = 1.0,
        centring: str = "mean-shift",
        bn_momentum: float = 0.1,
        bn_eps: float = 0.0,  # timm's train.py passes both
        **kwargs: Any,
    ) -> None:
        if str(centring) not in _CENTRINGS:
            raise UsageError(f"centring must be one of {', '.join(_CENTRINGS)}, but is {centring!r}")
        self.diagonal, self.keep, self.centring, self.momentum = diagonal, keep, centring, bn_momentum
        super().__init__(**kwargs)

    def new_centring(self, channels: int) -> nn.Module:
        return _CENTRINGS[self.centring](channels, self.momentum)

    def new_block(self, inputs: int, outputs: int, first: bool) -> Sequential:
        layer = Distance(inputs, outputs, self.diagonal, 1.0 if first else self.keep)
        return Sequential(layer, self.new_centring(outputs))

    def new_head(self, classes: int) -> nn.Module:
        return DistanceHead(self.num_features, classes, self.keep if self.blocks else 1.0)

    def no_weight_decay(self) -> set[str]:
        """ℓ2 decay harms distance weights. `linf train` gives them ℓp decay instead."""
        return {f"{name}.weight" for name, layer in self.named_modules() if isinstance(layer, Distance)}


class HybridNet(DistanceNet):
    """`depth` distance layers, and then a tanh MLP with one hidden layer of `head_width`."""

    head_depth = 0

    def __init__(self, *, head_width: int = 512, init_std: float = 0.05, num_classes: int = 10, **kwargs: Any) -> None:
        super().__init__(num_classes=0, **kwargs)
        head_width = check_size("head_width", head_width)
        # Large first weights would give intervals that saturate the tanh, and a short run has no time to shrink them.
        self.pre_logits = Sequential(Dense(self.num_features, head_width, init_std), nn.Tanh())
        self.num_features = self.head_hidden_size = head_width
        self.reset_classifier(num_classes)

    def new_head(self, classes: int) -> nn.Module:
        return Dense(self.head_hidden_size, classes)


# For short runs, tuned on held-out Fashion-MNIST images. They want a smoother start, a shallower identity, more decay
# and a smaller margin than the papers' long runs.
PLAIN = register_family(
    DistanceNet,
    {
        "train-eps-factor": 1.7,
        "lr": 0.05,
        "lr-hold": 0.5,
        "opt-betas": [0.7, 0.93],
        "weight-decay": 0.03,
        "p-start": 4,
        "p-end": 100,
        "ce-start": 0.5,
        "ce-end": 0.01,
        "exact-fraction": 0.2,
        # Under log-sum-exp, p is only the last layer's, which gains from a very smooth start.
        "lse": {"temperature-start": 2, "temperature-end": 20, "p-start": 2, "exact-fraction": 0.25},
    },
)
HYBRID = register_family(HybridNet, {**PLAIN.defaults, "train-eps-factor": 1.1, "eps-warmup": 0.4, "head-lr": 3})

default_cfgs = generate_default_cfgs(
    {
        **pretrained_cfg("linf_dist_tiny.e01_fmnist", "fashion-mnist", 0.1),
        **pretrained_cfg("linf_dist_mini.e01_fmnist_cpu", "fashion-mnist", 0.1),
        **pretrained_cfg("linf_dist_mini.e03_mnist", "mnist", 0.3),
        **pretrained_cfg("linf_dist_little.e8_cifar10", "cifar10", 8 / 255),
        "linf_dist_small.untrained": default_cfg((3, 32, 32)),
        "linf_dist_base.untrained": default_cfg((3, 32, 32)),
        "linf_dist_hybrid_tiny.untrained": default_cfg((1, 28, 28)),
        "linf_dist_hybrid_small.untrained": default_cfg((3, 32, 32)),
        "linf_dist_hybrid_base.untrained": default_cfg((3, 32, 32)),
    }
)


@PLAIN.model
def linf_dist_tiny(pretrained: bool = False, **kwargs: Any) -> DistanceNet:
    return PLAIN.build("linf_dist_tiny", pretrained, **{"depth": 3, "width": 1024, **kwargs})


@PLAIN.model
def linf_dist_mini(pretrained: bool = False, **kwargs: Any) -> DistanceNet:
    return PLAIN.build("linf_dist_mini", pretrained, **{"depth": 4, "width": 1024, **kwargs})


@PLAIN.model
def linf_dist_little(pretrained: bool = False, **kwargs: Any) -> DistanceNet:
    return PLAIN.build("linf_dist_little", pretrained, **{"depth": 5, "width": 1280, **kwargs})


@PLAIN.model
def linf_dist_small(pretrained: bool = False, **kwargs: Any) -> DistanceNet:
    return PLAIN.build("linf_dist_small", pretrained, **{"depth": 4, "width": 3072, **kwargs})


@PLAIN.model
def linf_dist_base(pretrained: bool = False, **kwargs: Any) -> DistanceNet:
    return PLAIN.build("linf_dist_base", pretrained, **{"depth": 6, "width": 5120, **kwargs})


@HYBRID.model
def linf_dist_hybrid_tiny(pretrained: bool = False, **kwargs: Any) -> HybridNet:
    return HYBRID.build("linf_dist_hybrid_tiny", pretrained, **{"depth": 2, "width": 1024, "head_width": 256, **kwargs})


@HYBRID.model
def linf_dist_hybrid_small(pretrained: bool = False, **kwargs: Any) -> HybridNet:
    return HYBRID.build("linf_dist_hybrid_small", pretrained, **{"depth": 3, "width": 3072, **kwargs})


@HYBRID.model
def linf_dist_hybrid_base(pretrained: bool = False, **kwargs: Any) -> HybridNet:
    return HYBRID.build("linf_dist_hybrid_base", pretrained, **{"depth": 5, "width": 5120, **kwargs})
