"""What the labels say of orientation: how far the subject turns, and whether it has a mirror image.

Turning or mirroring images helps where the result could have been one of the images, as with an animal seen from
above. Where it could not, as in a fixed side view, it spends the network on what it will never see.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

FEWEST, MOST = 8, 400  # poses to compare
MOST_POINTS, MOST_LINES = 24, 64  # points between which lines are drawn, and poses in which each is followed
MILD = 10.0  # degrees, which suit any subject
# Limits on the turn between two poses that nine pairs in ten stay within:
UPRIGHT = 45  # below this, the subject has a way up
EVERY_WAY = 135
TILTED, BILATERAL = 30, 0.4  # degrees from upright of a body's axis, and the difference between its two sides
SLACK = 0.02  # of difference in shape, for a rigid subject whose poses hardly differ


@dataclass(frozen=True)
class Symmetry:
    """The fields of the augmentation that the labels vouch for."""

    rotate: float = MILD
    mirror: bool = False
    flip_vertical: bool = False


def symmetry(points: np.ndarray, twins: Sequence[int]) -> Symmetry:
    """`points` is (images, names, 2), NaN where unlabelled. `twins` pairs left and right, and may be empty."""
    poses = points[..., 0] + 1j * points[..., 1]
    poses = poses[np.isfinite(poses).sum(1) >= 2]
    poses = poses[:: math.ceil(len(poses) / MOST) or 1]
    pairs = _similarities(poses, poses)[np.triu_indices(len(poses), 1)]
    pairs = pairs[pairs != 0]
    if len(pairs) < FEWEST * (FEWEST - 1) / 2:
        return Symmetry()

    if twins and _is_seen_from_above(poses, twins):
        return Symmetry(180.0, mirror=True)

    # A turn of the scene turns the line between any two points. Points on separate things move without one.
    spread = min(map(_spread, [pairs, *_line_turns(poses)]))
    rotate = 180.0 if spread > EVERY_WAY else max(MILD, float(round(spread / 2)))
    if not twins:
        return Symmetry(rotate)  # with no left and right in the names, a mirror might put any label on the wrong side

    def plausible(reflected: np.ndarray) -> bool:
        """Whether real poses that face the same way are as like these as two real ones usually are."""
        alike = _similarities(reflected[:, list(twins)], poses)
        nearest = _difference(alike * (np.abs(np.angle(alike, deg=True)) <= max(2 * MILD, rotate / 2))).min(1)
        return bool(np.median(nearest) <= np.median(_difference(pairs)) + SLACK)

    if plausible(-poses.conj()):
        return Symmetry(rotate, mirror=True)
    return Symmetry(rotate, flip_vertical=bool(spread >= UPRIGHT) and plausible(poses.conj()))


def _is_seen_from_above(poses: np.ndarray, twins: Sequence[int]) -> bool:
    """Then the subject can face any way, however still it kept while it was labelled.

    Its left mirrors its right from the front too, but there the axis between them is upright.
    """
    poses = poses[np.isfinite(poses).sum(1) >= 4]
    swapped, unswapped = (np.diag(_similarities(-one.conj(), poses)) for one in (poses[:, list(twins)], poses))
    bilateral = _difference(swapped) < np.minimum(BILATERAL, _difference(unswapped) / 2)
    tilted = np.abs(np.angle(swapped, deg=True)) / 2 > TILTED
    return bool(np.count_nonzero(bilateral & tilted) > len(poses) / 2)


def _spread(turns: np.ndarray) -> float:
    """The degrees that nine in ten of these turns, as complex numbers, stay within."""
    degrees = np.abs(np.angle(turns, deg=True))
    # A subject that faces left or right, and never up, turns little once a half turn counts as none.
    spread, off_axis = np.percentile([degrees, np.minimum(degrees, 180 - degrees)], 90, axis=1)
    return float(off_axis if off_axis < UPRIGHT else spread)


def _line_turns(poses: np.ndarray) -> Iterator[np.ndarray]:
    """For each two points that are often labelled together, how the line between them turns from pose to pose."""
    commonest = np.argsort(-np.isfinite(poses).sum(0), kind="stable")[:MOST_POINTS]
    for first, second in combinations(commonest, 2):
        lines = poses[:, first] - poses[:, second]
        lines = lines[np.abs(lines) > 0]
        if len(lines) >= max(FEWEST, len(poses) / 4):
            lines = lines[:: math.ceil(len(lines) / MOST_LINES)]
            yield np.outer(lines, lines.conj())[np.triu_indices(len(lines), 1)]


def _difference(similarities: np.ndarray) -> np.ndarray:
    """What is left between two poses of size 1 when one has been turned onto the other."""
    return np.sqrt((1 - np.abs(similarities) ** 2).clip(0))


def _similarities(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For every pair of poses, a complex number: its size is how alike their shapes are, its angle the turn between.

    Each pair is centred and scaled on the points that both have. It is 0 where they share fewer than two.
    """
    has_a, has_b = np.isfinite(first).astype(float), np.isfinite(second).astype(float).T
    a, b = np.nan_to_num(first), np.nan_to_num(second).conj().T
    shared = (has_a @ has_b).clip(1)
    sum_a, sum_b = a @ has_b, has_a @ b
    spread_a = np.abs(a) ** 2 @ has_b - np.abs(sum_a) ** 2 / shared
    spread_b = has_a @ np.abs(b) ** 2 - np.abs(sum_b) ** 2 / shared
    norm = np.sqrt((spread_a * spread_b).clip(1e-12))
    return np.where(shared >= 2, (a @ b - sum_a * sum_b / shared) / norm, 0)
