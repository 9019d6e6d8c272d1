"""Bounds and proofs that hold for a float32 network as it runs."""

from .bounds import Interval
from .proof import BUILT_IN_LAYERS, Proof, prove, search_radius
from .propagation import is_certifiable, propagate

__all__ = ["BUILT_IN_LAYERS", "Interval", "Proof", "is_certifiable", "propagate", "prove", "search_radius"]
