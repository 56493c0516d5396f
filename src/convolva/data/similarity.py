"""Which images show one thing from one viewpoint: edited copies, repeated exposures, neighbouring video frames.

1. Each image's coarse layout looks for its nearest, among all the others flipped, turned, zoomed and tilted. One with
   bars takes part twice: whole, and as the picture between them.
2. Each such pair is registered, from coarse to fine, for as long as its textures correlate.
3. The pair must stand out. Under a fixed camera, or among digits, everything correlates, and that flatters no score.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import product
from pathlib import Path

import numpy as np

from convolva.data.alignment import align, directions, fineness, texture, warped, window
from convolva.data.bars import pictures_in
from convolva.data.duplicates import TINY, joined
from convolva.data.miniatures import SIDE
from convolva.data.neighbours import nearest, once_each
from convolva.data.store import Store
from convolva.host.threads import in_threads

_WHOLE = 0.0, 0.0, 1.0, 1.0  # as a part of an image: left, top, right and bottom
_COARSE = 16  # cells a side
_LAYOUT, _DIMENSIONS = 12, 48  # cells a side, and the principal components of them that are kept
# Registration reaches about half as far as these, so crops up to a fifth and rotations up to 15 degrees are covered.
_ZOOM, _TILT = 1.15, np.radians(10)
_CROWD = 8  # neighbours of each image. The last shows how near chance comes.
_LEAST_COSINE = 0.5
_LEVELS = ((_COARSE, 3), (32, 2), (SIDE, 0))  # cells a side, and steps
_PROMISE = (0.7, 0.9, 0.9, 0.93, 0.95)  # the coarse correlation to go on from, for the nearest neighbour and the next
_ALIKE, _ALIKE_IF_TINY = 0.8, 0.99  # correlations
_STANDS_OUT = 4  # times nearer than chance
_FINE = 0.3  # the fineness from which no two things correlate by accident
_MIRROR = np.array([-1, 1, 1], np.float32)  # a factor on the columns of a warp
_RIVALS = 31
_ROUNDS = 4  # of searching on from the matches. Each about halves the pieces that a clip is in.
_CHUNK = 1 << 16  # cells at a time, which stay in the cache


@dataclass(frozen=True, slots=True, eq=False)
class Matches:
    """Pairs of similar images, the most similar first."""

    pairs: np.ndarray  # indices into the store
    parts: np.ndarray  # of both images of each pair, that match
    warps: np.ndarray  # from the first part to the second


def find_similar(store: Store, duplicates: np.ndarray) -> Matches:
    """Of each family of `duplicates`, only the first takes part. Arrays, which have no miniatures, do not."""
    is_file = np.array([isinstance(sample.image, Path) for sample in store.samples])
    files = np.flatnonzero(is_file & (duplicates == np.arange(len(store))))
    if len(files) < 2:
        return Matches(np.zeros((0, 2), np.intp), np.zeros((0, 2, 4)), np.zeros((0, 3, 3), np.float32))
    files, parts = _with_pictures(store, files)
    search = _Search(store, files, parts)
    pairs, warps, correlations = search.matches(*search.neighbours)
    # The matches at hand may hide others: the rest of a video clip, or its frames in another split.
    splits = np.unique([sample.split or "train" for sample in store.samples_at(files)], return_inverse=True)[1]
    latest, wholes = pairs, np.unique(files, return_inverse=True)[1].tolist()  # a picture is kin to its whole image
    for _ in range(_ROUNDS):
        if not len(latest):
            break
        linked = joined(len(files), [*enumerate(wholes), *pairs.tolist()])
        asking = np.isin(linked, linked[latest])
        more = search.matches(*nearest(search.layouts, 1, asking, linked + len(files) * splits))
        latest = more[0][np.not_equal(*linked[more[0].T])]
        pairs, warps, correlations = map(np.concatenate, zip((pairs, warps, correlations), more, strict=True))
    order = once_each(files[pairs], -correlations)
    pairs, parts, warps = files[pairs[order]], parts[pairs[order]], warps[order]
    # Flipped or turned under another label, as arrows are, an image is another example.
    upright = (warps[:, [0, 1], [0, 1]] > 0.5).all(1)
    kept = upright | np.array([set(a.labels) == set(b.labels) for a, b in map(store.samples_at, pairs)], bool)
    return Matches(pairs[kept], parts[kept], warps[kept])


def _with_pictures(store: Store, files: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`files`, and then those with bars once more; and the part of each that is looked at."""
    found = in_threads(lambda some: pictures_in(store.miniatures(some)), _chunks(files, SIDE))
    barred, pictures = map(np.concatenate, zip(*found, strict=True))
    return np.concatenate([files, files[barred]]), np.concatenate([np.tile(_WHOLE, (len(files), 1)), pictures])


class _Search:
    """Its indices are places in `files`."""

    def __init__(self, store: Store, files: np.ndarray, parts: np.ndarray) -> None:
        self._store, self._files, self._parts, everyone = store, files, parts, np.arange(len(files))
        self._cut = (parts != _WHOLE).any(1)
        self._coarse = np.concatenate([*in_threads(partial(self._texture, side=_COARSE), _chunks(everyone, SIDE))])
        self._tiny = store.fingerprints.sizes[files].min(1) <= TINY
        self.layouts = _layouts(self._coarse)
        kin = files if self._cut.any() else None
        self.neighbours = nearest(self.layouts, min(_CROWD, len(files) - 1), np.ones(len(files), bool), kin)
        self._crowd = 1 - self.neighbours[2][:, -1].clip(0)

    def matches(
        self, others: np.ndarray, views: np.ndarray, cosines: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The pairs, warps and correlations of those neighbours that are similar."""
        first, rank = np.nonzero(cosines >= _LEAST_COSINE)
        pairs, distances = np.stack([first, others[first, rank]], 1), 1 - cosines[first, rank]
        warps, promise = _views()[views[first, rank]], np.take(_PROMISE, rank, mode="clip")
        apart, tiny = _STANDS_OUT * distances < self._crowd[pairs].min(1), self._tiny[pairs].any(1)
        tried = once_each(pairs, rank + distances)
        tried = tried[(apart | ~tiny)[tried]]
        pairs, apart, tiny = pairs[tried], apart[tried], tiny[tried]
        warps, correlations = self._registered(pairs, warps[tried], promise[tried])

        # Layouts cannot tell a symmetric thing from its mirror image, so one that nearly matches is tried both ways.
        again = np.flatnonzero((correlations > _ALIKE / 2) & (correlations < _PROMISE[-1]))
        mirrored, better = self._registered(pairs[again], warps[again] * _MIRROR, promise[tried][again])
        won = better > correlations[again]
        warps[again[won]], correlations[again[won]] = mirrored[won], better[won]

        kept = np.flatnonzero(correlations >= np.where(tiny, _ALIKE_IF_TINY, _ALIKE))
        involved, ends = np.unique(pairs[kept], return_inverse=True)
        fine, chance = (figures[ends.reshape(-1, 2)] for figures in self._distinction(involved))
        # Plain images correlate by accident, so those must also be apart from the crowd around them.
        kept = kept[
            (apart[kept] | (fine.min(1) >= _FINE)) & (_STANDS_OUT * (1 - correlations[kept]) < 1 - chance.max(1))
        ]
        return pairs[kept], warps[kept], correlations[kept]

    def _registered(self, pairs: np.ndarray, warps: np.ndarray, promise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Better warps, and the correlations at the finest level. A pair that is given up before it has 0."""
        correlations, going = np.zeros(len(pairs), np.float32), np.arange(len(pairs))

        def register(side: int, steps: int, some: np.ndarray) -> None:
            a, b = (self._coarse[end] if side == _COARSE else self._texture(end, side) for end in pairs[some].T)
            warps[some] = align(a, b, warps[some], steps)
            correlations[some] = np.vecdot(directions(a), directions(warped(b, warps[some], side)))

        for side, steps in _LEVELS:
            list(in_threads(partial(register, side, steps), _chunks(going, side)))
            if side != SIDE:
                going = going[correlations[going] >= (promise[going] if side == _COARSE else _ALIKE)]
                correlations[:] = 0
        return warps, correlations

    def _distinction(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The fineness of each image, and how well it correlates with just any other, if there are enough to tell."""
        fine, chance = np.zeros((2, len(indices)), np.float32)
        for some in _chunks(np.arange(len(indices)), SIDE):
            textures = self._texture(indices[some], SIDE)
            fine[some] = fineness(textures)
            if len(self._files) > _CROWD:
                chance[some] = np.median(directions(textures) @ self._rivals.T, 1)
        return fine, chance

    @cached_property
    def _rivals(self) -> np.ndarray:
        """Images drawn at random, which show what all of them have in common."""
        return directions(self._texture(np.random.default_rng(0).permutation(len(self._files))[:_RIVALS], SIDE))

    def _texture(self, indices: np.ndarray, side: int) -> np.ndarray:
        images = self._store.miniatures(self._files[indices]).astype(np.float32)
        if (cut := self._cut[indices]).any():
            images[cut] = warped(images[cut], _onto(self._parts[indices[cut]]), SIDE)
        return texture(images, side)


def _onto(parts: np.ndarray) -> np.ndarray:
    """The warps from a whole image to these parts of one."""
    warps = np.tile(np.eye(3, dtype=np.float32), (len(parts), 1, 1))
    warps[:, [0, 1], [0, 1]], warps[:, :2, 2] = parts[:, 2:] - parts[:, :2], parts[:, 2:] + parts[:, :2] - 1
    return warps


@cache
def _views() -> np.ndarray:
    """The eight flips and quarter turns, each also zoomed in; the corners; two tilts. The first changes nothing."""
    turns = [np.diag([x, y, 1])[order] for order in ([0, 1, 2], [1, 0, 2]) for x in (1, -1) for y in (1, -1)]
    part, cos, sin = 1 / _ZOOM, np.cos(_TILT), np.sin(_TILT)
    zoomed = [turn * (part, part, 1) for turn in turns]
    corners = [[[part, 0, x], [0, part, y], [0, 0, 1]] for x, y in product((part - 1, 1 - part), repeat=2)]
    tilts = [[[cos, -way, 0], [way, cos, 0], [0, 0, 1]] for way in (sin, -sin)]
    return np.array([*turns, *zoomed, *corners, *tilts], np.float32)


def _layouts(coarse: np.ndarray) -> np.ndarray:
    """A unit vector for each view of each texture. What most of these images share counts for less."""
    cells = np.eye(_COARSE**2, dtype=np.float32).reshape(-1, _COARSE, _COARSE)
    seen = [warped(cells, np.tile(view, (len(cells), 1, 1)), _LAYOUT).reshape(len(cells), -1) for view in _views()]
    viewing, flat = np.stack(seen, 1) * np.sqrt(window(_LAYOUT)), coarse.reshape(len(coarse), -1)
    some = np.tensordot(flat[:: 1 + len(flat) // 256], viewing, 1).reshape(-1, _LAYOUT**2)
    spreads, axes = (part[..., -_DIMENSIONS:] for part in np.linalg.eigh(some.T @ some))
    layouts = np.tensordot(flat, viewing @ (axes / (spreads + spreads.mean() + 1) ** 0.25), 1)
    layouts /= np.sqrt(np.vecdot(layouts, layouts))[..., None] + 1e-6
    return layouts


def _chunks(indices: np.ndarray, side: int) -> Iterator[np.ndarray]:
    step = _CHUNK // side**2
    return (indices[start : start + step] for start in range(0, len(indices), step))
