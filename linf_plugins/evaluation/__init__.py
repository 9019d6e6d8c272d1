"""Clean, attacked, certified and shifted-data accuracy."""

from ..layers.sequential import has_relaxation
from .accuracy import BrokenCertificate, Outcomes, Protocol, evaluate
from .adversaries import ATTACKS
from .cost import costs
from .loading import load_subject
from .measures import confidence_interval, measures_in
from .progress import progress_bar
from .subject import Subject
from .suite import Suite

__all__ = [
    "ATTACKS",
    "BrokenCertificate",
    "Outcomes",
    "Protocol",
    "Subject",
    "Suite",
    "confidence_interval",
    "costs",
    "evaluate",
    "has_relaxation",
    "load_subject",
    "measures_in",
    "progress_bar",
]
