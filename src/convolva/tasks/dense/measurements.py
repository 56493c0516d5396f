"""The size, shape and brightness of a region, defined as scikit-image's `regionprops` defines them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

import numpy as np

from convolva.data.regions import Region
from convolva.errors import InputError

_CHANNELS = "mean_red", "mean_green", "mean_blue"
COLUMNS = (
    *("area", "perimeter", "centroid_x", "centroid_y", "major_axis", "minor_axis", "unit"),
    *("mean_intensity", *_CHANNELS),
)


@dataclass(frozen=True)
class PixelSize:
    """The side of a pixel of the original image."""

    length: float = 1
    unit: str = "px"

    @classmethod
    def of(cls, text: str) -> PixelSize:
        """From `0.05mm`, `0,65 µm` or `2e-3 in/px`."""
        found = re.fullmatch(r"\s*(\d*[.,]?\d+(?:e-?\d+)?)\s*([^\W\d_]+)(?:\s*/\s*(?:px|pixel))?\s*", text)
        if not found or not 0 < (length := float(found[1].replace(",", "."))) < math.inf:
            raise InputError(
                f"--pixel-size {text}: give the side of one pixel with its unit, such as 0.05mm or 0.65um."
            )
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", found[1]):
            raise InputError(
                f"--pixel-size {text}: its comma may or may not be a decimal point. Write a point, or none."
            )
        if found[2].lower() in ("dpi", "ppi", "px", "x"):
            raise InputError(
                f"--pixel-size {text}: give the side of one pixel as a length. At 600 dpi it is 0.04233mm."
            )
        return cls(length, found[2])


def measurements(region: Region, size: PixelSize, values: np.ndarray | None = None) -> dict[str, str | float]:
    """By `COLUMNS`. `values` is the image, height x width x 1 or 3."""
    (left, top, right, bottom), bitmap = region.box, region.bitmap()
    centre, spreads = _moments(region)
    minor, major = 4 * np.sqrt(np.linalg.eigvalsh(spreads).clip(0))  # of the ellipse with the same second moments
    lengths = (size.length * float(one) for one in (perimeter(bitmap), *centre, major, minor))
    cells: dict[str, str | float] = dict(
        zip(COLUMNS, [region.area * size.length**2, *lengths, size.unit], strict=False)
    )
    if values is not None:
        inside = values[top:bottom, left:right][bitmap]
        inside = inside[np.isfinite(inside).all(1)] if inside.dtype.kind == "f" else inside
        means = inside.mean(0, np.float64).tolist() if len(inside) else [math.nan]
        cells |= {
            "mean_intensity": sum(means) / len(means),
            **dict(zip(_CHANNELS, means * (len(means) > 1), strict=False)),
        }
    return cells


def perimeter(bitmap: np.ndarray) -> float:
    """By Crofton's formula, from how often lines in four directions cross the outline.

    Counting the edges of pixels would make a circle 27% too long.
    """
    padded = np.zeros((len(bitmap) + 2, bitmap.shape[1] + 2), bool)
    padded[1:-1, 1:-1] = bitmap
    straight = np.count_nonzero(padded[1:] != padded[:-1]) + np.count_nonzero(padded[:, 1:] != padded[:, :-1])
    slanted = sum(np.count_nonzero(one[1:, 1:] != one[:-1, :-1]) for one in (padded, padded[::-1]))
    return math.pi / 8 * float(straight + slanted / math.sqrt(2))


def _moments(region: Region) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the covariance of the centres of its pixels, (x, y), from its runs."""
    columns, tops, bottoms = region.runs.T.astype(np.float64)
    lengths, middles = bottoms - tops, np.stack([columns + 0.5, (tops + bottoms) / 2])
    shares = lengths / lengths.sum()
    apart = middles - (centre := middles @ shares)[:, None]
    return centre, apart * shares @ apart.T + np.diag([0, shares @ (lengths**2 - 1) / 12])
