"""Figures from papers: the package's own list, and users' CSV files in the same layout."""

import csv
import math
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..spreadsheets import plain, read_rows

BUILT_IN = Path(__file__).with_name("published.csv")
_MEBIBYTES = 1
_REQUIRED = ("method", "dataset", "eps", "source")
_FIGURES = ("clean", "pgd", "autoattack", "certified")
_SYNONYMS = {"model": "method", "epsilon": "eps", "ε": "eps", "pgd20": "pgd", "aa": "autoattack"}
_BLANKS = ("", "-", "–", "—", "n/a", "na", "#n/a", "nan", "null", "none")
_DATASETS = ("fashionmnist", "tinyimagenet", "cifar100", "cifar10", "mnist")


def guess_dataset(data_dir: str | None, dataset: str | None) -> str:
    if not data_dir and not dataset:
        return "fashionmnist"
    name = plain(Path(dataset or data_dir or "").name)
    if not (found := [known for known in _DATASETS if name.startswith(known)]):
        raise UsageError(f"cannot tell which dataset {dataset or data_dir} is; name it, as in --published cifar10")
    return found[0]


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
    for line, row in read_rows(path, _MEBIBYTES, _REQUIRED, _FIGURES, _SYNONYMS):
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


def published_figures(
    dataset: str, eps: float, files: Sequence[Path] = (), also: Sequence[float] = ()
) -> list[dict[str, Any]]:
    """Those for the same data and radius. A file needs a row at `eps`, or at one of the radii in `also`."""

    def at(radius: float, row: dict[str, Any]) -> bool:
        return math.isclose(row["eps"], radius, rel_tol=0.02)  # 0.031 counts as 8/255

    rows: list[dict[str, Any]] = []
    for path in (BUILT_IN, *files):
        of_dataset = [row for row in _read(path) if plain(row["dataset"]) == plain(dataset)]
        if path != BUILT_IN and not any(at(radius, row) for radius in (eps, *also) for row in of_dataset):
            raise UsageError(f"{path} has no row for the dataset {dataset} at eps {eps:.4g}")
        rows += [row for row in of_dataset if at(eps, row)]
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
