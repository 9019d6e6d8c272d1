"""`train`."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from .. import training
from ..data.config import taking_pixels
from ..data.in_python import as_split
from ..errors import UsageError
from ..evaluation import Protocol, Subject, Suite, load_subject
from ..runs import FORMAT_VERSION, Run, write_text
from ..runs.record import is_stand_in, stand_in
from ..training.inputs import Given
from ..training.job import Finished, settings_of
from ..training.presets import typed_by_user
from ..training.processes import choose_device
from .subjects import Model, is_path, sample_of, with_data_dir


@dataclass(frozen=True)
class TrainedRun:
    """What `train` returns.

    Args:
        model: The trained network, in evaluation mode and taking [0, 1]. A timm model is behind its normalisation.
        results: The content of `results.json`.
        folder: The run folder.

    Example:
        >>> rows = torch.rand(64, 4)
        >>> run = linf_plugins.train("linf_dist_tiny", (rows, rows[:, 0] > 0.5), epochs=1, model_kwargs={"width": 8})
        >>> run.model(rows).shape, "certified" in run.results, (run.folder / "report.html").exists()
        (torch.Size([64, 2]), True, True)
    """

    model: nn.Module
    results: dict[str, Any]
    folder: Path


def _model_flags(model: Model | None) -> dict[str, Any]:
    if model is None or isinstance(model, nn.Module):
        return {}
    if not is_path(model):
        raise UsageError(f"a model is a timm name, a run folder or an nn.Module, not a {type(model).__name__}")
    folder = Path(model).expanduser()
    is_saved = (folder / "config.json").is_file()
    return {"model": f"local-dir:{folder}", "pretrained": True} if is_saved else {"model": os.fspath(model)}


def _run_to_resume(resume: Any, flags: dict[str, Any], preset: Any, module: nn.Module | None) -> Run:
    if is_path(resume) and os.fspath(resume):
        path = Path(resume).expanduser()
        if re.fullmatch(r"(model_best|checkpoint-\d+)\.pth\.tar", path.name) and Run(path.parent).started:
            raise UsageError(
                f"{path} holds weights alone; --resume the run's folder, or give it as --initial-checkpoint"
            )
        return Run(path.parent if path.is_file() else path)
    settings = training.resolve(preset, flags, module)
    output = Path(settings.output).expanduser()
    if settings.experiment:
        return Run(output / settings.experiment)
    runs = [Run(path.parent) for path in sorted(output.glob("*/args.yaml"), key=lambda path: path.stat().st_mtime)]
    unfinished = [run for run in runs if run.started and not run.finished]
    if not unfinished:
        raise UsageError(f"there is no unfinished run to resume in {output}")
    return unfinished[-1]


def _given(module: nn.Module | None, train_data: Any, val_data: Any, domain: Any, callback: Any) -> Given:
    if callback is not None and not callable(callback):
        raise UsageError(f"callback must be a function, but is a {type(callback).__name__}")
    train, held_out = (
        None if data is None or is_path(data) else as_split(data, domain) for data in (train_data, val_data)
    )
    return Given(module, train, held_out, callback)


def _reopened(run: Finished, given: Given, device: str | None) -> Subject:
    """A run that had finished before this call."""
    if given.model is None:
        return load_subject(str(run.folder), choose_device(device))
    weights = str(run.folder / "model.safetensors")
    subject = load_subject(given.model, choose_device(device), weights)
    return Subject(str(run.folder), subject.model, subject.config, run, run.record())


def _write_report(run: Finished, subject: Subject, given: Given) -> None:
    from .. import report

    held_out = given.held_out if run.held_out is None else run.held_out
    record = subject.record
    is_out_of_reach = is_stand_in(record.dataset) or is_stand_in(record.val_data_dir) or not subject.knows_its_images
    if held_out is None and (is_out_of_reach or (run.imported and not (record.data_dir or record.dataset))):
        sample = None
    else:
        sample = sample_of(subject, Suite(Protocol(), given=held_out, masks_logits=False))
    write_text(run.folder / "report.html", report.run_page(run, subject, sample))


def train(
    model: Model | None = None,
    train_data: Any = None,
    val_data: Any = None,
    *,
    preset: str | os.PathLike | None = None,
    resume: str | os.PathLike | bool = False,
    callback: Callable[[dict[str, float]], object] | None = None,
    command: str = "linf_plugins.train(...)",
    **settings: Any,
) -> TrainedRun:
    """Train a model, evaluate it and write a run folder, as `linf train` does.

    A model that can be proved is trained for certificates. Any other is trained as timm would, with a second,
    adversarial branch if `adversary` is given. It reseeds Python's, NumPy's and torch's generators.

    Args:
        model: A timm name, a run folder to start from, or an `nn.Module`, which is trained in place. A timm model gets
            its own normalisation. Any other module must take [0, 1], unless `mean` and `std` are given.
        train_data: A path, a `Dataset` or a pair of arrays, not normalised. By default the packaged sample.
        val_data: The same, for evaluation. By default a path's own split, or else a tenth of the training data.
        preset: A preset's name, or a YAML file of flags.
        resume: A run folder to go on with, or True for `output`/`experiment` or else the last unfinished run. A
            module or data that the run was given must be given again.
        callback: Called with each epoch's row of `summary.csv`, in the first process. The epoch has been saved by then,
            so a run that it stops with an exception can be resumed.
        command: What the run folder says it was made by.
        **settings: Any flag of `linf train`, such as `eps=8 / 255`, `epochs=8` or `adversary="pyramid"`.

    Example:
        >>> rows = torch.rand(256, 4)
        >>> net = Sequential(Distance(4, 32), MeanShift(32), DistanceHead(32, 2))
        >>> run = linf_plugins.train(net, (rows, rows[:, 0] > 0.5), eps=0.05, epochs=2)
        >>> run.model is net, run.results["eps"]
        (True, 0.05)
    """
    module = model if isinstance(model, nn.Module) else None
    flags = _model_flags(model) | with_data_dir(settings, train_data)
    if train_data is not None and not is_path(train_data):
        flags |= {"dataset": stand_in(train_data), "data_dir": None}
    if val_data is not None:
        flags["val_data_dir"] = val_data if is_path(val_data) else stand_in(val_data)
    if resume is False or resume is None:
        chosen = training.resolve(preset, flags, module)
        given = _given(module, train_data, val_data, chosen.domain, callback)
        run = training.train(chosen, command, given, typed_by_user(preset, flags))
    else:
        folder = _run_to_resume(resume, flags, preset, module)
        given = _given(module, train_data, val_data, settings_of(folder).domain if folder.started else None, callback)
        run = training.resume(folder, flags, given)
    subject = run.subject or _reopened(run, given, flags.get("device"))
    if run.is_first_process and not (run.folder / "report.html").exists():
        _write_report(run, subject, given)
    results = {"format_version": FORMAT_VERSION, **run.scores} if run.scores else run.results()
    return TrainedRun(taking_pixels(subject.bare, subject.config).eval(), results, run.folder)
