"""One pass over the data, which produces the outcome for each image."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

from ..certification import prove
from ..data import Batch, Shard
from ..utils.errors import UsageError
from ..utils.logits import predict_classes
from ..utils.system import progress_bar, status_console
from .attacks import attacks_within_eps
from .probes import SpotCheck, broken_certificate
from .results import AdversarialExamples, Outcomes

if TYPE_CHECKING:
    from .evaluator import Evaluation

_EXAMPLES_OF_EACH_KIND = 8

T = TypeVar("T")


def gather(value: T, shard: Shard) -> list[T]:
    """Return the value from every process. All processes must call this."""
    values = [value] * shard.world_size
    if shard.world_size > 1:
        distributed.all_gather_object(values, value)
    return values


def unique_ids(hashes: Iterable[int]) -> np.ndarray:
    """Turn the images' hashes into unique ids. Copies of one image get consecutive ids."""
    seen: Counter[int] = Counter()
    ids = []
    for value in hashes:
        ids.append((value >> 8) + seen[value])
        seen[value] += 1
    return np.array(ids, np.uint64)


@dataclass
class _Tally:
    """The outcomes that one process has collected so far. Each list has one entry per image."""

    verdicts: dict[str, list[bool]]
    labels: list[int] = field(default_factory=list)
    predictions: list[int] = field(default_factory=list)
    radii: list[float] = field(default_factory=list)
    batch_numbers: list[int] = field(default_factory=list)
    hashes: list[int] = field(default_factory=list)
    spot_checked: int = 0


class _ExampleCollector:
    """Keeps the first few broken, surviving, unattacked and misclassified images."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.parts: list[tuple[Tensor, ...]] = []

    def add(self, kind: str, is_of_kind: Tensor, examples: AdversarialExamples) -> None:
        chosen = is_of_kind.cpu().nonzero()[: _EXAMPLES_OF_EACH_KIND - self.counts[kind], 0]
        if len(chosen):
            self.counts[kind] += len(chosen)
            self.parts.append(tuple(tensor[chosen.to(tensor.device)].cpu() for tensor in examples))

    def collected(self, final_rows: np.ndarray) -> AdversarialExamples | None:
        """Return the examples in the order of the data. `final_rows` maps this process's rows to the outcomes'."""
        if not self.parts:
            return None
        rows, *others = (torch.cat(tensors) for tensors in zip(*self.parts, strict=True))
        order = rows.argsort()
        return AdversarialExamples(torch.from_numpy(final_rows)[rows[order]], *(tensor[order] for tensor in others))


class Measurement:
    """One pass over the data: classify each batch, certify it, and attack the images that are still undecided.

    A pass that `is_final` also identifies the images, collects examples and spot-checks the certificates.
    """

    def __init__(self, evaluation: "Evaluation", eps: float | None, attacks: list[str], is_final: bool = False) -> None:
        self.evaluation = evaluation
        self.eps = eps
        self.is_final = is_final
        self.attacker = evaluation.attacker(eps)
        self.bounded = attacks_within_eps(attacks)
        self.unbounded = [name for name in attacks if name not in self.bounded]
        self.certifies = eps is not None and not evaluation.loaded.why_not_certifiable
        measures = ["clean", *attacks]
        if self.bounded:
            measures.append("worst_case")
        if self.certifies:
            measures.append("certified")
        self.tally = _Tally({name: [] for name in measures})
        self.examples = _ExampleCollector()
        self.spot_check = SpotCheck(self.attacker)
        self.first_batch: Batch | None = None

    def run(self, batches: Iterable[Batch], label: str = "") -> Outcomes:
        evaluation = self.evaluation
        name = evaluation.loaded.name
        console = status_console(quiet=evaluation.shard.rank > 0)
        is_slow = "autoattack" in self.bounded or (self.is_final and evaluation.config.audit)
        with progress_bar(console) as bar:
            task = bar.add_task(f"{name} {label}", total=len(evaluation.split) / evaluation.shard.world_size or None)

            def show_progress(done: int) -> None:
                bar.update(task, completed=done)
                if is_slow and not console.is_terminal:
                    console.print(f"{name}: {done:,} images done")

            self._process(batches, show_progress)
            self.tally.spot_checked = self.spot_check.run(evaluation.batch_size)
        return self._gather_outcomes()

    def _process(self, batches: Iterable[Batch], show_progress: Callable[[int], None]) -> None:
        waiting: list[tuple[Tensor, Tensor, Tensor]] = []  # each call of an attack is costly, so it gets a full batch
        for number, (images, labels) in enumerate(batches):
            self.first_batch = self.first_batch or (images, labels)
            rows = len(self.tally.labels) + torch.arange(len(labels), device="cpu")
            predictions, is_certified = self._classify(images, labels, number)
            is_correct = (predictions == labels).cpu()
            is_undecided = is_correct if self.evaluation.config.audit else is_correct & ~is_certified
            is_undecided = is_undecided & bool(self.bounded and self.eps)
            if self.is_final:
                self._keep_for_later(images, labels, predictions, rows, is_certified, is_undecided)

            if self.unbounded and is_correct.any():
                self._attack(self.unbounded, images[is_correct], labels[is_correct], rows[is_correct])
            if is_undecided.any():
                waiting.append((images[is_undecided], labels[is_undecided], rows[is_undecided]))
            if 2 * sum(len(part[0]) for part in waiting) >= len(images):
                self._attack(self.bounded, *map(torch.cat, zip(*waiting, strict=True)))
                waiting.clear()
            if not waiting:
                show_progress(len(self.tally.labels))
        if waiting:
            self._attack(self.bounded, *map(torch.cat, zip(*waiting, strict=True)))

    def _classify(self, images: Tensor, labels: Tensor, batch_number: int) -> tuple[Tensor, Tensor]:
        """Record the verdicts before any attack. Return the predictions, and on the CPU which are certified."""
        tally = self.tally
        if self.certifies:
            proof = prove(self.attacker.model, images, labels, self.attacker.eps, self.evaluation.proof_domain)
            predictions = proof.prediction
            is_certified = proof.certified.cpu()
            tally.radii += proof.radius.tolist()
        else:
            predictions = predict_classes(self.attacker.model, images)
            is_certified = torch.zeros(len(labels), dtype=torch.bool, device="cpu")
        tally.labels += labels.tolist()
        tally.predictions += predictions.tolist()
        tally.batch_numbers += [batch_number] * len(labels)
        if self.is_final and self.evaluation.split.streamed:  # a stream's order may change from one pass to the next
            digests = (hashlib.blake2b(image.tobytes(), digest_size=8).digest() for image in images.cpu().numpy())
            tally.hashes += map(int.from_bytes, digests)
        is_correct = (predictions == labels).tolist()
        for name, verdicts in tally.verdicts.items():
            verdicts += is_certified.tolist() if name == "certified" else is_correct
        return predictions, is_certified

    def _keep_for_later(
        self, images: Tensor, labels: Tensor, predictions: Tensor, rows: Tensor, certified: Tensor, undecided: Tensor
    ) -> None:
        """Offer the images that will not be attacked as examples, and the certified ones to the spot check."""
        is_correct = (predictions == labels).cpu()
        unchanged = AdversarialExamples(
            rows, images, images, labels, predictions, predictions, torch.zeros_like(is_correct)
        )
        self.examples.add("misclassified", ~is_correct, unchanged)
        if self.bounded or not self.unbounded:
            self.examples.add("unattacked", is_correct & ~undecided, unchanged)
        if certified.any():
            radii = np.array(self.tally.radii[-len(rows) :])
            self.spot_check.add(images[certified], radii[certified.numpy()], rows[certified].numpy())

    def _attack(self, names: list[str], images: Tensor, labels: Tensor, rows: Tensor) -> None:
        """Run each attack on all the images, so that each attack's accuracy is independent of the others."""
        evaluation = self.evaluation
        verdicts = self.tally.verdicts
        adversarial = images.clone()
        predictions = labels.clone()
        has_examples = names == (self.bounded or self.unbounded)
        for name in names:
            survives, attacked = evaluation.journal.attack(
                self.attacker, name, evaluation.loaded.identity, images, labels
            )
            if attacked is None:
                has_examples = False
            else:
                unbroken = predictions == labels
                adversarial[unbroken] = attacked[0][unbroken]
                predictions[unbroken] = attacked[1][unbroken]
            for row in rows.numpy()[~survives].tolist():
                verdicts[name][row] = False
                if name in self.bounded:
                    verdicts["worst_case"][row] = False
                    if self.certifies and verdicts["certified"][row]:
                        raise broken_certificate(self.attacker.model, name, row, self.attacker.eps)
        if has_examples:
            was_attacked = torch.ones_like(rows, dtype=torch.bool)
            examples = AdversarialExamples(rows, images, adversarial, labels, labels, predictions, was_attacked)
            self.examples.add("broken", predictions != labels, examples)
            self.examples.add("surviving", predictions == labels, examples)

    def _gather_outcomes(self) -> Outcomes:
        """Join the tallies of all processes, which took the batches in turn, in the order of the data."""
        evaluation = self.evaluation
        tallies = gather(self.tally, evaluation.shard)
        order = np.argsort([number for tally in tallies for number in tally.batch_numbers], kind="stable")
        if not len(order):
            raise UsageError("there are no images to evaluate")

        def joined(lists: Iterable[Sequence[float]]) -> np.ndarray:
            return np.array(list(chain.from_iterable(lists)))[order]

        indices = np.arange(len(order))
        if not evaluation.split.streamed:
            indices = evaluation.split.positions(indices)
        image_ids = evaluation.image_ids if self.is_final else indices
        if image_ids is None:
            hashes = [value for tally in tallies for value in tally.hashes]
            image_ids = unique_ids(hashes[row] for row in order)
        first_own_row = sum(len(tally.labels) for tally in tallies[: evaluation.shard.rank])
        return Outcomes(
            self.eps,
            image_ids,
            indices,
            labels=joined(tally.labels for tally in tallies),
            predictions=joined(tally.predictions for tally in tallies),
            radii=joined(tally.radii for tally in tallies) if self.certifies else None,
            verdicts={name: joined(tally.verdicts[name] for tally in tallies) for name in self.tally.verdicts},
            examples=self.examples.collected(order.argsort()[first_own_row:]),
            spot_checked=sum(tally.spot_checked for tally in tallies),
        )
