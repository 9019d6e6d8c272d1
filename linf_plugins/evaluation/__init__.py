"""Clean, attacked, certified and shifted-data accuracy."""

from .accuracy import BrokenCertificate, Protocol, evaluate
from .adversaries import ATTACKS

__all__ = ["ATTACKS", "BrokenCertificate", "Protocol", "evaluate"]
