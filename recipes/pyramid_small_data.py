"""Where the pyramid helps: a small ViT that overfits a subset of CIFAR-10, under each adversary.

    python recipes/pyramid_small_data.py STUDY --data-dir CIFAR10 [--seeds 0 1 2] [--only VARIANT] [flags of linf train]

It prints each variant's clean and corrupted accuracy on the test set, as a mean over the seeds. Finished runs and
evaluations are kept, and unfinished ones resumed, so the script can be run again after a kill.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean, stdev

from matplotlib.figure import Figure

import linf_plugins

# Each variant's name, and the settings in which it differs from pyramid-vit-small-data.
# A name means the same in every study.
NONE = {"adversary": "none"}
RANDAUGMENT = {"aa": "rand-m9-n2"}
TUNED = {"preset": "pyramid-vit-randaugment"}
STRENGTHS = (0.125, 0.5, 1)
STUDIES = {
    "randaugment": {
        "tuned-none": TUNED | NONE,
        "tuned-pyramid": TUNED,
        "tuned-none-equal-time": TUNED | NONE | {"epochs": 400},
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


def scores(name: str, settings: dict, output: Path, corrupted: dict) -> dict[str, float]:
    """Train one run and evaluate it on corrupted images, unless that has been done."""
    folder, preset = output / name, {"preset": "pyramid-vit-small-data"}
    resume = (folder / "args.yaml").exists()
    results = linf_plugins.train(**preset | settings, output=output, experiment=name, resume=resume).results
    file = output / f"{name}-corrupted.json"
    if not file.exists():
        linf_plugins.evaluate(folder, corrupt=True, json=file, **corrupted)
    saved = results["settings"]
    strength = 0 if saved["adversary"] == "none" else saved["attack_strength"]
    return {"clean": results["clean"], "corrupted": json.loads(file.read_text())["corrupted"], "strength": strength}


def summary(values: list[float]) -> str:
    return f"{fmean(values):.2f} ± {stdev(values):.2f}" if len(values) > 1 else f"{values[0]:.2f}"


def draw_against_strength(variants: list[list[dict[str, float]]], path: Path) -> None:
    figure = Figure((5.5, 3.6), layout="constrained")
    axes, variants = figure.subplots(), sorted(variants, key=lambda runs: runs[0]["strength"])
    for key in ("clean", "corrupted"):
        means = [fmean(run[key] for run in runs) for runs in variants]
        axes.plot([runs[0]["strength"] for runs in variants], means, marker="o", label=key)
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
    parser.add_argument("--limit", help="test images to corrupt; by default all")
    parser.add_argument("--severities", nargs="+", default=["1", "2"], help="of the corruptions")
    args, training_flags = parser.parse_known_args()
    variants = STUDIES[args.study]
    if unknown := set(args.only or ()) - variants.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(variants)}")
    flags = linf_plugins.parse_flags(["train", *training_flags])
    corrupted = {"limit": args.limit, "severities": args.severities}

    table = {
        name: [
            scores(f"{name}-seed{seed}", flags | variant | {"seed": seed}, args.output, corrupted)
            for seed in args.seeds
        ]
        for name, variant in variants.items()
        if name in (args.only or variants)
    }
    for name, runs in table.items():
        print(
            f"{name}: clean {summary([r['clean'] for r in runs])}, corrupted {summary([r['corrupted'] for r in runs])}"
        )
    if args.study == "strength":
        draw_against_strength(list(table.values()), args.output / "strength.png")
