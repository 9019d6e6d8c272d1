"""The settings of the optimiser and its schedule, the timm optimiser that they describe, and frozen layers."""

from collections.abc import Iterable
from dataclasses import dataclass

from timm.models import group_parameters
from timm.optim import create_optimizer_v2
from torch import Tensor, nn
from torch.optim import Optimizer

from ..utils.errors import UsageError, as_usage_error
from ..utils.options import Options, Values, flag
from ..utils.values import ListOf, boolean, fraction, keywords, number, one_of, string

_DECAYS = "sched=cosine|tanh|poly|step|multistep|wsd|rsqrt"
_WARMS_UP = f"{_DECAYS}|constant"
_BATCH_NORM_RATE = 1e-3
_VIT_TINY_RATE = 4e-4
_VIT_TINY_WIDTH = 192


@dataclass(frozen=True)
class OptimizerConfig(Options):
    """The optimiser, the learning-rate schedule and the moving average of the weights."""

    opt: str = flag("adamw", string, "the name of a timm optimiser")
    lr: float = flag(1e-3, number(), "the peak learning rate")
    opt_eps: float | None = flag(None, number(), "the optimiser's epsilon")
    opt_betas: list[float] | None = flag(None, ListOf(fraction), "the optimiser's betas")
    opt_kwargs: Values | None = flag(None, keywords, "KEY=VALUE arguments of the optimiser")
    momentum: float = flag(0.9, fraction, "the optimiser's momentum, if it has one")
    weight_decay: float = flag(0.05, number(), "ℓp decay for distance weights, and ℓ2 decay for the others")
    layer_decay: float | None = flag(None, fraction, "layer-wise decay of the learning rate")
    clip_grad: float | None = flag(None, number(), "clip gradients to this value")
    clip_mode: str = flag("norm", one_of("norm", "value", "agc"), "how --clip-grad is applied", needs="clip_grad")
    sched: str = flag(
        "cosine",
        one_of("cosine", "tanh", "poly", "step", "multistep", "wsd", "rsqrt", "constant", "none"),
        "a timm scheduler, stepped on every update",
    )
    warmup_fraction: float = flag(
        0.05, fraction, "the fraction of the run over which the learning rate warms up", needs=_WARMS_UP
    )
    warmup_epochs: float | None = flag(
        None, number(), "the warm-up in epochs, instead of --warmup-fraction", needs=_WARMS_UP
    )
    warmup_lr: float = flag(1e-6, number(), "the learning rate at the start of the warm-up", needs=_WARMS_UP)
    lr_hold: float = flag(
        0.0, number(0, 0.99), "the fraction of the run at the peak rate, before the decay starts", needs=_DECAYS
    )
    min_lr: float = flag(
        0.0, number(), "the learning rate at the end of the schedule", needs="sched=cosine|tanh|poly|wsd|rsqrt"
    )
    lr_noise: list[float] | None = flag(
        None, ListOf(fraction), "add noise to the learning rate, from and until these fractions of the run"
    )
    lr_noise_pct: float = flag(0.67, number(0.01, 1), "the noise's limit, as a fraction of the rate", needs="lr_noise")
    lr_noise_std: float = flag(1.0, number(0, 10), "the noise's standard deviation", needs="lr_noise")
    decay_epochs: float | None = flag(
        None, number(), "the step scheduler's interval, or the length of the final decay", needs="sched=step|wsd|rsqrt"
    )
    decay_milestones: list[float] | None = flag(
        None, ListOf(number()), "the epochs at which the multistep scheduler decays", needs="sched=multistep"
    )
    decay_rate: float = flag(
        0.1, number(), "the factor of the step schedulers, or poly's power", "--dr", needs="sched=step|multistep|poly"
    )
    model_ema: bool = flag(False, boolean, "evaluate and save a moving average of the weights")
    model_ema_decay: float = flag(
        0.9998, fraction, "the moving average's decay; it is capped early in a run", needs="model_ema"
    )
    model_ema_warmup: bool = flag(False, boolean, "warm up the moving average's decay", needs="model_ema")


def create_optimizer(parameters: nn.Module | list[Values], config: OptimizerConfig, fused: bool) -> Optimizer:
    """Create a timm optimiser. Use `fused` with distance layers: at p = ∞, unfused Adam dominates a step."""
    optional = {
        "eps": config.opt_eps,
        "betas": config.opt_betas and tuple(config.opt_betas),
        "layer_decay": config.layer_decay,
    }
    kwargs: Values = {key: value for key, value in optional.items() if value is not None}
    if fused and config.opt.lower() in ("adam", "adamw"):
        kwargs["fused"] = True
    kwargs |= config.opt_kwargs or {}
    with as_usage_error(f"cannot create --opt {config.opt}", IndexError):
        return create_optimizer_v2(parameters, config.opt, config.lr, config.weight_decay, config.momentum, **kwargs)


def fine_tuning_rate(model: nn.Module) -> float:
    """Return the default learning rate of AdamW for a pretrained model.

    The rates were tuned on ResNet-18 and ViT-Ti. Without BatchNorm, an update changes a layer's output in proportion to
    its width, so wider models get a lower rate.
    """
    if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules()):
        return _BATCH_NORM_RATE
    return _VIT_TINY_RATE * min(1, _VIT_TINY_WIDTH / getattr(model, "num_features", _VIT_TINY_WIDTH))


def freeze_layers(model: nn.Module, count: int) -> None:
    """Stop training the first `count` layers of timm's `group_matcher`. A negative count is from the end.

    Their BatchNorm layers are put in evaluation mode, so they keep the statistics that their weights were trained with.
    timm's `freeze` would replace those layers instead, and the checkpoints would no longer fit the stock model.
    """
    if not hasattr(model, "group_matcher"):
        raise UsageError("--freeze-layers needs a model with timm's group_matcher(); use requires_grad_(False) instead")
    layers = list(group_parameters(model, model.group_matcher(coarse=False)).values())  # type: ignore[operator]
    if abs(count) >= len(layers):
        raise UsageError(
            f"--freeze-layers must be from {1 - len(layers)} to {len(layers) - 1}, "
            f"because the model has {len(layers)} layers, including its stem and its head"
        )
    frozen = {name for layer in layers[:count] for name in layer}
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    for prefix, module in model.named_modules():
        # A normalisation layer without weights of its own follows the block that contains it.
        block = prefix if list(module.parameters()) else prefix.rpartition(".")[0]
        if hasattr(module, "running_mean") and frozen.issuperset(
            dict(model.get_submodule(block).named_parameters(block))
        ):
            module.eval()


def with_scaled_rate(groups: list[Values], parameters: Iterable[Tensor], scale: float) -> list[Values]:
    """Move some parameters into groups of their own, whose learning rate timm's schedulers multiply by `scale`."""
    moved = set(parameters)
    divided = []
    for group in groups:
        divided.append({**group, "params": [each for each in group["params"] if each not in moved]})
        divided.append({**group, "params": [each for each in group["params"] if each in moved], "lr_scale": scale})
    return [group for group in divided if group["params"]]


def learning_rate(optimizer: Optimizer) -> float:
    """Return the schedule's current learning rate, before any group's `lr_scale`."""
    return max(group["lr"] / max(1, group.get("lr_scale", 1)) for group in optimizer.param_groups)
