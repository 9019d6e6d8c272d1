"""`compare`."""

import math
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from typing import Any

from ..certification import is_certifiable
from ..data.corruptions import stored_corruptions
from ..errors import UsageError
from ..evaluation import ATTACKS, Protocol, Subject, costs
from ..evaluation.measures import ON
from ..evaluation.named_sets import named_set, prepared
from ..evaluation.published import guess_dataset, published_figures, published_on_sets
from ..options import field_name
from ..runs import Run, new_folder, write_text
from ..values import one_of, parsed
from .evaluating import protocol_for
from .evaluation_settings import Measuring, Tabulating, output_file
from .subjects import Loaded, Model, is_path, loaded, sample_of, with_data_dir
from .table_rows import grouped_by_seed, row_labels

FORMATS = ("csv", "json", "markdown", "latex")


class Comparison(list):
    """The rows of a table, which also know the `folder` that they were written to, and their `columns`."""

    folder: Path
    columns: list[str] | None


def _listed(value: Any) -> list:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _checkpoints(models: Sequence[Model], files: list) -> list:
    """They go to the models that are not folders, in order. One file serves them all."""
    takers = [n for n, model in enumerate(models) if not (is_path(model) and Path(str(model)).expanduser().is_dir())]
    takers = takers or list(range(len(models)))
    if len(files) == 1:
        files = files * len(takers)
    if files and len(files) != len(takers):
        raise UsageError(f"there are {len(files)} checkpoints, for {len(takers)} models that are not run folders")
    chosen = dict(zip(takers, files, strict=False))
    return [chosen.get(n) for n in range(len(models))]


def folders_by_name(value: Any) -> dict[str, str]:
    """A mapping, or NAME=FOLDER words."""
    pairs = list(value.items()) if isinstance(value, dict) else [str(word).split("=", 1) for word in _listed(value)]
    if any(len(pair) != 2 or not pair[0] for pair in pairs):
        raise UsageError("expected NAME=FOLDER pairs, such as r=imagenet-r")
    folders = {str(name): Path(folder).expanduser() for name, folder in pairs}
    if len({named_set(name).label for name in folders}) < len(pairs):
        raise UsageError("two test sets have one name")
    if missing := [folder for folder in folders.values() if not folder.exists()]:
        raise UsageError(f"the folder {missing[0]} does not exist")
    return {name: str(folder) for name, folder in folders.items()}


def _shared_radius(subjects: Sequence[Subject]) -> float | None:
    radii = sorted({subject.eps for subject in subjects if subject.eps is not None})
    if radii and not math.isclose(radii[0], radii[-1]):
        raise UsageError(
            f"the models were made for different radii, {radii[0]:.4g} and {radii[-1]:.4g}; choose one with --eps"
        )
    return radii[0] if radii else None


def _published(
    models: Loaded, dataset: str | bool | None, files: list, radii: Sequence[float | None]
) -> list[list[dict[str, Any]]]:
    """The rows for each radius."""
    if dataset in (None, False) and not files:
        return [[] for _ in radii]
    if not (known := [eps for eps in radii if eps is not None]):
        raise UsageError("published figures need a radius: give --eps")
    if not (isinstance(dataset, str) and dataset):
        if models.given is not None:
            raise UsageError("name the dataset, as in published='cifar10'")
        named = models.settings if models.settings.data_dir or models.settings.dataset else models.subjects[0].record
        dataset = guess_dataset(named.data_dir, named.dataset)
    paths = [Path(file).expanduser() for file in files]
    by_radius = [published_figures(dataset, eps, paths, also=known) for eps in known]
    for eps, rows in zip(known, by_radius, strict=True):
        if not rows:
            warnings.warn(f"there are no published figures for {dataset} at eps {eps:.4g}", stacklevel=1)
    return by_radius


def _column_keys(names: list[str] | None, sets: Iterable[str], attacks: list[str] | None) -> list[str] | None:
    from ..report import COSTS

    if not names:
        return None
    keys = ("clean", *ATTACKS, "worst_case", "certified", "corrupted", "mce", *COSTS)
    known = {field_name(key): key for key in keys} | {
        field_name(name).lower(): ON + named_set(name).label for name in sets
    }
    chosen = [known[parsed("a column", field_name(name), one_of(*known))] for name in names]
    if missing := [key for key in chosen if key in ATTACKS and attacks is not None and key not in attacks]:
        raise UsageError(f"--columns has {missing[0]}, but --attacks does not")
    return list(dict.fromkeys(chosen))


def _usual_attacks(columns: list[str] | None) -> list[str]:
    """No attack runs unasked that the table would not show."""
    if columns and "worst_case" not in columns:
        return [name for name in ATTACKS if name in columns]
    return [name for name, attack in ATTACKS.items() if attack.within_eps or name in (columns or ())]


def compare(
    models: Sequence[Model],
    data: Any = None,
    *,
    checkpoint: Any = None,
    test_sets: Any = None,
    published: str | bool | None = None,
    published_csv: Any = None,
    output: str | os.PathLike | None = None,
    command: str = "linf_plugins.compare(...)",
    **settings: Any,
) -> Comparison:
    """Evaluate several models, and write one table and `report.html`, as `linf compare` does.

    Args:
        models: Each is as for `evaluate`.
        data: As for `evaluate`.
        checkpoint: One file of weights, or one for each model that is not a run folder.
        test_sets: A mapping from names to folders, each of which gets a column. `imagenet`, `real`, `v2`, `objectnet`,
            `a`, `c`, `r`, `sketch` and `stylized` are read as the pyramid paper reads them. With no other data, these
            are the only columns.
        published: A dataset's name, to add the papers' figures for it; True for the one that the data's name suggests.
        published_csv: Files of further published figures.
        output: The folder; by default `runs/compare-TIME`.
        command: What the report says it was made by.
        **settings: Any other flag of `linf compare`. Unless `attacks` or `columns` says otherwise, every attack
            runs. `eps` may be a list. `group_seeds`, `labels`, `columns`, `intervals` and `dataset_name` shape the
            table, and `csv`, `json`, `markdown` and `latex` name files for further copies of it.

    Returns:
        A list with each row's results, whose attribute `folder` says where the files are.

    Example:
        >>> rows = linf_plugins.compare(["linf_dist_tiny.e01_fmnist"], attacks=["pgd"], limit=20, published=True)
        >>> rows[0]["images"], (rows.folder / "comparison.tex").exists()
        (20, True)
    """
    from .. import report

    if not (models := _listed(models)):
        raise UsageError("there are no models to compare")
    copies = {name: parsed(name, file, output_file) for name in FORMATS if (file := settings.pop(name, None))}
    of_table = {entry.name: settings.pop(entry.name) for entry in fields(Tabulating) if entry.name in settings}
    layout = Tabulating(**of_table)
    chosen = Measuring(**Measuring.parse(with_data_dir(settings, data), "compare"))
    sets = parsed("test_sets", test_sets, folders_by_name)
    columns = _column_keys(layout.columns, sets, chosen.attacks)
    has_main_data = not sets or data is not None or bool(chosen.data_dir or chosen.dataset)
    if not has_main_data and (chosen.attacks not in (None, [], ["none"]) or chosen.corrupt or chosen.audit):
        raise UsageError("attacks and corruptions run on --data-dir, and not on --test-sets; give it too")
    folder = Path(output).expanduser() if output else None
    if folder and (folder.is_file() or Run(folder).started):
        raise UsageError(f"--output {folder} is a file or a run, which would be overwritten")
    checkpoints = _checkpoints(models, _listed(checkpoint))
    with loaded(models, checkpoints, data, chosen) as opened:
        subjects = opened.subjects
        groups = grouped_by_seed(subjects, checkpoints) if layout.group_seeds else [[n] for n in range(len(subjects))]
        if layout.group_seeds and len(groups) == len(subjects):
            warnings.warn("--group-seeds found no two runs that differ only in their seed", stacklevel=1)
        labels = row_labels(subjects, groups, layout.labels)
        radii = chosen.radii(_shared_radius(subjects) if chosen.eps is None else None) if has_main_data else [None]
        if sets and published and radii == [None]:
            from_papers = [published_on_sets([named_set(name).label for name in sets])]
        else:
            from_papers = _published(opened, published, _listed(published_csv), radii)
        if chosen.audit and not any(is_certifiable(subject.model) for subject in subjects):
            raise UsageError("--audit checks certificates, and none of these models has any")
        suites = [[opened.suite(_protocol(subject, chosen, eps, columns)) for subject in subjects] for eps in radii]
        # Opening every model's data first finds a mistake before hours of attacks, not after.
        pairs = list(zip(subjects, suites[0], strict=True))
        has_figures = has_main_data and not stored_corruptions(chosen.data_dir)
        samples = [sample_of(*pair) for pair in pairs] if has_figures else []
        on_sets = [prepared(sets.items(), suite, subject) for subject, suite in pairs]
        folder = folder or new_folder(Path("runs"), "compare-%Y%m%d-%H%M%S")
        folder.mkdir(parents=True, exist_ok=True)
        at_any_radius = [
            (score() if sets else {}) | costs(subject) for score, subject in zip(on_sets, subjects, strict=True)
        ]
        of_sets_alone = {"eps": None, "dataset": ", ".join(named_set(name).label for name in sets)}
        named = {"dataset": layout.dataset_name} if layout.dataset_name else {}
        rows = []
        for at_radius, papers in zip(suites, from_papers, strict=True):
            results = [
                (suite.run(subject)[0] if has_main_data else of_sets_alone) | rest | named
                for suite, subject, rest in zip(at_radius, subjects, at_any_radius, strict=True)
            ]
            for group, label in zip(groups, labels, strict=True):
                rows.append(report.over_seeds([results[n] for n in group]) | {"model": label})
            rows += papers
        table = report.Table.of(rows, columns, layout.intervals)
        for name, (extension, writer) in report.FORMATS.items():
            for path in filter(None, (folder / f"comparison.{extension}", copies.get(name))):
                write_text(path, writer(table))
        write_text(folder / "report.html", report.comparison_page(table, samples, command))
    for suite in chain.from_iterable(suites):
        suite.discard_journals()
    comparison = Comparison(table.rows)
    comparison.folder, comparison.columns = folder, columns
    return comparison


def _protocol(subject: Subject, settings: Measuring, eps: float | None, columns: list[str] | None) -> Protocol:
    """An attack or an audit that cannot apply to this model leaves its cell empty."""
    named = settings.attacks and [
        name for name in settings.attacks if name == "none" or ATTACKS[name].suits(subject.model)
    ]
    own = replace(settings, attacks=named, audit=settings.audit and is_certifiable(subject.model))
    return protocol_for(subject, own, eps, _usual_attacks(columns))
