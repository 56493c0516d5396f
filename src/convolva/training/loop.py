"""The training loop: steps, validation, the best model so far, checkpoints, and when to stop."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convolva.host.memory import require
from convolva.report.run_record import Epoch
from convolva.training.checkpoint import Checkpoint, prefixed, under
from convolva.training.loader import Loader, steps_per_epoch
from convolva.training.run import TrainingRun
from convolva.training.trainer import Trainer, learning_rate
from convolva.training.validator import Validator

CHECKPOINT_COST = 0.03  # the share of the time that checkpoints may take
CHECKPOINT_SECONDS = 60  # between checkpoints inside a long epoch
FINISHING_SECONDS = 4  # of a time budget, to save the model and write its report
DIVERGED = 10  # times the first loss, or times 1 where that was smaller


@dataclass(frozen=True)
class Budget:
    """The run ends at whichever limit comes first, and the schedule is fitted to that one."""

    epochs: int | None
    seconds: float | None
    scored: int  # images that are still to be scored when the last step is done


@dataclass
class LoopState:
    """Everything but tensors that a resumed run needs."""

    step: int = 0
    done: float = 0.0  # the share of the whole run
    began: float = 0.0  # the run's clock at the first step
    seconds: float = 0.0
    history: list[Epoch] = field(default_factory=list)
    best: int | None = None  # in `history`
    sums: dict[str, float] = field(default_factory=dict)  # of this epoch's steps
    summed: int = 0
    first_loss: float = 0.0
    recent_loss: float = 0.0
    diverged: bool = False
    head_alone: bool = False  # these are the recipe's `head_epochs`, which another loop will follow

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> LoopState:
        return cls(**{**fields, "history": [Epoch(**epoch) for epoch in fields["history"]]})


class Loop:
    """`resumable` is a checkpoint that lacks only what the loop adds to it."""

    def __init__(
        self,
        trainer: Trainer,
        loader: Loader,
        validator: Validator,
        budget: Budget,
        run: TrainingRun,
        resumable: Checkpoint,
    ) -> None:
        self.trainer, self.loader, self.validator, self.budget, self.run = trainer, loader, validator, budget, run
        self.state, self._resumable = LoopState(), resumable
        self._steps = steps_per_epoch(len(loader), trainer.recipe.batch, run.group.size)
        self._best: dict[str, Tensor] = {}
        self._saved_at, self._saving_took = time.perf_counter(), 0.0

    def start_from(self, epoch: Epoch) -> None:
        """The weights as they stand have been validated, and are the ones to beat."""
        self.state.history.append(epoch)
        self._keep()

    def resume(self, saved: Checkpoint) -> None:
        self.state, self._best = LoopState.from_json(saved.progress), under("best", saved.tensors)
        self.trainer.restore(saved.tensors)
        self.run.clock.set(self.state.seconds)
        self.run.say(
            f"Resuming {self.state.done:.0%} of the way through" + " the head's epochs" * self.state.head_alone
        )

    def finish(self) -> None:
        """Train to the end, or until the loss diverges, and leave the best weights in the network."""
        if not self.state.step:
            self.state.began = self.run.clock.seconds()
        with _deferred_interrupt() as interrupted:
            while self.state.done < 1 and not self.state.diverged:
                epoch, taken = divmod(self.state.step, self._steps)
                with self.run.progress(f"Epoch {epoch + 1}", self._steps - taken) as advance:
                    lr, stopped = self._train_epoch(epoch, taken, advance, interrupted)
                ended = self.state.step % self._steps == 0 or self.state.done >= 1
                if ended and not self.state.diverged:
                    self._end_epoch(epoch + 1, lr)
                if stopped:
                    self._save()
                    raise KeyboardInterrupt
                if self.state.done < 1 and not self.state.diverged:
                    self._save_if_due(0)
        if self._best:
            self.trainer.network.load_state_dict(self._best)
            self.trainer.kept.load_state_dict(self._best)

    def _train_epoch(
        self, epoch: int, taken: int, advance: Callable[[int], None], interrupted: threading.Event
    ) -> tuple[float, bool]:
        """Returns the last learning rate, and whether the user interrupted."""
        now, group = self.state, self.run.group
        order = np.random.default_rng((self.run.seed, epoch)).permutation(len(self.loader))
        batches = (
            self.loader.batch(positions[group.rank :: group.size], epoch, (self.run.seed, epoch, index, group.rank))
            for index, positions in enumerate(np.array_split(order, self._steps)[taken:], taken)
        )
        self.trainer.begin_training()
        batch = next(batches)
        while True:
            lr = learning_rate(self.trainer.recipe, now.done + self._stride() / 2)
            _seed_dropout(self.trainer.backend.device, (self.run.seed, now.step, group.rank))
            figures = self.trainer.step(batch, lr)
            following = next(batches, None)  # before the loss is read, so that a GPU works meanwhile
            now.step += 1
            # The leader's clock counts, and anyone's interrupt.
            *totals, done, stopped = group.total(
                [*map(float, figures.values()), self._share_done() if group.leads else 0, interrupted.is_set()]
            )
            self._count({name: total / group.size for name, total in zip(figures, totals, strict=True)})
            self.trainer.update_ema(now.step, done - now.done)
            now.done = done
            advance(1)
            if following is None or stopped or now.done >= 1 or now.diverged:
                return lr, bool(stopped) and not now.diverged
            self._save_if_due(CHECKPOINT_SECONDS)
            batch = following

    def _stride(self) -> float:
        """The share of the run that a step takes."""
        if self.state.step:
            return self.state.done / self.state.step
        return 1 / (self._steps * (self.budget.epochs or 10))

    def _share_done(self) -> float:
        now, budget = self.state, self.budget
        by_steps = now.step / (self._steps * budget.epochs) if budget.epochs else 0.0
        if budget.seconds is None:
            return by_steps
        spent = self.run.clock.seconds() - now.began
        # Scoring an image costs about a third of training on it. The first steps also compile, so they overstate it.
        scoring = spent / (now.step * len(self.loader) / self._steps) * budget.scored / 3
        available = budget.seconds - now.began
        available -= min(scoring + FINISHING_SECONDS, available / 2)
        return max(now.done, by_steps, spent / available if available > 0 else 1.0)

    def _count(self, figures: Mapping[str, float]) -> None:
        now, loss = self.state, figures["loss"]
        now.sums = {name: now.sums.get(name, 0.0) + value for name, value in figures.items()}
        now.summed += 1
        if now.step == 1:
            now.first_loss = now.recent_loss = loss
        now.recent_loss += (loss - now.recent_loss) / 10
        now.diverged = not now.recent_loss <= DIVERGED * max(now.first_loss, 1.0)  # so that NaN counts too

    def _end_epoch(self, number: int, lr: float) -> None:
        now = self.state
        train = {name: total / now.summed for name, total in now.sums.items()}
        now.sums, now.summed = {}, 0
        if not self.run.group.leads:
            return
        due = number % self.trainer.recipe.validate_every == 0 or now.done >= 1
        val = self.validator.validate(self.trainer.begin_validating()) if due and self.validator.held_out else {}
        epoch = Epoch(number, train, val, lr, self.run.clock.seconds())
        now.history.append(epoch)
        sound = bool(epoch.metrics) or not self.validator.held_out
        if sound and (now.best is None or self.validator.keeps(epoch, now.history)):
            self._keep()
        if not now.head_alone:
            self.run.announce(now.history, self.trainer.learner)

    def _keep(self) -> None:
        self.state.best = len(self.state.history) - 1
        self._best = {name: tensor.clone() for name, tensor in self.trainer.kept.state_dict().items()}

    def _save_if_due(self, interval: float) -> None:
        if time.perf_counter() - self._saved_at >= max(interval, self._saving_took / CHECKPOINT_COST):
            self._save()

    def _save(self) -> None:
        if self.run.group.leads:
            began = time.perf_counter()
            self.state.seconds = self.run.clock.seconds()
            tensors = self.trainer.state() | prefixed("best", self._best)
            require(sum(tensor.nbytes for tensor in tensors.values()), "Saving a checkpoint of this network")
            self.run.save(replace(self._resumable, progress=asdict(self.state), tensors=tensors))
            self._saved_at = time.perf_counter()
            self._saving_took = self._saved_at - began


def _seed_dropout(device: torch.device, key: tuple[int, ...]) -> None:
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    (torch.default_generator if device.type == "cpu" else torch.get_device_module(device)).manual_seed(seed)


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Ctrl-C sets the event, so that the step can end and be saved. A second one interrupts at once."""
    interrupted = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupted
        return

    def defer(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    previous = signal.signal(signal.SIGINT, defer)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
