"""What a person can do to the labels and the classes. Each action gives the next state, and a title for its undo."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

import msgspec

from convolva.data.formats.reading import clean
from convolva.data.records import counted
from convolva.errors import InputError
from convolva.label.journal import Grid, Mark, Marking, Mode, State

MOST_CLASSES, LONGEST_NAME = 500, 100


class _Action(msgspec.Struct, tag_field="action", tag=str.lower, frozen=True):
    """The page sends it as JSON."""


class Assign(_Action, frozen=True):
    """Give images of the grid their classes. An empty one skips the image."""

    labels: dict[str, str]

    def on(self, state: State) -> tuple[State, str]:
        if not self.labels.keys() <= state.grid.images.keys():
            raise InputError("Only the images on the page can be labelled.")
        labels = {image: label and _checked(label, state) for image, label in self.labels.items()}
        skipped = _marks("skipped", (image for image, label in labels.items() if not label))
        marks = state.marks - _marks("skipped", labels) | skipped
        title = f"{'skipping' if skipped else 'labelling'} {counted(len(labels), 'image')}"
        return with_classes(replace(state, marks=marks), filter(None, labels.values())).with_labels(labels), title


class Confirm(_Action, frozen=True):
    """Accept the suggestions for the images of the grid that have no label. Those that have neither are skipped."""

    def on(self, state: State) -> tuple[State, str]:
        grid, skipped = state.grid, state.marked("skipped")
        rest = {
            image: name for image, name in grid.images.items() if image not in state.labels and image not in skipped
        }
        state, _ = Assign(rest).on(state)
        if grid.kind in ("check", "review"):
            added = _marks("random" if grid.kind == "check" else "reviewed", grid.images.keys() & state.labels.keys())
            state = replace(state, marks=state.marks | added)
        return state, "confirming a grid"


class Unskip(_Action, frozen=True):
    def on(self, state: State) -> tuple[State, str]:
        marks = frozenset(mark for mark in state.marks if mark[0] != "skipped")
        return replace(state, marks=marks), "bringing back the skipped images"


class Add(_Action, frozen=True):
    name: str

    def on(self, state: State) -> tuple[State, str]:
        if (name := _checked(self.name, state)) in state.classes:
            raise InputError(f"There is a class {name} already.")
        return with_classes(state, [name]), f"adding {name}"


class Rename(_Action, frozen=True):
    """To the name of another class, it merges the two."""

    old: str
    new: str

    def on(self, state: State) -> tuple[State, str]:
        old, new = self.old, _checked(self.new, state)
        if old not in state.classes:
            raise InputError(f"There is no class {old}.")
        merges = new != old and new in state.classes
        classes = tuple(new if name == old else name for name in state.classes if not (merges and name == old))
        labels = {image: new if label == old else label for image, label in state.labels.items()}
        title = f"merging {old} into {new}" if merges else f"renaming {old} to {new}"
        return State(labels, classes, state.marks, _resuggested(state, old, new)), title


class Remove(_Action, frozen=True):
    """A class that has no images."""

    name: str

    def on(self, state: State) -> tuple[State, str]:
        if self.name in state.labels.values():
            raise InputError(f"{self.name} has images. Merge it into another class.")
        classes = tuple(name for name in state.classes if name != self.name)
        return replace(state, classes=classes, grid=_resuggested(state, self.name, "")), f"removing {self.name}"


class Switch(_Action, frozen=True):
    """To another kind of grid. This is no step, and nor is `Undo`."""

    mode: Mode


class Undo(_Action, frozen=True):
    pass


Action = Assign | Confirm | Unskip | Add | Rename | Remove | Switch | Undo


def with_classes(state: State, names: Iterable[str]) -> State:
    classes = tuple(dict.fromkeys([*state.classes, *(_checked(name, state) for name in names)]))
    if len(classes) > max(MOST_CLASSES, len(state.classes)):
        raise InputError(f"There can be at most {MOST_CLASSES} classes.")
    return replace(state, classes=classes)


def _checked(name: str, state: State) -> str:
    """As `train` would read it."""
    name = clean(name)
    if name not in state.classes and (not 0 < len(name) <= LONGEST_NAME or re.search("[\ud800-\udfff]", name)):
        raise InputError(f"The name of a class is text of 1 to {LONGEST_NAME} characters.")
    return name


def _marks(kind: Marking, images: Iterable[str]) -> frozenset[Mark]:
    return frozenset((kind, image) for image in images)


def _resuggested(state: State, old: str, new: str) -> Grid:
    return replace(
        state.grid, images={image: new if name == old else name for image, name in state.grid.images.items()}
    )
