"""The surroundings of a training run: its options, device, processes, clock, terminal and folder."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convolva import tasks
from convolva.errors import InputError
from convolva.host import console
from convolva.host.atomic import FileInUse, in_use, make_writable_folder, remove, write_together
from convolva.inference.backend import Backend
from convolva.model import folder
from convolva.report.run_record import Epoch, as_csv
from convolva.tasks.learner import Learner
from convolva.tasks.options import Options
from convolva.tasks.recipe import Recipe
from convolva.training import checkpoint
from convolva.training.checkpoint import Checkpoint
from convolva.training.process_group import ProcessGroup


class Clock:
    def __init__(self) -> None:
        self.set(0.0)

    def set(self, seconds: float) -> None:
        self._zero = time.perf_counter() - seconds

    def seconds(self) -> float:
        return time.perf_counter() - self._zero


@dataclass(frozen=True)
class TrainingRun:
    out: Path
    start: Checkpoint  # what it resumes from; for a new run, only its options
    backend: Backend
    group: ProcessGroup
    clock: Clock
    show: bool  # whether this process prints

    @property
    def options(self) -> Options:
        return self.start.options

    @property
    def seed(self) -> int:
        return self.options.or_default("seed")

    def aside(self) -> TrainingRun:
        """For training that is not the run's own. It prints no lines, and leaves the folder alone."""
        return _Aside(self.out, Checkpoint(self.options), self.backend, self.group, Clock(), self.show)

    def agreed(self, recipe: Recipe) -> Recipe:
        """The leader's, in every process."""
        return Recipe.from_json(json.loads(self.group.share(json.dumps(recipe.to_json()).encode())))

    def say(self, text: str) -> None:
        if self.show:
            print(console.printable(text), flush=True)

    def progress(self, description: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
        return console.progress(description, total, show=self.show)

    def announce(self, history: Sequence[Epoch], learner: Learner[Any]) -> None:
        """Show the epoch that has ended."""
        if self.group.leads:
            epoch, scorer = history[-1], tasks.named(learner.config.task).scorer(learner.config)
            self.say(epoch.describe(scorer.trivial_metrics(learner.dataset.samples, epoch.val)))
            if folder.is_finished(self.out):  # the table there stays with its model, until both are replaced
                return
            with suppress(FileInUse):  # in a spreadsheet. It is written whole each time, so it catches up.
                write_together({self.out / folder.METRICS: as_csv(history)}, wait=False)

    def save(self, state: Checkpoint) -> None:
        try:
            write_together({self.out / checkpoint.NAME: state.to_bytes()})
        except FileInUse as error:  # stopping would lose more than a checkpoint that is missed
            console.note(str(error))

    def end(self) -> None:
        """The folder is no longer that of an unfinished run."""
        marker = self.out / checkpoint.NAME
        try:
            remove(marker)
        except OSError as error:
            if not in_use(marker, error):
                raise
            console.note(f"{marker} is open in another program. It is no longer needed, so delete it.")

    @contextmanager
    def beginning(self) -> Iterator[None]:
        """Mark the folder as an unfinished run with these options, unless the block finds that it cannot begin."""
        marker, created = self.out / checkpoint.NAME, not self.out.exists()
        if not self.group.leads:
            yield
            return
        try:
            make_writable_folder(self.out)
        except OSError as error:
            raise InputError(f"{self.out} cannot be written: {error.strerror}. Choose another --out.") from error
        if checkpoint.has_steps(marker):
            yield
            if not self.start.progress:  # an earlier run is overwritten only once this can begin
                self.save(self.start)
            return
        self.save(self.start)
        try:
            yield
        except InputError:
            self.end()
            if created:
                with suppress(OSError):
                    self.out.rmdir()
            raise


class _Aside(TrainingRun):
    def say(self, text: str) -> None: ...

    def announce(self, history: Sequence[Epoch], learner: Learner[Any]) -> None: ...

    def save(self, state: Checkpoint) -> None: ...
