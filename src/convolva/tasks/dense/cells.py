"""The head gives each cell of its finest map the values of all the pixels in it (sub-pixel convolution)."""

from __future__ import annotations

import math
from types import ModuleType

from convolva.tasks.decoder import Array


def pixels_of(xp: ModuleType, cells: Array, channels: int) -> Array:
    """(images, channels, height, width). It is PyTorch's `pixel_shuffle`."""
    stride, (rows, columns) = math.isqrt(cells.shape[1] // channels), cells.shape[2:]
    parts = xp.moveaxis(cells.reshape(-1, channels, stride, stride, rows, columns), (2, 3), (3, 5))
    return parts.reshape(-1, channels, rows * stride, columns * stride)
