"""One training run on a prepared lesson: solve for the head, then tune what the recipe leaves open."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from convolva import tasks
from convolva.atomic import write_together
from convolva.backend import Backend, float_maps
from convolva.console import progress
from convolva.data.augment import Augmentation
from convolva.errors import InputError
from convolva.inference import batch_size, gather, in_batches
from convolva.tasks.decoder import Predictions
from convolva.tasks.network import DenseHead
from convolva.training import checkpoint
from convolva.training.checkpoint import Checkpoint
from convolva.training.choosing import describe_training, settle
from convolva.training.exact import DenseSolver, Examples
from convolva.training.feed import Activations, Feed, Pictures, tensors
from convolva.training.history import METRICS, Epoch, as_csv
from convolva.training.lesson import Lesson
from convolva.training.loop import Length, Loop
from convolva.training.stepper import Stepper
from convolva.training.team import Team

CACHE_LIMIT = 8 << 30  # bytes of frozen stages' output, beyond which they are run again at every step


@dataclass(frozen=True)
class Outcome:
    """The weights themselves are left in the lesson's network."""

    history: list[Epoch]
    best: Epoch | None  # None where the loss diverged before any validation, and in a process that does not lead
    validation: Predictions | None  # of `Lesson.judged`, by weights that had not learned from those pictures
    refitted: bool = False  # the head has since been fitted to the validation pictures too
    diverged: bool = False


@dataclass
class Session:
    lesson: Lesson
    backend: Backend
    team: Team
    folder: Path
    start: Checkpoint
    began: float  # on `time.perf_counter`
    say: Callable[[str], None]
    show: bool

    def __post_init__(self) -> None:
        self._learner, self._network, self._asked = self.lesson.learner, self.lesson.network, self.start.options
        self._scorer = tasks.scorer_for(self._learner.config.task)(self._learner.config)
        self._seed = self._asked.get("seed", 0)
        self._fingerprint = f"{self.lesson.fingerprint()} {self.team.size}"
        if self.start.progress and self.start.fingerprint != self._fingerprint:
            raise InputError(
                f"{self.folder} was begun with other pictures, labels or processes, so it cannot be resumed with "
                "these. Give it the same, or start again with --overwrite in place of --resume."
            )

    def run(self) -> Outcome:
        solvable = isinstance(self._network.head, DenseHead) and self._learner.recipe.transfer != "none"
        solved, refit = self._solve_head() if solvable else (None, None)
        self._revise(solved)
        if solved and self._learner.recipe.transfer == "head":
            self._describe(None)
            self.announce(solved.history)
            outcome = solved
        else:
            outcome = self._tune(solved)
        if refit and outcome.best and outcome.best.number == 0:
            refit()
            return replace(outcome, refitted=True)
        return outcome

    def _solve_head(self) -> tuple[Outcome, Callable[[], None] | None]:
        """Fit the head to the training split. Also returns how to refit it with the validation split, if it may be."""
        pictures, head = self.lesson.pictures, self._network.head
        assert isinstance(head, DenseHead)
        examples = self._features(np.concatenate([pictures.train, pictures.val]), head)
        solver = DenseSolver(examples, len(pictures.train), head.dense.out_features, self._learner.loss)
        solution = solver.choose()
        solver.install(solution, head.dense)
        judged = solver.val if len(pictures.val) else solver.train[np.isin(pictures.train, self.lesson.judged)]
        validation = self._gather([[solution.outputs(judged.features).numpy()]])
        tally = self._learner.tally([solution.outputs(solver.train.features)], solver.train.targets)
        train = {"loss": solver.loss(solution, solver.train)} | {name: value.item() for name, value in tally.items()}
        epoch = Epoch(0, train, self._figures(solver.loss(solution, judged), validation), 0.0, self.seconds())
        # A validation split of the user's own stays unseen, because `eval` may be asked to score it.
        drawn = len(pictures.val) and all(pictures.store.samples[index].split != "val" for index in pictures.val)
        refit = (lambda: solver.install(solver.refit(solution), head.dense)) if drawn else None
        return Outcome([epoch], epoch, validation), refit

    def _features(self, indices: np.ndarray, head: DenseHead) -> Examples:
        config, pictures = self._learner.config, self._pictures(indices)
        forward = self.backend.forward(lambda: nn.Sequential(self._network.stages, head.pool), config)
        features = np.empty((len(indices), head.dense.in_features), np.float32)

        def work(positions: list[int], threads: int | None) -> tuple[int, dict[str, np.ndarray]]:
            pixels, targets = pictures.draw(positions, Augmentation(), (0,))
            features[positions] = forward(pixels, threads)[0]
            return len(positions), targets

        parts = []
        with progress("Computing features", len(indices), show=self.show) as advance:
            for count, targets in in_batches(work, range(len(indices)), batch_size(config, self.backend)):
                parts.append(targets)
                advance(count)
        whole = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return Examples(torch.from_numpy(features), tensors(whole, torch.device("cpu")))

    def _revise(self, solved: Outcome | None) -> None:
        metrics = solved.history[0].metrics if solved and len(self.lesson.pictures.val) else {}
        # The leader's figures, so that the whole team makes the same choice.
        metrics = json.loads(self.team.share(json.dumps(metrics).encode()))
        self._learner.recipe = settle(lambda asked: self._learner.revise(self._network, metrics, asked), self._asked)

    def _tune(self, solved: Outcome | None) -> Outcome:
        pictures, minutes = self.lesson.pictures, self._asked.get("minutes")
        if len(pictures.train) < 2 * self.team.size:
            raise InputError(f"Training needs {2 * self.team.size} pictures or more, and there are fewer. Add some.")
        length = Length(
            epochs=self._asked.get("epochs") if minutes else self._learner.recipe.epochs,
            seconds=minutes and 60 * minutes,
            scored=2 * len(self.lesson.judged) + len(pictures.test),
        )
        frozen = self._frozen_stages()
        self._describe(length)
        feed: Feed = self._pictures(pictures.train, self._learner.recipe.augmentation)
        self._judging: Feed = self._pictures(self.lesson.judged)
        network = self._network
        if views := self._views_to_cache(frozen, length):
            with progress("Running frozen stages", views * len(feed) + len(self._judging), show=self.show) as advance:
                feed = Activations(feed, network.stages[:frozen], views, self._seed, advance)
                self._judging = Activations(self._judging, network.stages[:frozen], 1, self._seed, advance)
            network, frozen = network.after(frozen), 0

        stepper = Stepper(network, frozen, self._learner, self.backend, self.team)
        loop = Loop(stepper, feed, length, self.team, self._seed, self)
        if self.start.progress:
            loop.resume(self.start.progress, self.start.tensors)
            self.began = time.perf_counter() - loop.progress.seconds
            self.say(f"Resuming {loop.progress.done:.0%} of the way through")
        elif solved:
            loop.start_from(solved.history[0])
            self.announce(solved.history)
        loop.finish(self.show)
        history, best = loop.progress.history, loop.progress.best
        if best is None or not self.team.leads:
            return Outcome(history, None, None, diverged=True)
        _, validation = self._judge(stepper.begin_judging())
        return Outcome(history, history[best], validation, diverged=loop.progress.diverged)

    def _frozen_stages(self) -> int:
        recipe, stages = self._learner.recipe, len(self._network.stages)
        if recipe.transfer != "partial":
            return stages if recipe.transfer == "head" else 0
        if recipe.frozen >= stages:
            if "frozen" in self._asked:
                raise InputError(
                    f"{recipe.model} has {stages} stages, so --frozen {recipe.frozen} leaves none to tune."
                )
            self._learner.recipe = replace(recipe, frozen=stages - 1)
        return self._learner.recipe.frozen

    def _views_to_cache(self, frozen: int, length: Length) -> int:
        """None at all, where the cache would save no work, be too large, or miss a map that the head reads."""
        recipe = self._learner.recipe
        views = recipe.views and (1 if recipe.augmentation == Augmentation() else recipe.views)
        if not views or not frozen or min(self._network.head.taps) < frozen - 1 or views >= (length.epochs or math.inf):
            return 0
        blank = torch.zeros(1, *self._learner.config.shape, device=next(self._network.stages.parameters()).device)
        with torch.no_grad():
            values = self._network.stages[:frozen].eval()(blank).numel()
        return views if 4 * values * views * len(self.lesson.pictures.train) <= CACHE_LIMIT else 0

    def _pictures(self, indices: np.ndarray, augmentation: Augmentation | None = None) -> Pictures:
        store = self.lesson.pictures.store
        return Pictures(store, indices, self._learner, self.backend, augmentation or Augmentation())

    def _describe(self, length: Length | None) -> None:
        minutes, epochs = self._asked.get("minutes"), length and length.epochs
        lines = describe_training(self._learner.recipe, steps=length is not None, minutes=minutes, epochs=epochs)
        self.say("\n".join(lines))

    def _judge(self, network: nn.Module) -> tuple[float, Predictions]:
        count, size, losses = len(self._judging), 2 * batch_size(self._learner.config, self.backend), []

        def maps() -> Iterator[list[np.ndarray]]:
            for positions in np.array_split(np.arange(count), -(-count // size)):
                batch = self._judging.batch(positions, 0, (0,))
                with torch.no_grad():
                    with self.backend.autocast():
                        outputs = float_maps(network(batch.inputs))
                    losses.append(self._learner.loss(outputs, batch.targets).item() * len(positions))
                yield [output.cpu().numpy() for output in outputs]

        predictions = self._gather(maps())
        return sum(losses) / count, predictions

    def _gather(self, maps: Any) -> Predictions:
        return gather(self._learner.config, self.lesson.pictures.store, self.lesson.judged, maps)

    def _figures(self, loss: float, predictions: Predictions) -> dict[str, float]:
        if not math.isfinite(loss):
            return {"loss": loss}
        samples = [self.lesson.pictures.store.samples[index] for index in self.lesson.judged]
        metrics = self._scorer.metrics(predictions, samples)
        return {"loss": loss} | {name: float(value) for name, value in metrics.items()}

    # What the loop asks of its surroundings.

    def seconds(self) -> float:
        return time.perf_counter() - self.began

    def validate(self, network: nn.Module) -> dict[str, float]:
        return self._figures(*self._judge(network))

    def better(self, new: Epoch, old: Epoch) -> bool:
        sign = 1 if self._scorer.lower_is_better else -1
        new_key, old_key = ((sign * next(iter(one.metrics.values())), one.val["loss"]) for one in (new, old))
        return new_key < old_key or math.isnan(old_key[0])

    def announce(self, history: list[Epoch]) -> None:
        if self.team.leads:
            self.say(history[-1].describe())
            write_together({self.folder / METRICS: as_csv(history)})

    def save(self, progress: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        content = Checkpoint(self._asked, self._fingerprint, progress, tensors).to_bytes()
        write_together({self.folder / checkpoint.NAME: content})
