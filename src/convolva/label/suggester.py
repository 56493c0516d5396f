"""The classifier that learns from the labels, and the images that it would have labelled next."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from convolva.label.features import Embedding
from convolva.label.journal import Grid, Kind, Mode, State
from convolva.tasks.classify.ridge import Ridge
from convolva.tasks.classify.suspects import doubted
from convolva.tasks.scorer import proportion_interval

GRID, SWEEP = 12, 24  # images on the page
ALIKE = 3  # images with one suggestion, side by side
SPREAD = 24  # labels, until which the aim is to cover the data
FIRST_CHECK, CHECK_EVERY = 48, 5  # labels before the first random grid, and then for each random image
ENOUGH_CHECKS = 120  # random images, beyond which only the person asks for more
PENALTY = 0.5

_CANDIDATES = 600
_UNSURE = 250  # the most images over which the weight of a candidate falls by e


@dataclass(frozen=True)
class Estimate:
    """Of the share of right suggestions, with its 95% interval."""

    right: int
    images: int
    low: float
    high: float


class Suggester:
    """A ridge regression on one-hot labels. Given a trained classifier's scores, it learns what those get wrong."""

    def __init__(self, embedding: Embedding, state: State) -> None:
        self._embedding, self._state = embedding, state
        columns = {name: column for column, name in enumerate(state.classes)}
        self._answers = np.array([columns.get(state.labels.get(image, ""), -1) for image in embedding.images])
        self._labelled = np.flatnonzero(self._answers >= 0)
        self._given = self._answers[self._labelled, None] == np.arange(len(columns))
        self._prior = np.zeros((len(embedding.images), len(columns)), np.float32)
        self._known = self._given.any(0)
        for name, scores in embedding.scores.items():
            if name in columns:
                self._prior[:, columns[name]], self._known[columns[name]] = scores, True
        residuals = self._given - self._prior[self._labelled]
        self._ridge = Ridge(embedding.vectors[self._labelled], residuals, np.ones(len(residuals)), PENALTY)
        self._ready = np.count_nonzero(self._known) > 1 and embedding.vectors.size > 0  # to suggest anything

    @cached_property
    def suggestions(self) -> dict[str, str]:
        if not self._ready:
            return {}
        classes = np.array(self._state.classes, object)[self._best]
        return dict(zip(self._embedding.images, classes.tolist(), strict=True))

    def estimate(self) -> Estimate | None:
        """From the images that were drawn at random, each answered by a fit to all the labels but its own."""
        places = np.flatnonzero(np.isin(self._labelled, self._rows(self._state.marked("random"))))
        if not (len(places) and self._ready):
            return None
        rows = self._labelled[places]
        guesses = self._among_known(self._prior[rows] + self._ridge.left_out(places)).argmax(1)
        right = int((guesses == self._answers[rows]).sum())
        return Estimate(right, len(rows), *proportion_interval(right, len(rows)))

    def grid(self, mode: Mode, rng: np.random.Generator) -> Grid:
        """It is empty where this mode has nothing to show."""
        kind, images = self._kind(mode), self._embedding.images
        if kind == "review":
            return Grid(mode, kind, self._suspects() if self._ready else {})
        pool = np.setdiff1d(np.flatnonzero(self._answers < 0), self._rows(self._state.marked("skipped")))
        if kind == "check":
            return Grid(mode, kind, {images[row]: "" for row in rng.permutation(pool)[:GRID]})
        if not len(pool):
            return Grid(mode, kind)
        rows = (
            self._spread(pool, rng) if kind == "spread" else self._unsure(pool) if kind == "teach" else self._sure(pool)
        )
        return Grid(mode, kind, {images[row]: self.suggestions.get(images[row], "") for row in rows})

    def _kind(self, mode: Mode) -> Kind:
        if mode != "teach":
            return mode
        if not self._ready or (len(self._labelled) < SPREAD and not self._prior.any()):
            return "spread"
        checks = len(self._state.marked("random"))
        due = checks < ENOUGH_CHECKS and len(self._labelled) >= FIRST_CHECK + CHECK_EVERY * checks
        return "check" if due and self._state.grid.kind == "teach" and self._state.grid.images else "teach"

    def _spread(self, pool: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Images that stand for many others, and for different ones."""
        some = rng.permutation(pool)[:_CANDIDATES]
        rows = some[self._most_telling(some, np.ones(len(some)), np.arange(len(some)))]
        return rows[np.argsort(self._best[rows], kind="stable")] if self._ready else rows

    def _unsure(self, pool: np.ndarray) -> np.ndarray:
        """Images that stand for many of those where two classes are close, in runs that have one suggestion."""
        some = pool[np.argsort(self._margins[pool], kind="stable")[:_CANDIDATES]]
        weights = np.exp(-np.arange(len(some)) / min(len(pool) / 4, _UNSURE))
        rows = some[self._most_telling(some, weights, self._best[some])]
        return rows[np.argsort(self._best[rows], kind="stable")]

    def _sure(self, pool: np.ndarray) -> np.ndarray:
        """The clearest images of one class: that which has the most of them."""
        if not self._ready:
            return pool[:0]
        ranked = pool[np.argsort(-self._margins[pool], kind="stable")]
        commonest = np.bincount(self._best[ranked[: 4 * SWEEP]]).argmax()
        return ranked[self._best[ranked] == commonest][:SWEEP]

    def _suspects(self) -> dict[str, str]:
        reviewed, images = self._state.marked("reviewed"), self._embedding.images
        doubts = doubted(self._embedding.vectors[self._labelled], self._given, multi_label=False)
        found = ((images[self._labelled[place]], self._state.classes[rival]) for place, rival, _ in doubts)
        return dict([(image, rival) for image, rival in found if image not in reviewed][:GRID])

    def _most_telling(self, rows: np.ndarray, weights: np.ndarray, kin: np.ndarray) -> list[int]:
        """Greedily, the places of the rows whose labels would most lower the weighted variance of all their scores.

        This is transductive experimental design. The variance does not depend on the answers, so a whole grid can be
        chosen at once. Each pick is followed by up to `ALIKE - 1` of its `kin`.
        """
        whitened = self._ridge.whiten(self._embedding.vectors[rows])
        covariance, weights = whitened @ whitened.T, weights.astype(np.float32)
        picks: list[int] = []
        free, run = np.ones(len(rows), bool), 0
        while free.any() and len(picks) < GRID:
            allowed = free & (kin == kin[picks[-1]]) if run % ALIKE else free
            if not allowed.any():
                allowed, run = free, 0
            gains = weights @ np.square(covariance) / (covariance.diagonal() + 1)
            picks.append(pick := int(np.where(allowed, gains, -1).argmax()))
            covariance -= np.outer(covariance[pick], covariance[pick] / (covariance[pick, pick] + 1))
            free[pick], run = False, run + 1
        return picks

    @cached_property
    def _scores(self) -> np.ndarray:
        return self._among_known(self._prior + self._ridge.predict(self._embedding.vectors))

    @cached_property
    def _best(self) -> np.ndarray:
        return self._scores.argmax(1)

    @cached_property
    def _margins(self) -> np.ndarray:
        second, first = np.partition(self._scores, -2, 1)[:, -2:].T
        return first - second

    def _among_known(self, scores: np.ndarray) -> np.ndarray:
        """A class with no example is never suggested."""
        return np.where(self._known, scores, -np.inf)

    def _rows(self, images: Iterable[str]) -> list[int]:
        return [self._embedding.rows[image] for image in images if image in self._embedding.rows]
