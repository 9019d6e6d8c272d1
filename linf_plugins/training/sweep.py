"""Turn one command into the runs to train: a single run, one for each seed, or a sweep over a grid of settings.

Every run is resolved, and its folder checked, before the first one starts.
"""

import hashlib
import itertools
import math
import os
import re
import shlex
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ..runs import Run, check_unused, read_json, write_json
from ..utils.errors import UsageError
from ..utils.options import Values, as_flag, field_name, parse_settings
from ..utils.system import require_plugins
from ..utils.values import ListOf, did_you_mean, integer, is_path, keywords, parse_value, string
from .config import RunConfig
from .preparation import Inputs
from .settings import (
    CHANGEABLE_ON_RESUME,
    FLAGS,
    PATH_FLAGS,
    Preset,
    Settings,
    absolute_paths,
    preset_names,
    requested_values,
    resolve,
)

Resume = str | os.PathLike | bool | None
Grid = dict[str, list]
"""The values to try for each swept setting."""

MAX_SWEEP_RUNS = 1000
SWEEP_FILE = "sweep.json"
_MAX_NAME_LENGTH = 100
_NOT_SWEEPABLE = {
    "seed": "give several values to --seed instead",
    "output": "all its runs are written to one folder",
    "experiment": "all its runs are written to one folder",
    "device": "all its runs use the same device",
}


@dataclass(frozen=True)
class Request:
    """What the user asked for: a preset, the flags over it, and the inputs that are not settings."""

    preset: Preset
    flags: Values
    inputs: Inputs

    def with_flags(self, **flags: object) -> "Request":
        return replace(self, flags=self.flags | flags)

    def at(self, point: Values) -> "Request":
        """Return the request for one point of a grid."""
        flags = dict(self.flags)
        for key, value in point.items():
            name, _, argument = key.partition(".")
            if _accepts_keywords(name):
                flags[name] = (flags.get(name) or {}) | ({argument: value} if argument else value or {})
            elif name != "preset":
                flags[name] = value
        return replace(self, preset=point.get("preset", self.preset), flags=flags)

    def run_config(self) -> RunConfig:
        return RunConfig.from_mapping(requested_values(self.preset, self.flags))

    def location(self) -> tuple[Path, str | None]:
        """Return the output folder and the experiment's name."""
        config = self.run_config()
        return Path(config.output).expanduser(), config.experiment


@dataclass(frozen=True)
class Job:
    """One run to train.

    Attributes:
        settings: Its resolved settings.
        run: The run to continue, or None to start a new one.
        same_data_as: A run whose data it must have: itself if it is resumed, or another seed.
        resume_flags: The flags that continue the whole command, if that has several runs.
        needs_validation: Whether it will be ranked, and so must not be evaluated on a test set.
    """

    settings: Settings
    run: Run | None = None
    same_data_as: Run | None = None
    resume_flags: str | None = None
    needs_validation: bool = False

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
        check_unused(Run(Path(settings.config.output).expanduser() / (settings.config.experiment or ".unnamed")))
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
            check_unused(run)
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


@dataclass(frozen=True)
class Sweep:
    """A grid of settings, with a run for each point and seed in the folder OUTPUT/EXPERIMENT.

    Attributes:
        folder: The folder that holds `sweep.json`, the runs and the table.
        request: The settings that all runs share.
        grid: The values to try for each swept setting.
        seeds: The seeds that every point is trained with.
    """

    folder: Path
    request: Request
    grid: Grid
    seeds: list[int]

    @property
    def points(self) -> list[Values]:
        """Every combination of the grid's values. The last setting varies fastest."""
        return [dict(zip(self.grid, values, strict=True)) for values in itertools.product(*self.grid.values())]

    def plan(self, resume: Resume, dry_run: bool) -> list[Job]:
        """Return the jobs, point by point and then seed by seed."""
        resume_flags = shlex.join(["--resume", str(self.folder)])
        jobs = []
        for point, seed in itertools.product(self.points, self.seeds):
            run = Run(self.folder / _folder_name(point | {"seed": seed}))
            request = self.request.at(point).with_flags(output=str(self.folder), experiment=run.folder.name, seed=seed)
            job = _resumed_job(request, run) if resume and run.started else _new_job(request, dry_run)
            jobs.append(replace(job, resume_flags=resume_flags, needs_validation=True))
        _check_all_differ([job for job in jobs if not job.run])
        return jobs

    def save(self) -> None:
        """Record the request, so that runs that have not started get the same settings when the sweep is resumed."""
        request = self.request
        content = {
            "preset": request.preset,
            "flags": request.flags,
            "grid": self.grid,
            "seeds": self.seeds,
            "in_python": request.inputs.objects,
            "plugins": request.inputs.plugins,
        }
        self.folder.mkdir(parents=True, exist_ok=True)
        write_json(self.folder / SWEEP_FILE, content)


def find_sweep(request: Request, grid: object, seeds: object, resume: Resume, dry_run: bool) -> Sweep | None:
    """Return the sweep that a command starts or resumes, or None if the command is not a sweep."""
    if grid is None and not resume:
        return None
    output, experiment = request.location()
    folder = (
        Path(resume).expanduser() if is_path(resume) else output / (experiment or time.strftime("%Y%m%d-%H%M%S-sweep"))
    )
    is_started = (folder / SWEEP_FILE).is_file()
    if grid is None and not is_started:
        return None
    if resume and not is_started:
        raise UsageError(f"there is no sweep to resume in {folder}; give its folder to --resume, or its --experiment")
    if is_started and not resume and not dry_run:
        raise UsageError(f"{folder} holds a sweep; add --resume, or choose another --experiment")
    if not resume and not dry_run:
        check_unused(Run(folder))
    _check_model_is_named(request.inputs)

    flags = parse_settings(FLAGS, request.flags, "train")
    flags |= absolute_paths(flags)
    request = Request(_absolute_preset(request.preset) if request.preset else None, flags, request.inputs)
    sweep = Sweep(folder, request, {} if grid is None else parse_grid(grid), [])
    if seeds is not None:
        sweep = replace(sweep, seeds=_parse_seeds(seeds))
    if resume:
        sweep = _continue_sweep(sweep)
    if not sweep.seeds:
        sweep = replace(sweep, seeds=[request.run_config().seed])
    _check_sweep(sweep)
    return sweep


def _continue_sweep(given: Sweep) -> Sweep:
    """Merge a command with the saved sweep. It may add values and seeds, but must not change the other settings."""
    path = given.folder / SWEEP_FILE
    content = read_json(path)
    if not content.keys() >= {"preset", "flags", "grid", "seeds", "in_python", "plugins"}:
        raise UsageError(f"{path} is damaged, or was not written by linf")
    inputs = given.request.inputs
    require_plugins(content["plugins"], str(given.folder))
    if inputs.objects != content["in_python"]:
        raise UsageError(
            f"the sweep was given {' and '.join(content['in_python']) or 'no data'} in Python; "
            "pass the same to linf_plugins.train(resume=...)"
        )

    saved = {"preset": content["preset"], **parse_settings(FLAGS, content["flags"], str(path))}
    for name, value in {"preset": given.request.preset or saved["preset"], **given.request.flags}.items():
        if name not in CHANGEABLE_ON_RESUME and value != saved.get(name):
            raise UsageError(
                f"{as_flag(name)} was {saved.get(name, 'not given')} when {given.folder} started, "
                f"and cannot become {value}; leave it out, or start a new --experiment"
            )
    grid = parse_grid(content["grid"])
    if given.grid and given.grid.keys() != grid.keys():
        raise UsageError(f"{given.folder} is a sweep over {', '.join(grid)}; for others, start a new --experiment")

    preset = saved.pop("preset")
    plugins = tuple(dict.fromkeys([*content["plugins"], *inputs.plugins]))
    request = Request(preset, saved | given.request.flags, replace(inputs, plugins=plugins))
    grid = {key: _union(values, given.grid.get(key, [])) for key, values in grid.items()}
    seeds = _union(_parse_seeds(content["seeds"]), given.seeds)
    return Sweep(given.folder, request, grid, seeds)


def _union(first: list, second: list) -> list:
    return first + [value for value in second if value not in first]


def _check_sweep(sweep: Sweep) -> None:
    runs = math.prod(map(len, sweep.grid.values())) * len(sweep.seeds)
    if runs > MAX_SWEEP_RUNS:
        raise UsageError(f"--sweep would train {runs:,} runs, and the limit is {MAX_SWEEP_RUNS:,}; use a smaller grid")
    given = dict(sweep.request.flags)
    if sweep.request.preset:
        given["preset"] = sweep.request.preset
    for key in sweep.grid:
        name, _, argument = key.partition(".")
        is_given = argument in (given.get(name) or {}) if _accepts_keywords(name) else name in given
        if is_given:
            raise UsageError(f"{as_flag(key)} is both set and swept; remove one of the two")
    for name, count in Counter(map(_folder_name, sweep.points)).items():
        if count > 1:
            raise UsageError(f"--sweep has the point {name} twice")


def _check_all_differ(jobs: list[Job]) -> None:
    """Raise if two points resolve to the same settings, because another flag overrides the swept one."""
    names: dict[str, str | None] = {}
    for job in jobs:
        values = repr(job.settings.as_dict() | {"experiment": None})
        if values in names:
            raise UsageError(
                f"{names[values]} and {job.settings.config.experiment} would be the same run; "
                "remove the flag that overrides the swept one, or one of the values"
            )
        names[values] = job.settings.config.experiment


def parse_grid(grid: object) -> Grid:
    """Parse a mapping from settings to lists of values, or words such as `lr=0.02,0.05`.

    The key `model_kwargs.width` stands for one argument of a KEY=VALUE setting.
    """
    if isinstance(grid, Mapping):
        pairs = list(grid.items())
    else:
        words = [word.partition("=") for word in parse_value("sweep", grid, ListOf(string))]
        pairs = [(key, values.split(",") if values else []) for key, _, values in words]
    if not pairs:
        raise UsageError("--sweep needs at least one setting, such as lr=0.02,0.05")

    parsed: Grid = {}
    for key, values in pairs:
        flag, dot, argument = str(key).partition(".")
        name = field_name(flag)
        if name != "preset" and name not in FLAGS:
            raise UsageError(f"--sweep: unknown setting {key!r}{did_you_mean(name, FLAGS)}")
        if name in _NOT_SWEEPABLE:
            raise UsageError(f"a sweep cannot vary {as_flag(name)}: {_NOT_SWEEPABLE[name]}")
        if dot and not (argument and _accepts_keywords(name)):
            raise UsageError(f"--sweep: {key!r} is not a setting; a dot selects an argument, as in model-kwargs.width")
        if name + dot + argument in parsed:
            raise UsageError(f"--sweep has {key} twice")
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise UsageError(f"--sweep needs a list of values for {key}, as in lr=0.02,0.05 or {{'lr': [0.02, 0.05]}}")
        parsed[name + dot + argument] = [_parse_grid_value(name, argument, value) for value in values]
    return parsed


def _parse_grid_value(name: str, argument: str, value: object) -> object:
    if name == "preset":
        return _absolute_preset(parse_value("sweep: preset", value, string))
    if argument:
        return parse_value(f"sweep: {name}", {argument: value}, keywords)[argument]
    if isinstance(value, str) and value == "none" and FLAGS[name].default is None and name != "attacks":
        return None  # as in clip-grad=none,1
    values = parse_settings(FLAGS, {name: value}, "sweep")
    return (values | absolute_paths(values))[name]


def _accepts_keywords(name: str) -> bool:
    return name in FLAGS and FLAGS[name].metadata["parse"] is keywords


def _absolute_preset(preset: str | os.PathLike) -> str:
    name = os.fspath(preset)
    is_file = name not in preset_names() and Path(name).expanduser().is_file()
    return str(Path(name).expanduser().resolve()) if is_file else name


def describe_point(point: Values) -> str:
    """Return a point of a grid as text, such as `lr=0.02 train-eps=0.15`."""
    parts = []
    for key, value in point.items():
        name, _, argument = key.partition(".")
        if value and name in (*PATH_FLAGS, "preset"):  # with its parent, since folders are often all named alike
            value = Path(*Path(value).parts[-2:])
        parts.append(f"{argument or name.replace('_', '-')}={_format_value(value)}")
    return " ".join(parts)


def _format_value(value: object) -> str:
    if isinstance(value, dict):
        return "+".join(f"{key}={_format_value(entry)}" for key, entry in value.items())
    if isinstance(value, list):
        return "+".join(map(_format_value, value))
    if isinstance(value, float):
        return f"{value:g}"
    return "none" if value is None else str(value)


def _folder_name(point: Values) -> str:
    """Return a file name for a point. If the text has to be altered, a hash of the values keeps the name unique."""
    text = describe_point(point).replace(" ", ",")
    name = re.sub(r"[^\w.,=+-]", "_", text)[:_MAX_NAME_LENGTH]
    return name if name == text else f"{name}-{hashlib.sha256(repr(point).encode()).hexdigest()[:8]}"
