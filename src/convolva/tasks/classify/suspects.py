"""Labels that the other images speak against.

A network fits the wrong labels that it is given, so its own predictions hide them. Here each image is scored by a
ridge regression on the features of all the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from convolva.tasks.classify.labels import label_matrix
from convolva.tasks.classify.ridge import Ridge, blocks
from convolva.tasks.evaluation import Mistake

if TYPE_CHECKING:
    from convolva.data.records import Sample

RIDGE = 1.5  # times the mean squared length of a feature vector
FEWEST = 5  # images with a label, below which the others cannot speak for it
SURE = 0.75  # for one label among several: how far the others' verdict must lie from the given 0 or 1


def find_suspects(
    features: np.ndarray, samples: Sequence[Sample], names: Sequence[str], multi_label: bool
) -> list[Mistake]:
    """The likeliest wrong label first."""
    given = label_matrix(samples, names)

    def message(row: int, label: int) -> str:
        name = names[label]
        if not multi_label:
            return f"labelled {samples[row].labels[0]}, looks like {name}"
        return f"labelled {name}, and looks unlike it" if given[row, label] else f"looks like {name}, unlabelled"

    found = doubted(features, given, multi_label)
    return [Mistake(samples[row].name, doubt, message(row, label)) for row, label, doubt in found]


def doubted(features: np.ndarray, given: np.ndarray, multi_label: bool) -> list[tuple[int, int, float]]:
    """The row of each suspect in a matrix of labels, the column that it looks like or unlike, and the doubt."""
    if not len(given) or not np.isfinite(features).all():
        return []
    sizes = given.sum(0)
    if multi_label:
        votes = left_out(features, given, np.ones(len(given)))
        against = (votes - given) * np.where(given, -1, 1) * (sizes >= FEWEST)
        doubts = against.max(1) - SURE
    else:
        # Every class weighs the same, or a rare one would be outvoted on each of its images.
        size = sizes[given.argmax(1)]
        votes = left_out(features, given, len(given) / (size * np.count_nonzero(sizes)))
        against = np.where(given, np.finfo(np.float32).min, votes)
        # Only where another class has twice the vote: a close second is a hard image, not a wrong label.
        doubts = (against.max(1) / 2 - votes[given]) * (size >= FEWEST)
    rows = np.argsort(-doubts, kind="stable")[: np.count_nonzero(doubts > 0)]
    return list(zip(rows.tolist(), against[rows].argmax(1).tolist(), doubts[rows].tolist(), strict=True))


def left_out(features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """What a weighted ridge regression predicts for each row, had it been fitted without that row."""
    mean, parts = features.mean(0), blocks(len(features))
    variance = sum(float(np.square(features[rows] - mean).sum()) for rows in parts) / len(features)
    ridge = Ridge(features, targets, weights, RIDGE, mean, variance**0.5 or 1.0)
    return np.concatenate([ridge.left_out(rows) for rows in parts])
