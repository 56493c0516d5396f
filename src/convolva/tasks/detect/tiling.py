"""Whether a detector's objects are too small for it to see an image whole, and at what scale it then sees tiles."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from convolva.data.resize import Tiling
from convolva.tasks.spatial.recipes import LARGEST, STEP, LabelSizes, multiple

if TYPE_CHECKING:
    from convolva.tasks.choices import Choices
    from convolva.tasks.options import Options

TILE, LARGEST_TILE = 384, 768  # pixels a side
LOST = 12 / 640  # of an image's side: an object under it has too few pixels in an input of the usual size
RESOLVED, LEAST = 20, 12  # pixels across that tiles give a small object, and beside large ones, if it has as many


def tiling_for(measured: LabelSizes, small: float, large: float, options: Options, choices: Choices) -> Tiling | None:
    """Sizes are shares of an image's longer side. A `--size` asks for whole images, as it always has."""
    if choices.kept:
        return choices.kept.tiling if choices.kept.tiled else None
    side = float(np.median(measured.sizes.max(1)))
    scale = min(RESOLVED / (small * side), 1, max(TILE / 2 / large, LEAST / small) / side)
    if options.size or small >= LOST or scale * side <= LARGEST:
        return None
    overlap = min(max(multiple(large * side * scale + STEP), 2 * STEP), LARGEST_TILE // 2)
    return Tiling(round(float(scale), 2) or 0.01, overlap)


def tile_for(tiling: Tiling, options: Options) -> int:
    """Its side. Every object that is no larger than the overlap lies whole in some tile."""
    return max(multiple(options.size), 2 * STEP) if options.size else max(TILE, 2 * tiling.overlap)
