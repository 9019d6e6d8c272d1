"""The models of one command, loaded and ready to be evaluated."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..data import SplitConfig, eval_batches, training_splits
from ..loading import LoadedModel, Model, ModelConfig, is_factory, open_model, saved_path
from ..models.description import is_from_timm
from ..models.pretrained import is_trained_on_fashion_mnist
from ..utils.errors import UsageError
from ..utils.modules import choose_device, device_of, eval_mode, on_device
from ..utils.values import as_list
from .config import EvalConfig

_OF_BARE_MODELS = ("model_kwargs", "num_classes", "mean", "std")


def _has_own_weights(model: Model) -> bool:
    """A folder, a file, or a timm name with a tag."""
    return not isinstance(model, nn.Module) and not is_factory(model) and (bool(saved_path(model)) or "." in str(model))


def _checkpoints(models: Sequence[Model], takers: list[int], files: list) -> dict[int, Any]:
    """One file serves all the takers. ListOf go to them in order, or else to all the models that are not folders."""
    if len(files) <= 1:
        return dict.fromkeys(takers, files[0]) if files else {}
    for chosen in (takers, [n for n, model in enumerate(models) if not saved_path(model)]):
        if len(chosen) == len(files):
            return dict(zip(chosen, files, strict=True))
    raise UsageError(f"there are {len(files)} checkpoints, for {len(takers)} models that have no weights of their own")


def _check_weights(loaded: LoadedModel, has_checkpoint: bool) -> None:
    network = loaded.model
    if loaded.is_mid_training:
        raise UsageError(
            f"{loaded.files[0]} is from the middle of training, when its running means are not those of the exact "
            "network; give model_best.pth.tar, or finish the run with linf train --resume"
        )
    if damaged := [name for name, weight in network.named_parameters() if weight.isnan().any()]:
        raise UsageError(f"the model's {damaged[0]} holds NaN, so its predictions mean nothing")
    asked = loaded.config.num_classes or (loaded.config.model_kwargs or {}).get("num_classes")
    if asked and is_from_timm(network) and not has_checkpoint and asked != network.pretrained_cfg["num_classes"]:
        raise UsageError(
            f"the weights of {loaded.name} have {network.pretrained_cfg['num_classes']} classes, not {asked}"
        )


@contextmanager
def load_models(models: Sequence[Model], checkpoint: Any, config: EvalConfig) -> Iterator[list[LoadedModel]]:
    """Inside, every model is in evaluation mode. A module goes back to its own modes and device afterwards.

    `checkpoint`, and the settings that say how to build and normalise a model, go to those that have no weights of
    their own, if there are any.
    """
    if not models:
        raise UsageError("there are no models")
    takers = [n for n, model in enumerate(models) if not _has_own_weights(model)] or list(range(len(models)))
    checkpoints, shared = _checkpoints(models, takers, as_list(checkpoint)), ModelConfig.from_mapping(vars(config))
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        ready = []
        for n, model in enumerate(models):
            own = shared if n in takers or n in checkpoints else replace(shared, **dict.fromkeys(_OF_BARE_MODELS))
            loaded = open_model(model, own, checkpoints.get(n))
            _check_weights(loaded, bool(loaded.files))
            is_own = isinstance(model, nn.Module) and not config.device
            stack.enter_context(
                on_device(loaded.model, device_of(loaded.model) if is_own else choose_device(config.device))
            )
            stack.enter_context(eval_mode(loaded.model))
            ready.append(
                loaded
                if config.domain == "own"
                else loaded.described(domain=config.domain, eps=_radius(loaded, config))
            )
        yield ready


def _radius(loaded: LoadedModel, config: EvalConfig) -> float | None:
    return loaded.description.eps if config.eps is None else None


def training_inputs(loaded: LoadedModel, data: Any) -> Iterator[Tensor]:
    """Batches of what the model was trained on: `data`, or else a run's own data, or the packaged sample."""
    description = loaded.description
    own = loaded.run.args() if loaded.run and data is None else {"pixel_max": description.pixel_max}
    config = SplitConfig.from_mapping(own)
    if data is None and not (config.data_dir or config.dataset or is_trained_on_fashion_mnist(description)):
        raise UsageError(f"give --data-dir, with the data that {loaded.name} was trained on")
    split = training_splits(config, data)[0]
    return (inputs for inputs, _ in eval_batches(split, description.data_config, 1000, workers=config.workers))
