"""Write a certifiable model as an ONNX file, which runs without this package."""

import argparse
from typing import Any

from ..exporting.export import export, input_shape
from ..runs import output_file
from ..training.presets import FLAGS
from .flags import add_fields, add_flag


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a run folder, a timm name, or package.module:factory")
    add_flag(parser, "--onnx", parse=output_file, required=True, metavar="FILE", help="the file to write")
    parser.add_argument("--checkpoint", help="weights for the model, in place of its own")
    add_fields(parser, [FLAGS["model_kwargs"]])
    add_flag(parser, "--input-size", parse=input_shape, help="the shape of one input, for a module that does not say")


def run(flags: dict[str, Any], command: str) -> None:
    notes = export(**flags)
    print(f"Written to {flags['onnx']}, for batches of {' × '.join(map(str, notes['input_size']))}")
    if notes["bit_exact"]:
        print("Its logits are the model's bit for bit, so the model's certificates hold for it.")
    else:
        print("It has sums, which a runtime may round differently, so certificates are not proved for it.")
