"""What a run shows while it trains, and whom it tells: the terminal, a callback, Weights & Biases and TensorBoard."""

import importlib
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rich.progress import TextColumn

from ..utils.errors import UsageError
from ..utils.files import write_text
from ..utils.system import duration, progress_bar, status_console
from .config import LoggingConfig

Callback = Callable[[dict[str, float]], object]
Log = Callable[[dict[str, float], int], None]
"""It takes some numbers, and the number of updates so far."""


def _imported(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"--log-{extra} needs the {extra} extra: pip install {extra} ({error})") from error


def check_installed(config: LoggingConfig) -> None:
    if config.log_wandb:
        _imported("wandb", "wandb")
    if config.log_tensorboard:
        _imported("torch.utils.tensorboard", "tensorboard")


@contextmanager
def _wandb(config: LoggingConfig, settings: dict[str, Any], folder: Path) -> Iterator[Log]:
    """The id is kept in the run folder, so that a resumed run goes on in the same place."""
    import wandb

    id_file = folder / "wandb-id.txt"
    if config.wandb_resume_id or not id_file.exists():
        write_text(id_file, config.wandb_resume_id or secrets.token_hex(4))
    try:
        run = wandb.init(
            project=config.wandb_project,
            name=settings["experiment"],
            tags=config.wandb_tags,
            config=settings,
            id=id_file.read_text("utf-8").strip(),
            resume="must" if config.wandb_resume_id else "allow",
            dir=folder,
            reinit="create_new",  # a run of the caller's own is left alone
            settings=wandb.Settings(console="off"),  # it would capture the progress bar
        )
    except wandb.Error as error:
        raise UsageError(
            f"Weights & Biases did not start: {error}. After wandb login, or with WANDB_MODE=offline, "
            f"go on with --resume {folder}"
        ) from error
    with run:
        yield lambda values, step: run.log(values, step=step)


@contextmanager
def _tensorboard(folder: Path, steps_done: int) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    def log(values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    # What a killed run logged after its last checkpoint is hidden.
    with SummaryWriter(str(folder / "tensorboard"), purge_step=steps_done + 1 if steps_done else None) as writer:
        yield log


def _listed(values: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.3g}" for name, value in values.items())


class Logger:
    """A bar with the time left on a terminal, and everywhere a line for each epoch. A quiet one does nothing."""

    def __init__(self, quiet: bool = False, callback: Callback | None = None) -> None:
        self.console, self.callback = status_console(quiet), None if quiet else callback
        self.trackers: list[Log] = []

    @contextmanager
    def tracking(self, settings: dict[str, Any], folder: Path, steps_done: int) -> Iterator[None]:
        config = LoggingConfig() if self.console.quiet else LoggingConfig.from_mapping(settings)
        with ExitStack() as stack:
            if config.log_wandb:
                self.trackers.append(stack.enter_context(_wandb(config, settings, folder)))
            if config.log_tensorboard:
                self.trackers.append(stack.enter_context(_tensorboard(folder, steps_done)))
            yield

    def track(self, values: dict[str, float], step: int) -> None:
        for log in self.trackers:
            log(values, step)

    def say(self, message: str) -> None:
        self.console.print(message)

    @contextmanager
    def progress(self, steps: int, done: int) -> Iterator[Callable[[int, dict[str, float], float], None]]:
        """It yields a call for each step, which takes the epoch, the schedules' values and the seconds left."""
        with progress_bar(self.console, TextColumn("{task.fields[left]}")) as bar:
            task = bar.add_task("starting", total=steps, completed=done, left="?")

            def advance(epoch: int, schedules: dict[str, float], left: float) -> None:
                bar.update(task, advance=1, description=f"epoch {epoch}  {_listed(schedules)}", left=duration(left))

            yield advance

    def update(self, step: int, steps: int, values: dict[str, float]) -> None:
        self.say(f"update {step}/{steps}  {_listed(values)}")
        self.track({f"update/{name}": value for name, value in values.items()}, step)

    def epoch(self, row: dict[str, float], epochs: int, step: int, left: float) -> None:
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
            f"about {duration(left)} left"
        )
        self.track(row, step)
        if self.callback:
            self.callback(dict(row))
