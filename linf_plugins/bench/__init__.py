"""Speed and memory, beside the peers and as ratios."""

from .benchmark import benchmark
from .check import check

__all__ = ["benchmark", "check"]
