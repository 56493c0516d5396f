"""What every label format is read into."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

Split = Literal["train", "val", "test"]


@dataclass(frozen=True, slots=True)
class Box:
    """An object, in pixels of the upright original picture, whose top-left corner is (0, 0)."""

    label: str
    x0: float
    y0: float
    x1: float
    y1: float
    ignore: bool = False  # a crowd or a `difficult` object: neither taught nor scored


@dataclass(frozen=True, slots=True)
class Point:
    """A landmark, in the same coordinates as a box. An unlabelled landmark has no record."""

    name: str
    x: float
    y: float
    visible: bool = True


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """One picture with its labels."""

    name: str  # how messages and reports refer to it
    image: Path | np.ndarray  # pixels, where a format holds many pictures in one file
    labels: tuple[str, ...] = ()
    boxes: tuple[Box, ...] = ()
    points: tuple[Point, ...] = ()
    split: Split | None = None
    columns: Mapping[str, str] = field(default_factory=dict)  # a table's other cells, to group by


@dataclass(frozen=True, slots=True)
class Finding:
    """Something wrong with the data, and the files that it touches."""

    kind: str
    message: str
    files: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Dataset:
    """Labelled pictures, as one reader found them."""

    source: Path
    format: str
    kind: Literal["labels", "boxes", "points"]
    names: tuple[str, ...]  # classes, or landmarks
    samples: tuple[Sample, ...]
    mirror: tuple[int, ...] = ()  # for each landmark, the one that it becomes in a mirror
    findings: tuple[Finding, ...] = ()
