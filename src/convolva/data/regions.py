"""Sets of pixels as runs down the columns, as in COCO's RLE. Their memory grows with the outline, not the area."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

RLE = dict[str, Any]  # COCO's compressed run-length encoding of a mask: its `size` (height, width) and `counts`


@dataclass(frozen=True, slots=True, eq=False)
class Region:
    """Some pixels of an image."""

    runs: np.ndarray  # rows of a column, a top and a bottom, which is past the last pixel. Sorted, and disjoint.

    @classmethod
    def of(cls, bitmap: np.ndarray, left: int = 0, top: int = 0) -> Region:
        """The pixels that are set in a bitmap, whose corner is at `left` and `top`."""
        padded = np.zeros((bitmap.shape[1], bitmap.shape[0] + 2), bool)
        padded[:, 1:-1] = bitmap.T
        columns, rows = np.nonzero(padded[:, 1:] != padded[:, :-1])
        return cls(_runs(columns[::2] + left, rows[::2] + top, rows[1::2] + top))

    @classmethod
    def of_rle(cls, rle: Mapping[str, Any]) -> Region:
        """Compressed or not. pycocotools would decode it to a whole image, for each of thousands of objects."""
        (height, width), counts = map(int, rle["size"]), rle["counts"]
        lengths = _decompressed(counts) if isinstance(counts, str | bytes) else np.array(counts, np.int64)
        if min(height, width) < 1 or lengths.min(initial=0) < 0 or lengths.sum() != height * width:
            raise ValueError("the counts of a run-length mask do not add up to its size")
        ends = lengths.cumsum()
        starts, stops = (edges[lengths[1::2] > 0] for edges in (ends[:-1:2], ends[1::2]))
        spans = (stops - 1) // height - starts // height + 1  # a run may go on into the next columns
        run = np.repeat(np.arange(len(starts)), spans)
        columns = starts[run] // height + np.arange(len(run)) - (spans.cumsum() - spans)[run]
        return cls(_runs(columns, *((edges[run] - columns * height).clip(0, height) for edges in (starts, stops))))

    @classmethod
    def of_polygons(cls, polygons: Iterable[np.ndarray], width: int, height: int) -> Region:
        """As pycocotools fills them, within an image of this size."""
        from pycocotools import mask

        reach = 2 * max(width, height)  # it walks the whole outline, however far outside that goes
        flat = [one.clip(-reach, reach).ravel().tolist() for one in polygons if len(one) > 2]
        return cls.of_rle(mask.merge(mask.frPyObjects(flat, height, width))) if flat else NOWHERE

    @classmethod
    def union(cls, regions: Iterable[Region]) -> Region:
        if len(parts := [one for one in regions if one]) < 2:
            return parts[0] if parts else NOWHERE
        boxes = np.array([one.box for one in parts])
        (left, top), (right, bottom) = boxes[:, :2].min(0), boxes[:, 2:].max(0)
        canvas = np.zeros((bottom - top, right - left), bool)
        for one in parts:
            one.shifted(-left, -top).paint(canvas, True)
        return cls.of(canvas, left, top)

    def __bool__(self) -> bool:
        return bool(len(self.runs))

    @property
    def area(self) -> int:
        return int((self.runs[:, 2] - self.runs[:, 1]).sum())

    @property
    def box(self) -> tuple[int, int, int, int]:
        """Left, top, right and bottom. The last two are past its pixels."""
        if not self:
            return 0, 0, 0, 0
        columns, tops, bottoms = self.runs.T
        return int(columns[0]), int(tops.min()), int(columns[-1]) + 1, int(bottoms.max())

    def bitmap(self) -> np.ndarray:
        """Of its box."""
        left, top, right, bottom = self.box
        height, size = bottom - top, (bottom - top) * (right - left)
        edges = (self.runs[:, :1].astype(np.int64) - left) * height + self.runs[:, 1:] - top
        lengths = np.diff(np.concatenate([[0], edges.ravel(), [size]]))
        return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(right - left, height).T

    def rle(self, width: int, height: int) -> RLE:
        """In an image of this size."""
        from pycocotools import mask

        edges = (self.runs[:, :1].astype(np.int64) * height + self.runs[:, 1:]).ravel()
        joints = np.flatnonzero(edges[1:] == edges[:-1])  # where a run goes on into the next column
        edges = np.delete(edges, np.concatenate([joints, joints + 1]))
        lengths = np.trim_zeros(np.diff(np.concatenate([[0], edges, [width * height]])), "b")
        compressed = mask.frPyObjects({"size": [height, width], "counts": lengths.tolist()}, height, width)
        return {"size": [height, width], "counts": compressed["counts"].decode()}

    def paint(self, canvas: np.ndarray, value: int) -> None:
        left, top, right, bottom = self.box
        canvas[top:bottom, left:right][self.bitmap()] = value

    def shifted(self, right: int, down: int) -> Region:
        return Region(self.runs + np.array([right, down, down], np.int32))

    def within(self, width: int, height: int) -> Region:
        columns, (tops, bottoms) = self.runs[:, 0], self.runs[:, 1:].clip(0, height).T
        return Region(_runs(columns, tops, bottoms)[(columns >= 0) & (columns < width) & (tops < bottoms)])

    def warped(self, matrix: np.ndarray, width: int, height: int) -> Region:
        """After an affine map, 2 x 3, into an image of this size. Each pixel takes its nearest."""
        if np.array_equal(matrix[:, :2], np.eye(2)) and np.array_equal(matrix[:, 2], matrix[:, 2].round()):
            return self.shifted(*matrix[:, 2].astype(int)).within(width, height)
        (left, top), (right, bottom) = _reach(matrix, self.box, (width, height))
        if not self or right <= left or bottom <= top:
            return NOWHERE
        moved = shifted_map(matrix, self.box[:2], (left, top))
        return Region.of(_nearest(self.bitmap().view(np.uint8), moved, (bottom - top, right - left), 0), left, top)

    def pieces(self) -> list[Region]:
        """Its connected components. Pixels that meet at a corner are connected."""
        from scipy import ndimage

        if not self:
            return []
        numbers, _ = ndimage.label(self.bitmap(), np.ones((3, 3)))
        return [one.shifted(*self.box[:2]) for number, one in LabelImage.of(numbers).regions().items() if number]


def _runs(columns: np.ndarray, tops: np.ndarray, bottoms: np.ndarray) -> np.ndarray:
    return np.stack([columns, tops, bottoms], 1).astype(np.int32)


NOWHERE = Region(np.zeros((0, 3), np.int32))


@dataclass(frozen=True, slots=True, eq=False)
class LabelImage:
    """A whole number for each pixel."""

    width: int
    height: int
    starts: np.ndarray  # of each run, counted down the columns. Every column starts one.
    values: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray) -> LabelImage:
        height, width = array.shape
        changes = np.ones((height, width), bool)
        np.not_equal(array[1:], array[:-1], out=changes[1:])
        starts = np.flatnonzero(changes.T)
        return cls(width, height, starts, array[starts % height, starts // height].astype(np.int64))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts, append=self.width * self.height)

    def with_values(self, values: np.ndarray) -> LabelImage:
        """With another value for each run. Neighbours that are then equal become one."""
        kept = (self.starts % self.height == 0) | (values != np.roll(values, 1))
        return LabelImage(self.width, self.height, self.starts[kept], values[kept])

    def array(self, left: int = 0, right: int | None = None) -> np.ndarray:
        """These columns, or all."""
        right = self.width if right is None else right
        first, last = np.searchsorted(self.starts, (left * self.height, right * self.height))
        lengths = np.diff(self.starts[first:last], append=right * self.height)
        return np.repeat(self.values[first:last].astype(np.int32), lengths).reshape(-1, self.height).T

    def regions(self) -> dict[int, Region]:
        """By value, in order."""
        columns, tops = np.divmod(self.starts, self.height)
        order = np.argsort(self.values, kind="stable")
        values, firsts = np.unique(self.values[order], return_index=True)
        runs = np.split(_runs(columns, tops, tops + self.lengths)[order], firsts[1:])
        return dict(zip(values.tolist(), map(Region, runs), strict=True))

    def warped(self, matrix: np.ndarray, size: tuple[int, int], outside: int) -> np.ndarray:
        """An array of `size` (height, width), after an affine map. Each pixel takes its nearest, so no value is new."""
        (left, top), (right, bottom) = _reach(inverse_map(matrix), (0, 0, *size[::-1]), (self.width, self.height))
        if right <= left or bottom <= top:
            return np.full(size, outside, np.int32)
        # It lies in memory column by column, so its transpose is the one that needs no copy.
        moved = shifted_map(matrix, (left, top), (0, 0))[:, [1, 0, 2]]
        return _nearest(self.array(left, right)[top:bottom].T, moved, size, outside)


def inverse_map(matrices: np.ndarray) -> np.ndarray:
    """Of affine maps (..., 2, 3)."""
    linear = np.linalg.inv(matrices[..., :2])
    return np.concatenate([linear, -linear @ matrices[..., 2:]], -1)


def shifted_map(matrix: np.ndarray, source: Sequence[float], target: Sequence[float]) -> np.ndarray:
    """The same affine map, between parts of the two images that have these corners."""
    return np.column_stack([matrix[:, :2], matrix @ (*source, 1) - target])


def _reach(matrix: np.ndarray, box: Sequence[float], size: tuple[int, int]) -> tuple[list[int], list[int]]:
    """The corners of the pixels that a box is mapped onto, within an image of `size` (width, height)."""
    x0, y0, x1, y1 = box
    corners = matrix @ [[x0, x1, x0, x1], [y0, y0, y1, y1], [1, 1, 1, 1]]
    low, high = (
        edge.clip(0, size).astype(int).tolist() for edge in (np.floor(corners.min(1)), np.ceil(corners.max(1)))
    )
    return low, high


def _nearest(array: np.ndarray, matrix: np.ndarray, size: tuple[int, int], outside: int) -> np.ndarray:
    backward = tuple(inverse_map(matrix).ravel())
    return np.asarray(Image.fromarray(array).transform(size[::-1], Image.Transform.AFFINE, backward, fillcolor=outside))


def _decompressed(text: str | bytes) -> np.ndarray:
    """Each character has five bits of a number, the lowest first, and a sixth that says whether more follow.

    From the fourth on, a number is the difference from the length two before it.
    """
    codes = np.frombuffer(text.encode() if isinstance(text, str) else text, np.uint8).astype(np.int64) - 48
    if not len(codes) or codes[-1] & 32 or codes.min() < 0 or codes.max() > 63:
        raise ValueError("the counts of a run-length mask are damaged")
    lasts = np.flatnonzero(codes & 32 == 0)
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    shifts = 5 * (np.arange(len(codes)) - np.repeat(firsts, lasts - firsts + 1))
    lengths = np.add.reduceat((codes & 31) << shifts, firsts) - ((codes[lasts] & 16) << shifts[lasts] + 1)
    lengths[1::2], lengths[2::2] = lengths[1::2].cumsum(), lengths[2::2].cumsum()
    return lengths
