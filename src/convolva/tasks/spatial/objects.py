"""The answer of a task that finds any number of objects."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from convolva.tasks.decoder import Result
from convolva.tasks.drawing import Marker
from convolva.tasks.spatial.boxes import CORNERS, Corners

CROWD = 20  # objects, beyond which their names would hide them


@dataclass(frozen=True)
class DetectedObject:
    label: str
    score: float
    box: Corners

    def cells(self) -> dict[str, str | float]:
        return {"label": self.label, "score": self.score, **dict(zip(CORNERS, self.box, strict=True))}


@dataclass(frozen=True)
class Detection(Result):
    """The objects in an image, best first."""

    objects: tuple[DetectedObject, ...]

    def counts(self) -> dict[str, int]:
        return dict(sorted(Counter(found.label for found in self.objects).items()))

    def describe(self) -> str:
        return ", ".join(f"{count} {label}" for label, count in self.counts().items()) or "nothing"

    def rows(self) -> list[dict[str, str | float]]:
        """An image without objects keeps one empty row, so that a count can find it."""
        return [found.cells() for found in self.objects] or [{}]

    def mark(self, pen: Marker) -> None:
        crowded = len(self.objects) > CROWD
        for found in reversed(self.objects):
            pen.box(found.box, found.label, found.score, named=not crowded)
        if crowded:
            pen.tally({label: f"{count:,}" for label, count in self.counts().items()})
