"""Arithmetic on bounding boxes `[x0, y0, x1, y1]`, which lie along the last axis of NumPy arrays or of tensors."""

from __future__ import annotations

from types import ModuleType

from convolva.tasks.decoder import Array

Corners = tuple[float, float, float, float]

CORNERS = ("x0", "y0", "x1", "y1")
_TINY = 1e-9


def rounded(box: Array) -> Corners:
    x0, y0, x1, y1 = (round(edge, 2) for edge in box.tolist())
    return x0, y0, x1, y1


def centre(box: Corners) -> tuple[float, float]:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def area(boxes: Array) -> Array:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(xp: ModuleType, first: Array, second: Array) -> Array:
    width = xp.minimum(first[..., 2], second[..., 2]) - xp.maximum(first[..., 0], second[..., 0])
    height = xp.minimum(first[..., 3], second[..., 3]) - xp.maximum(first[..., 1], second[..., 1])
    return width * height * ((width > 0) & (height > 0))


def iou(xp: ModuleType, first: Array, second: Array) -> Array:
    """Intersection over union. The leading axes broadcast."""
    shared = intersection(xp, first, second)
    return shared / (area(first) + area(second) - shared + _TINY)


def generalized_iou(xp: ModuleType, first: Array, second: Array) -> Array:
    """IoU less the empty share of the box around both, which still has a gradient when they do not meet."""
    shared = intersection(xp, first, second)
    union = area(first) + area(second) - shared + _TINY
    sides = xp.maximum(first[..., 2:], second[..., 2:]) - xp.minimum(first[..., :2], second[..., :2])
    return shared / union + union / (sides[..., 0] * sides[..., 1] + _TINY) - 1


def around(xp: ModuleType, centres: Array, log_reach: Array, unit: Array) -> Array:
    """Boxes whose left, top, right and bottom edges lie `unit * exp(log_reach)` from their centres."""
    reach = unit * xp.exp(xp.clip(log_reach, None, 8))
    return xp.concatenate([centres - reach[..., :2], centres + reach[..., 2:]], -1)
