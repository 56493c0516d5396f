"""Data augmentation for objects, chosen by how far their boxes vary."""

from __future__ import annotations

import math

import numpy as np

from convolva.data.augment import Augmentation

# Limits on natural logarithms, within a class:
ONE_DISTANCE = 0.3  # of the spread of sizes; perspective gives more
NO_WAY_UP = 0.15  # of the mean of width over height; things that stand or lie give more
ZOOMS = 0.2, 0.4
CLOSE_UP = 0.3  # of the image's side; a larger object has its size from the framing, not from the distance
ENOUGH = 100  # boxes to tell by


def _spread_and_lean(labels: np.ndarray, sides: np.ndarray) -> tuple[float, float]:
    classes = [np.log(sides[labels == label]) for label in np.unique(labels)]
    spread = float(np.average([logs.mean(1).std() for logs in classes], weights=[len(logs) for logs in classes]))
    return spread, max(abs(np.mean(logs[:, 0] - logs[:, 1])) for logs in classes)


def seen_from_above(labels: np.ndarray, sides: np.ndarray) -> bool:
    """From each box's class and its width and height as shares of the image."""
    spread, lean = _spread_and_lean(labels, sides)
    return bool(len(labels) >= ENOUGH and np.median(sides) < CLOSE_UP and spread < ONE_DISTANCE and lean < NO_WAY_UP)


def augmentation_for(labels: np.ndarray, sides: np.ndarray) -> tuple[Augmentation, str]:
    """From the same. Also returns the reason."""
    (spread, _), from_above = _spread_and_lean(labels, sides), seen_from_above(labels, sides)
    zoom = float(np.clip(spread, *ZOOMS))
    augmentation = Augmentation(
        mirror=True,
        flip_vertical=from_above,
        scale=(math.exp(-zoom), math.exp(zoom)),
        stretch=zoom / 2,
        shift=0.05,
        brightness=0.2,
        contrast=0.2,
        saturation=0.3,
        border="grey",
    )
    if from_above:
        return augmentation, "each class has one size and is as wide as it is tall, as if seen from above"
    return augmentation, f"sizes within a class vary by {spread:.0%}"
