"""Results as tables, figures and pages. The figures are imported at first use, to keep start-up short."""

from .compare import compare
from .model_card import write_model_card
from .page import write_run_page
from .plot import plot

__all__ = ["compare", "plot", "write_model_card", "write_run_page"]
