"""An image that is seen at a fixed scale, in overlapping tiles, and not shrunk to fit the network's input."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from convolva.data.images import MAX_PIXELS, ImageSource
from convolva.data.resize import PADDING, TILE_GRID, Placement, Resize


@dataclass(frozen=True, slots=True)
class Layout:
    """Where the tiles of one image lie, in pixels of the scaled image. They come row by row."""

    placement: Placement
    size: tuple[int, int]  # of a tile: height, width
    overlap: int  # the least
    lefts: tuple[int, ...]
    tops: tuple[int, ...]

    @classmethod
    def of(cls, resize: Resize, width: int, height: int) -> Layout:
        """For an upright original of this size."""
        assert resize.tiling
        placement = resize.scaled(width, height)
        lefts = _starts(placement.inner_width, resize.width, resize.tile_step(resize.width))
        tops = _starts(placement.inner_height, resize.height, resize.tile_step(resize.height))
        return cls(placement, (resize.height, resize.width), resize.tiling.overlap, lefts, tops)

    @property
    def corners(self) -> list[tuple[int, int]]:
        """The left and the top of each tile."""
        return [(left, top) for top in self.tops for left in self.lefts]

    @property
    def middle(self) -> tuple[int, int]:
        """The corner of the tile that stands for the image, where one has to."""
        return self.lefts[(len(self.lefts) - 1) // 2], self.tops[(len(self.tops) - 1) // 2]


def _starts(length: int, tile: int, step: int) -> tuple[int, ...]:
    last = max(math.ceil((length - tile) / TILE_GRID), 0) * TILE_GRID
    return *range(0, last, step), last


@dataclass(frozen=True, slots=True)
class Scene:
    """A decoded image, from which tiles are cut. It is enlarged only a tile at a time."""

    image: Image.Image  # upright, and in the network's mode
    layout: Layout
    rescaled: float | None  # the factor that brought its values to the model's scale

    @classmethod
    def of(cls, resize: Resize, source: ImageSource, max_pixels: int = MAX_PIXELS) -> Scene:
        """Raises `UnreadableImage`."""
        decoded = resize.decode(source, max_pixels, lambda size: resize.scaled(size.width, size.height).inner_size)
        own = decoded.header.width, decoded.header.height
        layout = Layout.of(resize, *own)
        image = decoded.resized(*min(own, layout.placement.inner_size))
        return cls(image if image.mode == resize.mode else image.convert(resize.mode), layout, decoded.rescaled)

    def cut(self, corners: list[tuple[int, int]], size: tuple[int, int] | None = None) -> np.ndarray:
        """Tiles, or parts of another `size`, as a batch. What lies beyond the image is grey."""
        (height, width), whole = size or self.layout.size, self.layout.placement.inner_size
        tiles = np.full((len(corners), height, width, len(self.image.mode)), PADDING, np.uint8)
        for tile, (left, top) in zip(tiles, corners, strict=True):
            box = left, top, min(left + width, whole[0]), min(top + height, whole[1])
            if self.image.size == whole:
                part = self.image.crop(box)
            else:
                x0, y0, x1, y1 = np.multiply(box, self.image.size * 2) / (whole * 2)
                part = self.image.resize((box[2] - left, box[3] - top), Image.Resampling.BILINEAR, (x0, y0, x1, y1))
            tile[: part.height, : part.width] = np.atleast_3d(np.asarray(part))
        return tiles

    def samples(self, size: tuple[int, int], most: int) -> np.ndarray:
        """Parts of this size that are spread over the image, up to `most` each way."""
        lefts, tops = (
            np.linspace(0, max(whole - side, 0), min(math.ceil(whole / side), most)).astype(int).tolist()
            for whole, side in zip(self.layout.placement.inner_size, size[::-1], strict=True)
        )
        return self.cut([(left, top) for top in tops for left in lefts], size)
