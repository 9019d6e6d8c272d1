"""Measure clean, attacked, certified and corrupted accuracy.

Misclassified and certified images are not attacked. A killed evaluation goes on where it stopped.
"""

import argparse
import csv
import io
from pathlib import Path
from typing import Any

from ..data.corruptions import stored_corruptions
from ..errors import UsageError
from ..evaluation import ATTACKS, Outcomes, Protocol, Subject, Suite, has_relaxation, load_subject
from ..runs import write_json, write_text
from ..training import values
from ..training.job import choose_device
from .flags import add_flag, add_settings, output_file
from .output import print_results


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    """Flags for loading models and their images."""
    add_settings(parser, "data_dir", "dataset", "dataset_download", "workers", "device", "seed")
    add_settings(parser, "model_kwargs", "num_classes", "img_size", "crop_pct", "mean", "std")
    parser.add_argument("--checkpoint", help="weights for a timm name, in place of its pretrained ones")
    parser.add_argument("--split", help="by default test, or else validation, or else the whole folder")
    add_flag(parser, "--limit", parse=values.whole(1), metavar="N", help="take the first N images")
    add_flag(parser, "--batch-size", "-b", parse=values.whole(1), help="by default 256, or 16 for images above 64 × 64")
    add_flag(parser, "--eps", parse=values.radius, help="the radius; by default the one that the weights were made for")


def add_protocol_flags(parser: argparse.ArgumentParser, default: str) -> None:
    add_flag(
        parser,
        "--attacks",
        parse=values.several(values.one_of(*ATTACKS, "none")),
        metavar="NAME",
        help=f"any of {', '.join(ATTACKS)}, or none; by default {default}",
    )
    parser.add_argument("--audit", action="store_true", help="attack the certified images too, and fail if one breaks")
    parser.add_argument("--corrupt", action="store_true", help="also apply ImageNet-C's fifteen corruptions on the fly")
    add_flag(
        parser,
        "--severities",
        parse=values.several(values.one_of(*"12345")),
        default="12345",
        metavar="N",
        help="of the corruptions; by default 1 to 5",
    )


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a run folder or a timm name")
    add_model_flags(parser)
    add_protocol_flags(parser, "pgd, with relaxed for ℓ∞-dist nets, where there is a radius")
    add_flag(parser, "--json", parse=output_file, metavar="FILE", help="write the results here")
    add_flag(parser, "--per-image", parse=output_file, metavar="FILE", help="write each image's verdicts here, as CSV")


def subject_from(args: argparse.Namespace, name: str) -> Subject:
    data = {key: getattr(args, key) for key in ("img_size", "crop_pct", "mean", "std")}
    kwargs: dict[str, Any] = {"num_classes": args.num_classes, **(args.model_kwargs or {})}
    return load_subject(name, choose_device(args.device), args.checkpoint, data, **kwargs)


def suite_from(args: argparse.Namespace, protocol: Protocol, **more: Any) -> Suite:
    names = "data_dir", "dataset", "dataset_download", "split", "limit", "batch_size", "workers"
    return Suite(protocol, **{name: getattr(args, name) for name in names}, **more)


def evaluation_from(args: argparse.Namespace, eps: float | None, attacks: list[str], audit: bool) -> Suite:
    protocol = Protocol(eps, [name for name in dict.fromkeys(attacks) if name != "none"], audit, args.seed)
    return suite_from(args, protocol, corrupt=args.corrupt, severities=tuple(sorted(set(map(int, args.severities)))))


def _write_verdicts(path: Path, outcomes: Outcomes) -> None:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["image", *outcomes.flags])
    writer.writerows(zip(range(len(outcomes)), *outcomes.flags.values(), strict=True))
    write_text(path, text.getvalue())


def run(args: argparse.Namespace) -> None:
    subject = subject_from(args, args.model)
    eps = subject.eps if args.eps is None else args.eps
    attackable = eps is not None and not stored_corruptions(args.data_dir)
    attacks = args.attacks or ["pgd", *["relaxed"] * has_relaxation(subject.model)] * attackable
    suite = evaluation_from(args, eps, attacks, args.audit)
    results, outcomes = suite.run(subject)
    print_results(subject.name, results)
    if args.json:
        write_json(args.json, results)
    if args.per_image:
        if outcomes is None:
            raise UsageError("--per-image does not apply to a corrupted copy of a dataset")
        _write_verdicts(args.per_image, outcomes)
    suite.discard_journals()
