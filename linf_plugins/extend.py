"""What a package of your own needs in order to add a layer, a family of models, a training method or an attack."""

from .certification import Interval
from .certification.bounds import Drift
from .certification.rules import register_layer
from .evaluation.attacks import register_attack
from .models import ChainNet
from .models.family import default_cfg, register_family
from .training.methods import Task
from .training.methods.registry import register_method

__all__ = [
    "ChainNet",
    "Drift",
    "Interval",
    "Task",
    "default_cfg",
    "register_attack",
    "register_family",
    "register_layer",
    "register_method",
]
