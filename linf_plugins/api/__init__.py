"""What each command does, as a Python call. Figures and timings are imported at first use, to keep start-up short."""

from .benchmarking import benchmark
from .comparing import compare
from .datasets import load_dataset
from .ensembling import ensemble
from .evaluating import evaluate
from .exporting import export
from .importing import import_checkpoint
from .plotting import plot
from .running import TrainedRun, train

__all__ = [
    "TrainedRun",
    "benchmark",
    "compare",
    "ensemble",
    "evaluate",
    "export",
    "import_checkpoint",
    "load_dataset",
    "plot",
    "train",
]
