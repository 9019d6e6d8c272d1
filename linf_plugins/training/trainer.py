"""The training loop, with its validation and checkpoints. It is the same for every training method."""

import copy
import math
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice
from types import FrameType
from typing import Any

import torch
from timm.utils import distribute_bn
from torch import distributed, nn
from torch.nn import functional as F

from ..certification import is_certifiable
from ..data import Batch, Shard, Split
from ..evaluation import EvalConfig, Evaluation
from ..layers import MeanShift, recompute_means
from ..loading import LoadedModel
from ..models.discrete_vit import check_encoder
from ..runs import Run
from ..runs.saved_model import config_for
from ..utils.errors import UsageError
from ..utils.modules import eval_mode
from ..utils.options import as_flag
from . import preparation
from .distributed import fast_arithmetic, max_over_processes
from .logging import Logger, Row, check_installed
from .schedules import learning_rates
from .settings import Settings

MEAN_EXAMPLES = 4096
"""The number of training examples from which the running means are recomputed."""


@dataclass
class _Progress:
    """What a checkpoint stores besides tensors. Every schedule and every random draw is a function of the step."""

    step: int = 0
    history: list[Row] = field(default_factory=list)
    epoch_loss: float = 0.0
    epoch_seconds: float = 0.0
    epoch_measures: Row = field(default_factory=dict)


class CheckpointTimer:
    """Decide from the elapsed time when to write a checkpoint.

    A checkpoint is due after each epoch, and every ten minutes within one, but only while the time spent on
    checkpoints is within budget. So a small model is saved after every epoch, and a large one after every few.
    """

    MAX_INTERVAL = 600.0
    FREE_SECONDS = 2.0
    MAX_FRACTION = 0.02

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.last_write = self.start
        self.seconds_spent = 0.0

    @classmethod
    def budget(cls, elapsed: float) -> float:
        """Return the seconds that checkpoints may take in a run of the given length."""
        return cls.FREE_SECONDS + cls.MAX_FRACTION * elapsed

    def is_due(self, ends_epoch: bool) -> bool:
        now = time.perf_counter()
        is_wanted = ends_epoch or now - self.last_write >= self.MAX_INTERVAL
        return is_wanted and self.seconds_spent <= self.budget(now - self.start)

    @contextmanager
    def writing(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.last_write = time.perf_counter()
        self.seconds_spent += self.last_write - start


@dataclass(frozen=True)
class BestEpochs:
    """Rank epochs by --eval-metric, and keep the weights of the best. A test set is never used for ranking."""

    metric: str | None
    """The column of `summary.csv`, without `eval_`. If it is None, the latest validated epoch counts as the best."""
    count: int

    @classmethod
    def from_settings(cls, settings: Settings, held_out: Split, certifies: bool) -> "BestEpochs":
        config = settings.config
        if held_out.role == "test":
            for name in ("eval_metric", "checkpoint_hist"):
                if settings.typed.get(name):
                    raise UsageError(f"{as_flag(name)} would select epochs on the test set; add --holdout 0.1")
            return cls(None, 0)
        if config.eval_metric == "certified" and not certifies:
            raise UsageError("--eval-metric certified needs a certifiable model and --eps")
        metric = config.eval_metric or ("certified" if certifies else "clean")
        return cls("clean" if metric == "top1" else metric, config.checkpoint_hist)

    def _rank(self, history: Sequence[Row]) -> list[int]:
        """Return the validated epochs, best first. Ties go to the earlier epoch."""
        key = f"eval_{self.metric}" if self.metric else "epoch"
        rows = [row for row in history if math.isfinite(row.get(key, math.nan))]
        rows.sort(key=lambda row: row[key], reverse=self.metric != "loss")
        return [int(row["epoch"]) for row in rows]

    def keep(self, run: Run, state: Mapping[str, object], history: Sequence[Row]) -> bool:
        """If the last epoch in `history` is among the best, write its weights, `state`, and return True."""
        ranking = self._rank(history)
        epoch = int(history[-1]["epoch"])
        paths = [run.epoch_path(epoch)] if epoch in ranking[: self.count] else []
        if ranking[:1] == [epoch]:
            paths.append(run.best_path)
        for path in paths:
            run.write_checkpoint({"epoch": epoch, "metric": history[-1].get(f"eval_{self.metric}"), **state}, path)
        if self.count:
            for worse in ranking[self.count :]:
                run.epoch_path(worse).unlink(missing_ok=True)
        return bool(paths)


@torch.no_grad()
def _loss_and_top5(evaluation: Evaluation) -> Row:
    """Return the cross-entropy and top-5 accuracy that timm validates with. Every process must call this."""
    totals = torch.zeros(3, device=evaluation.loaded.device)
    for images, labels in evaluation.batches():
        logits = evaluation.model(images)
        top5 = logits.topk(min(5, logits.shape[1])).indices
        totals[0] += len(labels)
        totals[1] += F.cross_entropy(logits, labels, reduction="sum")
        totals[2] += (top5 == labels[:, None]).sum()
    if evaluation.shard.world_size > 1:
        distributed.all_reduce(totals)
    count, loss, correct = totals.tolist()
    return {"loss": loss / count, "top5": 100 * correct / count}


@contextmanager
def _defer_interrupts() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C or SIGTERM into an event, so that the step can finish and be saved.

    A second signal has its usual effect.
    """
    stop = threading.Event()
    previous: dict[int, Any] = {}

    def defer(number: int, frame: FrameType | None) -> None:
        stop.set()
        signal.signal(number, previous[number])

    if threading.current_thread() is threading.main_thread():  # Only the main thread can handle signals.
        for number in (signal.SIGINT, signal.SIGTERM):
            previous[number] = signal.signal(number, defer)
    try:
        yield stop
    finally:
        for handled, handler in previous.items():
            signal.signal(handled, handler)


class Trainer:
    """Train a model under final settings. The constructor checks that the run can be evaluated, and writes nothing."""

    def __init__(
        self,
        settings: Settings,
        loaded: LoadedModel,
        train: Split,
        held_out: Split,
        shard: Shard,
        checkpoint: dict[str, Any] | None = None,
    ) -> None:
        config = settings.config
        check_installed(config)
        self.settings = settings
        self.config = config
        self.loaded = loaded
        self.train_split = train
        self.held_out = held_out
        self.shard = shard
        self.loader = preparation.build_loader(config, loaded, train, shard)
        self.steps_per_epoch = len(self.loader) // config.grad_accum_steps
        self.steps = self.steps_per_epoch * config.total_epochs
        self.stepper = preparation.build_stepper(settings, loaded, self.steps, shard.world_size)
        self.mixup = settings.classification.create_mixup(loaded.num_classes, config.batch_size)
        self.set_learning_rates = learning_rates(self.stepper.optimizer, config, config.epochs, self.steps_per_epoch)
        self.progress = _Progress()
        self.has_final_weights = False
        if checkpoint:
            self._restore(checkpoint)
        check_encoder(loaded.model)
        self.eval_config = EvalConfig(
            attacks=config.attacks, workers=config.workers, batch_size=config.validation_batch_size
        )
        """The settings of the final evaluation."""
        self._check_evaluation()
        certifies = is_certifiable(loaded.model) and config.eps is not None
        self.best_epochs = BestEpochs.from_settings(settings, held_out, certifies)
        self.saved_config = config_for(loaded.model, loaded.description)

    def _check_evaluation(self) -> None:
        """Find a bad attack setting, image file or label now, and not at the end of training."""
        with eval_mode(self.loaded.model):
            evaluation = self.bind_held_out(self.loaded.model)
            evaluation.check(self.config.eps)
            for _ in evaluation.batches():
                pass

    def _restore(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint["steps"] != self.steps:
            raise UsageError(
                f"the run had {checkpoint['steps']} steps, and would now have {self.steps}; "
                "resume it with the same data and the same number of processes"
            )
        self.stepper.load_state_dict(checkpoint)
        self.progress = _Progress(**checkpoint["record"])
        self.has_final_weights = "has_final_weights" in checkpoint

    def fit(self, run: Run, logger: Logger) -> nn.Module:
        """Train to the last step, and return the model to save, without its normalisation.

        Raises:
            KeyboardInterrupt: After Ctrl-C or SIGTERM in any process, once a checkpoint has been written.
        """
        with self.arithmetic(), _defer_interrupts() as stop:
            self._train(run, logger, stop)
        # This also catches a signal during the last validation. And it keeps every process alive until rank 0 has
        # written the checkpoint, which matters because torchrun kills all processes as soon as one exits.
        if max_over_processes(stop.is_set(), self.loaded.device):
            raise KeyboardInterrupt
        final = self.stepper.task.averaged_model() if self.has_final_weights else self.exact_model()
        self.loaded.model.zero_grad()
        for layer in chain(final.modules(), self.loaded.model.modules()):
            if isinstance(layer, MeanShift):
                layer.synchronized = False
        return final.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]

    def _train(self, run: Run, logger: Logger, stop: threading.Event) -> None:
        config = self.config
        progress = self.progress
        timer = CheckpointTimer()
        batches = None
        with logger.progress(self.steps, progress.step) as advance:
            while progress.step < self.steps:
                epoch, index = divmod(progress.step, self.steps_per_epoch)
                if batches is None or index == 0:
                    batches = self.batches(epoch, index * config.grad_accum_steps)
                loss, schedules, is_stopping = self.step(batches, stop)
                advance(progress.step, epoch + 1, schedules)
                if self._is_multiple_of(config.log_interval):
                    logger.log_update(progress.step, self.steps, {"loss": loss, **schedules})

                ends_epoch = self._is_multiple_of(self.steps_per_epoch)
                must_save = is_stopping or progress.step == self.steps or self._is_multiple_of(config.recovery_interval)
                if ends_epoch:
                    self._end_epoch(epoch + 1, schedules)
                    # The files of the best epochs must agree with the history in the checkpoint.
                    must_save |= self._validate_if_due(run, epoch + 1)
                    # A callback may read the checkpoint, or stop the run by raising.
                    must_save |= logger.callback is not None
                if self.shard.rank == 0 and (must_save or timer.is_due(ends_epoch)):
                    with timer.writing():
                        run.write_checkpoint(self.state_dict())
                if ends_epoch:
                    if self.shard.rank == 0:
                        run.write_summary(progress.history)
                    logger.log_epoch(progress.history[-1], config.total_epochs, progress.step)
                if is_stopping:
                    return

    def _is_multiple_of(self, interval: int | None) -> bool:
        return bool(interval and self.progress.step % interval == 0)

    def arithmetic(self) -> AbstractContextManager[None]:
        """Return a context that enables TF32 for ordinary models on a GPU. Certifiable models keep full precision."""
        return fast_arithmetic(self.loaded.device.type == "cuda" and not is_certifiable(self.loaded.model))

    def batches(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        """Yield an epoch's training batches from number `start` on, after mixup."""
        if self.mixup:
            self.mixup.mixup_enabled = not 0 < self.settings.classification.mixup_off_epoch <= epoch
        for images, target in self.loader.epoch(epoch, start):
            if self.mixup:
                images, target = self.mixup(images, target)
            if self.config.channels_last and images.ndim == 4:
                images = images.contiguous(memory_format=torch.channels_last)
            yield images, target

    def step(self, batches: Iterator[Batch], stop: threading.Event) -> tuple[float, Row, bool]:
        """Update the weights once. Return the loss, the schedules' values, and whether any process wants to stop."""
        start = time.perf_counter()
        progress = self.progress
        stepper = self.stepper
        self.set_learning_rates(progress.step)
        schedules = stepper.task.before_step(progress.step / self.steps)
        loss = stepper.backward(islice(batches, self.config.grad_accum_steps))
        # The stop flag travels with the loss, so that all processes stop at the same step and wait for the device once.
        values = torch.stack([loss, torch.full_like(loss, stop.is_set()), *stepper.metrics.values()])
        if self.shard.world_size > 1:
            distributed.all_reduce(values)
        mean_loss, stopping, *metrics = (values / self.shard.world_size).tolist()
        if not math.isfinite(mean_loss):
            raise FloatingPointError(
                f"the loss is {mean_loss} at step {progress.step + 1}, so training has stopped; try a lower --lr"
            )
        stepper.update(progress.step)
        progress.step += 1
        progress.epoch_loss += mean_loss
        for name, value in zip(stepper.metrics, metrics, strict=True):
            progress.epoch_measures[name] = progress.epoch_measures.get(name, 0.0) + value
        progress.epoch_seconds += time.perf_counter() - start
        return mean_loss, {"lr": stepper.lr, **schedules}, bool(stopping)

    def _end_epoch(self, epoch: int, schedules: Row) -> None:
        """Average the running statistics over the processes, and append the epoch's row to the history."""
        progress = self.progress
        task = self.stepper.task
        if self.shard.world_size > 1:
            distribute_bn(self.loaded.model, self.shard.world_size, reduce=True)
            if task.has_ema():
                distribute_bn(task.averaged_model(), self.shard.world_size, reduce=True)
        task.after_epoch()
        totals = {"loss": progress.epoch_loss, **progress.epoch_measures}
        means = {f"train_{name}": total / self.steps_per_epoch for name, total in totals.items()}
        progress.history.append({"epoch": epoch, **means, **schedules, "seconds": progress.epoch_seconds})
        progress.epoch_loss = 0.0
        progress.epoch_seconds = 0.0
        progress.epoch_measures = {}

    def _validate_if_due(self, run: Run, epoch: int) -> bool:
        """Add validation scores to the epoch's row, and return True if this epoch ranks among the best."""
        is_last = epoch == self.config.total_epochs
        if epoch % self.config.val_interval and not is_last:
            return False
        exact = self.exact_model()
        self.progress.history[-1].update(self.validate(self.bind_held_out(exact)))
        if is_last:
            self.stepper.task.averaged_model().load_state_dict(exact.state_dict())
            self.has_final_weights = True
        if self.shard.rank != 0:
            return False
        state = {"arch": self.config.model, "config": self.saved_config, "state_dict": exact.state_dict()}
        is_kept = self.best_epochs.keep(run, state, self.progress.history)
        return is_kept and self.best_epochs.metric is not None

    def bind_held_out(self, model: nn.Module, limit: int | None = None) -> Evaluation:
        """Bind a model to the held-out examples, or to a sample of `limit` of them, for validation."""
        batch_size = self.config.validation_batch_size or self.config.batch_size
        config = replace(self.eval_config, batch_size=batch_size, limit=limit)
        return Evaluation.bind(replace(self.loaded, model=model), self.held_out, config, self.shard)

    def validate(self, evaluation: Evaluation) -> Row:
        """Return the `eval_` columns of an epoch's row. No attack is run."""
        scores = dict(evaluation.accuracy(self.config.eps))
        if self.best_epochs.metric in ("loss", "top5"):
            scores |= _loss_and_top5(evaluation)
        return {f"eval_{name}": scores[name] for name in ("clean", "certified", "loss", "top5") if name in scores}

    def state_dict(self) -> dict[str, object]:
        """Return the contents of `last.pth.tar`."""
        state = self.stepper.state_dict()
        state |= {"config": self.saved_config, "steps": self.steps, "record": asdict(self.progress)}
        if self.has_final_weights:
            state["has_final_weights"] = True
        return state

    def exact_model(self, examples: int = MEAN_EXAMPLES) -> nn.Module:
        """Return a copy of the model or its moving average, in evaluation mode, with running means for p = ∞."""
        exact = replace(self.loaded, model=copy.deepcopy(self.stepper.task.averaged_model()))
        count = math.ceil(examples / (self.config.batch_size * self.shard.world_size))
        batches = islice(self.loader.epoch(self.config.total_epochs), count)
        recompute_means(exact.on_pixels, (images for images, _ in batches))
        return exact.model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
