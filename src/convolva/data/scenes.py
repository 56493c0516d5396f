"""Training images at a tiled model's scale. They are kept in small blocks, so a crop reads only what it shows."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from convolva.data.augment import Warp
from convolva.data.images import ImageSource
from convolva.data.regions import inverse_map, shifted_map
from convolva.data.resize import PADDING, Placement, Resize
from convolva.data.spill import SpillingArray
from convolva.data.tiles import Layout, Scene

_BLOCK = 64  # pixels a side


class Scenes:
    """Each image is decoded when it is first asked for. Threads may share it."""

    def __init__(self, resize: Resize, sources: Sequence[ImageSource], sizes: Sequence[tuple[int, int]]) -> None:
        self._resize, self._sources = resize, sources
        self.placements: list[Placement] = [resize.scaled(*size) for size in sizes]
        self._grids = [[math.ceil(side / _BLOCK) for side in one.inner_size] for one in self.placements]
        self._firsts = np.cumsum([0, *map(math.prod, self._grids)]).tolist()
        self._blocks = SpillingArray(self._firsts[-1], (_BLOCK, _BLOCK, resize.channels), np.uint8)
        self._kept, self._locks = set[int](), [threading.Lock() for _ in sources]

    def warped(self, indices: Sequence[int] | np.ndarray, warp: Warp, mosaic: bool = False) -> np.ndarray:
        """A batch of crops. The warp's matrices start from the scaled images.

        Around its image a crop has grey, as a tile does. With `mosaic`, a quarter have the image's usual colour there,
        and half another image. Where fields are stitched, edges cut objects like that.
        """
        height, width = warp.out_size
        seen = inverse_map(warp.matrices) @ [[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]]
        corners = np.floor(seen.min(2)).astype(int) - 1
        across, down = (np.ceil(seen.max(2)).astype(int) + 1 - corners).max(0)
        parts = [self._part(index, x, y, across, down) for index, (x, y) in zip(indices, corners, strict=True)]
        for row, (part, index, (x, y)) in enumerate(zip(parts, indices, corners, strict=True)):
            width, height = self.placements[index].inner_size
            place = np.s_[max(-y, 0) : max(height - y, 0), max(-x, 0) : max(width - x, 0)]
            if mosaic and (fill := (x + y) % 4) and 0 < part[place].size < part.size:
                kept = part[place].copy()
                part[:] = (
                    self._repeated(indices[row - 1], across, down) if fill > 1 else np.median(kept[::8, ::8], (0, 1))
                )
                part[place] = kept
        matrices = [shifted_map(matrix, corner, (0, 0)) for matrix, corner in zip(warp.matrices, corners, strict=True)]
        return replace(warp, matrices=np.stack(matrices)).images(np.stack(parts))

    def middles(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """The middle tile of each image, as prediction cuts it."""
        resize, places = self._resize, self.placements
        corners = (Layout.of(resize, places[index].width, places[index].height).middle for index in indices)
        pairs = zip(indices, corners, strict=True)
        return np.stack([self._part(index, *corner, resize.width, resize.height) for index, corner in pairs])

    def _repeated(self, index: int, width: int, height: int) -> np.ndarray:
        """The middle of an image, again and again if it is smaller than this."""
        size = np.array(self.placements[index].inner_size)
        across, down = np.minimum(size, (width, height))
        left, top = (size - (across, down)) // 2
        return np.pad(
            self._part(index, left, top, across, down), ((0, height - down), (0, width - across), (0, 0)), "wrap"
        )

    def _part(self, index: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        self._keep(index)
        part, (across, down) = np.full((height, width, self._resize.channels), PADDING, np.uint8), self._grids[index]
        x0, y0 = max(left, 0), max(top, 0)
        x1, y1 = min(left + width, across * _BLOCK), min(top + height, down * _BLOCK)
        if x0 < x1 and y0 < y1:
            rows, columns = np.ogrid[y0 // _BLOCK : -(-y1 // _BLOCK), x0 // _BLOCK : -(-x1 // _BLOCK)]
            blocks = self._blocks.take((self._firsts[index] + rows * across + columns).ravel())
            joined = blocks.reshape(rows.size, columns.size, _BLOCK, -1).swapaxes(1, 2)
            joined = joined.reshape(rows.size * _BLOCK, columns.size * _BLOCK, -1)[y0 % _BLOCK :, x0 % _BLOCK :]
            part[y0 - top : y1 - top, x0 - left : x1 - left] = joined[: y1 - y0, : x1 - x0]
        return part

    def _keep(self, index: int) -> None:
        with self._locks[index]:
            if index in self._kept:
                return
            scene, (across, down) = Scene.of(self._resize, self._sources[index]), self._grids[index]
            for row in range(down):
                (band,) = scene.cut([(0, row * _BLOCK)], (_BLOCK, across * _BLOCK))
                self._blocks.write(self._firsts[index] + row * across, np.stack(np.split(band, across, 1)))
            self._kept.add(index)
