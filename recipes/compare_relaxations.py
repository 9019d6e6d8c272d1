"""Compare ℓp with log-sum-exp, at equal epochs and at about equal time.

python recipes/compare_relaxations.py --data-dir DIR [--depth 3] [--epochs 2] [--seeds 0 1 2] [any flag of linf train]

Each relaxation brings its own tuned defaults. Running the script again resumes it.
"""

import argparse
import sys
from pathlib import Path
from statistics import fmean

from linf_plugins.cli import main
from linf_plugins.runs import Run

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--depth", default="3")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--speed-up", type=float, default=2.5, help="epochs of log-sum-exp in the time of one of ℓp")
    parser.add_argument("--seeds", nargs="+", default=["0", "1", "2"])
    parser.add_argument("--output", type=Path, default=Path("runs/relaxations"))
    args, training_flags = parser.parse_known_args()

    lines = []
    for relaxation, epochs in (("lp", args.epochs), ("lse", args.epochs), ("lse", round(args.speed_up * args.epochs))):
        runs = [Run(args.output / f"depth{args.depth}-{relaxation}-{epochs}-seed{seed}") for seed in args.seeds]
        for run, seed in zip(runs, args.seeds, strict=True):
            flags = (
                f"--model linf_dist_tiny --model-kwargs depth={args.depth} --relaxation {relaxation} --epochs {epochs}"
            )
            place = ["--output", str(args.output), "--experiment", run.folder.name, *["--resume"] * run.started]
            if status := main(["train", *flags.split(), "--seed", seed, "--attacks", "none", *training_flags, *place]):
                sys.exit(status)
        clean, certified = ([run.results()[key] for run in runs] for key in ("clean", "certified"))
        seconds = fmean(sum(row["seconds"] for row in run.summary()) for run in runs)
        accuracy = f"clean {fmean(clean):.2f}, certified {fmean(certified):.2f}"
        spread = f"{min(certified):.2f} to {max(certified):.2f}"
        lines.append(f"{relaxation}, {epochs} epochs: {accuracy} ({spread}), {seconds:.0f} s")
    print("\n".join(lines))
