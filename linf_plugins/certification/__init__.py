"""Bounds and proofs that hold for a float32 network as it runs."""

from .chain import is_certifiable
from .intervals import Interval, propagate
from .proof import Proof, certified_radius, certify

__all__ = ["Interval", "Proof", "certified_radius", "certify", "is_certifiable", "propagate"]
