"""Draw a figure.

radius: certified accuracy against radius. training: loss, accuracy and p. pyramid: an image, each level
and the result. attention: a ViT's attention, single and averaged. fourier: the spectra of pixel and pyramid
perturbations. noise: accuracy under low-pass and high-pass noise.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from .. import analysis
from ..errors import UsageError
from ..evaluation import Protocol, Subject, Suite
from ..runs import atomic
from ..training import values
from .eval import add_model_flags, subject_from, suite_from
from .flags import add_flag, output_file

_IMAGES = 1000
_LARGE_IMAGES = 64
_OF_SAMPLES: dict[str, Callable[[list[analysis.Sample], float | None], Figure]] = {
    "radius": analysis.radius_curves,
    "pyramid": lambda samples, _: analysis.pyramid_levels(samples[0]),
    "attention": lambda samples, _: analysis.attention_maps(samples),
    "fourier": lambda samples, _: analysis.fourier_maps(samples),
    "noise": lambda samples, _: analysis.noise_curves(samples),
}


def _figure_file(value: str) -> Path:
    if (path := output_file(value)).suffix[1:].lower() not in analysis.FORMATS:
        raise UsageError(f"expected a name that ends in {', '.join(analysis.FORMATS)}")
    return path


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("figure", choices=["training", *_OF_SAMPLES])
    parser.add_argument("models", nargs="+", metavar="MODEL", help="run folders or timm names")
    add_model_flags(parser)
    add_flag(
        parser,
        "--output",
        "-o",
        parse=values.several(_figure_file),
        metavar="FILE",
        help="PNG, SVG or PDF files; by default FIGURE.png",
    )


def sample_of(subject: Subject, suite: Suite, limit: int | None = None) -> analysis.Sample:
    """Unless a limit is given, a figure takes 1,000 images at most, or 64 large ones."""
    most = _IMAGES if subject.takes_small_images else _LARGE_IMAGES
    suite = replace(suite, limit=limit or min(suite.limit or most, most))
    model, split = suite.images_for(subject)
    return analysis.Sample(subject, model, partial(suite.batches, subject, split))


def run(args: argparse.Namespace) -> None:
    if args.figure == "pyramid" and len(args.models) > 1:
        raise UsageError("the pyramid figure shows one model")
    subjects = [subject_from(args, name) for name in args.models]
    if args.figure == "training":
        figure = analysis.training_curves(subjects)
    else:
        samples = [sample_of(subject, suite_from(args, Protocol()), args.limit) for subject in subjects]
        figure = _OF_SAMPLES[args.figure](samples, subjects[0].eps if args.eps is None else args.eps)
    for path in args.output or [Path(f"{args.figure}.png")]:
        with atomic(path) as partial_path:
            partial_path.write_bytes(analysis.render(figure, path.suffix[1:].lower()))
        print(f"Written to {path}")
