"""The answer of a task that finds any number of objects."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from convolva.data.annotations import Annotation
from convolva.tasks.decoder import Result
from convolva.tasks.drawing import Marker
from convolva.tasks.spatial.boxes import CORNERS, Corners, centre

CROWD = 20  # objects, beyond which their names would hide them


@dataclass(frozen=True)
class DetectedObject:
    label: str
    score: float
    box: Corners
    id: int | None = field(default=None, kw_only=True)  # the same in every frame of a video that is tracked, from 1

    def cells(self) -> dict[str, str | float]:
        cells: dict[str, str | float] = {"label": self.label, "score": self.score}
        return cells | dict(zip(CORNERS, self.box, strict=True)) | ({"id": self.id} if self.id else {})

    def annotation(self) -> Annotation:
        return Annotation(self.label, self.score, self.box, id=self.id)

    def outline(self) -> Sequence[Sequence[float]]:
        """Points by which its shape is compared with another's."""
        return self.box[:2], self.box[2:]


@dataclass(frozen=True)
class Detection(Result):
    """The objects in an image, best first."""

    objects: tuple[DetectedObject, ...]

    def having(self, objects: Sequence[DetectedObject]) -> Self:
        return replace(self, objects=tuple(objects))

    def certainty(self) -> float:
        return min((found.score for found in self.objects), default=1.0)

    def places(self) -> dict[str | int, tuple[float, float]]:
        return {found.id: centre(found.box) for found in self.objects if found.id}

    def counts(self) -> dict[str, int]:
        return dict(sorted(Counter(found.label for found in self.objects).items()))

    def annotations(self) -> list[Annotation]:
        return [found.annotation() for found in self.objects]

    def describe(self) -> str:
        return ", ".join(f"{count} {label}" for label, count in self.counts().items()) or "nothing"

    def rows(self) -> list[dict[str, str | float]]:
        """An image without objects keeps one empty row, so that a count can find it."""
        return [found.cells() for found in self.objects] or [{}]

    def mark(self, pen: Marker) -> None:
        crowded = len(self.objects) > CROWD
        for found in reversed(self.objects):
            pen.box(found.box, found.label, found.score, named=not crowded, number=found.id)
        if crowded:
            pen.tally({label: f"{count:,}" for label, count in self.counts().items()})
