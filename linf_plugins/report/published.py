"""Figures from papers: the package's own list, and users' CSV files in the same layout."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from ..utils.errors import UsageError
from ..utils.files import read_text
from ..utils.values import normalize_name
from .uncertainty import Row

BUILT_IN_FIGURES = Path(__file__).with_name("published.csv")
BUILT_IN_TEST_SET_FIGURES = Path(__file__).with_name("published_sets.csv")
MAX_FILE_MEBIBYTES = 1
RADIUS_TOLERANCE = 0.02  # so that 0.031 matches 8/255

_REQUIRED_COLUMNS = ("method", "dataset", "eps", "source")
_FIGURE_COLUMNS = ("clean", "pgd", "autoattack", "certified")
_COLUMN_SYNONYMS = {"model": "method", "epsilon": "eps", "ε": "eps", "pgd20": "pgd", "aa": "autoattack"}
_BLANK_CELLS = ("", "-", "–", "—", "n/a", "na", "#n/a", "nan", "null", "none")
_DATASETS = ("fashionmnist", "tinyimagenet", "cifar100", "cifar10", "mnist")


def published_name(dataset: str | None) -> str:
    """Return the name that papers use for the dataset which a model was evaluated on."""
    name = normalize_name((dataset or "").rpartition("/")[2])
    for known in _DATASETS:
        if re.match(rf"{known}(?!\d)", name):
            return known
    raise UsageError(f"cannot tell which dataset {dataset} is; name it, as in --published cifar10")


def _column_names(cells: list[str]) -> list[str]:
    return [_COLUMN_SYNONYMS.get(name, name) for name in map(normalize_name, cells)]


def _read_records(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each record with its line number. The header may follow a title, and the delimiter is detected."""
    text = read_text(path, MAX_FILE_MEBIBYTES)
    try:
        for delimiter in ",;\t":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            header = next((names for names in map(_column_names, reader) if set(_REQUIRED_COLUMNS) <= set(names)), None)
            if header:
                break
        else:
            raise UsageError(f"{path} has no header with the columns {', '.join(_REQUIRED_COLUMNS)}")
        for name in _REQUIRED_COLUMNS + _FIGURE_COLUMNS:
            if header.count(name) > 1:
                raise UsageError(f"{path} has two columns named {name}")
        for row in reader:
            cells = [re.sub(r"[\s\x00-\x1f]+", " ", cell).strip() for cell in row]
            if any(cells[len(header) :]):
                raise UsageError(f"{path}, line {reader.line_num}: more cells than columns; quote any {delimiter!r}")
            if any(cells) and _column_names(cells) != header:
                yield reader.line_num, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise UsageError(f"{path} is not a CSV file: {error}") from error


def _parse_number(cell: str, maximum: float, location: str) -> float:
    """Parse a decimal, a fraction or a percentage. A comma may be the decimal separator."""
    text = unicodedata.normalize("NFKC", cell).removesuffix("%").replace(",", ".")
    numerator, slash, denominator = text.partition("/")
    try:
        value = float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not 0 <= value <= maximum or (maximum == 1 and "%" in cell):
        raise UsageError(f"{location} is {cell!r}, but must be a number from 0 to {maximum:g}")
    return value


def _read_rows(path: Path) -> Iterator[Row]:
    for line, record in _read_records(path):
        location = f"{path}, line {line}:"
        for name in _REQUIRED_COLUMNS:
            if not record.get(name):
                raise UsageError(f"{location} {name} is empty")
        cells = {name: record[name] for name in _FIGURE_COLUMNS if record.get(name, "").casefold() not in _BLANK_CELLS}
        figures = {name: _parse_number(cell, 100, f"{location} {name}") for name, cell in cells.items()}
        if not figures:
            raise UsageError(f"{location} there is no figure under any of {', '.join(_FIGURE_COLUMNS)}")
        if 0 < max(figures.values()) <= 1 and not any("%" in cell for cell in cells.values()):
            raise UsageError(f"{location} the figures look like fractions; give percentages, such as 79.2 or 0.8%")
        yield {
            "model": record["method"],
            "published": True,
            "source": record["source"],
            "dataset": record["dataset"],
            "eps": _parse_number(record["eps"], 1, f"{location} eps"),
            **figures,
        }


def rows_at_radius(rows: Sequence[Row], eps: float) -> list[Row]:
    return [row for row in rows if math.isclose(row["eps"], eps, rel_tol=RADIUS_TOLERANCE)]


def published_figures(dataset: str | None, radii: Sequence[float], files: Sequence[Path]) -> list[Row]:
    """Return the built-in rows and those of `files`, filtered by the dataset and the radii if these are given."""
    rows: list[Row] = []
    for path in (BUILT_IN_FIGURES, *files):
        found = list(_read_rows(path))
        if dataset:
            found = [row for row in found if normalize_name(row["dataset"]) == normalize_name(dataset)]
        if radii:
            found = [row for eps in radii for row in rows_at_radius(found, eps)]
        if path != BUILT_IN_FIGURES and not found:
            radius = f" at eps {radii[0]:.4g}" if radii else ""
            raise UsageError(f"{path} has no row for the dataset {dataset}{radius}")
        rows += found
    return rows


def published_on_test_sets(labels: Collection[str]) -> list[Row]:
    """Return the pyramid paper's rows, with its scores on those of the named test sets that it reports."""
    rows = []
    for record in csv.DictReader(BUILT_IN_TEST_SET_FIGURES.read_text("utf-8").splitlines()):
        method = record.pop("method")
        source = record.pop("source")
        scores = {label: {"score": float(record[label])} for label in labels if label in record}
        if scores:
            rows.append({"model": method, "published": True, "source": source, "eps": None, "test_sets": scores})
    return rows
