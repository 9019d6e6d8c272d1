"""One loop, one task for each method, schedules, losses and presets."""

from . import adversaries, certified_task  # noqa: F401, as importing registers their methods
from .job import resume, train
from .presets import preset_names, resolve
from .settings import Settings

__all__ = ["Settings", "preset_names", "resolve", "resume", "train"]
