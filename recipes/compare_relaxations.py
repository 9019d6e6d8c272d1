"""Compare ℓp with log-sum-exp, at equal epochs and at about equal time.

python recipes/compare_relaxations.py --data-dir DIR [--depth 3] [--epochs 2] [--seeds 0 1 2] [any flag of linf train]

Each relaxation brings its own tuned defaults. Running the script again resumes it.
"""

import argparse
import csv
from pathlib import Path
from statistics import fmean

import linf_plugins


def seconds_of(run: linf_plugins.TrainedRun) -> float:
    with (run.folder / "summary.csv").open(newline="") as summary:
        return sum(float(row["seconds"]) for row in csv.DictReader(summary))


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

    flags = {"attacks": [], **linf_plugins.parse_flags(["train", *training_flags]), "output": args.output}
    flags["model_kwargs"] = {"depth": args.depth, **flags.get("model_kwargs", {})}

    lines = []
    for relaxation, epochs in (("lp", args.epochs), ("lse", args.epochs), ("lse", round(args.speed_up * args.epochs))):
        runs = []
        for seed in args.seeds:
            name = f"depth{args.depth}-{relaxation}-{epochs}-seed{seed}"
            own = {"relaxation": relaxation, "epochs": epochs, "seed": seed, "experiment": name}
            resume = (args.output / name / "args.yaml").exists()
            runs.append(linf_plugins.train(**{"model": "linf_dist_tiny"} | flags | own, resume=resume))
        clean, certified = ([run.results[key] for run in runs] for key in ("clean", "certified"))
        seconds = fmean(map(seconds_of, runs))
        accuracy = f"clean {fmean(clean):.2f}, certified {fmean(certified):.2f}"
        spread = f"{min(certified):.2f} to {max(certified):.2f}"
        lines.append(f"{relaxation}, {epochs} epochs: {accuracy} ({spread}), {seconds:.0f} s")
    print("\n".join(lines))
