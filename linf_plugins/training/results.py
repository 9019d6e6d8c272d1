"""What `train` returns: one run, the runs of several seeds, or the ranked runs of a sweep."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar, overload

import torch
from torch import nn

from ..data import SplitConfig
from ..evaluation import Results, html_table, measures_in
from ..report import Table, summarize_seeds
from ..utils.errors import UsageError
from ..utils.options import Values, as_flag
from .sweep import Sweep, describe_point

_VALIDATION_FLAGS = {*SplitConfig.flags(), "domain"} - {"workers", "dataset_download", "train_subset"}
"""Runs that differ in one of these may not have been evaluated on the same examples."""

T = TypeVar("T")


@dataclass(frozen=True)
class TrainedRun:
    """A finished run, as `train` returns it. It prints as one line, and in a notebook as a table by class.

    Args:
        model: The trained network in evaluation mode, with its input normalisation. It is on the CPU, except that a
            module that you passed stays on its own device.
        results: The content of `results.json`.
        folder: The run folder.

    Examples:
        >>> rows = torch.rand(64, 4)
        >>> run = linf_plugins.train("linf_dist_tiny", (rows, rows[:, 0] > 0.5), epochs=1, model_kwargs={"width": 8})
        >>> run.model(rows).shape, "certified" in run.results, (run.folder / "report.html").exists()
        (torch.Size([64, 2]), True, True)
    """

    model: nn.Module
    results: Results
    folder: Path

    def __repr__(self) -> str:
        return f"TrainedRun({self.folder}, {self.results!r})"

    def _repr_html_(self) -> str:
        return self.results._repr_html_()


@dataclass(frozen=True, repr=False)
class _Runs(Sequence[T], Generic[T]):
    """A sequence of runs, which a notebook shows as a table."""

    runs: list[T]

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> T | list[T]:
        return self.runs[index]

    def __len__(self) -> int:
        return len(self.runs)

    @property
    def table(self) -> Table:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return html_table(self.table.caption, self.table.text_rows())


@dataclass(frozen=True)
class SeedRuns(_Runs[TrainedRun]):
    """The result of `train` with a list of seeds: a sequence with a `TrainedRun` for each seed.

    Args:
        runs: The runs, in the order of the seeds.

    Examples:
        >>> rows = torch.rand(64, 4)
        >>> runs = linf_plugins.train(None, (rows, rows[:, 0] > 0.5), seed=[0, 1], epochs=1, attacks=[])
        >>> len(runs), runs.results["seeds"]
        (2, 2)
    """

    @property
    def results(self) -> Results:
        """The mean of each measure, and under `MEASURE_std` its sample standard deviation over the seeds."""
        return Results(summarize_seeds([run.results for run in self.runs]))

    @property
    def table(self) -> Table:
        """One row of means, with 95% intervals that cover both the images and the seeds."""
        experiment, _, _ = self.runs[0].folder.name.rpartition("-")
        return Table.from_results([{**self.results, "model": experiment}])

    def __repr__(self) -> str:
        cells = ", ".join(f"{label} {cell}" for label, cell in self.table.summary().items())
        return f"SeedRuns({len(self)} seeds, {self.table.title}, {cells})"


@dataclass(frozen=True)
class SweepRuns(_Runs[SeedRuns]):
    """The result of `train` with a sweep: a sequence with a `SeedRuns` for each point of the grid, best first.

    Args:
        runs: The runs of each point.
        points: The swept values of each point, in the same order.
        metric: The validation accuracy that ranks the points, "certified" or "clean". It is None if their radii or
            their validation data differ, and the points are then in the order of the grid.
        diverged: The points whose loss became non-finite, which have no results.
        sweep: The grid, the seeds and the shared settings.

    Examples:
        >>> rows = torch.rand(64, 4)
        >>> data = rows, rows[:, 0] > 0.5
        >>> runs = linf_plugins.train(None, data, sweep={"lr": [0.01, 0.05]}, epochs=1, attacks=[])
        >>> runs.metric, list(runs.best)
        ('certified', ['lr'])
    """

    points: list[Values]
    metric: str | None
    diverged: list[Values]
    sweep: Sweep

    @classmethod
    def rank(cls, sweep: Sweep, outcomes: Sequence[SeedRuns | None]) -> "SweepRuns":
        """Sort the outcomes of a sweep's points. None stands for a point that diverged."""
        pairs = list(zip(sweep.points, outcomes, strict=True))
        finished = [(point, runs) for point, runs in pairs if runs is not None]
        if not finished:
            raise FloatingPointError("the loss became non-finite at every point of the sweep; try a lower --lr")
        metric = _ranking_metric(sweep, [runs.results for _, runs in finished])
        if metric:
            finished.sort(key=lambda pair: pair[1].results[metric], reverse=True)
        diverged = [point for point, runs in pairs if runs is None]
        return cls([runs for _, runs in finished], [point for point, _ in finished], metric, diverged, sweep)

    @property
    def folder(self) -> Path:
        """The folder that holds the runs and the table."""
        return self.sweep.folder

    @cached_property
    def _first_identical(self) -> list[int]:
        """For each point, the index of the first point that has the same weights and accuracies with every seed."""
        outcomes = [[_outcome(run) for run in runs] for runs in self.runs]
        return [outcomes.index(outcome) for outcome in outcomes]

    @property
    def _has_no_effect(self) -> bool:
        return len(self) > 1 and not any(self._first_identical)

    @property
    def best(self) -> Values:
        """The swept settings that reproduce the best weights, as keywords of `train`."""
        if self._has_no_effect:
            raise UsageError("the sweep has no best point, because all its points ended with the same weights")
        if not self.metric:
            raise UsageError("the sweep is not ranked, because its points differ in their radius or validation data")
        request = self.sweep.request.at(self.points[0])
        values = {**request.flags, "preset": request.preset}
        return {name: values[name] for name, _, _ in (key.partition(".") for key in self.points[0])}

    @property
    def table(self) -> Table:
        """A row for each point, with 95% intervals that cover the validation images and the seeds."""
        rows = []
        for point, runs, first in zip(self.points, self.runs, self._first_identical, strict=True):
            row = {**runs.results, "model": describe_point(point)}
            idle = [as_flag(key) for key, value in point.items() if value != self.points[first][key]]
            if idle:
                row["same_weights_as"] = describe_point(self.points[first])
                row["no_effect"] = " and ".join(idle)
            rows.append(row)
        return Table.from_results(rows)

    def conclusion(self) -> str:
        """Return lines of text that name the best point, and any that diverged."""
        if self._has_no_effect:
            lines = ["No point is best, because they all ended with the same weights."]
        elif self.metric:
            pairs = zip(self.points, self._first_identical, strict=True)
            tied = [describe_point(point) for point, first in pairs if first == 0]
            best = tied[0] if len(tied) == 1 else f"a tie, with the same weights, between {' and '.join(tied)}"
            lines = [f"Best by {self.metric} accuracy on validation data: {best}"]
        else:
            lines = ["The points are not ranked, because they differ in their radius or validation data."]
        return "\n".join([*lines, *(f"Diverged: {describe_point(point)}" for point in self.diverged)])

    def __repr__(self) -> str:
        return f"SweepRuns({self.folder}, {len(self)} points. {' '.join(self.conclusion().splitlines())})"


def _outcome(run: TrainedRun) -> tuple[object, ...]:
    """Return a hash of a run's weights, and its accuracies, which a flag may change through evaluation alone."""
    digest = hashlib.sha256()
    for value in run.model.state_dict().values():
        if isinstance(value, torch.Tensor):
            digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
    return digest.digest(), run.results["eps"], {key: run.results[key] for key in measures_in(run.results)}


def _ranking_metric(sweep: Sweep, results: Sequence[Results]) -> str | None:
    """Return the accuracy to rank by, or None if the results are not comparable."""
    conditions = {(each["eps"], each["dataset"], each["images"]) for each in results}
    if len(conditions) > 1 or sweep.grid.keys() & _VALIDATION_FLAGS:
        return None
    prefers_clean = any(each["settings"]["eval_metric"] in ("top1", "clean") for each in results)
    return "certified" if all("certified" in each for each in results) and not prefers_clean else "clean"
