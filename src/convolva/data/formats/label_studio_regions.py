"""The shapes and keypoints of Label Studio."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from convolva.data.formats import shapes
from convolva.data.formats.drawn import Drawn, name_of
from convolva.data.records import Box, Instance, Keypoint
from convolva.data.regions import Region

_NUMBERS = "x", "y", "width", "height", "rotation", "radiusX", "radiusY"
_GEOMETRY = *_NUMBERS, "points", "rle"

Json = dict[str, Any]


def is_region(value: Any) -> bool:
    return isinstance(value, dict) and ({"x", "y"} <= value.keys() or "points" in value or "rle" in value)


def add_regions(one: Drawn, values: Sequence[Json]) -> None:
    """A region comes once for each control that describes it, and only one of those has its label."""
    regions: dict[str, Json] = {}
    for value in values:
        key = repr([_is_point(value) and value.get("id"), *map(value.get, _GEOMETRY)])  # two points may coincide
        regions[key] = value | regions.get(key, {})
    for region in regions.values():
        region |= {key: float(region[key]) for key in _NUMBERS if region.get(key) is not None}
        one.size = width, height = float(region["original_width"]), float(region["original_height"])
        own = [some for key, some in region.items() if key.endswith("labels") and some]
        labels = own[0] if own else region.get("choices") or ["object"]
        for label in map(name_of, labels):
            if _is_point(region):
                point = Keypoint(label, region["x"] * width / 100, region["y"] * height / 100)
                one.points.append((region.get("parentID"), point))
            elif shape := _shape(label, region, width / 100, height / 100):
                one.shapes.append((region.get("id"), shape))


def _is_point(region: Json) -> bool:
    return "x" in region and not region.keys() & {"height", "radiusX"}


def _shape(label: str, region: Json, across: float, down: float) -> Instance | None:
    """`across` and `down` are the pixels in one per cent. A rectangle turns about its first corner."""
    if "rle" in region:
        return shapes.painted(
            label, _painted(region["rle"], int(region["original_width"]), int(region["original_height"]))
        )
    if "points" in region:
        return shapes.polygon(label, [(x * across, y * down) for x, y in region["points"]])
    x, y, degrees = region["x"] * across, region["y"] * down, region.get("rotation") or 0
    if "radiusX" in region:  # x and y are its centre, as its editor draws it, although the manual says a corner
        return shapes.ellipse(label, x, y, region["radiusX"] * across, region["radiusY"] * down, degrees)
    return shapes.rectangle(
        label, Box(x, y, x + region["width"] * across, y + region["height"] * down), degrees, (x, y)
    )


def _painted(rle: Sequence[int], width: int, height: int) -> Region:
    """A brush mask: the RGBA pixels whose alpha is not zero."""
    edges = np.array([edge // 4 for run in _filled_runs(bytes(rle)) for edge in run], np.int64)
    return shapes.brushed(np.diff(edges, prepend=0, append=width * height), 0, 0, width, height)


def _filled_runs(content: bytes) -> Iterator[tuple[int, int]]:
    """Where the values are not zero.

    The bits are a count of values (32), their width (5) and four widths of a length (4 each). Then each run says
    whether it repeats one value (1), which width its length has (2), that length, and its value or values.
    """
    position = 0

    def take(bits: int) -> int:
        nonlocal position
        first, position = position // 8, position + bits
        if position > 8 * len(content):
            raise ValueError("a brush mask ends early")
        return int.from_bytes(content[first : (position + 7) // 8]) >> (-position % 8) & (1 << bits) - 1

    count, value_bits, length_bits = take(32), take(5) + 1, [take(4) + 1 for _ in range(4)]
    at = 0
    while at < count:
        repeats, length = take(1), take(length_bits[take(2)]) + 1
        for step in [length] if repeats else [1] * length:
            if take(value_bits):
                yield at, at + step
            at += step
