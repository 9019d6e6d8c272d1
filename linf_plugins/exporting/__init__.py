"""Certifiable models in forms that run without this package."""

from .export import export
from .plain_torch import to_plain_torch

__all__ = ["export", "to_plain_torch"]
