"""Train a small ViT under each variant of a study, at equal epochs, and compare clean and corrupted accuracy.

    python recipes/pyramid_ablations.py adversaries --data-dir CIFAR10 [--epochs 30] [any flag of linf train]

The table also has each variant's paired difference from the first. Running the script again resumes it.
"""

import argparse
import sys
from pathlib import Path

from linf_plugins import main

STUDIES = {
    "adversaries": {
        "standard": "--adversary none",
        "pixel": "--adversary pixel",
        "pyramid": "",
        "pyramid-unmatched": "--no-matched-dropout",
        "universal": "--adversary universal-pyramid",
    },
    "structure": {
        "fine": "--pyramid-scales 1 --pyramid-multipliers 1",
        "patch": "--pyramid-scales 8 --pyramid-multipliers 10",
        "patch-fine": "--pyramid-scales 8 1 --pyramid-multipliers 10 1",
        "pyramid": "",
        "four-levels": "--pyramid-scales 32 16 8 1 --pyramid-multipliers 25 20 10 1",
    },
    "size": {
        "standard": "--adversary none",
        "quarter": "--pyramid-multipliers 5 2.5 0.25",
        "half": "--pyramid-multipliers 10 5 0.5",
        "pyramid": "",
        "double": "--pyramid-multipliers 40 20 2",
    },
    "augmentation": {
        f"{adversary}-m{magnitude}": f"--adversary {adversary} --aa rand-m{magnitude}-n2"
        for magnitude in (2, 5, 10)
        for adversary in ("none", "pyramid")
    },
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--output", type=Path, default=Path("runs/pyramid-ablations"))
    parser.add_argument("--limit", default="10000", help="test images in the comparison")
    parser.add_argument("--severities", nargs="+", default=list("12345"), help="of the corruptions")
    args, training_flags = parser.parse_known_args()

    for name, variant in STUDIES[args.study].items():
        resume = ["--resume"] if (args.output / name / "args.yaml").exists() else []
        place = ["--output", str(args.output), "--experiment", name]
        if status := main(
            ["train", "--preset", "pyramid-vit-cifar10", *place, *training_flags, *variant.split(), *resume]
        ):
            sys.exit(status)

    runs = [str(args.output / name) for name in STUDIES[args.study]]
    shift = ["--corrupt", "--limit", args.limit, "--severities", *args.severities]
    sys.exit(
        main(
            ["compare", *runs, *shift, "--baseline", runs[0], "--output", str(args.output / f"{args.study}-comparison")]
        )
    )
