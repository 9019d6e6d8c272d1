"""Train ℓ∞-dist nets and the paper's baselines on Fashion-MNIST at an equal budget, and compare them.

python recipes/compare_baselines.py --data-dir FASHION_MNIST [--epochs 8] [any flag of linf compare]

The budget is about the same time on a CPU, the same batch size, and for the fully connected nets the same width.
Running the script again resumes it.
"""

import argparse
import math
from pathlib import Path

import linf_plugins

MODELS = {
    "linf-dist": {"model": "linf_dist_tiny"},
    "linf-dist-hybrid": {"model": "linf_dist_hybrid_tiny"},
    "relu-ibp": {"model": "relu_mlp_tiny"},
    "relu-crown-ibp": {"model": "relu_mlp_tiny", "loss": "crown-ibp"},
    "relu-conv-ibp": {"model": "relu_conv_tiny", "model_kwargs": {}},
    # CROWN's bound is used only while ε warms up, and takes most of the time.
    "relu-conv-crown-ibp": {"model": "relu_conv_tiny", "model_kwargs": {}, "loss": "crown-ibp", "eps_warmup": 0.15},
    "groupsort": {"model": "groupsort_mlp_tiny"},
}
EPOCHS_IN_EQUAL_TIME = {"relu-crown-ibp": 0.5, "relu-conv-crown-ibp": 0.5, "groupsort": 2.5}
"""How many epochs a model trains for each epoch of the ℓ∞-dist net. For the other models it is 1."""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--data-dir", help="by default the sample inside the package")
    parser.add_argument("--epochs", type=int, default=8, help="the epochs of the ℓ∞-dist net")
    parser.add_argument("--width", default="1024")
    parser.add_argument("--output", type=Path, default=Path("runs/baselines"))
    args, comparison_flags = parser.parse_known_args()

    runs = []
    for name, model in MODELS.items():
        epochs = math.ceil(args.epochs * EPOCHS_IN_EQUAL_TIME.get(name, 1))
        budget = {"epochs": epochs, "batch_size": 256, "model_kwargs": {"width": args.width}}
        place = {"output": args.output, "experiment": name, "resume": (args.output / name / "args.yaml").exists()}
        runs.append(str(linf_plugins.train(train_data=args.data_dir, **budget | model, **place).folder))
    table = ["--published", "fashion-mnist", "--output", str(args.output / "comparison")]
    raise SystemExit(linf_plugins.main(["compare", *runs, *table, *comparison_flags]))
