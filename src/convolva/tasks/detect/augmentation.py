"""A detector's data augmentation, chosen by how far its boxes vary."""

from __future__ import annotations

import math

import numpy as np

from convolva.data.augment import Augmentation

ZOOMS = 0.2, 0.4  # the least and the most, as natural logarithms


def augmentation_for(labels: np.ndarray, sides: np.ndarray) -> tuple[Augmentation, str]:
    """From each box's class and its width and height as shares of the image. Also returns the reason."""
    classes = [np.log(sides[labels == label]) for label in np.unique(labels)]
    spread = float(np.average([logs.mean(1).std() for logs in classes], weights=[len(logs) for logs in classes]))
    zoom = float(np.clip(spread, *ZOOMS))
    augmentation = Augmentation(
        mirror=True,
        scale=(math.exp(-zoom), math.exp(zoom)),
        stretch=zoom / 2,
        shift=0.05,
        brightness=0.2,
        contrast=0.2,
        saturation=0.3,
        border="grey",
    )
    return augmentation, f"sizes within a class vary by {spread:.0%}"
