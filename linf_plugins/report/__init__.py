"""Results as a table in several formats, and as one self-contained HTML page."""

from .formats import FORMATS
from .page import comparison_page, run_page
from .seeds import over_seeds
from .table import COSTS, Table

__all__ = ["COSTS", "FORMATS", "Table", "comparison_page", "over_seeds", "run_page"]
