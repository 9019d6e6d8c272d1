"""The pyramid attack, as a plain function and as a torchattacks `Attack`."""

import torchattacks

from .adapter import PyramidAttack
from .pyramid import Pyramid, random_targets

__all__ = ["Pyramid", "PyramidAttack", "random_targets"]

torchattacks.PyramidAttack = PyramidAttack  # torchattacks has no registry
if "PyramidAttack" not in torchattacks.__all__:
    torchattacks.__all__.append("PyramidAttack")
