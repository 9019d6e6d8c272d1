"""Results as a table in several formats, and as one self-contained HTML page."""

from .formats import FORMATS
from .page import comparison_page, run_page
from .table import Table

__all__ = ["FORMATS", "Table", "comparison_page", "run_page"]
