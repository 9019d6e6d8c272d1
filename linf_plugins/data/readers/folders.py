"""Read folders of images."""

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
from ..images import Picture, check_range_is_used, has_sixteen_bits, is_image, read_image
from ..split import SPLIT_NAMES, TRAIN, WHOLE, DataConfig, Split, Splits, role_of

_ANNOTATIONS = "val_annotations.txt"


@dataclass(frozen=True)
class FileImages:
    files: list[str]
    labels: np.ndarray
    classes_take_turns: bool = False
    pixel_max: float | None = None

    @classmethod
    def of_classes(cls, classes: list[list[str]], pixel_max: float | None = None) -> "FileImages":
        """Where one numbering runs through all folders, as in CIFAR-10 and ImageNet's validation set, that is the
        order. Otherwise the classes take turns.
        """
        groups = [[(path, label) for path in sorted(paths, key=natural_key)] for label, paths in enumerate(classes)]
        pairs, take_turns = [pair for pair in chain.from_iterable(zip_longest(*groups)) if pair], True
        stems = [path.rpartition(os.sep)[2].rpartition(".")[0] for path, _ in pairs]
        if len({re.sub(r"\d+$", "", stem) for stem in stems}) == 1 and len(set(stems)) == len(stems):
            numbered = [pair for _, pair in sorted(zip(map(natural_key, stems), pairs, strict=True))]
            if sum(a[1] != b[1] for a, b in pairwise(numbered)) >= len(classes):
                pairs, take_turns = numbered, False
        return cls([path for path, _ in pairs], np.array([label for _, label in pairs]), take_turns, pixel_max)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Picture, int]:
        return read_image(self.files[index], self.pixel_max), int(self.labels[index])

    def check_range(self, origin: str) -> None:
        brightest = []
        for path in self.files[:: 1 + len(self) // 256]:
            with suppress(OSError, SyntaxError, ValueError), Image.open(path) as stored:  # reading it will say why
                if has_sixteen_bits(stored):
                    brightest.append(float(np.asarray(read_image(path)).max()))
        check_range_is_used(brightest, origin)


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
        paths = (Path(parent, name) for name in files if not _is_clutter(name))
        yield from map(str, filter(is_image, paths))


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


def _solution_for(root: Path) -> Path | None:
    return None if subfolders(root) else solution_for(root)


def _is_labelled(root: Path) -> bool:
    """Tiny-ImageNet's test folder, for one, is not."""
    if (root / _ANNOTATIONS).is_file() or _solution_for(root):
        return True
    return [folder.name for folder in subfolders(root)] not in ([], ["images"])


def has_images(root: Path) -> bool:
    return any(images_under(root))


def _class_folders(root: Path) -> dict[str, list[str]]:
    classes = {folder.name: list(images_under(folder)) for folder in subfolders(root)}
    if not any(classes.values()):
        raise UsageError(f"{root} holds neither IDX files nor class folders with images in them, and no .npz file")
    if empty := [name for name, images in classes.items() if not images]:
        raise UsageError(f"the class folder {root / empty[0]} holds no image; fill it, or take it out of {root}")
    return classes


def read_split(root: Path, config: DataConfig) -> Split:
    """Classes are numbered in timm's order. Images deeper in a class's folder belong to that class."""
    if (
        (root / _ANNOTATIONS).is_file()
        and any(path.is_file() for path in (root / "images").glob("*"))
        and len(subfolders(root)) == 1
    ):
        classes = _annotated(root)
    elif solution := _solution_for(root):
        classes = sorted_into_classes(images_under(root), solution)
    else:
        classes = _class_folders(root)
    if not classes:
        raise UsageError(f"{root} holds no image")
    images = FileImages.of_classes(list(classes.values()), config.pixel_max)
    if not config.pixel_max:
        images.check_range(str(root))
    role = role_of(root.name) if root.name.lower() in SPLIT_NAMES else ""
    return Split(images, list(classes), is_numbered=False, role=role, origin=str(root))


def _split_folders(root: Path) -> dict[str, Path]:
    return {folder.name.lower(): folder for folder in subfolders(root) if folder.name.lower() in SPLIT_NAMES}


def _other_readers(root: Path, config: DataConfig) -> dict[str, partial[Split]]:
    """For `--split` and the like, which may name any folder."""
    others = (folder for folder in subfolders(root) if folder.name.lower() not in SPLIT_NAMES)
    return {folder.name.lower(): partial(read_split, folder, config) for folder in others}


def read_divided(root: Path, config: DataConfig) -> Splits | None:
    """`train/`, `val/` and `test/`. If none of them has labels, `test` may be the name of a class."""
    if (root / SPLITS).is_dir():
        root = root / SPLITS
    while len(inner := subfolders(root)) == 1 and _split_folders(inner[0]).keys() & set(TRAIN):
        root = inner[0]  # an archive often unpacks into one folder of its own name
    named = _split_folders(root)
    readers = {name: partial(read_split, folder, config) for name, folder in named.items() if _is_labelled(folder)}
    unlabelled = {name: folder for name, folder in named.items() if name not in readers and has_images(folder)}
    return Splits(str(root), _other_readers(root, config) | readers, unlabelled) if readers else None


def read_whole(root: Path, config: DataConfig) -> Splits:
    return Splits(str(root), _other_readers(root, config) | {WHOLE: partial(read_split, root, config)})


SOLUTION = "LOC_val_solution.csv"
SPLITS = Path("ILSVRC", "Data", "CLS-LOC")
"""Where Kaggle's download has `train/` and `val/`."""
_MEBIBYTES = 16


def solution_for(folder: Path) -> Path | None:
    """It lies in the folder, beside it, or at the top of Kaggle's download."""
    if folder.name.lower().startswith(("test", "train")):
        return None
    folder = folder.absolute()
    places = [folder, *folder.parents[: len(SPLITS.parts) + 1]]
    return next((place / SOLUTION for place in places if (place / SOLUTION).is_file()), None)


def _labels(solution: Path) -> dict[str, str]:
    """A row's prediction is a WordNet id and a box, for each object."""
    labels: dict[str, str] = {}
    lines = read_text(solution, _MEBIBYTES).lower().splitlines()
    header = re.fullmatch(r'"?imageid"?([,;\t]) ?"?predictionstring"?\1*', lines[0].strip() if lines else "")
    if not header:
        raise UsageError(f"{solution} has no header with the columns ImageId and PredictionString in its first line")
    for line, cells in enumerate(csv.reader(lines[1:], delimiter=header[1]), 2):
        if not "".join(cells).strip():
            continue
        image, words = cells[0].strip(), " ".join(cells[1:]).split()
        classes = {word for word in words if re.fullmatch(r"n\d{8}", word)}
        if not image or len(classes) != 1:
            raise UsageError(f"{solution}, line {line}: expected an image's name, and one class such as n01440764")
        (label,) = classes
        if labels.setdefault(Path(image).stem.lower(), label) != label:
            raise UsageError(f"{solution}, line {line}: {image} has a second class")
    return labels


def sorted_into_classes(images: Iterable[str], solution: Path) -> dict[str, list[str]]:
    """Every image needs a row. A row needs no image, so a part of the set can be read."""
    labels = _labels(solution)
    classes: dict[str, list[str]] = {}
    for image in images:
        if not (label := labels.get(Path(image).stem.lower())):
            raise UsageError(f"{solution} is truncated, or is for other images: it has no row for {image}")
        classes.setdefault(label, []).append(image)
    return dict(sorted(classes.items()))
