"""timm's optimisers, from our settings."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from timm.optim import create_optimizer_v2
from torch import Tensor, nn
from torch.optim import Optimizer

from ..utils.errors import as_usage_error
from ..utils.options import Options, flag
from ..utils.values import ListOf, boolean, fraction, keywords, number, one_of, string


@dataclass(frozen=True)
class OptimizerConfig(Options):
    opt: str = flag("adamw", string, "a timm optimiser")
    lr: float = flag(1e-3, number(), "the peak learning rate")
    opt_eps: float | None = flag(None, number(), "the optimiser's epsilon")
    opt_betas: list[float] | None = flag(None, ListOf(fraction), "the optimiser's betas")
    opt_kwargs: dict[str, Any] | None = flag(None, keywords, "KEY=VALUE arguments of the optimiser")
    momentum: float = flag(0.9, fraction, "for optimisers that have one")
    weight_decay: float = flag(0.05, number(), "ℓp decay for distance weights, ℓ2 decay for the rest")
    layer_decay: float | None = flag(None, fraction, "layer-wise decay of the learning rate")
    clip_grad: float | None = flag(None, number(), "the gradient's limit")
    clip_mode: str = flag("norm", one_of("norm", "value", "agc"), "how --clip-grad applies", needs="clip_grad")
    sched: str = flag(
        "cosine",
        one_of("cosine", "tanh", "poly", "step", "multistep", "wsd", "rsqrt", "constant", "none"),
        "a timm scheduler, stepped on every update",
    )
    warmup_fraction: float = flag(0.05, fraction, "the share of the run that warms the learning rate up")
    warmup_epochs: float | None = flag(None, number(), "the same in epochs; it wins over --warmup-fraction")
    warmup_lr: float = flag(1e-6, number(), "where the warm-up starts")
    lr_hold: float = flag(0.0, number(0, 0.99), "the share of the run at the peak, before the scheduler starts")
    min_lr: float = flag(0.0, number(), "where the scheduler ends")
    lr_noise: list[float] | None = flag(None, ListOf(fraction), "the shares of the run at which noise starts, and ends")
    lr_noise_pct: float = flag(0.67, number(0.01, 1), "the noise's limit, as a share of the rate", needs="lr_noise")
    lr_noise_std: float = flag(1.0, number(0, 10), "and its spread", needs="lr_noise")
    decay_epochs: float | None = flag(None, number(), "for the step and wsd schedulers", needs="sched=step|wsd|rsqrt")
    decay_milestones: list[float] | None = flag(
        None, ListOf(number()), "epochs, for the multistep scheduler", needs="sched=multistep"
    )
    decay_rate: float = flag(
        0.1, number(), "for the step schedulers; the power of poly", "--dr", needs="sched=step|multistep|poly"
    )
    model_ema: bool = flag(False, boolean, "evaluate and save a moving average of the weights")
    model_ema_decay: float = flag(
        0.9998, fraction, "the average's decay, once the run is long enough for it", needs="model_ema"
    )
    model_ema_warmup: bool = flag(False, boolean, "start the average with a small decay", needs="model_ema")


def create_optimizer(parameters: nn.Module | list[dict[str, Any]], config: OptimizerConfig, fused: bool) -> Optimizer:
    """`fused` is for distance layers: at p = ∞, Adam's unfused step takes longer than they do."""
    given = {
        "eps": config.opt_eps,
        "betas": config.opt_betas and tuple(config.opt_betas),
        "layer_decay": config.layer_decay,
    }
    kwargs: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    if fused and config.opt.lower() in ("adam", "adamw"):
        kwargs["fused"] = True
    kwargs |= config.opt_kwargs or {}
    with as_usage_error(f"cannot create --opt {config.opt}", IndexError):
        return create_optimizer_v2(parameters, config.opt, config.lr, config.weight_decay, config.momentum, **kwargs)


def with_scaled_rate(groups: list[dict[str, Any]], chosen: Iterable[Tensor], scale: float) -> list[dict[str, Any]]:
    """Move the chosen parameters into groups of their own, whose rate timm's schedulers multiply by `scale`."""
    moved, divided = set(chosen), []
    for group in groups:
        divided.append({**group, "params": [each for each in group["params"] if each not in moved]})
        divided.append({**group, "params": [each for each in group["params"] if each in moved], "lr_scale": scale})
    return [group for group in divided if group["params"]]


def learning_rate(optimizer: Optimizer) -> float:
    """The schedule's current rate. A group with an `lr_scale` may run faster or slower."""
    return max(group["lr"] / max(1, group.get("lr_scale", 1)) for group in optimizer.param_groups)
