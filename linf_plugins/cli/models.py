"""Commands that build, convert or apply saved models."""

import argparse
from typing import Any

from ..ensembling import ensemble
from ..exporting.export import export, input_shape
from ..runs import output_file
from ..training import importing
from ..training.settings import FLAGS
from .flags import add_fields, add_flag
from .output import print_results


def add_ensemble_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="run folders or timm names")
    parser.add_argument("--output", required=True, metavar="FOLDER", help="a new folder to save it in")
    parser.add_argument("--median", action="store_true", help="take each class's median, which certifies more")
    parser.add_argument(
        "--data-dir", dest="data", metavar="DIR", help="training data, for the median; by default the first run's own"
    )


def run_ensemble(flags: dict[str, Any], command: str) -> None:
    """Join certifiable models into one, whose logits are their mean or median."""
    ensemble(**flags)
    print(f"Written to {flags['output']}")


def add_import_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="the authors' .pth file")
    parser.add_argument("--preset", help="the preset of the dataset and method, such as cifar10 or sortnet-mnist-e03")
    parser.add_argument("--keep", help="a SortNet's q, the chance that training kept an input")
    add_fields(parser, (FLAGS[name] for name in importing.FLAGS))


def run_import(flags: dict[str, Any], command: str) -> None:
    """Turn a checkpoint of the papers' own code into a run folder.

    The file says neither how images were normalised nor whether it is a SortNet. Give the preset that it was trained
    under, or --input-size, --mean and --std. With --data-dir or --dataset the run is evaluated too.
    """
    imported = importing.import_checkpoint(command=command, **flags)
    if imported.results["images"]:
        print_results(str(imported.folder), imported.results)
    print(f"Imported as {imported.results['settings']['model']} into {imported.folder}")


def add_export_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a run folder, a timm name, or package.module:factory")
    add_flag(parser, "--onnx", parse=output_file, required=True, metavar="FILE", help="the file to write")
    parser.add_argument("--checkpoint", help="weights for the model, in place of its own")
    add_fields(parser, [FLAGS["model_kwargs"]])
    add_flag(parser, "--input-size", parse=input_shape, help="the shape of one input, for a module that does not say")


def run_export(flags: dict[str, Any], command: str) -> None:
    """Write a certifiable model as an ONNX file, which runs without this package."""
    notes = export(**flags)
    print(f"Written to {flags['onnx']}, for batches of {' × '.join(map(str, notes['input_size']))}")
    if notes["bit_exact"]:
        print("Its logits are the model's bit for bit, so the model's certificates hold for it.")
    else:
        print("It has sums, which a runtime may round differently, so certificates are not proved for it.")


# The docstring of each `run_` function is the command's help text.
COMMANDS = {
    "ensemble": (add_ensemble_flags, run_ensemble),
    "import": (add_import_flags, run_import),
    "export": (add_export_flags, run_export),
}
