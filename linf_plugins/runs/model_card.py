"""A run's README.md, which is the model card of timm's hub upload. It names no folder of this machine."""

from pathlib import Path
from typing import Any

import yaml

from ..files import write_text
from .record import Record, data_name
from .saved_model import saved_config

_MEASURES = {
    "clean": "Clean",
    "pgd": "PGD",
    "relaxed": "Relaxed PGD",
    "autoattack": "AutoAttack",
    "certified": "Certified",
}
_SETTINGS = ("epochs", "batch_size", "opt", "lr", "weight_decay", "seed")
_CERTIFYING = """
It takes its inputs as they are, and normalises them itself. `certify` proves that no change of up to ε in each value
can alter a prediction:

```python
proof = linf_plugins.certify(model, images, labels, eps={eps!r}{domain})
```
"""
_FROM_TIMM = """```python
import timm

import linf_plugins  # registers the architecture

model = timm.create_model("hf-hub:OWNER/NAME", pretrained=True).eval()  # or "local-dir:FOLDER"
```
"""
_OWN_MODULE = "`model.safetensors` holds the weights of a module that timm cannot build. Load them into it yourself.\n"


def _as_code(text: Any) -> str:
    return f"`{' '.join(str(text).replace('`', ' ').split())}`"


def _results(results: dict[str, Any]) -> list[str]:
    if not results["images"]:
        return []
    radius = "" if results["eps"] is None else f", at ε = {results['eps']:.4g} in ℓ∞"
    rows = [f"| {label} | {results[key]:.2f}% |" for key, label in _MEASURES.items() if key in results]
    data = Record.of(results["settings"], "the settings").data_name
    where = f"On {results['images']:,} inputs of {_as_code(data)}{radius}."
    return ["## Results", where, "\n".join(["| Accuracy | |", "|---|---:|", *rows])]


def write_model_card(folder: Path, results: dict[str, Any]) -> None:
    """After `config.json`. It states no licence, which is the owner's to choose."""
    config, settings = saved_config(folder), results["settings"]
    is_proved, adversary = "certified" in results, settings["adversary"]
    tags = ["image-classification", "timm", "linf-plugins"]
    tags += ["certified-robustness"] if is_proved else [] if adversary == "none" else ["adversarial-training"]
    head = {"library_name": "timm", "pipeline_tag": "image-classification", "tags": tags}
    if "imported_from" in results:
        origin = f"Imported from {_as_code(results['imported_from'])}."
    else:
        flags = " ".join(f"--{name.replace('_', '-')} {settings[name]}" for name in _SETTINGS)
        flags += "" if adversary == "none" else f" --adversary {adversary}"
        origin = f"Trained on {_as_code(data_name(settings['data_dir'], settings['dataset']))}, with {_as_code(flags)}."
    versions = ", ".join(f"{name} {version}" for name, version in config["linf_plugins"]["versions"].items())
    usage = _FROM_TIMM if "architecture" in config else _OWN_MODULE
    if is_proved:
        domain = "" if settings["domain"] == [0, 1] else f", domain={settings['domain']}"
        usage += _CERTIFYING.format(eps=results["eps"], domain=domain)
    parts = [
        f"---\n{yaml.safe_dump(head)}---",
        f"# Model card for {_as_code(config.get('architecture', settings['model']))}",
        f"{origin} Saved by {versions}.",
        *_results(results),
        "## Use",
        usage,
    ]
    write_text(folder / "README.md", "\n\n".join(parts))
