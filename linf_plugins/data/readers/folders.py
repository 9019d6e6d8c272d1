"""Read folders of images: one folder per class, or the flat validation folders of ImageNet and Tiny-ImageNet."""

import csv
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise, zip_longest
from pathlib import Path

import numpy as np
from PIL import Image
from timm.utils import natural_key

from ...utils.errors import UsageError
from ...utils.files import read_text
from ..images import Picture, brightest_pixel, check_range_is_used, is_image, read_image
from ..split import SPLIT_NAMES, TRAIN, WHOLE, DataConfig, Split, Splits, role_of

_TINY_IMAGENET_LABELS = "val_annotations.txt"
_KAGGLE_LABELS = "LOC_val_solution.csv"
_KAGGLE_SPLITS = Path("ILSVRC", "Data", "CLS-LOC")
"""The folder of Kaggle's ImageNet download that holds `train/` and `val/`."""
_MAX_LABEL_FILE_MEBIBYTES = 16
_SPLIT_LIKE_NAME = re.compile(rf"(.*[\W_])?({'|'.join(SPLIT_NAMES)})(set|data|images)?([\W_\d].*)?", re.IGNORECASE)

FilesByClass = dict[str, list[str]]


@dataclass(frozen=True)
class FileImages:
    """Image files and their labels."""

    files: list[str]
    labels: np.ndarray
    interleaves_classes: bool = False
    """Whether the order cycles through the classes, so that the first images overrepresent the rare ones."""
    pixel_max: float | None = None

    @classmethod
    def from_classes(cls, classes: list[list[str]], pixel_max: float | None = None) -> "FileImages":
        """Order the files by number if one numbering runs through all classes, and otherwise interleave the classes.

        CIFAR-10 and ImageNet's validation set have such a numbering.
        """
        groups = [[(path, label) for path in sorted(paths, key=natural_key)] for label, paths in enumerate(classes)]
        pairs = [pair for pair in chain.from_iterable(zip_longest(*groups)) if pair]
        interleaves_classes = True
        stems = [path.rpartition(os.sep)[2].rpartition(".")[0] for path, _ in pairs]
        if len({re.sub(r"\d+$", "", stem) for stem in stems}) == 1 and len(set(stems)) == len(stems):
            by_number = [pair for _, pair in sorted(zip(map(natural_key, stems), pairs, strict=True))]
            if sum(first[1] != second[1] for first, second in pairwise(by_number)) >= len(classes):
                pairs = by_number
                interleaves_classes = False
        return cls([path for path, _ in pairs], np.array([label for _, label in pairs]), interleaves_classes, pixel_max)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Picture, int]:
        return read_image(self.files[index], self.pixel_max), int(self.labels[index])


def _brightest_pixels(files: list[str]) -> Iterator[tuple[int, int]]:
    for path in files[:: 1 + len(files) // 256]:
        # A damaged file is reported when its batch is read.
        with suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError), Image.open(path) as stored:
            if stored.mode != "F":
                yield brightest_pixel(read_image(path))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _links_to_ancestor(folder: Path) -> bool:
    """Return True for a symlink to a folder that contains it, which would repeat images or mix up classes."""
    return folder.is_symlink() and any(above.resolve().is_relative_to(folder.resolve()) for above in folder.parents)


def _is_skipped(folder: Path) -> bool:
    return _is_hidden(folder.name) or _links_to_ancestor(folder)


def subfolders(root: Path) -> list[Path]:
    """Return the visible subfolders, in timm's order."""
    with os.scandir(root) as entries:
        folders = [root / entry.name for entry in entries if entry.is_dir()]
    visible = (folder for folder in folders if not _is_skipped(folder))
    return sorted(visible, key=lambda path: (natural_key(path.name), path.name))


def _raise(error: OSError) -> None:
    raise error  # os.walk would silently skip a folder that it cannot read


def images_under(folder: Path) -> Iterator[str]:
    """Yield the path of every image at any depth, following symlinks."""
    visited = set()
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited:
            folders.clear()
            continue
        visited.add(real_path)
        folders[:] = [name for name in folders if not _is_skipped(Path(parent, name))]
        paths = (Path(parent, name) for name in files if not _is_hidden(name))
        yield from map(str, filter(is_image, paths))


def has_images(root: Path) -> bool:
    return any(images_under(root))


def _read_class_folders(root: Path) -> FilesByClass:
    classes = {folder.name: list(images_under(folder)) for folder in subfolders(root)}
    if not any(classes.values()):
        raise UsageError(f"{root} holds neither IDX files nor class folders with images in them, and no .npz file")
    for name, images in classes.items():
        if not images:
            raise UsageError(f"the class folder {root / name} holds no image; fill it, or move it out of {root}")
    return classes


def check_folders_are_classes(split: Split) -> None:
    """Raise if the class folders of a training split look like splits, as `training_set/` and `test_set/` do."""
    if not isinstance(split.items, FileImages) or split.is_mapped or len(split.names or ()) < 2:
        return
    folders = [Path(split.origin, name) for name in split.names or ()]
    if not all(folder.is_dir() for folder in folders):
        return
    inner = [folder.name for folder in subfolders(folders[0])]
    share_subfolders = len(inner) > 1 and all([each.name for each in subfolders(one)] == inner for one in folders)
    named_like_splits = [folder for folder in folders if _SPLIT_LIKE_NAME.fullmatch(folder.name)]
    roles = {role_of(match[2]) for match in map(_SPLIT_LIKE_NAME.fullmatch, split.names or ()) if match}
    are_splits = len(roles) > 1 and (named_like_splits == folders or all(map(subfolders, named_like_splits)))
    if share_subfolders or are_splits:
        raise UsageError(
            f"the folders {', '.join(folder.name for folder in folders[:5])} in {split.origin} look like splits, not "
            "classes; name them with --train-split and --val-split, or list them in a --class-map if they are classes"
        )


def _is_tiny_imagenet_validation(root: Path) -> bool:
    if not (root / _TINY_IMAGENET_LABELS).is_file():
        return False
    return any(path.is_file() for path in (root / "images").glob("*")) and len(subfolders(root)) == 1


def _read_tiny_imagenet_validation(root: Path) -> FilesByClass:
    path = root / _TINY_IMAGENET_LABELS
    classes: FilesByClass = {}
    listed: dict[str, str] = {}
    for number, line in enumerate(read_text(path, _MAX_LABEL_FILE_MEBIBYTES).splitlines(), 1):
        fields = line.split()
        if not fields:
            continue
        image = root / "images" / fields[0]
        if len(fields) < 2 or not image.is_file():
            raise UsageError(
                f"{path}, line {number}: expected a file in images/ and its class, but found {line[:80]!r}"
            )
        if str(image) not in listed:
            classes.setdefault(fields[1], []).append(str(image))
        if listed.setdefault(str(image), fields[1]) != fields[1]:
            raise UsageError(f"{path}, line {number}: {fields[0]} has a second class")
    unlisted = set(images_under(root / "images")).difference(listed)
    if unlisted:
        raise UsageError(f"{path} is truncated: it has no line for {Path(min(unlisted)).name}")
    return dict(sorted(classes.items(), key=lambda entry: natural_key(entry[0])))


def _find_kaggle_labels(folder: Path) -> Path | None:
    """Look for the labels of a flat validation folder: in it, beside it, or at the top of Kaggle's download."""
    if folder.name.lower().startswith(("test", "train")) or subfolders(folder):
        return None
    folder = folder.absolute()
    candidates = [parent / _KAGGLE_LABELS for parent in (folder, *folder.parents[: len(_KAGGLE_SPLITS.parts) + 1])]
    return next(filter(Path.is_file, candidates), None)


def _parse_kaggle_labels(path: Path) -> dict[str, str]:
    """Return the WordNet id for each image's stem. A row lists an id and a bounding box for each object."""
    lines = read_text(path, _MAX_LABEL_FILE_MEBIBYTES).lower().splitlines()
    header = re.fullmatch(r'"?imageid"?([,;\t]) ?"?predictionstring"?\1*', lines[0].strip() if lines else "")
    if not header:
        raise UsageError(f"{path} has no header with the columns ImageId and PredictionString in its first line")
    labels: dict[str, str] = {}
    for number, cells in enumerate(csv.reader(lines[1:], delimiter=header[1]), 2):
        if not "".join(cells).strip():
            continue
        image = cells[0].strip()
        classes = {word for word in " ".join(cells[1:]).split() if re.fullmatch(r"n\d{8}", word)}
        if not image or len(classes) != 1:
            raise UsageError(f"{path}, line {number}: expected an image's name, and one class such as n01440764")
        label = classes.pop()
        if labels.setdefault(Path(image).stem, label) != label:
            raise UsageError(f"{path}, line {number}: {image} has a second class")
    return labels


def _group_by_kaggle_labels(images: Iterable[str], path: Path) -> FilesByClass:
    """Every image needs a row. A row needs no image, so that a part of the validation set can be read."""
    labels = _parse_kaggle_labels(path)
    classes: FilesByClass = {}
    for image in images:
        label = labels.get(Path(image).stem.lower())
        if not label:
            raise UsageError(f"{path} is truncated, or is for other images: it has no row for {image}")
        classes.setdefault(label, []).append(image)
    return dict(sorted(classes.items()))


def read_split(root: Path, config: DataConfig) -> Split:
    """Read one folder of labelled images. Classes are numbered in timm's order, and include their subfolders."""
    kaggle_labels = _find_kaggle_labels(root)
    if _is_tiny_imagenet_validation(root):
        classes = _read_tiny_imagenet_validation(root)
    elif kaggle_labels:
        classes = _group_by_kaggle_labels(images_under(root), kaggle_labels)
    else:
        classes = _read_class_folders(root)
    if not classes:
        raise UsageError(f"{root} holds no image")
    images = FileImages.from_classes(list(classes.values()), config.pixel_max)
    if not config.pixel_max:
        check_range_is_used(_brightest_pixels(images.files), str(root))
    role = role_of(root.name) if root.name.lower() in SPLIT_NAMES else ""
    return Split(images, list(classes), is_numbered=False, role=role, origin=str(root))


def _is_labelled(root: Path) -> bool:
    """Return False for a flat folder without labels, such as Tiny-ImageNet's `test/`."""
    if (root / _TINY_IMAGENET_LABELS).is_file() or _find_kaggle_labels(root):
        return True
    return [folder.name for folder in subfolders(root)] not in ([], ["images"])


def _split_folders(root: Path) -> dict[str, Path]:
    return {folder.name.lower(): folder for folder in subfolders(root) if folder.name.lower() in SPLIT_NAMES}


def _other_readers(root: Path, config: DataConfig) -> dict[str, partial[Split]]:
    """Return readers for the remaining subfolders, because `--split` and similar flags may name any of them."""
    others = (folder for folder in subfolders(root) if folder.name.lower() not in SPLIT_NAMES)
    return {folder.name.lower(): partial(read_split, folder, config) for folder in others}


def read_divided(root: Path, config: DataConfig) -> Splits | None:
    """Read `train/`, `val/` and `test/`. Return None if none has labels, because `test` may then be a class."""
    if (root / _KAGGLE_SPLITS).is_dir():
        root = root / _KAGGLE_SPLITS
    inner = subfolders(root)
    while len(inner) == 1 and _split_folders(inner[0]).keys() & set(TRAIN):  # archives often add an outer folder
        root = inner[0]
        inner = subfolders(root)
    named = _split_folders(root)
    readers = {name: partial(read_split, folder, config) for name, folder in named.items() if _is_labelled(folder)}
    unlabelled = {name: folder for name, folder in named.items() if name not in readers and has_images(folder)}
    return Splits(str(root), _other_readers(root, config) | readers, unlabelled) if readers else None


def read_undivided(root: Path, config: DataConfig) -> Splits:
    """Read a folder of class folders as a single split."""
    return Splits(str(root), _other_readers(root, config) | {WHOLE: partial(read_split, root, config)})
