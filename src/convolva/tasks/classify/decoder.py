"""From logits to classes and their scores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from convolva.data.annotations import Annotation
from convolva.tasks.classify.settings import ClassifySettings
from convolva.tasks.decoder import Array, Decoder, Result
from convolva.tasks.drawing import Marker

if TYPE_CHECKING:
    from convolva.data.resize import Placement

TOP = 5
UNSURE = -2  # in place of the index of a class


@dataclass(frozen=True)
class Label:
    label: str
    score: float

    def __str__(self) -> str:
        return f"{self.label} {self.score:.0%}"


@dataclass(frozen=True)
class _Scores(Result):
    """It can also give the score of every class, which would be too many for its JSON."""

    every: InitVar[Any] = field(default=None, kw_only=True)  # the names, and an array

    def __post_init__(self, every: tuple[Sequence[str], np.ndarray] | None) -> None:
        object.__setattr__(self, "every", every)

    @property
    def scores(self) -> dict[str, float]:
        names, scores = vars(self)["every"] or ((), np.zeros(0))
        return dict(zip(names, scores.tolist(), strict=True))

    def _cells(self) -> dict[str, str | float]:
        return {_column(name): score for name, score in self.scores.items()}


@dataclass(frozen=True)
class Classification(_Scores):
    """`label` is None where no class reaches its threshold. `top` is in the order of the scores alone."""

    label: str | None
    score: float
    top: tuple[Label, ...]

    def describe(self) -> str:
        if self.label is None:
            return f"unsure (at best {self.top[0]})"
        outscored = f" (by its threshold; {self.top[0]})" if self.top and self.top[0].score > self.score else ""
        return f"{Label(self.label, self.score)}{outscored}"

    def certainty(self) -> float:
        return self.score

    def counts(self) -> dict[str, int]:
        return {} if self.label is None else {self.label: 1}

    def annotations(self) -> list[Annotation]:
        return [] if self.label is None else [Annotation(self.label, self.score)]

    def rows(self) -> list[dict[str, str | float]]:
        return [{"label": self.label or "", "score": self.score, **self._cells()}]

    def mark(self, pen: Marker) -> None:
        pen.caption(self.describe())


@dataclass(frozen=True)
class Labelling(_Scores):
    labels: tuple[Label, ...]

    def describe(self) -> str:
        return ", ".join(map(str, self.labels)) or "no label"

    def certainty(self) -> float:
        return min((max(score, 1 - score) for score in self.scores.values()), default=1.0)

    def counts(self) -> dict[str, int]:
        return {one.label: 1 for one in self.labels}

    def annotations(self) -> list[Annotation]:
        return [Annotation(one.label, one.score) for one in self.labels]

    def rows(self) -> list[dict[str, str | float]]:
        cells = self._cells()
        return [{"label": one.label, "score": one.score, **cells} for one in self.labels] or [cells]

    def mark(self, pen: Marker) -> None:
        pen.caption(self.describe())


class ClassifyDecoder(Decoder[ClassifySettings]):
    settings_type = ClassifySettings
    gives_logits = True
    columns = ("label", "score")
    meanings: ClassVar = {"scores": "The probability of each of `names`."}

    def decode(self, xp: ModuleType, maps: Sequence[Array]) -> dict[str, Array]:
        logits = maps[0]
        if self.settings.multi_label:
            return {"scores": 0.5 + 0.5 * xp.tanh(logits / 2)}  # the sigmoid, in a form that cannot overflow
        odds = xp.exp(logits - xp.amax(logits, 1)[:, None])
        return {"scores": odds / odds.sum(1)[:, None]}

    def calibrate(self, xp: ModuleType, scores: Array) -> Array:
        if self.settings.multi_label:
            return super().calibrate(xp, scores)
        odds = scores ** self.config.calibration[0]
        return odds / odds.sum(1)[:, None]

    @property
    def multi_label(self) -> bool:
        return self.settings.multi_label

    @property
    def score_columns(self) -> tuple[str, ...]:
        return tuple(map(_column, self.config.names))

    def choose(self, scores: np.ndarray) -> np.ndarray:
        """The one class of each row, or `UNSURE`. One that reaches a threshold of its own comes before the others."""
        ranked = np.where(scores >= self.thresholds, scores + self._precedence, -1.0)
        return np.where(ranked.max(-1) >= 0, ranked.argmax(-1), UNSURE)

    @cached_property
    def _precedence(self) -> np.ndarray:
        return np.array([2.0 * (name in self.config.thresholds) for name in self.config.names])

    def result(self, image: str, arrays: Mapping[str, np.ndarray], placement: Placement) -> Result:
        scores, names = arrays["scores"], self.config.names
        order, every = np.argsort(-scores, kind="stable"), (names, scores)
        if self.settings.multi_label:
            return Labelling(image, self._labels(scores, order[(scores >= self.thresholds)[order]]), every=every)
        top, chosen = self._labels(scores, order[:TOP]), int(self.choose(scores))
        label, score = (None, top[0].score) if chosen == UNSURE else (names[chosen], float(scores[chosen]))
        return Classification(image, label, score, top, every=every)

    def _labels(self, scores: np.ndarray, indices: np.ndarray) -> tuple[Label, ...]:
        return tuple(Label(self.config.names[index], float(scores[index])) for index in indices)


def _column(name: str) -> str:
    return f"score_{name}"
