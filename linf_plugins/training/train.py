"""`train`: from a user's request to finished run folders and their results."""

import copy
import os
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Unpack, overload

import torch
from torch import distributed, nn

from ..data import Shard, Split, with_data
from ..evaluation import EvalConfig, Evaluation, Results
from ..loading import LoadedModel, Model, is_factory, open_model
from ..models.creation import architecture_of
from ..models.description import set_description
from ..report import write_model_card, write_run_page
from ..runs import FORMAT_VERSION, Record, Run, claim, lock_run
from ..runs.run import source_digest
from ..runs.saved_model import config_description, write_model
from ..utils.errors import UsageError
from ..utils.keywords import TrainSettings
from ..utils.modules import device_of, on_device, preserve_requires_grad
from ..utils.options import Values
from ..utils.system import import_plugins, silence_progress
from ..utils.values import ListOf, is_path, parse_value, string
from .advice import advise, training_accuracy
from .config import TrainConfig
from .distributed import processes
from .dry_run import describe_run
from .dry_run import dry_run as time_run
from .logging import Callback, Logger
from .preparation import Inputs, fingerprint, prepare
from .results import SeedRuns, SweepRuns, TrainedRun
from .settings import PATH_FLAGS, Preset
from .sweep import Job, Request, Resume, Sweep, find_sweep, plan_run, plan_seeds
from .trainer import Trainer

_MIN_PERMUTATION_GAP = 25
"""The percentage points by which training accuracy must exceed validation accuracy before the labels are suspected."""


class _Keywords(TrainSettings, total=False):
    """The keywords of `train` that do not affect its return type."""

    preset: Preset
    resume: Resume
    callback: Callback | None
    plugins: Sequence[str]
    quiet: bool
    command: str


@overload
def train(
    model: Model | None = None,
    train_data: object = None,
    val_data: object = None,
    *,
    seed: int | None = None,
    sweep: None = None,
    dry_run: Literal[False] = False,
    **settings: Unpack[_Keywords],
) -> TrainedRun: ...


@overload
def train(
    model: Model | None = None,
    train_data: object = None,
    val_data: object = None,
    *,
    seed: Sequence[int],
    sweep: None = None,
    dry_run: Literal[False] = False,
    **settings: Unpack[_Keywords],
) -> SeedRuns: ...


@overload
def train(
    model: Model | None = None,
    train_data: object = None,
    val_data: object = None,
    *,
    seed: int | Sequence[int] | None = None,
    sweep: Mapping[str, Sequence[object]],
    dry_run: Literal[False] = False,
    **settings: Unpack[_Keywords],
) -> SweepRuns: ...


@overload
def train(
    model: Model | None = None,
    train_data: object = None,
    val_data: object = None,
    *,
    seed: int | Sequence[int] | None = None,
    sweep: Mapping[str, Sequence[object]] | None = None,
    dry_run: Literal[True],
    **settings: Unpack[_Keywords],
) -> Values: ...


def train(
    model: Model | None = None,
    train_data: object = None,
    val_data: object = None,
    *,
    preset: Preset = None,
    resume: Resume = False,
    seed: int | Sequence[int] | None = None,
    sweep: Mapping[str, Sequence[object]] | None = None,
    callback: Callback | None = None,
    plugins: Sequence[str] = (),
    quiet: bool = False,
    command: str = "linf_plugins.train(...)",
    dry_run: bool = False,
    **settings: Unpack[TrainSettings],
) -> TrainedRun | SeedRuns | SweepRuns | Values:
    """Train a model, evaluate it and write a run folder, as `linf train` does.

    A model that `certify` supports is trained for certificates. Any other is trained as timm would train it, with an
    additional adversarial loss if `adversary` is given. The call reseeds Python's, NumPy's and torch's generators.

    Args:
        model: A timm name, a run folder to fine-tune, or an `nn.Module`, which is trained in place. A timm model gets
            its own normalisation. Any other module must accept inputs in [0, 1], unless `mean` and `std` are given.
        train_data: A path, a pair of arrays, a `DataFrame`, a `Dataset` or a `DataLoader`, not normalised. Defaults to
            the preset's data, or else the packaged sample.
        val_data: The data to evaluate on, in the same forms. Defaults to the path's own validation or test split, or
            else a tenth of the training data.
        preset: A preset's name, or a YAML file of flags.
        resume: The folder of a run or a sweep to continue. True means `output`/`experiment`, or else the last
            unfinished run. A module or data that the run was given as objects must be passed again.
        seed: The random seed, or a list of seeds to train one run for each. Defaults to the preset's, or else 42.
        sweep: The values to try for each setting, such as `{"lr": [0.02, 0.05], "model_kwargs.width": [64, 128]}`.
            Every combination is trained with every seed, and ranked on validation data.
        callback: A function that the first process calls with each epoch's row of `summary.csv`. If it raises an
            exception, the run stops and can be resumed.
        plugins: The names of modules to import first. The run records them, as it does with `--plugin`.
        quiet: Print no progress. Files, trackers and the callback are not affected.
        command: The command that the run folder records as its origin.
        dry_run: Only time a few steps, and write nothing.
        **settings: Any other flag of `linf train`, such as `eps=8 / 255`, `epochs=8` or `adversary="pyramid"`.

    Returns:
        A `TrainedRun`. With a list of seeds, a `SeedRuns`, and with a sweep, a `SweepRuns`. With `dry_run`, a dict that
        describes the `model`, `data`, `schedule` and `time`, and holds the estimated `seconds` and the `settings`.

    Examples:
        >>> rows = torch.rand(256, 4)
        >>> net = Sequential(Distance(4, 32), MeanShift(32), DistanceHead(32, 2))
        >>> run = linf_plugins.train(net, (rows, rows[:, 0] > 0.5), eps=0.05, epochs=2)
        >>> run.model is net, run.results["eps"]
        (True, 0.05)
    """
    if callback is not None and not callable(callback):
        raise UsageError(f"callback must be a function, but is a {type(callback).__name__}")
    plugin_names = tuple(parse_value("plugins", plugins, ListOf(string)))
    import_plugins(plugin_names)
    model = copy.deepcopy(model) if dry_run else model  # a dry run trains for a few steps
    request = _create_request(model, train_data, val_data, preset, dict(settings), plugin_names)

    has_several_seeds = isinstance(seed, Iterable) and not isinstance(seed, str)
    grid = find_sweep(request, sweep, seed, resume, dry_run)
    if grid:
        request = grid.request
        jobs = grid.plan(resume, dry_run)
    elif has_several_seeds:
        jobs = plan_seeds(request, seed, resume, dry_run)
    else:
        jobs = [plan_run(request if seed is None else request.with_flags(seed=seed), resume, dry_run)]

    with processes(jobs[0].settings.config.device) as (device, shard), silence_progress() if quiet else nullcontext():
        runner = _Runner(request, device, shard, command, callback)
        if grid:
            runner.check(jobs[:: len(grid.seeds)])
        if dry_run:
            return runner.estimate(jobs)
        if grid:
            return runner.run_sweep(grid, jobs)
        runs = [runner.run(job) for job in jobs]
    return SeedRuns(runs) if has_several_seeds else runs[0]


def _create_request(
    model: Model | None, train_data: object, val_data: object, preset: Preset, flags: Values, plugins: tuple[str, ...]
) -> Request:
    """Sort `train`'s arguments: names and paths become flags, and anything else stays an object."""
    if model is not None and (is_factory(model) or not (is_path(model) or isinstance(model, nn.Module))):
        raise UsageError(f"a model to train is a timm name, a run folder or an nn.Module, not {model!r:.60}")
    flags = with_data(flags, train_data)
    if is_path(model):
        flags["model"] = os.fspath(model)
    if is_path(val_data):
        flags["val_data_dir"] = os.fspath(val_data)
    inputs = Inputs(
        model if isinstance(model, nn.Module) else None,
        None if is_path(train_data) else train_data,
        None if is_path(val_data) else val_data,
        plugins,
    )
    # Data that is given as objects replaces the preset's.
    if inputs.train_data is not None:
        flags = {"dataset": None, "data_dir": None, **flags}
    if inputs.val_data is not None:
        flags = {"holdout": 0, **flags}
    return Request(preset, flags, inputs)


@dataclass(frozen=True)
class _Runner:
    """Runs the jobs of one command. They share one process group."""

    request: Request
    device: torch.device
    shard: Shard
    command: str
    callback: Callback | None

    @property
    def is_main(self) -> bool:
        """Whether this is the process that writes the run folder."""
        return self.shard.rank == 0

    def estimate(self, jobs: list[Job]) -> Values:
        """Describe and time the first job that has work left."""
        unfinished = [job for job in jobs if not job.is_finished]
        if not unfinished:
            raise UsageError("there is nothing left to train, so there is nothing for --dry-run to time")
        trainer, _ = self._build_trainer(unfinished[0])
        estimate = time_run(trainer)
        if len(jobs) > 1:
            estimate["time"] = f"{len(unfinished)} runs, of which the first takes {estimate['time']}"
        return estimate

    def check(self, jobs: list[Job]) -> None:
        """Raise now if any of the jobs does not suit its data or its model, rather than after hours of training."""
        for job in jobs:
            if not job.run:
                self._build_trainer(job)

    def run_sweep(self, sweep: Sweep, jobs: list[Job]) -> SweepRuns:
        """Train the jobs of a sweep, and write its table. A point is dropped if any of its seeds diverges."""
        if self.shard.world_size > 1:
            distributed.barrier()  # every process has planned its jobs from the folder as it was
        if self.is_main:
            sweep.save()
        logger = Logger()
        seeds = len(sweep.seeds)
        outcomes: list[SeedRuns | None] = []
        for start in range(0, len(jobs), seeds):
            logger.say(f"Sweep: point {start // seeds + 1} of {len(jobs) // seeds}")
            try:
                outcomes.append(SeedRuns([self.run(job) for job in jobs[start : start + seeds]]))
            except FloatingPointError as error:
                logger.say(f"This point has diverged: {error}")
                outcomes.append(None)
        ranked = SweepRuns.rank(sweep, outcomes)
        if self.is_main:
            ranked.table.write(sweep.folder)
        return ranked

    def run(self, job: Job) -> TrainedRun:
        """Finish a job. A module is returned to the device that it came from, and any other model to the CPU."""
        module = self.request.inputs.model
        home = torch.device("cpu") if module is None else device_of(module)
        with ExitStack() as stack:
            if module is not None:
                stack.enter_context(on_device(module, self.device))
                stack.enter_context(preserve_requires_grad(module))
            trained = self._reopen(job, job.run) if job.run and job.is_finished else self._train(job)
        trained.model.to(home)
        return trained

    def _train(self, job: Job) -> TrainedRun:
        with ExitStack() as stack:
            if job.run and self.is_main:
                stack.enter_context(lock_run(job.run))
            trainer, record = self._build_trainer(job)
            run = job.run or self._claim_folder(trainer, stack)
            recorded = trainer.settings.as_dict() | {"experiment": job.settings.config.experiment or run.folder.name}
            if self.is_main:
                run.write_args(recorded, record)
                if not job.run:
                    run.write_command(self.command)

            logger = Logger(callback=self.callback)
            stack.enter_context(logger.tracking(recorded, run.folder, trainer.progress.step))
            for name, line in {"run": str(run.folder), **describe_run(trainer)}.items():
                logger.say(f"{name.title()}: {line}")
            # A module is trained in place, so the caller keeps it even if the run is stopped.
            for model in (trainer.loaded.model, trainer.stepper.task.averaged_model()):
                set_description(model, trainer.loaded.description)
            try:
                final = trainer.fit(run, logger)
                return self._save_and_evaluate(final, trainer, run, recorded, logger)
            except KeyboardInterrupt:
                flags = job.resume_flags or shlex.join(["--resume", str(run.folder)])
                plugins = "".join(f" --plugin {name}" for name in trainer.loaded.description.plugins or ())
                logger.say(f"Stopped. To continue: linf train {flags}{plugins}")
                raise

    def _build_trainer(self, job: Job) -> tuple[Trainer, Record]:
        """Return the trainer of a job, and the record for its `args.yaml`. It writes nothing."""
        inputs = self.request.inputs
        if job.same_data_as:
            self._check_same_code_and_processes(job.same_data_as)
        checkpoint = job.run.checkpoint() if job.run else None
        resumed_from = job.run.checkpoint_path if job.run and checkpoint else None
        prepared = prepare(job.settings, inputs, self.device, self.shard, resumed_from, job.needs_validation)
        if job.same_data_as:
            # Earlier releases hashed the data after aligning its classes with the model's.
            aligned = fingerprint([prepared.train, prepared.held_out])
            self._check_same_data(job.same_data_as, prepared.settings.config, [prepared.fingerprint, aligned])
        trainer = Trainer(prepared.settings, prepared.loaded, prepared.train, prepared.held_out, self.shard, checkpoint)
        if job.run:
            return trainer, job.run.record()
        return trainer, Record(
            in_python=inputs.objects,
            data_fingerprint=prepared.fingerprint,
            plugins=prepared.loaded.description.plugins or (),
            requested=prepared.settings.adjusted_requests(),
            plugin_digests=_plugin_digests(config_description(trainer.saved_config).plugins),
            processes=self.shard.world_size,
            objects_digest=inputs.digest(prepared.train),
        )

    def _check_same_code_and_processes(self, run: Run) -> None:
        """Raise if continuing a run, or adding a seed to it, would mix two experiments."""
        record = run.record()
        if record.processes not in (None, self.shard.world_size):
            raise UsageError(
                f"{run.folder} was trained with {record.processes} process(es), not {self.shard.world_size}, so the "
                "global batch would change; resume it with the same number of processes, or start a new --experiment"
            )
        for name, digest in _plugin_digests(record.plugin_digests).items():
            if digest != record.plugin_digests[name]:
                raise UsageError(
                    f"the source of the plugin {name} has changed since {run.folder} started; restore it, or start a "
                    f"new --experiment. If the change cannot affect training, delete {name} from plugin_digests in "
                    f"{run.folder / 'args.yaml'}"
                )

    def _check_same_data(self, run: Run, config: TrainConfig, fingerprints: list[str]) -> None:
        """Raise if the data is not the run's. It may have moved, unless the run is finished and has no fingerprint."""
        record = run.record()
        if record.data_fingerprint:
            is_same = record.data_fingerprint in fingerprints
        else:  # format version 1
            saved = run.args()
            is_in_place = all(saved.get(name) == getattr(config, name) for name in PATH_FLAGS)
            is_same = not run.finished or (is_in_place and set(self.request.inputs.objects) <= set(record.in_python))
        if not is_same:
            raise UsageError(
                f"{run.folder} was trained and evaluated on other data; for this data, start a new --experiment"
            )

    def _claim_folder(self, trainer: Trainer, stack: ExitStack) -> Run:
        """Create and lock a new run's folder in the main process, and send its path to the others."""
        config = trainer.settings.config
        folders = [Path()]
        if self.shard.world_size > 1:
            distributed.barrier()  # every process has found the folder free, and its part of the data valid
        if self.is_main:
            name = architecture_of(config.model) if config.model else trainer.loaded.name
            folders = [stack.enter_context(claim(Path(config.output).expanduser(), config.experiment, name)).folder]
        if self.shard.world_size > 1:
            distributed.broadcast_object_list(folders)
        return Run(folders[0])

    def _load_saved_model(self, run: Run) -> LoadedModel:
        """Load a run's model as `linf eval` would. A module that the user passed receives the weights in place."""
        module = self.request.inputs.model
        loaded = open_model(run.model_path) if module is None else open_model(module, checkpoint=run.model_path)
        loaded.model.to(self.device).eval()
        return replace(loaded, name=str(run.folder), run=run)

    def _save_and_evaluate(
        self, final: nn.Module, trainer: Trainer, run: Run, recorded: Values, logger: Logger
    ) -> TrainedRun:
        config = trainer.settings.config
        if self.is_main:
            run.write_summary(trainer.progress.history)
            write_model(run.folder, final, trainer.loaded.description)
            saved = self._load_saved_model(run)
        else:  # another machine may not see the folder
            trainer.loaded.model.eval().load_state_dict(final.state_dict())
            saved = replace(trainer.loaded, name=str(run.folder))

        eval_config = replace(trainer.eval_config, check_class_order=False)
        evaluation = Evaluation.bind(saved, trainer.held_out, eval_config, trainer.shard)
        if config.check_class_order:
            _check_class_order(evaluation, trainer.train_split, config.eps, run)
        results = Results(evaluation.results(config.eps))
        if config.adversary != "none":
            results["train_clean"] = training_accuracy(saved, trainer.train_split, eval_config)
            advice = advise(trainer.settings, results["train_clean"], results["clean"])
            if advice:
                results["advice"] = advice
                logger.say(advice)
        results = Results(format_version=FORMAT_VERSION, **results | {"settings": recorded})
        scores = {f"final/{key}": value for key, value in results.items() if isinstance(value, int | float)}
        logger.track(scores, trainer.steps)

        if self.is_main:
            write_model_card(run.folder, results)
            run.write_results(results)
            results = Results(run.results())
            write_run_page(run, saved, evaluation)
        evaluation.discard_journal()
        return TrainedRun(saved.on_pixels, results, run.folder)

    def _reopen(self, job: Job, run: Run) -> TrainedRun:
        """Return a run that has already finished. Nothing is written, except its report if that is missing."""
        config = job.settings.config
        inputs = self.request.inputs
        held_out = None
        if set(inputs.objects) - {"model"} or any(self.request.flags.get(name) for name in (*PATH_FLAGS, "dataset")):
            train, held_out = inputs.open_splits(config, run.model_path)
            self._check_same_data(run, config, [fingerprint([train, held_out])])
        saved = self._load_saved_model(run)
        if self.is_main and not (run.folder / "report.html").exists():
            has_data = held_out is not None or not (set(run.record().in_python) - {"model"} or run.imported)
            eval_config = EvalConfig(attacks=config.attacks, check_class_order=False)
            evaluation = Evaluation.bind(saved, held_out, eval_config) if has_data else None
            write_run_page(run, saved, evaluation)
        return TrainedRun(saved.on_pixels, Results(run.results()), run.folder)


def _plugin_digests(names: Iterable[str]) -> dict[str, str]:
    """Return the digest of each of these plugins that is imported."""
    return {name: source_digest(sys.modules[name]) for name in names if name in sys.modules}


def _check_class_order(evaluation: Evaluation, train: Split, eps: float | None, run: Run) -> None:
    """Raise if the validation labels appear to be permuted. Do not raise if training accuracy is similarly low."""
    outcomes = evaluation.outcomes(eps)
    if outcomes is None:
        return
    try:
        evaluation.with_settings(check_class_order=True).check_class_order(outcomes.labels, outcomes.predictions)
    except UsageError as error:
        gap = training_accuracy(evaluation.loaded, train, evaluation.config) - evaluation.results(eps)["clean"]
        if gap >= _MIN_PERMUTATION_GAP:
            raise UsageError(f"{error}, with --resume {run.folder}. The weights are in {run.model_path}") from None
