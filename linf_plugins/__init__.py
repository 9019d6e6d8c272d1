"""Certified ℓ∞-dist nets and pyramid adversarial training for timm and torchattacks.

Importing the package registers its models and its attacks. It compiles nothing.
"""

from . import extend, layers
from .api import (
    TrainedRun,
    benchmark,
    compare,
    ensemble,
    evaluate,
    export,
    import_checkpoint,
    load_dataset,
    plot,
    train,
)
from .attacks import PyramidAttack, RelaxedPGD
from .certification import Proof, certified_radius, certify
from .cli import main, parse_flags
from .errors import UsageError
from .evaluation import BrokenCertificate
from .exporting import to_plain_torch
from .models import VQEncoder, with_normalization
from .ops import linf_distance_bounds, lp_distance, lse_distance
from .training.certified_task import CertifiedTask
from .training.pyramid_task import PyramidTask
from .version import __version__

__all__ = [
    "BrokenCertificate",
    "CertifiedTask",
    "Proof",
    "PyramidAttack",
    "PyramidTask",
    "RelaxedPGD",
    "TrainedRun",
    "UsageError",
    "VQEncoder",
    "__version__",
    "benchmark",
    "certified_radius",
    "certify",
    "compare",
    "ensemble",
    "evaluate",
    "export",
    "extend",
    "import_checkpoint",
    "layers",
    "linf_distance_bounds",
    "load_dataset",
    "lp_distance",
    "lse_distance",
    "main",
    "parse_flags",
    "plot",
    "to_plain_torch",
    "train",
    "with_normalization",
]
