"""A table as a file. In every format, a name stays text."""

import csv
import io
import re
from collections.abc import Callable

from ..runs import as_json
from .table import Table

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after \\, a bracket or a star would be read as its argument
    "*": "{*}",
    "–": "--",
    "ℓ": r"$\ell$",
    "∞": r"$_\infty$",
    "ε": r"$\varepsilon$",
}


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _as_csv(table: Table) -> str:
    """Plain numbers, with the ends of each interval in columns of their own."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(
        [
            "model",
            "published",
            "eps",
            *(key + end for key in table.measures for end in ("", "_low", "_high")),
            *table.costs,
        ]
    )
    for row in table.rows:
        figures = (
            value for key in table.measures for value in (row.get(key), *row.get(f"{key}_interval", (None, None)))
        )
        cells = [row["model"], bool(row.get("published")), row["eps"], *figures, *map(row.get, table.costs)]
        # A spreadsheet would run these as formulas.
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and re.match(r"[\t\r]|\s*[-=+@]", cell) else cell for cell in cells
        )
    return text.getvalue()


def _as_markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_<>|&$~]|(?<=\])\(", r"\\\g<0>", _one_line(text))

    header, *rows = (f"| {' | '.join(map(escaped, cells))} |" for cells in (table.header, *table.cells()))
    return "\n".join([header, "|---" + "|---:" * (len(table.header) - 1) + "|", *rows, "", escaped(table.caption), ""])


def _as_latex(table: Table) -> str:
    def escaped(text: str) -> str:
        return _one_line(text).translate(str.maketrans(_LATEX))

    header, *rows = (" & ".join(map(escaped, cells)) + r" \\" for cells in (table.header, *table.cells()))
    start = rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}"
    return "\n".join(
        [f"% {escaped(table.caption)}", start, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", ""]
    )


FORMATS: dict[str, tuple[str, Callable[[Table], str]]] = {
    "csv": ("csv", _as_csv),
    "json": ("json", lambda table: as_json({"eps": table.rows[0]["eps"], "rows": table.rows})),
    "markdown": ("md", _as_markdown),
    "latex": ("tex", _as_latex),
}
"""Each format's file extension and writer."""
