"""The one image reader, for training, prediction and serving alike."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFile

from convolva.data.levels import NO_DATA, Exposures, OffScale, factor_for, factor_for_bytes, own_levels
from convolva.data.pixels import Levels, Raster, to_viewable
from convolva.data.ranges import ValueRange, measure
from convolva.data.sources import MAX_PIXELS, Header, ImageSource, Shrunk, UnreadableImage, open_image, opened, pages_of
from convolva.errors import InputError

__all__ = [
    "MAX_PIXELS",
    "Decoded",
    "Header",
    "ImageSource",
    "UnreadableImage",
    "decode_image",
    "is_off_scale",
    "page_of",
    "read_header",
    "read_image",
    "read_values",
    "upright",
]

_WORTH_A_KERNEL = range(40_000, 30_000_000)  # pixels: fewer do not repay the call, and more not the copy
_CUT_BY_PILLOW = ("TIFF", "PNG", "PPM", "JPEG2000")
_COLOUR = ("RGB", "RGBA", "LA")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True, slots=True)
class Decoded:
    """An image in mode L or RGB, as it is stored: perhaps on its side, perhaps at reduced size."""

    image: Image.Image
    header: Header
    extent: tuple[float, float]  # the image's part of `image`, whose size JPEG rounds up
    coarseness: float  # the step to which compression rounded it; 0 if it is lossless
    rescaled: float | None = None  # the factor that brought its values to the model's scale
    others: str | None = None  # what a file has, of which this is only the first, such as "3 pages"
    spare: bool = False  # whether it had a further channel of data, which is left out
    values: ValueRange | None = None  # of a deep image that a model's range took as it is

    def resized(self, width: int, height: int) -> Image.Image:
        """The upright image at this size."""
        size = (height, width) if self.header.sideways else (width, height)
        if size != self.extent and max(math.prod(self.image.size), width * height) in _WORTH_A_KERNEL:
            from convolva.data.shrink import shrink

            small = shrink(self.image, size, self.extent)
        else:
            small = self.image.resize(size, Image.Resampling.BILINEAR, (0, 0, *self.extent))
        return small.transpose(_UPRIGHT[self.header.orientation]) if self.header.orientation != 1 else small


def read_image(source: ImageSource, page: int = 0) -> np.ndarray:
    """Read a file, its bytes, a Pillow image or an array as upright RGB uint8, height x width x 3.

    >>> convolva.read_image("photo.jpg").shape
    (480, 640, 3)
    """
    decoded = decode_image(page_of(source, page))
    return np.array(decoded.resized(decoded.header.width, decoded.header.height).convert("RGB"))


def read_values(source: ImageSource) -> np.ndarray:
    """The upright image with the values that its file has, of any depth: height x width x 1 or 3."""
    with open_image(_with_all_bits(source)) as stored:
        pixels = stored.read()
        values = pixels.values if isinstance(pixels, Raster) else np.atleast_3d(np.asarray(to_viewable(pixels)))
        return upright(values, stored.header)


def upright(values: np.ndarray, header: Header) -> np.ndarray:
    """An array of an image as it is stored, turned as its EXIF orientation says."""
    values = values.swapaxes(0, 1) if header.sideways else values
    return values[
        :: -1 if header.orientation in (3, 4, 7, 8) else 1, :: -1 if header.orientation in (2, 3, 6, 7) else 1
    ]


def page_of(source: ImageSource, page: int) -> ImageSource:
    if page == 0:
        return source
    pages = pages_of(source)
    if not 0 <= page < len(pages):
        raise InputError(f"There is no page {page}: the image has {len(pages) or 1:,}, counted from 0.")
    return pages[page]


def read_header(source: ImageSource) -> Header:
    """The size of an image, without decoding it."""
    with open_image(source) as stored:
        return stored.header


def decode_image(
    source: ImageSource,
    needed: Callable[[Header], tuple[int, int]] | None = None,
    levels: Levels | None = None,
    max_pixels: int = MAX_PIXELS,
    exposures: Exposures | None = None,
    upper_byte_from: int | None = None,
) -> Decoded:
    """Decode an image. `needed` gives the upright width and height that it is going to be shrunk to.

    `levels`, `exposures` and `upper_byte_from` are a model's, as `Resize` has them.
    """
    if isinstance(source, Shrunk):
        return Decoded(source.image, source.original, source.size, 0.0, source.rescaled)
    source = _with_all_bits(source)
    with open_image(source, max_pixels) as stored:
        pixels, header = stored.read(), stored.header
        factor, found = 1.0, None
        if isinstance(pixels, Raster):
            if upper_byte_from is not None and _was_cut_to_bytes(source, pixels, upper_byte_from):
                image = _upper_bytes(pixels)
            elif levels:
                found = measure(pixels)
                factor = factor_for(pixels, found, levels, exposures)
                image = pixels.mapped((levels[0] / factor, levels[1] / factor))
            elif needed and np.isnan(pixels.values).all():  # it can be shown, as black, but there is nothing to answer
                raise OffScale(NO_DATA)
            else:
                image = pixels.mapped(own_levels(pixels))
            extent: tuple[float, float] = image.size
        else:
            draft = None
            if needed and pixels is not source:  # drafting would shrink the caller's own image
                width, height = needed(header)[:: -1 if header.sideways else 1]
                # JPEG decodes at 1/2, 1/4 or 1/8 for less. Stopping at twice the size is nearly a full decode.
                draft = pixels.draft(None, (2 * width, 2 * height))
            pixels.load()
            image, extent = to_viewable(pixels), draft[1][2:] if draft else pixels.size
            if levels and exposures and not exposures.eight_bit:
                raster = Raster.of(np.asarray(image))
                factor = factor_for_bytes(raster, levels, exposures)
                image = raster.mapped((levels[0] / factor, levels[1] / factor))
        spare = isinstance(pixels, Raster) and pixels.spare
        rescaled, found = (None, found) if factor == 1 else (factor, None)
        return Decoded(image, header, extent, stored.coarseness, rescaled, stored.others(), spare, found)


def is_off_scale(error: UnreadableImage) -> bool:
    """Whether the file is sound, and only its values do not suit the model."""
    return isinstance(error.__cause__, OffScale)


def _with_all_bits(source: ImageSource) -> ImageSource:
    """The file of a Pillow image that holds only the upper bytes of it, unless the image has been changed since."""
    if not isinstance(source, ImageFile.ImageFile) or source.format not in _CUT_BY_PILLOW or source.mode not in _COLOUR:
        return source
    stream = source.fp
    if isinstance(stream, io.BytesIO) and not stream.closed:
        file: str | bytes = stream.getvalue()
    else:
        file = os.fsdecode(source.filename) or str(getattr(stream, "name", ""))
    with suppress(UnreadableImage, StopIteration):  # the file may be gone
        frame = source.tell()
        page = next(one for one in pages_of(file) if one.directory.index == frame) if frame else file
        with open_image(page) as stored:
            if not stored.deep_bytes:
                return source
        with opened(file) as again:
            again.seek(frame)
            return page if np.array_equal(np.asarray(again), np.asarray(source)) else source
    return source


def _was_cut_to_bytes(source: ImageSource, raster: Raster, least: int) -> bool:
    """Whether release 0.1.0 took the upper bytes of such an image, as Pillow does of a file with several channels."""
    from_file = not isinstance(source, np.ndarray | Image.Image)
    if not from_file or raster.values.dtype != np.uint16:
        return False
    several = raster.values.shape[2] == 3 or raster.opacity is not None
    # Laid on white, such images were bright however few bits they had, so `least` says nothing of them.
    return raster.tagged_alpha is not None or (several and raster.values.max() >= least)


def _upper_bytes(raster: Raster) -> Image.Image:
    if raster.tagged_alpha is None:
        return Raster(raster.values >> 8, raster.opacity).mapped((0, 255))
    return to_viewable(Image.fromarray((np.dstack([raster.values, raster.tagged_alpha]) >> 8).astype(np.uint8)))
