"""Train an ℓ∞-dist net from a preset, by default fashion-mnist-quick.

python recipes/train_linf_dist.py [PRESET] --data-dir DIR [any flag of linf train]
torchrun --nproc-per-node 8 recipes/train_linf_dist.py [PRESET] --data-dir DIR
"""

import sys

import linf_plugins

if __name__ == "__main__":
    words = sys.argv[1:]
    preset = words.pop(0) if words and not words[0].startswith("-") else "fashion-mnist-quick"
    sys.exit(linf_plugins.main(["train", "--preset", preset, *words]))
