"""A run's README.md, which timm uploads to the hub as the model card. It contains no local paths."""

from pathlib import Path

import yaml

from ..evaluation import describe_data, measures_in, notes_on
from ..models import Description
from ..runs.saved_model import read_config
from ..utils.files import write_text
from ..utils.options import as_flag
from .uncertainty import Row

_LISTED_SETTINGS = ("epochs", "batch_size", "opt", "lr", "weight_decay", "seed")
_TIMM_USAGE = """```python
import timm

import linf_plugins  # registers the architecture

model = timm.create_model("hf-hub:OWNER/NAME", pretrained=True).eval()  # or "local-dir:FOLDER"
```
"""
_MODULE_USAGE = (
    "`model.safetensors` holds the weights of a module that timm cannot build. Load them into it yourself.\n"
)
_CERTIFY_USAGE = """
The model normalises its own inputs. `certify` proves that changing each input value by up to ε cannot alter a
prediction:

```python
proof = linf_plugins.certify(model, images, labels, eps={eps!r})
```
"""


def _inline_code(value: object) -> str:
    return f"`{' '.join(str(value).replace('`', ' ').split())}`"


def _metadata(results: Row) -> str:
    tags = ["image-classification", "timm", "linf-plugins"]
    if "certified" in results:
        tags.append("certified-robustness")
    elif results["settings"]["adversary"] != "none":
        tags.append("adversarial-training")
    metadata = {"library_name": "timm", "pipeline_tag": "image-classification", "tags": tags}
    return f"---\n{yaml.safe_dump(metadata)}---"


def _origin(results: Row, description: Description) -> str:
    if "imported_from" in results:
        return f"Imported from {_inline_code(results['imported_from'])}."
    settings = results["settings"]
    flags = [f"{as_flag(name)} {settings[name]}" for name in _LISTED_SETTINGS]
    if settings["adversary"] != "none":
        flags.append(f"--adversary {settings['adversary']}")
    return f"Trained on {_inline_code(description.dataset)}, with {_inline_code(' '.join(flags))}."


def _results_section(results: Row) -> list[str]:
    if not results["images"]:
        return []
    radius = "" if results["eps"] is None else f", at ε = {results['eps']:.4g} in ℓ∞"
    data = describe_data(results["dataset"], results.get("split"))
    setting = f"On {results['images']:,} inputs of {_inline_code(data)}{radius}."
    rows = [f"| {label[0].upper()}{label[1:]} | {results[key]:.2f}% |" for key, label in measures_in(results).items()]
    return ["## Results", setting, "\n".join(["| Accuracy | |", "|---|---:|", *rows]), *notes_on(results)]


def write_model_card(folder: Path, results: Row) -> None:
    """Write README.md beside an existing `config.json`. It states no licence, because that is the owner's choice."""
    config = read_config(folder)
    origin = _origin(results, Description.from_pretrained_cfg(config["pretrained_cfg"]))
    versions = ", ".join(f"{name} {version}" for name, version in config["linf_plugins"]["versions"].items())
    usage = _TIMM_USAGE if "architecture" in config else _MODULE_USAGE
    if "certified" in results:
        usage += _CERTIFY_USAGE.format(eps=results["eps"])
    sections = [
        _metadata(results),
        f"# Model card for {_inline_code(config.get('architecture', 'a module'))}",
        f"{origin} Saved by {versions}.",
        *_results_section(results),
        "## Use",
        usage,
    ]
    write_text(folder / "README.md", "\n\n".join(sections))
