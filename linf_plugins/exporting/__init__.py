"""Export certifiable models in forms that run, and can be verified, without this package."""

from .export import ExportInfo, export
from .tracing import to_plain_torch

__all__ = ["ExportInfo", "export", "to_plain_torch"]
