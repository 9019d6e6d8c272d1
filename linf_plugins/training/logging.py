"""Report a run's progress to the terminal, a callback, Weights & Biases and TensorBoard."""

import importlib
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rich.progress import TextColumn

from ..utils.errors import UsageError
from ..utils.files import write_text
from ..utils.system import duration, progress_bar, status_console
from .config import LoggingConfig
from .distributed import is_primary

Row = dict[str, float]
"""Named scalars, such as one epoch's row of `summary.csv`."""
Callback = Callable[[Row], object]
Tracker = Callable[[Row, int], None]
"""A function that logs scalars, given the number of updates so far."""


def _require(module: str, package: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"--log-{package} needs an optional package: pip install {package} ({error})") from error


def check_installed(config: LoggingConfig) -> None:
    """Raise `UsageError` if a requested tracker is not installed."""
    if config.log_wandb:
        _require("wandb", "wandb")
    if config.log_tensorboard:
        _require("torch.utils.tensorboard", "tensorboard")


@contextmanager
def _wandb(config: LoggingConfig, settings: dict[str, Any], folder: Path) -> Iterator[Tracker]:
    """Open a Weights & Biases run. Its id is stored in the run folder, so that resuming continues the same run."""
    import wandb

    id_file = folder / "wandb-id.txt"
    if config.wandb_resume_id or not id_file.exists():
        write_text(id_file, config.wandb_resume_id or secrets.token_hex(4))
    try:
        run = wandb.init(
            project=config.wandb_project,
            name=folder.name,
            tags=config.wandb_tags,
            config=settings,
            id=id_file.read_text("utf-8").strip(),
            resume="must" if config.wandb_resume_id else "allow",
            dir=folder,
            reinit="create_new",  # Leave any run that the caller started untouched.
            settings=wandb.Settings(console="off"),  # Otherwise it captures the progress bar.
        )
    except wandb.Error as error:
        raise UsageError(
            f"Weights & Biases did not start: {error}. Run wandb login or set WANDB_MODE=offline, "
            f"then continue with --resume {folder}"
        ) from error
    with run:
        yield lambda values, step: run.log(values, step=step)


@contextmanager
def _tensorboard(folder: Path, steps_done: int) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    def log(values: Row, step: int) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    # purge_step hides whatever a killed run logged after its last checkpoint.
    with SummaryWriter(str(folder / "tensorboard"), purge_step=steps_done + 1 if steps_done else None) as writer:
        yield log


def _format_values(values: Row) -> str:
    return "  ".join(f"{name} {value:.3g}" for name, value in values.items())


class TimeLeft:
    """Estimate the remaining time from the average speed so far."""

    def __init__(self, steps: int, steps_done: int) -> None:
        self.steps = steps
        self.first_step = steps_done
        self.start = time.perf_counter()
        self.is_warm = False

    def after(self, step: int) -> float:
        """Return the seconds left once `step` steps are done. Call it after every step."""
        now = time.perf_counter()
        seconds_per_step = (now - self.start) / (step - self.first_step)
        if not self.is_warm:  # The first step compiles kernels, so later estimates leave it out.
            self.first_step = step
            self.start = now
            self.is_warm = True
        return seconds_per_step * (self.steps - step)


class Logger:
    """Print a line for each epoch, draw a progress bar on a terminal, and feed the callback and the trackers.

    In a distributed run, only rank 0 does any of this.

    Args:
        quiet: Print nothing. The callback and the trackers still run.
        callback: Called with each epoch's row.
    """

    def __init__(self, quiet: bool = False, callback: Callback | None = None) -> None:
        self.console = status_console(quiet or not is_primary())
        self.callback = callback if is_primary() else None
        self.trackers: list[Tracker] = []
        self.seconds_left = 0.0

    @contextmanager
    def tracking(self, settings: dict[str, Any], folder: Path, steps_done: int) -> Iterator[None]:
        """Open the trackers that the settings ask for."""
        config = LoggingConfig.from_mapping(settings)
        with ExitStack() as stack:
            if config.log_wandb and is_primary():
                self.trackers.append(stack.enter_context(_wandb(config, settings, folder)))
            if config.log_tensorboard and is_primary():
                self.trackers.append(stack.enter_context(_tensorboard(folder, steps_done)))
            yield

    def track(self, values: Row, step: int) -> None:
        """Send scalars to the trackers only."""
        for tracker in self.trackers:
            tracker(values, step)

    def say(self, message: str) -> None:
        """Print a line on standard error."""
        self.console.print(message)

    @contextmanager
    def progress(self, steps: int, steps_done: int) -> Iterator[Callable[[int, int, Row], None]]:
        """Show a progress bar, and yield a function to call after each step with the step, epoch and schedules."""
        time_left = TimeLeft(steps, steps_done)
        with progress_bar(self.console, TextColumn("{task.fields[left]}")) as bar:
            task = bar.add_task("starting", total=steps, completed=steps_done, left="?")

            def advance(step: int, epoch: int, schedules: Row) -> None:
                self.seconds_left = time_left.after(step)
                description = f"epoch {epoch}  {_format_values(schedules)}"
                bar.update(task, completed=step, description=description, left=duration(self.seconds_left))

            yield advance

    def log_update(self, step: int, steps: int, values: Row) -> None:
        """Report one update, for --log-interval."""
        self.say(f"update {step}/{steps}  {_format_values(values)}")
        self.track({f"update/{name}": value for name, value in values.items()}, step)

    def log_epoch(self, row: Row, epochs: int, step: int) -> None:
        """Report a finished epoch."""
        parts = [f"epoch {row['epoch']}/{epochs}", f"loss {row['train_loss']:.4f}"]
        if "train_adversarial_accuracy" in row:
            parts.append(f"train clean {row['train_clean_accuracy']:.1f}%")
            parts.append(f"train adversarial {row['train_adversarial_accuracy']:.1f}%")
        for name, value in row.items():
            if name == "eval_loss":
                parts.append(f"held-out loss {value:.4f}")
            elif name.startswith("eval_"):
                parts.append(f"{name.removeprefix('eval_')} {value:.2f}%")
        parts.append(f"{row['seconds']:.1f} s, about {duration(self.seconds_left)} left")
        self.say("  ".join(parts))
        self.track(row, step)
        if self.callback:
            self.callback(dict(row))
