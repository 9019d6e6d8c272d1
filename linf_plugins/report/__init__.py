"""Tables, figures and report pages. The figures' modules are imported on first use, because matplotlib is slow."""

from .compare import Comparison, compare
from .model_card import write_model_card
from .page import write_run_page
from .plot import plot
from .tables import Table
from .uncertainty import summarize_seeds

__all__ = ["Comparison", "Table", "compare", "plot", "summarize_seeds", "write_model_card", "write_run_page"]
