"""Bounds and proofs that hold for a float32 network as it runs."""

from . import dense_rules, distance_rules, pooling_rules, simple_rules  # noqa: F401, as importing registers them
from .intervals import Interval
from .proof import Proof, certified_radius, certify
from .propagation import propagate
from .provable import is_certifiable

__all__ = ["Interval", "Proof", "certified_radius", "certify", "is_certifiable", "propagate"]
