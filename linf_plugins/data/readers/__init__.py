"""A reader for each data format. A reader returns None if the data is in another format."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ...models.pretrained import SAMPLE_NAME
from ...utils.class_names import CLASS_NAMES
from ...utils.errors import UsageError
from ..split import SPLIT_NAMES, WHOLE, DataConfig, Splits
from . import arrays, corruptions, datasets, files, folders, named

SAMPLE = Path(__file__).parents[1] / "sample"
_FOLDER_READERS = (
    corruptions.read_corrupted,
    files.read_idx,
    folders.read_divided,
    files.read_cifar,
    files.read_npz,
    folders.read_undivided,
)
_OBJECT_READERS = (arrays.read_table, arrays.read_pair, datasets.read_dataset)


def _display_name(path: Path) -> str:
    """Return the data's name in result tables. A folder such as `test` is shown with its parent."""
    path = path.resolve()
    return f"{path.parent.name}/{path.name}" if path.name.lower() in SPLIT_NAMES else path.name.removesuffix(".npz")


def _with_names(splits: Splits, dataset: str, classes: list[str] | None = None) -> Splits:
    return splits.then(lambda split: replace(split, dataset=dataset, names=split.names or classes))


def from_path(path: Path, config: DataConfig) -> Splits:
    """Open a folder or an .npz file."""
    if not (path.is_dir() or (path.is_file() and path.suffix.lower() == ".npz")):
        problem = "is not a folder or an .npz file" if path.exists() else "does not exist"
        raise UsageError(f"the data folder {path} {problem}")
    results = (read(path, config) for read in (_FOLDER_READERS if path.is_dir() else [files.read_npz]))
    return _with_names(next(filter(None, results)), _display_name(path))


def bundled_sample() -> Splits:
    """Open the sample of Fashion-MNIST that ships with the package."""
    return _with_names(from_path(SAMPLE, DataConfig()), SAMPLE_NAME, CLASS_NAMES["fashion-mnist"])


def from_name(config: DataConfig, **stream: Any) -> Splits:
    """Open the dataset that `config.dataset` names."""
    name = str(config.dataset)
    if name in named.DATASETS:
        return _with_names(from_path(named.locate(name, config.data_dir), config), name, CLASS_NAMES.get(name))
    return _with_names(named.read_timm(config, **stream), name)


def from_python(data: object, config: DataConfig) -> Splits:
    """Open a Python object, as data that is not divided into splits."""
    splits = (read(data, config) for read in _OBJECT_READERS)
    split = next((split for split in splits if split is not None), None)
    if split is None:
        raise UsageError(
            "data must be a path, a pair (inputs, labels), a DataFrame, a Dataset or a loader, "
            f"but is a {type(data).__name__}"
        )
    return Splits("the data", {WHOLE: lambda: split})
