"""What the labels say of orientation: whether the subject faces every way, and whether it has a mirror image.

Turning or mirroring pictures helps where the result could have been one of the pictures, such as an animal seen from
above. Where it could not, such as a fixed side view, it spends the network on what it will never see.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

FEWEST, MOST = 8, 400  # poses to compare
ALIGNED = 0.5  # the length of the mean heading above which headings cluster
SLACK = 0.01  # of similarity, for a rigid subject whose poses hardly differ


@dataclass(frozen=True)
class Symmetry:
    turns: bool = False
    mirrors: bool = False


def symmetry(points: np.ndarray, mirror: Sequence[int]) -> Symmetry:
    """`points` is (pictures, names, 2), NaN where unlabelled. `mirror` gives each point's twin."""
    poses = points[..., 0] + 1j * points[..., 1]
    poses = poses[np.isfinite(poses).sum(1) >= 2]
    if len(poses) < FEWEST:
        return Symmetry()
    poses = poses[:: -(-len(poses) // MOST)]
    pairs = _similarities(poses, poses)[np.triu_indices(len(poses), 1)]
    pairs = pairs[pairs != 0]
    if not len(pairs):
        return Symmetry()

    # Doubled angles catch a subject that faces left or right, and never up.
    angles = np.angle(pairs)
    turns = bool(max(np.cos(angles).mean(), np.cos(2 * angles).mean()) < ALIGNED**2)
    if all(twin == index for index, twin in enumerate(mirror)):
        return Symmetry(turns)  # with no left and right in the names, a mirror might put any label on the wrong side

    # A mirrored pose is plausible if some real one is as like it as two real ones usually are.
    likeness = np.abs if turns else np.real
    nearest = likeness(_similarities(-poses.conj()[:, list(mirror)], poses)).max(1)
    return Symmetry(turns, bool(np.median(nearest) >= np.median(likeness(pairs)) - SLACK))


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
