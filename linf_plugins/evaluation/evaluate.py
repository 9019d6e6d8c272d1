"""`evaluate`, the public function behind `linf eval`."""

import os
from collections.abc import Sequence
from typing import Unpack, overload

from ..data import with_data
from ..loading import Model
from ..runs import FORMAT_VERSION, check_outputs, output_file, write_json
from ..utils.errors import UsageError
from ..utils.files import as_csv, write_text
from ..utils.keywords import EvaluateSettings
from ..utils.values import parse_value
from .config import EvalConfig
from .evaluator import Evaluation
from .models import input_paths, load_models
from .results import Outcomes, Results


def _rows_by_image(evaluation: Evaluation, outcomes: Outcomes) -> list[dict[str, object]]:
    files = getattr(evaluation.split.items, "files", None)
    rows: list[dict[str, object]] = []
    for row, index in enumerate(outcomes.indices.tolist()):
        prediction = int(outcomes.predictions[row])
        rows.append(
            {
                "index": index,
                "file": files[index] if files else None,
                "label": evaluation.class_name(int(outcomes.labels[row])),
                "prediction": evaluation.class_name(prediction) if prediction >= 0 else None,
                "radius": None if outcomes.radii is None else float(outcomes.radii[row]),
                **{name: int(verdicts[row]) for name, verdicts in outcomes.verdicts.items()},
            }
        )
    return rows


def _per_image_csv(evaluation: Evaluation, all_results: list[Results]) -> str:
    rows = []
    for results in all_results:
        assert results.outcomes is not None
        radius = {"eps": results["eps"]} if len(all_results) > 1 else {}
        rows += [row | radius for row in _rows_by_image(evaluation, results.outcomes)]
    return as_csv(rows)


@overload
def evaluate(
    model: Model,
    data: object = None,
    *,
    eps: float | None = None,
    checkpoint: str | os.PathLike | None = None,
    json: str | os.PathLike | None = None,
    per_image: str | os.PathLike | None = None,
    **settings: Unpack[EvaluateSettings],
) -> Results: ...


@overload
def evaluate(
    model: Model,
    data: object = None,
    *,
    eps: Sequence[float],
    checkpoint: str | os.PathLike | None = None,
    json: str | os.PathLike | None = None,
    per_image: str | os.PathLike | None = None,
    **settings: Unpack[EvaluateSettings],
) -> list[Results]: ...


def evaluate(
    model: Model,
    data: object = None,
    *,
    eps: float | Sequence[float] | None = None,
    checkpoint: str | os.PathLike | None = None,
    json: str | os.PathLike | None = None,
    per_image: str | os.PathLike | None = None,
    **settings: Unpack[EvaluateSettings],
) -> Results | list[Results]:
    """Measure clean, attacked, certified and corrupted accuracy, as `linf eval` does.

    Args:
        model: A timm name, a run folder, a checkpoint, `"package.module:factory"` or an `nn.Module`. A model without
            a description must take inputs in [0, 1], unless `mean` and `std` are given.
        data: A path, a pair of arrays or tensors on any device, a `DataFrame`, a `Dataset` or a loader, without
            normalisation. Defaults to a run's held-out images, or for a Fashion-MNIST model to the bundled sample.
        eps: The radius, or a list of radii to evaluate at in turn. Defaults to the model's own.
        checkpoint: A file of weights to load into the model.
        json: A file to write the results to.
        per_image: A CSV file to write each image's label, prediction, radius and verdicts to.
        **settings: Any other flag of `linf eval`, such as `attacks=["autoattack"]` or `limit=1000`.

    Returns:
        A dict with the keys of `results.json`: `worst_case`, `clean`, `certified` and each attack as percentages, and
        the same under `balanced` and for each class under `per_class`. If `eps` is a list, one such dict per radius.

    Raises:
        BrokenCertificate: If an attack changes a certified prediction.

    Example:
        >>> results = linf_plugins.evaluate("linf_dist_tiny.e01_fmnist", eps=0.1, attacks=["pgd"], limit=50)
        >>> results["certified"] <= results["worst_case"] <= results["clean"]
        True
    """
    config = EvalConfig.from_keywords(with_data({**settings, "eps": eps}, data), "evaluate")
    json_file = parse_value("json", json, output_file) if json else None
    csv_file = parse_value("per_image", per_image, output_file) if per_image else None
    with load_models([model], checkpoint, config) as (loaded,):
        check_outputs([json_file, csv_file], input_paths(config, [loaded]))
        evaluation = Evaluation.bind(loaded, data, config)
        if csv_file and evaluation.is_corrupted_copy:
            raise UsageError("--per-image does not apply to a corrupted copy of a dataset")
        radii = config.radii(loaded.description.eps)
        for radius in radii:
            evaluation.attack_names(radius)  # refuse a bad radius before evaluating at the others
        all_results = []
        for radius in radii:
            measured = evaluation.results(radius)
            results = Results(format_version=FORMAT_VERSION, **measured)
            results.outcomes = measured.outcomes
            all_results.append(results)

    is_list = isinstance(config.eps, list)
    if json_file:
        write_json(json_file, {"rows": all_results} if is_list else all_results[0])
    if csv_file:
        write_text(csv_file, _per_image_csv(evaluation, all_results))
    evaluation.discard_journal()
    return all_results if is_list else all_results[0]
