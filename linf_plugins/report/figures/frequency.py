"""Perturbations and noise, seen by spatial frequency."""

from collections.abc import Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor

from ...attacks import PyramidAttack
from .canvas import Sample, finish_plot, grid, literal, seeded, show

NOISE_RMS = 0.1
_CUTOFFS = (0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)


def spectrum(perturbation: Tensor) -> Tensor:
    """Each image's amplitude, averaged over channels, with the constant term in the centre."""
    return torch.fft.fftshift(torch.fft.fft2(perturbation, norm="ortho").abs().mean(1), (-2, -1))


def fourier_maps(samples: Sequence[Sample]) -> Figure:
    figure, rows = grid(len(samples), 2, 3.3, 3.0)
    for row, sample in zip(rows, samples, strict=True):
        attacks = {"pixel": PyramidAttack(sample.model, (1,), (1,), 4 / 255), "pyramid": sample.pyramid()}
        totals = [
            torch.cat([spectrum(attack(images, labels) - images) for images, labels in sample.batches()]).sum(0)
            for attack in attacks.values()
        ]
        maps = torch.stack(totals)
        maps = (maps / maps.mean((1, 2), keepdim=True).clamp_min(1e-12)).clamp_min(1e-3).log10()
        for axes, name, heat in zip(row, attacks, maps, strict=True):
            drawn = show(axes, heat, name, cmap="viridis", vmin=maps.min(), vmax=maps.max())
        figure.colorbar(drawn, ax=row, shrink=0.8, label="log₁₀ amplitude, relative to its mean")
        row[0].set_ylabel(literal(sample.label), fontsize="small")
    return figure


def band_noise(like: Tensor, cutoff: float, low_pass: bool, generator: torch.Generator) -> Tensor:
    """Gaussian noise of a fixed power, within `cutoff` of the lowest frequency or of the highest."""
    rows, columns = (2 * torch.fft.fftfreq(side).abs() for side in like.shape[-2:])
    if not low_pass:
        rows, columns = rows.max() - rows, columns.max() - columns
    noise = torch.fft.ifft2(
        torch.fft.fft2(torch.randn(like.shape, generator=generator)) * (rows[:, None].maximum(columns) <= cutoff)
    ).real
    return (NOISE_RMS * noise / noise.square().mean((1, 2, 3), keepdim=True).sqrt()).to(like)


@torch.no_grad()
def noise_curves(samples: Sequence[Sample]) -> Figure:
    figure, (panels,) = grid(1, 2, 4.4, 3.4)
    for axes, low_pass in zip(panels, (True, False), strict=True):
        for sample in samples:
            generator, right = seeded(), []
            for images, labels in sample.batches():
                noisy = ((images + band_noise(images, cutoff, low_pass, generator)).clamp(0, 1) for cutoff in _CUTOFFS)
                right.append(torch.stack([sample.model(batch).argmax(1) == labels for batch in noisy], 1))
            axes.plot(_CUTOFFS, 100 * torch.cat(right).float().mean(0).cpu(), marker=".")
        axes.set_title(f"{'Low' if low_pass else 'High'}-pass noise, RMS {NOISE_RMS}")
        finish_plot(
            axes,
            "bandwidth, as a share of all frequencies",
            "accuracy (%)",
            [sample.label for sample in samples] if low_pass else [],
        )
    panels[1].sharey(panels[0])
    panels[1].autoscale()
    return figure
