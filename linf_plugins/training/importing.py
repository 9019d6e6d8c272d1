"""`import_checkpoint`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..evaluation import EvalConfig, Evaluation, Results
from ..models.authors import Checkpoint
from ..models.description import set_description
from ..models.pretrained import CLASS_NAMES
from ..report import write_model_card, write_run_page
from ..runs import Record, check_free, claim
from ..runs.run import Run
from ..runs.saved_model import write_model
from ..utils.errors import UsageError
from ..utils.modules import choose_device
from ..utils.options import as_flag
from ..utils.values import did_you_mean, number, parse_value
from .preparation import build_model
from .results import TrainedRun
from .settings import Settings, resolve

FLAGS = (
    *("input_size", "mean", "std", "eps", "data_dir", "dataset", "dataset_download", "class_map"),
    *("workers", "attacks", "device", "output", "experiment"),
)
_OF_EVALUATION = ("data_dir", "dataset", "dataset_download", "class_map", "workers", "attacks")


def _settings(checkpoint: Checkpoint, preset: Any, keep: float | None, flags: dict[str, Any]) -> Settings:
    if unknown := [name for name in flags if name not in FLAGS]:
        raise UsageError(f"import_checkpoint: unknown key {unknown[0]!r}{did_you_mean(unknown[0], FLAGS)}")
    settings = resolve(preset, flags if preset else {"model": "linf_dist_base", "eps": None, **flags})
    if missing := [as_flag(name) for name in ("input_size", "mean", "std") if not getattr(settings.config, name)]:
        raise UsageError(f"the checkpoint does not describe its images: give --preset, or {', '.join(missing)}")
    kwargs = settings.config.model_kwargs or {}
    keep = kwargs.get("keep", 1.0) if keep is None else parse_value("keep", keep, number(1e-6, 1))
    family, sizes = "linf_dist" if keep == 1 else "linf_sortnet", checkpoint.sizes()
    config = replace(
        settings.config,
        dataset=flags.get("dataset"),  # a preset's is not downloaded unasked
        model=f"{family}_hybrid_base" if checkpoint.is_hybrid else f"{family}_base",
        num_classes=sizes.pop("num_classes"),
        model_kwargs={**sizes, "keep": keep},
    )
    return replace(settings, config=config)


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
    theirs = Checkpoint.read(Path(checkpoint).expanduser())
    chosen = _settings(theirs, preset, keep, settings)
    trained_on = resolve(preset, {}).config.dataset if preset else None
    config, output = chosen.config, Path(chosen.config.output).expanduser()
    check_free(Run(output / (config.experiment or ".unnamed")))
    loaded = replace(build_model(chosen), name=theirs.path.name)
    theirs.load_into(loaded.model)
    loaded.model.to(choose_device(config.device)).eval()
    names = CLASS_NAMES.get(trained_on or "")
    names = names if len(names or ()) == config.num_classes else None
    loaded = loaded.described(eps=config.eps, dataset=trained_on, label_names=names)
    set_description(loaded.model, loaded.description)
    results, evaluation = Results(eps=config.eps, images=0), None
    if config.data_dir or config.dataset:
        evaluation = Evaluation.bind(loaded, None, EvalConfig(**{key: getattr(config, key) for key in _OF_EVALUATION}))
        results = Results(evaluation.results(config.eps))
        evaluation.discard_journal()
    with claim(output, config.experiment, str(config.model)) as run:
        saved = chosen.as_dict() | {"experiment": run.folder.name}
        results |= {"imported_from": theirs.path.name, "loss_scale": theirs.loss_scale, "settings": saved}
        run.write_command(command)
        write_model(run.folder, loaded.model, loaded.description)
        run.write_summary([])
        write_model_card(run.folder, results)
        run.write_results(results)
        run.write_args(saved, Record())  # after the results, or a killed import would look like training to be resumed
        write_run_page(run, replace(loaded, run=run), evaluation)
    return TrainedRun(loaded.model, Results(run.results()), run.folder)
