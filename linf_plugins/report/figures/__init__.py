"""The figures. Each is a function that returns a matplotlib `Figure`."""

from .attention import attention_maps
from .canvas import Sample, render
from .curves import radius_curves, training_curves
from .examples import adversarial_examples
from .frequency import fourier_maps, noise_curves
from .levels import pyramid_levels

__all__ = [
    "Sample",
    "adversarial_examples",
    "attention_maps",
    "fourier_maps",
    "noise_curves",
    "pyramid_levels",
    "radius_curves",
    "render",
    "training_curves",
]
