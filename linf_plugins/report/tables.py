"""Rows of results, measured or published, as cells of text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..evaluation import ATTACKS
from ..evaluation.results import confidence_interval, has_uneven_classes, measures_in, notes_on, radius_text

Row = dict[str, Any]
ON = "on "
"""This and a test set's label are the key of its column."""
BALANCED = {"balanced_clean": "clean, balanced", "balanced_certified": "certified, balanced"}
_WITHOUT_INTERVAL = ("corrupted", "mce")  # they count each image many times


def _count(value: float) -> str:
    power = min(3, (len(str(int(value))) - 1) // 3)
    return f"{value / 1000**power:.3g}{['', 'k', 'M', 'G'][power]}" if value < 999.5 * 1000**power else f"{value:,.0f}"


COSTS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "seeds": ("seeds", str),
    "images": ("images", "{:,}".format),
    "parameters": ("parameters", _count),
    "flops": ("FLOPs", _count),
    "seconds_per_epoch": ("s/epoch", "{:,.1f}".format),
    "proof_seconds_per_image": ("proof ms/image", lambda seconds: f"{1e3 * seconds:.3f}"),
    "source": ("source", str),
}


def _with_sets_as_measures(row: Row) -> Row:
    """And with the means over classes."""
    row = {**row, **{f"balanced_{key}": value for key, value in row.get("balanced", {}).items()}}
    for label, result in row.get("test_sets", {}).items():
        row[ON + label] = result["score"]
        if "score_std" in result:
            row[f"{ON}{label}_std"] = result["score_std"]
    return row


def _with_intervals(row: Row) -> Row:
    """A mean over seeds has its standard deviation instead."""
    if row.get("published") or "seeds" in row:
        return row
    images = {key: row["images"] for key in measures_in(row) if key not in _WITHOUT_INTERVAL}
    images |= {ON + label: result.get("images") for label, result in row.get("test_sets", {}).items()}
    return row | {f"{key}_interval": confidence_interval(row[key], count) for key, count in images.items() if count}


@dataclass(frozen=True)
class Table:
    rows: Sequence[Row]
    chosen: Sequence[str] | None = None
    """The keys of the columns, in order. By default every measure, and then every cost."""

    @classmethod
    def of(cls, rows: Sequence[Row], chosen: Sequence[str] | None = None, intervals: bool = True) -> "Table":
        rows = [_with_sets_as_measures(row) for row in rows]
        return cls([_with_intervals(row) for row in rows] if intervals else rows, chosen)

    def _measured(self, key: str) -> list[Any]:
        """The distinct values in the rows that are not published, if there are any."""
        rows = [row for row in self.rows if not row.get("published")] or self.rows
        values = (row.get(key) for row in rows)
        return [value for value in dict.fromkeys(values) if value is not None]

    @property
    def has_several_radii(self) -> bool:
        return len(self._measured("eps")) > 1

    @property
    def measures(self) -> dict[str, str]:
        merged = {key: value for row in reversed(self.rows) for key, value in row.items()}
        labels = measures_in(merged) | {ON + label: label for row in self.rows for label in row.get("test_sets", ())}
        balanced = {key: label for key, label in BALANCED.items() if key in merged}
        if self.chosen is None:
            if sum(key in ATTACKS and ATTACKS[key].within_eps for key in labels) < 2:  # it would repeat the one attack
                labels.pop("worst_case", None)
            return labels | (balanced if any(map(has_uneven_classes, self.rows)) else {})
        labels |= balanced
        return {key: labels.get(key, key.replace("_", " ")) for key in self.chosen if key not in COSTS}

    @property
    def columns(self) -> list[str]:
        costs = [key for key in COSTS if any(row.get(key) is not None for row in self.rows)]
        return list(self.chosen or [*self.measures, *costs])

    @property
    def leading(self) -> list[str]:
        """The headings of the columns that tell the rows apart."""
        needed = {"model": True, "dataset": len(self._measured("dataset")) > 1, "ε": self.has_several_radii}
        return [heading for heading, is_needed in needed.items() if is_needed]

    @property
    def header(self) -> list[str]:
        return [*self.leading, *(self.measures.get(key) or COSTS[key][0] for key in self.columns)]

    @property
    def title(self) -> str:
        radii = self._measured("eps")
        datasets = ", ".join(self._measured("dataset"))
        title = f"Results on {datasets}" if datasets else "Results"
        return f"{title}, ε = {radius_text(radii[0])}" if len(radii) == 1 else title

    @property
    def caption(self) -> str:
        notes = [f"{self.title}. Figures are percentages."]
        if any(key.endswith("_interval") for row in self.rows for key in row):
            notes.append("Brackets hold Wilson 95% intervals.")
        if counts := self._measured("seeds"):
            notes.append(f"± is the sample standard deviation over {' or '.join(map(str, sorted(counts)))} seeds.")
        for row in self.rows:
            notes += [f"{row['model']}: {note}" for note in notes_on(row) if f"{row['model']}: {note}" not in notes]
        if masked := [
            label
            for row in self.rows
            for label, result in row.get("test_sets", {}).items()
            if result.get("masked_logits")
        ]:
            notes.append(f"On {', '.join(dict.fromkeys(masked))}, only the logits of the set's own classes count.")
        if sources := "; ".join(dict.fromkeys(row["source"] for row in self.rows if row.get("published"))):
            notes.append(f"Published figures were not measured here, and their attacks may differ ({sources}).")
        return " ".join(notes)

    def cells(self) -> list[list[str]]:
        leading, columns = self.leading, self.columns
        return [[*(_name(row, key) for key in leading), *(_cell(row, key) for key in columns)] for row in self.rows]


def _name(row: Row, heading: str) -> str:
    if heading == "model":
        return f"{row['model']} (published)" if row.get("published") else row["model"]
    if heading == "dataset":
        return row.get("dataset", "–")
    return "–" if row["eps"] is None else radius_text(row["eps"])


def _cell(row: Row, key: str) -> str:
    if row.get(key) is None:
        return "–"
    if key in COSTS:
        return COSTS[key][1](row[key])
    if f"{key}_std" in row:
        return f"{row[key]:.2f} ± {row[f'{key}_std']:.2f}"
    interval = row.get(f"{key}_interval")
    return f"{row[key]:.2f}" + (f" [{interval[0]:.1f}, {interval[1]:.1f}]" if interval else "")
