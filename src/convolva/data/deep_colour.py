"""PNG, PPM and JPEG 2000 files with several channels of more than 8 bits, of which Pillow keeps only 8."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import IO, Any

import numpy as np
from PIL import ImageFile

_DEEP_PNGS = ("RGB;16B", "RGBA;16B", "LA;16B")
CODESTREAM = b"\xff\x4f\xff\x51"  # JPEG 2000's SOC and SIZ markers
_COMPONENTS = 42  # bytes from there to each component's depth and subsampling
_BOXES = 1 << 20  # the most bytes of metadata that are searched for a codestream


def deep_reader(image: ImageFile.ImageFile, file: IO[bytes]) -> Callable[[], np.ndarray] | None:
    """What decodes all the bits, if the file is of this kind. As Pillow does for grey, it widens them to 16."""
    if image.mode not in ("LA", "RGB", "RGBA"):
        return None
    if image.format == "PNG" and image.tile[0].args in _DEEP_PNGS:
        return partial(_png, file)
    if image.format == "PPM" and image.tile[0].codec_name == "ppm":
        arguments: Any = image.tile[0].args
        if (white := arguments[1]) > 255:
            return partial(_ppm, file, image.tile[0].offset, image.size, white)
    if image.format == "JPEG2000" and (bits := _jpeg2000_bits(file, len(image.mode))):
        return partial(_jpeg2000, file, bits)
    return None


def _png(file: IO[bytes]) -> np.ndarray:
    import imagecodecs

    file.seek(0)
    return imagecodecs.png_decode(file.read())


def _ppm(file: IO[bytes], offset: int, size: tuple[int, int], white: int) -> np.ndarray:
    width, height = size
    file.seek(offset)
    samples = np.frombuffer(file.read(6 * width * height), np.uint8)
    if len(samples) < 6 * width * height:
        raise ValueError("truncated")
    widened = np.rint(np.arange(65536).clip(0, white) * (65535 / white)).astype(np.uint16)
    return widened[samples.view(">u2")].reshape(height, width, 3)


def _jpeg2000_bits(file: IO[bytes], channels: int) -> int | None:
    """The depth of the channels, if they are all unsigned, of full size and alike in having 9 to 16 bits."""
    file.seek(0)
    _, marker, codestream = file.read(_BOXES).partition(CODESTREAM)
    components = (marker + codestream)[_COMPONENTS:][: 3 * channels]
    return next((bits for bits in range(9, 17) if components == bytes([bits - 1, 1, 1]) * channels), None)


def _jpeg2000(file: IO[bytes], bits: int) -> np.ndarray:
    import imagecodecs

    file.seek(0)
    samples = imagecodecs.jpeg2k_decode(file.read())
    samples <<= 16 - bits
    return samples
