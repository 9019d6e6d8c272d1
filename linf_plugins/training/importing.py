"""Convert a checkpoint of the papers' own code into a run folder."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from ..evaluation import EvalConfig, Evaluation, Results
from ..loading import LoadedModel
from ..models.authors import Checkpoint
from ..models.description import set_description
from ..report import write_model_card, write_run_page
from ..runs import Record, Run, check_unused, claim
from ..runs.outputs import mark_incomplete
from ..runs.saved_model import write_model
from ..utils.class_names import CLASS_NAMES
from ..utils.errors import UsageError
from ..utils.keywords import ImportSettings
from ..utils.modules import choose_device
from ..utils.options import as_flag
from ..utils.values import did_you_mean, number, parse_value
from .config import TrainConfig
from .preparation import build_model
from .results import TrainedRun
from .settings import Settings, resolve

FLAGS = (
    *("input_size", "mean", "std", "eps", "data_dir", "dataset", "dataset_download", "class_map"),
    *("workers", "attacks", "device", "output", "experiment"),
)
_EVALUATION_FLAGS = ("data_dir", "dataset", "dataset_download", "class_map", "workers", "attacks")


def _default_keep(checkpoint: Checkpoint, preset: TrainConfig | None) -> float:
    """Return SortNet's q, which the file does not store. A preset supplies it only for its own architecture."""
    if checkpoint.is_icml or checkpoint.depth == 1:  # it cannot be a SortNet, whose first layer is a plain one
        return 1.0
    fix = "give --keep with the q that it was trained with, or --keep 1 for an ℓ∞-dist net"
    if preset is None:
        raise UsageError(f"{checkpoint.path} does not say whether it is a SortNet; {fix}")
    keep = (preset.model_kwargs or {}).get("keep", None if "sortnet" in str(preset.model) else 1.0)
    if keep is None or ("hybrid" in str(preset.model)) != checkpoint.is_hybrid:
        head = "an MLP head" if checkpoint.is_hybrid else "no MLP head"
        raise UsageError(
            f"the preset does not give SortNet's q for a net with {head}, such as {checkpoint.path}; {fix}"
        )
    return keep


def _resolve_import(
    checkpoint: Checkpoint, preset: str | os.PathLike | None, keep: float | None, flags: ImportSettings
) -> Settings:
    """Return the settings of the imported run. Its architecture comes from the checkpoint."""
    for name in flags:
        if name not in FLAGS:
            raise UsageError(f"import_checkpoint: unknown key {name!r}{did_you_mean(name, FLAGS)}")
    defaults = {} if preset else {"model": "linf_dist_base", "eps": None}
    settings = resolve(preset, {**defaults, **flags})
    missing = [as_flag(name) for name in ("input_size", "mean", "std") if not getattr(settings.config, name)]
    if missing:
        raise UsageError(f"the checkpoint does not describe its images: give --preset, or {', '.join(missing)}")
    sizes = checkpoint.sizes()
    if keep is None:
        keep = _default_keep(checkpoint, settings.config if preset else None)
    keep = parse_value("keep", keep, number(1e-6, 1))
    family = "linf_dist" if keep == 1 else "linf_sortnet"
    config = replace(
        settings.config,
        dataset=flags.get("dataset"),  # a preset's dataset is not downloaded unless the user asks for it
        model=f"{family}_hybrid_base" if checkpoint.is_hybrid else f"{family}_base",
        num_classes=sizes.pop("num_classes"),
        model_kwargs={**sizes, "keep": keep},
    )
    return replace(settings, config=config)


def _build_imported_model(checkpoint: Checkpoint, settings: Settings, dataset: str | None) -> LoadedModel:
    config = settings.config
    loaded = replace(build_model(settings), name=checkpoint.path.name)
    checkpoint.load_into(loaded.model)
    loaded.model.to(choose_device(config.device)).eval()
    names = CLASS_NAMES.get(dataset or "", [])
    label_names = names if len(names) == config.num_classes else None
    loaded = loaded.described(eps=config.eps, domain=config.domain, dataset=dataset, label_names=label_names)
    set_description(loaded.model, loaded.description)
    return loaded


def import_checkpoint(
    checkpoint: str | os.PathLike,
    *,
    preset: str | os.PathLike | None = None,
    keep: float | None = None,
    command: str = "linf_plugins.import_checkpoint(...)",
    **settings: Unpack[ImportSettings],
) -> TrainedRun:
    """Convert a checkpoint of the papers' own code into a run folder, as `linf import` does.

    Args:
        checkpoint: The authors' file.
        preset: The preset that it was trained with, which gives the shape and the normalisation of the images.
        keep: SortNet's q, or 1 for an ℓ∞-dist net. It is required if neither the file nor the preset determines it.
        command: The command that the run folder records.
        **settings: Any other flag of `linf import`. With `data_dir` or `dataset`, the model is also evaluated.

    Examples:
        >>> torch.save({"fc_dist.0.weight": torch.randn(10, 784), "fc_dist.0.bias": torch.zeros(10)}, "theirs.pth")
        >>> linf_plugins.import_checkpoint("theirs.pth", preset="mnist").results["imported_from"]
        'theirs.pth'
    """
    source = Checkpoint.read(Path(checkpoint).expanduser())
    resolved = _resolve_import(source, preset, keep, settings)
    config = resolved.config
    output = Path(config.output).expanduser()
    check_unused(Run(output / (config.experiment or ".unnamed")))
    loaded = _build_imported_model(source, resolved, resolve(preset, {}).config.dataset if preset else None)

    evaluation = None
    results = Results(eps=config.eps, images=0)
    if config.data_dir or config.dataset:
        eval_config = EvalConfig(**{key: getattr(config, key) for key in _EVALUATION_FLAGS})
        evaluation = Evaluation.bind(loaded, None, eval_config)
        results = Results(evaluation.results(config.eps))

    with claim(output, config.experiment, str(config.model)) as run:
        args = resolved.as_dict() | {"experiment": run.folder.name}
        results |= {"imported_from": source.path.name, "loss_scale": source.loss_scale, "settings": args}
        with mark_incomplete(run.folder):
            run.write_command(command)
            write_model(run.folder, loaded.model, loaded.description)
            run.write_summary([])
            write_model_card(run.folder, results)
            run.write_results(results)
        run.write_args(args, Record())  # last, or a killed import would look like a training run to resume
        write_run_page(run, replace(loaded, run=run), evaluation)
    if evaluation:
        evaluation.discard_journal()
    return TrainedRun(loaded.model, Results(run.results()), run.folder)
