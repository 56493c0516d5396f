"""Which images are duplicates of each other: the same, resized, recompressed or mirrored.

Three sieves, each finer and dearer than the last:

1. A search for the nearest thumbnails, in windows along a sorted order, so that no all-pairs matrix exists.
2. The thumbnails of each such pair, cell by cell.
3. The few pairs left are read again, and compared closely.

Two images are duplicates only if compression and resampling explain their difference *everywhere*. An average
would not do: two video frames agree but for the mouse that moved.

A checkpoint of format 1 does not store its split, which is drawn again from these answers. So they must not change.
Edited duplicates are found on top of them, in `edits.py`.
"""

from __future__ import annotations

import filecmp
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from PIL import Image

from convolva.data.images import Decoded, UnreadableImage
from convolva.data.resize import Resize
from convolva.host.threads import in_threads

THUMBNAIL = (16, 16, 3)

_RADIUS = 4.0  # root-mean-square grey levels between the thumbnails of duplicates, halved once more in size
_DIMENSIONS = 48
_BLOCK, _WINDOW = 256, 8192  # each block of the sorted order is compared with this many after its start
_NEAREST = 6
_THUMBNAIL_SLACK = 2.0  # grey levels: thumbnails come from reduced decodes, and this sieve must lose no duplicate
_CLOSE_UP = 256  # the longest side of the last comparison
_ONCE_A_JPEG = 12.0  # the coarseness that a lossless file may hide,
TINY = 64  # unless it is as small as digits are, where a pixel or two tell images apart
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True, slots=True, eq=False)
class Fingerprints:
    """What decoding noted about each image."""

    sources: tuple[Path | np.ndarray, ...]
    thumbnails: np.ndarray  # unused for arrays, which nobody has recompressed
    sizes: np.ndarray  # width and height of the original
    coarseness: np.ndarray
    resize: Resize

    def decoded(self, index: int, width: int, height: int) -> Decoded:
        """An image once more, with its values mapped as they were the first time, for a look at this size."""
        return self.resize.decode(self.sources[index], needed=lambda _: (width, height))


class Families:
    """Disjoint sets of items, each known by its lowest."""

    def __init__(self, count: int) -> None:
        self._parent = list(range(count))

    def first(self, item: int) -> int:
        parent = self._parent
        while parent[item] != item:
            parent[item] = parent[parent[item]]
            item = parent[item]
        return item

    def join(self, a: int, b: int) -> bool:
        """Returns whether they were apart."""
        low, high = sorted((self.first(a), self.first(b)))
        self._parent[high] = low
        return low != high

    def firsts(self) -> np.ndarray:
        return np.array([self.first(item) for item in range(len(self._parent))], np.intp)


def thumbnail(image: Image.Image) -> np.ndarray:
    """Height x width x 1 or 3."""
    return np.atleast_3d(np.asarray(image.resize(THUMBNAIL[:2], Image.Resampling.BILINEAR)))


def find_duplicates(prints: Fingerprints) -> np.ndarray:
    """For each image, the index of the first image that it is a duplicate of, or its own."""
    count = len(prints.sources)
    identical = list(_identical(prints))
    distinct = joined(count, identical) == np.arange(count)
    files = np.flatnonzero(distinct & [isinstance(source, Path) for source in prints.sources])
    if len(files) < 2:
        return joined(count, identical)
    suspects = [
        suspect for pairs in _neighbours(prints.thumbnails[files]) for suspect in _look_alike(prints, files[pairs])
    ]
    close_up = lru_cache(512)(partial(_close_up, prints))
    verdicts = in_threads(lambda suspect: _confirmed(prints, close_up, *suspect), suspects)
    near = [(a, b) for (a, b, _), confirmed in zip(suspects, verdicts, strict=True) if confirmed]
    return joined(count, identical + near)


def joined(count: int, pairs: Iterable[tuple[int, int]]) -> np.ndarray:
    """For each of `count` items, the lowest item that a chain of pairs joins it to."""
    families = Families(count)
    for a, b in pairs:
        families.join(a, b)
    return families.firsts()


def members_of(together: np.ndarray, chosen: np.ndarray | None = None) -> list[list[int]]:
    """The indices that share each value of `together`, among the chosen ones."""
    indices = np.arange(len(together)) if chosen is None else np.flatnonzero(chosen)
    members = defaultdict(list)
    for index, value in zip(indices.tolist(), together[indices].tolist(), strict=True):
        members[value].append(index)
    return list(members.values())


def _identical(prints: Fingerprints) -> Iterator[tuple[int, int]]:
    """Equal files, and equal or mirrored arrays. Taken out first, a thousand of them cannot crowd the search."""
    first: dict[int, int] = {}
    for index, source in enumerate(prints.sources):
        if isinstance(source, Path):
            other = first.setdefault(hash(prints.thumbnails[index].tobytes()), index)
            twin = prints.sources[other]
            if other != index and isinstance(twin, Path) and filecmp.cmp(source, twin, shallow=False):
                yield other, index
        else:
            other = first.setdefault(hash(min(source.tobytes(), source[:, ::-1].tobytes())), index)
            if other != index:
                yield other, index


def _neighbours(thumbnails: np.ndarray) -> Iterator[np.ndarray]:
    """Arrays of the pairs whose thumbnails are near, whether mirrored or not."""
    points = _descriptors(thumbnails)
    order = np.argsort(points[:, 0], kind="stable")
    points = points[order]
    first_axis, halves = points[:, 0].copy(), np.square(points).sum(1) / 2
    for start in range(0, len(points), _BLOCK):
        block = points[start : start + _BLOCK]
        end = min(start + _WINDOW, int(np.searchsorted(first_axis, block[-1, 0] + _RADIUS, "right")))
        distances = halves[start:end] - block @ points[start:end].T + halves[start : start + len(block), None]
        distances[np.tril_indices(len(block))] = np.inf
        near = distances < _RADIUS**2 / 2
        for row in np.flatnonzero(near.sum(1) > _NEAREST):
            near[row, np.argpartition(distances[row], _NEAREST)[_NEAREST:]] = False
        yield order[start + np.argwhere(near)]


def _descriptors(thumbnails: np.ndarray) -> np.ndarray:
    """A point for each thumbnail, the same for its mirror image, and never further from another than the pixels are.

    Its axes are principal components, so that sorting by the first spreads the points as widely as possible.
    """
    rows = thumbnails[:, ::2].astype(np.uint16) + thumbnails[:, 1::2]
    small = (rows[:, :, ::2] + rows[:, :, 1::2]) / np.float32(4)
    left, right = small[:, :, :4], small[:, :, :3:-1]
    points = np.concatenate([left + right, np.abs(left - right)], axis=2).reshape(len(small), -1)
    points -= points.mean(0)
    points /= np.sqrt(2 * points.shape[1], dtype=np.float32)
    some = points[:: 1 + len(points) // 2048]
    axes = np.linalg.eigh(some.T @ some).eigenvectors
    return points @ axes[:, : -_DIMENSIONS - 1 : -1]


def _look_alike(prints: Fingerprints, pairs: np.ndarray) -> Iterator[tuple[int, int, bool]]:
    """The pairs whose thumbnails agree, and whether one has to be mirrored for it."""
    a, b = (prints.thumbnails[side].astype(np.float32) for side in pairs.T)
    colour_slack = 9 + 0.75 * prints.coarseness[pairs].max(1)[:, None, None, None]
    for mirrored in (False, True):
        other = b[:, :, ::-1] if mirrored else b
        excess = _excess(prints, pairs, a @ LUMA, other @ LUMA)
        tint = np.abs((a - other) - ((a - other) @ LUMA)[..., None])
        alike = (excess <= _THUMBNAIL_SLACK) & (tint <= colour_slack).all((1, 2, 3))
        yield from ((first, second, mirrored) for first, second in pairs[alike].tolist())


def _confirmed(
    prints: Fingerprints, close_up: Callable[[int, int, int], Image.Image], a: int, b: int, mirrored: bool
) -> bool:
    smaller = prints.sizes[[a, b]].min(0)
    width, height = np.clip(smaller // 2, np.minimum(smaller, THUMBNAIL[0]), _CLOSE_UP).tolist()
    try:
        first, second = (close_up(index, width, height) for index in (a, b))
    except UnreadableImage:
        return False
    second = second.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else second
    # Small cells show a small change, and large ones, in which noise averages out, show a faint one.
    for factor in (4, 1) if min(width, height) >= 2 * THUMBNAIL[0] else (1,):
        size = width // factor, height // factor
        cells = (np.asarray(one.resize(size, Image.Resampling.BILINEAR), np.float32)[None] for one in (first, second))
        if _excess(prints, np.array([[a, b]]), *cells) > 0:
            return False
    return True


def _close_up(prints: Fingerprints, index: int, width: int, height: int) -> Image.Image:
    return prints.decoded(index, width, height).resized(width, height).convert("L")


def _excess(prints: Fingerprints, pairs: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For each pair of grey images, by how much their worst cell differs beyond what copying does."""
    sizes = prints.sizes[pairs]
    cell = np.maximum(1, (sizes.min(1) / (a.shape[2], a.shape[1])).min(1))  # in pixels of the smaller original
    resized = (sizes[:, 0] != sizes[:, 1]).any(1)
    # Compression adds noise that averages out over a cell. Resampling moves edges by a part of a pixel.
    coarseness = prints.coarseness[pairs].max(1)
    ringing = 1.6 * np.maximum(coarseness, _ONCE_A_JPEG * (sizes.min((1, 2)) > TINY))
    noise = 2 + 3 * resized + coarseness / 10 + ringing / np.maximum(cell, cell**2 / 2)
    drift = np.where(resized, 0.04 + 0.9 / cell, 0.02)
    allowed = noise[:, None, None] + drift[:, None, None] * np.maximum(contrast(a), contrast(b))
    return (np.abs(a - b) - allowed).max((1, 2), initial=-np.inf)


def contrast(images: np.ndarray) -> np.ndarray:
    """The range of values in the 3 x 3 cells around each cell."""
    high = low = np.pad(images, ((0, 0), (1, 1), (1, 1)), mode="edge")
    for _ in ("rows", "columns"):
        high = np.maximum(np.maximum(high[:, :-2], high[:, 1:-1]), high[:, 2:]).swapaxes(1, 2)
        low = np.minimum(np.minimum(low[:, :-2], low[:, 1:-1]), low[:, 2:]).swapaxes(1, 2)
    return high - low
