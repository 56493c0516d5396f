"""The one resize, shared by training and prediction. It stretches, pads or tiles, and never crops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from convolva.data.images import MAX_PIXELS, Decoded, Header, ImageSource, decode_image
from convolva.data.levels import Exposures
from convolva.data.pixels import Levels

PADDING = 114  # the grey around a letterboxed image
TILE_GRID = 32  # tiles start at multiples of it

Fit = Literal["stretch", "letterbox", "tiles"]


@dataclass(frozen=True, slots=True)
class Placement:
    """Where an image lies in the network's input.

    Coordinates are continuous: the top-left pixel covers 0 to 1, so its centre is (0.5, 0.5).
    """

    width: int  # of the upright original
    height: int
    left: int  # of the rectangle that it fills in the input
    top: int
    inner_width: int
    inner_height: int

    @classmethod
    def unchanged(cls, width: int, height: int) -> Placement:
        """For coordinates that are the original's already."""
        return cls(width, height, 0, 0, width, height)

    @property
    def matrix(self) -> np.ndarray:
        """`to_network` as an affine map, 2 x 3."""
        return np.column_stack([np.diag(self._scale), (self.left, self.top)])

    def to_network(self, coordinates: ArrayLike) -> np.ndarray:
        """Map points or boxes (x, y pairs along the last axis) from the original to the input."""
        pairs = _pairs(coordinates) * self._scale + (self.left, self.top)
        return pairs.reshape(np.shape(coordinates))

    def to_original(self, coordinates: ArrayLike) -> np.ndarray:
        """Map points or boxes from the input back to the original, and clip them to it."""
        pairs = (_pairs(coordinates) - (self.left, self.top)) / self._scale
        return pairs.clip(0, (self.width, self.height)).reshape(np.shape(coordinates))

    def unpadded(self, pixels: np.ndarray) -> np.ndarray:
        """The part of an input, or of a map of its size, that the image fills."""
        return pixels[self.top :, self.left :][: self.inner_height, : self.inner_width]

    @property
    def inner_size(self) -> tuple[int, int]:
        return self.inner_width, self.inner_height

    @property
    def _scale(self) -> tuple[float, float]:
        return self.inner_width / self.width, self.inner_height / self.height


@dataclass(frozen=True, slots=True)
class Tiling:
    """The scale at which a model has learned to see things, and how far tiles at that scale overlap."""

    scale: float  # pixels of the input for each of the original
    overlap: int  # pixels of the input


@dataclass(frozen=True, slots=True)
class Resize:
    """How any image becomes a network's input.

    >>> pixels, placement = Resize(224, 224, "letterbox").load("photo.jpg")

    With the fit `tiles`, the input is one tile (see `tiles.py`), and `load` gives a letterboxed overview.
    """

    height: int
    width: int
    fit: Fit = "stretch"
    channels: int = 3  # or 1
    levels: Levels | None = None  # for 16-bit and float images; without it, each is mapped by its own values
    exposures: Exposures | None = None  # of the images that `levels` were found from
    upper_byte_from: int | None = None  # 16-bit colour that reaches this value is cut to 8 bits, not mapped
    tiling: Tiling | None = None  # with another fit than `tiles`, it is only for `--tile`

    @property
    def tiled(self) -> bool:
        return self.fit == "tiles"

    @property
    def mode(self) -> str:
        """Pillow's."""
        return "L" if self.channels == 1 else "RGB"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    def load(self, source: ImageSource, max_pixels: int = MAX_PIXELS) -> tuple[np.ndarray, Placement]:
        """Decode an image to uint8 of this shape. Raises `UnreadableImage`; releases the GIL for most of the work."""
        return self.fitted(self.decode(source, max_pixels))

    def decode(
        self,
        source: ImageSource,
        max_pixels: int = MAX_PIXELS,
        needed: Callable[[Header], tuple[int, int]] | None = None,
    ) -> Decoded:
        """Decode an image no larger than this resize needs it, or than `needed` says, and map its values."""
        needed = needed or (lambda size: self.place(size.width, size.height).inner_size)
        return decode_image(source, needed, self.levels, max_pixels, self.exposures, self.upper_byte_from)

    def fitted(self, decoded: Decoded) -> tuple[np.ndarray, Placement]:
        placement = self.place(decoded.header.width, decoded.header.height)
        return self.pad(decoded.resized(*placement.inner_size), placement), placement

    def pad(self, image: Image.Image, placement: Placement) -> np.ndarray:
        """The input, from an image that already has the placement's inner size."""
        inner = np.asarray(image if image.mode == self.mode else image.convert(self.mode))
        pixels = np.full(self.shape, PADDING, np.uint8)
        rows = slice(placement.top, placement.top + placement.inner_height)
        pixels[rows, placement.left : placement.left + placement.inner_width] = np.atleast_3d(inner)
        return pixels

    def place(self, width: int, height: int) -> Placement:
        """Where an upright image of this size will lie."""
        if self.fit == "stretch":
            return Placement(width, height, 0, 0, self.width, self.height)
        scale = min(self.width / width, self.height / height)
        inner_width, inner_height = (max(1, int(side * scale + 0.5)) for side in (width, height))
        left, top = (self.width - inner_width) // 2, (self.height - inner_height) // 2
        return Placement(width, height, left, top, inner_width, inner_height)

    def scaled(self, width: int, height: int) -> Placement:
        """An upright image of this size at the scale of its tiles."""
        assert self.tiling
        return Placement(
            width, height, 0, 0, *(max(1, int(side * self.tiling.scale + 0.5)) for side in (width, height))
        )

    def tile_step(self, side: int) -> int:
        """Between tiles of this side. It is whole cells of the coarsest map, so neighbours see the same cells."""
        assert self.tiling
        return max((side - self.tiling.overlap) // TILE_GRID, 1) * TILE_GRID

    def with_tile(self, side: int) -> Resize:
        """In tiles of about this side in pixels of the original, or with 0 whole.

        A model that has not kept its scale sees each tile as it would a whole image.
        """
        if not side:
            return replace(self, fit="letterbox") if self.tiled else self
        longer = max(self.height, self.width)
        tiling = self.tiling or Tiling(longer / side, longer // 4)
        inner = max(round(side * tiling.scale / TILE_GRID), 2) * TILE_GRID
        tiling = replace(tiling, overlap=min(tiling.overlap, inner // 2))
        return replace(self, height=inner, width=inner, fit="tiles", tiling=tiling)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def describe(self) -> dict[str, Any]:
        """`to_json`, with steps from which someone without Convolva can reproduce `load`."""
        steps = [
            *self._value_steps(),
            "Turn the image upright by its EXIF orientation, and lay anything transparent on white.",
        ]
        method = "with Pillow's Image.resize and BILINEAR, which antialiases"
        if self.fit == "stretch":
            steps.append(f"Resize its 8-bit pixels to width {self.width} and height {self.height} {method}.")
        elif self.tiled and self.tiling:
            scale, step = self.tiling.scale, [self.tile_step(side) for side in (self.width, self.height)]
            steps += [
                f"Resize its 8-bit pixels to w = int(width * {scale} + 0.5) and h = int(height * {scale} + 0.5) "
                f"{method}.",
                f"Cut it into tiles of width {self.width} and height {self.height}, filled with {PADDING} beyond the "
                f"image. Their left edges are range(0, last, {step[0]}) and last, where last = max(0, {TILE_GRID} * "
                f"ceil((w - {self.width}) / {TILE_GRID})). Their top edges are range(0, last, {step[1]}) and last, "
                f"where last = max(0, {TILE_GRID} * ceil((h - {self.height}) / {TILE_GRID})).",
            ]
        else:
            steps += [
                f"With s = min({self.width} / width, {self.height} / height), resize its 8-bit pixels to "
                f"w = int(width * s + 0.5) and h = int(height * s + 0.5) {method}.",
                f"Paste it at (({self.width} - w) // 2, ({self.height} - h) // 2) on a canvas of width {self.width} "
                f"and height {self.height}, filled with {PADDING}.",
            ]
        steps.append(f"Convert it to Pillow's mode {self.mode}.")
        steps.append(
            "For a JPEG: before all this, call Image.draft(None, twice the size that it is resized to), and pass the "
            "box that it returns to Image.resize. Without that, large JPEGs differ by about a grey level."
        )
        return {**self.to_json(), "interpolation": "bilinear", "antialias": True, "padding": PADDING, "steps": steps}

    def _value_steps(self) -> list[str]:
        whole = "Read 16-bit and float images, grey or colour, with all their bits, which Pillow does only for grey."
        mapping = "linearly to 0..255, all channels alike; clip, round, and take NaN as 0"
        if self.levels:
            bytes_stay = not self.exposures or self.exposures.eight_bit
            steps = [
                f"{whole} Map their values from {self.levels[0]!r}..{self.levels[1]!r} {mapping}.",
                "That is for values on the scale of the training images. Multiply an image on another scale (0..1, 12 "
                "or 16 bits) by the ratio of the two scales first, and give the model none whose scale is unknown.",
                "8-bit images stay as they are." if bytes_stay else "Multiply and map 8-bit images in the same way.",
            ]
        else:
            steps = [
                f"{whole} Map each from 0..W {mapping}. W is the least of 1, 255, 1023, 4095, 16383 and 65535 that "
                "holds its values. If there is none, or they are negative or span under W / 4, map from the least to "
                "the greatest. No-data values and hot pixels do not count in this choice."
            ]
        if self.upper_byte_from is not None:
            steps.append(
                f"But of a file of 16-bit colour, or 16-bit grey with alpha, that reaches {self.upper_byte_from}, "
                "take the upper 8 bits, as Pillow does."
            )
        return steps


def _pairs(coordinates: ArrayLike) -> np.ndarray:
    return np.asarray(coordinates, np.float64).reshape(-1, 2)
