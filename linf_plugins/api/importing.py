"""`import_checkpoint`."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from .. import training
from ..errors import UsageError
from ..evaluation import Protocol, Subject, Suite
from ..models.authors import Checkpoint
from ..options import spelled
from ..runs import Record, write_text
from ..training import assembly
from ..training.job import check_folder, claim_folder, with_absolute_paths
from ..training.processes import choose_device
from ..values import number, parsed, suggestion
from .running import TrainedRun
from .subjects import sample_of

FLAGS = (
    *("input_size", "mean", "std", "eps", "data_dir", "dataset", "dataset_download"),
    *("workers", "attacks", "device", "output", "experiment"),
)


def _settings(checkpoint: Checkpoint, preset: Any, keep: float | None, flags: dict[str, Any]) -> training.Settings:
    if unknown := [name for name in flags if name not in FLAGS]:
        raise UsageError(f"import_checkpoint: unknown key {unknown[0]!r}{suggestion(unknown[0], FLAGS)}")
    given = training.resolve(preset, flags if preset else {"model": "linf_dist_base", "eps": None, **flags})
    if missing := [spelled(name) for name in ("input_size", "mean", "std") if not getattr(given, name)]:
        raise UsageError(f"the checkpoint does not describe its images: give --preset, or {', '.join(missing)}")
    keep = (given.model_kwargs or {}).get("keep", 1.0) if keep is None else parsed("keep", keep, number(1e-6, 1))
    family = "linf_dist" if keep == 1 else "linf_sortnet"
    sizes = checkpoint.sizes()
    return replace(
        with_absolute_paths(given),
        model=f"{family}_hybrid_base" if checkpoint.is_hybrid else f"{family}_base",
        num_classes=sizes.pop("num_classes"),
        model_kwargs={**sizes, "keep": keep},
    )


def import_checkpoint(
    checkpoint: str | os.PathLike,
    *,
    preset: str | os.PathLike | None = None,
    keep: float | None = None,
    command: str = "linf_plugins.import_checkpoint(...)",
    **settings: Any,
) -> TrainedRun:
    """Turn a checkpoint of the papers' own code into a run folder, as `linf import` does.

    Args:
        checkpoint: The authors' file.
        preset: The preset that it was trained under, which tells the images' shape and normalisation.
        keep: A SortNet's q, if the preset does not tell it.
        command: What the run folder says it was made by.
        **settings: Any other flag of `linf import`. With `data_dir` or `dataset`, the run is evaluated too.

    Example:
        >>> torch.save({"fc_dist.0.weight": torch.randn(10, 784), "fc_dist.0.bias": torch.zeros(10)}, "theirs.pth")
        >>> linf_plugins.import_checkpoint("theirs.pth", preset="mnist").results["imported_from"]
        'theirs.pth'
    """
    from .. import report

    theirs = Checkpoint.read(Path(checkpoint).expanduser())
    chosen = _settings(theirs, preset, keep, settings)
    check_folder(chosen)
    theirs.load_into(model := assembly.build_model(chosen, load_weights=False))
    config, record = assembly.data_config(model, chosen), Record.of(asdict(chosen), "the settings")
    subject = Subject(theirs.path.name, model.to(choose_device(chosen.device)).eval(), config, record=record)
    results, sample = {"eps": chosen.eps, "images": 0}, None
    if chosen.data_dir or chosen.dataset:
        attacks = [name for name in chosen.attacks or () if name != "none" and chosen.eps is not None]
        data = chosen.data_dir, chosen.dataset, chosen.dataset_download
        suite = Suite(Protocol(chosen.eps, attacks), *data, workers=chosen.workers)
        results, sample = suite.run(subject)[0], sample_of(subject, suite)
        suite.discard_journals()
    run = claim_folder(chosen, command)
    saved = asdict(replace(chosen, experiment=run.folder.name))
    run.write_model(model, config, None, record)
    run.write_summary([])
    run.write_results(
        {**results, "imported_from": theirs.path.name, "loss_scale": theirs.loss_scale, "settings": saved}
    )
    write_text(run.folder / "report.html", report.run_page(run, subject, sample))
    run.write_args(saved)  # last, or a killed import would look like training to be resumed
    model.made_for = record
    return TrainedRun(model, run.results(), run.folder)
