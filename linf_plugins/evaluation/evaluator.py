"""The one evaluator, under `train`, `evaluate`, `compare` and `plot`."""

import math
import pkgutil
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from timm.data import infer_imagenet_subset
from torch import nn

from ..certification import is_certifiable
from ..data import (
    Batch,
    Shard,
    Split,
    SplitConfig,
    corruptions,
    eval_batches,
    match_classes,
    open_data,
    training_splits,
)
from ..data.classes import locate_class_map
from ..data.readers.arrays import with_features
from ..data.split import TEST, VALIDATION
from ..layers import ClassSubset
from ..layers.sequential import has_relaxation
from ..loading import LoadedModel
from ..models.pretrained import is_trained_on_fashion_mnist
from ..utils.errors import UsageError
from ..utils.system import progress_bar, status_console
from ..utils.values import is_path
from .accuracy import Judge, Verdicts
from .attacks import ATTACKS, skipped_by_autoattack
from .config import AttackConfig, EvalConfig
from .cost import proof_seconds
from .journal import Journal
from .results import Results, by_class, over_corruptions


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
