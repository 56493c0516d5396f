"""Which images a model has learned from, so that a score on those same images says so."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from convolva.data.store import Store
    from convolva.report.run_record import RunRecord

UNRECORDED = "unrecorded"  # the kind of the finding of a run that went on from weights with no list of their images

_FREQUENCIES = 16  # each way, so that a perceptual hash has 256 bits
_BITS = _FREQUENCIES**2
# The bits in which a resized or recompressed copy may differ, and how many times nearer it is than the next image.
# Unrelated images differ in about half. At a small input, the hash reaches the frequencies that compression distorts.
_NEAR, _NEAR_IF_SMALL = (28, 3), (40, 2.5)
_SURELY = 3  # standard deviations of the difference between two counts of bits that flip at random
_MIRROR = np.resize(np.array([1, -1], np.float32), _BITS)  # a mirror negates the odd frequencies
_BLOCK = 1 << 22  # values at a time


def digests(store: Store, indices: Sequence[int] | np.ndarray) -> np.ndarray:
    """A short hash of each image as the network saw it."""
    return np.frombuffer(b"".join(hashlib.sha256(store.take([index]).data).digest()[:8] for index in indices), "<u8")


def rows_of(wanted: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Where each of the `wanted` digests is among the `known`, or -1."""
    rows = {digest: row for row, digest in enumerate(known.tolist())}
    return np.array([rows.get(digest, -1) for digest in wanted.tolist()], np.intp)


def has_gaps(record: RunRecord | None) -> bool:
    """Whether the model of this run may have learned from images that its `Seen` lacks."""
    return record is not None and any(finding.kind == UNRECORDED for finding in record.findings)


@dataclass(frozen=True, eq=False)
class Seen:
    digests: np.ndarray
    hashes: np.ndarray | None  # perceptual, as packed bits. A folder of the first release has none.

    @classmethod
    def of(cls, store: Store, indices: np.ndarray) -> Seen:
        return cls(digests(store, indices), np.packbits(_signs(store, indices) > 0, axis=1))

    @classmethod
    def from_bytes(cls, exact: bytes, perceptual: bytes) -> Seen:
        rows = np.frombuffer(perceptual, np.uint8, len(perceptual) // (_BITS // 8) * (_BITS // 8))
        return cls(np.frombuffer(exact, "<u8", len(exact) // 8), rows.reshape(-1, _BITS // 8) if len(rows) else None)

    def to_bytes(self) -> tuple[bytes, bytes]:
        return self.digests.tobytes(), b"" if self.hashes is None else self.hashes.tobytes()

    def among(self, store: Store, indices: np.ndarray, exact: np.ndarray) -> np.ndarray:
        """Which of these images it has learned from, or from a resized, recompressed or mirrored copy of.

        `exact` is their `digests`.
        """
        found = np.isin(exact, self.digests)
        if self.hashes is None or found.all():
            return found
        known = np.unpackbits(np.unique(self.hashes, axis=0), axis=1).astype(np.float32) * 2 - 1
        rows = np.flatnonzero(~found)
        signs = _signs(store, indices[rows])
        bits, times = _NEAR_IF_SMALL if max(store.resize.shape[:2]) <= 2 * _FREQUENCIES else _NEAR
        for view in (signs, signs * _MIRROR):
            distances, nearest = _nearest(view, known)
            close = np.flatnonzero(distances <= bits)
            # Where all the images are alike, as from a fixed camera, a copy is much nearer than another frame is.
            usual, _ = _nearest(known[nearest[close]], known, skip=1)
            own = distances[close]
            # Shots of identical parts differ in so few bits that one is often several times nearer by chance.
            found[rows[close[(times * own < usual) & (usual - own > _SURELY * np.sqrt(usual + own))]]] = True
        return found


def _signs(store: Store, indices: np.ndarray) -> np.ndarray:
    """Of the lowest cosine frequencies of each image's brightness."""
    height, width, _ = store.resize.shape
    down, across = (
        np.cos(np.pi * np.outer(np.arange(_FREQUENCIES), (np.arange(side) + 0.5) / side)).astype(np.float32)
        for side in (height, width)
    )
    signs, step = np.empty((len(indices), _BITS), np.float32), max(_BLOCK // (8 * height * width), 1)
    for start in range(0, len(indices), step):
        pixels = store.take(indices[start : start + step])
        rows = (down @ pixels.reshape(len(pixels), height, -1)).reshape(len(pixels), _FREQUENCIES, width, -1)
        signs[start : start + step] = np.where(rows.sum(3) @ across.T > 0, 1, -1).reshape(len(pixels), -1)
    return signs


def _nearest(signs: np.ndarray, known: np.ndarray, skip: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The Hamming distance to the nearest of `known`, after the `skip` nearest, and its place."""
    distances, places = np.full(len(signs), _BITS / 2), np.zeros(len(signs), np.intp)
    step = max(_BLOCK // len(known), 16)
    for start in range(0, len(signs) if len(known) > skip else 0, step):
        agreement = signs[start : start + step] @ known.T
        rows = np.arange(len(agreement))
        for _ in range(skip):
            agreement[rows, agreement.argmax(1)] = -_BITS
        best = places[start : start + step] = agreement.argmax(1)
        distances[start : start + step] = (_BITS - agreement[rows, best]) / 2
    return distances, places
