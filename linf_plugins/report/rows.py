"""Which models share a row of a table or a curve of a figure, and what each row is called."""

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from ..data import training_fingerprint
from ..evaluation import Evaluation
from ..loading import LoadedModel, saved_path
from ..runs.saved_model import read_config
from ..utils.errors import UsageError
from ..utils.options import COMPONENT_FLAGS, Options, flag
from ..utils.values import as_list, boolean, string

MAX_SETTINGS_IN_NAME = 3

_IRRELEVANT_SETTINGS = re.compile(
    r"experiment|output|device|workers|dataset_download|attacks|validation_batch_size|(recovery|val)_interval"
    r"|log_.*|wandb_.*|eval_metric|checkpoint_hist|check_class_order|quiet"
)
"""Settings that have no effect on the trained weights."""
_SEED_SUFFIX = re.compile(r"([-_. ]s|[-_., ]?seed)?[-_. =]*\d*$")
_TIMESTAMP = re.compile(r"\d{8}-\d{6}")


def _parse_labels(value: object) -> list[str]:
    """Return a list of labels. A string is one label, even if it contains spaces."""
    return [string(label) for label in as_list(value)]


_parse_labels.nargs = "+"  # type: ignore[attr-defined]


@dataclass(frozen=True)
class RowConfig(Options):
    """The settings that `compare` and `plot` share for grouping and naming models."""

    group_seeds: bool = flag(False, boolean, "average the runs that differ only in their seed")
    labels: list[str] | None = flag(None, _parse_labels, "a name for each row or curve, in order")


@dataclass(frozen=True)
class Group:
    """The models of one row."""

    members: list[int]
    """Indices into the list of models."""
    name: str
    label: str
    """The name as it is printed, followed by the differing settings if there are only a few."""
    settings: dict[str, str]
    """The row's values of the training settings that differ between rows."""


@dataclass(frozen=True)
class _Experiment:
    """Everything except the seed that determined a run's weights."""

    settings: dict[str, object]
    architecture: str
    data: str


def _experiment(loaded: LoadedModel) -> _Experiment | None:
    """Return None unless the weights are the final ones of a run that was trained with this package."""
    run = loaded.run
    if not run or not run.started or run.imported or loaded.files:
        return None
    settings = {key: value for key, value in run.args().items() if not _IRRELEVANT_SETTINGS.fullmatch(key)}
    del settings["seed"]
    # The settings do not describe a module or a dataset that was passed to `train` as an object.
    shapes = [(name, tuple(parameter.shape)) for name, parameter in loaded.model.named_parameters()]
    config = read_config(run.folder)
    architecture = f"{config.get('architecture')} {sorted(config.get('model_args', {}).items())} {shapes}"
    record = run.record()
    if record.processes:
        settings["processes"] = record.processes
    if record.plugin_digests:
        settings["plugin_source"] = [digest for _, digest in sorted(record.plugin_digests.items())]
    is_unknown_data = bool(set(record.in_python) - {"model"})
    fingerprints = [
        record.data_fingerprint,
        record.objects_digest,
        training_fingerprint(loaded.description.training_data),
    ]
    data = str(run.folder.resolve()) if is_unknown_data and not record.data_fingerprint else str(fingerprints)
    return _Experiment(settings, architecture, data)


def _group_by_seed(models: Sequence[LoadedModel], experiments: Sequence[_Experiment | None]) -> list[list[int]]:
    groups: dict[int, list[int]] = {}
    seen: dict[tuple[int, int], str] = {}
    for index, (loaded, experiment) in enumerate(zip(models, experiments, strict=True)):
        first = index
        if experiment and loaded.run:
            first = experiments.index(experiment)
            key = (first, loaded.run.args()["seed"])
            if key in seen:
                raise UsageError(
                    f"{seen[key]} and {loaded.name} have the same settings and the same seed; give only one of them"
                )
            seen[key] = loaded.name
        groups.setdefault(first, []).append(index)
    if len(groups) == len(models):
        warnings.warn("--group-seeds found no two runs that differ only in their seed", stacklevel=1)
    return list(groups.values())


def _format_setting(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(_format_setting, value))
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, str):
        return Path(value).name if Path(value).is_absolute() else value  # tables are shared, and paths are private
    return str(value).lower()


def _flatten_settings(loaded: LoadedModel, experiment: _Experiment) -> dict[str, object]:
    """Return the settings with a key for each entry of a mapping, and for each argument of the architecture."""
    settings: dict[str, object] = {}
    for key, value in experiment.settings.items():
        if key == "model_kwargs":
            continue
        if isinstance(value, dict):
            settings |= {f"{key}.{name}": entry for name, entry in value.items()}
        elif not key.endswith("_kwargs"):
            settings[key] = value
    config = read_config(loaded.run.folder) if loaded.run else {}
    settings["model"] = settings.get("model") or config.get("architecture")
    for name, value in config.get("model_args", {}).items():
        if name not in (*experiment.settings, "mean", "std"):
            settings[f"model_kwargs.{name}"] = value
    return settings


def _differing_settings(
    models: Sequence[LoadedModel], experiments: Sequence[_Experiment | None]
) -> list[dict[str, str]]:
    """Return, for each model, its values of the settings that differ between the runs."""
    known = {index: experiment for index, experiment in enumerate(experiments) if experiment}
    settings = {index: _flatten_settings(models[index], experiment) for index, experiment in known.items()}
    keys = dict.fromkeys([*COMPONENT_FLAGS, *(key for values in settings.values() for key in values)])
    differing: list[dict[str, str]] = [{} for _ in models]
    for key in keys:
        # A missing keyword argument has its default value. Any other missing setting does not apply to that run.
        values = {index: own.get(key, "default") for index, own in settings.items() if key in own or "." in key}
        if len(set(map(repr, values.values()))) > 1:
            for index, value in values.items():
                differing[index][key.removeprefix("model_kwargs.")] = _format_setting(value)
    datasets = list(dict.fromkeys(experiment.data for experiment in known.values()))
    if len(datasets) > 1 and not any(differing):
        for index, experiment in known.items():
            differing[index]["data"] = f"#{datasets.index(experiment.data) + 1}"
    return differing


def _distinguishing_keys(settings: Sequence[dict[str, str]]) -> list[str]:
    """Return each setting, in order, that separates rows which the earlier settings do not."""
    keys: list[str] = []
    distinct = 1
    for key in dict.fromkeys(key for values in settings for key in values):
        count = len({tuple(values.get(each) for each in (*keys, key)) for values in settings if values})
        if count > distinct:
            keys.append(key)
            distinct = count
    return keys


def short_name(loaded: LoadedModel, parts: int = 1) -> str:
    """Return the model's name, reduced to its last `parts` components if it is a path."""
    path = loaded.run.folder if loaded.run else saved_path(loaded.name)
    return "/".join(path.resolve().parts[1:][-parts:]) if path else loaded.name


def _common_name(models: Sequence[LoadedModel], parts: int = 1) -> str:
    """Return the name of a single model, or the start that the names of several seeds share."""
    names = [short_name(loaded, parts) for loaded in models]
    if len(names) == 1:
        return names[0]
    prefix = os.path.commonprefix(names)  # noqa: RUF071  a comparison by characters is intended
    return _SEED_SUFFIX.sub("", prefix).rstrip("/")


def _default_name(models: Sequence[LoadedModel], description: str, is_ambiguous: bool) -> str:
    """Return the name of the row's folders, or `description` if that name is generated or ambiguous."""
    name = _common_name(models)
    has_letters = any(character.isalpha() for character in name)
    is_generated = bool(_TIMESTAMP.match(name)) or (len(models) > 1 and not has_letters)
    if description and (is_generated or is_ambiguous):
        return description
    run = models[0].run
    if is_generated and run and len(models) > 1:
        return run.args()["model"] or short_name(models[0])
    return _common_name(models, parts=2) if is_ambiguous else name


def _default_names(rows: Sequence[Sequence[LoadedModel]], settings: Sequence[dict[str, str]]) -> list[str]:
    keys = _distinguishing_keys(settings)
    descriptions = [", ".join(f"{key}={values[key]}" for key in keys if key in values) for values in settings]
    folders = [_common_name(models) for models in rows]
    names = []
    for models, description, folder in zip(rows, descriptions, folders, strict=True):
        unique_description = description if descriptions.count(description) == 1 else ""
        names.append(_default_name(models, unique_description, is_ambiguous=folders.count(folder) > 1))
    return [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]


def _with_settings(name: str, settings: dict[str, str]) -> str:
    missing = [f"{key}={value}" for key, value in settings.items() if f"{key}=" not in name.replace("-", "_")]
    return f"{name} ({', '.join(missing)})" if missing else name


def group_models(models: Sequence[LoadedModel], config: RowConfig) -> list[Group]:
    """Return the rows for these models, in the order of their first members."""
    experiments = [_experiment(loaded) for loaded in models]
    members = _group_by_seed(models, experiments) if config.group_seeds else [[index] for index in range(len(models))]
    firsts = [indices[0] for indices in members]
    settings = _differing_settings([models[index] for index in firsts], [experiments[index] for index in firsts])
    if config.labels:
        if len(config.labels) != len(members):
            raise UsageError(f"there are {len(config.labels)} labels for {len(members)} row(s); give one for each")
        names = config.labels
    else:
        names = _default_names([[models[index] for index in indices] for indices in members], settings)
    show_settings = not config.labels and max(map(len, settings)) <= MAX_SETTINGS_IN_NAME
    return [
        Group(indices, name, _with_settings(name, values) if show_settings else name, values)
        for indices, name, values in zip(members, names, settings, strict=True)
    ]


def check_same_images(evaluations: Sequence[Evaluation], purpose: str) -> None:
    """Raise a UsageError that names `purpose` unless all the models are evaluated on exactly the same images."""
    for first, other in pairwise(evaluations):
        if first.image_ids is None or other.image_ids is None:  # a stream's images are known only once it is read
            continue
        if not np.array_equal(np.sort(first.image_ids), np.sort(other.image_ids)):
            raise UsageError(
                f"{purpose} needs the same images for every model, but {first.loaded.name} and "
                f"{other.loaded.name} have different ones; give --data-dir with images that neither was trained on"
            )
