"""Classify image files that have no labels, and certify each prediction."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
from timm.utils import natural_key

from .certification import search_radius
from .data import Split, eval_batches
from .data.images import Picture, brightest_pixel, check_range_is_used
from .data.readers.folders import FileImages, images_under
from .evaluation import EvalConfig, load_models
from .evaluation.models import prepare_inputs
from .loading import Model
from .runs import check_outputs, output_file
from .utils.errors import UsageError
from .utils.files import as_csv, write_text
from .utils.system import progress_bar, status_console
from .utils.values import as_list, is_path, parse_value

DEFAULT_BATCH_SIZE = 64


class Prediction(TypedDict):
    """The result of `predict` for one image.

    Args:
        file: The image's path.
        prediction: The name of the predicted class, or its number if the model has no class names.
        radius: The prediction is proved not to change while no pixel of the model's input moves by more than this. That
            input is the image after any resizing and colour conversion. None if the model cannot be certified.

    Examples:
        >>> list(linf_plugins.Prediction.__annotations__)
        ['file', 'prediction', 'radius']
    """

    file: str
    prediction: str
    radius: float | None


class _CheckedImages(FileImages):
    """Image files whose bit depths are checked one by one, because unrelated files may be given together."""

    def __getitem__(self, index: int) -> tuple[Picture, int]:
        image, label = super().__getitem__(index)
        if not self.pixel_max:
            check_range_is_used([brightest_pixel(image)], self.files[index])
        return image, label


def _image_files(sources: Sequence[object]) -> list[str]:
    """Return the given files, with each folder replaced by all the images below it."""
    files = []
    for source in sources:
        if not is_path(source):
            raise UsageError(
                f"expected image files or folders, but got a {type(source).__name__}; for tensors, use certify"
            )
        path = Path(source).expanduser()  # type: ignore[arg-type]
        if not path.exists():
            raise UsageError(f"{path} does not exist")
        found = sorted(images_under(path), key=natural_key) if path.is_dir() else [str(path)]
        if not found:
            raise UsageError(f"{path} contains no images")
        files += found
    if not files:
        raise UsageError("give at least one image file or folder")
    return files


def predict(
    model: Model,
    images: str | os.PathLike | Sequence[str | os.PathLike],
    *,
    csv: str | os.PathLike | None = None,
    checkpoint: str | os.PathLike | None = None,
    batch_size: int | None = None,
    pixel_max: float | None = None,
    device: str | None = None,
) -> list[Prediction]:
    """Classify image files and find each prediction's certified radius, as `linf predict` does.

    Images are read, resized and cropped exactly as in `evaluate`.

    Args:
        model: As for `evaluate`.
        images: An image file or a folder, or a list of them. Folders are searched recursively.
        csv: A CSV file to write the results to.
        checkpoint: As for `evaluate`.
        batch_size: The number of images to process at a time. By default 64.
        pixel_max: The value of white in images with more than 8 bits. By default that of the training data.
        device: As for `evaluate`.

    Returns:
        A `Prediction` for each image.

    Examples:
        >>> from PIL import Image
        >>> Image.new("L", (28, 28)).save("black.png")
        >>> (result,) = linf_plugins.predict("linf_dist_tiny.e01_fmnist", "black.png")
        >>> result["file"], result["radius"] >= 0
        ('black.png', True)
    """
    config = EvalConfig(batch_size=batch_size, pixel_max=pixel_max, device=device)
    path = None if csv is None else parse_value("csv", csv, output_file)
    if path and path.exists() and path.resolve().suffix.lower() not in (".csv", ".txt"):
        raise UsageError(f"{path} is not a CSV file, and would be overwritten; give --csv a name that ends in .csv")
    files = _image_files(as_list(images))
    results: list[Prediction] = []
    with (
        load_models([model], checkpoint, config) as (loaded,),
        torch.no_grad(),
        progress_bar(status_console()) as progress,
    ):
        check_outputs([path], [*loaded.files, *files])
        if loaded.description.input_size and not loaded.description.takes_images:
            raise UsageError(f"{loaded.name} takes tabular input, not images; use linf_plugins.certify in Python")
        white = config.pixel_max or loaded.description.pixel_max
        items = _CheckedImages(files, np.zeros(len(files), np.int64), pixel_max=white)
        split = prepare_inputs(loaded, Split(items, origin="the images"))
        loaded = loaded.sized_for(split)
        description = loaded.description
        names = description.label_names or [str(n) for n in range(loaded.num_classes)]
        task = progress.add_task("Predicting", total=len(files))
        size = config.batch_size or DEFAULT_BATCH_SIZE
        for batch, _ in eval_batches(split, description.data_config, size, device=loaded.device):
            logits = loaded.network(batch.clone())
            if logits.isnan().any():
                raise UsageError(f"{loaded.name} returns NaN, so its predictions mean nothing")
            radii: Sequence[float | None] = [None] * len(batch)
            if not loaded.why_not_certifiable:
                domain = description.proof_domain(split.is_scaled)
                radii = search_radius(loaded.network, batch, domain=domain).tolist()
            for label, radius in zip(logits.argmax(1).tolist(), radii, strict=True):
                results.append(Prediction(file=files[len(results)], prediction=names[label], radius=radius))
            progress.advance(task, len(batch))
    if path:
        write_text(path, as_csv(results))
    return results
