"""Takes a person's actions and new embeddings in turn, and says what the page shows. Every tab shows the same."""

from __future__ import annotations

import secrets
import threading
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from convolva.errors import InputError
from convolva.host.console import note
from convolva.label.actions import Action, Confirm, Switch, Undo
from convolva.label.features import Embedding
from convolva.label.journal import Grid, Journal, Kind, Mode, State
from convolva.label.pile import Pile
from convolva.label.suggester import Estimate, Suggester


class Outdated(InputError):
    """An action was meant for something that is no longer on the page."""


@dataclass(frozen=True)
class Tile:
    image: str
    suggestion: str
    label: str
    skipped: bool


@dataclass(frozen=True)
class View:
    revision: str  # which an action has to quote
    mode: Mode
    kind: Kind
    tiles: list[Tile]
    classes: list[tuple[str, int]]  # with the number of labels
    images: int
    labelled: int
    skipped: int
    estimate: Estimate | None
    undo: str | None


class Labeller:
    def __init__(self, pile: Pile, journal: Journal, embedding: Embedding, seed: int | None = None) -> None:
        self._pile, self._journal = pile, journal
        self._rng, self._lock = np.random.default_rng(seed), threading.Lock()
        self._revision = secrets.token_hex(8)
        self._suggested: dict[str, str] = {}
        self.see(embedding)

    def see(self, embedding: Embedding) -> None:
        """Suggest from these features now. A grid that is on the page stays, or one could confirm it unseen."""
        with self._lock:
            self._embedding = embedding
            if warning := self._journal.take_in_edits():
                note(warning)
            before = self._journal.state
            here = {image: name for image, name in before.grid.images.items() if image in self._pile.images}
            suggester = self._save(replace(before, grid=replace(before.grid, images=here)))
            self._show(suggester, changed=self._journal.state.grid != before.grid)

    def act(self, action: Action, revision: str) -> View:
        """It is on disk when this returns."""
        with self._lock:
            if revision != self._revision:
                raise Outdated("That was not applied, because the page was out of date. This is how things stand now.")
            if warning := self._journal.take_in_edits():
                self._show(Suggester(self._embedding, self._journal.state), changed=True)
                raise Outdated(f"{warning} Your last action was not applied.")
            if isinstance(action, Undo):
                suggester = Suggester(self._embedding, state := self._journal.undone())
                self._journal.undo(self._suggestions(suggester, state))
            elif isinstance(action, Switch):
                suggester = self._save(replace(self._journal.state, grid=Grid(action.mode)))
            else:
                state, title = action.on(self._journal.state)
                suggester = self._save(state, title, turn=isinstance(action, Confirm))
            self._show(suggester, changed=True)
            return self.view

    def _save(self, state: State, title: str | None = None, turn: bool = False) -> Suggester:
        """Refit, and fill the grid if it is empty or its `turn` is over."""
        suggester = Suggester(self._embedding, state)
        if turn or not state.grid.images:
            state = replace(state, grid=suggester.grid(state.grid.mode, self._rng))
        self._journal.save(state, self._suggestions(suggester, state), title)
        return suggester

    def _suggestions(self, suggester: Suggester, state: State) -> dict[str, str]:
        """An image that the better backbone has yet to reach keeps the suggestion of the quicker one."""
        classes = set(state.classes) if suggester.suggestions else set()
        earlier = {image: name for image, name in self._suggested.items() if name in classes}
        self._suggested = earlier | suggester.suggestions
        return self._suggested

    def _show(self, suggester: Suggester, changed: bool) -> None:
        state, here = self._journal.state, self._pile.images.keys()
        grid, skipped, sizes = state.grid, state.marked("skipped") - state.labels.keys(), Counter(state.labels.values())
        self._revision = secrets.token_hex(8) if changed else self._revision
        self.view = View(
            revision=self._revision,
            mode=grid.mode,
            kind=grid.kind,
            tiles=[Tile(one, name, state.labels.get(one, ""), one in skipped) for one, name in grid.images.items()],
            classes=[(name, sizes[name]) for name in state.classes],
            images=len(here),
            labelled=len(here & state.labels.keys()),
            skipped=len(here & skipped),
            estimate=suggester.estimate(),
            undo=self._journal.last,
        )
