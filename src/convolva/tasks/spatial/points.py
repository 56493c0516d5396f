"""Named points, as arrays and as the cells of a table."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from convolva.data.records import Keypoint
from convolva.tasks.drawing import SURE

# For PCK, a point is correct within this share of the diagonal of the box around its subject's labelled points,
POSE_TOLERANCE = 0.1
# or within this share of the image's diagonal if that is more, because a lone point has no box.
IMAGE_TOLERANCE = 0.01


def extents(points: np.ndarray) -> np.ndarray:
    """For (subjects, names, 2), the diagonal of the box around each subject's points. 0 with fewer than two."""
    sides = np.fmax.reduce(points, 1) - np.fmin.reduce(points, 1)
    return np.nan_to_num(np.linalg.norm(sides, axis=-1))


def point_figures(points: np.ndarray, truth: np.ndarray, sizes: np.ndarray) -> dict[str, np.ndarray]:
    """A value for each point of each subject, NaN where it has no label. `sizes` are those of their images."""
    errors = np.linalg.norm(points - truth, axis=-1)
    tolerance = np.maximum(POSE_TOLERANCE * extents(truth), IMAGE_TOLERANCE * np.linalg.norm(sizes, axis=-1))
    return {"pixel_error": errors, "pck": np.where(np.isnan(errors), np.nan, errors <= tolerance[:, None])}


def point_columns(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{name}_{part}" for name in names for part in ("x", "y", "score"))


def as_keypoints(points: Mapping[str, Sequence[float]], scores: Mapping[str, float]) -> dict[str, Keypoint]:
    """One that scores low is hidden, and keeps its place."""
    return {name: Keypoint(name, x, y, scores[name] >= SURE) for name, (x, y) in points.items()}


def point_cells(points: Mapping[str, Sequence[float]], scores: Mapping[str, float]) -> dict[str, str | float]:
    values = (value for name, point in points.items() for value in (*point, scores[name]))
    return dict(zip(point_columns(points), values, strict=True))
