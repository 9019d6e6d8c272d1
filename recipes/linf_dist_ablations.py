"""Remove or replace one component of an ℓ∞-dist net's training at a time, and compare with the full method.

python recipes/linf_dist_ablations.py --data-dir DIR [--seeds 0] [any flag of linf train]

Every row shares the full method's settings. Running the script again resumes it.
"""

import argparse
from pathlib import Path

import linf_plugins

FULL = {"model": "linf_dist_tiny", "relaxation": "lp", "epochs": 2, "attacks": []}
# Each variant's name, its training settings and its model arguments.
CHANGES = [
    ("full", {}, {}),
    ("no-relaxation", {"relaxation": "none"}, {}),
    ("no-identity", {}, {"diagonal": 0}),
    ("no-centring", {}, {"centring": "none"}),
    ("batch-norm", {}, {"centring": "batch-norm"}),
    ("l2-decay", {"decay_p": 2}, {}),
    ("no-decay", {"weight_decay": 0}, {}),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--seeds", nargs="+", default=["0"])
    parser.add_argument("--output", type=Path, default=Path("runs/ablations"))
    args, training_flags = parser.parse_known_args()
    flags = FULL | linf_plugins.parse_flags(["train", *training_flags]) | {"output": args.output}
    size = {"depth": 4, "width": 800, **flags.pop("model_kwargs", {})}

    folders = []
    for name, change, kwargs in CHANGES:
        variant = {**change, "model_kwargs": size | kwargs, "experiment": name}
        runs = linf_plugins.train(**flags | variant, seed=args.seeds, resume=True)
        folders += [str(run.folder) for run in runs]

    table = ["--group-seeds", "--baseline", folders[0], "--columns", "clean", "certified"]
    raise SystemExit(linf_plugins.main(["compare", *folders, *table, "--output", str(args.output / "comparison")]))
