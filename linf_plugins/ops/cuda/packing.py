"""How operands are laid out for the pair kernels.

A pair kernel fills a (rows, columns) result by walking along a third axis, the depth. Each operand is copied into
panels of PANEL rows or columns. Within a panel, GROUP neighbours along the depth lie together, so that one load fetches
them, and every address in a kernel's loop is a constant away from one pointer. Zeros pad the copy to whole panels and
runs, so the loop has no edge cases. A zero in both operands adds nothing to any distance.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

PANEL = 64
GROUP = 4
RUN = 16
"""The depth is padded to a multiple of this."""


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    below, right = -matrix.shape[0] % rows, -matrix.shape[1] % columns
    return F.pad(matrix, (0, right, 0, below)) if below or right else matrix


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous, at a multiple of 16 bytes. For another address, Triton would compile another, unchecked kernel."""
    tensor = tensor.resolve_neg().contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def in_runs(matrix: Tensor | None) -> Tensor | None:
    """The rows as they are, padded to whole runs."""
    return None if matrix is None else aligned(_padded(matrix, 1, RUN))


def in_panels(matrix: Tensor | None) -> Tensor | None:
    """(length, depth) → (panels, groups, PANEL, GROUP). The four flags of a mask's group become one int32."""
    if matrix is None:
        return None
    blocks = _padded(matrix, PANEL, RUN).unflatten(1, (-1, GROUP)).unflatten(0, (-1, PANEL))
    panels = aligned(blocks.transpose(1, 2))
    return panels.view(torch.int32) if matrix.dtype == torch.bool else panels
