"""Bounds and proofs that hold for a float32 network as it runs."""

from . import simple_rules, weight_rules  # noqa: F401, because importing them registers the rules
from .bounds import Interval
from .proof import Proof, prove, search_radius
from .propagation import is_certifiable, propagate
from .rules import RULES

BUILT_IN_LAYERS = frozenset(RULES)
"""The types of layer whose rules this package registers itself."""

__all__ = ["BUILT_IN_LAYERS", "Interval", "Proof", "is_certifiable", "propagate", "prove", "search_radius"]
