"""Turn a checkpoint of the papers' own code into a run folder.

The file says neither how images were normalised nor whether it is a SortNet. Give the preset that it was trained
under, or --input-size, --mean and --std. With --data-dir or --dataset the run is evaluated too.
"""

import argparse
import shlex
from dataclasses import asdict, replace
from pathlib import Path

from .. import report, training
from ..data import Shard
from ..errors import UsageError
from ..evaluation import Protocol, Subject, Suite
from ..models.authors import Checkpoint
from ..runs import write_text
from ..training import assembly
from ..training.job import absolute, choose_device, name_run
from ..training.settings import FIELDS
from .flags import add_settings
from .output import print_results
from .plot import sample_of


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="the authors' .pth file")
    parser.add_argument("--preset", help="the preset of the dataset and method, such as cifar10 or sortnet-mnist-e03")
    parser.add_argument("--keep", type=float, help="a SortNet's q, the chance that training kept an input")
    model, data = ("input_size", "mean", "std", "eps"), ("data_dir", "dataset", "dataset_download", "workers")
    add_settings(parser, *model, *data, "attacks", "device", "output", "experiment", with_defaults=False)


def _settings(args: argparse.Namespace, checkpoint: Checkpoint) -> training.Settings:
    flags = {name: value for name, value in vars(args).items() if name in FIELDS}
    given = training.resolve(args.preset, flags if args.preset else {"model": "linf_dist_base", "eps": None, **flags})
    if missing := [f"--{name.replace('_', '-')}" for name in ("input_size", "mean", "std") if not getattr(given, name)]:
        raise UsageError(f"the checkpoint does not describe its images: give --preset, or {', '.join(missing)}")
    keep = (given.model_kwargs or {}).get("keep", 1.0) if args.keep is None else args.keep
    sizes = checkpoint.sizes()
    return replace(
        given,
        model=f"linf_{'dist' if keep == 1 else 'sortnet'}{'_hybrid' * checkpoint.is_hybrid}_base",
        num_classes=sizes.pop("num_classes"),
        model_kwargs={**sizes, "keep": keep},
        data_dir=absolute(given.data_dir),
    )


def run(args: argparse.Namespace) -> None:
    checkpoint = Checkpoint.read(args.checkpoint.expanduser())
    settings = _settings(args, checkpoint)
    new = name_run(settings, Shard())
    checkpoint.load_into(model := assembly.build_model(settings, load_weights=False))
    origin = {"imported_from": checkpoint.path.name, "loss_scale": checkpoint.loss_scale}
    config = assembly.data_config(model, settings)
    subject = Subject(new.folder.name, model.to(choose_device(settings.device)).eval(), config)
    results, sample = {"eps": settings.eps, "images": 0}, None
    if settings.data_dir or settings.dataset:
        attacks = [name for name in settings.attacks or () if name != "none"] if settings.eps is not None else []
        data = settings.data_dir, settings.dataset, settings.dataset_download
        suite = Suite(Protocol(settings.eps, attacks), *data, workers=settings.workers)
        results, sample = suite.run(subject)[0], sample_of(subject, suite)
        suite.discard_journals()
    saved = asdict(replace(settings, experiment=new.folder.name))
    new.folder.mkdir(parents=True, exist_ok=True)
    new.write_model(model, config, None)
    new.write_command(shlex.join(args.command_line))
    new.write_summary([])
    new.write_results({**results, **origin, "settings": saved})
    write_text(new.folder / "report.html", report.run_page(new, subject, sample))
    new.write_args(saved)  # last, or a killed import would look like training to be resumed
    if sample:
        print_results(str(new.folder), results)
    print(f"Imported as {settings.model} into {new.folder}")
