"""The pyramid attack and the attack on ℓ∞-dist nets. Importing this package adds both to torchattacks."""

import torchattacks

from .base import random_targets
from .pyramid import Pyramid, PyramidAttack
from .relaxed_pgd import RelaxedPGD

__all__ = ["Pyramid", "PyramidAttack", "RelaxedPGD", "random_targets"]

for attack in (PyramidAttack, RelaxedPGD):  # torchattacks has no registry
    setattr(torchattacks, attack.__name__, attack)
    if attack.__name__ not in torchattacks.__all__:
        torchattacks.__all__.append(attack.__name__)
