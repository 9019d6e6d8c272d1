"""Compare ℓp with log-sum-exp, at equal epochs and at about equal time.

python recipes/compare_relaxations.py --data-dir DIR [--depth 3] [--epochs 2] [--seeds 0 1 2] [any flag of linf train]

Each relaxation uses its own tuned defaults. Running the script again resumes it.
"""

import argparse
from pathlib import Path

import linf_plugins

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

    budgets = [("lp", args.epochs), ("lse", args.epochs), ("lse", round(args.speed_up * args.epochs))]
    folders = []
    for relaxation, epochs in budgets:
        variant = {"relaxation": relaxation, "epochs": epochs, "experiment": f"depth{args.depth}-{relaxation}-{epochs}"}
        runs = linf_plugins.train(**{"model": "linf_dist_tiny"} | flags | variant, seed=args.seeds, resume=True)
        folders += [str(run.folder) for run in runs]

    table = ["--group-seeds", "--baseline", folders[0], "--columns", "clean", "certified", "seconds_per_epoch"]
    raise SystemExit(linf_plugins.main(["compare", *folders, *table, "--output", str(args.output / "comparison")]))
