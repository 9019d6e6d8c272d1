"""The pyramid attack, as a plain function and as a torchattacks `Attack`, and the attack on ℓ∞-dist nets."""

import torchattacks

from .pyramid import Pyramid, random_targets
from .pyramid_attack import PyramidAttack
from .relaxed_pgd import RelaxedPGD

__all__ = ["Pyramid", "PyramidAttack", "RelaxedPGD", "random_targets"]

for attack in (PyramidAttack, RelaxedPGD):  # torchattacks has no registry
    setattr(torchattacks, attack.__name__, attack)
    if attack.__name__ not in torchattacks.__all__:
        torchattacks.__all__.append(attack.__name__)
