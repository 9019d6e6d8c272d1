"""What a run shows while it trains, and whom it tells."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console

from ..evaluation import progress_bar
from ..stalls import STALLS
from .trackers import Log

Callback = Callable[[dict[str, float]], object]


def _listed(values: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.3g}" for name, value in values.items())


class Display:
    """A bar with the time left on a terminal, and everywhere a line for each epoch."""

    def __init__(self, quiet: bool = False, logs: Sequence[Log] = (), callback: Callback | None = None) -> None:
        self.console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, soft_wrap=True)
        self.logs, self.callback = logs, callback

    def log(self, values: dict[str, float], step: int) -> None:
        for log in self.logs:
            log(values, step)

    def say(self, message: str) -> None:
        self.console.print(message)

    @contextmanager
    def progress(self, steps: int, done: int) -> Iterator[Callable[[int, dict[str, float]], None]]:
        with STALLS.logged(not self.console.quiet), progress_bar(self.console) as bar:
            task = bar.add_task("starting", total=steps, completed=done)

            def advance(epoch: int, logged: dict[str, float]) -> None:
                bar.update(task, advance=1, description=f"epoch {epoch}  {_listed(logged)}")

            yield advance

    def update(self, step: int, steps: int, values: dict[str, float]) -> None:
        self.say(f"update {step}/{steps}  {_listed(values)}")
        self.log({f"update/{name}": value for name, value in values.items()}, step)

    def epoch(self, row: dict[str, float], epochs: int, step: int) -> None:
        left = row["seconds"] * (epochs - row["epoch"])
        scores = "".join(
            f"  held-out loss {value:.4f}" if name == "eval_loss" else f"  {name.removeprefix('eval_')} {value:.2f}%"
            for name, value in row.items()
            if name.startswith("eval_")
        )
        if "train_adversarial_accuracy" in row:
            clean, attacked = row["train_clean_accuracy"], row["train_adversarial_accuracy"]
            scores = f"  branches {clean:.1f}% / {attacked:.1f}%{scores}"
        self.say(
            f"epoch {row['epoch']}/{epochs}  loss {row['train_loss']:.4f}{scores}  {row['seconds']:.1f} s, "
            f"about {left:.0f} s left"
        )
        self.log(row, step)
        if self.callback:
            self.callback(dict(row))
