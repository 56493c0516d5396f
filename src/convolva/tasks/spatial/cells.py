"""A map as a list of cells, and a heatmap as a belief about which cell holds something."""

from __future__ import annotations

from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from convolva.tasks.decoder import Array

Size = tuple[int, int]  # height, width


def flatten(xp: ModuleType, feature_map: Array) -> Array:
    """(images, channels, rows, columns) as (images, cells, channels), row by row."""
    _, channels, rows, columns = feature_map.shape
    return xp.swapaxes(feature_map.reshape(-1, channels, rows * columns), 1, 2)


def centres(xp: ModuleType, feature_map: Array, size: Size) -> Array:
    """The x and y of each cell's centre, in pixels of an input of this size."""
    rows, columns = feature_map.shape[-2:]
    x, y = np.meshgrid((np.arange(columns) + 0.5) * size[1] / columns, (np.arange(rows) + 0.5) * size[0] / rows)
    return constant(xp, np.stack([x.ravel(), y.ravel()], -1), feature_map)


def constant(xp: ModuleType, values: ArrayLike, beside: Array) -> Array:
    return xp.asarray(np.asarray(values, np.float32), device=beside.device)


def resized(xp: ModuleType, feature_map: Array, like: Array) -> Array:
    """Bilinearly, to the rows and columns of another map."""
    if feature_map.shape[-2:] == like.shape[-2:]:
        return feature_map
    down, across = (_interpolation(old, new) for old, new in zip(feature_map.shape[-2:], like.shape[-2:], strict=True))
    return constant(xp, down, like) @ feature_map @ constant(xp, across.T, like)


def _interpolation(old: int, new: int) -> np.ndarray:
    places = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
    return (1 - np.abs(places[:, None] - np.arange(old))).clip(0)


def stride(feature_map: Array, size: Size) -> float:
    return size[1] / feature_map.shape[-1]


def sigmoid(xp: ModuleType, logits: Array) -> Array:
    return 1 / (1 + xp.exp(-xp.clip(logits, -80, None)))


def softmax(xp: ModuleType, logits: Array) -> tuple[Array, Array]:
    """Probabilities along the last axis, and the logarithm of the sum that they were divided by.

    A heatmap needs both. The probabilities say where the thing is. The logarithm, which a shift of the whole map
    changes while the probabilities stay, is the logit that it is there at all.
    """
    top = xp.amax(logits, -1)
    weights = xp.exp(logits - top[..., None])
    total = weights.sum(-1)
    return weights / total[..., None], top + xp.log(total)


def peak_heatmap(logits: np.ndarray) -> np.ndarray:
    """Heatmaps (images, things, rows, columns) as one, in which each peak is as bright as its thing is likely."""
    belief, presence = softmax(np, logits.reshape(*logits.shape[:2], -1))
    brightness = belief / belief.max(-1, keepdims=True) * sigmoid(np, presence)[..., None]
    return brightness.reshape(logits.shape).max(1)


def at_peak(xp: ModuleType, logits: Array, values: Array) -> Array:
    """The row of `values` (..., cells, k) at the cell where `logits` (..., cells) are highest, as (..., 1, k)."""
    peak = xp.arange(logits.shape[-1], device=logits.device) == xp.argmax(logits, -1)[..., None]
    return (values * peak[..., None]).sum(-2)[..., None, :]


def average(weights: Array, values: Array) -> Array:
    """The mean over cells of `values` (..., cells, k) under `weights` (..., cells)."""
    return (weights[..., None] * values).sum(-2) / weights.sum(-1)[..., None]


def along(xp: ModuleType, values: Array, places: Array, axis: int) -> Array:
    """NumPy's `take_along_axis`, which PyTorch calls `gather`."""
    return np.take_along_axis(values, places, axis) if xp is np else values.gather(axis, places)


def rows_at(xp: ModuleType, values: Array, rows: Array) -> Array:
    """Of `values` (images, cells, ...), these rows (images, some) of each image."""
    return values[xp.arange(values.shape[0], device=values.device)[:, None], rows]


def highest(xp: ModuleType, values: Array, count: int) -> tuple[Array, Array]:
    """So many along the last axis, the highest first, and their places."""
    if xp is not np:
        return values.topk(count)
    places = np.sort(np.argpartition(-values, count - 1)[..., :count])
    places = np.take_along_axis(places, np.argsort(-np.take_along_axis(values, places, -1), kind="stable"), -1)
    return np.take_along_axis(values, places, -1), places


def peaks(xp: ModuleType, logits: Array, most: int) -> tuple[Array, Array]:
    """The probabilities and the cells of the highest local maxima of each heatmap, as (images, heatmaps, peaks)."""
    _, count, rows, columns = logits.shape
    around = logits
    for _ in range(2):  # across, and then down
        padded = xp.concatenate([around[..., :1], around, around[..., -1:]], -1)
        around = xp.swapaxes(xp.maximum(xp.maximum(padded[..., :-2], padded[..., 2:]), around), 2, 3)
    # The others are lowered, and not made equal, which would slow the selection tenfold.
    heights = xp.where(logits >= around, logits, logits - 100).reshape(-1, count, rows * columns)
    heights, at = highest(xp, heights, min(most, rows * columns))
    return sigmoid(xp, heights), at
