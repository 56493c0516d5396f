"""A model's answer in the terms of a label file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from convolva.data.records import Keypoint
from convolva.data.regions import Region


@dataclass(frozen=True, slots=True)
class Annotation:
    """One object, or without a box one class of the image as a whole."""

    label: str
    score: float | None  # a region of one class has none
    box: Sequence[float] | None = None  # x0, y0, x1, y1
    region: Region | None = None
    points: Mapping[str, Keypoint] = field(default_factory=dict)  # by name
    id: int | None = None  # of an object that is tracked

    def point_rows(self, names: Sequence[str]) -> list[tuple[float, float, int]]:
        """The x, y and visibility of each, which in COCO and YOLO is 0 if it has none, 1 if hidden, and otherwise 2."""
        points = map(self.points.get, names)
        return [(point.x, point.y, 1 + point.visible) if point else (0, 0, 0) for point in points]
