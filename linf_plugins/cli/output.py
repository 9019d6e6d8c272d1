"""Tables for the terminal."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..evaluation import Results, measures_in
from ..evaluation.results import has_uneven_classes, notes_on


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], title: str = "", justify: Any = "right") -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # in a file or a pipe, nothing should wrap
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for n, name in enumerate(header):
        table.add_column(name, justify=justify if n else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(*filter(None, [title, table]))


def print_results(name: str, results: Results, per_class: bool = False) -> None:
    """Where the classes are uneven, the mean over classes stands beside each figure."""
    title, measures = f"{name}: {results.title}", measures_in(results)
    if per_class:
        header, *rows = results.rows_by_class()
        print_table(header, rows, title)
    else:
        columns = {"result": results, **({"balanced": results["balanced"]} if has_uneven_classes(results) else {})}
        rows = [
            [label, *(f"{each[key]:.2f}%" if key in each else "" for each in columns.values())]
            for key, label in measures.items()
        ]
        print_table(["measure", *columns], rows, title)
    if results["eps"] is None and "imported_from" not in results:
        print("The weights state no radius. For attacks and proofs, give --eps.")
    for note in notes_on(results):
        print(note)
