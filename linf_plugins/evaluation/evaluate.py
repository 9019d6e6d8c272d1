"""`evaluate`."""

import os
from typing import Any

import numpy as np

from ..data import corruptions
from ..data.opening import with_data
from ..loading import Model
from ..runs import FORMAT_VERSION, check_outputs, output_file, write_json
from ..utils.errors import UsageError
from ..utils.files import as_csv, write_text
from ..utils.options import check_radius
from ..utils.values import parse_value
from .accuracy import Verdicts
from .config import EvalConfig
from .evaluator import Evaluator, ModelOnData
from .models import load_models
from .results import Results


def _rows_by_image(pair: ModelOnData, verdicts: Verdicts) -> list[dict[str, Any]]:
    """`index` is the image's place in the data. The radius is that of the prediction, right or wrong."""
    files, rows = getattr(pair.split.items, "files", None), []
    for n, index in enumerate(pair.split.positions(np.arange(len(verdicts))).tolist()):
        label, prediction = verdicts.labels[n], verdicts.predictions[n]
        rows.append(
            {
                "index": index,
                "file": files[index] if files else None,
                "label": pair.class_name(label),
                "prediction": pair.class_name(prediction) if prediction >= 0 else None,
                "radius": verdicts.radii[n] if verdicts.radii else None,
                **{name: int(flags[n]) for name, flags in verdicts.flags.items()},
            }
        )
    return rows


def evaluate(
    model: Model,
    data: Any = None,
    *,
    checkpoint: str | os.PathLike | None = None,
    json: str | os.PathLike | None = None,
    per_image: str | os.PathLike | None = None,
    **settings: Any,
) -> Any:
    """Measure clean, attacked, certified and corrupted accuracy, as `linf eval` does.

    Args:
        model: A timm name, a run folder, a checkpoint, `"package.module:factory"` or an `nn.Module`. A model that has
            no description must take [0, 1], unless `mean` and `std` are given.
        data: A path, a pair of arrays, a `DataFrame`, a `Dataset` or a loader, not normalised. By default a run's own
            held-out images, or for a model of Fashion-MNIST the packaged sample.
        checkpoint: A file of weights to load into the model.
        json: A file to write the results to.
        per_image: A CSV file to write each image's label, prediction, radius and verdicts to.
        **settings: Any other flag of `linf eval`, such as `eps=8 / 255`, `attacks=["autoattack"]` or `limit=1000`.

    Returns:
        A dict with the keys of `results.json`: `worst_case`, `clean`, `certified` and each attack as percentages, and
        the same under `balanced` and for each class under `per_class`.
        If `eps` is a list, a list of those, one for each radius.

    Example:
        >>> results = linf_plugins.evaluate("linf_dist_tiny.e01_fmnist", eps=0.1, attacks=["pgd"], limit=50)
        >>> results["certified"] <= results["worst_case"] <= results["clean"]
        True
    """
    config = EvalConfig.from_keywords(with_data(settings, data), "evaluate")
    json_file = parse_value("json", json, output_file) if json else None
    csv_file = parse_value("per_image", per_image, output_file) if per_image else None
    is_corrupted_copy = bool(corruptions.stored_corruptions(config.data_dir))
    if csv_file and is_corrupted_copy:
        raise UsageError("--per-image does not apply to a corrupted copy of a dataset")
    evaluator, rows, by_image = Evaluator(config, data), [], []
    with load_models([model], checkpoint, config) as (loaded,):
        check_outputs([json_file, csv_file], evaluator.inputs([loaded]))
        pair, radii = None if is_corrupted_copy else evaluator.pair(loaded), config.radii(loaded.description.eps)
        for eps in radii:
            check_radius("eps", eps, loaded.description.domain)
        for eps in radii:
            results, verdicts = evaluator.run(loaded, eps, pair)
            rows.append(Results(format_version=FORMAT_VERSION, **results))
            if csv_file and pair and verdicts:
                by_image += [row | {"eps": eps} if len(radii) > 1 else row for row in _rows_by_image(pair, verdicts)]
    is_list = isinstance(config.eps, list)
    if json_file:
        write_json(json_file, {"rows": rows} if is_list else rows[0])
    if csv_file:
        write_text(csv_file, as_csv(by_image))
    evaluator.journal.discard()
    return rows if is_list else rows[0]
