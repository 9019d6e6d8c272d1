"""A run from start to finish: its processes, its folder and its results."""

import os
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from timm.utils.distributed import init_distributed_device_so
from torch import distributed

from ..data import Shard
from ..errors import UsageError
from ..runs import Run, architecture_of
from .display import Display
from .loop import Trainer
from .settings import Settings, parse

_FREE_ON_RESUME = {"data_dir", "dataset_download", "device", "experiment", "output", "recovery_interval", "workers"}


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(1, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:
        raise UsageError(f"--device {name} cannot be used: {str(error).splitlines()[0]}") from error
    return device


@contextmanager
def _processes(device: str | None) -> Iterator[tuple[torch.device, Shard]]:
    """Join the other processes, if `torchrun` started any."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield choose_device(device), Shard()
        return
    # Not choose_device: every process would open a context on the first GPU.
    world = init_distributed_device_so(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    try:
        yield torch.device(world["device"]), Shard(world["global_rank"], world["world_size"])
    finally:
        distributed.destroy_process_group()


def absolute(path: str | None) -> str | None:
    return path and str(Path(path).expanduser().resolve())


def name_run(settings: Settings, shard: Shard) -> Run:
    """The first process picks the folder, and checks that nothing in it would be overwritten."""
    names = [settings.experiment]
    if shard.rank == 0:
        output = Path(settings.output).expanduser()
        while not names[0]:
            name = f"{time.strftime('%Y%m%d-%H%M%S')}-{Path(architecture_of(settings.model)).name}"
            names[0] = None if (output / name).exists() else name
        run = Run(output / names[0])
        if run.finished:
            raise UsageError(
                f"{run.folder} holds a finished run, which is never overwritten; choose another --experiment"
            )
        if run.started:
            raise UsageError(f"{run.folder} holds an unfinished run; add --resume, or choose another --experiment")
        if run.folder.exists() and any(not path.name.startswith(".") for path in run.folder.iterdir()):
            raise UsageError(f"{run.folder} is not empty; choose another --experiment")
    if shard.world_size > 1:
        distributed.broadcast_object_list(names)
    return Run(Path(settings.output).expanduser() / str(names[0]))


def _finish(trainer: Trainer, run: Run) -> None:
    display, settings = Display(quiet=trainer.shard.rank > 0), trainer.settings
    parameters = sum(parameter.numel() for parameter in trainer.stepper.task.model.parameters())
    shape = " × ".join(map(str, trainer.config["input_size"]))
    display.say(
        f"Training {settings.model} ({parameters:,} parameters) on {len(trainer.loader.split):,} images of "
        f"{shape}, in {run.folder}"
    )
    if trainer.held_out.chosen is not None:
        display.say(f"Evaluating on {len(trainer.held_out):,} images held out from the training images")
    try:
        trainer.fit(run, display)
        model = trainer.exact_model()
        results = trainer.evaluate(model, trainer.protocol)
    except KeyboardInterrupt:
        display.say(f"Stopped. To go on: linf train --resume {shlex.quote(str(run.folder))}")
        raise
    if trainer.shard.rank == 0:
        names = list(trainer.names or ())
        names += [f"unused {n}" for n in range(len(names), model.num_classes)] if names else []
        run.write_summary(trainer.record.history)
        run.write_model(model.cpu(), trainer.config, names)
        run.write_results({**results, "settings": asdict(settings)})


def train(settings: Settings, command: str) -> Run | None:
    """Start a run. The first process gets it back, and the others None."""
    with _processes(settings.device) as (device, shard):
        run = name_run(settings, shard)
        trainer = Trainer(
            replace(settings, data_dir=absolute(settings.data_dir), experiment=settings.experiment or run.folder.name),
            device,
            shard,
        )
        if shard.rank == 0:
            run.folder.mkdir(parents=True, exist_ok=True)
            run.write_args(asdict(trainer.settings))
            run.write_command(command)
        _finish(trainer, run)
    return None if shard.rank else run


def settings_of(run: Run) -> Settings:
    return Settings(**parse(run.args(), str(run.folder / "args.yaml")))


def resume(run: Run, flags: dict[str, Any]) -> Run | None:
    """Go on with a run, under the settings that it started with."""
    if not run.started:
        raise UsageError(f"there is no run to resume in {run.folder}")
    saved = settings_of(run)
    for name, value in flags.items():
        kept = getattr(saved, name)
        agrees = value.items() <= (kept or {}).items() if isinstance(value, dict) else value == kept
        if not agrees and name not in _FREE_ON_RESUME and not (name == "batch_size" and value > kept):
            raise UsageError(f"--{name.replace('_', '-')} was {kept} when the run started, and cannot become {value}")
    settings = replace(saved, **{name: flags[name] for name in flags.keys() & _FREE_ON_RESUME})
    with _processes(settings.device) as (device, shard):
        if not run.finished:
            trainer = Trainer(settings, device, shard, run.checkpoint())
            if shard.rank == 0 and settings.data_dir != saved.data_dir:
                run.write_args(asdict(replace(saved, data_dir=absolute(settings.data_dir))))
            _finish(trainer, run)
    return None if shard.rank else run
