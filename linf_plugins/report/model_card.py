"""A run's README.md, which is the model card of timm's hub upload. It names no folder of this machine."""

from pathlib import Path
from typing import Any

import yaml

from ..evaluation import measures_in
from ..evaluation.results import notes_on
from ..models import Description
from ..runs.saved_model import read_config
from ..utils.files import write_text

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
    rows = [f"| {label[0].upper()}{label[1:]} | {results[key]:.2f}% |" for key, label in measures_in(results).items()]
    where = f"On {results['images']:,} inputs of {_as_code(results['dataset'])}{radius}."
    return ["## Results", where, "\n".join(["| Accuracy | |", "|---|---:|", *rows]), *notes_on(results)]


def write_model_card(folder: Path, results: dict[str, Any]) -> None:
    """After `config.json`. It states no licence, which is the owner's to choose."""
    config, settings = read_config(folder), results["settings"]
    is_proved, adversary = "certified" in results, settings["adversary"]
    tags = ["image-classification", "timm", "linf-plugins"]
    tags += ["certified-robustness"] if is_proved else [] if adversary == "none" else ["adversarial-training"]
    head = {"library_name": "timm", "pipeline_tag": "image-classification", "tags": tags}
    if "imported_from" in results:
        origin = f"Imported from {_as_code(results['imported_from'])}."
    else:
        flags = " ".join(f"--{name.replace('_', '-')} {settings[name]}" for name in _SETTINGS)
        flags += "" if adversary == "none" else f" --adversary {adversary}"
        dataset = Description.from_pretrained_cfg(config["pretrained_cfg"]).dataset
        origin = f"Trained on {_as_code(dataset)}, with {_as_code(flags)}."
    versions = ", ".join(f"{name} {version}" for name, version in config["linf_plugins"]["versions"].items())
    usage = _FROM_TIMM if "architecture" in config else _OWN_MODULE
    if is_proved:
        domain = "" if settings["domain"] == [0, 1] else f", domain={settings['domain']}"
        usage += _CERTIFYING.format(eps=results["eps"], domain=domain)
    parts = [
        f"---\n{yaml.safe_dump(head)}---",
        f"# Model card for {_as_code(config.get('architecture', 'a module'))}",
        f"{origin} Saved by {versions}.",
        *_results(results),
        "## Use",
        usage,
    ]
    write_text(folder / "README.md", "\n\n".join(parts))
