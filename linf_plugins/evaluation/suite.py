"""A whole evaluation of one model on one dataset, with progress, and results ready for `results.json`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rich.console import Console
from torch import nn

from ..data import Source, Split, class_map, corruptions, eval_batches
from ..data.in_python import LoadedBatches
from ..data.transfer import Batch
from ..errors import UsageError
from ..runs.record import data_name, is_stand_in
from .accuracy import Outcomes, Protocol, evaluate
from .adversaries import skipped_by_autoattack
from .cost import proof_seconds
from .journal import Journal
from .progress import progress_bar
from .shift import corruption_results
from .subject import Subject


@dataclass(frozen=True)
class Suite:
    """Fields are named after the flags of `linf eval`."""

    protocol: Protocol
    data_dir: str | None = None
    dataset: str | None = None
    dataset_download: bool = False
    class_map: str | None = None
    split: str | None = None
    limit: int | None = None
    batch_size: int | None = None
    workers: int = 0
    corrupt: bool = False
    severities: tuple[int, ...] = corruptions.SEVERITIES
    given: Split | None = None
    """Data that was given in Python, in place of `data_dir` and `dataset`."""
    masks_logits: bool = True
    """Whether, where the given data has only some of the model's classes, only their logits count."""
    _journals: list[Journal] = field(default_factory=list, init=False)
    _first: list[Batch] = field(default_factory=list, init=False)

    def images_for(self, subject: Subject) -> tuple[nn.Module, Split]:
        """With no data named, a run meets the images that it was evaluated on.

        It never meets its training images unasked.
        """
        if self.given is not None:
            return subject.facing(self.given, self.masks_logits)
        named = bool(self.data_dir or self.dataset)
        if subject.knows_its_images and (own := self._own_images(subject, named)):
            return own
        if not named and not subject.suits_the_sample:
            raise UsageError(
                f"give --data-dir or --dataset: {subject.name} is not a model for the packaged Fashion-MNIST sample"
            )
        source = Source(self.data_dir, self.dataset, self.dataset_download, class_map=self.class_map)
        return subject.facing(source.for_evaluation(self.split))

    def _own_images(self, subject: Subject, named: bool) -> tuple[nn.Module, Split] | None:
        """None where other data was named."""
        record = subject.record
        folder = self.data_dir and str(Path(self.data_dir).expanduser().resolve())
        if named and (self.dataset, folder) != (record.dataset, record.data_dir):
            return None
        if is_stand_in(record.dataset) or is_stand_in(record.val_data_dir):
            if named:
                return None
            raise UsageError(f"give --data-dir or --dataset: {subject.name} was evaluated on data given in Python")
        own = Source(
            record.data_dir,
            record.dataset,
            self.dataset_download,
            record.holdout,
            record.val_data_dir,
            self.class_map or record.class_map,
        )
        if subject.run and subject.run.imported:  # it has no training images, and no claim to the packaged sample
            if not (record.data_dir or record.dataset):
                raise UsageError(f"give --data-dir or --dataset: {subject.name} was imported without any")
            return subject.facing(own.for_evaluation(self.split))
        if self.split or (named and not own.lacks_test_images()):
            return subject.facing(own.for_evaluation(self.split), mask=False)
        _, held_out = own.for_training(record.train_split, record.val_split, batch_size=1, seed=0)
        return subject.facing(held_out, mask=False)

    def data_name(self, subject: Subject) -> str:
        if self.given is not None:
            return "data given in Python"
        if self.data_dir or self.dataset or not subject.knows_its_images:
            name = data_name(self.data_dir, self.dataset)
        elif self.split:
            name = data_name(subject.record.data_dir, subject.record.dataset)
        else:
            name = subject.record.data_name
        return f"{name} ({self.split})" if self.split else name

    def batches(self, subject: Subject, split: Split) -> Any:
        size = self.batch_size or (256 if subject.takes_small_images else 16)
        return eval_batches(split, subject.config, size, limit=self.limit, device=subject.device, workers=self.workers)

    def measure(self, subject: Subject, model: nn.Module, split: Split, label: str = "") -> Outcomes:
        console, protocol = Console(stderr=True, markup=False, highlight=False, soft_wrap=True), self.protocol
        slow = "autoattack" in protocol.attacks or protocol.audit
        repeats = not isinstance(split.items, LoadedBatches)  # a loader may shuffle
        journal = Journal(model, self.batches(subject, split), protocol) if protocol.attacks and repeats else None
        self._journals.extend(filter(None, [journal]))
        earlier = journal.read() if journal else None
        if earlier:
            console.print(f"Going on from image {len(earlier):,}")
        total = min(len(split) or self.limit or 0, self.limit or len(split))
        with progress_bar(console) as bar:
            task = bar.add_task(f"{subject.name} {label}", total=total or None, completed=len(earlier or ()))

            def on_progress(outcomes: Outcomes, complete: bool) -> None:
                if complete:
                    bar.update(task, completed=len(outcomes))
                    if journal:
                        journal.write(outcomes)
                    if slow and not console.is_terminal:
                        console.print(f"{subject.name}: {len(outcomes):,} of {total:,} images done")

            return evaluate(model, self._noting_first(self.batches(subject, split)), protocol, earlier, on_progress)

    def _noting_first(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        self._first.clear()
        for batch in batches:
            if not self._first:
                self._first.append(batch)
            yield batch

    def discard_journals(self) -> None:
        """Call this once the results are safe. Until then, running again costs no attacks."""
        for journal in self._journals:
            journal.discard()

    def _corrupted(
        self, subject: Subject, parts: corruptions.Corrupted, source: str, model: nn.Module | None = None
    ) -> dict[str, Any]:
        # Corrupted images are cropped already, and are not attacked.
        subject, plain = (
            replace(subject, config={**subject.config, "crop_pct": 1.0}),
            replace(self, protocol=Protocol(domain=self.protocol.domain)),
        )

        def measure(label: str, split: Split) -> dict[str, Any]:
            if model:
                return plain.measure(subject, model, split, label).results()
            if self.class_map and split.names:
                split = class_map.mapped(split, class_map.locate(self.class_map, self.data_dir))
            return plain.measure(subject, *subject.facing(split), label).results()

        return corruption_results(parts, measure, source, subject.imagenet_subset == "imagenet-1k")

    def run(self, subject: Subject) -> tuple[dict[str, Any], Outcomes | None]:
        """The results, and each image's verdicts unless the data is a corrupted copy."""
        protocol = self.protocol
        settings = {**vars(self), **vars(protocol), "device": str(subject.device)}
        head: dict[str, Any] = {"model": subject.name, "dataset": self.data_name(subject), "eps": protocol.eps}
        if "pgd" in protocol.attacks:
            head |= {"pgd_steps": protocol.pgd_steps, "pgd_restarts": protocol.pgd_restarts}
        tail = {
            "settings": {
                key: value
                for key, value in settings.items()
                if key not in ("protocol", "given", "masks_logits", "_journals", "_first")
            }
        }
        if places := corruptions.stored_corruptions(self.data_dir):
            if protocol.attacks or self.corrupt:
                raise UsageError(f"{self.data_dir} holds corrupted images, which take neither --attacks nor --corrupt")
            shifted = self._corrupted(subject, corruptions.read_stored(places, self.severities), "stored")
            return {
                **head,
                "images": shifted["corrupted_images"],
                "clean": shifted["corrupted"],
                **shifted,
                **tail,
            }, None
        model, split = self.images_for(subject)
        parts = corruptions.corrupt_on_the_fly(split, subject.config, self.severities) if self.corrupt else None
        classes = subject.num_classes if model is subject.model else split.num_classes or 0
        outcomes = self.measure(subject, model, split)
        results = {**head, **outcomes.results()}
        results["classes"] = classes
        if "certified" in results:
            results["proof_seconds_per_image"] = proof_seconds(model, *self._first[0], protocol)
        if "autoattack" in protocol.attacks:
            results["autoattack_skipped"] = skipped_by_autoattack(classes)
        if protocol.audit:
            results["audited"] = sum(outcomes.flags["certified"])
        if parts:
            results |= self._corrupted(subject, parts, "on the fly", model)
        return results | tail, outcomes
