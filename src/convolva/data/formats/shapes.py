"""The shapes that labelling tools draw, as instances. Angles are degrees, clockwise on the screen."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from convolva.data.records import Box, Instance, Mask
from convolva.data.regions import Region
from convolva.data.sources import MAX_PIXELS

_FARTHEST = 1e9  # pixels
_ELLIPSE_VERTICES = 32


def polygon(label: str, vertices: Iterable[Sequence[float]]) -> Instance:
    array = np.array([(float(x), float(y)) for x, y in vertices])
    if not array.size or not (abs(array) < _FARTHEST).all():
        raise ValueError("a shape has no points, or some that are not numbers")
    mask = Mask((array,))
    return Instance(label, mask.box, mask=mask)


def rectangle(label: str, box: Box, degrees: float = 0, pivot: tuple[float, float] | None = None) -> Instance:
    """Turned about its centre, or about the `pivot`. A turned one keeps its corners, and has their upright box."""
    if not degrees % 360:
        return Instance(label, box)
    x0, y0, x1, y1 = box
    corners = np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])
    return polygon(label, _turned(corners, degrees, pivot or ((x0 + x1) / 2, (y0 + y1) / 2)))


def ellipse(label: str, x: float, y: float, across: float, down: float, degrees: float = 0) -> Instance:
    """From its centre and its two radii."""
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTICES, endpoint=False)
    rim = np.stack([x + across * np.cos(angles), y + down * np.sin(angles)], 1)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    reach, rise = math.hypot(across * cos, down * sin), math.hypot(across * sin, down * cos)
    box = Box(x - reach, y - rise, x + reach, y + rise)
    return Instance(label, box, mask=polygon(label, _turned(rim, degrees, (x, y))).mask)


def line(label: str, vertices: Iterable[Sequence[float]]) -> Instance:
    """It has a box, but no width, and so no pixels."""
    return Instance(label, polygon(label, vertices).box, mask=Mask())


def painted(label: str, region: Region) -> Instance | None:
    """A brush mask, unless it has been rubbed out."""
    return Instance(label, Box(*region.box), mask=Mask.covering(region)) if region else None


def brushed(lengths: Sequence[int] | np.ndarray, left: int, top: int, width: int, height: int) -> Region:
    """From the lengths of the runs along the rows of a box, which are unpainted and painted in turn."""
    if width * height > MAX_PIXELS:
        raise ValueError("a brush mask is larger than any image can be")
    across = Region.of_rle({"size": (width, height), "counts": lengths})  # whose columns are these rows
    y, x, _, _ = across.box
    return Region.of(across.bitmap().T, left + x, top + y)


def _turned(points: np.ndarray, degrees: float, pivot: tuple[float, float]) -> list[list[float]]:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return ((points - pivot) @ [[cos, sin], [-sin, cos]] + pivot).round(9).tolist()
