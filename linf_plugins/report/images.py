"""Figures made of images: adversarial examples, the levels of a pyramid attack, attention maps and spectra."""

import math
import textwrap
from collections.abc import Sequence

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.models import VisionTransformer
from torch import Tensor

from ..attacks import PyramidAttack
from ..attacks.pyramid import per_level, scales_for
from ..certification import search_radius
from ..evaluation import ATTACKS, AdversarialExamples, Evaluation, describe_data, measures_in, radius_text
from ..utils.errors import UsageError
from .curves import Series, create_grid, escape_math

MAX_CANDIDATES = 64
MAX_EXAMPLES = 8
PYRAMID_CANDIDATES = 16
MAX_PYRAMID_IMAGES = 3
MAX_ATTENTION_IMAGES = 4


def _show_map(axes: Axes, values: Tensor, title: str = "", colormap: str | None = None) -> AxesImage:
    axes.set(xticks=[], yticks=[])
    axes.set_title(escape_math(title), fontsize="medium")
    return axes.imshow(values.detach().float().cpu().numpy(), cmap=colormap, interpolation="nearest")


def _show_image(axes: Axes, image: Tensor, title: str = "") -> None:
    """Draw a grey or RGB image of shape (C, H, W) with values in [0, 1]."""
    _show_map(axes, image.expand(3, -1, -1).permute(1, 2, 0).clamp(0, 1), title)


def _class_name(evaluation: Evaluation, label: int) -> str:
    """Return a name that fits under an image. ImageNet's class IDs are replaced by words."""
    name = evaluation.class_name(label)
    subset = infer_imagenet_subset({"num_classes": evaluation.loaded.num_classes})
    if subset:
        info = ImageNetInfo(subset)
        if name in info.label_names():
            name = info.label_name_to_description(name)
        elif name.isdecimal() and evaluation.classes == info.num_classes():
            name = info.index_to_description(label)
    name = f"class {name}" if name.isdecimal() else name.partition(",")[0].replace("_", " ")
    return textwrap.shorten(name, 18, placeholder="…")


def _write_prediction(axes: Axes, evaluation: Evaluation, prediction: int, label: int, suffix: str = "") -> None:
    mark, color = ("✓", "darkgreen") if prediction == label else ("✗", "firebrick")
    axes.set_xlabel(escape_math(f"{mark} {_class_name(evaluation, prediction)}{suffix}"), color=color, fontsize="small")


def _choose_examples(is_correct: Tensor, survives: Tensor) -> Tensor:
    """Return the indices of an even mix of surviving, broken and misclassified images, in that order."""
    kinds = torch.where(is_correct, 1 - survives.long(), 2)
    rank_in_kind = torch.nn.functional.one_hot(kinds, 3).cumsum(0).gather(1, kinds[:, None])[:, 0]
    chosen = (3 * rank_in_kind + kinds).argsort()[:MAX_EXAMPLES]
    return chosen[kinds[chosen].argsort(stable=True)]


def adversarial_examples(series: Series, eps: float | None) -> Figure:
    """Show images with their predictions and certified radii, above what the configured attacks made of them."""
    sample = series.evaluations[0].sample(min(series.sample_size or MAX_CANDIDATES, MAX_CANDIDATES))
    if not eps and sample.config.attacks is None:
        raise UsageError("the examples need a radius: give --eps, such as 0.1 or 8/255, or --attacks none")
    attacks = [ATTACKS[name] for name in sample.attack_names(eps)]
    bounded = [attack for attack in attacks if attack.within_eps]
    if bounded and len(bounded) < len(attacks):
        raise UsageError("the examples figure cannot mix attacks within --eps with those that have their own budget")
    is_certifiable = not sample.loaded.why_not_certifiable
    # An audit attacks the certified images too, so that the figure can show perturbations that fail.
    sample = sample.with_settings(audit=is_certifiable and bool(bounded))
    results = sample.results(eps)
    sample.discard_journal()
    assert results.outcomes and results.outcomes.examples
    examples = results.outcomes.examples
    chosen = _choose_examples(
        examples.predictions == examples.labels, examples.adversarial_predictions == examples.labels
    )
    examples = AdversarialExamples(*(tensor[chosen] for tensor in examples))

    figure, (top, *bottom) = create_grid(2 if attacks else 1, len(chosen), 1.6, 2.3)
    for column, label in enumerate(examples.labels.tolist()):
        image = examples.images[column]
        suffix = ""
        if is_certifiable:
            radius = search_radius(sample.model, image[None], domain=sample.proof_domain)
            suffix = f"\nradius {math.floor(1000 * float(radius)) / 1000:.3f}"  # never round a certificate up
        _show_image(top[column], image, _class_name(sample, label))
        _write_prediction(top[column], sample, int(examples.predictions[column]), label, suffix)
        for row in bottom:
            if examples.attacked[column]:
                _show_image(row[column], examples.adversarial[column])
                _write_prediction(row[column], sample, int(examples.adversarial_predictions[column]), label)
            else:
                row[column].set(xticks=[], yticks=[], aspect="equal", frame_on=False)
                row[column].text(0.5, 0.5, "not attacked", ha="center", va="center", color="grey", fontsize="small")
    top[0].set_ylabel("image")
    title = f"{series.label} on {describe_data(sample.split.dataset, sample.split.role)}"
    for row in bottom:
        row[0].set_ylabel(f"attacked, ε = {radius_text(eps or 0)}" if bounded else "attacked")
        headings = measures_in(results)
        title += f", under {' and '.join(headings[name] for name in results['settings']['attacks'])}"
    figure.suptitle(escape_math(title), wrap=True)
    return figure


def pyramid_attack(evaluation: Evaluation) -> PyramidAttack:
    """Return the pyramid attack that the run was trained with, or else the paper's, scaled to the image size."""
    loaded = evaluation.loaded
    args = loaded.run.args() if loaded.run else {}
    if "pyramid" not in args.get("adversary", ""):
        return PyramidAttack(evaluation.model, scales_for(min((loaded.description.input_size or ())[1:])))
    multipliers = [args.get("attack_strength", 1) * multiplier for multiplier in args["pyramid_multipliers"]]
    limits = per_level(args["pyramid_eps"])
    steps = args.get("attack_steps", 5)
    return PyramidAttack(evaluation.model, args["pyramid_scales"], multipliers, limits, args["attack_alpha"], steps)


def pyramid_levels(evaluation: Evaluation) -> Figure:
    """Show some images, each level of their pyramid perturbation, and the result."""
    images, labels = evaluation.first(PYRAMID_CANDIDATES)
    with torch.no_grad():
        predictions = evaluation.model(images).argmax(1)
    # Prefer correctly classified images, because the others need no attack.
    chosen = (predictions != labels).int().argsort(stable=True)[:MAX_PYRAMID_IMAGES]
    attack = pyramid_attack(evaluation)
    adversarial, levels = attack(images[chosen], labels[chosen], return_levels=True)
    with torch.no_grad():
        adversarial_predictions = evaluation.model(adversarial).argmax(1)

    figure, rows = create_grid(len(chosen), len(levels) + 2, 1.9, 2.2)
    for row, (index, (first, *middle, last)) in enumerate(zip(chosen.tolist(), rows, strict=True)):
        label = int(labels[index])
        _show_image(first, images[index], "" if row else "image")
        first.set_ylabel(escape_math(_class_name(evaluation, label)))
        _write_prediction(first, evaluation, int(predictions[index]), label)
        for axes, scale, level in zip(middle, attack.scales, levels, strict=True):
            amplitude = float(level.abs().max())
            stretched = 0.5 + level[row] / (2 * amplitude or 1)
            _show_image(axes, stretched, "" if row else f"{scale} × {scale} blocks\n±{255 * amplitude:.3g}/255")
        _show_image(last, adversarial[row], "" if row else "attacked")
        _write_prediction(last, evaluation, int(adversarial_predictions[row]), label)
    return figure


@torch.no_grad()
def attention(evaluation: Evaluation, images: Tensor) -> Tensor:
    """Return the class token's attention to each patch in the last block, averaged over the heads.

    For a ViT that pools its tokens, return the mean attention of all tokens.
    """
    vit = evaluation.loaded.model
    if not isinstance(vit, VisionTransformer):
        raise UsageError(
            f"attention maps need a timm VisionTransformer, but {evaluation.loaded.name} is a {type(vit).__name__}"
        )
    layer = vit.get_submodule(f"blocks.{len(vit.blocks) - 1}.attn")
    captured: list[Tensor] = []
    was_fused = layer.fused_attn
    layer.fused_attn = False  # type: ignore[assignment]  # only the unfused path computes the attention weights
    try:
        dropout = layer.get_submodule("attn_drop")
        with dropout.register_forward_hook(lambda _layer, _inputs, weights: captured.append(weights.mean(1))):
            evaluation.model(images)
    finally:
        layer.fused_attn = was_fused
    weights = captured[0][:, 0] if vit.global_pool == "token" else captured[0].mean(1)
    return weights[:, vit.num_prefix_tokens :].unflatten(1, vit.patch_embed.dynamic_feat_size(images.shape[2:]))


def _mean_attention(samples: Sequence[Evaluation]) -> Tensor:
    """Return each image's attention map, averaged over the seeds."""
    maps = [torch.cat([attention(sample, images) for images, _ in sample.batches()]) for sample in samples]
    return torch.stack(maps).mean(0)


def attention_maps(series: Sequence[Series]) -> Figure:
    """Show a few images, each model's attention maps for them, and its mean map over the whole sample."""
    images, _ = series[0].samples[0].first(MAX_ATTENTION_IMAGES)
    figure, (top, *rows) = create_grid(len(series) + 1, len(images) + 1, 1.9, 2.0)
    for axes, image in zip(top[:-1], images, strict=True):
        _show_image(axes, image)
    top[-1].axis("off")
    for row, model in zip(rows, series, strict=True):
        maps = _mean_attention(model.samples)
        for axes, single in zip(row[:-1], maps, strict=False):
            _show_map(axes, single, colormap="magma")
        _show_map(row[-1], maps.mean(0), f"mean of {len(maps):,}", "magma")
        row[0].set_ylabel(escape_math(textwrap.fill(model.label, 24)), fontsize="small")
    return figure


def spectrum(perturbation: Tensor) -> Tensor:
    """Return each image's amplitude spectrum, averaged over the channels, with zero frequency in the centre."""
    return torch.fft.fftshift(torch.fft.fft2(perturbation, norm="ortho").abs().mean(1), (-2, -1))


def _perturbation_spectra(sample: Evaluation) -> Tensor:
    """Return the mean spectrum of a pixel attack's perturbations, stacked on that of a pyramid attack's."""
    spectra = []
    for attack in (PyramidAttack(sample.model, (1,), (1,), 4 / 255), pyramid_attack(sample)):
        batches = [spectrum(attack(images, labels) - images) for images, labels in sample.batches()]
        spectra.append(torch.cat(batches).mean(0))
    return torch.stack(spectra)


def fourier_maps(series: Sequence[Series]) -> Figure:
    """Show the mean spectra of pixel and pyramid perturbations, with a row for each model."""
    figure, rows = create_grid(len(series), 2, 3.3, 3.0)
    for row, model in zip(rows, series, strict=True):
        spectra = torch.stack([_perturbation_spectra(sample) for sample in model.samples]).mean(0)
        relative = spectra / spectra.mean((1, 2), keepdim=True).clamp_min(1e-12)
        maps = relative.clamp_min(1e-3).log10()
        for axes, name, values in zip(row, ("pixel", "pyramid"), maps, strict=True):
            drawn = _show_map(axes, values, name, "viridis")
            drawn.set_clim(float(maps.min()), float(maps.max()))
        figure.colorbar(drawn, ax=row, shrink=0.8, label="log₁₀ amplitude, relative to its mean")
        row[0].set_ylabel(escape_math(textwrap.fill(model.label, 36)), fontsize="small")
    return figure
