"""Messages and progress bars, on the standard error."""

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TaskProgressColumn, TextColumn, TimeRemainingColumn


def status_console(quiet: bool = False) -> Console:
    return Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)


def progress_bar(console: Console, time_left: ProgressColumn | None = None) -> Progress:
    description = TextColumn("{task.description}", markup=False)
    columns = description, BarColumn(), TaskProgressColumn(), time_left or TimeRemainingColumn(), TextColumn("left")
    return Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
