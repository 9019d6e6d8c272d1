"""What a run shows while it trains."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

from ..evaluation import progress_bar


class Display:
    """A bar with the time left on a terminal, and everywhere a line for each epoch."""

    def __init__(self, quiet: bool = False) -> None:
        self.console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, soft_wrap=True)

    def say(self, message: str) -> None:
        self.console.print(message)

    @contextmanager
    def progress(self, steps: int, done: int) -> Iterator[Callable[[int, dict[str, float]], None]]:
        with progress_bar(self.console) as bar:
            task = bar.add_task("starting", total=steps, completed=done)

            def advance(epoch: int, logged: dict[str, float]) -> None:
                values = "  ".join(f"{name} {value:.3g}" for name, value in logged.items())
                bar.update(task, advance=1, description=f"epoch {epoch}  {values}")

            yield advance

    def epoch(self, row: dict[str, float], epochs: int) -> None:
        left = row["seconds"] * (epochs - row["epoch"])
        scores = "".join(f"  {name.removeprefix('eval_')} {row[name]:.2f}%" for name in row if name.startswith("eval_"))
        if "train_adversarial_accuracy" in row:
            clean, attacked = row["train_clean_accuracy"], row["train_adversarial_accuracy"]
            scores = f"  branches {clean:.1f}% / {attacked:.1f}%{scores}"
        self.say(
            f"epoch {row['epoch']}/{epochs}  loss {row['train_loss']:.4f}{scores}  {row['seconds']:.1f} s, "
            f"about {left:.0f} s left"
        )
