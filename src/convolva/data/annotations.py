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
