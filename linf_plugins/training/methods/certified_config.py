"""The settings of certified training."""

from dataclasses import dataclass

from ...utils.errors import UsageError
from ...utils.options import Options, flag
from ...utils.values import boolean, fraction, number, one_of

RELAXATIONS = ("lp", "lse", "none")


@dataclass(frozen=True)
class CertifiedConfig(Options):
    loss: str | None = flag(
        None,
        one_of("scaled", "hinge", "cross-entropy", "interval", "crown-ibp"),
        "by default scaled, or interval for hybrid and ReLU nets",
    )
    train_eps: float | None = flag(None, number(), "the radius of training; by default --eps times --train-eps-factor")
    train_eps_factor: float = flag(1.0, number(), "see --train-eps")
    eps_warmup: float = flag(0.0, fraction, "the share of the run over which the training radius grows from 0")
    balance_classes: bool = flag(
        True, boolean, "weigh up the loss of a class that is less than half as common as another"
    )
    hinge_mix: float = flag(
        1.0,
        fraction,
        "the hinge's weight on the worst class; the rest goes to the mean over classes",
        needs="loss=hinge",
    )
    kappa: float = flag(
        0.5,
        fraction,
        "the interval loss's weight on the worst case; the rest goes to the clean loss",
        needs="loss=interval|crown-ibp",
    )
    ce_start: float = flag(
        0.5,
        number(1e-12),
        "the scaled loss's weight on cross-entropy, as the relaxation starts to tighten",
        needs="loss=scaled",
    )
    ce_end: float = flag(0.01, number(1e-12), "and as it ends", needs="loss=scaled")
    scale_lr: float = flag(
        0.2, number(), "the learning rate of the scaled loss's scale, as a share of --lr", needs="loss=scaled"
    )
    scale_decay: float = flag(0.0, number(), "the weight decay of that scale", needs="loss=scaled")
    head_lr: float = flag(
        1.0, number(), "the learning rate of a hybrid net's head, as a multiple of --lr", needs="loss=interval"
    )
    lp_decay: float | None = flag(None, number(), "the decay of distance weights; by default --weight-decay")
    decay_p: float | None = flag(None, number(1), "the norm that distance weights decay in; by default the current p")
    relaxation: str = flag("lp", one_of(*RELAXATIONS), "what stands in for the maximum in training")
    p_start: float = flag(8.0, number(1), "the first p", needs="relaxation=lp|lse")
    p_end: float = flag(1000.0, number(1), "the last finite p", needs="relaxation=lp|lse")
    temperature_start: float = flag(3.5, number(1e-3), "log-sum-exp's first temperature", needs="relaxation=lse")
    temperature_end: float = flag(24.0, number(1e-3), "and its last", needs="relaxation=lse")
    fading_gain: float = flag(
        0.0, number(), "c in the gain 1 + c (1/t − 1/t_end) of each hidden layer", needs="relaxation=lse"
    )
    lse_share: float = flag(
        1.0, number(0.01, 1), "the share of the tightening under log-sum-exp; ℓp takes the rest", needs="relaxation=lse"
    )
    relaxed_fraction: float = flag(0.06, fraction, "the share of the run that stays at the first relaxation")
    exact_fraction: float = flag(0.1, fraction, "the share of the run, at its end, at p = ∞")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.relaxed_fraction + self.exact_fraction > 1:
            raise UsageError("--relaxed-fraction and --exact-fraction add up to more than the whole run")
