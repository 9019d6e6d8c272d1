"""Certified ℓ∞-dist nets and pyramid adversarial training for timm and torchattacks.

Importing the package registers its models with timm and its attacks with torchattacks. The public names are listed in
`__init__.pyi`, and everything else is imported when it is first used.
"""

import lazy_loader

from .utils.system import pause_garbage_collection  # this module must be imported before torch

with pause_garbage_collection():
    from . import attacks, models  # noqa: F401

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
