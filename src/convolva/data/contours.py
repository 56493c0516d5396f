"""From pixels to polygons that can be edited. Small ones fill the very same pixels, and large ones nearly."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from convolva.data.regions import Region

# Pixels, along a row or a column. Up to a half would leave every centre on its side, but pycocotools rounds to fifths.
_EXACT = 0.3
# Of the area over the perimeter. Following each step of a large outline would take hundreds of vertices.
_SLACK = 0.05
_MOST_SLACK = 2  # pixels
_STEPS = np.array([(1, 0), (0, 1), (-1, 0), (0, -1)])  # east, south, west and north: each is a right turn from the last
_CORNERS = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])  # of a pixel, where its side that runs each way starts


def polygon_of(region: Region) -> np.ndarray:
    """Vertices (x, y). Holes and further parts are joined on by seams of no width, for formats that have neither."""
    rings = list(_rings(region.bitmap()))
    slack = min(_SLACK * region.area / sum(map(len, rings)), _MOST_SLACK)
    polygon, *others = (_simplified(ring, slack) for ring in rings)
    for ring in others:
        nearest = np.abs(polygon - ring[0]).sum(1).argmin()
        polygon = np.concatenate([polygon[: nearest + 1], ring, ring[:1], polygon[nearest:]])
    return polygon + region.box[:2]


def _rings(bitmap: np.ndarray) -> Iterator[np.ndarray]:
    """The middles of the pixels' outer sides, in order around each part and each hole."""
    padded, sides = np.pad(bitmap, 1), dict[tuple[int, int, int], None]()
    outside = ~padded[:-2, 1:-1], ~padded[1:-1, 2:], ~padded[2:, 1:-1], ~padded[1:-1, :-2]
    for way, beyond in enumerate(outside):
        starts = np.argwhere(bitmap & beyond)[:, ::-1] + _CORNERS[way]
        sides |= dict.fromkeys((x, y, way) for x, y in starts.tolist())
    steps, left = _STEPS.tolist(), set(sides)
    for side in sides:
        ring = []
        while side in left:
            left.remove(side)
            ring.append(side)
            x, y, way = side
            # Turning left first keeps pixels that meet at a corner in one ring.
            ahead = ((x + steps[way][0], y + steps[way][1], (way + turn) % 4) for turn in (-1, 0, 1))
            side = next(one for one in ahead if one in sides)
        if ring:
            walked = np.array(ring)
            yield walked[:, :2] + _STEPS[walked[:, 2]] / 2


def _simplified(ring: np.ndarray, slack: float) -> np.ndarray:
    """Ramer-Douglas-Peucker. Without a `slack` of a whole pixel, each pixel's centre stays on its side."""
    points = np.concatenate([ring, ring[:1]])
    upright = points[:, 0] % 1 == 0  # it is on a pixel's left or right side
    kept = np.zeros(len(points), bool)
    kept[[0, -1, *points.argmin(0), *points.argmax(0)]] = True  # so the box stays
    spans = list(pairwise(np.flatnonzero(kept).tolist()))
    while spans:
        first, last = spans.pop()
        (across, down), offsets = points[last] - points[first], points[first + 1 : last] - points[first]
        distances = np.abs(offsets[:, 0] * down - offsets[:, 1] * across)
        exact = _EXACT * np.where(upright[first + 1 : last], abs(down), abs(across))
        if (distances >= (exact if slack < 1 else slack * np.hypot(across, down))).any():
            kept[middle := first + 1 + int(distances.argmax())] = True
            spans += [(first, middle), (middle, last)]
    return points[kept][:-1]
