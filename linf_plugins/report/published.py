"""Figures from papers: the package's own list, and users' CSV files in the same layout."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..utils.errors import UsageError
from ..utils.files import read_text
from ..utils.values import normalize_name

BUILT_IN = Path(__file__).with_name("published.csv")
_MEBIBYTES = 1
_REQUIRED = ("method", "dataset", "eps", "source")
_FIGURES = ("clean", "pgd", "autoattack", "certified")
_SYNONYMS = {"model": "method", "epsilon": "eps", "ε": "eps", "pgd20": "pgd", "aa": "autoattack"}
_BLANKS = ("", "-", "–", "—", "n/a", "na", "#n/a", "nan", "null", "none")
_DATASETS = ("fashionmnist", "tinyimagenet", "cifar100", "cifar10", "mnist")


def published_name(dataset: str | None) -> str:
    """The papers' name for the data that a model was evaluated on."""
    name = normalize_name((dataset or "").rpartition("/")[2])
    if not (found := [known for known in _DATASETS if re.match(rf"{known}(?!\d)", name)]):
        raise UsageError(f"cannot tell which dataset {dataset} is; name it, as in --published cifar10")
    return found[0]


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row and its line. The header may follow a title, and a spreadsheet may have chosen another delimiter."""

    def as_header(cells: list[str]) -> list[str]:
        return [_SYNONYMS.get(name, name) for name in map(normalize_name, cells)]

    text = read_text(path, _MEBIBYTES)
    try:
        for delimiter in ",;\t":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            if header := next((names for names in map(as_header, reader) if set(_REQUIRED) <= set(names)), None):
                break
        else:
            raise UsageError(f"{path} has no header with the columns {', '.join(_REQUIRED)}")
        if twice := [name for name in _REQUIRED + _FIGURES if header.count(name) > 1]:
            raise UsageError(f"{path} has two columns named {twice[0]}")
        for row in reader:
            cells = [re.sub(r"[\s\x00-\x1f]+", " ", cell).strip() for cell in row]
            if any(cells[len(header) :]):
                raise UsageError(f"{path}, line {reader.line_num}: more cells than columns; quote any {delimiter!r}")
            if any(cells) and as_header(cells) != header:
                yield reader.line_num, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise UsageError(f"{path} is not a CSV file: {error}") from error


def _number(cell: str, most: float, where: str) -> float:
    try:
        top, slash, bottom = unicodedata.normalize("NFKC", cell).removesuffix("%").replace(",", ".").partition("/")
        value = float(top) / (float(bottom) if slash else 1)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not 0 <= value <= most or (most == 1 and "%" in cell):
        raise UsageError(f"{where} is {cell!r}, but must be a number from 0 to {most:g}")
    return value


def _read(path: Path) -> Iterator[dict[str, Any]]:
    for line, row in _rows(path):
        where = f"{path}, line {line}:"
        if missing := [name for name in _REQUIRED if not row.get(name)]:
            raise UsageError(f"{where} {missing[0]} is empty")
        given = {name: row[name] for name in _FIGURES if row.get(name, "").casefold() not in _BLANKS}
        figures = {name: _number(cell, 100, f"{where} {name}") for name, cell in given.items()}
        if not figures:
            raise UsageError(f"{where} there is no figure under any of {', '.join(_FIGURES)}")
        if 0 < max(figures.values()) <= 1 and not any("%" in cell for cell in given.values()):
            raise UsageError(f"{where} the figures look like fractions; give percentages, such as 79.2 or 0.8%")
        eps = _number(row["eps"], 1, f"{where} eps")
        yield {
            "model": row["method"],
            "published": True,
            "source": row["source"],
            "dataset": row["dataset"],
            "eps": eps,
            **figures,
        }


def at_radius(rows: Sequence[dict[str, Any]], radius: float) -> list[dict[str, Any]]:
    return [row for row in rows if math.isclose(row["eps"], radius, rel_tol=0.02)]  # 0.031 counts as 8/255


def published_figures(dataset: str | None, radii: Sequence[float], files: Sequence[Path]) -> list[dict[str, Any]]:
    """Those for the dataset at the radii, or else for any. A user's file must have such a row."""
    rows: list[dict[str, Any]] = []
    for path in (BUILT_IN, *files):
        found = [row for row in _read(path) if not dataset or normalize_name(row["dataset"]) == normalize_name(dataset)]
        found = [row for radius in radii for row in at_radius(found, radius)] if radii else found
        if path != BUILT_IN and not found:
            at = f" at eps {radii[0]:.4g}" if radii else ""
            raise UsageError(f"{path} has no row for the dataset {dataset}{at}")
        rows += found
    return rows


def published_on_sets(labels: Collection[str]) -> list[dict[str, Any]]:
    """The pyramid paper's rows, on those of the named test sets that it reports."""
    rows = []
    for row in csv.DictReader(BUILT_IN.with_name("published_sets.csv").read_text("utf-8").splitlines()):
        if scores := {
            label: {"score": float(row[label])} for label in labels if label in row.keys() - {"method", "source"}
        }:
            rows.append(
                {"model": row["method"], "published": True, "source": row["source"], "eps": None, "test_sets": scores}
            )
    return rows
