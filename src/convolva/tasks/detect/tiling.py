"""Whether a detector's objects are too small for it to see an image whole, and at what scale it then sees tiles."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from convolva.data.resize import Tiling
from convolva.tasks.spatial.recipes import LARGEST, STEP, LabelSizes, multiple

if TYPE_CHECKING:
    from convolva.tasks.choices import Choices
    from convolva.tasks.options import Options

TILE = 384  # pixels a side
LOST = 12 / 640  # of an image's side: an object under it has too few pixels in an input of the usual size
RESOLVED = 20  # pixels across that tiles give a small object, if the original has as many


def tiling_for(
    measured: LabelSizes, small: float, shares: np.ndarray, options: Options, choices: Choices
) -> Tiling | None:
    """Sizes are shares of an image's longer side. A `--size` asks for whole images, as it always has."""
    if choices.kept:
        return choices.kept.tiling if choices.kept.tiled else None
    side = float(np.median(measured.sizes.max(1)))
    large = float(np.percentile(shares, 95)) * side
    scale = min(RESOLVED / (small * side), 1, TILE / 2 / large)
    if options.size or small >= LOST or scale * side <= LARGEST:
        return None
    return Tiling(round(float(scale), 2) or 0.01, min(max(multiple(large * scale + STEP), 2 * STEP), TILE // 2))
