"""Take away or replace one ingredient of an ℓ∞-dist net's training at a time.

python recipes/linf_dist_ablations.py --data-dir DIR [--seeds 0] [any flag of linf train]

Every row shares the full method's settings. Running the script again resumes it.
"""

import argparse
from pathlib import Path
from statistics import fmean

import linf_plugins

FULL = {"model": "linf_dist_tiny", "relaxation": "lp", "epochs": 2, "attacks": []}
# A name, settings, and arguments of the model.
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

    lines = []
    for name, change, kwargs in CHANGES:
        runs = []
        for seed in args.seeds:
            own = {"model_kwargs": size | kwargs, "seed": seed, "experiment": f"{name}-seed{seed}"}
            resume = (args.output / own["experiment"] / "args.yaml").exists()
            runs.append(linf_plugins.train(**flags | change | own, resume=resume))
        clean, certified = (fmean(run.results[key] for run in runs) for key in ("clean", "certified"))
        lines.append(f"{name}: clean {clean:.2f}, certified {certified:.2f}")
    print("\n".join(lines))
