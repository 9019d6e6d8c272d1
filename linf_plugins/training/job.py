"""A run from start to finish: its folder and its results."""

import shlex
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import distributed

from ..data import Shard, Split, class_map
from ..errors import UsageError
from ..evaluation import Subject
from ..evaluation.loading import ready
from ..options import spelled
from ..runs import Run, architecture_of, claim, held
from ..runs.claim import check_free
from ..runs.record import is_stand_in
from .display import Display
from .ignored import warn_of_ignored_flags
from .inputs import Given
from .loop import Trainer
from .processes import processes
from .settings import Settings
from .trackers import tracking

_PATHS = ("data_dir", "val_data_dir", "class_map")
_LOGGING = ("log_interval", "log_tensorboard", "log_wandb", "wandb_project", "wandb_resume_id", "wandb_tags")
_FREE_ON_RESUME = {
    *_PATHS,
    *_LOGGING,
    "dataset_download",
    "device",
    "experiment",
    "output",
    "recovery_interval",
    "workers",
}


@dataclass(frozen=True)
class Finished(Run):
    """A run, and what training still holds of it. A run that was finished before has only its folder."""

    subject: Subject | None = None
    held_out: Split | None = None
    scores: dict[str, Any] | None = None
    is_first_process: bool = True


def with_absolute_paths(settings: Settings) -> Settings:
    paths: dict[str, Any] = {}
    for name in _PATHS:
        if (path := getattr(settings, name)) and not is_stand_in(path):
            found = class_map.locate(path, settings.data_dir) if name == "class_map" else Path(path).expanduser()
            paths[name] = found.resolve()
    return replace(settings, **paths)


def check_folder(settings: Settings) -> None:
    """Before the slow preparations. `claim_folder` checks again."""
    check_free(Run(Path(settings.output).expanduser() / (settings.experiment or ".unnamed")))


def claim_folder(settings: Settings, command: str, shard: Shard | None = None) -> Run:
    """The first process takes the folder, and tells the others."""
    folders, (rank, world_size) = [Path()], shard or Shard()
    if rank == 0:
        model = settings.model.strip("<>") if is_stand_in(settings.model) else architecture_of(settings.model)
        folders = [claim(Path(settings.output).expanduser(), settings.experiment, Path(model).name, command).folder]
    if world_size > 1:
        distributed.broadcast_object_list(folders)
    return Run(folders[0])


def _announce(trainer: Trainer, run: Run, display: Display) -> None:
    parameters = sum(parameter.numel() for parameter in trainer.stepper.task.model.parameters())
    size = trainer.config["input_size"]
    display.say(
        f"Training {trainer.settings.model} ({parameters:,} parameters) on {len(trainer.loader.split):,} "
        f"{'images' if len(size) == 3 else 'rows'} of {' × '.join(map(str, size))}, in {run.folder}"
    )
    if trainer.held_out.chosen is not None:
        display.say(f"Evaluating on {len(trainer.held_out):,} images held out from the training images")


def _trained(trainer: Trainer, run: Run, display: Display) -> tuple[Any, dict[str, Any]]:
    """The final weights, and their scores."""
    _announce(trainer, run, display)
    try:
        trainer.fit(run, display)
        exact = trainer.exact_model()
        scores = trainer.evaluate(exact, trainer.protocol)
    except KeyboardInterrupt:
        display.say(f"Stopped. To go on: linf train --resume {shlex.quote(str(run.folder))}")
        raise
    display.log({f"final/{name}": value for name, value in scores.items() if value is not None}, trainer.steps)
    return exact, scores


def _finish(trainer: Trainer, run: Run, given: Given | None) -> Finished:
    is_first, model = trainer.shard.rank == 0, trainer.stepper.task.model
    if is_first:
        with tracking(trainer.settings, run.folder, trainer.record.step) as logs:
            exact, scores = _trained(trainer, run, Display(logs=logs, callback=given.callback if given else None))
    else:
        exact, scores = _trained(trainer, run, Display(quiet=True))
    results = {**scores, "settings": asdict(trainer.settings)}
    names = list(trainer.names or ())
    if names:
        names += [f"unused {n}" for n in range(len(names), trainer.settings.num_classes or 0)]
    record = trainer.made_for()
    if is_first:
        run.write_summary(trainer.record.history)
        run.write_model(exact, trainer.config, names, record)
        run.write_results(results)
    trainer.hand_back(exact, names)
    subject = Subject(str(run.folder), ready(model, trainer.config, trainer.device), trainer.config, run, record)
    return Finished(run.folder, subject, trainer.held_out, results, is_first)


def train(
    settings: Settings, command: str, given: Given | None = None, typed: dict[str, Any] | None = None
) -> Finished:
    """Start a run. Nothing is written until the settings, the model and the data have all been checked."""
    with processes(settings.device) as (device, shard):
        check_folder(settings)
        trainer = Trainer(with_absolute_paths(settings), device, shard, given=given)
        if shard.rank == 0:
            size = tuple(trainer.config["input_size"])
            warn_of_ignored_flags(typed or {}, trainer.settings, trainer.method, trainer.stepper.task, size)
        if shard.world_size > 1:
            distributed.barrier()  # all have seen the folder free, and found their share of the data sound
        run = claim_folder(trainer.settings, command, shard)
        trainer.settings = replace(trainer.settings, experiment=settings.experiment or run.folder.name)
        with held(run) if shard.rank == 0 else nullcontext():
            if shard.rank == 0:
                run.write_args(asdict(trainer.settings))
            return _finish(trainer, run, given)


def settings_of(run: Run) -> Settings:
    return Settings(**Settings.parse(run.args(), str(run.folder / "args.yaml")))


def _agrees(name: str, value: Any, kept: Any) -> bool:
    if isinstance(value, dict):
        return value.items() <= (kept or {}).items()
    return value >= kept if name == "batch_size" else value == kept  # a batch was cut down to fit the data


def resume(run: Run, flags: dict[str, Any], given: Given | None = None) -> Finished:
    """Go on with a run, under the settings that it started with."""
    if not run.started:
        raise UsageError(f"there is no run of linf's to resume in {run.folder}")
    saved, flags = settings_of(run), Settings.parse(flags, "train")
    if "lr" in flags:
        flags.pop("lr_base", None)
    for name, value in flags.items():
        if name not in _FREE_ON_RESUME and not _agrees(name, value, kept := getattr(saved, name)):
            raise UsageError(f"{spelled(name)} was {kept} when the run started, and cannot become {value}")
    settings = with_absolute_paths(replace(saved, **{name: flags[name] for name in flags.keys() & _FREE_ON_RESUME}))
    with processes(settings.device) as (device, shard):
        if run.finished:
            return Finished(run.folder, is_first_process=shard.rank == 0)
        with held(run) if shard.rank == 0 else nullcontext():
            if run.finished:  # by the process that held it until now
                return Finished(run.folder)
            trainer = Trainer(settings, device, shard, run.checkpoint(), given)
            moved = replace(saved, **{name: getattr(settings, name) for name in _PATHS})
            if shard.rank == 0 and moved != saved:
                run.write_args(asdict(moved))
            return _finish(trainer, run, given)
