"""Check the kernels, then time them and whole steps beside their peers.

Each time is a median. Run nothing else meanwhile.
"""

import argparse

import torch

from .. import bench
from ..errors import UsageError
from ..runs import write_json
from ..training import values
from ..training.job import choose_device
from .flags import add_flag, add_settings, output_file
from .output import print_table

_PARTS = ("kernels", "wide", "steps", "pyramid", "proofs")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(_PARTS)}; by default all")
    add_settings(parser, "device")
    add_flag(parser, "--threads", parse=values.whole(1), help="by default torch's")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to see that it runs")
    add_flag(parser, "--json", parse=output_file, metavar="FILE", help="write the results here")


def _cell(value: str | float | None) -> str:
    return (
        value
        if isinstance(value, str)
        else "–"
        if value is None
        else f"{value:,.0f}"
        if value >= 100
        else f"{value:.3g}"
    )


def run(args: argparse.Namespace) -> None:
    if unknown := [part for part in args.parts if part not in _PARTS]:
        raise UsageError(f"unknown part {unknown[0]}; expected any of {', '.join(_PARTS)}")
    device = choose_device(args.device)
    if args.threads:
        torch.set_num_threads(args.threads)
    on_gpu = device.type == "cuda"
    batch, narrow, wide, images, side = (
        (32, 32, 64, 2, 32) if args.quick else (512, 1024, 5120, 128 if on_gpu else 8, 224)
    )
    parts = {
        "kernels": (f"One layer, {narrow} → {narrow}, batch {batch}", bench.time_kernels, batch, narrow, 5),
        "wide": (f"One layer, {wide} → {wide}, batch {batch}", bench.time_kernels, batch, wide, 1),
        "steps": (f"A step of linf_dist_base, 6 × {wide}, batch {batch}", bench.time_distance_steps, batch, wide, 1),
        "pyramid": (
            f"A step of ViT-Ti/16 at {side} × {side}, batch {images}",
            bench.time_pyramid_steps,
            images,
            side,
            7,
        ),
        "proofs": (f"certify at one radius, width {narrow}, batch {batch}", bench.time_proofs, batch, narrow, 5),
    }
    print(machine := bench.describe_machine(device))
    bench.check_kernels(device)
    print("The kernels agree with the float64 reference.")
    results = {}
    for part in args.parts or _PARTS:
        title, measure, count, size, rounds = parts[part]
        rows = measure(device, count, size, 1 if args.quick else 10 if on_gpu else rounds)
        columns = [key for key in rows[0] if any(row[key] is not None for row in rows)]
        print_table(columns, ([_cell(row[key]) for key in columns] for row in rows), f"\n{title}")
        results[part] = {"title": title, "rows": rows}
    if args.json:
        write_json(args.json, {"machine": machine, **results})
