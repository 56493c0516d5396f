"""All that the person has done, on disk before a step counts, and the way back.

The labels are in the CSV file alone, so a spreadsheet may change them. The rest is in a hidden journal beside it. Each
file is replaced in one step, and a step is in the journal for as long as it may be in the CSV file: so after a crash
between the two, the journal has a last step that the labels do not show, and that step is dropped.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

import msgspec

from convolva.data.records import counted
from convolva.errors import InputError
from convolva.host.atomic import write_together
from convolva.host.console import note
from convolva.label.sheet import Sheet

MOST_STEPS = 200  # that can be undone

Mode = Literal["teach", "check", "sweep", "review"]
Kind = Literal["spread", "teach", "check", "sweep", "review"]
Marking = Literal["random", "skipped", "reviewed"]
Mark = tuple[Marking, str]  # on an image


@dataclass(frozen=True)
class Grid:
    """The images on the page, each with the suggestion that is shown, or none."""

    mode: Mode = "teach"  # that the person chose, which leads to grids of several kinds
    kind: Kind = "spread"
    images: dict[str, str] = field(default_factory=dict)

    @classmethod
    def first(cls, labels: Mapping[str, str]) -> Grid:
        return cls("review" if labels else "teach")


@dataclass(frozen=True)
class State:
    labels: dict[str, str] = field(default_factory=dict)
    classes: tuple[str, ...] = ()  # in the order of their keys
    marks: frozenset[Mark] = frozenset()
    grid: Grid = Grid()

    def marked(self, kind: Marking) -> set[str]:
        return {image for mark, image in self.marks if mark == kind}

    def with_labels(self, changes: Mapping[str, str]) -> State:
        """An empty label removes one. A class that is new comes last."""
        labels = {image: label for image, label in {**self.labels, **changes}.items() if label}
        new = sorted(set(labels.values()).difference(self.classes))
        return replace(self, labels=labels, classes=(*self.classes, *new))


@dataclass(frozen=True)
class _Step:
    title: str
    labels: dict[str, tuple[str, str]]  # before and after
    toggled: frozenset[Mark]
    classes: tuple[str, ...]  # before, as is the grid
    grid: Grid

    @classmethod
    def between(cls, title: str, before: State, after: State) -> _Step:
        images = {image for image, _ in before.labels.items() ^ after.labels.items()}
        labels = {image: (before.labels.get(image, ""), after.labels.get(image, "")) for image in images}
        return cls(title, labels, before.marks ^ after.marks, before.classes, before.grid)

    def is_missing_from(self, labels: Mapping[str, str]) -> bool:
        return bool(self.labels) and all(labels.get(image, "") == old for image, (old, _) in self.labels.items())

    def taken_from(self, state: State) -> State:
        """A label that has since been edited in the file stays."""
        back = {image: old for image, (old, new) in self.labels.items() if state.labels.get(image, "") == new}
        return State(state.labels, self.classes, state.marks ^ self.toggled, self.grid).with_labels(back)


@dataclass(frozen=True)
class _Saved:
    state: State  # without its labels
    steps: tuple[_Step, ...]


class Journal:
    """A method that cannot write the labels raises OSError, and leaves them as they were."""

    def __init__(self, sheet: Sheet, fresh: State | None = None) -> None:
        """It goes on from the files, unless it is given a `fresh` state."""
        self._sheet, self._file = sheet, sheet.file.with_name(f".{sheet.file.name}.journal")
        self._steps: tuple[_Step, ...] = ()
        self.state = fresh or self._recovered()

    @property
    def last(self) -> str | None:
        """The title of the step that `undo` would take back."""
        return self._steps[-1].title if self._steps else None

    def save(self, state: State, suggestions: Mapping[str, str], title: str | None = None) -> None:
        """With a `title`, it is a step that can be undone."""
        steps = (*self._steps, _Step.between(title, self.state, state))[-MOST_STEPS:] if title else self._steps
        self._write(state, steps)
        self._sheet.write(state.labels, suggestions)
        self.state, self._steps = state, steps

    def undone(self) -> State:
        """What `undo` would leave."""
        if not self._steps:
            raise InputError("There is nothing to undo.")
        return self._steps[-1].taken_from(self.state)

    def undo(self, suggestions: Mapping[str, str]) -> None:
        state, steps = self.undone(), self._steps[:-1]
        self._sheet.write(state.labels, suggestions)
        self.state, self._steps = state, steps
        with suppress(OSError):  # the labels are undone, which is all that a new start needs
            self._write(state, steps)

    def take_in_edits(self) -> str | None:
        """Read the CSV file again, if another program has changed it. Returns a warning if that has removed labels.

        A spreadsheet that was left open saves the labels of long ago, so their removal is a step that can be undone.
        """
        if not self._sheet.edited:
            return None
        before, self.state = self.state, replace(self.state, labels=self._sheet.read()).with_labels({})
        if not (removed := before.labels.keys() - self.state.labels.keys()):
            return None
        what, whole = counted(len(removed), "label"), replace(self.state, labels=before.labels | self.state.labels)
        self._steps = (*self._steps, _Step.between(f"the removal of {what}", whole, self.state))[-MOST_STEPS:]
        self._write(self.state, self._steps)
        return f"Another program has saved {self._sheet.file.name} without {what}. Undo takes that back."

    def _write(self, state: State, steps: tuple[_Step, ...]) -> None:
        write_together({self._file: msgspec.json.encode(_Saved(replace(state, labels={}), steps))})

    def _recovered(self) -> State:
        labels = self._sheet.read()
        saved = _Saved(State(grid=Grid.first(labels)), ())
        try:
            saved = msgspec.json.decode(self._file.read_bytes(), type=_Saved)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, msgspec.DecodeError) as error:
            note(f"{self._file} cannot be read ({error}). The labels are whole, but the steps to undo are lost.")
        state, self._steps = replace(saved.state, labels=labels), saved.steps
        while self._steps and self._steps[-1].is_missing_from(labels):
            state, self._steps = self._steps[-1].taken_from(state), self._steps[:-1]
        return state.with_labels({})
