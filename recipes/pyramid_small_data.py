"""Train a small ViT on a subset of CIFAR-10 under each variant of a study, and compare the variants.

    python recipes/pyramid_small_data.py STUDY --data-dir CIFAR10 [--seeds 0 1 2] [--only VARIANT] [flags of linf train]

The table has each variant's clean and corrupted test accuracy, and its paired difference from the first variant.
Running the script again resumes it.
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

import linf_plugins

# Each variant's name, and the settings in which it differs from pyramid-vit-small-data.
# A name means the same in every study.
NONE = {"adversary": "none"}
RANDAUGMENT = {"aa": "rand-m9-n2"}
TUNED = {"preset": "pyramid-vit-randaugment"}
TRANSFER = {"preset": "pyramid-vit-ti16-transfer"}
DEFAULT_PYRAMID = {
    "pyramid_scales": [64, 16, 1],
    "pyramid_multipliers": [4, 1.6, 1.6],
    "pyramid_eps": "3/255",
    "adversarial_weight": 0.1,
}
STRENGTHS = (0.125, 0.5, 1)
STUDIES = {
    "randaugment": {
        "tuned-none": TUNED | NONE,
        "tuned-pyramid": TUNED,
        "tuned-whole-batch": TUNED | {"attack_fraction": 1},
        "tuned-none-equal-time": TUNED | NONE | {"epochs": 400},
    },
    "transfer": {
        "transfer-none": TRANSFER | NONE,
        "transfer-pyramid": TRANSFER,
        "transfer-default-pyramid": TRANSFER | DEFAULT_PYRAMID,
        "transfer-none-equal-time": TRANSFER | NONE | {"epochs": 15},
    },
    "adversaries": {
        "none": NONE,
        "pixel": {"adversary": "pixel", "pixel_eps": "2/255", "attack_strength": 1},
        "random-pyramid": {"adversary": "random-pyramid", "attack_strength": 1},
        "pyramid": {},
        "unmatched": {"matched_dropout": False},
        "universal": {"adversary": "universal-pyramid", "attack_cooldown": 0.3},
    },
    "baselines": {
        "none-equal-time": NONE | {"epochs": 500},
        "none-randaugment": NONE | RANDAUGMENT,
        "pyramid-randaugment": RANDAUGMENT,
    },
    "structure": {
        "fine": {"pyramid_scales": [1], "pyramid_multipliers": [1]},
        "middle": {"pyramid_scales": [4], "pyramid_multipliers": [10]},
        "middle-fine": {"pyramid_scales": [4, 1], "pyramid_multipliers": [10, 1]},
        "pyramid": {},
        "four-levels": {"pyramid_scales": [16, 8, 4, 1], "pyramid_multipliers": [25, 20, 10, 1]},
    },
    "strength": {"none": NONE, "pyramid": {}, **{f"strength-{s}": {"attack_strength": s} for s in STRENGTHS}},
}


def draw_against_strength(strengths: list[float], rows: linf_plugins.Comparison, path: Path) -> None:
    """Plot each row's clean and corrupted accuracy against the strength of its adversary."""
    figure = Figure((5.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for measure in ("clean", "corrupted"):
        points = sorted(zip(strengths, (row[measure] for row in rows), strict=True))
        axes.plot(*zip(*points, strict=True), marker="o", label=measure)
    axes.set(xlabel="the adversary's strength", ylabel="accuracy (%)")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--seeds", nargs="+", default=["0", "1", "2"])
    parser.add_argument("--only", nargs="+", metavar="VARIANT", help="of the study; by default all")
    parser.add_argument("--output", type=Path, default=Path("runs/pyramid-small-data"))
    parser.add_argument("--limit", help="the number of test images; by default all")
    parser.add_argument("--severities", nargs="+", default=["1", "2"], help="of the corruptions")
    args, training_flags = parser.parse_known_args()
    variants = STUDIES[args.study]
    if unknown := set(args.only or ()) - variants.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(variants)}")
    flags = linf_plugins.parse_flags(["train", *training_flags])

    folders = []
    strengths = []
    for name in args.only or variants:
        settings = {"preset": "pyramid-vit-small-data"} | flags | variants[name]
        runs = linf_plugins.train(**settings, seed=args.seeds, output=args.output, experiment=name, resume=True)
        folders += [run.folder for run in runs]
        strengths.append(runs[0].results["settings"].get("attack_strength", 0))

    rows = linf_plugins.compare(
        folders,
        baseline=folders[0] if len(strengths) > 1 else None,
        group_seeds=True,
        corrupt=True,
        limit=args.limit,
        severities=args.severities,
        output=args.output / f"{args.study}-comparison",
    )
    print((rows.folder / "comparison.md").read_text("utf-8"))
    if args.study == "strength":
        draw_against_strength(strengths, rows, args.output / "strength.png")
