"""A decoder for a network that gives one map at its input's size, and the answers that it gives."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from convolva.data.images import ImageSource, read_values
from convolva.data.regions import Region
from convolva.data.resize import Placement
from convolva.data.tiles import Layout
from convolva.errors import InputError
from convolva.tasks.config import Config, Settings
from convolva.tasks.decoder import Decoder, Predictions, Result
from convolva.tasks.dense.measurements import COLUMNS, PixelSize, measurements
from convolva.tasks.dense.stitching import BLENDING, Strips, stitched
from convolva.tasks.spatial.boxes import CORNERS

Cells = dict[str, str | float]


@dataclass(frozen=True)
class Masked(Result):
    """An answer that says which pixels belong to what."""

    @property
    @abstractmethod
    def mask(self) -> np.ndarray:
        """A number for each pixel of the upright original."""

    @property
    @abstractmethod
    def size(self) -> tuple[int, int]:
        """The width and height of that."""

    @abstractmethod
    def regions(self) -> Iterable[tuple[Cells, Region]]:
        """What gets a row of the table: its first cells, and its pixels."""

    @abstractmethod
    def mask_image(self, config: Config) -> Image.Image:
        """What `--masks` saves."""

    def measure(self, image: ImageSource | None = None, pixel_size: str | PixelSize | None = None) -> list[Cells]:
        """The size, the shape and, given the image itself, the mean intensity of each object or region.

        result.measure("plate.tif", pixel_size="0.05mm")[0]["area"]
        """
        size = pixel_size or PixelSize() if isinstance(pixel_size, PixelSize | None) else PixelSize.of(str(pixel_size))
        values = None if image is None else read_values(image)
        if values is not None and values.shape[:2] != self.size[::-1]:
            raise InputError(
                f"This answer is for {self.size[0]} x {self.size[1]} pixels, and that image has {values.shape[1]} x "
                f"{values.shape[0]}. Give the one that was predicted."
            )
        return [cells | measurements(region, size, values) for cells, region in self.regions()]

    def rows(self) -> list[Cells]:
        return self.measure() or [{}]


class DenseDecoder(Decoder[Settings]):
    can_tile = has_masks = True

    @property
    def columns(self) -> tuple[str, ...]:
        return "label", "score", *CORNERS, *COLUMNS

    @abstractmethod
    def assembled(self, strips: Strips, placement: Placement) -> dict[str, np.ndarray]:
        """The arrays of one image, in pixels of the original, from its map at the network's scale."""

    def predictions(
        self, images: Sequence[str], maps: Sequence[np.ndarray], placements: Sequence[Placement]
    ) -> Predictions:
        (batch,) = self.decode(np, maps).values()
        inner = (
            np.moveaxis(p.unpadded(np.moveaxis(one, 0, 2)), 2, 0) for one, p in zip(batch, placements, strict=True)
        )
        rows = [self.assembled([one], placement) for one, placement in zip(inner, placements, strict=True)]
        return self.of_whole_images(images, rows, placements)

    def merged(self, layout: Layout, tiles: Iterable[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        return self.assembled(stitched(layout, (one for tile in tiles for one in tile.values())), layout.placement)

    def _first_step(self, output: str) -> str:
        resize = self.config.resize
        if resize.tiled and resize.tiling:
            return BLENDING.format(f"`{output}`", resize.tiling.overlap)
        return f"Of `{output}`, keep the w x h pixels that the resized image fills."
