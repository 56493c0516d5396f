"""From the head's two outputs to one map of pixels."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType

from convolva.tasks.decoder import Array


def pixels_of(xp: ModuleType, maps: Sequence[Array]) -> Array:
    """(images, channels, height, width). The second map has a channel for each pixel of a cell (`pixel_shuffle`)."""
    smooth, detail = maps
    (_, channels, height, width), (rows, columns) = smooth.shape, detail.shape[2:]
    parts = detail.reshape(-1, channels, height // rows, width // columns, rows, columns)
    return smooth + xp.moveaxis(parts, (2, 3), (3, 5)).reshape(-1, channels, height, width)
