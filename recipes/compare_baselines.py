"""Train ℓ∞-dist nets and the paper's baselines on Fashion-MNIST at an equal budget, and compare them.

python recipes/compare_baselines.py --data-dir FASHION_MNIST [--epochs 8] [any flag of linf compare]

The budget is the same epochs and batch size, and for the fully connected nets the same width.
Running the script again resumes it.
"""

import argparse
from pathlib import Path

import linf_plugins

MODELS = {
    "linf-dist": {"model": "linf_dist_tiny"},
    "linf-dist-hybrid": {"model": "linf_dist_hybrid_tiny"},
    "relu-ibp": {"model": "relu_mlp_tiny"},
    "relu-crown-ibp": {"model": "relu_mlp_tiny", "loss": "crown-ibp"},
    "relu-conv-ibp": {"model": "relu_conv_tiny", "model_kwargs": {}},
    "groupsort": {"model": "groupsort_mlp_tiny"},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--data-dir", help="by default the sample inside the package")
    parser.add_argument("--epochs", default="8")
    parser.add_argument("--width", default="1024")
    parser.add_argument("--output", type=Path, default=Path("runs/baselines"))
    args, comparison_flags = parser.parse_known_args()
    budget = {"epochs": args.epochs, "batch_size": 256, "model_kwargs": {"width": args.width}}

    runs = []
    for name, model in MODELS.items():
        place = {"output": args.output, "experiment": name, "resume": (args.output / name / "args.yaml").exists()}
        runs.append(str(linf_plugins.train(train_data=args.data_dir, **budget | model, **place).folder))
    table = ["--published", "fashion-mnist", "--output", str(args.output / "comparison")]
    raise SystemExit(linf_plugins.main(["compare", *runs, *table, *comparison_flags]))
