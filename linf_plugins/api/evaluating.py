"""`evaluate`."""

import csv
import io
import os
import warnings
from pathlib import Path
from typing import Any

from ..data.corruptions import SEVERITIES, stored_corruptions
from ..errors import UsageError
from ..evaluation import ATTACKS, Outcomes, Protocol, Subject
from ..evaluation.accuracy import warn_if_unprovable
from ..runs import FORMAT_VERSION, write_json, write_text
from ..values import parsed
from .evaluation_settings import Measuring, output_file
from .subjects import Model, loaded, with_data_dir


def protocol_for(subject: Subject, settings: Measuring, eps: float | None, usual: list[str]) -> Protocol:
    """Unless attacks are named, those of `usual` that suit the model, where there is a radius."""
    warn_if_unprovable(subject.model)
    is_stored = bool(stored_corruptions(settings.data_dir))
    if tuple(settings.severities) != SEVERITIES and not (settings.corrupt or is_stored):
        warnings.warn("--severities has no effect without --corrupt", stacklevel=1)
    attacks = settings.attacks
    if attacks is None:
        attacks = [] if eps is None or is_stored else [name for name in usual if ATTACKS[name].suits(subject.model)]
    attacks = [name for name in dict.fromkeys(attacks) if name != "none"]
    return Protocol(eps, attacks, settings.audit, settings.seed, subject.record.domain)


def _write_verdicts(path: Path, outcomes: Outcomes) -> None:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["image", *outcomes.flags])
    writer.writerows(zip(range(len(outcomes)), *outcomes.flags.values(), strict=True))
    write_text(path, text.getvalue())


def evaluate(
    model: Model,
    data: Any = None,
    *,
    checkpoint: str | os.PathLike | None = None,
    json: str | os.PathLike | None = None,
    per_image: str | os.PathLike | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Measure clean, attacked, certified and corrupted accuracy, as `linf eval` does.

    Args:
        model: A timm name, a run folder, `"package.module:factory"` or an `nn.Module`. A timm model gets its own
            normalisation. Any other module must take [0, 1], unless `mean` and `std` are given.
        data: A path, a `Dataset`, a pair of arrays, or a loader, not normalised. By default a run's own held-out
            images, or the packaged sample.
        checkpoint: A file of weights to load into the model.
        json: A file to write the results to.
        per_image: A CSV file to write each image's verdicts to.
        **settings: Any other flag of `linf eval`, such as `eps=8 / 255`, `attacks=["autoattack"]` or `limit=1000`.

    Returns:
        The keys of `results.json`: `clean`, `certified` and each attack as percentages, with `eps` and `images`.

    Example:
        >>> results = linf_plugins.evaluate("linf_dist_tiny.e01_fmnist", eps=0.1, attacks=["pgd"], limit=50)
        >>> results["certified"] <= results["pgd"] <= results["clean"]
        True
    """
    chosen = Measuring(**Measuring.parse(with_data_dir(settings, data), "evaluate"))
    json_file = parsed("json", json, output_file) if json else None
    verdicts_file = parsed("per_image", per_image, output_file) if per_image else None
    if verdicts_file and stored_corruptions(chosen.data_dir):
        raise UsageError("--per-image does not apply to a corrupted copy of a dataset")
    with loaded([model], [checkpoint], data, chosen) as models:
        (subject,) = models.subjects
        eps = subject.eps if chosen.eps is None else chosen.eps
        usual = [name for name, attack in ATTACKS.items() if attack.by_default]
        suite = models.suite(protocol_for(subject, chosen, eps, usual))
        results, outcomes = suite.run(subject)
    if json_file:
        write_json(json_file, results)
    if verdicts_file and outcomes:
        _write_verdicts(verdicts_file, outcomes)
    suite.discard_journals()
    return {"format_version": FORMAT_VERSION, **results}
