"""Certified ℓ∞-dist nets and pyramid adversarial training for timm and torchattacks.

Importing the package registers its models and its attack. It compiles nothing.
"""

from .attacks import PyramidAttack
from .certification import Proof, certified_radius, certify
from .errors import UsageError
from .models import VQEncoder, with_normalization
from .ops import linf_distance_bounds, lp_distance, lse_distance

__all__ = [
    "Proof",
    "PyramidAttack",
    "UsageError",
    "VQEncoder",
    "certified_radius",
    "certify",
    "linf_distance_bounds",
    "lp_distance",
    "lse_distance",
    "with_normalization",
]
