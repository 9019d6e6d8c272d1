# The public names. `__init__.py` reads this file, and imports each name when it is first used.

from . import extend, layers
from .attacks import PyramidAttack, RelaxedPGD
from .bench.benchmark import benchmark
from .bench.check import check
from .certification import Proof
from .cli import main, parse_flags
from .data import load_dataset
from .ensembling import ensemble
from .evaluation import BrokenCertificate, evaluate
from .exporting import to_plain_torch
from .exporting.export import ExportInfo, export
from .loading import load_model
from .models import VQEncoder, with_normalization
from .ops import linf_distance_bounds, lp_distance, lse_distance
from .prediction import Prediction, predict
from .proofs import certified_radius, certify
from .pruning import prune
from .report.compare import Comparison, compare
from .report.plot import plot
from .training.importing import import_checkpoint
from .training.methods.certified import CertifiedTask
from .training.methods.pyramid import PyramidTask
from .training.results import SeedRuns, SweepRuns, TrainedRun
from .training.settings import presets
from .training.train import train
from .utils.errors import UsageError
from .version import __version__

__all__ = [
    "BrokenCertificate",
    "CertifiedTask",
    "Comparison",
    "ExportInfo",
    "Prediction",
    "Proof",
    "PyramidAttack",
    "PyramidTask",
    "RelaxedPGD",
    "SeedRuns",
    "SweepRuns",
    "TrainedRun",
    "UsageError",
    "VQEncoder",
    "__version__",
    "benchmark",
    "certified_radius",
    "certify",
    "check",
    "compare",
    "ensemble",
    "evaluate",
    "export",
    "extend",
    "import_checkpoint",
    "layers",
    "linf_distance_bounds",
    "load_dataset",
    "load_model",
    "lp_distance",
    "lse_distance",
    "main",
    "parse_flags",
    "plot",
    "predict",
    "presets",
    "prune",
    "to_plain_torch",
    "train",
    "with_normalization",
]
