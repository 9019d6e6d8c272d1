"""`compare`."""

import math
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.opening import with_data
from ..data.readers.corruptions import stored_corruptions
from ..evaluation import ATTACKS, EvalConfig, Evaluator
from ..evaluation.cost import costs
from ..evaluation.models import load_models
from ..evaluation.results import html_table
from ..evaluation.shifted import named_set, prepare_sets
from ..loading import LoadedModel, Model
from ..runs import Run, check_outputs, new_folder, output_file
from ..utils.errors import UsageError
from ..utils.files import write_text
from ..utils.options import Options, check_radius, field_name, flag
from ..utils.values import ListOf, as_list, boolean, one_of, parse_value, string
from .formats import FORMATS
from .page import page
from .published import at_radius, published_figures, published_name, published_on_sets
from .rows import grouped_by_seed, row_labels
from .seeds import over_seeds
from .tables import BALANCED, COSTS, ON, Row, Table


def _labels(value: Any) -> list[str]:
    """One string is one label, spaces and all."""
    return [string(each) for each in as_list(value)]


_labels.nargs = "+"  # type: ignore[attr-defined]


@dataclass(frozen=True)
class TableConfig(Options):
    group_seeds: bool = flag(False, boolean, "one row of mean ± std for runs that differ only in their seed")
    labels: list[str] | None = flag(None, _labels, "a name for each row")
    columns: list[str] | None = flag(None, ListOf(string), "the columns, in order, such as: clean pgd certified")
    intervals: bool = flag(True, boolean, "Wilson 95%% intervals")
    dataset_name: str | None = flag(None, string, "what the table calls the data; by default its folder's name")


@dataclass(frozen=True)
class Comparison(Sequence):
    """The rows of a table, and the `folder` that they were written to."""

    table: Table
    folder: Path | None

    def __getitem__(self, index: Any) -> Any:
        return self.table.rows[index]

    def __len__(self) -> int:
        return len(self.table.rows)

    def __repr__(self) -> str:
        return f"Comparison({len(self)} rows, {self.table.title})"

    def _repr_html_(self) -> str:
        return html_table(self.table.caption, [self.table.header, *self.table.cells()])


def folders_by_name(value: Any) -> dict[str, str]:
    """A mapping, or NAME=FOLDER words."""
    pairs = list(value.items()) if isinstance(value, dict) else [str(word).split("=", 1) for word in as_list(value)]
    if any(len(pair) != 2 or not pair[0] for pair in pairs):
        raise UsageError("expected NAME=FOLDER pairs, such as r=imagenet-r")
    folders = {str(name): Path(folder).expanduser() for name, folder in pairs}
    if len({named_set(name).label for name in folders}) < len(pairs):
        raise UsageError("two test sets have one name")
    if missing := [folder for folder in folders.values() if not folder.exists()]:
        raise UsageError(f"the folder {missing[0]} does not exist")
    return {name: str(folder) for name, folder in folders.items()}


def _shared_radius(models: Sequence[LoadedModel]) -> float | None:
    radii = sorted({eps for loaded in models if (eps := loaded.description.eps) is not None})
    if radii and not math.isclose(radii[0], radii[-1]):
        raise UsageError(
            f"the models were made for different radii, {radii[0]:.4g} and {radii[-1]:.4g}; choose one with --eps"
        )
    return radii[0] if radii else None


def _published(dataset: str, radii: Sequence[float | None], files: list[Path]) -> list[list[Row]]:
    """The rows for each radius."""
    if not (known := [eps for eps in radii if eps is not None]):
        raise UsageError("published figures need a radius: give --eps")
    rows = published_figures(dataset, known, files)
    for eps in known:
        if not at_radius(rows, eps):
            warnings.warn(f"there are no published figures for {dataset} at eps {eps:.4g}", stacklevel=1)
    return [at_radius(rows, eps) for eps in known]


def _column_keys(names: list[str] | None, sets: Iterable[str], attacks: list[str] | None) -> list[str] | None:
    if not names:
        return None
    keys = ("clean", *ATTACKS, "worst_case", "certified", "corrupted", "mce", *BALANCED, *COSTS)
    known = {field_name(key): key for key in keys} | {
        field_name(name).lower(): ON + named_set(name).label for name in sets
    }
    chosen = [known[parse_value("a column", field_name(name), one_of(*known))] for name in names]
    if missing := [key for key in chosen if key in ATTACKS and attacks is not None and key not in attacks]:
        raise UsageError(f"--columns has {missing[0]}, but --attacks does not")
    return list(dict.fromkeys(chosen))


def _for_model(evaluator: Evaluator, loaded: LoadedModel, eps: float | None, columns: list[str] | None) -> Evaluator:
    """No attack runs unasked that the table would not show. One that cannot apply leaves its cell empty."""
    names = evaluator.config.attacks
    if names is None:
        has_worst_case = not columns or "worst_case" in columns
        names = [
            name for name in ATTACKS if name in (columns or ()) and (eps is not None or not ATTACKS[name].within_eps)
        ]
        if has_worst_case and eps is not None:  # AutoAttack includes Square
            names = [
                name for name, attack in ATTACKS.items() if name in names or (attack.within_eps and name != "square")
            ]
    suited = [name for name in names if name == "none" or ATTACKS[name].suits(loaded.network)]
    return evaluator.changed(attacks=suited, audit=evaluator.config.audit and not loaded.why_not_certifiable)


def _write(table: Table, folder: Path | None, copies: dict[str, Path]) -> None:
    for name, (extension, writer) in FORMATS.items():
        for path in filter(None, (folder and folder / f"comparison.{extension}", copies.get(name))):
            write_text(path, writer(table))


def compare(
    models: Sequence[Model] = (),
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
        models: Each is as for `evaluate`. With none, the table has only the published figures.
        data: As for `evaluate`.
        checkpoint: One file of weights, or one for each model that has none of its own.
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
        A sequence of each row's results, whose attribute `folder` says where the files are.

    Example:
        >>> rows = linf_plugins.compare(["linf_dist_tiny.e01_fmnist"], attacks=["pgd"], limit=20, published=True)
        >>> rows[0]["images"], (rows.folder / "comparison.tex").exists()
        (20, True)
    """
    copies = {name: parse_value(name, file, output_file) for name in FORMATS if (file := settings.pop(name, None))}
    layout = TableConfig(**{name: settings.pop(name) for name in TableConfig.flags() if name in settings})
    config = EvalConfig.from_keywords(with_data(settings, data), "compare")
    sets = parse_value("test_sets", test_sets, folders_by_name)
    columns, files = (
        _column_keys(layout.columns, sets, config.attacks),
        [Path(each).expanduser() for each in as_list(published_csv)],
    )
    dataset = published if isinstance(published, str) else None
    folder = Path(output).expanduser() if output else None
    if folder and (folder.is_file() or Run(folder).started):
        raise UsageError(f"--output {folder} is a file or a run, which would be overwritten")
    names = [*(f"comparison.{extension}" for extension, _ in FORMATS.values()), "report.html"]
    outputs = [*copies.values(), *(folder / name for name in names if folder and folder / name not in copies.values())]

    if not as_list(models):
        if not (published or files):
            raise UsageError("there are no models to compare; give some, or --published to look figures up")
        check_outputs(outputs, files)
        if not (rows := published_figures(dataset, as_list(config.eps), files)):
            raise UsageError(f"there are no published figures for {dataset or 'any dataset'} at such a radius")
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        _write(table := Table.of(rows, columns), folder, copies)
        return Comparison(table, folder)

    has_main_data = not sets or data is not None or bool(config.data_dir or config.dataset)
    if not has_main_data and (config.attacks not in (None, [], ["none"]) or config.corrupt or config.audit):
        raise UsageError("attacks and corruptions run on --data-dir, and not on --test-sets; give it too")
    evaluator, set_labels = Evaluator(config, data), [named_set(name).label for name in sets]
    with load_models(as_list(models), checkpoint, config) as ready:
        check_outputs(outputs, [*evaluator.inputs(ready), *files, *sets.values()])
        groups = grouped_by_seed(ready) if layout.group_seeds else [[n] for n in range(len(ready))]
        if layout.group_seeds and len(groups) == len(ready):
            warnings.warn("--group-seeds found no two runs that differ only in their seed", stacklevel=1)
        labels = row_labels(ready, groups, layout.labels)
        radii = config.radii(_shared_radius(ready) if config.eps is None else None) if has_main_data else [None]
        for eps in radii:
            check_radius("eps", eps, ready[0].description.domain)
        if config.audit and all(loaded.why_not_certifiable for loaded in ready):
            raise UsageError("--audit checks certificates, and none of these models has any")

        # Opening every model's data first finds a mistake before hours of attacks, not after.
        has_pairs = has_main_data and not stored_corruptions(config.data_dir)
        pairs = [evaluator.pair(loaded) if has_pairs else None for loaded in ready]
        on_sets = [prepare_sets(sets, evaluator, loaded) for loaded in ready]
        from_papers: list[list[Row]] = [[] for _ in radii]
        if sets and published and radii == [None]:
            from_papers = [published_on_sets(set_labels)]
        elif published or files:
            from_papers = _published(
                dataset or published_name(pairs[0].split.dataset if pairs[0] else None), radii, files
            )
        folder = folder or new_folder(Path("runs"), "compare-%Y%m%d-%H%M%S")
        folder.mkdir(parents=True, exist_ok=True)

        at_any_radius = [
            ({"test_sets": {label: measure() for label, measure in measurements.items()}} if sets else {})
            | costs(pair.loaded if pair else loaded)
            | ({"dataset": layout.dataset_name} if layout.dataset_name else {})
            for loaded, pair, measurements in zip(ready, pairs, on_sets, strict=True)
        ]
        rows = []
        for eps, papers in zip(radii, from_papers, strict=True):
            results = [
                _for_model(evaluator, loaded, eps, columns).run(loaded, eps, pair)[0]
                if has_main_data
                else {"eps": None, "dataset": ", ".join(set_labels)}
                for loaded, pair in zip(ready, pairs, strict=True)
            ]
            for group, label in zip(groups, labels, strict=True):
                rows.append(over_seeds([{**results[n], **at_any_radius[n]} for n in group]) | {"model": label})
            rows += papers
        _write(table := Table.of(rows, columns, layout.intervals), folder, copies)
        shown = [(each, _for_model(evaluator, each, radii[0], columns) if has_pairs else None) for each in ready]
        write_text(folder / "report.html", page("Comparison", table, shown, command))
    evaluator.journal.discard()
    return Comparison(table, folder)
