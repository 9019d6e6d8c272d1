"""Store an ℓ∞-dist net's weights in a fraction of the space, as `linf_plugins.pack_weights` does.

python recipes/pack_weights.py RUN FILE
"""

import argparse

import linf_plugins

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", help="a fully connected net or an ensemble of them: a folder, or a timm name")
parser.add_argument("file")
parser.add_argument("--data-dir", help="by default a run's own")
parser.add_argument("--noise", help="how far each pixel of a copy moves; by default the net's radius")
try:
    linf_plugins.pack_weights(**vars(parser.parse_args()))
except linf_plugins.UsageError as error:
    parser.error(str(error))
