"""`train`: a run from its settings to its folder and its results."""

import copy
import os
import shlex
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn

from ..data import Shard, training_splits
from ..data.classes import locate_class_map
from ..data.opening import with_data
from ..evaluation import EvalConfig, Evaluator, Results
from ..loading import LoadedModel, Model, is_factory, open_model
from ..models.creation import architecture_of
from ..report import write_model_card, write_run_page
from ..runs import FORMAT_VERSION, Record, Run, check_free, claim, lock_run
from ..runs.saved_model import write_model
from ..utils.errors import UsageError
from ..utils.values import ListOf, integer, is_path, parse_value
from . import resuming
from .advice import advice_on_fit, training_accuracy
from .config import RunConfig
from .distributed import processes
from .dry_run import describe_run
from .dry_run import dry_run as run_dry
from .logging import Callback, Logger
from .preparation import prepare
from .presets import Settings, requested, resolve
from .results import SeedRuns, TrainedRun
from .trainer import Trainer


def train(
    model: Model | None = None,
    train_data: Any = None,
    val_data: Any = None,
    *,
    preset: str | os.PathLike | None = None,
    resume: str | os.PathLike | bool = False,
    callback: Callback | None = None,
    command: str = "linf_plugins.train(...)",
    dry_run: bool = False,
    **settings: Any,
) -> Any:
    """Train a model, evaluate it and write a run folder, as `linf train` does.

    A model that can be proved is trained for certificates. Any other is trained as timm would, with a second,
    adversarial branch if `adversary` is given. It reseeds Python's, NumPy's and torch's generators.

    Args:
        model: A timm name, a run folder to start from, or an `nn.Module`, which is trained in place. A timm model gets
            its own normalisation. Any other module must take [0, 1], unless `mean` and `std` are given.
        train_data: A path, a pair of arrays, a `DataFrame`, a `Dataset` or a `DataLoader`, not normalised. By default
            the preset's data, or else the packaged sample.
        val_data: The same, for evaluation. By default a path's own split, or else a tenth of the training data.
        preset: A preset's name, or a YAML file of flags.
        resume: A run folder to go on with, or True for `output`/`experiment` or else the last unfinished run. A
            module or data that the run was given must be given again.
        callback: Called with each epoch's row of `summary.csv`, in the first process. The epoch has been saved by then,
            so a run that it stops with an exception can be resumed.
        command: What the run folder says it was made by.
        dry_run: Only time some steps, and write nothing.
        **settings: Any flag of `linf train`, such as `eps=8 / 255`, `epochs=8` or `adversary="pyramid"`.

    Returns:
        A `TrainedRun`. If `seed` is a list, a sequence of those, whose own `results` has their means and deviations.
        From a dry run, a dict that describes the `model`, `data`, `schedule` and `time`, and has the `seconds`.

    Example:
        >>> rows = torch.rand(256, 4)
        >>> net = Sequential(Distance(4, 32), MeanShift(32), DistanceHead(32, 2))
        >>> run = linf_plugins.train(net, (rows, rows[:, 0] > 0.5), eps=0.05, epochs=2)
        >>> run.model is net, run.results["eps"]
        (True, 0.05)
    """
    if isinstance(settings.get("seed"), list | tuple | range):
        others = {"preset": preset, "resume": resume, "callback": callback, "command": command, "dry_run": dry_run}
        return _train_each_seed(model, train_data, val_data, settings, others)
    if callback is not None and not callable(callback):
        raise UsageError(f"callback must be a function, but is a {type(callback).__name__}")
    flags, objects = _flags_and_objects(copy.deepcopy(model) if dry_run else model, train_data, val_data, settings)
    run = resuming.run_to_resume(resume, preset, flags) if resume is not None and resume is not False else None
    chosen = (
        resuming.resumed_settings(run, preset, flags, objects) if run else resolve(preset, flags, objects.get("model"))
    )
    chosen = with_absolute_paths(chosen)

    with processes(chosen.config.device) as (device, shard), ExitStack() as stack:
        is_first = shard.rank == 0
        if run is None and not dry_run:  # before the slow preparations
            check_free(Run(Path(chosen.config.output).expanduser() / (chosen.config.experiment or ".unnamed")))
        if run and is_first and not (run.finished or dry_run):
            stack.enter_context(lock_run(run))
        if run and run.finished:
            return _finished_before(run, chosen, flags, objects, device, is_first)
        checkpoint = run.checkpoint() if run else None
        chosen, loaded, *splits = prepare(
            chosen, objects, device, shard, run.checkpoint_path if run and checkpoint else None
        )
        if run:
            resuming.check_is_the_same_data(run, chosen, splits, objects)
        trainer = Trainer(chosen, loaded, splits[0], splits[1], shard, checkpoint)
        if dry_run:
            return run_dry(trainer)

        record = run.record() if run else Record(sorted(objects), resuming.fingerprint(splits))
        is_new, run = run is None, run or _claimed(trainer, stack)
        trainer.settings = trainer.settings.changed(experiment=chosen.config.experiment or run.folder.name)
        if is_first:
            run.write_args(trainer.settings.as_dict(), record)
            if is_new:
                run.write_command(command)
        logger = Logger(quiet=not is_first, callback=callback)
        stack.enter_context(logger.tracking(trainer.settings.as_dict(), run.folder, trainer.progress.step))
        for name, line in {"run": str(run.folder), **describe_run(trainer)}.items():
            logger.say(f"{name.title()}: {line}")
        try:
            return _save_and_evaluate(trainer.fit(run, logger), trainer, run, objects.get("model"), logger)
        except KeyboardInterrupt:
            logger.say(f"Stopped. To go on: linf train --resume {shlex.quote(str(run.folder))}")
            raise


def _flags_and_objects(model: Any, train_data: Any, val_data: Any, settings: dict[str, Any]) -> tuple[dict, dict]:
    """Names and paths are flags like any other. Whatever else was given stays an object."""
    if model is not None and (is_factory(model) or not (is_path(model) or isinstance(model, nn.Module))):
        raise UsageError(f"a model to train is a timm name, a run folder or an nn.Module, not {model!r:.60}")
    given = {"model": model, "train_data": train_data, "val_data": val_data}
    flags = with_data(settings, train_data)
    flags |= {
        flag: os.fspath(value) for flag, value in (("model", model), ("val_data_dir", val_data)) if is_path(value)
    }
    objects = {name: value for name, value in given.items() if value is not None and not is_path(value)}
    if "train_data" in objects:  # in place of a preset's
        flags = {"dataset": None, "data_dir": None, **flags}
    if "val_data" in objects:
        flags = {"holdout": 0, **flags}
    return flags, objects


def with_absolute_paths(settings: Settings) -> Settings:
    config, paths = settings.config, {}
    for name in resuming.PATHS:
        if path := getattr(config, name):
            paths[name] = (
                locate_class_map(path, config.data_dir) if name == "class_map" else Path(path).expanduser()
            ).resolve()
    return settings.changed(**paths)


def _claimed(trainer: Trainer, stack: ExitStack) -> Run:
    """The first process takes the folder, and tells the others."""
    config, (rank, world_size), folders = trainer.config, trainer.shard, [Path()]
    if world_size > 1:
        distributed.barrier()  # all have seen the folder free, and found their share of the data sound
    if rank == 0:
        name = architecture_of(config.model) if config.model else trainer.loaded.name
        folders = [stack.enter_context(claim(Path(config.output).expanduser(), config.experiment, name)).folder]
    if world_size > 1:
        distributed.broadcast_object_list(folders)
    return Run(folders[0])


def _reloaded(run: Run, module: nn.Module | None, device: torch.device) -> LoadedModel:
    """The saved model, as `linf eval` would load it. A module that the run was given takes the weights in place."""
    loaded = open_model(run.model_path) if module is None else open_model(module, checkpoint=run.model_path)
    loaded.model.to(device).eval()
    return replace(loaded, name=str(run.folder), run=run)


def _save_and_evaluate(
    final: nn.Module, trainer: Trainer, run: Run, module: nn.Module | None, logger: Logger
) -> TrainedRun:
    is_first, evaluator = trainer.shard.rank == 0, trainer.evaluator
    if is_first:
        run.write_summary(trainer.progress.history)
        write_model(run.folder, final, trainer.loaded.description)
        saved = _reloaded(run, module, trainer.loaded.device)
    else:  # its machine need not see the folder
        trainer.loaded.model.eval().load_state_dict(final.state_dict())
        saved = replace(trainer.loaded, name=str(run.folder))
    results, _ = evaluator.run(saved, trainer.config.eps)
    if trainer.config.adversary != "none":
        results["train_clean"] = training_accuracy(saved, trainer.train_split, evaluator)
        if advice := advice_on_fit(results["train_clean"], results["clean"]):
            results["advice"] = advice
            logger.say(advice)
    results = Results(format_version=FORMAT_VERSION, **results | {"settings": trainer.settings.as_dict()})
    logger.track(
        {f"final/{key}": value for key, value in results.items() if isinstance(value, int | float)}, trainer.steps
    )
    if is_first:
        write_model_card(run.folder, results)
        run.write_results(results)
        results = Results(run.results())
        write_run_page(run, saved, replace(evaluator, shard=Shard()))
    evaluator.journal.discard()
    return TrainedRun(saved.on_pixels, results, run.folder)


def _finished_before(
    run: Run, settings: Settings, flags: dict[str, Any], objects: dict[str, Any], device: torch.device, is_first: bool
) -> TrainedRun:
    """Only a missing report is written again."""
    config, held_out = settings.config, None
    if objects.keys() - {"model"} or any(flags.get(name) for name in (*resuming.PATHS, "dataset")):
        splits = training_splits(config, objects.get("train_data"), objects.get("val_data"), batch_size=1, seed=0)
        resuming.check_is_the_same_data(run, settings, splits, objects)
        held_out = splits[1]
    saved = _reloaded(run, objects.get("model"), device)
    if is_first and not (run.folder / "report.html").exists():
        has_data = held_out is not None or not (set(run.record().in_python) - {"model"} or run.imported)
        write_run_page(run, saved, Evaluator(EvalConfig(attacks=config.attacks), held_out) if has_data else None)
    return TrainedRun(saved.on_pixels, Results(run.results()), run.folder)


def _train_each_seed(
    model: Any, train_data: Any, val_data: Any, settings: dict[str, Any], others: dict[str, Any]
) -> Any:
    """The runs are EXPERIMENT-SEED. With `resume`, those that have begun go on, and the others start."""
    seeds, resume = parse_value("seed", settings["seed"], ListOf(integer(0))), others.pop("resume")
    if not seeds or len(set(seeds)) < len(seeds):
        raise UsageError(f"--seed takes different seeds, but got {seeds}")
    if isinstance(model, nn.Module):
        raise UsageError(
            "several seeds need a model's name: a module has its first weights already, and is trained in place"
        )
    config = RunConfig.from_mapping(requested(others["preset"], {**settings, "seed": seeds[0]}))
    if resume and not (resume is True and config.experiment):
        raise UsageError("to resume several seeds, give --experiment and a bare --resume")
    if others["dry_run"]:
        estimate = train(model, train_data, val_data, **others, **settings | {"seed": seeds[0]})
        return estimate | {"time": f"for each of {len(seeds)} seeds, {estimate['time']}"}
    name = config.experiment or time.strftime("%Y%m%d-%H%M%S-seed")
    runs = {seed: Run(Path(config.output).expanduser() / f"{name}-{seed}") for seed in seeds}
    for run in runs.values():
        if not (resume and run.started):
            check_free(run)
    trained = []
    for seed, run in runs.items():
        own: dict[str, Any] = settings | {"seed": seed, "experiment": f"{name}-{seed}"}
        trained.append(train(model, train_data, val_data, resume=bool(resume and run.started), **others, **own))
    return SeedRuns(trained)
