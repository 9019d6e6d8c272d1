"""A reader for each form of data. Each returns `Splits`, or None if the data is not its own."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ...models.pretrained import CLASS_NAMES, SAMPLE_NAME
from ...utils.errors import UsageError
from ..split import SPLIT_NAMES, WHOLE, DataConfig, Split, Splits
from . import arrays, corruptions, datasets, files, folders, named

SAMPLE = Path(__file__).parents[1] / "sample"
_OF_PATHS = (
    corruptions.read_corrupted,
    files.read_idx,
    folders.read_divided,
    files.read_cifar,
    files.read_npz,
    folders.read_whole,
)
_OF_OBJECTS = (arrays.read_table, arrays.read_pair, datasets.read)


def name_of(path: Path) -> str:
    """What tables call the data. A folder that is named for its split goes with the one above it."""
    path = path.resolve()
    return f"{path.parent.name}/{path.name}" if path.name.lower() in SPLIT_NAMES else path.name.removesuffix(".npz")


def _named(splits: Splits, dataset: str, classes: list[str] | None = None) -> Splits:
    def finish(split: Split) -> Split:
        return replace(split, dataset=dataset, names=split.names or classes)

    return replace(splits, finish=finish)


def from_path(path: Path, config: DataConfig) -> Splits:
    if not (path.is_dir() or (path.is_file() and path.suffix.lower() == ".npz")):
        problem = "is not a folder or an .npz file" if path.exists() else "does not exist"
        raise UsageError(f"the data folder {path} {problem}")
    found = (read(path, config) for read in (_OF_PATHS if path.is_dir() else [files.read_npz]))
    return _named(next(filter(None, found)), name_of(path))


def sample() -> Splits:
    return _named(from_path(SAMPLE, DataConfig()), SAMPLE_NAME, CLASS_NAMES["fashion-mnist"])


def by_name(config: DataConfig, **stream: Any) -> Splits:
    name = str(config.dataset)
    if name in named.DATASETS:
        return _named(from_path(named.locate(name, config.data_dir), config), name, CLASS_NAMES.get(name))
    return _named(named.read_timm(config, **stream), name)


def from_python(data: Any, config: DataConfig) -> Splits:
    for read in _OF_OBJECTS:
        if (split := read(data, config)) is not None:
            return Splits("the data", {WHOLE: lambda: split})
    raise UsageError(
        "data must be a path, a pair (inputs, labels), a DataFrame, a Dataset or a loader, "
        f"but is a {type(data).__name__}"
    )
