"""Tables for the terminal."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..evaluation import measures_in


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], title: str | None = None) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # in a file or a pipe, nothing should wrap
    if title:
        console.print(title)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for n, name in enumerate(header):
        table.add_column(name, justify="right" if n else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(table)


def print_results(name: str, results: dict[str, Any]) -> None:
    radius = "" if results["eps"] is None else f", eps {results['eps']:.4g}"
    rows = [(label, f"{results[key]:.2f}%") for key, label in measures_in(results).items()]
    print_table(("measure", "result"), rows, f"{name}: {results['images']:,} images{radius}")
    if results["eps"] is None and "model" in results:
        print("The weights state no radius. Give --eps for attacks and proofs.")
    if skipped := results.get("autoattack_skipped"):
        print(f"AutoAttack skipped {', '.join(skipped)}, which needs four classes or more.")
    if "audited" in results:
        print(f"Audit: {results['audited']:,} certified images were attacked, and none broke.")
