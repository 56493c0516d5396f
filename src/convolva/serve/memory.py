"""The memory that an image takes to decode and shrink, foreseen from its header."""

from __future__ import annotations

import math
import re
import struct

from PIL import Image

from convolva.data.deep_colour import CODESTREAM
from convolva.data.resize import Resize
from convolva.data.sources import Stored, opened

SHOWN = 1280  # pixels a side, of the image on the page

# Bytes at the peak, with a margin over what was measured. A pixel's are for each format's costliest kind of image.
_PIXEL = 12
_COSTLY_PIXEL = {"WEBP": 18, "AVIF": 24, "HEIF": 18, "JPEG2000": 28}
_TILED_PIXEL = 12  # at the tiles' scale, for the pixels of objects where those fill a sixth of an image
_CANVAS = 4  # for each pixel of an animation, whose frames are drawn over each other
_COPIES_IF_DEEP = 4  # of its samples, which become floats if alpha is premultiplied
_COEFFICIENT = 2  # for each sample of a JPEG with several scans, which are all kept until the last
_TIFF_SEGMENT = 1000  # for the records of each strip or tile
_CODE_BLOCK, _TILE = 700, 4000  # for OpenJPEG's records of each, in each channel

_SCAN, _CODING_STYLE = 0xDA, 0x52  # the markers SOS of JPEG, and COD of JPEG 2000
_MARKER = re.compile(rb"\xff([^\0\x01\x4f\xd0-\xd9\xff])(..)", re.DOTALL)  # of those that have a length


def bytes_to_answer(content: bytes, stored: Stored, resize: Resize) -> float:
    """With tiles, an image is kept at their scale, and its answer grows with it."""
    if not resize.tiled:
        return bytes_to_decode(content, stored, max(resize.shape[:2]))
    size = resize.scaled(stored.header.width, stored.header.height).inner_size
    return bytes_to_decode(content, stored, max(size)) + _TILED_PIXEL * math.prod(size)


def bytes_to_decode(content: bytes, stored: Stored, side: int) -> float:
    """For a network whose input has this longer `side`. `stored` is the file's image, or one of its pages."""
    pixels = stored.header.width * stored.header.height
    deep = _COPIES_IF_DEEP * stored.deep_bytes * pixels
    if segments := stored.segments:
        return deep + _PIXEL * pixels + _TIFF_SEGMENT * segments.count + segments.buffer
    with opened(content) as image:
        if image.format in ("JPEG", "MPO"):
            return _coefficients(content, image) + _PIXEL * _drafted_pixels(image, side)
        each = _COSTLY_PIXEL.get(image.format or "", _PIXEL) + _CANVAS * bool(stored.others())
        return deep + each * pixels + (_openjpeg_records(content) if image.format == "JPEG2000" else 0)


def _drafted_pixels(image: Image.Image, side: int) -> int:
    """A JPEG is decoded at a half, a quarter or an eighth of its size."""
    width, height = (max(2 * side, SHOWN * length // max(image.size)) for length in image.size)
    image.draft(None, (width, height))
    return image.width * image.height


def _coefficients(content: bytes, image: Image.Image) -> int:
    """As libjpeg has it, a JPEG has several scans if it is progressive, or if its first lacks a channel."""
    channels = len(image.getbands())
    several = "progressive" in image.info or content[_segment(content, _SCAN)] < channels
    return several * _COEFFICIENT * channels * image.width * image.height


def _openjpeg_records(content: bytes) -> float:
    """They outweigh the pixels where the tiles, the precincts or the code-blocks are small."""
    start = content.index(CODESTREAM)
    right, bottom, left, top, across, down, _, _, channels = struct.unpack_from(">8IH", content, start + 8)
    width, height, style = right - left, bottom - top, _segment(content, _CODING_STYLE, start)
    has_precincts, levels, block_x, block_y = struct.unpack_from(">B4x3B", content, style)
    precincts = content[style + 10 : style + 11 + levels] if has_precincts & 1 else b"\xff" * (levels + 1)
    blocks = 0.0
    for level, precinct in enumerate(reversed(precincts)):  # sides are powers of two; a band has half of a precinct's
        sides = min(block_x + 2, (precinct & 15) - 1), min(block_y + 2, (precinct >> 4) - 1)
        bands = 3 if level < levels else 4
        blocks += bands * math.prod(
            math.ceil(length / tile) * math.ceil(min(tile, length) / 2 ** (level + 1 + side))
            for length, tile, side in zip((width, height), (across, down), sides, strict=True)
        )
    return channels * (_CODE_BLOCK * blocks + _TILE * math.ceil(width / across) * math.ceil(height / down))


def _segment(content: bytes, marker: int, start: int = 0) -> int:
    """Where the fields of the first segment with this marker begin. A thumbnail's lie within another segment."""
    while found := _MARKER.search(content, start):
        if found[1][0] == marker:
            return found.end()
        start = found.start(2) + int.from_bytes(found[2])
    raise ValueError("the file is truncated")
