"""Ranking epochs by `--eval-metric`, and keeping the weights of the best."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F

from ..errors import UsageError
from ..layers.logits import class_logits
from ..runs import Run
from .settings import Settings

Row = dict[str, float]


def metric_for(settings: Settings, certifies: bool) -> str:
    """Its column in `summary.csv`, without `eval_`."""
    if settings.eval_metric == "certified" and not certifies:
        raise UsageError("--eval-metric certified needs a model that can be proved, and --eps")
    return {None: "certified" if certifies else "clean", "top1": "clean"}.get(
        settings.eval_metric, str(settings.eval_metric)
    )


@torch.no_grad()
def loss_and_top5(
    model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], device: torch.device, shared: bool
) -> dict[str, float]:
    """As timm validates. If the images are `shared` among processes, each must call this."""
    totals = torch.zeros(3, device=device)
    for images, labels in batches:
        logits = class_logits(model(images))
        totals[0] += len(labels)
        totals[1] += F.cross_entropy(logits, labels, reduction="sum")
        totals[2] += (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).sum()
    if shared:
        distributed.all_reduce(totals)
    count, loss, right = totals.tolist()
    return {"loss": loss / count, "top5": 100 * right / count}


def ranked(history: Sequence[Row], metric: str) -> list[int]:
    """The epochs that were evaluated, best first. Of equals, the earlier wins."""
    key = f"eval_{metric}"
    rows = [row for row in history if math.isfinite(row.get(key, math.nan))]
    return [int(row["epoch"]) for row in sorted(rows, key=lambda row: row[key], reverse=metric != "loss")]


def keep_if_among_best(run: Run, model: nn.Module, history: Sequence[Row], metric: str, settings: Settings) -> None:
    """`model` is that of the last epoch in `history`."""
    best, epoch = ranked(history, metric), int(history[-1]["epoch"])
    paths = [run.epoch_path(epoch)] if epoch in best[: settings.checkpoint_hist] else []
    if best[:1] == [epoch]:
        paths.append(run.best_path)
    for path in paths:
        state = {"epoch": epoch, "arch": settings.model, "metric": history[-1][f"eval_{metric}"]}
        run.write_checkpoint({**state, "state_dict": model.state_dict()}, path)
    for worse in best[settings.checkpoint_hist :] if settings.checkpoint_hist else ():
        run.epoch_path(worse).unlink(missing_ok=True)
