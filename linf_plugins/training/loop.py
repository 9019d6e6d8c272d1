"""The one training loop."""

import copy
import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from typing import Any

import torch
from timm.utils import distribute_bn
from torch import Tensor, distributed

from ..certification import is_certifiable
from ..data import Shard, eval_batches
from ..data.config import taking_pixels
from ..errors import UsageError
from ..evaluation import Protocol, evaluate
from ..evaluation.accuracy import warn_if_unprovable
from ..layers import MeanShift, recompute_means
from ..layers.probing import count_classes
from ..models.normalized import bare_model, without_wrappers
from ..runs import Record, Run
from ..runs.creation import load_weights
from ..stalls import STALLS
from . import assembly, best_epochs, inputs, trackers
from .display import Display
from .processes import fast_arithmetic
from .schedules import learning_rates, peak_rate
from .settings import Settings

_MEAN_IMAGES = 4096
"""Training images that the running means are recomputed from."""


@dataclass
class _Progress:
    """All that a checkpoint holds besides tensors. Every schedule and every random draw follows from the step."""

    step: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    epoch_loss: float = 0.0
    epoch_seconds: float = 0.0
    epoch_measures: dict[str, float] = field(default_factory=dict)


@contextmanager
def _deferred_interrupts() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM only sets the event, so that the step can end and be saved.

    The second acts as usual.
    """
    stop = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.getsignal(number) for number in numbers}

    def defer(number: int, _: Any) -> None:
        stop.set()
        signal.signal(number, previous[signal.Signals(number)])

    for number in numbers:
        signal.signal(number, defer)
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class Trainer:
    """Creating one checks the settings against the data and the model, and writes nothing."""

    def __init__(
        self,
        settings: Settings,
        device: torch.device,
        shard: Shard,
        checkpoint: dict[str, Any] | None = None,
        given: inputs.Given | None = None,
    ) -> None:
        (given := given or inputs.Given()).check(settings)
        trackers.check_installed(settings)
        self.device, self.shard = device, shard
        train, self.held_out = inputs.open_data(settings, given)
        settings, self.names = inputs.fit_to_data(settings, train, shard), train.names
        model = self._model(settings, given, is_new=checkpoint is None)
        self.config = assembly.data_config(model, settings, train)
        model = bare_model(model).to(device)
        classes = count_classes(model, torch.zeros(1, *self.config["input_size"], device=device))
        settings = inputs.with_classes(settings, train, classes)
        settings = replace(settings, lr=peak_rate(settings, shard.world_size))
        self.metric = best_epochs.metric_for(settings, is_certifiable(model) and settings.eps is not None)
        self.settings, self.method = settings, assembly.method_for(model, settings)
        attacks = [name for name in settings.attacks or () if name != "none"]
        self.protocol = Protocol(settings.eps, attacks, seed=settings.seed, domain=settings.domain)
        self.protocol.check(model)
        warn_if_unprovable(model)
        train = replace(train, num_classes=settings.num_classes)
        self.loader = assembly.build_loader(settings, train, self.config, device, shard)
        self.mixup = assembly.build_mixup(settings)
        self.steps_per_epoch = len(self.loader) // settings.grad_accum_steps
        self.steps = self.steps_per_epoch * settings.total_epochs
        self.stepper = assembly.build_stepper(model, settings, self.config, device, shard, self.steps)
        self.set_learning_rates = learning_rates(
            self.stepper.optimizer, settings, settings.epochs, self.steps_per_epoch
        )
        inputs.check_held_out(self.held_out, self.config, settings, shard)
        self.record = _Progress()
        if checkpoint:
            self._restore(checkpoint)

    @staticmethod
    def _model(settings: Settings, given: inputs.Given, is_new: bool) -> Any:
        model = assembly.build_model(settings, load_weights=is_new) if given.model is None else given.model
        if given.model is not None and is_new and settings.initial_checkpoint:
            load_weights(bare_model(model), settings.initial_checkpoint)
        if is_new:
            assembly.start_head(bare_model(model), settings.head_init_scale, settings.head_init_bias)
        return without_wrappers(model)

    def _restore(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint["steps"] != self.steps:
            raise UsageError(
                f"the run had {checkpoint['steps']} steps, and would now have {self.steps}: "
                "the data or the number of processes has changed"
            )
        self.stepper.load_state_dict(checkpoint)
        self.record = _Progress(**checkpoint["record"])

    def fit(self, run: Run, display: Display) -> None:
        is_ordinary_on_gpu = self.device.type == "cuda" and not is_certifiable(self.stepper.task.model)
        with (
            fast_arithmetic(is_ordinary_on_gpu),
            _deferred_interrupts() as stop,
            display.progress(self.steps, self.record.step) as advance,
        ):
            for epoch in range(self.record.step // self.steps_per_epoch, self.settings.total_epochs):
                done = self.record.step % self.steps_per_epoch
                batches = self._batches(epoch, done * self.settings.grad_accum_steps)
                for step in range(done + 1, self.steps_per_epoch + 1):
                    loss, logged, stopping = self._step(islice(batches, self.settings.grad_accum_steps), stop)
                    advance(epoch + 1, logged)
                    if self._is_due(self.settings.log_interval):
                        display.update(self.record.step, self.steps, {"loss": loss, **logged})
                    if step == self.steps_per_epoch:
                        row = self._end_epoch(run, epoch + 1, logged)
                        self._save(run)
                        display.epoch(row, self.settings.total_epochs, self.record.step)
                    elif stopping or self._is_due(self.settings.recovery_interval):
                        self._save(run)
                    if stopping:
                        raise KeyboardInterrupt

    def _is_due(self, interval: int | None) -> bool:
        return bool(interval and self.record.step % interval == 0)

    def _batches(self, epoch: int, start: int) -> Iterator[tuple[Tensor, Tensor]]:
        if self.mixup:
            self.mixup.mixup_enabled = not 0 < self.settings.mixup_off_epoch <= epoch
        for images, labels in self.loader.epoch(epoch, start):
            images, target = self.mixup(images, labels) if self.mixup else (images, labels)
            yield (
                images.contiguous(memory_format=torch.channels_last)
                if self.settings.channels_last and images.ndim == 4
                else images,
                target,
            )

    def _step(
        self, batches: Iterator[tuple[Tensor, Tensor]], stop: threading.Event
    ) -> tuple[float, dict[str, float], bool]:
        """The loss, what the schedules stand at, and whether to stop."""
        record, start = self.record, STALLS.clock()
        self.set_learning_rates(record.step)
        logged = self.stepper.task.before_step(record.step / self.steps)
        loss = self.stepper.backward(batches)
        mean_loss, stopping, *measured = self._averaged(loss, stop.is_set(), *self.stepper.measures.values())
        if not math.isfinite(mean_loss):
            raise FloatingPointError(
                f"the loss is {mean_loss} at step {record.step + 1}, so training has stopped; try a lower --lr"
            )
        self.stepper.update(record.step)
        record.step += 1
        record.epoch_loss += mean_loss
        for name, value in zip(self.stepper.measures, measured, strict=True):
            record.epoch_measures[name] = record.epoch_measures.get(name, 0.0) + value
        record.epoch_seconds += STALLS.clock() - start
        return mean_loss, {"lr": self.stepper.lr, **logged}, bool(stopping)

    def _averaged(self, loss: Tensor, stopping: bool, *measures: Tensor) -> list[float]:
        """Over the processes, so that all stop at the same step. It is a step's only wait for the device."""
        values = torch.stack([loss, torch.full_like(loss, stopping), *measures]) / self.shard.world_size
        if self.shard.world_size > 1:
            distributed.all_reduce(values)
        return values.tolist()

    def _end_epoch(self, run: Run, epoch: int, logged: dict[str, float]) -> dict[str, float]:
        record, task = self.record, self.stepper.task
        if self.shard.world_size > 1:
            for module in (task.model, task.averaged_model()) if task.has_ema() else (task.model,):
                distribute_bn(module, self.shard.world_size, reduce=True)
        task.after_epoch()
        row = {
            "epoch": epoch,
            "train_loss": record.epoch_loss / self.steps_per_epoch,
            **{f"train_{name}": total / self.steps_per_epoch for name, total in record.epoch_measures.items()},
            **logged,
            "seconds": record.epoch_seconds,
        }
        record.history.append(row)
        if epoch % self.settings.val_interval == 0 or epoch == self.settings.total_epochs:
            row |= self._validate(model := self.exact_model())
            if self.shard.rank == 0:
                best_epochs.keep_if_among_best(run, model, record.history, self.metric, self.settings)
        record.epoch_loss = record.epoch_seconds = 0.0
        record.epoch_measures = {}
        return row

    def _validate(self, model: Any) -> dict[str, float]:
        results = self.evaluate(model, replace(self.protocol, attacks=()))
        if self.metric not in results:
            net, shared = taking_pixels(model, self.config).eval(), self.shard.world_size > 1
            results |= best_epochs.loss_and_top5(net, self._held_out_batches(), self.device, shared)
        return {f"eval_{name}": results[name] for name in ("clean", "certified", "loss", "top5") if name in results}

    def _save(self, run: Run) -> None:
        if self.shard.rank == 0:
            run.write_checkpoint({**self.stepper.state_dict(), "steps": self.steps, "record": asdict(self.record)})
            run.write_summary(self.record.history)

    def exact_model(self) -> Any:
        """A copy of the weights to be kept, in evaluation mode, with running means that belong to p = ∞."""
        model = copy.deepcopy(self.stepper.task.averaged_model())
        count = math.ceil(_MEAN_IMAGES / (self.settings.batch_size * self.shard.world_size))
        batches = (images for images, _ in islice(self.loader.epoch(self.settings.total_epochs), count))
        recompute_means(taking_pixels(model, self.config), batches)
        return model.to(memory_format=torch.contiguous_format)

    def _held_out_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        size = self.settings.validation_batch_size or self.settings.batch_size
        return eval_batches(
            self.held_out, self.config, size, device=self.device, workers=self.settings.workers, shard=self.shard
        )

    def evaluate(self, model: Any, protocol: Protocol) -> dict[str, Any]:
        outcomes = evaluate(taking_pixels(model, self.config).eval(), self._held_out_batches(), protocol)
        return {"eps": protocol.eps, **outcomes.results(self.device, shared=self.shard.world_size > 1)}

    def made_for(self) -> Record:
        return Record.of(asdict(self.settings), "the settings")

    def hand_back(self, exact: Any, names: list[str]) -> None:
        """Leave the model that was trained, which may be the caller's own, as the run saves it."""
        model = self.stepper.task.model
        model.load_state_dict(exact.state_dict())
        model.zero_grad()
        for layer in model.modules():
            if isinstance(layer, MeanShift):
                layer.synchronized = False
        model.made_for = self.made_for()
        if hasattr(model, "pretrained_cfg") and len(self.config["input_size"]) == 3:
            model.pretrained_cfg = {**model.pretrained_cfg, **self.config, "label_names": names or None, "tag": None}
