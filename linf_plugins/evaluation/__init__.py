"""Clean, attacked, certified and shifted-data accuracy."""

from .accuracy import BrokenCertificate
from .attacks import ATTACKS
from .config import EvalConfig
from .evaluate import evaluate
from .evaluator import Evaluator, ModelOnData
from .results import Results, measures_in

__all__ = [
    "ATTACKS",
    "BrokenCertificate",
    "EvalConfig",
    "Evaluator",
    "ModelOnData",
    "Results",
    "evaluate",
    "measures_in",
]
