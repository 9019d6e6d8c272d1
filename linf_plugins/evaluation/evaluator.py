"""The `Evaluation` class, which every command uses to measure a model on its data, and the public `evaluate`."""

import math
import os
import pkgutil
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Self, Unpack, overload

import numpy as np
import torch
from timm.data import infer_imagenet_subset
from torch import Tensor, nn

from ..certification import is_certifiable, search_radius
from ..data import Batch, Shard, Split, Splits, corruptions, eval_batches, match_classes, with_data
from ..data.hashing import has_files, hash_examples
from ..data.split import Arrays
from ..layers import ClassSubset
from ..layers.sequential import has_relaxation
from ..loading import LoadedModel, Model
from ..runs import FORMAT_VERSION, check_outputs, output_file, write_json
from ..utils.errors import UsageError
from ..utils.files import as_csv, write_text
from ..utils.keywords import EvaluateSettings
from ..utils.logits import predict_classes
from ..utils.options import check_radius
from ..utils.values import parse_value
from .attacks import ATTACKS, PGD_STEPS, Attacker, Journal, attacks_within_eps, skipped_by_autoattack
from .config import EvalConfig
from .cost import proof_seconds
from .measurement import Measurement, gather, unique_ids
from .models import DataSource, input_paths, load_models, prepare_inputs
from .probes import PROBE_IMAGES, SpotCheck, check_class_order, probe_model
from .results import Outcomes, Results, summarize_corruptions

_MAX_SMALL_IMAGE_PIXELS = 64 * 64


def _is_imagenet_a_or_r(classes: list[int]) -> bool:
    lists = (pkgutil.get_data("timm.data", f"_info/imagenet_{name}_indices.txt") or b"" for name in "ar")
    return any(set(classes) == set(map(int, text.split())) for text in lists)


def _peek(batches: Iterator[Batch], count: int) -> tuple[list[Batch], Iterator[Batch]]:
    """Return the first batches, up to `count` images or more, and an iterator that still yields all batches."""
    head = []
    for batch in batches:
        head.append(batch)
        if sum(len(labels) for _, labels in head) >= count:
            break
    return head, chain(head, batches)


def _concatenate(batches: Iterable[Batch]) -> Batch:
    images, labels = zip(*batches, strict=True)
    return torch.cat(images), torch.cat(labels)


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A model bound to its data, with the input size resolved and the classes numbered alike.

    Create one with `bind`. The model must stay in evaluation mode and keep its weights, because results are cached.
    """

    loaded: LoadedModel
    model: nn.Module
    """The network that is measured: it takes unnormalised inputs, and returns the logits after any masking."""
    split: Split
    classes: int | None
    config: EvalConfig
    source: Split
    """The data before it was adapted to the model, which identifies the images."""
    shard: Shard = field(default_factory=Shard)
    corrupted_copy: Splits | None = None
    """The data, if it is a stored corrupted copy of a dataset. `split` is then its first part."""
    journal: Journal = field(default_factory=Journal)
    in_memory: list[Batch] | None = None
    _results: dict[float | None, Results] = field(default_factory=dict, init=False, repr=False)
    _samples: dict[int, "Evaluation"] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def bind(
        cls, loaded: LoadedModel, data: object = None, config: EvalConfig | None = None, shard: Shard | None = None
    ) -> Self:
        """Open the data and match it to the model, so that mistakes are found before anything is measured.

        Args:
            loaded: The model, in evaluation mode.
            data: A path, data in Python, or an open `Split`, which is used as it is. If it is None, the config or
                the model names the data.
            config: The settings.
            shard: This process's part of the data. All processes must then make the same calls.
        """
        return cls.bind_all([loaded], data, config, shard)[0]

    @classmethod
    def bind_all(
        cls,
        models: Sequence[LoadedModel],
        data: object = None,
        config: EvalConfig | None = None,
        shard: Shard | None = None,
    ) -> list[Self]:
        """Bind several models as `bind` does, but open the data that they share only once."""
        config = config or EvalConfig()
        source = DataSource(data, config)
        corrupted_copy = source.corrupted_copy()
        evaluations = []
        for loaded in models:
            if corrupted_copy:
                _, _, split = next(corrupted_copy.corrupted(sorted(config.severities)))
                loaded = loaded.sized_for(split).described(crop_pct=1.0)  # these images are cropped already
            else:
                split = source.split_for(loaded)
            evaluation = cls._matched(loaded, split, config)
            evaluations.append(replace(evaluation, shard=shard or Shard(), corrupted_copy=corrupted_copy))
        return evaluations

    @classmethod
    def _matched(cls, loaded: LoadedModel, source: Split, config: EvalConfig) -> Self:
        split = prepare_inputs(loaded, source)
        loaded = loaded.sized_for(split)
        config.check_radii_are_not_per_feature(loaded.description.input_size or ())
        model = loaded.network
        classes = loaded.num_classes
        split = match_classes(split, loaded.description.label_names, classes, loaded.name)
        if config.mask_logits or (classes == 1000 and len(source.names or ()) == 200):
            if split.streamed:
                raise UsageError("logits can be masked only for data that can be indexed; a stream lists no classes")
            present = sorted(set(split.labels().tolist()))
            if 1 < len(present) < classes and (config.mask_logits or _is_imagenet_a_or_r(present)):
                new_labels = [present.index(label) if label in present else 0 for label in range(classes)]
                names = [split.names[label] if split.names else str(label) for label in present]
                split = split.relabelled(new_labels, names)
                model = nn.Sequential(model, ClassSubset(present)).to(loaded.device).eval()
                classes = len(present)
        return cls(loaded, model, split.first(config.limit), classes, config, source)

    def with_settings(self, **settings: object) -> Self:
        """Return the same model and images with other settings for the attacks, corruptions or batches."""
        config = replace(self.config, **settings)  # type: ignore[arg-type]
        return self if config == self.config else replace(self, config=config)

    # The data

    @property
    def is_corrupted_copy(self) -> bool:
        return self.corrupted_copy is not None

    @property
    def has_small_images(self) -> bool:
        return math.prod((self.loaded.description.input_size or ())[1:]) <= _MAX_SMALL_IMAGE_PIXELS

    @property
    def has_pixel_images(self) -> bool:
        """Whether the inputs are grey or RGB images in [0, 1]."""
        description = self.loaded.description
        is_grey_or_rgb = description.takes_images and (description.input_size or ())[0] in (1, 3)
        return is_grey_or_rgb and list(description.domain or ()) == [0, 1]

    @cached_property
    def proof_domain(self) -> Sequence[float] | None:
        """The domain that certificates cover. It contains the one that attacks stay in."""
        return self.loaded.description.proof_domain(self.source.is_scaled)

    @property
    def batch_size(self) -> int:
        return self.config.batch_size or (256 if self.has_small_images else 16)

    @cached_property
    def image_ids(self) -> np.ndarray | None:
        """The `image_ids` that the outcomes will have, or None for a stream, whose ids depend on its content."""
        if self.split.streamed:
            return None
        images = replace(self.source, chosen=self.split.chosen)
        if has_files(images) or isinstance(images.items, Arrays):
            return unique_ids(hash_examples(images, "files" if has_files(images) else "pixels").tolist())
        # Hashing a Dataset would decode it twice, so its examples are identified by their positions.
        fingerprint = replace(images, chosen=None, names=None, digest="").fingerprint()
        return (int(fingerprint[:14], 16) + images.positions()).astype(np.uint64)

    def class_name(self, label: int) -> str:
        names = self.split.names or ()
        return names[label] if label < len(names) else str(label)

    def batches(self) -> Iterator[Batch]:
        """Yield this process's batches, on the model's device."""
        if self.in_memory is not None:
            return iter(self.in_memory)
        return eval_batches(
            self.split,
            self.loaded.description.data_config,
            self.batch_size,
            limit=self.config.limit,
            classes=self.classes,
            device=self.loaded.device,
            workers=self.config.workers,
            shard=self.shard,
        )

    def first(self, count: int) -> Batch:
        """Return the first images and their labels."""
        head, _ = _peek(self.batches(), count)
        images, labels = _concatenate(head)
        return images[:count], labels[:count]

    def sample(self, count: int | None = None) -> "Evaluation":
        """Return the evaluation of a representative in-memory sample: by default 1,000 small or 64 large images."""
        count = count or (1000 if self.has_small_images else 64)
        if count not in self._samples:
            config = replace(self.config, limit=min(count, self.config.limit or count))
            split = self.split.representative_sample(count)
            sample = replace(self, split=split, config=config, shard=Shard(), in_memory=None)
            self._samples[count] = replace(sample, in_memory=list(sample.batches()))
        return self._samples[count]

    # The attacks

    def attack_names(self, eps: float | None) -> list[str]:
        """Return the attacks that the settings ask for at this radius, or raise if they cannot run."""
        config = self.config
        check_radius("eps", eps, self.loaded.description.domain)
        if config.attacks is not None:
            names = [name for name in dict.fromkeys(config.attacks) if name != "none"]
        elif eps is None:
            names = []
        else:
            names = [name for name, attack in ATTACKS.items() if attack.by_default and attack.suits(self.model)]
        if attacks_within_eps(names) and eps is None:
            raise UsageError("attacks need a radius: give --eps, such as 0.1 or 8/255")
        if config.audit and self.loaded.why_not_certifiable:
            raise UsageError("--audit checks certificates, and this model has none")
        if config.audit and not attacks_within_eps(names):
            raise UsageError("--audit needs at least one attack within --eps")
        if "pgd" not in names and (config.pgd_steps != PGD_STEPS or config.pgd_restarts != 1):
            raise UsageError("--pgd-steps and --pgd-restarts are for the pgd attack, which does not run")
        for name in names:
            if not ATTACKS[name].suits(self.model):
                raise UsageError(f"the {name} attack does not suit this model")
        return names

    def attacker(self, eps: float | None) -> Attacker:
        """Return the object that runs the attacks at this radius."""
        config = self.config
        domain = self.loaded.description.domain
        return Attacker(self.model, eps or 0.0, domain, config.seed, config.pgd_steps, config.pgd_restarts)

    def check(self, eps: float | None) -> list[str]:
        """Validate the settings and probe the model. Return the attacks to run, with more if gradients mislead."""
        return self._probe(eps, self.batches())[0]

    def _probe(self, eps: float | None, batches: Iterator[Batch]) -> tuple[list[str], Iterator[Batch]]:
        """Return the attacks to run, and all of `batches`, because a stream may be readable only once."""
        names = self.attack_names(eps)
        if self.split.streamed:
            head, batches = _peek(batches, PROBE_IMAGES)
        else:
            rows = np.sort(np.random.default_rng(0).permutation(len(self.split))[:PROBE_IMAGES])
            config = replace(self.config, workers=0)
            few = replace(self, split=self.split.subset(rows), config=config, shard=Shard(), in_memory=None)
            head = list(few.batches())
        needed: set[str] = set()
        if head:
            images = _concatenate(head)[0][:PROBE_IMAGES]
            attacker = self.attacker(eps if attacks_within_eps(names) else None)
            needed = probe_model(attacker, images, names, not self.loaded.why_not_certifiable, self.batch_size)
        needed = needed.union(*gather(needed, self.shard))
        return names + sorted(needed - set(names)), batches

    def adversarial(self, images: Tensor, labels: Tensor, eps: float, names: Sequence[str] | None = None) -> Tensor:
        """Return the strongest example that the attacks find for each image: by default, those of `check(eps)`."""
        attacker = self.attacker(eps)
        adversarial = images.clone()
        unbroken = torch.arange(len(images), device=images.device)
        for name in self.check(eps) if names is None else names:
            if len(unbroken):
                adversarial[unbroken], predictions = attacker.attack(name, images[unbroken], labels[unbroken])
                unbroken = unbroken[predictions == labels[unbroken]]
        return adversarial

    # The measurements

    def accuracy(self, eps: float | None = None) -> dict[str, float]:
        """Return `images`, `clean` and, with a radius, `certified`. Nothing is probed, attacked or cached."""
        return self.classify(eps).percentages()

    def classify(self, eps: float | None = None, label: str = "") -> Outcomes:
        """Return the outcomes for `accuracy`, with positions as `image_ids`. `label` is for the progress bar."""
        return Measurement(self, eps, []).run(self.batches(), label)

    def outcomes(self, eps: float | None) -> Outcomes | None:
        """Return each image's outcome. It is None only for a corrupted copy whose parts hold different images."""
        return self.results(eps).outcomes

    def results(self, eps: float | None) -> Results:
        """Measure everything that the settings ask for, once for each radius."""
        if eps not in self._results:
            self._results[eps] = self._measure(eps)
        return self._results[eps]

    def discard_journal(self) -> None:
        """Delete the stored verdicts. Call this once the results are saved; until then, a rerun needs no attacks."""
        self.journal.discard()

    def _measure(self, eps: float | None) -> Results:
        results = Results(model=self.loaded.name, eps=eps)
        settings = {**vars(self.config), "eps": eps, "domain": self.loaded.description.domain}
        settings["device"] = str(self.loaded.device)
        if self.corrupted_copy:
            self._measure_corrupted_copy(results, self.corrupted_copy)
        else:
            settings["attacks"] = self._measure_split(results, eps)
        results["settings"] = settings
        return results

    def _measure_split(self, results: Results, eps: float | None) -> list[str]:
        """Fill in the results, and return the attacks that ran."""
        config = self.config
        if tuple(config.severities) != corruptions.SEVERITIES and not config.corrupt:
            raise UsageError("--severities is for --corrupt, or for a corrupted copy of a dataset")
        corrupted = self._corrupt_on_the_fly() if config.corrupt else None  # this may refuse, so it comes first
        names, batches = self._probe(eps, self.batches())
        measurement = Measurement(self, eps, names, is_final=True)
        outcomes = measurement.run(batches)
        self.check_class_order(outcomes.labels, outcomes.predictions)

        results["dataset"] = self.split.dataset + (f" ({config.split})" if config.split else "")
        results["split"] = self.split.role
        results |= outcomes.percentages()
        results["classes"] = self.classes
        results |= self._describe_measurement(names, outcomes, measurement.first_batch)
        results |= outcomes.by_class(self.class_name)
        if corrupted:
            verdicts = {key: part.verdicts["clean"] for key, part in self._classify_parts(corrupted).items()}
            results |= summarize_corruptions(verdicts, "on the fly", self._is_for_imagenet)
            outcomes = replace(outcomes, corruptions=verdicts)
        results.outcomes = outcomes
        return names

    def check_class_order(self, labels: np.ndarray, predictions: np.ndarray) -> None:
        """Refuse permuted classes. A holdout is exempt, because its labels were read with the training labels."""
        if self.config.check_class_order and self.split.role != "holdout":
            check_class_order(labels, predictions, self.class_name)

    def _describe_measurement(self, names: list[str], outcomes: Outcomes, batch: Batch | None) -> dict[str, object]:
        loaded = self.loaded
        facts: dict[str, object] = {}
        if self.classes != loaded.num_classes:
            facts["masked_logits"] = True
        if "pgd" in names:
            facts["pgd_steps"] = self.config.pgd_steps
            facts["pgd_restarts"] = self.config.pgd_restarts
        if names != self.attack_names(outcomes.eps):
            facts["gradients_mislead"] = True
        if "autoattack" in names:
            facts["autoattack_skipped"] = skipped_by_autoattack(self.classes or 0)
        if self.config.audit:
            facts["audited"] = int(outcomes.verdicts["certified"].sum())
        if "certified" in outcomes.verdicts and batch:
            facts["spot_checked"] = outcomes.spot_checked
            facts["proof_seconds_per_image"] = proof_seconds(self.model, *batch, outcomes.eps or 0.0, self.proof_domain)
        elif loaded.why_not_certifiable and (has_relaxation(loaded.model) or is_certifiable(loaded.model)):
            facts["no_proof"] = loaded.why_not_certifiable  # such a model was meant to be certified
            warnings.warn(f"{loaded.why_not_certifiable}. Its results have no certified accuracy", stacklevel=1)
        return facts

    # Corruptions

    @property
    def _is_for_imagenet(self) -> bool:
        return infer_imagenet_subset({"num_classes": self.loaded.num_classes}) == "imagenet-1k"

    def _corrupt_on_the_fly(self) -> Iterator[tuple[str, int, "Evaluation"]]:
        uncropped = replace(self, loaded=self.loaded.described(crop_pct=1.0), in_memory=None)
        severities = sorted(set(self.config.severities))
        parts = corruptions.corrupt_on_the_fly(self.split, self.loaded.description.data_config, severities)
        return ((name, severity, replace(uncropped, split=split)) for name, severity, split in parts)

    @staticmethod
    def _classify_parts(parts: Iterable[tuple[str, int, "Evaluation"]]) -> dict[tuple[str, int], Outcomes]:
        return {(name, severity): part.classify(label=f"{name} {severity}") for name, severity, part in parts}

    def _measure_corrupted_copy(self, results: Results, corrupted_copy: Splits) -> None:
        config = self.config
        if config.has_attacks_set or config.corrupt:
            raise UsageError(f"{config.data_dir} holds corrupted images, which take neither --attacks nor --corrupt")
        self.check(None)
        parts = self._classify_parts(
            (name, severity, replace(self._matched(self.loaded, split, config), shard=self.shard))
            for name, severity, split in corrupted_copy.corrupted(sorted(set(config.severities)))
        )
        labels = np.concatenate([part.labels for part in parts.values()])
        self.check_class_order(labels, np.concatenate([part.predictions for part in parts.values()]))

        verdicts = {key: part.verdicts["clean"] for key, part in parts.items()}
        summary = summarize_corruptions(verdicts, "stored", self._is_for_imagenet)
        results["dataset"] = Path(str(config.data_dir)).expanduser().resolve().name
        results["images"] = summary["corrupted_images"]
        results["clean"] = summary["corrupted"]
        results |= summary
        first = next(iter(parts.values()))
        if self.image_ids is not None and all(np.array_equal(part.labels, first.labels) for part in parts.values()):
            results.outcomes = replace(first, image_ids=self.image_ids, verdicts={}, corruptions=verdicts)

    # Accuracy against the radius

    @cached_property
    def prediction_radii(self) -> tuple[np.ndarray, np.ndarray]:
        """The largest provable radius of each prediction, and whether the prediction is correct."""
        radii = []
        is_correct = []
        for images, labels in self.batches():
            radii.append(search_radius(self.model, images, domain=self.proof_domain).cpu())
            is_correct.append((predict_classes(self.model, images) == labels).cpu())
        return torch.cat(radii).numpy(), torch.cat(is_correct).numpy()

    @cached_property
    def _certified_radii(self) -> np.ndarray:
        if self.loaded.why_not_certifiable:
            raise UsageError(f"{self.loaded.name} has no certificates, so it has no certified radius to plot")
        radii, is_correct = self.prediction_radii
        certified = np.where(is_correct, radii, -1)
        self._spot_check_radii(certified)
        return certified

    def _spot_check_radii(self, certified: np.ndarray) -> None:
        """Attack some images within the median certified radius, and raise if a certificate breaks."""
        if not (certified > 0).any():
            return
        median = float(np.median(certified[certified > 0]))
        rows = np.flatnonzero(certified >= median)
        images, _ = _concatenate(self.batches())
        spot_check = SpotCheck(self.attacker(median))
        spot_check.add(images[torch.from_numpy(rows)], certified[rows], rows)
        spot_check.run(self.batch_size)

    def certified_radii(self) -> np.ndarray:
        """Return the largest radius that can be certified for each image, or -1 if it is misclassified."""
        return self._certified_radii

    def survival(self, radii: Sequence[float]) -> np.ndarray:
        """Return whether each image survives the attacks at each radius, with shape (radii, images).

        An image that is broken at one radius is not attacked at larger ones. Call this on a `sample`.
        """
        images, labels = _concatenate(self.batches())
        certified = self.certified_radii()
        survives = certified >= 0
        survival = np.empty((len(radii), len(images)), bool)
        for row in np.argsort(radii).tolist():
            eps = radii[row]
            undecided = torch.from_numpy(np.flatnonzero(survives & (certified < eps)))
            names = attacks_within_eps(self.check(eps)) if len(undecided) else []
            for chosen in undecided.split(self.batch_size) if names else ():
                adversarial = self.adversarial(images[chosen], labels[chosen], eps, names)
                survives[chosen.numpy()] = (predict_classes(self.model, adversarial) == labels[chosen]).cpu().numpy()
            survival[row] = survives
        return survival


def _rows_by_image(evaluation: Evaluation, outcomes: Outcomes) -> list[dict[str, object]]:
    files = getattr(evaluation.split.items, "files", None)
    radii = outcomes.radii
    if radii is not None:  # `certify` proves no more than eps for some networks, and the search may stop just below eps
        searched, _ = evaluation.prediction_radii
        radii = np.maximum(radii, searched)
    rows: list[dict[str, object]] = []
    for row, index in enumerate(outcomes.indices.tolist()):
        prediction = int(outcomes.predictions[row])
        rows.append(
            {
                "index": index,
                "file": files[index] if files else None,
                "label": evaluation.class_name(int(outcomes.labels[row])),
                "prediction": evaluation.class_name(prediction) if prediction >= 0 else None,
                "radius": None if radii is None else float(radii[row]),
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
        per_image: A CSV file for each image's `index`, `file`, `label`, `prediction`, `radius` and verdicts (0 or 1).
            The radius is the largest that can be proved, which takes about a dozen interval passes to find.
        **settings: Any other flag of `linf eval`, such as `attacks=["autoattack"]` or `limit=1000`.

    Returns:
        A dict with the keys of `results.json`, or one such dict for each radius if `eps` is a list.

            - `format_version`, `eps`, `images` and `settings` are always present. `eps` is None without a radius.
            - `dataset`, `split`, `classes` and `masked_logits` describe the data, and how many logits counted.
            - `clean`, `certified`, `worst_case` and the name of each attack hold whichever percentages were measured.
            - `per_class` has each class's `images` and figures, `balanced` their mean, and `confusion` each true
              class's predictions.
            - `pgd_steps`, `pgd_restarts`, `gradients_mislead` and `autoattack_skipped` say how the attacks ran.
            - `spot_checked` and `audited` count the certified images that were attacked.
            - `proof_seconds_per_image` is the time to certify an image, after compiling.
            - `corrupted`, `mce`, `corruptions` and `corruption_source` hold the mean, mCE, each corruption by severity,
              and "stored" or "on the fly".
            - A run with an adversary adds its training accuracy, `train_clean`, and any `advice`. A row of a
              comparison adds `test_sets`, with each named set's `score` and `images`.

    Raises:
        BrokenCertificate: If an attack changes a certified prediction.

    Examples:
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
        if csv_file:
            write_text(csv_file, _per_image_csv(evaluation, all_results))

    is_list = isinstance(config.eps, list)
    if json_file:
        write_json(json_file, {"rows": all_results} if is_list else all_results[0])
    evaluation.discard_journal()
    return all_results if is_list else all_results[0]
