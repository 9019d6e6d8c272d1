"""Run timm's own train.py, unmodified, with the adversarial branch of pyramid adversarial training added.

    python recipes/timm_train_pyramid.py PATH/TO/train.py [the flags below] [any flag of timm's script]
    torchrun --nproc-per-node 8 recipes/timm_train_pyramid.py PATH/TO/train.py ...

The script's ClassificationTask is replaced by PyramidTask, with the normalisation of timm's data config. Nothing else
changes. The flags below mean what they do in linf train, and have the same defaults, except that --attack-fraction
is 1 at every size. They are saved in timm's args.yaml under "pyramid", so --config restores them.
"""

import argparse
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml

import linf_plugins

FLAGS = {
    "adversarial-weight": "weight",
    "pyramid-scales": "scales",
    "pyramid-multipliers": "multipliers",
    "pyramid-eps": "eps",
    "attack-alpha": "alpha",
    "attack-steps": "steps",
    "attack-strength": "strength",
    "attack-fraction": "fraction",
}
"""Each flag, and the argument of PyramidTask that it sets."""
FINE_TUNING_WEIGHT = 0.1
HOOKS = ("main", "resolve_data_config", "ClassificationTask", "train_one_epoch", "_parse_args")
"""The names in timm's script that this recipe calls or replaces."""


def import_script(path: Path) -> ModuleType:
    """Import timm's script without running it, and raise if this recipe cannot hook into it."""
    spec = importlib.util.spec_from_file_location("timm_train", path)
    if spec is None or not path.is_file():
        raise linf_plugins.UsageError(f"{path} is not a Python file; give the path of timm's train.py")
    script = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = script
    spec.loader.exec_module(script)
    missing = [name for name in HOOKS if not hasattr(script, name)]
    if missing:
        raise linf_plugins.UsageError(
            f"cannot add the adversarial branch to {path}, which has no {missing[0]}; "
            "use a version of timm's train.py that trains through ClassificationTask"
        )
    return script


def add_adversarial_branch(script: ModuleType, given: dict[str, Any]) -> None:
    """Make the script build a PyramidTask, and refuse to train if it has built any other task."""
    settings = {}
    data_config = {}
    parse_args = script._parse_args
    resolve_data_config = script.resolve_data_config
    train_one_epoch = script.train_one_epoch

    def parse_args_with_pyramid() -> tuple[argparse.Namespace, str]:
        args, _ = parse_args()
        settings["weight"] = FINE_TUNING_WEIGHT if args.pretrained or args.initial_checkpoint else 1.0
        settings.update(getattr(args, "pyramid", {}))  # from the file that --config names
        settings.update(given)
        args.pyramid = settings
        return args, yaml.safe_dump(vars(args))

    def record_data_config(*args: Any, **kwargs: Any) -> dict[str, Any]:
        data_config.update(resolve_data_config(*args, **kwargs))
        return dict(data_config)

    def create_task(*args: Any, **kwargs: Any) -> linf_plugins.PyramidTask:
        if not data_config:
            raise linf_plugins.UsageError("the script builds its task before it has resolved the data config")
        return linf_plugins.PyramidTask(*args, **kwargs, mean=data_config["mean"], std=data_config["std"], **settings)

    def train_one_checked_epoch(*args: Any, **kwargs: Any) -> Any:
        task = inspect.signature(train_one_epoch).bind(*args, **kwargs).arguments.get("task")
        if not isinstance(task, linf_plugins.PyramidTask):
            raise linf_plugins.UsageError(
                f"the script would train a {type(task).__name__}, without the adversarial branch; "
                "distillation and multi-label training are not supported"
            )
        return train_one_epoch(*args, **kwargs)

    script._parse_args = parse_args_with_pyramid
    script.resolve_data_config = record_data_config
    script.ClassificationTask = create_task
    script.train_one_epoch = train_one_checked_epoch


def parse_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Return the pyramid's flags as arguments of PyramidTask."""
    settings: dict[str, Any] = {}
    for flag, argument in FLAGS.items():
        if getattr(args, argument):
            (settings[argument],) = linf_plugins.parse_flags(["train", f"--{flag}", *getattr(args, argument)]).values()
    if len(settings.get("eps", ())) == 1:  # one limit applies to every level
        (settings["eps"],) = settings["eps"]
    return settings


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("script", type=Path, help="your copy of timm's train.py")
    for flag, argument in FLAGS.items():
        parser.add_argument(f"--{flag}", dest=argument, nargs="+" if flag.startswith("pyramid") else 1)
    args, timm_flags = parser.parse_known_args()
    try:
        settings = parse_settings(args)
        script = import_script(args.script)
        add_adversarial_branch(script, settings)
        sys.argv = [str(args.script), *timm_flags]
        script.main()
    except linf_plugins.UsageError as error:
        parser.error(str(error))
