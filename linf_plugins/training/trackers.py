"""Weights & Biases and TensorBoard, which are optional extras."""

import importlib
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..files import write_text
from .settings import Settings

Log = Callable[[dict[str, float], int], None]
"""It takes some numbers, and the number of updates so far."""


def _imported(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"--log-{extra} needs the {extra} extra: pip install {extra} ({error})") from error


def check_installed(settings: Settings) -> None:
    if settings.log_wandb:
        _imported("wandb", "wandb")
    if settings.log_tensorboard:
        _imported("torch.utils.tensorboard", "tensorboard")


@contextmanager
def _wandb(settings: Settings, folder: Path) -> Iterator[Log]:
    """The id is kept in the run folder, so that a resumed run goes on in the same place."""
    import wandb

    id_file = folder / "wandb-id.txt"
    if settings.wandb_resume_id or not id_file.exists():
        write_text(id_file, settings.wandb_resume_id or secrets.token_hex(4))
    try:
        run = wandb.init(
            project=settings.wandb_project,
            name=settings.experiment,
            tags=settings.wandb_tags,
            config=asdict(settings),
            id=id_file.read_text("utf-8").strip(),
            resume="must" if settings.wandb_resume_id else "allow",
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


@contextmanager
def tracking(settings: Settings, folder: Path, steps_done: int) -> Iterator[list[Log]]:
    with ExitStack() as stack:
        logs = [stack.enter_context(_wandb(settings, folder))] if settings.log_wandb else []
        if settings.log_tensorboard:
            logs.append(stack.enter_context(_tensorboard(folder, steps_done)))
        yield logs
