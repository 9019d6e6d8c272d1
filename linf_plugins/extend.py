"""The names that a plugin needs to add a layer, a model family, a training method or an attack."""

from .certification import Interval
from .certification.bounds import Drift
from .certification.layer_check import check_layer
from .certification.rules import register_layer
from .evaluation.attacks import register_attack
from .models import ChainNet
from .models.family import default_cfg, register_family
from .training.methods.task import Task, register_method

__all__ = [
    "ChainNet",
    "Drift",
    "Interval",
    "Task",
    "check_layer",
    "default_cfg",
    "register_attack",
    "register_family",
    "register_layer",
    "register_method",
]
