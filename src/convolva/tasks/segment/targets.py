"""What each pixel of an object should say: where the object's centre is, and how large it is.

Both are of the part that is in view, since a network cannot know of more.
"""

from __future__ import annotations

import numpy as np
from scipy import ndimage

_INSIDE = 0.25 * np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])  # radii around a centre that are in its object


def centre_targets(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From an image of object numbers: each pixel's offset (x, y) to its centre, in radii, and the radius, or zeros.

    The radius is that of a disc of the same area.
    """
    y, x = np.nonzero(numbers > 0)
    offsets, radii = np.zeros((2, *numbers.shape), np.float32), np.zeros(numbers.shape, np.float32)
    owners, places = numbers[y, x], np.stack([x, y])
    areas = np.bincount(owners, minlength=1)
    sizes = np.sqrt(areas / np.pi)
    centres = np.stack([np.bincount(owners, axis, len(areas)) for axis in places]) / areas.clip(1)
    (present,) = areas.nonzero()
    around = np.rint(centres.T[present, None] + _INSIDE * sizes[present, None, None]).astype(int)
    around = around.clip(0, np.subtract(numbers.shape[::-1], 1))
    for owner in present[(numbers[around[..., 1], around[..., 0]] != present[:, None]).any(1)]:
        centres[:, owner] = _well_inside(places[:, owners == owner], centres[:, owner])
    radii[y, x] = sizes[owners]
    offsets[:, y, x] = (centres[:, owners] - places) / sizes[owners]
    return offsets, radii


def _well_inside(places: np.ndarray, centroid: np.ndarray) -> np.ndarray:
    """The nearest pixel to the centroid that is deep in the object. That of a crescent may lie in a neighbour."""
    x, y = places - places.min(1, keepdims=True) + 1
    bitmap = np.zeros((y.max() + 2, x.max() + 2), bool)
    bitmap[y, x] = True
    depths = ndimage.distance_transform_edt(bitmap)[y, x]
    deep = places[:, depths >= depths.max() / 2]
    return deep[:, np.square(deep - centroid[:, None]).sum(0).argmin()]
