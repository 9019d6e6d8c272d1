"""Folders of images, one for each class, and the flat folders of ImageNet and Tiny-ImageNet."""

import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise, zip_longest
from pathlib import Path

from PIL import Image
from timm.utils import natural_key

from ..errors import UsageError
from . import kaggle
from .images import read_image
from .split import Split

_EXTENSIONS = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm")
_ANNOTATIONS = "val_annotations.txt"


@dataclass(frozen=True)
class FileImages:
    files: list[tuple[str, int]]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        path, label = self.files[index]
        return read_image(path), label


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _leads_up(folder: Path) -> bool:
    """Whether this is a link to a folder that holds it, which would repeat images or bring in other classes'."""
    return folder.is_symlink() and any(above.resolve().is_relative_to(folder.resolve()) for above in folder.parents)


def subfolders(root: Path) -> list[Path]:
    folders = (path for path in root.iterdir() if path.is_dir() and not (_is_clutter(path.name) or _leads_up(path)))
    return sorted(folders, key=lambda path: (natural_key(path.name), path.name))


def _raise(error: OSError) -> None:
    raise error  # os.walk would pass over a folder that it may not read


def images_under(folder: Path) -> Iterator[str]:
    seen = set()
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = [name for name in folders if not (_is_clutter(name) or _leads_up(Path(parent, name)))]
        yield from (
            f"{parent}{os.sep}{name}" for name in files if name.lower().endswith(_EXTENSIONS) and not _is_clutter(name)
        )


def _annotated(root: Path) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {}
    for number, line in enumerate((root / _ANNOTATIONS).read_text("utf-8-sig", "replace").splitlines(), 1):
        if fields := line.split():
            if len(fields) < 2 or not (root / "images" / fields[0]).is_file():
                raise UsageError(
                    f"{root / _ANNOTATIONS}, line {number}: expected a file of images/ and its class, "
                    f"but found {line[:80]!r}"
                )
            classes.setdefault(fields[1], []).append(str(root / "images" / fields[0]))
    if unlisted := set(images_under(root / "images")).difference(*classes.values()):
        raise UsageError(f"{root / _ANNOTATIONS} is truncated: it has no line for {Path(min(unlisted)).name}")
    return dict(sorted(classes.items(), key=lambda entry: natural_key(entry[0])))


def in_order(classes: list[list[str]]) -> list[tuple[str, int]]:
    """The first N images should be a fair sample, and if possible the dataset's own first N.

    Where one numbering runs through all folders, as in CIFAR-10 and ImageNet's validation set, that is the order.
    Otherwise the classes take turns.
    """
    groups = [[(path, label) for path in sorted(paths, key=natural_key)] for label, paths in enumerate(classes)]
    files = [file for file in chain.from_iterable(zip_longest(*groups)) if file]
    stems = [path.rpartition(os.sep)[2].rpartition(".")[0] for path, _ in files]
    if len({re.sub(r"\d+$", "", stem) for stem in stems}) > 1 or len(set(stems)) < len(stems):
        return files
    numbered = [file for _, file in sorted(zip(map(natural_key, stems), files, strict=True))]
    return numbered if sum(a[1] != b[1] for a, b in pairwise(numbered)) >= len(classes) else files


def _solution_for(root: Path) -> Path | None:
    return None if subfolders(root) else kaggle.solution_for(root)


def is_labelled(root: Path) -> bool:
    """Tiny-ImageNet's test folder, for one, is not."""
    if (root / _ANNOTATIONS).is_file() or _solution_for(root):
        return True
    return [folder.name for folder in subfolders(root)] not in ([], ["images"])


def has_images(root: Path) -> bool:
    return any(images_under(root))


def _class_folders(root: Path) -> dict[str, list[str]]:
    found = {folder.name: list(images_under(folder)) for folder in subfolders(root)}
    classes = {name: images for name, images in found.items() if images}
    if classes and (empty := [name for name in found if name not in classes]):
        warnings.warn(f"{root / empty[0]} holds no image of a known type, so it is not a class", stacklevel=1)
    return classes


def read(root: Path) -> Split:
    """Classes are numbered in timm's order. Images deeper in a class's folder belong to that class."""
    if (
        (root / _ANNOTATIONS).is_file()
        and any(path.is_file() for path in (root / "images").glob("*"))
        and len(subfolders(root)) == 1
    ):
        classes = _annotated(root)
    elif solution := _solution_for(root):
        classes = kaggle.sorted_into_classes(images_under(root), solution)
    else:
        classes = _class_folders(root)
    if not classes:
        raise UsageError(f"{root} holds neither IDX files nor class folders with images in them, and no .npz file")
    return Split(FileImages(in_order(list(classes.values()))), len(classes), list(classes), origin=str(root))
