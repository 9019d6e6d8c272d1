"""Clean, attacked, certified and shifted-data accuracy."""

from .accuracy import BrokenCertificate, Outcomes, Protocol, evaluate
from .adversaries import ATTACKS, has_relaxation
from .cost import costs
from .measures import confidence_interval, measures_in
from .subject import Subject, load_subject
from .suite import Suite, progress_bar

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
