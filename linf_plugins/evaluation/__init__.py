"""Clean, attacked, certified and shifted-data accuracy."""

from .attacks import ATTACKS
from .config import EvalConfig, attack_names
from .cost import costs
from .evaluator import Evaluation, evaluate
from .models import input_paths, load_models, training_split
from .probes import BrokenCertificate
from .results import (
    AdversarialExamples,
    Outcomes,
    Results,
    confidence_interval,
    describe_data,
    has_uneven_classes,
    html_table,
    measures_in,
    notes_on,
    radius_text,
)
from .shifted import NAMED_SETS, named_set, prepare_sets

__all__ = [
    "ATTACKS",
    "NAMED_SETS",
    "AdversarialExamples",
    "BrokenCertificate",
    "EvalConfig",
    "Evaluation",
    "Outcomes",
    "Results",
    "attack_names",
    "confidence_interval",
    "costs",
    "describe_data",
    "evaluate",
    "has_uneven_classes",
    "html_table",
    "input_paths",
    "load_models",
    "measures_in",
    "named_set",
    "notes_on",
    "prepare_sets",
    "radius_text",
    "training_split",
]
