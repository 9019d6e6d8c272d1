"""Turn a checkpoint of the papers' own code into a run folder.

The file says neither how images were normalised nor whether it is a SortNet. Give the preset that it was trained
under, or --input-size, --mean and --std. With --data-dir or --dataset the run is evaluated too.
"""

import argparse
from typing import Any

from ..training import importing
from ..training.presets import FLAGS
from .flags import add_fields
from .output import print_results


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="the authors' .pth file")
    parser.add_argument("--preset", help="the preset of the dataset and method, such as cifar10 or sortnet-mnist-e03")
    parser.add_argument("--keep", help="a SortNet's q, the chance that training kept an input")
    add_fields(parser, (FLAGS[name] for name in importing.FLAGS))


def run(flags: dict[str, Any], command: str) -> None:
    imported = importing.import_checkpoint(command=command, **flags)
    if imported.results["images"]:
        print_results(str(imported.folder), imported.results)
    print(f"Imported as {imported.results['settings']['model']} into {imported.folder}")
