"""A table as a file. In every format, a name stays text."""

import re
from collections.abc import Callable
from typing import Any

from ..runs import as_json
from ..utils.files import as_csv
from .latex import as_latex
from .tables import Row, Table


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _numbers(table: Table, row: Row) -> dict[str, Any]:
    has_seeds = any("seeds" in each for each in table.rows)
    numbers = {"model": row["model"], "published": bool(row.get("published")), "eps": row["eps"]}
    for key in table.columns:
        numbers[key] = row.get(key)
        if key in table.measures:
            numbers[f"{key}_low"], numbers[f"{key}_high"] = row.get(f"{key}_interval", (None, None))
            if has_seeds:
                numbers[f"{key}_std"] = row.get(f"{key}_std")
    return numbers | {"dataset": row.get("dataset")}


def _as_csv(table: Table) -> str:
    """Plain numbers, with standard deviations and the ends of intervals in columns of their own."""
    return as_csv([_numbers(table, row) for row in table.rows])


def _as_markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_<>|&$~]|(?<=\])\(", r"\\\g<0>", _one_line(text))

    header, *rows = (f"| {' | '.join(map(escaped, cells))} |" for cells in (table.header, *table.cells()))
    rule = "|---" * len(table.leading) + "|---:" * len(table.columns) + "|"
    return "\n".join([header, rule, *rows, "", escaped(table.caption), ""])


FORMATS: dict[str, tuple[str, Callable[[Table], str]]] = {
    "csv": ("csv", _as_csv),
    "json": ("json", lambda table: as_json({"eps": table.rows[0]["eps"], "rows": table.rows})),
    "markdown": ("md", _as_markdown),
    "latex": ("tex", as_latex),
}
"""Each format's file extension and writer."""
