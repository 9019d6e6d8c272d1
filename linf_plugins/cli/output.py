"""Tables for the terminal."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import rich.box
import rich.console
import rich.table

from ..evaluation import Results, has_uneven_classes, measures_in, notes_on

if TYPE_CHECKING:
    from ..report import Table


def print_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    title: str = "",
    justify: rich.console.JustifyMethod = "right",
) -> None:
    """Print a table. The first column is aligned left, and `justify` aligns the others."""
    console = rich.console.Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # output to a file or a pipe must not wrap
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify=justify if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    if title:
        console.print(title)
    console.print(table)


def print_comparison(table: "Table") -> None:
    """Print a table of several models, with each interval under its value, followed by the caption."""
    rows = []
    for line in table.lines:
        cells = [f"{cell.text}\n{cell.interval_text}" if cell.interval else cell.text for cell in line.cells]
        rows.append([*line.names, *cells])
    # With the costs beside the accuracies, a terminal would have to break the numbers across lines.
    names = len(table.name_headings)
    accuracies = [names + index for index, key in enumerate(table.columns) if key in table.measures]
    details = [names + index for index, key in enumerate(table.columns) if key not in table.measures]
    parts = [(accuracies, rows), (details, rows[: len(table.rows)])]
    for indices, part in parts:
        if indices:
            columns = [*range(names), *indices]
            print_table([table.header[index] for index in columns], [[row[index] for index in columns] for row in part])
            print()
    print(table.caption)


def print_results(name: str, results: Results, per_class: bool = False) -> None:
    """Print one model's results. If the class sizes are uneven, balanced accuracy is shown beside each figure."""
    from ..report.uncertainty import is_at_chance  # commands that print no results need not load the report

    title = f"{name}: {results.title}"
    if per_class:
        header, *rows = results.rows_by_class()
        print_table(header, rows, title)
    else:
        columns = {"result": results}
        if has_uneven_classes(results):
            columns["balanced"] = results["balanced"]
        rows = [
            [label, *(f"{figures[key]:.2f}%" if key in figures else "" for figures in columns.values())]
            for key, label in measures_in(results).items()
        ]
        print_table(["measure", *columns], rows, title)
    if results["eps"] is None and "imported_from" not in results:
        print("The weights do not record a radius. Give --eps to run attacks and certification.")
    if is_at_chance(results):
        print("The model is at chance: it classifies these images no better than guessing.")
    for note in notes_on(results):
        print(note)
