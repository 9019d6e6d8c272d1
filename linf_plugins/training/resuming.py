"""Finding the run to resume, and making sure that it goes on with what it started with."""

import os
import re
from pathlib import Path
from typing import Any

from ..data import Split
from ..runs import Run
from ..utils.errors import UsageError
from ..utils.options import as_flag, parse_settings
from ..utils.values import is_path
from .config import LoggingConfig, RunConfig, StartConfig
from .presets import FLAGS, Settings, requested

PATHS = ("data_dir", "val_data_dir", "class_map")
_OF_LOGGING = LoggingConfig.flags().keys() - {"eval_metric", "checkpoint_hist"}
_MAY_CHANGE = {
    *PATHS,
    *_OF_LOGGING,
    "dataset_download",
    "device",
    "experiment",
    "output",
    "recovery_interval",
    "workers",
}


def run_to_resume(resume: Any, preset: Any, flags: dict[str, Any]) -> Run:
    if is_path(resume) and os.fspath(resume):
        path = Path(resume).expanduser()
        if re.fullmatch(r"(model_best|checkpoint-\d+)\.pth\.tar", path.name) and Run(path.parent).started:
            raise UsageError(
                f"{path} holds weights alone; --resume the run's folder, or give it as --initial-checkpoint"
            )
        run = Run(path.parent if path.is_file() else path)
    else:
        config = RunConfig.from_mapping(requested(preset, flags))
        run = Run(Path(config.output).expanduser() / config.experiment) if config.experiment else _latest(config.output)
    if not run.started:
        raise UsageError(f"there is no run of linf's to resume in {run.folder}")
    return run


def _latest(output: str) -> Run:
    files = sorted(Path(output).expanduser().glob("*/args.yaml"), key=lambda path: path.stat().st_mtime)
    if unfinished := [run for run in (Run(file.parent) for file in files) if run.started and not run.finished]:
        return unfinished[-1]
    raise UsageError(f"there is no unfinished run to resume in {output}")


def saved_settings(run: Run, module: Any = None) -> Settings:
    return Settings.of(parse_settings(FLAGS, run.args(), str(run.folder / "args.yaml")), module)


def _agrees(name: str, value: Any, kept: Any) -> bool:
    if isinstance(value, dict):
        return value.items() <= (kept or {}).items()
    if name == "batch_size":  # it may have been cut down to fit the data
        return value >= kept
    return value == kept or value is None


def resumed_settings(run: Run, preset: Any, flags: dict[str, Any], objects: dict[str, Any]) -> Settings:
    """Those that the run started with. A flag or a preset that contradicts them is refused."""
    record = run.record()
    for name in sorted(set(record.in_python) - objects.keys()):
        if name == "model" or not run.finished:
            raise UsageError(
                f"the run was given its {name} in Python; pass it again, to linf_plugins.train(resume=...)"
            )
    settings = saved_settings(run, objects.get("model"))
    saved = settings.as_dict()
    wanted = requested(preset, flags, saved.get("relaxation"))
    for name in wanted.keys() & saved.keys() - _MAY_CHANGE:
        is_moot = (name == "dataset" and (saved["data_dir"] or record.in_python)) or (name == "lr" and saved["lr_base"])
        is_replaced = "model" in record.in_python and name in StartConfig.flags() and name not in flags
        if not (is_moot or is_replaced or _agrees(name, wanted[name], saved[name])):
            raise UsageError(
                f"{as_flag(name)} was {saved[name]} when the run started, and cannot become {wanted[name]}"
            )
    if odd := [name for name in flags if name not in saved and wanted.get(name)]:
        raise UsageError(f"the run's method, {settings.config.method}, takes no {as_flag(odd[0])}")
    return settings.changed(**{name: wanted[name] for name in wanted.keys() & _MAY_CHANGE})


def fingerprint(splits: list[Split]) -> str:
    return "-".join(split.fingerprint() for split in splits)


def check_is_the_same_data(run: Run, settings: Settings, splits: list[Split], objects: dict[str, Any]) -> None:
    """The data may have moved. A run of format version 1 has no fingerprint, so once it is finished, it may not."""
    record, saved = run.record(), run.args()
    if record.data_fingerprint:
        is_same = record.data_fingerprint == fingerprint(splits)
    else:
        is_in_place = all(saved.get(name) == getattr(settings.config, name) for name in PATHS)
        is_same = not run.finished or (is_in_place and objects.keys() <= set(record.in_python))
    if not is_same:
        raise UsageError(
            f"{run.folder} was trained and evaluated on other data; for this data, start a new --experiment"
        )
