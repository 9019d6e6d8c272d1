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
from ..evaluation.adversaries import PGD_STEPS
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
    if "pgd" not in attacks and (settings.pgd_steps, settings.pgd_restarts) != (PGD_STEPS, 1):
        warnings.warn("--pgd-steps and --pgd-restarts have no effect without the pgd attack", stacklevel=1)
    return Protocol(
        eps, attacks, settings.audit, settings.seed, subject.record.domain, settings.pgd_steps, settings.pgd_restarts
    )


def _write_verdicts(path: Path, by_radius: dict[float | None, Outcomes]) -> None:
    """With several radii, each has its own rows, and a last column tells them apart."""
    rows = []
    for eps, outcomes in by_radius.items():
        radius = {"eps": eps} if len(by_radius) > 1 else {}
        for n, verdicts in enumerate(zip(*outcomes.flags.values(), strict=True)):
            rows.append({"image": n, **dict(zip(outcomes.flags, verdicts, strict=True)), **radius})
    writer = csv.DictWriter(text := io.StringIO(), rows[0])
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, text.getvalue())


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
        If `eps` is a list, a list of those, one for each radius.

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
        usual = [name for name, attack in ATTACKS.items() if attack.by_default]
        suites = [models.suite(protocol_for(subject, chosen, eps, usual)) for eps in chosen.radii(subject.eps)]
        measured = [suite.run(subject) for suite in suites]
    rows = [{"format_version": FORMAT_VERSION, **results} for results, _ in measured]
    is_list = isinstance(chosen.eps, list)
    if json_file:
        write_json(json_file, {"rows": rows} if is_list else rows[0])
    if verdicts_file:
        _write_verdicts(verdicts_file, {results["eps"]: outcomes for results, outcomes in measured if outcomes})
    for suite in suites:
        suite.discard_journals()
    return rows if is_list else rows[0]
