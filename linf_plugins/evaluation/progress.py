"""A progress bar whose time left does not count compiling."""

from rich.console import Console
from rich.progress import BarColumn, Progress, Task, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from ..stalls import STALLS


class _Description(TextColumn):
    def render(self, task: Task) -> Text:
        return Text("compiling kernels" if STALLS.depth else task.description)


def progress_bar(console: Console) -> Progress:
    columns = _Description(""), BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("left")
    return Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,
        get_time=STALLS.clock,
        disable=not console.is_terminal,
    )
