"""What `train` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from ..evaluation import Results
from ..evaluation.results import html_table
from ..report import Table, summarize_seeds


@dataclass(frozen=True)
class TrainedRun:
    """What `train` returns. It prints as one line, and in a notebook as a table by class.

    Args:
        model: The trained network, in evaluation mode and taking [0, 1]. A timm model is behind its normalisation.
        results: The content of `results.json`.
        folder: The run folder.

    Example:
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


@dataclass(frozen=True)
class SeedRuns(Sequence):
    """A `TrainedRun` for each of several seeds."""

    runs: list[TrainedRun]

    def __getitem__(self, index: Any) -> Any:
        return self.runs[index]

    def __len__(self) -> int:
        return len(self.runs)

    @property
    def results(self) -> Results:
        """Each measure's mean, and under `MEASURE_std` its sample standard deviation."""
        return Results(summarize_seeds([run.results for run in self.runs]))

    def summary(self) -> dict[str, str]:
        """Each measure's label, and its mean with a 95% interval that covers both test images and seeds."""
        return Table.from_results([self.results]).summary()

    def __repr__(self) -> str:
        return f"SeedRuns({len(self)} seeds, {', '.join(f'{label} {cell}' for label, cell in self.summary().items())})"

    def _repr_html_(self) -> str:
        cells = self.summary()
        return html_table(f"{len(self)} seeds, {self.results.title}", [list(cells), list(cells.values())])
