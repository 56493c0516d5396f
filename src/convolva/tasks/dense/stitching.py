"""From the maps of overlapping tiles to one map without seams, a strip at a time, so that the whole never exists."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from convolva.data.resize import Placement
from convolva.data.tiles import Layout

Strips = Iterable[np.ndarray]  # each (channels, rows, the whole width), from the top down

BLENDING = (
    "Blend the tiles' {} into one map of the resized image, by a weighted mean. The weight of a tile's pixel is "
    "r(x, tile width) * r(y, tile height), where r(i, n) = min(i + 0.5, n - i - 0.5, {}) ** 2."
)

_VALUES = 1 << 21  # in a strip that is resized


def stitched(layout: Layout, tiles: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """A tile counts for less towards its edges, where it lacks context. Each is (channels, height, width)."""
    (height, width), (across, down), remaining = layout.size, layout.placement.inner_size, iter(tiles)
    rows, columns = _weights(layout.tops, height, layout.overlap), _weights(layout.lefts, width, layout.overlap)
    carried: np.ndarray | None = None
    for top, bottom, row in zip(layout.tops, (*layout.tops[1:], down), rows, strict=True):
        band: np.ndarray | None = None
        for left, column, tile in zip(layout.lefts, columns, remaining, strict=False):
            band = np.zeros((len(tile), height, layout.lefts[-1] + width), np.float32) if band is None else band
            band[:, :, left : left + width] += tile * (row[:, None] * column)
        assert band is not None
        if carried is not None:
            band[:, : carried.shape[1]] += carried
        yield band[:, : bottom - top, :across]
        carried = band[:, bottom - top :]


def _weights(starts: tuple[int, ...], side: int, overlap: int) -> list[np.ndarray]:
    """Along one axis, for each tile. They add up to one."""
    places = np.arange(side, dtype=np.float32) + 0.5
    ramp, total = (
        np.minimum(places, places[::-1]).clip(0, max(overlap, 1)) ** 2,
        np.zeros(starts[-1] + side, np.float32),
    )
    for start in starts:
        total[start : start + side] += ramp
    return [ramp / total[start : start + side] for start in starts]


def at_original_size(strips: Strips, placement: Placement) -> Iterator[np.ndarray]:
    """Bilinearly. Scores are resized, and not the classes that they give, so that edges stay smooth."""
    if placement.inner_size == (placement.width, placement.height):
        yield from strips
        return
    above, below, down = neighbours(np.arange(placement.height), placement.height, placement.inner_height)
    left, right, across = neighbours(np.arange(placement.width), placement.width, placement.inner_width)
    done, first, held = 0, 0, None  # rows that have been given; the row that `held` starts with
    for strip in strips:
        held = strip if held is None else np.concatenate([held, strip], 1)
        ready, step = np.searchsorted(below, first + held.shape[1]), 1 + _VALUES // (len(held) * placement.width)
        for start in range(done, ready, step):
            some = slice(start, min(start + step, ready))
            rows = mixed(held[:, above[some] - first], held[:, below[some] - first], down[some, None])
            yield mixed(rows[..., left], rows[..., right], across)
        done, first, held = int(ready), first + held.shape[1] - 1, held[:, -1:]


def neighbours(places: np.ndarray, new: int, old: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For these pixels of an axis that is resized from `old` to `new`: the two nearest, and the second's weight."""
    at = ((places + 0.5) * old / new - 0.5).clip(0, old - 1)
    first = at.astype(np.intp)
    return first, np.minimum(first + 1, old - 1), (at - first).astype(np.float32)


def mixed(first: np.ndarray, second: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return first + (second - first) * weight
