"""Rows of results, measured or published, as cells of text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..evaluation import confidence_interval, measures_in

Row = dict[str, Any]
_ON = "on "
_WITHOUT_INTERVAL = ("corrupted", "mce")  # they count each image many times


def _count(value: float) -> str:
    power = min(3, (len(str(int(value))) - 1) // 3)
    return f"{value / 1000**power:.3g}{['', 'k', 'M', 'G'][power]}" if value < 999.5 * 1000**power else f"{value:,.0f}"


_COSTS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "images": ("images", "{:,}".format),
    "parameters": ("parameters", _count),
    "flops": ("FLOPs", _count),
    "seconds_per_epoch": ("s/epoch", "{:,.1f}".format),
    "proof_seconds_per_image": ("proof ms/image", lambda seconds: f"{1e3 * seconds:.3f}"),
    "source": ("source", str),
}


def with_intervals(row: Row) -> Row:
    keys = [] if row.get("published") else [key for key in measures_in(row) if key not in _WITHOUT_INTERVAL]
    row = row | {f"{key}_interval": confidence_interval(row[key], row["images"]) for key in keys}
    for label, result in row.get("test_sets", {}).items():  # each becomes a measure like any other
        row[_ON + label] = result["score"]
        if result.get("images"):
            row[f"{_ON}{label}_interval"] = confidence_interval(result["score"], result["images"])
    return row


@dataclass(frozen=True)
class Table:
    rows: Sequence[Row]

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Table":
        return cls([with_intervals(row) for row in rows])

    @property
    def measures(self) -> dict[str, str]:
        usual = measures_in({key: value for row in reversed(self.rows) for key, value in row.items()})
        return usual | {_ON + label: label for row in self.rows for label in row.get("test_sets", ())}

    @property
    def costs(self) -> list[str]:
        return [key for key in _COSTS if any(row.get(key) is not None for row in self.rows)]

    @property
    def header(self) -> list[str]:
        return ["model", *self.measures.values(), *(_COSTS[key][0] for key in self.costs)]

    @property
    def caption(self) -> str:
        eps = self.rows[0]["eps"]
        notes = [f"Percentages{'' if eps is None else f' at ε = {eps:.4g}'}, with Wilson 95% intervals."]
        notes += [
            f"AutoAttack skipped {', '.join(row['autoattack_skipped'])} on {row['model']}."
            for row in self.rows
            if row.get("autoattack_skipped")
        ]
        if any(row.get("published") for row in self.rows):
            notes.append("Published figures were not measured here.")
        return " ".join(notes)

    def cells(self) -> list[list[str]]:
        return [
            [
                f"{row['model']} (published)" if row.get("published") else row["model"],
                *(_percentage(row, key) for key in self.measures),
                *("–" if row.get(key) is None else _COSTS[key][1](row[key]) for key in self.costs),
            ]
            for row in self.rows
        ]


def _percentage(row: Row, key: str) -> str:
    if key not in row:
        return "–"
    interval = row.get(f"{key}_interval")
    return f"{row[key]:.2f}" + (f" [{interval[0]:.1f}, {interval[1]:.1f}]" if interval else "")
