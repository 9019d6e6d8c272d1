"""Bounds and proofs that hold for a float32 network as it runs.

Each step is bounded as follows:

- The input box: `eps` is widened by one float32 step and the ends are rounded outward, so the box holds what an attack
  builds in float32.
- Normalisation, mean shift, bias, ReLU, GroupSort, max pooling and `Pool` are monotone after rounding, so the ends of
  the box go through the same operations. The bounds are exact.
- Distance, also over patches: `upper = max(u − w, w − l)` and `lower = max(l − w, w − u, 0)`. Rounded subtraction is
  monotone, and `abs` and `max` do not round, so the bounds are exact.
- SortNet's weighted mean: the k-th largest term grows with every term, so the ends' terms are sorted and weighted. The
  bound adds the worst rounding of both sums, the layer's and its own.
- Dense layers and their convolutions sum in float64 at inference and round once, which keeps autocast and TF32 out.
  The bound adds the sum's worst error in any order. The last dense layer is folded into the margins, minus the
  rounding of both logits.
- Average pooling: the mean of the ends in float64, widened by the worst rounding of a float32 sum in any order.
- `Residual`, `Concat` and ensembles: each branch is bounded alone, and the ends are combined by the same operations in
  the same order. A median moves no further than the member that moves most. If a member of a mean ends in a dense
  layer, the members' margins are averaged instead, minus the mean's rounding.
- tanh: the bound allows 8 units in the last place.
- Half the margin: each rounding's worst error, at the image and at its neighbour, is carried to the logits and
  subtracted.
"""

from .bounds import Interval
from .proof import BUILT_IN_LAYERS, Proof, prove, search_radius
from .propagation import is_certifiable, propagate

__all__ = ["BUILT_IN_LAYERS", "Interval", "Proof", "is_certifiable", "propagate", "prove", "search_radius"]
