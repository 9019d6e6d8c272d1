"""Tables of measured and published results, and their file formats. A name stays plain text in every format."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from ..evaluation import ATTACKS, describe_data, has_uneven_classes, measures_in, notes_on, radius_text
from ..runs import as_json
from ..utils.files import as_csv, write_text
from .uncertainty import Row, accuracy_interval, is_at_chance

TEST_SET_PREFIX = "on "
"""The key of a test set's column is this prefix followed by the set's label."""
BALANCED_COLUMNS = {"balanced_clean": "clean, balanced", "balanced_certified": "certified, balanced"}
IMAGES_ONLY = "the sampling of images only"
IMAGES_AND_SEEDS = "the sampling of images and seeds"
IMAGES_AND_SOME_SEEDS = "the sampling of images, and the seeds of grouped rows only"
MAX_SETTINGS_IN_CAPTION = 8


def _format_count(value: float) -> str:
    """Return a count to three significant digits, such as 1.86M."""
    rounded = float(f"{value:.3g}")
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if rounded >= size:
            return f"{rounded / size:g}{suffix}"
    return f"{rounded:g}"


DETAIL_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "seeds": ("seeds", str),
    "images": ("images", "{:,}".format),
    "parameters": ("parameters", _format_count),
    "flops": ("FLOPs", _format_count),
    "seconds_per_epoch": ("s/epoch", "{:,.1f}".format),
    "proof_seconds_per_image": ("proof ms/image", lambda seconds: f"{1e3 * seconds:.3f}"),
    "source": ("source", str),
}
"""The heading and the formatter of each column that is not an accuracy."""


@dataclass(frozen=True)
class Cell:
    """A value and its confidence interval, which stay numbers until a format prints them."""

    value: float | str | None
    formatter: Callable[[Any], str] = str
    interval: tuple[float, float] | None = None
    interval_format: str = ".1f"

    @property
    def text(self) -> str:
        """The value, or a dash if it is unknown."""
        return "–" if self.value is None else self.formatter(self.value)

    @property
    def interval_text(self) -> str:
        if self.interval is None:
            return ""
        low, high = self.interval
        return f"[{low:{self.interval_format}}, {high:{self.interval_format}}]"

    def __str__(self) -> str:
        return f"{self.text} {self.interval_text}" if self.interval else self.text


@dataclass(frozen=True)
class Line:
    """One printed line: a row's figures, or its differences from the baseline."""

    kind: Literal["measured", "published", "difference"]
    row: Row
    names: list[str]
    cells: list[Cell]


def _flatten(results: Row) -> Row:
    """Return a copy of the results that has a top-level key for each cell of its row."""
    row = dict(results)
    if row.get("dataset"):
        row["evaluated_on"] = describe_data(row["dataset"], row.get("split"))
    for key, value in results.get("balanced", {}).items():
        row[f"balanced_{key}"] = value
    for label, result in results.get("test_sets", {}).items():
        row[TEST_SET_PREFIX + label] = result["score"]
        if "score_std" in result:
            row[f"{TEST_SET_PREFIX}{label}_std"] = result["score_std"]
    if any(map(is_at_chance, results.get("runs", [results]))):
        row["at_chance"] = True
    return row


def _sample_sizes(row: Row) -> dict[str, float]:
    """Return the number of independent images behind each accuracy in the row."""
    sizes = {key: row["images"] for key in measures_in(row) if key != "mce"}
    if "corrupted" in row:
        # The corrupted copies of one image are not independent, so together they count as one.
        run = row.get("runs", [row])[0]
        sizes["corrupted"] = run["corrupted_images"] / sum(map(len, run["corruptions"].values()))
    if "per_class" in row:
        counts = [figures["images"] for figures in row["per_class"].values()]
        effective = len(counts) ** 2 / sum(1 / count for count in counts)
        sizes |= {key: effective for key in BALANCED_COLUMNS if key in row}
    for label, result in row.get("test_sets", {}).items():
        sizes[TEST_SET_PREFIX + label] = result.get("images")
    return {key: size for key, size in sizes.items() if size}


def _intervals(row: Row) -> dict[str, tuple[float, float]]:
    if row.get("published"):
        return {}
    return {
        f"{key}_interval": accuracy_interval(row[key], images, row.get(f"{key}_std", 0.0), row.get("seeds", 1))
        for key, images in _sample_sizes(row).items()
    }


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(value for value in values if value is not None))


def _row_name(row: Row) -> str:
    name: str = row.get("label") or row["model"]
    if row.get("published"):
        return f"{name} (published)"
    if not row.get("at_chance"):
        return name
    count = sum(map(is_at_chance, row.get("runs", [row])))
    seeds = row.get("seeds", 1)
    return f"{name} (at chance)" if count == seeds else f"{name} ({count} of {seeds} seeds at chance)"


def _value_cell(row: Row, key: str) -> Cell:
    if key in DETAIL_COLUMNS:
        return Cell(row.get(key), DETAIL_COLUMNS[key][1])
    return Cell(row.get(key), "{:.2f}".format, row.get(f"{key}_interval"))


def _difference_cell(row: Row, key: str) -> Cell:
    if key in DETAIL_COLUMNS:
        return Cell("")
    difference = row["difference"].get(key)
    if difference is None:
        return Cell(None)
    return Cell(difference["mean"], "{:+.2f}".format, (difference["low"], difference["high"]), "+.2f")


@dataclass(frozen=True)
class Table:
    """Rows of results, and the columns to show of them."""

    rows: Sequence[Row]
    selected: Sequence[str] | None = None
    """The keys of the columns, in order. By default these are all the accuracies, followed by the details."""

    @classmethod
    def from_results(cls, results: Sequence[Row], columns: Sequence[str] | None = None, intervals: bool = True) -> Self:
        """Return a table with one row for each of `results`, which need a name under `model`."""
        rows = [_flatten(row) for row in results]
        if intervals:
            rows = [row | _intervals(row) for row in rows]
        return cls(rows, columns)

    def _measured_values(self, key: str) -> list[Any]:
        """Return the distinct values of a key in the measured rows, or in the published rows if there are no others."""
        rows = [row for row in self.rows if not row.get("published")] or self.rows
        return _distinct(row.get(key) for row in rows)

    @cached_property
    def measures(self) -> dict[str, str]:
        """The key and the heading of each accuracy column."""
        merged = {key: value for row in reversed(self.rows) for key, value in row.items()}
        headings = measures_in(merged)
        headings |= {TEST_SET_PREFIX + label: label for row in self.rows for label in row.get("test_sets", ())}
        balanced = {key: heading for key, heading in BALANCED_COLUMNS.items() if key in merged}
        if self.selected:
            headings |= balanced
            return {key: headings.get(key, key.replace("_", " ")) for key in self.selected if key not in DETAIL_COLUMNS}
        if sum(key in ATTACKS and ATTACKS[key].within_eps for key in headings) < 2:
            headings.pop("worst_case", None)  # it would repeat the only attack
        if any(map(has_uneven_classes, self.rows)):
            headings |= balanced
        return headings

    @cached_property
    def columns(self) -> list[str]:
        """The keys of all columns except those that name the rows."""
        if self.selected:
            return list(self.selected)
        details = [key for key in DETAIL_COLUMNS if any(row.get(key) is not None for row in self.rows)]
        if "parameters" in details and "flops" not in details:  # unknown FLOPs appear as a dash
            details.insert(details.index("parameters") + 1, "flops")
        return [*self.measures, *details]

    @cached_property
    def name_headings(self) -> list[str]:
        """The headings of the columns that tell the rows apart."""
        optional = {"evaluated_on": "dataset", "eps": "ε"}
        return ["model", *(heading for key, heading in optional.items() if len(self._measured_values(key)) > 1)]

    @property
    def header(self) -> list[str]:
        return [*self.name_headings, *(self.measures.get(key) or DETAIL_COLUMNS[key][0] for key in self.columns)]

    def _names(self, row: Row, name: str) -> list[str]:
        radius = "–" if row["eps"] is None else radius_text(row["eps"])
        names = {"model": name, "dataset": row.get("evaluated_on", "–"), "ε": radius}
        return [names[heading] for heading in self.name_headings]

    @cached_property
    def lines(self) -> list[Line]:
        """A line for each row, followed by a line for each difference from the baseline."""
        lines = []
        for row in self.rows:
            names = self._names(row, _row_name(row))
            cells = [_value_cell(row, key) for key in self.columns]
            lines.append(Line("published" if row.get("published") else "measured", row, names, cells))
        for row in self.rows:
            if "difference" in row:
                names = self._names(row, f"{row['model']} − {row['baseline']}")
                cells = [_difference_cell(row, key) for key in self.columns]
                lines.append(Line("difference", row, names, cells))
        return lines

    def text_rows(self) -> list[list[str]]:
        """Return the header and every line as plain text."""
        return [self.header, *([*line.names, *map(str, line.cells)] for line in self.lines)]

    def summary(self, index: int = 0) -> dict[str, str]:
        """Return the heading and the text of each accuracy in one row."""
        return {heading: str(_value_cell(self.rows[index], key)) for key, heading in self.measures.items()}

    @property
    def title(self) -> str:
        radii = self._measured_values("eps")
        datasets = " and on ".join(self._measured_values("evaluated_on"))
        title = f"Results on {datasets}" if datasets else "Results"
        return f"{title}, ε = {radius_text(radii[0])}" if len(radii) == 1 else title

    @property
    def difference_coverage(self) -> str | None:
        """The sources of error that the intervals of the differences cover, or None without a baseline."""
        coverages = self._measured_values("difference_covers")
        return IMAGES_AND_SOME_SEEDS if len(coverages) > 1 else next(iter(coverages), None)

    @cached_property
    def differing_settings(self) -> dict[str, dict[str, str]]:
        """For each training setting that differs between the runs, its value in each row."""
        settings: dict[str, dict[str, str]] = {}
        for row in self.rows:
            for key, value in row.get("differing_settings", {}).items():
                settings.setdefault(key, {})[row["model"]] = value
        return settings

    def _interval_notes(self) -> list[str]:
        notes = []
        seeds = sorted(self._measured_values("seeds"))
        if seeds:
            notes.append(f"A grouped row is the mean of {' or '.join(map(str, seeds))} seeds.")
        is_grouped = ["seeds" in row for row in self.rows if any(key.endswith("_interval") for key in row)]
        if is_grouped:
            coverage = interval_coverage(is_grouped)
            notes.append(f"Brackets hold 95% intervals, which cover {coverage}.")
        if self.difference_coverage:
            notes.append(
                "Differences are in points, and are paired by image. "
                f"Their 95% intervals cover {self.difference_coverage}."
            )
        return notes

    def _settings_notes(self) -> list[str]:
        listed = [f"{key} ({', '.join(_distinct(values.values()))})" for key, values in self.differing_settings.items()]
        if len(listed) > MAX_SETTINGS_IN_CAPTION:
            listed[MAX_SETTINGS_IN_CAPTION:] = [f"and {len(listed) - MAX_SETTINGS_IN_CAPTION} more in comparison.json"]
        return [f"Settings that differ: {'; '.join(listed)}."] if listed else []

    @property
    def caption(self) -> str:
        """The title, followed by what a reader must know to interpret the figures."""
        notes = [f"{self.title}. Figures are percentages.", *self._interval_notes(), *self._settings_notes()]
        notes += [
            f"{row['model']} has the same weights as {row['same_weights_as']}: {row['no_effect']} had no effect."
            for row in self.rows
            if "same_weights_as" in row
        ]
        if any(row.get("at_chance") for row in self.rows):
            notes.append("A model at chance classifies these images no better than guessing.")
        notes += _distinct(f"{row['model']}: {note}" for row in self.rows for note in notes_on(row))
        test_sets = [item for row in self.rows for item in row.get("test_sets", {}).items()]
        masked = _distinct(label for label, result in test_sets if result.get("masked_logits"))
        if masked:
            notes.append(f"On {', '.join(masked)}, only the logits of the set's own classes count.")
        sources = "; ".join(_distinct(row["source"] for row in self.rows if row.get("published")))
        if sources:
            notes.append(f"Published figures were not measured here, and their attacks may differ ({sources}).")
        return " ".join(notes)

    def _record(self, row: Row) -> Row:
        record = {"model": row["model"], "published": bool(row.get("published")), "eps": row["eps"]}
        has_seeds = bool(self._measured_values("seeds"))
        for key in self.columns:
            record[key] = row.get(key)
            if key not in self.measures:
                continue
            record[f"{key}_low"], record[f"{key}_high"] = row.get(f"{key}_interval", (None, None))
            if has_seeds:
                record[f"{key}_std"] = row.get(f"{key}_std")
            if self.difference_coverage:
                difference = row.get("difference", {}).get(key, {})
                record[f"{key}_difference"] = difference.get("mean")
                record[f"{key}_difference_low"] = difference.get("low")
                record[f"{key}_difference_high"] = difference.get("high")
        record["dataset"] = row.get("dataset")
        record["split"] = row.get("split")
        record["at_chance"] = bool(row.get("at_chance"))
        if self._measured_values("same_weights_as"):
            record["same_weights_as"] = row.get("same_weights_as")
        if self.difference_coverage:
            record["baseline"] = row.get("baseline")
            record["difference_covers"] = row.get("difference_covers")
        for key in self.differing_settings:
            record[f"setting_{key}"] = row.get("differing_settings", {}).get(key)
        return record

    def records(self) -> list[Row]:
        """Return each row as a flat mapping, with a key for each end of each interval."""
        return [self._record(row) for row in self.rows]

    def write(self, folder: Path | None, copies: Mapping[str, Path] | None = None) -> None:
        """Write the table to `folder` in every format, and to the files that `copies` gives by format."""
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        for name, (file_name, convert) in FORMATS.items():
            if folder:
                write_text(folder / file_name, convert(self))
            if copies and name in copies:
                write_text(copies[name], convert(self))


def interval_coverage(is_grouped: Sequence[bool]) -> str:
    """Return the sources of error that an interval covers, given which of its rows have several seeds."""
    if all(is_grouped):
        return IMAGES_AND_SEEDS
    return IMAGES_AND_SOME_SEEDS if any(is_grouped) else IMAGES_ONLY


def to_csv(table: Table) -> str:
    return as_csv(table.records())


def to_json(table: Table) -> str:
    return as_json({"eps": table.rows[0]["eps"], "caption": table.caption, "rows": table.rows})


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_<>|&$~]|(?<=\])\(", r"\\\g<0>", " ".join(text.split()))


def to_markdown(table: Table) -> str:
    header, *lines = (f"| {' | '.join(map(_escape_markdown, cells))} |" for cells in table.text_rows())
    rule = "|---" * len(table.name_headings) + "|---:" * len(table.columns) + "|"
    return "\n".join([header, rule, *lines, "", _escape_markdown(table.caption), ""])


_GREEK_NAMES = {
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    for letter in "αβγδζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
}
_LATEX_COMMANDS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"$\\{name.title() if character.isupper() else name}$" for character, name in _GREEK_NAMES.items()},
    **{character: character for character in "ßøØæÆłŁ"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # LaTeX reads a bracket or a star after \\ as its argument
    "*": "{*}",
    "–": "--",
    "—": "---",
    "−": "$-$",
    "’": "'",
    "ℓ": r"$\ell$",
    "∞": r"$_\infty$",
    "ε": r"$\varepsilon$",
    "±": r"$\pm$",
    "×": r"$\times$",
}
_LATEX_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030c\u0327", "`'^~=u.\"rvc", strict=True)
)


def _latex_character(character: str) -> str:
    """Return the LaTeX for a character, or its code point if LaTeX's default fonts lack it."""
    if character in _LATEX_COMMANDS or " " <= character <= "~":
        return _LATEX_COMMANDS.get(character, character)
    parts = unicodedata.normalize("NFD", character)
    if parts[0].isascii() and parts[1:] in _LATEX_ACCENTS:
        return f"\\{_LATEX_ACCENTS[parts[1:]]}{{{parts[0]}}}"
    return f"U+{ord(character):04X}"


def _escape_latex(text: str) -> str:
    return "".join(map(_latex_character, unicodedata.normalize("NFC", " ".join(text.split()))))


def _latex_cell(cell: Cell) -> str:
    if not cell.interval:
        return _escape_latex(cell.text)
    # The interval goes under its value, so that the table fits a page. Math mode gives proper minus signs.
    return rf"\shortstack[r]{{${cell.text}$\\{{\tiny${cell.interval_text}$}}}}"


def to_latex(table: Table) -> str:
    """Return a booktabs `tabular` for pdflatex. It has only the accuracies, unless the columns were selected."""
    if not table.selected:
        table = replace(table, selected=list(table.measures))
    width = len(table.header)
    output = [
        f"% Needs \\usepackage{{booktabs}}. {_escape_latex(table.caption)}",
        r"\begingroup\setlength{\tabcolsep}{4pt}%",
        rf"\begin{{tabular}}{{{'l' * len(table.name_headings)}{'r' * len(table.columns)}}}",
        r"\toprule",
        rf"\multicolumn{{{width}}}{{c}}{{{_escape_latex(table.title)}}} \\",
        r"\midrule",
        " & ".join(map(_escape_latex, table.header)) + r" \\",
    ]
    block = None
    for line in table.lines:
        # Published rows stay in the block of the measured rows above them, whose radius they match only to 2%.
        if block is None or (line.kind != "published" and block != (line.kind, line.row["eps"])):
            block = (line.kind, line.row["eps"])
            output.append(r"\midrule")
            if line.kind == "difference":
                heading = _escape_latex(f"Difference from {line.row['baseline']}")
                output.append(rf"\multicolumn{{{width}}}{{l}}{{\emph{{{heading}}}}} \\")
        # The baseline is named once, above the differences, to keep the table narrow.
        names = [line.row["model"], *line.names[1:]] if line.kind == "difference" else line.names
        output.append(" & ".join([*map(_escape_latex, names), *map(_latex_cell, line.cells)]) + r" \\")
    output.append(r"\bottomrule")
    if table.difference_coverage:
        note = _escape_latex(f"The paired 95% intervals cover {table.difference_coverage}.")
        output.append(rf"\multicolumn{{{width}}}{{l}}{{\scriptsize {note}}} \\")
    return "\n".join([*output, r"\end{tabular}%", r"\endgroup", ""])


FORMATS: dict[str, tuple[str, Callable[[Table], str]]] = {
    "csv": ("comparison.csv", to_csv),
    "json": ("comparison.json", to_json),
    "markdown": ("comparison.md", to_markdown),
    "latex": ("comparison.tex", to_latex),
}
"""The default file name and the writer of each format."""
