"""The training methods: a task for each, and beside it its settings."""

from . import certified  # noqa: F401, as importing registers it
from .adversaries import ADVERSARIES, AdversaryConfig
from .certified_config import CertifiedConfig
from .classification import ClassificationConfig
from .registry import METHODS, Plan
from .task import Task

__all__ = ["ADVERSARIES", "METHODS", "AdversaryConfig", "CertifiedConfig", "ClassificationConfig", "Plan", "Task"]
