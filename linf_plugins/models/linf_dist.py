"""ℓ∞-dist nets (Zhang, Cai, Lu, He and Wang, ICML 2021): plain, with an MLP head, and convolutional.

SortNet (Zhang, Jiang, He and Wang, NeurIPS 2022) is the same network with `keep` below 1: its later layers output a
weighted sum of their largest terms in place of the maximum.
"""

from typing import Unpack

from timm.models import generate_default_cfgs
from torch import nn

from ..layers import Dense, Distance, DistanceConv, DistanceHead, MeanShift, Sequential, Standardize
from ..layers.shapes import check_size
from ..utils.errors import UsageError
from .chain_net import ChainArgs, ChainNet, ConvNet
from .family import default_cfg, register_family
from .pretrained import packaged_cfgs

_CENTRINGS = {"mean-shift": MeanShift, "batch-norm": Standardize, "none": nn.Identity}
_SORTNET_KEEP = 0.85


class DistanceNet(ChainNet):
    """A net of `depth` distance layers, the last of which gives the logits. `model(x, p=8)` runs the ℓp relaxation.

    If `keep` is below 1, every layer but the first is a SortNet layer.
    """

    def __init__(
        self,
        *,
        diagonal: float = -3.0,
        keep: float = 1.0,
        centring: str = "mean-shift",
        bn_momentum: float = 0.1,
        bn_eps: float = 0.0,  # timm's train.py passes both
        **kwargs: Unpack[ChainArgs],
    ) -> None:
        if str(centring) not in _CENTRINGS:
            raise UsageError(f"centring must be one of {', '.join(_CENTRINGS)}, but is {centring!r}")
        self.diagonal = diagonal
        self.keep = keep
        self.centring = centring
        self.momentum = bn_momentum
        super().__init__(**kwargs)

    def new_centring(self, channels: int) -> nn.Module:
        """Return the layer that follows each hidden distance layer."""
        return _CENTRINGS[self.centring](channels, self.momentum)

    def new_block(self, inputs: int, outputs: int, first: bool) -> Sequential:
        layer = Distance(inputs, outputs, self.diagonal, 1.0 if first else self.keep)
        return Sequential(layer, self.new_centring(outputs))

    def new_head(self, classes: int) -> nn.Module:
        return DistanceHead(self.num_features, classes, self.keep if self.blocks else 1.0)

    def no_weight_decay(self) -> set[str]:
        """Return the distance weights, which ℓ2 decay harms. `linf train` applies ℓp decay to them instead."""
        return {f"{name}.weight" for name, layer in self.named_modules() if isinstance(layer, Distance)}


class HybridNet(DistanceNet):
    """A net of `depth` distance layers, followed by a tanh MLP with one hidden layer of `head_width` units."""

    head_depth = 0

    def __init__(self, *, head_width: int = 512, init_std: float = 0.05, **kwargs: Unpack[ChainArgs]) -> None:
        num_classes = kwargs.get("num_classes", 10)
        kwargs["num_classes"] = 0  # the head is built after the MLP
        super().__init__(**kwargs)
        head_width = check_size("head_width", head_width)
        # Large initial weights give intervals that saturate the tanh, and a short run has no time to shrink them.
        self.pre_logits = Sequential(Dense(self.num_features, head_width, init_std), nn.Tanh())
        self.num_features = self.head_hidden_size = head_width
        self.reset_classifier(num_classes)

    def new_head(self, classes: int) -> nn.Module:
        return Dense(self.head_hidden_size, classes)


class DistanceConvNet(ConvNet, DistanceNet):
    """A `ConvNet` made of distance layers."""

    def __init__(self, *, head_width: int = 1024, **kwargs: Unpack[ChainArgs]) -> None:
        if kwargs.get("keep", 1) != 1:
            raise UsageError("there is no convolutional SortNet: keep must be 1")
        super().__init__(head_width=head_width, **kwargs)

    def new_convolution(self, inputs: int, outputs: int, stride: int) -> Sequential:
        return Sequential(DistanceConv(inputs, outputs, (3, 3), stride, 1, self.diagonal), self.new_centring(outputs))

    def new_fc_block(self, channels: int, map_size: tuple[int, int]) -> Sequential:
        connected = DistanceConv(channels, self.head_width, map_size, diagonal=0)
        return Sequential(connected, nn.Flatten(), self.new_centring(self.head_width))


# These defaults were tuned for short runs, on held-out Fashion-MNIST images. Compared with the papers' long runs, they
# start from a smoother relaxation and a weaker identity initialisation, and use more decay and a smaller margin.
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
        # With log-sum-exp, p applies only to the last layer, which benefits from a very smooth start.
        "lse": {"temperature-start": 2, "temperature-end": 20, "p-start": 2, "exact-fraction": 0.25},
    },
)
HYBRID = register_family(HybridNet, {**PLAIN.defaults, "train-eps-factor": 1.1, "eps-warmup": 0.4, "head-lr": 3})
CONVOLUTIONAL = register_family(DistanceConvNet, PLAIN.defaults)

default_cfgs = generate_default_cfgs(
    {
        **packaged_cfgs(),
        "linf_dist_small.untrained": default_cfg((3, 32, 32)),
        "linf_dist_base.untrained": default_cfg((3, 32, 32)),
        "linf_dist_hybrid_tiny.untrained": default_cfg((1, 28, 28)),
        "linf_dist_hybrid_small.untrained": default_cfg((3, 32, 32)),
        "linf_dist_hybrid_base.untrained": default_cfg((3, 32, 32)),
        "linf_dist_conv_tiny.untrained": default_cfg((1, 28, 28)),
        "linf_dist_conv_small.untrained": default_cfg((3, 32, 32)),
        "linf_dist_conv_base.untrained": default_cfg((3, 32, 32)),
        "linf_sortnet_tiny.untrained": default_cfg((1, 28, 28)),
        "linf_sortnet_small.untrained": default_cfg((3, 32, 32)),
        "linf_sortnet_base.untrained": default_cfg((3, 32, 32)),
        "linf_sortnet_hybrid_tiny.untrained": default_cfg((1, 28, 28)),
        "linf_sortnet_hybrid_small.untrained": default_cfg((3, 32, 32)),
        "linf_sortnet_hybrid_base.untrained": default_cfg((3, 32, 32)),
    }
)


@PLAIN.model
def linf_dist_tiny(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"depth": 3, "width": 1024}
    return PLAIN.build("linf_dist_tiny", pretrained, **model_args | kwargs)


@PLAIN.model
def linf_dist_mini(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"depth": 4, "width": 1024}
    return PLAIN.build("linf_dist_mini", pretrained, **model_args | kwargs)


@PLAIN.model
def linf_dist_little(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"depth": 5, "width": 1280}
    return PLAIN.build("linf_dist_little", pretrained, **model_args | kwargs)


@PLAIN.model
def linf_dist_small(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"depth": 4, "width": 3072}
    return PLAIN.build("linf_dist_small", pretrained, **model_args | kwargs)


@PLAIN.model
def linf_dist_base(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"depth": 6, "width": 5120}
    return PLAIN.build("linf_dist_base", pretrained, **model_args | kwargs)


@HYBRID.model
def linf_dist_hybrid_tiny(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"depth": 2, "width": 1024, "head_width": 256}
    return HYBRID.build("linf_dist_hybrid_tiny", pretrained, **model_args | kwargs)


@HYBRID.model
def linf_dist_hybrid_small(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"depth": 3, "width": 3072}
    return HYBRID.build("linf_dist_hybrid_small", pretrained, **model_args | kwargs)


@HYBRID.model
def linf_dist_hybrid_base(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"depth": 5, "width": 5120}
    return HYBRID.build("linf_dist_hybrid_base", pretrained, **model_args | kwargs)


@CONVOLUTIONAL.model
def linf_dist_conv_tiny(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"depth": 4, "width": 16, "head_width": 256}
    return CONVOLUTIONAL.build("linf_dist_conv_tiny", pretrained, **model_args | kwargs)


@CONVOLUTIONAL.model
def linf_dist_conv_small(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"depth": 6, "width": 32, "head_width": 512}
    return CONVOLUTIONAL.build("linf_dist_conv_small", pretrained, **model_args | kwargs)


@CONVOLUTIONAL.model
def linf_dist_conv_base(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"depth": 7, "width": 96}
    return CONVOLUTIONAL.build("linf_dist_conv_base", pretrained, **model_args | kwargs)


@PLAIN.model
def linf_sortnet_tiny(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"depth": 3, "width": 1024, "keep": _SORTNET_KEEP}
    return PLAIN.build("linf_sortnet_tiny", pretrained, **model_args | kwargs)


@PLAIN.model
def linf_sortnet_small(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"depth": 4, "width": 3072, "keep": _SORTNET_KEEP}
    return PLAIN.build("linf_sortnet_small", pretrained, **model_args | kwargs)


@PLAIN.model
def linf_sortnet_base(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"depth": 6, "width": 5120, "keep": _SORTNET_KEEP}
    return PLAIN.build("linf_sortnet_base", pretrained, **model_args | kwargs)


@HYBRID.model
def linf_sortnet_hybrid_tiny(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"depth": 2, "width": 1024, "head_width": 256, "keep": _SORTNET_KEEP}
    return HYBRID.build("linf_sortnet_hybrid_tiny", pretrained, **model_args | kwargs)


@HYBRID.model
def linf_sortnet_hybrid_small(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"depth": 3, "width": 3072, "keep": _SORTNET_KEEP}
    return HYBRID.build("linf_sortnet_hybrid_small", pretrained, **model_args | kwargs)


@HYBRID.model
def linf_sortnet_hybrid_base(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"depth": 5, "width": 5120, "keep": _SORTNET_KEEP}
    return HYBRID.build("linf_sortnet_hybrid_base", pretrained, **model_args | kwargs)
