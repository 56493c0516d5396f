"""Which images show one subject, though no warp brings one onto the other: told by a pretrained network's features.

Distances between features have no scale of their own. So a pair must be far nearer than either image is to the others
of its class, which a whole class, however uniform, cannot be.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from convolva.data.duplicates import members_of
from convolva.data.neighbours import nearest, once_each

_CROWD = 8  # neighbours of each image. The last shows how near different subjects come.
_STANDS_OUT = 2.5  # times nearer than that


def find_second_shots(features: np.ndarray, labels: Sequence[tuple[str, ...]], related: np.ndarray) -> np.ndarray:
    """Pairs of rows of `features` (images x width) with equal `labels`, the most similar first.

    Rows with equal `related` are known to belong together. They are not paired, and do not crowd each other.
    """
    points = (features - features.mean(0)).astype(np.float32)
    points /= np.sqrt(np.vecdot(points, points))[:, None] + 1e-12
    numbers = {one: number for number, one in enumerate(dict.fromkeys(labels))}
    classes = map(np.array, members_of(np.array([numbers[one] for one in labels])))
    found = [_standing_out(rows, points[rows], related[rows]) for rows in classes]
    pairs, distances = map(np.concatenate, zip(*found, strict=True))
    return pairs[once_each(pairs, distances)]


def _standing_out(rows: np.ndarray, points: np.ndarray, related: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairs among the `rows` of one class, and their cosine distances. Of a small class, the crowd is half."""
    count = np.clip(len(np.unique(related)) // 2, 1, _CROWD)
    others, _, cosines = nearest(points[:, None], count, np.ones(len(rows), bool), related)
    distances = np.maximum(1 - cosines, 0)
    first, rank = np.nonzero(_STANDS_OUT * distances < np.minimum(distances[:, -1:], distances[others, -1]))
    return rows[np.stack([first, others[first, rank]], 1)], distances[first, rank]
