"""Write api.md from the docstrings of the public names: python docs/make_api.py"""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import linf_plugins

HEAD = """# API reference

These names and `linf_plugins.__version__` are stable, as are the model names, the flags and the run folder's format.
Other submodules are not.
The examples assume `import timm, torch, linf_plugins`, and all names of its `layers` and `extend`.
`python docs/make_api.py` makes this page from the docstrings.
"""
METHODS = {"CertifiedTask": ("create_optimizer", "manage", "finish", "margin_loss"), "Drift": ("exact", "rounded")}


def parameters_of(thing: Any) -> list[inspect.Parameter]:
    if isinstance(thing, type) and issubclass(thing, Exception):
        return []
    function = thing.__init__ if isinstance(thing, type) and not issubclass(thing, tuple) else thing
    return [parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"]


def shown(default: Any) -> str:
    if callable(default):
        return "..."
    if isinstance(default, float) and 0 < default < 0.1 and (510 * default).is_integer():
        return f"{255 * default:g} / 255"
    return repr(default)


def signature(name: str, thing: Any) -> str:
    words = []
    for parameter in parameters_of(thing):
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = "" if parameter.default is parameter.empty else f"={shown(parameter.default)}"
        words.append(f"{stars}{parameter.name}{default}")
    return textwrap.fill(f"{name}({', '.join(words)})", 110, initial_indent="    ", subsequent_indent="        ")


def as_markdown(section: str) -> str:
    """One paragraph of a docstring."""
    heading, _, body = section.partition(":\n")
    body = textwrap.dedent(body)
    if heading == "Example":
        return f"```pycon\n{body}\n```"
    if heading == "Args":
        entries = (entry.split(": ", 1) for entry in re.split(r"\n(?=\S)", body))
        return "\n".join(f"- `{name}`: {' '.join(text.split())}" for name, text in entries)
    return f"{heading}: {body}" if heading in ("Returns", "Raises") else section


def entry(name: str, thing: Any, level: str) -> list[str]:
    paragraphs = map(as_markdown, inspect.getdoc(thing).split("\n\n"))
    lines = [f"{level} `{name}`", signature(name, thing), *paragraphs]
    for method in METHODS.get(name, ()):
        lines += entry(f"{name}.{method}", getattr(thing, method), f"{level}#")
    return lines


def page() -> str:
    parts = [HEAD.strip()]
    for module in (linf_plugins, linf_plugins.layers, linf_plugins.extend):
        parts += [f"## `{module.__name__}`", module.__doc__.strip()]
        for name in sorted(module.__all__, key=str.lower):
            if callable(thing := getattr(module, name)):
                parts += entry(name, thing, "###")
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), "utf-8")
