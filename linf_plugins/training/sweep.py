"""Turn one command into the runs to train: a single run, or one for each seed.

Every run is resolved, and its folder checked, before the first one starts.
"""

import os
import re
import shlex
import time
from dataclasses import dataclass, replace
from pathlib import Path

from ..runs import Run, check_free
from ..utils.errors import UsageError
from ..utils.options import Values, as_flag
from ..utils.system import require_plugins
from ..utils.values import ListOf, integer, is_path, parse_value
from .config import RunConfig
from .preparation import Inputs
from .settings import CHANGEABLE_ON_RESUME, Preset, Settings, requested_values, resolve

Resume = str | os.PathLike | bool | None


@dataclass(frozen=True)
class Request:
    """What the user asked for: a preset, the flags over it, and the inputs that are not settings."""

    preset: Preset
    flags: Values
    inputs: Inputs

    def with_flags(self, **flags: object) -> "Request":
        return replace(self, flags=self.flags | flags)

    def location(self) -> tuple[Path, str | None]:
        """Return the output folder and the experiment's name."""
        config = RunConfig.from_mapping(requested_values(self.preset, self.flags))
        return Path(config.output).expanduser(), config.experiment


@dataclass(frozen=True)
class Job:
    """One run to train.

    Attributes:
        settings: Its resolved settings.
        run: The run to continue, or None to start a new one.
        same_data_as: A run whose data it must have: itself if it is resumed, or another seed.
        resume_flags: The flags that continue the whole command, if that has several runs.
    """

    settings: Settings
    run: Run | None = None
    same_data_as: Run | None = None
    resume_flags: str | None = None

    @property
    def is_finished(self) -> bool:
        return self.run is not None and self.run.finished


def plan_run(request: Request, resume: Resume, dry_run: bool) -> Job:
    """Return the job of a command that trains one run."""
    if resume is None or resume is False:
        return _new_job(request, dry_run)
    return _resumed_job(request, _find_run(request, resume))


def _new_job(request: Request, dry_run: bool) -> Job:
    settings = resolve(request.preset, request.flags, request.inputs.model)
    if not dry_run:
        check_free(Run(Path(settings.config.output).expanduser() / (settings.config.experiment or ".unnamed")))
    return Job(settings)


def _resumed_job(request: Request, run: Run) -> Job:
    _check_inputs_given(request.inputs, run, needs_data=not run.finished)
    return Job(resolve(request.preset, request.flags, request.inputs.model, saved=run), run, same_data_as=run)


def _check_inputs_given(inputs: Inputs, run: Run, needs_data: bool) -> None:
    """Raise unless the plugins and the Python objects that a run started with have been supplied again."""
    record = run.record()
    require_plugins(record.plugins, str(run.folder))
    for name in record.in_python:
        if name not in inputs.objects and (name == "model" or needs_data):
            raise UsageError(
                f"the run was given its {name} in Python; pass it again, to linf_plugins.train(resume=...)"
            )


def _find_run(request: Request, resume: Resume) -> Run:
    """Return the run that `--resume` refers to."""
    if is_path(resume) and os.fspath(resume):
        path = Path(resume).expanduser()
        if re.fullmatch(r"(model_best|checkpoint-\d+)\.pth\.tar", path.name) and Run(path.parent).started:
            raise UsageError(
                f"{path} holds only weights; --resume the run's folder, or give it as --initial-checkpoint"
            )
        run = Run(path.parent if path.is_file() else path)
    else:
        output, experiment = request.location()
        run = Run(output / experiment) if experiment else _latest_unfinished_run(output)
    if not run.started:
        raise UsageError(f"there is no linf run to resume in {run.folder}")
    return run


def _latest_unfinished_run(output: Path) -> Run:
    for file in sorted(output.glob("*/args.yaml"), key=lambda path: path.stat().st_mtime, reverse=True):
        run = Run(file.parent)
        if run.started and not run.finished:
            return run
    raise UsageError(f"there is no unfinished run to resume in {output}")


def _parse_seeds(seeds: object) -> list[int]:
    parsed = parse_value("seed", seeds, ListOf(integer(0)))
    if not parsed or len(set(parsed)) < len(parsed):
        raise UsageError(f"--seed expects distinct seeds, but got {parsed}")
    return parsed


def _check_model_is_named(inputs: Inputs) -> None:
    if inputs.model is not None:
        raise UsageError(
            "several runs need a model's name, because a module is already initialised and trains in place"
        )


def plan_seeds(request: Request, seeds: object, resume: Resume, dry_run: bool) -> list[Job]:
    """Return a job for each seed, in the folders EXPERIMENT-SEED.

    With `resume`, runs that have started continue, and the other seeds start with those runs' saved settings.
    """
    numbers = _parse_seeds(seeds)
    _check_model_is_named(request.inputs)
    output, experiment = request.location()
    if resume and not (resume is True and experiment):
        raise UsageError("to resume several seeds, give --experiment and a bare --resume")
    name = experiment or time.strftime("%Y%m%d-%H%M%S-seed")
    started = _started_seeds(output / name) if resume else []

    jobs = []
    for seed in numbers:
        run = Run(output / f"{name}-{seed}")
        own = request.with_flags(seed=seed, experiment=f"{name}-{seed}")
        if run in started:
            jobs.append(_resumed_job(own, run))
        elif started:
            check_free(run)
            _check_inputs_given(request.inputs, started[0], needs_data=True)
            settings = resolve(own.preset, own.flags, saved=started[0], new_seed=True)
            jobs.append(Job(settings, same_data_as=started[0]))
        else:
            jobs.append(_new_job(own, dry_run))
    _check_differ_only_in_seed(jobs)
    words = ["--resume", "--output", str(output), "--experiment", name, "--seed", *map(str, numbers)]
    return [replace(job, resume_flags=shlex.join(words)) for job in jobs]


def _started_seeds(experiment: Path) -> list[Run]:
    """Return the runs EXPERIMENT-SEED that exist."""
    pattern = re.compile(re.escape(experiment.name) + r"-\d+")
    runs = [Run(folder) for folder in sorted(experiment.parent.glob("*")) if pattern.fullmatch(folder.name)]
    return [run for run in runs if run.started]


def _check_differ_only_in_seed(jobs: list[Job]) -> None:
    """Raise if runs that were started separately would be averaged although their settings differ."""
    first, *others = (job.settings.as_dict() for job in jobs)
    for values in others:
        for name in sorted(first.keys() - CHANGEABLE_ON_RESUME - {"seed"}):
            if values.get(name) != first[name]:
                raise UsageError(
                    f"{first['experiment']} and {values['experiment']} are not seeds of one experiment: "
                    f"{as_flag(name)} is {first[name]} and {values.get(name)}; resume each by its folder"
                )
