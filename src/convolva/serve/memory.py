"""The memory that an image takes to decode and shrink, foreseen from its header."""

from __future__ import annotations

from contextlib import suppress

from convolva.data.sources import Stored, UnreadableImage, opened

SHOWN = 1280  # pixels a side, of the image on the page

# Bytes a pixel at the peak, for each format's costliest kind of image, with a margin over what was measured.
_USUAL = 12
_COSTLY = {"WEBP": 18, "AVIF": 24, "HEIF": 18, "JPEG2000": 28}
_COPIES_IF_DEEP = 4  # of its samples, which become floats if alpha is premultiplied
_COEFFICIENT = 2  # for each sample of a progressive JPEG, which are all kept until its last scan


def bytes_a_pixel(content: bytes, stored: Stored, side: int) -> float:
    """For a network whose input has this longer `side`. `stored` is the file's image, or one of its pages."""
    cost: float = _USUAL
    with suppress(UnreadableImage), opened(content) as image:  # Pillow does not open every TIFF
        cost = _COSTLY.get(image.format or "", _USUAL)
        if image.format in ("JPEG", "MPO"):
            pixels = image.width * image.height
            width, height = (max(2 * side, SHOWN * length // max(image.size)) for length in image.size)
            image.draft(None, (width, height))  # it is decoded at a half, a quarter or an eighth of its size
            cost *= image.width * image.height / pixels
            cost += _COEFFICIENT * len(image.getbands()) * ("progressive" in image.info)
    return cost + _COPIES_IF_DEEP * stored.deep_bytes
