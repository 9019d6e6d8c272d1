"""Certifiable models in forms that run without this package."""

from .onnx_file import as_onnx
from .plain_torch import is_bit_exact, to_plain_torch

__all__ = ["as_onnx", "is_bit_exact", "to_plain_torch"]
