"""The one set of labelled keypoints in each image, as an array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from convolva.data.instances import keypoint_table

if TYPE_CHECKING:
    from convolva.data.records import Sample


def poses(samples: Sequence[Sample], names: Sequence[str]) -> np.ndarray:
    """The `keypoint_table` of each image's subject: (images, names, 3)."""
    return keypoint_table([sample.subject for sample in samples], names)
