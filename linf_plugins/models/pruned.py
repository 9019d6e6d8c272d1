"""The architecture of the nets that `linf_plugins.prune` returns."""

from collections.abc import Iterator, Sequence
from typing import Any

from timm.models import generate_default_cfgs
from torch import nn

from ..layers import Dense, Sequential, SparseDistance, SparseDistanceHead
from ..layers.shapes import MAX_DEPTH, check_size
from ..layers.sparse import DEFAULT_TERMS_PER_NEURON
from ..utils.errors import UsageError
from ..utils.values import ListOf, integer, parse_value
from .chain_net import ChainNet, Stage
from .family import default_cfg, register_family
from .pretrained import packaged_cfgs


class PrunedNet(ChainNet):
    """An ℓ∞-dist net or a hybrid whose distance layers are sparse.

    Args:
        depth: The number of sparse layers. It includes the head, except in a hybrid.
        width: The number of neurons in each block: one number, or a list with one for each block.
        terms: The number of terms in each sparse layer. By default eight for each neuron.
        head_width: If given, the net is a hybrid, which ends in a tanh MLP with this many hidden units.
        num_classes: The number of logits.
        **kwargs: The other arguments of `ChainNet`.
    """

    def __init__(
        self,
        *,
        depth: int = 3,
        width: int | Sequence[int] = 64,
        terms: Sequence[int] | None = None,
        head_width: int | None = None,
        num_classes: int = 10,
        **kwargs: Any,
    ) -> None:
        self.is_hybrid = head_width is not None
        self.head_depth = 0 if self.is_hybrid else 1
        depth = parse_value("depth", depth, integer(1, MAX_DEPTH))
        blocks = depth - self.head_depth
        widths = width if isinstance(width, list | tuple) else [width] * blocks
        self.widths = [check_size("width", neurons) for neurons in widths]
        self.terms = None if terms is None else parse_value("terms", terms, ListOf(integer(0)))
        if len(self.widths) != blocks:
            raise UsageError(f"width must be one number, or one for each of the {blocks} blocks, but is {width}")
        if self.terms is not None and len(self.terms) != depth:
            raise UsageError(f"terms must have one number for each of the {depth} sparse layers, but is {terms}")
        super().__init__(depth=depth, width=max(self.widths, default=1), num_classes=0, **kwargs)
        if self.is_hybrid:
            hidden = check_size("head_width", head_width)
            self.pre_logits = Sequential(Dense(self.num_features, hidden), nn.Tanh())
            self.num_features = self.head_hidden_size = hidden
        self.reset_classifier(num_classes)

    def count_weights(self, count: int, width: int) -> int:
        neurons = sum(self.widths)
        return neurons + (DEFAULT_TERMS_PER_NEURON * neurons if self.terms is None else sum(self.terms))

    def stages(self, count: int, width: int) -> Iterator[Stage]:
        inputs = self.num_pixels
        for n, neurons in enumerate(self.widths):
            layer = SparseDistance(inputs, neurons, self.terms[n] if self.terms else None)
            yield Stage(Sequential(layer), neurons, max(self.img_size))
            inputs = neurons

    def new_head(self, classes: int) -> nn.Module:
        if self.is_hybrid:
            return Dense(self.num_features, classes)
        return SparseDistanceHead(self.num_features, classes, self.terms[-1] if self.terms else None)

    def no_weight_decay(self) -> set[str]:
        """Return the names of the distance weights, which ℓ2 decay harms."""
        return {f"{name}.weight" for name, layer in self.named_modules() if isinstance(layer, SparseDistance)}


PRUNED = register_family(PrunedNet)

default_cfgs = generate_default_cfgs({"linf_pruned.untrained": default_cfg((1, 28, 28)), **packaged_cfgs()})


@PRUNED.model
def linf_pruned(pretrained: bool = False, **kwargs: Any) -> PrunedNet:
    """Create a pruned net. Its sizes come from the `config.json` that `prune` writes, or from a tag's weights."""
    return PRUNED.build("linf_pruned", pretrained, **kwargs)
