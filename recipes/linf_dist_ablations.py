"""Take away or replace one ingredient of an ℓ∞-dist net's training at a time.

python recipes/linf_dist_ablations.py --data-dir DIR [--seeds 0] [any flag of linf train]

Every row shares the full method's settings. Running the script again resumes it.
"""

import argparse
import sys
from pathlib import Path
from statistics import fmean

from linf_plugins.cli import main
from linf_plugins.runs import Run

FULL = "--model linf_dist_tiny --relaxation lp --epochs 2 --attacks none"
# A name, flags, and arguments of the model.
CHANGES = [
    ("full", "", ""),
    ("no-relaxation", "--relaxation none", ""),
    ("no-identity", "", "diagonal=0"),
    ("no-centring", "", "centring=none"),
    ("batch-norm", "", "centring=batch-norm"),
    ("l2-decay", "--decay-p 2", ""),
    ("no-decay", "--weight-decay 0", ""),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--model-kwargs", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--seeds", nargs="+", default=["0"])
    parser.add_argument("--output", type=Path, default=Path("runs/ablations"))
    args, training_flags = parser.parse_known_args()

    lines = []
    for name, flags, kwargs in CHANGES:
        model = ["--model-kwargs", "depth=4", "width=800", *args.model_kwargs, *kwargs.split()]
        runs = [Run(args.output / f"{name}-seed{seed}") for seed in args.seeds]
        for run, seed in zip(runs, args.seeds, strict=True):
            place = ["--output", str(args.output), "--experiment", run.folder.name, *["--resume"] * run.started]
            if status := main(
                ["train", *FULL.split(), *training_flags, *flags.split(), *model, "--seed", seed, *place]
            ):
                sys.exit(status)
        clean, certified = (fmean(run.results()[key] for run in runs) for key in ("clean", "certified"))
        lines.append(f"{name}: clean {clean:.2f}, certified {certified:.2f}")
    print("\n".join(lines))
