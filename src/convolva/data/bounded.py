"""The process that decodes files from strangers, and hands back only the few pixels that a model needs of each.

What a header admits to is refused here, at once. A file can lie, so the parent also watches this process.
"""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import msgspec
from PIL import Image

from convolva.data.resize import Resize
from convolva.data.sources import (
    Header,
    ImageSource,
    Page,
    Shrunk,
    Stored,
    UnreadableImage,
    open_image,
    opened,
    pages_of,
)
from convolva.data.tiles import Scene
from convolva.host.confined import to_parent

SHOWN = 1280  # pixels a side, of an image for a person to look at

# Bytes at the peak, with a margin over what was measured. A pixel's are for each format's costliest usual kind.
_PIXEL = 12
_COSTLY_PIXEL = {"WEBP": 18, "AVIF": 24, "HEIF": 18, "JPEG2000": 28}
_TILED_PIXEL = 12  # at the tiles' scale, for the pixels of objects where those fill a sixth of an image
_CANVAS = 4  # for each pixel of an animation, whose frames are drawn over each other
_COPIES_IF_DEEP = 4  # of its samples, which become floats if alpha is premultiplied
_COEFFICIENT = 2  # for each sample of a progressive JPEG, which are all kept until the last scan


@dataclass(frozen=True, slots=True)
class Bounds:
    pixels: int  # of all pages together
    side: int
    pages: int
    megabytes: float  # to decode one image

    def over_memory(self, takes: str) -> str:
        return (
            f"decoding it {takes} over the limit of {self.megabytes:g} MB of memory (--max-memory); "
            "shrink it, or save it as an ordinary JPEG"
        )


@dataclass(frozen=True, slots=True)
class Job:
    """The first of two messages. The second is the file."""

    resize: Resize
    bounds: Bounds
    shown: bool = False  # whether it is for a person, who sees the first page, and not for the model


@dataclass(frozen=True, slots=True)
class Reply:
    """Unless it is the last, the next follows on any message."""

    image: Shrunk | str  # or why there is none
    page: int | None = None
    last: bool = True


def replies(job: Job, content: bytes) -> Iterator[Reply]:
    try:
        images = _images_within(content, job)[: 1 if job.shown else None]
    except UnreadableImage as error:
        yield Reply(error.reason)
        return
    for source in images:
        try:
            image: Shrunk | str = _shrunk(source, job)
        except UnreadableImage as error:
            image = error.reason
        yield Reply(image, source.number if isinstance(source, Page) else None, source is images[-1])


def foreseen_bytes(content: bytes, stored: Stored, resize: Resize) -> float:
    """`stored` is the file's image, or one of its pages. With tiles, the answer grows with the image."""
    width, height = stored.header.width, stored.header.height
    size = resize.scaled(width, height).inner_size if resize.tiled else (resize.width, resize.height)
    answer, deep = _TILED_PIXEL * math.prod(size) * resize.tiled, _COPIES_IF_DEEP * stored.deep_bytes
    if stored.format in ("JPEG", "MPO"):
        with opened(content) as image:
            coefficients = _COEFFICIENT * len(image.getbands()) * width * height * ("progressive" in image.info)
            # It is decoded at a half, a quarter or an eighth of its size.
            across, down = (max(2 * max(size), SHOWN * side // max(image.size)) for side in image.size)
            image.draft(None, (across, down))
            return answer + coefficients + _PIXEL * image.width * image.height
    canvas = _CANVAS * (stored.format != "TIFF" and bool(stored.others()))
    return answer + (deep + _COSTLY_PIXEL.get(stored.format or "", _PIXEL) + canvas) * width * height


def _images_within(content: bytes, job: Job) -> Sequence[ImageSource]:
    """The image, or the pages of a stack. Raises `UnreadableImage` if their headers are over the bounds."""
    bounds, pixels, refuse = job.bounds, 0, partial(UnreadableImage, "the upload")
    images: Sequence[ImageSource] = pages_of(content, bounds.pages) or [content]
    for image in images:
        try:
            with open_image(image, bounds.pixels) as stored:
                header, needed = stored.header, foreseen_bytes(content, stored, job.resize)
        except UnreadableImage:
            if len(images) == 1:
                raise
            continue  # a page gets an error of its own, and is never decoded
        pixels += header.width * header.height
        if max(header.width, header.height) > bounds.side:
            raise refuse(
                f"{header.width} x {header.height} pixels is over the limit of {bounds.side:,} a side; shrink it"
            )
        if needed > bounds.megabytes * 1e6:
            raise refuse(bounds.over_memory(f"may take {needed / 1e6:,.0f} MB,"))
    if pixels > bounds.pixels:
        limit = f"{bounds.pixels / 1e6:.0f} megapixels"
        raise refuse(f"its {len(images):,} pages together are over the limit of {limit}; split or shrink it")
    return images


def _shrunk(source: ImageSource, job: Job) -> Shrunk:
    resize, most = job.resize, job.bounds.pixels
    if resize.tiled and not job.shown:
        scene = Scene.of(resize, source, most)
        original = scene.layout.placement
        return Shrunk.of(scene.image, original.width, original.height, scene.rescaled)
    # A JPEG is decoded at twice what is needed, and a person can take it as it comes.
    decoded = resize.decode(source, most, partial(Header.within, side=SHOWN // 2) if job.shown else None)
    width, height = decoded.header.width, decoded.header.height
    size = decoded.header.within(SHOWN) if job.shown else resize.place(width, height).inner_size
    return Shrunk.of(decoded.resized(*size), width, height, decoded.rescaled)


def main() -> None:
    Image.new("RGB", (512, 512)).save(first := io.BytesIO(), "jpeg")
    Resize(224, 224).load(first.getvalue())  # so that loading the kernel is not counted against an image
    with suppress(ConnectionError):
        parent = to_parent()
        while True:
            for reply in replies(msgspec.msgpack.decode(parent.receive(), type=Job), parent.receive()):
                parent.send(msgspec.msgpack.encode(reply))
                if not reply.last:
                    parent.receive()


if __name__ == "__main__":
    main()
