"""Check an installation, and measure its speed and memory against alternatives."""

from .benchmark import benchmark
from .check import check

__all__ = ["benchmark", "check"]
