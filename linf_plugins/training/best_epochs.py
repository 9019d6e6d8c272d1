"""Ranking epochs by `--eval-metric`, and keeping the weights of the best. A test set ranks nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed
from torch.nn import functional as F

from ..data import Split
from ..evaluation import ModelOnData
from ..runs import Run
from ..utils.errors import UsageError
from ..utils.options import as_flag
from .presets import Settings

Row = dict[str, float]


@torch.no_grad()
def loss_and_top5(pair: ModelOnData) -> dict[str, float]:
    """As timm validates. If the images are shared among processes, each must call this."""
    totals = torch.zeros(3, device=pair.loaded.device)
    for images, labels in pair.batches():
        logits = pair.model(images)
        totals[0] += len(labels)
        totals[1] += F.cross_entropy(logits, labels, reduction="sum")
        totals[2] += (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).sum()
    if pair.shard.world_size > 1:
        distributed.all_reduce(totals)
    count, loss, right = totals.tolist()
    return {"loss": loss / count, "top5": 100 * right / count}


@dataclass(frozen=True)
class BestEpochs:
    metric: str | None
    """Its column in `summary.csv`, without `eval_`. With none, the latest epoch counts as the best."""
    count: int

    @classmethod
    def of(cls, settings: Settings, held_out: Split, certifies: bool) -> "BestEpochs":
        config = settings.config
        if held_out.role == "test":
            if name := next((name for name in ("eval_metric", "checkpoint_hist") if settings.typed.get(name)), None):
                raise UsageError(f"{as_flag(name)} would choose epochs by the test set; give --holdout 0.1 as well")
            return cls(None, 0)
        if config.eval_metric == "certified" and not certifies:
            raise UsageError("--eval-metric certified needs a model that can be proved, and --eps")
        metric = config.eval_metric or ("certified" if certifies else "clean")
        return cls("clean" if metric == "top1" else metric, config.checkpoint_hist)

    def _ranked(self, history: Sequence[Row]) -> list[int]:
        """The epochs that were evaluated, best first. Of equals, the earlier wins."""
        key = f"eval_{self.metric}" if self.metric else "epoch"
        rows = [row for row in history if math.isfinite(row.get(key, math.nan))]
        return [int(row["epoch"]) for row in sorted(rows, key=lambda row: row[key], reverse=self.metric != "loss")]

    def keep(self, run: Run, state: dict[str, Any], history: Sequence[Row]) -> None:
        """Write `state`, which is that of the last epoch in `history`, if that is among the best."""
        best, epoch = self._ranked(history), int(history[-1]["epoch"])
        paths = [run.epoch_path(epoch)] if epoch in best[: self.count] else []
        if best[:1] == [epoch]:
            paths.append(run.best_path)
        for path in paths:
            run.write_checkpoint({"epoch": epoch, "metric": history[-1].get(f"eval_{self.metric}"), **state}, path)
        for worse in best[self.count :] if self.count else ():
            run.epoch_path(worse).unlink(missing_ok=True)
