"""The `compare` function, which evaluates several models and writes one table and one report."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Unpack, overload

import numpy as np

from ..data import with_data
from ..evaluation import (
    ATTACKS,
    EvalConfig,
    Evaluation,
    Outcomes,
    Results,
    costs,
    html_table,
    input_paths,
    load_models,
    named_set,
    prepare_sets,
)
from ..loading import LoadedModel, Model, saved_path
from ..runs import Run, check_outputs, new_folder, output_file
from ..utils.errors import UsageError
from ..utils.files import write_text
from ..utils.keywords import CompareSettings
from ..utils.options import field_name, flag
from ..utils.values import ListOf, as_list, boolean, is_path, one_of, parse_value, string
from .page import PageEntry, render_page
from .published import published_figures, published_name, published_on_test_sets, rows_at_radius
from .rows import Group, RowConfig, check_same_images, group_models
from .tables import BALANCED_COLUMNS, DETAIL_COLUMNS, FORMATS, TEST_SET_PREFIX, Table, interval_coverage
from .uncertainty import Row, paired_difference, summarize_seeds

if TYPE_CHECKING:
    import pandas

FilePath = str | os.PathLike


@dataclass(frozen=True)
class TableConfig(RowConfig):
    """The settings that shape a comparison's table."""

    columns: list[str] | None = flag(None, ListOf(string), "the columns, in order, such as: clean pgd certified")
    intervals: bool = flag(True, boolean, "show a 95%% confidence interval for each accuracy")
    dataset_name: str | None = flag(None, string, "the name of the data in the table; by default its folder's name")


@dataclass(frozen=True)
class Comparison(Sequence[Row]):
    """The result of `compare`: a sequence with a dict of results for each row. A notebook shows it as a table.

    Args:
        table: The rows, and the columns that are shown.
        folder: The folder that holds the table's files and `report.html`, or None if no folder was written.

    Examples:
        >>> rows = linf_plugins.compare(published="fashion-mnist")
        >>> rows[0]["certified"], rows.to_pandas()["certified"].tolist()
        (79.23, [79.23])
    """

    table: Table
    folder: Path | None

    @overload
    def __getitem__(self, index: int) -> Row: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Row]: ...

    def __getitem__(self, index: int | slice) -> Row | Sequence[Row]:
        return self.table.rows[index]

    def __len__(self) -> int:
        return len(self.table.rows)

    def __repr__(self) -> str:
        return f"Comparison({len(self)} rows, {self.table.title})"

    def _repr_html_(self) -> str:
        return html_table(self.table.caption, self.table.text_rows())

    def to_pandas(self) -> "pandas.DataFrame":
        """Return the table as a `DataFrame` with the columns of `comparison.csv`. It requires pandas."""
        try:
            import pandas
        except ImportError:
            raise UsageError("to_pandas needs pandas; install it with pip install pandas") from None
        return pandas.DataFrame(self.table.records())


def _parse_test_sets(value: object) -> dict[str, str]:
    """Parse a mapping from names to folders, or NAME=FOLDER words."""
    pairs = list(value.items()) if isinstance(value, Mapping) else [str(word).split("=", 1) for word in as_list(value)]
    if any(len(pair) != 2 or not pair[0] for pair in pairs):
        raise UsageError("expected NAME=FOLDER pairs, such as r=imagenet-r")
    folders = {str(name): Path(folder).expanduser() for name, folder in pairs}
    if len({named_set(name).label for name in folders}) < len(pairs):
        raise UsageError("two test sets have the same name")
    for folder in folders.values():
        if not folder.exists():
            raise UsageError(f"the folder {folder} does not exist")
    return {name: str(folder) for name, folder in folders.items()}


def _column_keys(names: list[str] | None, test_sets: Iterable[str], attacks: Sequence[str] | None) -> list[str] | None:
    """Return the keys of the columns that the user named, or None for the default columns."""
    if not names:
        return None
    keys = ("clean", *ATTACKS, "worst_case", "certified", "corrupted", "mce", *BALANCED_COLUMNS, *DETAIL_COLUMNS)
    known = {field_name(key): key for key in keys}
    known |= {field_name(name).lower(): TEST_SET_PREFIX + named_set(name).label for name in test_sets}
    selected = [known[parse_value("a column", field_name(name), one_of(*known))] for name in names]
    for key in selected:
        if key in ATTACKS and attacks is not None and key not in attacks:
            raise UsageError(f"--columns has {key}, but --attacks does not")
    return list(dict.fromkeys(selected))


def _output_paths(folder: Path | None, copies: Mapping[str, Path]) -> list[Path]:
    """Return every file that the comparison will write."""
    paths = list(copies.values())
    if folder:
        if folder.is_file() or Run(folder).started:
            raise UsageError(f"--output {folder} is a file or a run, which would be overwritten")
        names = [*(name for name, _ in FORMATS.values()), "report.html"]
        paths += [folder / name for name in names if folder / name not in copies.values()]
    return paths


def _shared_radius(models: Sequence[LoadedModel]) -> float | None:
    radii = sorted({loaded.description.eps for loaded in models if loaded.description.eps is not None})
    if radii and not math.isclose(radii[0], radii[-1]):
        raise UsageError(
            f"the models were trained for different radii, {radii[0]:.4g} and {radii[-1]:.4g}; choose one with --eps"
        )
    return radii[0] if radii else None


def _published_rows(dataset: str, radii: Sequence[float | None], files: list[Path]) -> list[list[Row]]:
    """Return the published rows for each radius."""
    known = [eps for eps in radii if eps is not None]
    if not known:
        raise UsageError("published figures need a radius: give --eps")
    rows = published_figures(dataset, known, files)
    for eps in known:
        if not rows_at_radius(rows, eps):
            warnings.warn(f"there are no published figures for {dataset} at eps {eps:.4g}", stacklevel=1)
    return [rows_at_radius(rows, eps) for eps in known]


def _default_attacks(columns: list[str] | None, has_radius: bool) -> list[str]:
    """Return the attacks that the columns show, either directly or through the worst case."""
    shows_worst_case = not columns or "worst_case" in columns
    names = []
    for name, attack in ATTACKS.items():
        counts_in_worst_case = attack.within_eps and name not in ("square", "search")  # the probe adds these
        is_shown = name in (columns or ()) or (shows_worst_case and counts_in_worst_case)
        if is_shown and (has_radius or not attack.within_eps):
            names.append(name)
    return names


def _with_suitable_attacks(evaluation: Evaluation, columns: list[str] | None, has_radius: bool) -> Evaluation:
    """Drop the attacks and the audit that do not apply to this model. Their cells stay empty."""
    if evaluation.is_corrupted_copy:
        return evaluation
    config = evaluation.config
    names = _default_attacks(columns, has_radius) if config.attacks is None else config.attacks
    attacks = [name for name in names if name != "none" and ATTACKS[name].suits(evaluation.model)]
    return evaluation.with_settings(attacks=attacks, audit=config.audit and not evaluation.loaded.why_not_certifiable)


def _bind(
    models: Sequence[LoadedModel], data: object, config: EvalConfig, columns: list[str] | None
) -> tuple[list[Evaluation], Sequence[float | None]]:
    """Return an evaluation for each model, and the radii. Every model is checked before the first is attacked."""
    radii = config.radii(_shared_radius(models) if config.eps is None else None)
    if config.audit and all(loaded.why_not_certifiable for loaded in models):
        raise UsageError("--audit checks certificates, and none of these models has any")
    evaluations = [
        _with_suitable_attacks(evaluation, columns, has_radius=None not in radii)
        for evaluation in Evaluation.bind_all(models, data, config)
    ]
    for evaluation in evaluations:
        for eps in radii:
            evaluation.attack_names(eps)
    return evaluations, radii


def _is_same_model(first: Model, second: Model) -> bool:
    paths = [saved_path(first), saved_path(second)]
    if paths[0] and paths[1]:
        return paths[0].samefile(paths[1])
    return first is second or (is_path(first) and first == second)


def _find_baseline(baseline: Model, models: Sequence[Model], groups: Sequence[Group]) -> Group:
    """Return the row that contains the model `baseline`, or else the row with that name."""
    if len(groups) < 2:
        raise UsageError("--baseline needs at least two rows to compare")
    for group in groups:
        if any(_is_same_model(baseline, models[index]) for index in group.members):
            return group
    for group in groups:
        if baseline in (group.name, group.label):
            return group
    name = os.fspath(baseline) if isinstance(baseline, str | os.PathLike) else type(baseline).__name__
    raise UsageError(
        f"--baseline {name} is not among the models; add it to them, or name one of the rows: "
        + ", ".join(group.name for group in groups)
    )


@dataclass(frozen=True)
class _Scores:
    """One model's score on each image for one column, sorted by image ID."""

    image_ids: np.ndarray
    values: np.ndarray

    @classmethod
    def sorted_by_image(cls, outcomes: Outcomes, values: np.ndarray) -> "_Scores":
        order = np.argsort(outcomes.image_ids)
        return cls(outcomes.image_ids[order], values[order])


def _scores_by_column(results: Results) -> dict[str, _Scores]:
    """Return the per-image scores behind each accuracy. Their mean is the accuracy itself."""
    scores = {}
    outcomes = results.outcomes
    if outcomes:
        for key in [*outcomes.verdicts, *(["corrupted"] if outcomes.corruptions else [])]:
            scores[key] = _Scores.sorted_by_image(outcomes, outcomes.scores(key))
        _, classes, counts = np.unique(outcomes.labels, return_inverse=True, return_counts=True)
        weights = len(outcomes) / (len(counts) * counts[classes])
        for key in outcomes.verdicts:
            if f"balanced_{key}" in BALANCED_COLUMNS:
                scores[f"balanced_{key}"] = _Scores.sorted_by_image(outcomes, weights * outcomes.scores(key))
    for label, result in results.get("test_sets", {}).items():
        if result.outcomes:
            measure = "corrupted" if result.outcomes.corruptions else "clean"
            scores[TEST_SET_PREFIX + label] = _Scores.sorted_by_image(result.outcomes, result.outcomes.scores(measure))
    return scores


def _difference_from_baseline(seeds: Sequence[Results], baseline_seeds: Sequence[Results]) -> Row:
    """Return the paired difference for each accuracy that both rows measured on exactly the same images."""
    runs = [_scores_by_column(results) for results in (*seeds, *baseline_seeds)]
    differences = {}
    for key, first in runs[0].items():
        if all(key in run and np.array_equal(run[key].image_ids, first.image_ids) for run in runs):
            values = np.stack([run[key].values for run in runs])
            differences[key] = paired_difference(values[: len(seeds)], values[len(seeds) :])
    coverage = interval_coverage([len(seeds) > 1, len(baseline_seeds) > 1])
    return {"difference": differences, "difference_covers": coverage}


def _measure_once(loaded: LoadedModel, test_sets: Mapping[str, Callable[[], Results]], dataset: str | None) -> Row:
    """Return the part of a model's row that does not depend on the radius."""
    row: Row = dict(costs(loaded))
    if test_sets:
        row["test_sets"] = {label: measure() for label, measure in test_sets.items()}
    if dataset:
        row["dataset"] = dataset
    return row


def _measure(evaluation: Evaluation | None, eps: float | None, shared: Row) -> Results:
    """Return a model's results at one radius, joined with `shared` from `_measure_once`."""
    if evaluation is None:
        return Results({"eps": None, "dataset": ", ".join(shared["test_sets"]), **shared})
    measured = evaluation.results(eps)
    results = Results({**measured, **shared})
    results.outcomes = measured.outcomes
    return results


def _rows(results: Sequence[Results], groups: Sequence[Group], baseline: Group | None) -> list[Row]:
    rows = []
    for group in groups:
        seeds = [results[index] for index in group.members]
        row = summarize_seeds(seeds) | {"model": group.name, "label": group.label}
        if group.settings:
            row["differing_settings"] = group.settings
        if baseline and group is not baseline:
            row["baseline"] = baseline.name
            row |= _difference_from_baseline(seeds, [results[index] for index in baseline.members])
        rows.append(row)
    return rows


def _write_page(
    folder: Path,
    table: Table,
    groups: Sequence[Group],
    models: Sequence[LoadedModel],
    evaluations: Sequence[Evaluation],
    command: str,
) -> None:
    has_figures = bool(evaluations) and not any(evaluation.is_corrupted_copy for evaluation in evaluations)
    entries = []
    for group in groups:
        shown = [evaluations[index] for index in group.members] if has_figures else []
        entries.append(PageEntry(group.label, [models[index] for index in group.members], shown))
    write_text(folder / "report.html", render_page("Comparison", table, entries, command))


def compare(
    models: Sequence[Model] = (),
    data: object = None,
    *,
    baseline: Model | None = None,
    checkpoint: FilePath | Sequence[FilePath] | None = None,
    test_sets: Mapping[str, FilePath] | Sequence[str] | None = None,
    published: str | bool | None = None,
    published_csv: FilePath | Sequence[FilePath] | None = None,
    output: FilePath | None = None,
    csv: FilePath | None = None,
    json: FilePath | None = None,
    markdown: FilePath | None = None,
    latex: FilePath | None = None,
    command: str = "linf_plugins.compare(...)",
    **settings: Unpack[CompareSettings],
) -> Comparison:
    """Evaluate several models, and write one table and `report.html`, as `linf compare` does.

    Args:
        models: The models, each in any form that `evaluate` accepts. With none, the table has only published figures.
        data: The images, as for `evaluate`.
        baseline: One of the models, or the name of a row. Every other row gets a `difference`, which maps each
            accuracy to the `mean`, `low` and `high` of its paired 95% interval, in percentage points.
        checkpoint: One file of weights, or one for each model that has no weights of its own.
        test_sets: A mapping from names to folders, each of which gets a column. `imagenet`, `real`, `v2`, `objectnet`,
            `a`, `c`, `r`, `sketch` and `stylized` are read as in the pyramid paper. With no other data, these are the
            only columns.
        published: The dataset whose published figures to add, or True to infer it from the name of the data.
        published_csv: Files with more published figures.
        output: The folder to write to. The default is `runs/compare-TIME`.
        csv: A file for an extra copy of the table as CSV.
        json: The same for JSON.
        markdown: The same for Markdown.
        latex: The same for LaTeX.
        command: The command that the report names as its origin.
        **settings: Any other flag of `linf compare`. Every attack runs, unless `attacks` or `columns` selects some.
            `eps` may be a list. `group_seeds`, `labels`, `columns`, `intervals` and `dataset_name` shape the table.

    Returns:
        A `Comparison`, which is a sequence with the results of each row.

    Examples:
        >>> models = ["linf_dist_tiny.e01_fmnist", "linf_dist_mini.e01_fmnist_cpu"]
        >>> rows = linf_plugins.compare(models, baseline=models[0], attacks=["pgd"], limit=20)
        >>> list(rows[1]["difference"]["certified"]), (rows.folder / "comparison.tex").exists()
        (['mean', 'low', 'high'], True)
    """
    layout = TableConfig.from_mapping(settings)
    evaluation_settings = {name: value for name, value in settings.items() if name not in TableConfig.flags()}
    config = EvalConfig.from_keywords(with_data(evaluation_settings, data), "compare")
    sets = parse_value("test_sets", test_sets, _parse_test_sets)
    columns = _column_keys(layout.columns, sets, config.attacks)
    published_files = [Path(file).expanduser() for file in as_list(published_csv)]
    published_dataset = published if isinstance(published, str) else None
    folder = Path(output).expanduser() if output else None
    copy_files = {"csv": csv, "json": json, "markdown": markdown, "latex": latex}
    copies = {name: parse_value(name, file, output_file) for name, file in copy_files.items() if file}
    outputs = _output_paths(folder, copies)
    models = as_list(models)

    if not models:
        if baseline is not None or not (published or published_files):
            raise UsageError("there are no models to compare; give some, or only --published to look up figures")
        check_outputs(outputs, published_files)
        rows = published_figures(published_dataset, as_list(config.eps), published_files)
        if not rows:
            raise UsageError(f"there are no published figures for {published_dataset or 'any dataset'} at that radius")
        table = Table.from_results(rows, columns)
        table.write(folder, copies)
        return Comparison(table, folder)

    has_main_data = not sets or data is not None or bool(config.data_dir or config.dataset)
    if not has_main_data and (config.has_attacks_set or config.corrupt or config.audit):
        raise UsageError("attacks and corruptions run on --data-dir, not on --test-sets; give --data-dir too")
    with load_models(models, checkpoint, config) as loaded_models:
        # Find every mistake before hours of attacks, not after.
        check_outputs(outputs, [*input_paths(config, loaded_models), *published_files, *sets.values()])
        groups = group_models(loaded_models, layout)
        baseline_group = None if baseline is None else _find_baseline(baseline, models, groups)
        evaluations, radii = _bind(loaded_models, data, config, columns) if has_main_data else ([], [None])
        for group in groups if evaluations else ():
            check_same_images([evaluations[index] for index in group.members], "--group-seeds")
        if baseline_group:
            check_same_images(evaluations, "--baseline")
        set_measurements = [prepare_sets(sets, config, loaded) for loaded in loaded_models]
        published_rows: list[list[Row]] = [[] for _ in radii]
        if sets and published and radii == [None]:
            published_rows = [published_on_test_sets(set_measurements[0])]
        elif published or published_files:
            dataset = published_dataset or published_name(evaluations[0].split.dataset if evaluations else None)
            published_rows = _published_rows(dataset, radii, published_files)
        folder = folder or new_folder(Path("runs"), "compare-%Y%m%d-%H%M%S")
        folder.mkdir(parents=True, exist_ok=True)

        sized_models = [evaluation.loaded for evaluation in evaluations] or loaded_models
        shared = [
            _measure_once(loaded, measurements, layout.dataset_name)
            for loaded, measurements in zip(sized_models, set_measurements, strict=True)
        ]
        rows = []
        for eps, papers in zip(radii, published_rows, strict=True):
            results = [_measure(evaluation, eps, row) for evaluation, row in zip_longest(evaluations, shared)]
            rows += [*_rows(results, groups, baseline_group), *papers]
        table = Table.from_results(rows, columns, layout.intervals)
        table.write(folder, copies)
        _write_page(folder, table, groups, loaded_models, evaluations, command)
    for evaluation in evaluations:
        evaluation.discard_journal()
    return Comparison(table, folder)
