"""Train the nets of a packaged model, take their median if there are several, prune the result, and evaluate it.

    python recipes/reproduce_weights.py TAG --data-dir DIR [flags of linf train]

The model is written to OUTPUT/TAG. Running the script again resumes it. Another processor rounds differently, so the
weights will not be identical to the packaged ones.
"""

import argparse
from pathlib import Path

import linf_plugins

MEMBERS = {
    "e03_mnist": {"mnist-warp": [0, 1, 2, 3, 4], "mnist-long": [42], "mnist-member": [0, 1, 2]},
    "e01_fmnist": {
        "fashion-mnist-pooled": list(range(8)),
        "fashion-mnist-long": [0, 1, 2, 3],
        "fashion-mnist-member": [4],
    },
    "e8_cifar10": {"cifar10-member": [0, 1, 42], "cifar10-long": [42], "cifar10-lse-member": [42]},
    "e1_tinyimagenet": {"tiny-imagenet-small": [42]},
}
"""For each tag of linf_ensemble or linf_pruned, the presets of its nets and their seeds."""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("tag", choices=MEMBERS)
    parser.add_argument("--data-dir", required=True)
    parser.add_argument("--output", type=Path, default=Path("runs/reproduced"))
    args, training_flags = parser.parse_known_args()
    settings = {"attacks": [], "data_dir": args.data_dir} | linf_plugins.parse_flags(["train", *training_flags])
    reserved = sorted(settings.keys() & {"preset", "seed", "experiment", "resume"})
    if reserved:
        parser.error(f"this recipe sets --{reserved[0]} itself")

    members = []
    for preset, seeds in MEMBERS[args.tag].items():
        runs = linf_plugins.train(
            **settings, preset=preset, seed=seeds, output=args.output, experiment=preset, resume=True
        )
        members += [run.folder for run in runs]

    folder = args.output / args.tag
    if not (folder / "config.json").exists():
        model = linf_plugins.ensemble(members, median=True) if len(members) > 1 else members[0]
        linf_plugins.prune(model, args.data_dir, folder, half=True)
    results = linf_plugins.evaluate(folder, args.data_dir, attacks=[])
    print(f"{folder}: {results['clean']:.2f}% clean, {results['certified']:.2f}% certified")
