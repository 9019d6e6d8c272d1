"""The distance layers of pruned nets."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.sparse import Terms, check_terms, sparse_distance
from ..utils.errors import UsageError
from .shapes import check_size
from .tracing import leaf, refuse_torchscript

DEFAULT_TERMS_PER_NEURON = 8


class SparseDistance(nn.Module):
    """A distance layer in which each neuron keeps only some of the terms x − w and w − x. It is 1-Lipschitz in ℓ∞.

    A neuron outputs the largest of 0 and its terms, plus a bias. `linf_plugins.prune` makes such layers from trained
    ones; a new layer has random terms. `layer(x, p=8)` takes the ℓp norm of the positive terms, which gives attacks a
    smooth gradient. There is no log-sum-exp relaxation.

    The state dict is compact: indices are 16-bit where they fit, and weights are float16 where that loses nothing.
    Loading one with an invalid index raises `UsageError`.

    Args:
        in_features: The size of an input.
        out_features: The number of neurons.
        terms: The number of terms in the whole layer. By default eight for each neuron.

    Examples:
        >>> SparseDistance(30, 64, terms=200)(torch.randn(5, 30)).shape
        torch.Size([5, 64])
    """

    relaxable = True
    __prepare_scriptable__ = refuse_torchscript
    counts: Tensor
    indices: Tensor

    def __init__(self, in_features: int, out_features: int, terms: int | None = None) -> None:
        super().__init__()
        self.in_features = check_size("in_features", in_features)
        self.out_features = check_size("out_features", out_features)
        total = DEFAULT_TERMS_PER_NEURON * self.out_features if terms is None else check_size("terms", terms, least=0)
        index_type = torch.int16 if self.in_features < 2**15 else torch.int32
        boundaries = torch.arange(2 * self.out_features + 1) * total // (2 * self.out_features)
        self.weight = nn.Parameter(torch.randn(total))
        self.bias = nn.Parameter(torch.zeros(self.out_features))
        self.register_buffer("counts", boundaries.diff().int().view(-1, 2))
        self.register_buffer("indices", torch.randint(self.in_features, (total,), dtype=index_type))

    @property
    def terms(self) -> Terms:
        """The terms of all neurons."""
        return Terms(self.counts, self.indices, self.weight)

    def check_input(self, x: Tensor) -> Tensor:
        """Return `x`, or raise `UsageError` if it is not a batch of this layer's inputs."""
        if x.shape[1:] != (self.in_features,) or not x.is_floating_point():
            raise UsageError(
                f"expected a floating-point batch of {self.in_features} features, but got {x.dtype} {tuple(x.shape)}"
            )
        return x

    @leaf
    def forward(self, x: Tensor, p: float | Tensor = math.inf, temperature: float | Tensor | None = None) -> Tensor:
        if temperature is not None:
            raise UsageError("a pruned layer has no log-sum-exp relaxation; pass p instead of a temperature")
        return sparse_distance(self.check_input(x), self.terms, self.bias, p)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        weight = self.weight.detach()
        if not keep_vars and weight.is_cpu and torch.equal(weight.half().to(weight.dtype), weight):
            destination[f"{prefix}weight"] = weight.half()

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        # Validate before torch copies the tensors, because its cast could wrap a wrong index into the valid range.
        terms = Terms(*(state_dict.get(prefix + name, getattr(self, name)) for name in Terms._fields))
        if not terms.indices.is_meta:
            check_terms(terms, self.in_features)
        if f"{prefix}weight" in state_dict:  # With `assign=True`, torch would keep it as float16.
            state_dict[f"{prefix}weight"] = terms.weight.to(self.weight.dtype)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, terms={len(self.indices)}"


class SparseDistanceHead(SparseDistance):
    """The last layer of a pruned net. Its logits are the negated outputs of a `SparseDistance`.

    Args:
        in_features: The size of an input.
        out_features: The number of classes.
        terms: The number of terms in the whole layer. By default eight for each class.

    Examples:
        >>> SparseDistanceHead(64, 10)(torch.randn(5, 64)).shape
        torch.Size([5, 10])
    """

    @leaf
    def forward(self, x: Tensor, p: float | Tensor = math.inf, temperature: float | Tensor | None = None) -> Tensor:
        return -super().forward(x, p, temperature)
