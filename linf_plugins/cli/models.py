"""Commands that build, convert or apply saved models."""

import argparse
from decimal import ROUND_DOWN, Decimal
from typing import Any

from ..ensembling import ensemble
from ..exporting.circuits import VERIFIERS
from ..exporting.export import DEFAULT_PROPERTIES, export, parse_input_size
from ..layers import SparseDistance
from ..prediction import DEFAULT_BATCH_SIZE, predict
from ..pruning import DEFAULT_ROUNDS, prune
from ..runs import output_file
from ..training import importing
from ..training.settings import FLAGS
from .flags import add_fields, add_flag
from .output import print_results, print_table


def _add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a run folder, a timm name, or package.module:factory")
    parser.add_argument("--checkpoint", help="a weights file to load instead of the model's own")


def add_ensemble_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="run folders or timm names")
    parser.add_argument("--output", required=True, metavar="FOLDER", help="a new folder for the ensemble")
    parser.add_argument("--median", action="store_true", help="use the median, which certifies more than the mean")
    parser.add_argument(
        "--data-dir", dest="data", metavar="DIR", help="training data, for the median; by default the first run's own"
    )


def run_ensemble(flags: dict[str, Any], command: str) -> None:
    """Combine certifiable models into one, whose logits are the mean or median of theirs."""
    ensemble(**flags)
    print(f"Written to {flags['output']}")


def add_import_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="the authors' .pth file")
    parser.add_argument("--preset", help="the preset of the dataset and method, such as cifar10 or sortnet-mnist-e03")
    parser.add_argument("--keep", help="a SortNet's q, the probability of keeping an input in training")
    add_fields(parser, (FLAGS[name] for name in importing.FLAGS))


def run_import(flags: dict[str, Any], command: str) -> None:
    """Convert a checkpoint from the papers' own code into a run folder.

    The file records neither how images were normalised nor whether the net is a SortNet. Give the preset that it was
    trained with, or --input-size, --mean and --std. With --data-dir or --dataset, the run is also evaluated.
    """
    imported = importing.import_checkpoint(command=command, **flags)
    if imported.results["images"]:
        print_results(str(imported.folder), imported.results)
    print(f"Imported as {imported.results['settings']['model']} into {imported.folder}")


def add_prune_flags(parser: argparse.ArgumentParser) -> None:
    _add_model_flags(parser)
    parser.add_argument("--output", required=True, metavar="FOLDER", help="a new folder for the pruned model")
    parser.add_argument("--data-dir", dest="data", metavar="DIR", help="the training data; by default a run's own")
    parser.add_argument("--eps", help="the radius whose certificates to keep; by default the model's own")
    parser.add_argument(
        "--rounds", help=f"pruning passes; more give a smaller, slightly less accurate net; by default {DEFAULT_ROUNDS}"
    )
    parser.add_argument("--half", action="store_true", help="round the weights to float16, for a smaller file")


def run_prune(flags: dict[str, Any], command: str) -> None:
    """Prune a trained ℓ∞-dist net to the terms that it needs on its training data.

    The result is a new network. Measure it with linf eval.
    """
    layers = [layer for layer in prune(**flags).modules() if isinstance(layer, SparseDistance)]
    terms = sum(len(layer.indices) for layer in layers)
    neurons = sum(layer.out_features for layer in layers)
    print(f"Kept {terms:,} terms in {neurons:,} neurons. Written to {flags['output']}")


def add_predict_flags(parser: argparse.ArgumentParser) -> None:
    _add_model_flags(parser)
    parser.add_argument("images", nargs="+", metavar="PATH", help="image files, or folders to search for images")
    add_flag(parser, "--csv", parse=output_file, metavar="FILE", help="write the results here instead of printing them")
    parser.add_argument("-b", "--batch-size", help=f"images to process at a time; by default {DEFAULT_BATCH_SIZE}")
    parser.add_argument("--pixel-max", help="the value of white in images of over 8 bits; by default the model's own")
    parser.add_argument("--device", help="by default cuda if it is available")


def _format_radius(radius: float | None) -> str:
    """Round down, so that the printed radius is certified too."""
    return "-" if radius is None else str(Decimal(radius).quantize(Decimal("0.0001"), ROUND_DOWN))


def run_predict(flags: dict[str, Any], command: str) -> None:
    """Classify image files, and find the certified radius of each prediction.

    The radius is in [0, 1] pixel units, and applies to the image after it has been resized for the model.
    """
    results = predict(**flags)
    if "csv" in flags:
        print(f"{len(results):,} predictions written to {flags['csv']}")
        return
    rows = [(result["file"], result["prediction"], _format_radius(result["radius"])) for result in results]
    print_table(["file", "prediction", "radius"], rows, justify="left")


def add_export_flags(parser: argparse.ArgumentParser) -> None:
    _add_model_flags(parser)
    add_flag(parser, "--onnx", parse=output_file, metavar="FILE", help="the ONNX file to write, for any batch size")
    add_fields(parser, [FLAGS["model_kwargs"]])
    add_flag(parser, "--input-size", parse=parse_input_size, help="the shape of one input, if the model records none")
    parser.add_argument("--vnnlib", metavar="FOLDER", help="a new folder for a benchmark in VNN-COMP's layout")
    parser.add_argument("--data-dir", dest="data", metavar="DIR", help="the benchmark's images, as for linf eval")
    parser.add_argument("--eps", help="the benchmark's radius; by default the model's own")
    parser.add_argument("--limit", help=f"the benchmark's number of images; by default {DEFAULT_PROPERTIES}")
    parser.add_argument("--verifier", choices=VERIFIERS, help="the target verifier; by default alpha-beta-crown")


def run_export(flags: dict[str, Any], command: str) -> None:
    """Write a certifiable model as an ONNX file, or as a benchmark for external verifiers."""
    info = export(**flags)
    if "vnnlib" in flags:
        print(f"{info['properties']:,} properties written to {flags['vnnlib']}, and listed in its instances.csv")
    if "onnx" not in flags:
        return
    print(f"Written to {flags['onnx']}, for batches of {' × '.join(map(str, info['input_size']))}")
    if info["bit_exact"]:
        print("Its logits equal the model's bit for bit, so the model's certificates hold for it.")
    else:
        print("A runtime may round its sums differently, so the model's certificates are not proved for it.")


# The docstring of each `run_` function is the command's help text.
COMMANDS = {
    "predict": (add_predict_flags, run_predict),
    "ensemble": (add_ensemble_flags, run_ensemble),
    "prune": (add_prune_flags, run_prune),
    "import": (add_import_flags, run_import),
    "export": (add_export_flags, run_export),
}
