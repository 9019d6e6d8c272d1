"""Bounds and proofs that hold for a float32 network as it runs."""

from . import simple_rules, weight_rules  # noqa: F401, as importing registers them
from .bounds import Interval
from .proof import Proof, certified_radius, certify
from .propagation import is_certifiable, propagate

__all__ = ["Interval", "Proof", "certified_radius", "certify", "is_certifiable", "propagate"]
