"""The classes that `Evaluation` replaces."""

import math
import pkgutil
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from timm.data import infer_imagenet_subset
from torch import Tensor, distributed, nn

from ..attacks.relaxed_pgd import lost_margin
from ..certification import is_certifiable, prove
from ..data import (
    Batch,
    Shard,
    Split,
    SplitConfig,
    corruptions,
    eval_batches,
    locate_class_map,
    match_classes,
    open_data,
    training_splits,
    with_features,
)
from ..data.readers.corruptions import ALEXNET_ERRORS, SEVERITIES
from ..data.split import TEST, VALIDATION
from ..layers import ClassSubset
from ..layers.domain import Domain
from ..layers.sequential import has_relaxation
from ..loading import LoadedModel
from ..models.pretrained import is_trained_on_fashion_mnist
from ..utils.errors import UsageError
from ..utils.modules import MatchedRandomness, freeze_parameters
from ..utils.options import check_radius
from ..utils.system import progress_bar, status_console
from ..utils.values import is_path
from .attacks import ATTACKS, PGD_STEPS, pgd, skipped_by_autoattack
from .attacks import AttackFunction as Run
from .config import AttackConfig, EvalConfig
from .cost import proof_seconds
from .journal import Journal
from .probes import BrokenCertificate
from .results import Results


class _FromUnitCube(nn.Module):
    def __init__(self, module: nn.Module, low: float, span: float, shape: torch.Size) -> None:
        super().__init__()
        self.module, self.low, self.span, self.shape, self.training = module, low, span, shape, module.training

    def inputs(self, images: Tensor) -> Tensor:
        return (self.low + self.span * images).flatten(1)[:, : self.shape.numel()].reshape(len(images), *self.shape)

    def forward(self, images: Tensor) -> Tensor:
        return self.module(self.inputs(images))


def attacked(attack: Run, model: nn.Module, inputs: Tensor, labels: Tensor, eps: float, domain: Domain) -> Tensor:
    """What the attack proposes, clipped to the budget and the domain."""
    lower, upper = domain.ball(inputs, torch.tensor(eps, dtype=torch.float64))
    if inputs.ndim == 4 and domain.is_unit:
        proposed = attack(model, inputs, labels, eps).detach()
    else:
        low, span = float(lower.min()), float(upper.max() - lower.min()) or 1.0
        wrapper, images = _FromUnitCube(model, low, span, inputs.shape[1:]), ((inputs - low) / span).clamp(0, 1)
        if images.ndim != 4:  # one more column, since the Square attack never changes an image's last
            images = nn.functional.pad(images.reshape(len(images), 1, 1, -1), (0, 1))
        proposed = wrapper.inputs(attack(wrapper, images, labels, min(1.0, eps / span)).detach())
    return proposed.where(proposed.isfinite(), inputs).clamp(lower, upper)


_IMAGES = 32
_CORNERS = 8
_MAX_STUCK = 0.1


@torch.no_grad()
def check_is_deterministic(model: nn.Module, images: Tensor) -> None:
    """The tolerance allows for a GPU's sums, whose order may change."""
    first, second = (model(images[:_IMAGES]).nan_to_num() for _ in range(2))
    if (first - second).abs().max() > 1e-4 * first.abs().max():
        raise UsageError(
            "the model gives other logits each time, also in evaluation mode, so any figure would be one draw's; "
            "turn its randomness off, or fix its draws inside its forward"
        )


def gradients_mislead(model: nn.Module, images: Tensor, eps: float, domain: Domain) -> bool:
    """Whether PGD often fails, and has moved the margin no more than random corners of the ball do.

    A true gradient moves it about √d times as far as a random corner, for d features.
    """
    images = images[:_IMAGES]
    with torch.no_grad():
        labels = model(images).argmax(1)
        lower, upper = domain.ball(images, torch.tensor(eps, dtype=torch.float64))
        clean = lost_margin(model(images), labels)
        corners = (lower.where(torch.rand(images.shape[1:]).to(images) < 0.5, upper) for _ in range(_CORNERS))
        by_chance = torch.stack([lost_margin(model(corner), labels) - clean for corner in corners]).abs().amax(0)
    reached = lost_margin(model(attacked(pgd, model, images, labels, eps, domain)), labels).detach()
    factor = min(max(math.sqrt(images[0].numel()) / 8, 0.5), 2.0)
    is_stuck = (reached < 0) & (reached - clean <= factor * by_chance)
    return bool(is_stuck.float().mean() > _MAX_STUCK)


def _from_all(value: Any, shard: Shard) -> list[Any]:
    """Each process's value. All of them must call this."""
    values = [value] * shard.world_size
    if shard.world_size > 1:
        distributed.all_gather_object(values, value)
    return values


@dataclass
class Verdicts:
    """Each list has an entry for each image."""

    flags: dict[str, list[bool]]
    """For each measure, whether the image counts as correct. One that is not attacked keeps its clean verdict."""
    labels: list[int] = field(default_factory=list)
    predictions: list[int] = field(default_factory=list)
    radii: list[float] = field(default_factory=list)
    """Those of `Proof`. Empty where there are no proofs."""

    def __len__(self) -> int:
        return len(self.labels)

    def gathered(self, shard: Shard) -> "Verdicts":
        parts = _from_all(self, shard)
        flags = {name: list(chain.from_iterable(part.flags[name] for part in parts)) for name in self.flags}
        lists = (
            chain.from_iterable(getattr(part, name) for part in parts) for name in ("labels", "predictions", "radii")
        )
        return Verdicts(flags, *map(list, lists))

    def percentages(self) -> dict[str, Any]:
        if not self.labels:
            raise UsageError("there are no images to evaluate")
        return {"images": len(self), **{name: 100 * sum(flags) / len(self) for name, flags in self.flags.items()}}


@torch.no_grad()
def _predictions(model: nn.Module, images: Tensor) -> Tensor:
    """−1 where a logit is NaN, which argmax would take for the largest."""
    logits = model(images)
    is_number = ~logits.isnan().any(1)
    if not is_number.all():
        warnings.warn("some logits are NaN, and their images count as misclassified", stacklevel=1)
    return logits.argmax(1).where(is_number, -1)


@dataclass
class Judge:
    """It judges a model that is in evaluation mode, and takes [0, 1]. Creating one checks that the attacks can run."""

    model: nn.Module
    config: AttackConfig
    eps: float | None
    domain: Sequence[float] | None
    can_prove: bool
    journal: Journal
    identity: str
    """What tells the model from others with the same weights."""
    attacks: list[str] = field(init=False)
    first_batch: Batch | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.attacks = list(self.config.attacks or ())
        check_radius("eps", self.eps, self.domain)
        if self.bounded and self.eps is None:
            raise UsageError("attacks need a radius: give --eps, such as 0.1 or 8/255")
        if self.config.audit and not self.can_prove:
            raise UsageError("--audit checks certificates, and this model has none")
        if self.config.audit and not self.bounded:
            raise UsageError("--audit needs at least one attack within --eps")
        if "pgd" not in self.attacks and (self.config.pgd_steps, self.config.pgd_restarts) != (PGD_STEPS, 1):
            raise UsageError("--pgd-steps and --pgd-restarts are for the pgd attack, which does not run")
        if unsuited := [name for name in self.attacks if not ATTACKS[name].suits(self.model)]:
            raise UsageError(f"the {unsuited[0]} attack does not suit this model")

    @property
    def bounded(self) -> list[str]:
        """The attacks that keep within eps."""
        return [name for name in self.attacks if ATTACKS[name].within_eps]

    def inspect(self, images: Tensor | None, shard: Shard) -> None:
        """Refuse a random model, and where gradients mislead add an attack that needs none."""
        has_own_remedy = self.can_prove and has_relaxation(self.model)  # the relaxed attack
        may_need_it = self.bounded and not has_own_remedy and not {"square", "autoattack"} & set(self.attacks)
        mislead = False
        if images is not None and not self.can_prove:
            check_is_deterministic(self.model, images)
        if images is not None and may_need_it and self.eps:
            with self._seeded(images):
                mislead = gradients_mislead(self.model, images, self.eps, Domain.of(self.domain, images))
        if any(_from_all(mislead, shard)):
            self.attacks.append("square")

    @contextmanager
    def _seeded(self, images: Tensor) -> Iterator[None]:
        with MatchedRandomness(images.device).replay(), freeze_parameters(self.model), torch.enable_grad():
            torch.manual_seed(self.config.seed)
            yield

    def _attacked(self, names: Sequence[str], images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For each image, the first proposal that breaks it, or else the last one; and whether it holds."""
        domain, twins, holds = Domain.of(self.domain, images), images.clone(), torch.ones_like(labels, dtype=torch.bool)
        for name in names:
            attack = ATTACKS[name]
            if not attack.within_eps and not (images.ndim == 4 and domain.is_unit):
                raise UsageError(f"the {name} attack needs images in [0, 1]")
            run = partial(pgd, steps=self.config.pgd_steps) if attack.run is pgd else attack.run
            eps = (self.eps or 0.0) if attack.within_eps else 1.0
            with self._seeded(images):
                for _ in range(self.config.pgd_restarts if name == "pgd" else 1):
                    if len(left := holds.nonzero()[:, 0]):
                        twins[left] = attacked(run, self.model, images[left], labels[left], eps, domain)
                        holds[left] = _predictions(self.model, twins[left]) == labels[left]
        return twins, holds

    def _survivors(self, name: str, images: Tensor, labels: Tensor) -> list[bool]:
        return self._attacked([name], images, labels)[1].tolist()

    def adversarial(self, images: Tensor, labels: Tensor) -> Tensor:
        """The best that the attacks within eps can do."""
        return self._attacked(self.bounded, images, labels)[0]

    def _attack(self, names: list[str], verdicts: Verdicts, images: Tensor, labels: Tensor, numbers: Tensor) -> None:
        flags = verdicts.flags
        for name in names:
            what = f"{self.identity} {name} {self.eps} {self.domain} {self.config}"
            survivors = self.journal.remembered(what, self.model, images, labels, partial(self._survivors, name))
            for number in (n for n, holds in zip(numbers.tolist(), survivors, strict=True) if not holds):
                flags[name][number] = False
                if not ATTACKS[name].within_eps:
                    continue
                if "certified" in flags and flags["certified"][number]:
                    raise BrokenCertificate(
                        f"CERTIFICATE BROKEN: {name} changed the prediction of image {number}, "
                        f"which was proved at eps {self.eps}. Please report this."
                    )
                flags["worst_case"][number] = False

    def _settle(self, verdicts: Verdicts, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Add the batch's verdicts before any attack. Returns which images are correct, and which certified."""
        if "certified" in verdicts.flags:
            predictions, certified, radii = prove(self.model, images, labels, self.eps, self.domain)
            verdicts.radii += radii.tolist()
        else:
            predictions, certified = _predictions(self.model, images), torch.zeros_like(labels, dtype=torch.bool)
        correct, certified = (predictions == labels).cpu(), certified.cpu()
        verdicts.labels += labels.tolist()
        verdicts.predictions += predictions.tolist()
        for name, flags in verdicts.flags.items():
            flags.extend((certified if name == "certified" else correct).tolist())
        return correct, certified

    def verdicts(self, batches: Iterable[Batch], show: Callable[[int], None] = lambda done: None) -> Verdicts:
        """`show` is told how many images have their final verdicts."""
        measures = ["clean", *self.attacks]
        if self.bounded:
            measures.append("worst_case")
        if self.can_prove and self.eps is not None:
            measures.append("certified")
        verdicts = Verdicts({name: [] for name in measures})
        unbounded = [name for name in self.attacks if name not in self.bounded]
        waiting: list[tuple[Tensor, ...]] = []  # attacks are costly for each call, so they get full batches
        for images, labels in batches:
            self.first_batch = self.first_batch or (images, labels)
            first = len(verdicts)
            correct, certified = self._settle(verdicts, images, labels)
            if unbounded and len(chosen := correct.nonzero()[:, 0]):
                self._attack(unbounded, verdicts, images[chosen], labels[chosen], first + chosen)
            undecided = (correct if self.config.audit else correct & ~certified).nonzero()[:, 0]
            if self.bounded and self.eps and len(undecided):
                waiting.append((images[undecided], labels[undecided], first + undecided))
            if 2 * sum(len(part[0]) for part in waiting) >= len(images):
                self._attack(self.bounded, verdicts, *map(torch.cat, zip(*waiting, strict=True)))
                waiting.clear()
            if not waiting:
                show(len(verdicts))
        if waiting:
            self._attack(self.bounded, verdicts, *map(torch.cat, zip(*waiting, strict=True)))
        return verdicts


@dataclass(frozen=True)
class ModelOnData:
    """A model and images, with their size settled and their classes numbered alike."""

    loaded: LoadedModel
    model: nn.Module
    """The loaded model, or only some of its logits."""
    split: Split
    classes: int | None
    config: EvalConfig
    shard: Shard = field(default_factory=Shard)

    @property
    def has_small_images(self) -> bool:
        return math.prod((self.loaded.description.input_size or ())[1:]) <= 64 * 64

    def class_name(self, label: int) -> str:
        names = self.split.names or ()
        return names[label] if label < len(names) else str(label)

    def batches(self) -> Iterator[Batch]:
        return eval_batches(
            self.split,
            self.loaded.description.data_config,
            self.config.batch_size or (256 if self.has_small_images else 16),
            limit=self.config.limit,
            classes=self.classes,
            device=self.loaded.device,
            workers=self.config.workers,
            shard=self.shard,
        )


def _is_imagenet_a_or_r(classes: list[int]) -> bool:
    lists = (pkgutil.get_data("timm.data", f"_info/imagenet_{name}_indices.txt") or b"" for name in "ar")
    return any(set(classes) == set(map(int, text.split())) for text in lists)


@dataclass(frozen=True)
class Evaluator:
    config: EvalConfig
    data: Any = None
    """Data in Python, or a `Split` that is open already. If it is None, the config or the model names the data."""
    shard: Shard = field(default_factory=Shard)
    journal: Journal = field(default_factory=Journal)
    _opened: dict[Any, Split] = field(default_factory=dict, repr=False)

    def changed(self, **settings: Any) -> "Evaluator":
        """With other settings, and the data that is open already."""
        return replace(self, config=replace(self.config, **settings))

    def inputs(self, models: Sequence[LoadedModel]) -> list[Any]:
        """The files and folders that evaluating these models may read."""
        sources = [vars(self.config), *(loaded.run.args() for loaded in models if loaded.run)]
        paths = [source.get(key) for source in sources for key in ("data_dir", "val_data_dir", "class_map")]
        if self.config.class_map:
            paths.append(locate_class_map(self.config.class_map, self.config.data_dir))
        return [*paths, *(file for loaded in models for file in loaded.files)]

    def _held_out_by_its_run(self, loaded: LoadedModel) -> Split | None:
        """A run meets the images that it was evaluated on, and never its training images, unless others are named."""
        config, run = self.config, loaded.run
        is_named = bool(config.data_dir or config.dataset)
        if run is None or (run.imported and is_named):
            return None
        changes = {"dataset_download": config.dataset_download, "workers": config.workers}
        changes |= {key: value for key in ("class_map", "pixel_max", "channels") if (value := getattr(config, key))}
        own = SplitConfig.from_mapping(run.args() | changes)
        if set(run.record().in_python) - {"model"} or (run.imported and not (own.data_dir or own.dataset)):
            if is_named:
                return None
            how = "imported without any" if run.imported else "evaluated on data given in Python"
            raise UsageError(f"give --data-dir or --dataset: {loaded.name} was {how}")
        folders = [folder and Path(folder).expanduser().resolve() for folder in (config.data_dir, own.data_dir)]
        if is_named and (config.dataset != own.dataset or folders[0] != folders[1]):
            return None
        if run.imported or config.split or (is_named and open_data(None, own).has(TEST + VALIDATION)):
            return open_data(None, own).for_evaluation(config.split)
        return training_splits(own, batch_size=1, seed=0)[1]

    def _images_for(self, loaded: LoadedModel) -> Split:
        if isinstance(self.data, Split):
            return self.data
        config, description = self.config, loaded.description
        if self.data is None or is_path(self.data):
            if (held_out := self._held_out_by_its_run(loaded)) is not None:
                return held_out
            if not (config.data_dir or config.dataset or is_trained_on_fashion_mnist(description)):
                trained_on = (
                    f"was trained on {description.dataset}" if description.dataset else "does not name its data"
                )
                raise UsageError(f"give --data-dir or --dataset: {loaded.name} {trained_on}")
        white = config.pixel_max or description.pixel_max
        if white not in self._opened:
            self._opened[white] = open_data(self.data, replace(config, pixel_max=white)).for_evaluation(config.split)
        return self._opened[white]

    def pair(self, loaded: LoadedModel, split: Split | None = None) -> ModelOnData:
        """It opens the data and matches the classes, so that a mistake is found before anything is measured."""
        split = self._images_for(loaded) if split is None else split
        if names := loaded.description.feature_names:
            split = with_features(split, list(names), loaded.name)
        loaded = loaded.sized_for(split)
        model, classes, own_names = loaded.network, loaded.num_classes, split.names
        split = match_classes(
            split.within(loaded.description.domain), loaded.description.label_names, classes, loaded.name
        )
        if self.config.mask_logits or (classes == 1000 and len(own_names or ()) == 200):
            if split.streamed:
                raise UsageError(
                    "only data that can be indexed says which classes it has, so that logits can be masked"
                )
            present = sorted(set(split.labels().tolist()))
            if 1 < len(present) < classes and (self.config.mask_logits or _is_imagenet_a_or_r(present)):
                new = [present.index(n) if n in present else 0 for n in range(classes)]
                split = split.relabelled(new, [split.names[n] if split.names else str(n) for n in present])
                model, classes = nn.Sequential(model, ClassSubset(present)).to(loaded.device).eval(), len(present)
        return ModelOnData(loaded, model, split.first(self.config.limit), classes, self.config, self.shard)

    def judge(self, pair: ModelOnData, eps: float | None) -> Judge:
        """Unless attacks are named, the default ones that suit the model run, where there is a radius."""
        config, loaded = AttackConfig.from_mapping(vars(self.config)), pair.loaded
        names = config.attacks
        if names is None:
            usual = [name for name, attack in ATTACKS.items() if attack.by_default and attack.suits(pair.model)]
            names = [] if eps is None else usual
        config = replace(config, attacks=[name for name in dict.fromkeys(names) if name != "none"])
        identity = loaded.identity if config.attacks else ""
        return Judge(
            pair.model, config, eps, loaded.description.domain, not loaded.why_not_certifiable, self.journal, identity
        )

    def verdicts(self, pair: ModelOnData, judge: Judge, label: str = "") -> Verdicts:
        console, batches = status_console(quiet=self.shard.rank > 0), pair.batches()
        is_slow = "autoattack" in judge.attacks or judge.config.audit
        with progress_bar(console) as bar:
            task = bar.add_task(f"{pair.loaded.name} {label}", total=len(pair.split) / self.shard.world_size or None)

            def show(done: int) -> None:
                bar.update(task, completed=done)
                if is_slow and not console.is_terminal:
                    console.print(f"{pair.loaded.name}: {done:,} images done")

            first = next(batches, None)
            judge.inspect(first and first[0], self.shard)
            verdicts = judge.verdicts(chain([first] if first else [], batches), show)
        return verdicts.gathered(self.shard)

    def accuracy(self, pair: ModelOnData, label: str = "") -> dict[str, float]:
        """Clean accuracy alone."""
        return self.verdicts(pair, self.without_attacks().judge(pair, None), label).percentages()

    def without_attacks(self) -> "Evaluator":
        return self.changed(**vars(AttackConfig(attacks=[])))

    def _on_corrupted(
        self, loaded: LoadedModel, pairs: Iterator[tuple[str, int, ModelOnData]], source: str
    ) -> dict[str, Any]:
        parts = ((name, severity, self.accuracy(pair, f"{name} {severity}")) for name, severity, pair in pairs)
        is_imagenet = infer_imagenet_subset({"num_classes": loaded.num_classes}) == "imagenet-1k"
        return over_corruptions(parts, source, is_imagenet)

    def _on_stored_corruptions(self, loaded: LoadedModel, places: dict[str, Path]) -> dict[str, Any]:
        config = self.config
        if config.attacks not in (None, [], ["none"]) or config.corrupt:
            raise UsageError(f"{config.data_dir} holds corrupted images, which take neither --attacks nor --corrupt")
        parts = open_data(None, config).corrupted(sorted(set(config.severities)))
        first = next(parts)
        loaded = loaded.sized_for(first[2]).described(crop_pct=1.0)  # they are cropped already
        pairs = ((name, severity, self.pair(loaded, split)) for name, severity, split in chain([first], parts))
        results = self._on_corrupted(loaded, pairs, "stored")
        dataset = Path(str(config.data_dir)).expanduser().resolve().name
        return {"dataset": dataset, "images": results["corrupted_images"], "clean": results["corrupted"], **results}

    def _on_fly(self, pair: ModelOnData) -> Iterator[tuple[str, int, ModelOnData]]:
        config, uncropped = pair.loaded.description.data_config, pair.loaded.described(crop_pct=1.0)
        parts = corruptions.corrupt_on_the_fly(pair.split, config, sorted(set(self.config.severities)))
        return ((name, severity, replace(pair, loaded=uncropped, split=split)) for name, severity, split in parts)

    def run(
        self, loaded: LoadedModel, eps: float | None, pair: ModelOnData | None = None
    ) -> tuple[Results, Verdicts | None]:
        """The results, and each image's verdicts unless the data is a corrupted copy."""
        config = self.config
        head = Results(model=loaded.name, eps=eps)
        settings = {**vars(config), "eps": eps, "domain": loaded.description.domain, "device": str(loaded.device)}
        if places := corruptions.stored_corruptions(config.data_dir):
            return Results(head, **self._on_stored_corruptions(loaded, places), settings=settings), None
        if tuple(config.severities) != corruptions.SEVERITIES and not config.corrupt:
            raise UsageError("--severities is for --corrupt, or for a corrupted copy of a dataset")
        pair = pair or self.pair(loaded)
        judge, corrupted = self.judge(pair, eps), self._on_fly(pair) if config.corrupt else None
        verdicts = self.verdicts(pair, judge)
        results = Results(head, dataset=pair.split.dataset + (f" ({config.split})" if config.split else ""))
        results |= {"split": pair.split.role, **verdicts.percentages(), "classes": pair.classes}
        results |= _how_it_was_measured(pair, judge, verdicts) | by_class(verdicts, pair.class_name)
        if corrupted:
            results |= self._on_corrupted(pair.loaded, corrupted, "on the fly")
        results["settings"] = settings | {"attacks": judge.attacks}
        return results, verdicts


def _how_it_was_measured(pair: ModelOnData, judge: Judge, verdicts: Verdicts) -> dict[str, Any]:
    loaded, facts = pair.loaded, dict[str, Any]()
    if pair.classes != loaded.num_classes:
        facts["masked_logits"] = True
    if "pgd" in judge.attacks:
        facts |= {"pgd_steps": judge.config.pgd_steps, "pgd_restarts": judge.config.pgd_restarts}
    if "square" in judge.attacks and "square" not in (judge.config.attacks or ()):
        facts["gradients_mislead"] = True
    if "autoattack" in judge.attacks:
        facts["autoattack_skipped"] = skipped_by_autoattack(pair.classes or 0)
    if judge.config.audit:
        facts["audited"] = sum(verdicts.flags["certified"])
    if "certified" in verdicts.flags and judge.first_batch:
        facts["proof_seconds_per_image"] = proof_seconds(pair.model, *judge.first_batch, judge.eps, judge.domain)
    elif loaded.why_not_certifiable and (has_relaxation(loaded.model) or is_certifiable(loaded.model)):
        facts["no_proof"] = loaded.why_not_certifiable  # it was surely meant to be proved
        warnings.warn(f"{loaded.why_not_certifiable}. Its results have no certified accuracy", stacklevel=1)
    return facts


def by_class(verdicts: Verdicts, name_of: Callable[[int], str]) -> dict[str, Any]:
    """`per_class`, its mean `balanced`, and `confusion`: for each true class, how often each class was predicted."""
    members = defaultdict(list)
    for n, label in enumerate(verdicts.labels):
        members[label].append(n)
    per_class, confusion = {}, {}
    for label, numbers in sorted(members.items()):
        name = name_of(label) if name_of(label) not in per_class else f"{name_of(label)} ({label})"
        shares = {key: 100 * sum(flags[n] for n in numbers) / len(numbers) for key, flags in verdicts.flags.items()}
        per_class[name] = {"images": len(numbers), **shares}
        predicted = Counter(verdicts.predictions[n] for n in numbers)
        confusion[name] = {name_of(guess): count for guess, count in sorted(predicted.items()) if guess >= 0}
    balanced = {key: fmean(row[key] for row in per_class.values()) for key in verdicts.flags}
    return {"balanced": balanced, "per_class": per_class, "confusion": confusion}


def over_corruptions(
    parts: Iterable[tuple[str, int, dict[str, Any]]], source: str, is_imagenet: bool
) -> dict[str, Any]:
    """mCE is defined only for ImageNet's classes, all fifteen corruptions and all five severities."""
    accuracies: dict[str, dict[str, float]] = {}
    images = 0
    for name, severity, results in parts:
        accuracies.setdefault(name, {})[str(severity)] = results["clean"]
        images += results["images"]
    means = {name: fmean(by_severity.values()) for name, by_severity in accuracies.items()}
    summary = {"corrupted": fmean(means.values()), "corrupted_images": images, "corruption_source": source}
    if is_imagenet and sum(map(len, accuracies.values())) == len(ALEXNET_ERRORS) * len(SEVERITIES):
        summary["mce"] = fmean((100 - mean) / ALEXNET_ERRORS[name] for name, mean in means.items())
    return {**summary, "corruptions": accuracies}
