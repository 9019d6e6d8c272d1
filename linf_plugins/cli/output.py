"""Tables for the terminal."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

from ..evaluation import measures_in

_GAP = 3
"""Between two columns."""


def _console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], widths: Sequence[int] | None = None) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for n, name in enumerate(header):
        table.add_column(name, justify="right" if n else "left", overflow="fold", width=widths[n] if widths else None)
    for row in rows:
        table.add_row(*row)
    return table


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], title: str | None = None) -> None:
    console = _console()
    if not console.is_terminal:
        console.width = 1000  # in a file or a pipe, nothing should wrap
    if title:
        console.print(title)
    console.print(_table(header, rows))


def tables_that_fit(header: Sequence[str], rows: Sequence[Sequence[str]], leading: int) -> list[Table]:
    """Columns that do not fit go into further tables, which repeat the `leading` ones.

    Headings wrap, and long names, but no figure.
    """
    room = _console().width
    widths = [
        min(max(map(cell_len, [*heading.split(), *cells])), max(20, room // 3 + 3))
        for heading, *cells in zip(header, *rows, strict=True)
    ]
    first = list(range(leading))
    parts = [first.copy()]
    for n in range(leading, len(header)):
        if parts[-1] != first and sum(widths[m] + _GAP for m in parts[-1]) + widths[n] > room:
            parts.append(first.copy())
        parts[-1].append(n)
    return [
        _table([header[n] for n in part], ([row[n] for n in part] for row in rows), [widths[n] for n in part])
        for part in parts
    ]


def print_tables(title: str, tables: Iterable[Table]) -> None:
    console = _console()
    console.print(title)
    for table in tables:
        console.print("", table)


def print_results(name: str, results: dict[str, Any]) -> None:
    radius = "" if results["eps"] is None else f", eps {results['eps']:.4g}"
    rows = [(label, f"{results[key]:.2f}%") for key, label in measures_in(results).items()]
    data = f" of {results['dataset']}" if "dataset" in results else ""
    print_table(("measure", "result"), rows, f"{name}: {results['images']:,} images{data}{radius}")
    if results["eps"] is None and "model" in results:
        print("The weights state no radius. Give --eps for attacks and proofs.")
    if skipped := results.get("autoattack_skipped"):
        print(f"AutoAttack skipped {', '.join(skipped)}, which needs four classes or more.")
    if "audited" in results:
        print(f"Audit: {results['audited']:,} certified images were attacked, and none broke.")
