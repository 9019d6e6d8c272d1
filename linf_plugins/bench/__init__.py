"""Speed and memory, beside the peers and as ratios."""

from .benchmark import benchmark

__all__ = ["benchmark"]
