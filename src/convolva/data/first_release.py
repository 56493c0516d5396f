"""Images as release 0.1.0 read them, for a run that it began: its weights and its split fit no other reading.

That release knew only what Pillow decodes, so it kept the upper byte of 16-bit colour, and it refused no values.
What this module computes must not change.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from convolva.data.images import MAX_PIXELS, Decoded, Header, ImageSource, UnreadableImage, decode_image
from convolva.data.pixels import Levels, Raster, from_deep_grey, is_deep, to_viewable
from convolva.data.records import Sample
from convolva.data.resize import Resize
from convolva.data.sources import Frame, Page, Shrunk, explained, open_image, opened
from convolva.data.statistics import spread
from convolva.host.threads import in_threads


def released_resize(resize: Resize, samples: Sequence[Sample], pretrained: bool) -> Resize:
    """With the channels and the mapping that the release chose for these training and validation images."""
    grey, deep, cut = True, False, False
    for sample in spread(samples, 64):
        with suppress(UnreadableImage), _with_pillow(sample.image) as image, open_image(sample.image) as stored:
            grey &= is_deep(image) or image.mode in ("1", "L", "LA")
            deep |= is_deep(image)
            cut |= stored.deep_bytes > 0 and not is_deep(image)
    ranges = [found for found in in_threads(_range_of, spread(samples, 1000)) if found] if deep else []
    levels = _levels(min(low for low, _ in ranges), max(high for _, high in ranges)) if ranges else None
    channels = 1 if grey and not pretrained else 3
    # As in a finished model of that release, 12-bit colour is mapped where the network has not learned it dark.
    return replace(resize, channels=channels, levels=levels, exposures=None, upper_byte_from=0 if cut else 4096)


def for_training(resize: Resize) -> Resize:
    """What decodes the images of a run with this resize. Only one that the release began has `upper_byte_from`."""
    if resize.upper_byte_from is None:
        return resize
    return _Released(resize.height, resize.width, resize.fit, resize.channels, resize.levels, tiling=resize.tiling)


@dataclass(frozen=True, slots=True)
class _Released(Resize):
    def decode(
        self,
        source: ImageSource,
        max_pixels: int = MAX_PIXELS,
        needed: Callable[[Header], tuple[int, int]] | None = None,
    ) -> Decoded:
        with _with_pillow(source) as image:
            if image.format not in ("JPEG", "MPO"):
                with open_image(image, max_pixels) as stored:
                    image.load()
                    shown = _mapped(from_deep_grey(image), self.levels) if is_deep(image) else to_viewable(image)
                    return Decoded(shown, stored.header, image.size, stored.coarseness)
        return decode_image(source, needed or (lambda size: self.place(size.width, size.height).inner_size))


@contextmanager
def _with_pillow(source: ImageSource) -> Iterator[Image.Image]:
    if isinstance(source, Image.Image):
        yield source
    elif isinstance(source, np.ndarray):
        with explained(source), open_image(source) as stored:
            pixels = stored.read()
            if isinstance(pixels, Raster):
                pixels = Image.fromarray(pixels.values[..., 0].astype(np.float32)) if stored.grey else _mapped(pixels)
        yield pixels
    else:
        assert not isinstance(source, Shrunk)  # only the server has those
        with opened(source.file if isinstance(source, Page | Frame) else source) as image:
            yield image


def _mapped(raster: Raster, levels: Levels | None = None) -> Image.Image:
    return raster.mapped(levels or _levels(*_extremes(raster.values)))


def _range_of(sample: Sample) -> Levels | None:
    with suppress(UnreadableImage), _with_pillow(sample.image) as image:
        return _extremes(np.asarray(image)) if is_deep(image) else None
    return None


def _extremes(values: np.ndarray) -> Levels:
    finite = values[np.isfinite(values)]
    if not finite.size:
        return 0.0, 0.0
    ranks = [finite.size // 10_000, finite.size - 1 - finite.size // 10_000]
    low, high = np.partition(finite, ranks)[ranks]
    return (float(low), float(high)) if low < high else (float(finite.min()), float(finite.max()))


def _levels(low: float, high: float) -> Levels:
    white = next((top for top in (1, 255, 1023, 4095, 16383, 65535) if high <= top), None)
    if white and low >= 0 and (high - low >= white / 4 or low == high):
        return 0.0, float(white)
    return low, high if high > low else low + 1
