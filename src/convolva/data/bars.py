"""The flat bars that padding or letterboxing has put around a picture."""

from __future__ import annotations

import numpy as np

_FLAT = 6  # grey levels, which compression leaves in a bar
_NARROWEST = 1 / 4  # of the side. A thinner strip is a thing on a plain background.
_NOTICEABLE = 1 / 10  # of the side. Registration reaches across thinner bars.


def pictures_in(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of these grey squares have bars, and the picture in each: left, top, right and bottom, from 0 to 1."""
    sideways = images.swapaxes(1, 2)
    left, top, right, bottom = map(_bar, (sideways, images, sideways[:, ::-1], images[:, ::-1]))
    shortest = 1 - np.maximum(left + right, top + bottom)
    barred = (shortest >= _NARROWEST) & (shortest <= 1 - _NOTICEABLE)
    return barred, np.stack([left, top, 1 - right, 1 - bottom], 1)[barred]


def _bar(images: np.ndarray) -> np.ndarray:
    """The share of the rows that are a bar at the top. Unlike a plain background, a bar ends in a straight edge."""
    side = images.shape[1]
    differing = (np.abs(images.astype(np.int16) - images[:, :1, :1]) > _FLAT).mean(2)
    flat = (differing > 0).argmax(1)
    inside = np.minimum(flat + 1, side - 1)  # one row has a part of both
    return np.where((flat > 0) & (differing[np.arange(len(images)), inside] > 1 / 2), inside / side, 0)
