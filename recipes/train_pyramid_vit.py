"""Train a model with pyramid adversarial training from a preset, by default pyramid-vit-b16.

python recipes/train_pyramid_vit.py [PRESET] --data-dir DIR [any flag of linf train]
torchrun --nproc-per-node 8 recipes/train_pyramid_vit.py [PRESET] --data-dir DIR
"""

import sys

import linf_plugins

if __name__ == "__main__":
    words = sys.argv[1:]
    preset = words.pop(0) if words and not words[0].startswith("-") else "pyramid-vit-b16"
    sys.exit(linf_plugins.main(["train", "--preset", preset, *words]))
