"""Named points, as arrays and as the cells of a table."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np


def extents(points: np.ndarray) -> np.ndarray:
    """For (subjects, names, 2), the diagonal of the box around each subject's points. 0 with fewer than two."""
    sides = np.fmax.reduce(points, 1) - np.fmin.reduce(points, 1)
    return np.nan_to_num(np.linalg.norm(sides, axis=-1))


def point_columns(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{name}_{part}" for name in names for part in ("x", "y", "score"))


def point_cells(points: Mapping[str, Sequence[float]], scores: Mapping[str, float]) -> dict[str, str | float]:
    values = (value for name, point in points.items() for value in (*point, scores[name]))
    return dict(zip(point_columns(points), values, strict=True))
