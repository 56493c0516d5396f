"""Every image decoded once, at the network's size."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from convolva.data.duplicates import THUMBNAIL, Fingerprints, thumbnail
from convolva.data.images import Decoded, UnreadableImage, is_off_scale
from convolva.data.miniatures import miniature, miniatures_for
from convolva.data.ranges import ValueRange
from convolva.data.records import Finding, Sample
from convolva.data.resize import Placement, Resize
from convolva.data.scenes import Scenes
from convolva.data.shared_levels import check_levels
from convolva.data.spill import MEMORY_LIMIT, SpillingArray
from convolva.errors import InputError
from convolva.host.threads import in_threads

Advance = Callable[[int], object]  # told of each few images done, to move a progress bar

_CHUNK_BYTES = 1 << 20
_CHUNK_IMAGES = 64


@dataclass(frozen=True, slots=True, eq=False)
class Store:
    """The readable samples, with their pixels. Every index is a position in `samples`."""

    resize: Resize
    samples: tuple[Sample, ...]
    placements: tuple[Placement, ...]
    fingerprints: Fingerprints
    findings: tuple[Finding, ...]  # on images that are left out, rescaled or used in part, and on a range too wide
    left_out: tuple[Sample, ...]
    _pixels: SpillingArray
    _rows: np.ndarray
    _miniatures: SpillingArray
    scenes: Scenes | None = None  # with a tiled resize, whose pixels above are only overviews

    def __len__(self) -> int:
        return len(self.samples)

    def samples_at(self, indices: Sequence[int] | np.ndarray) -> list[Sample]:
        return [self.samples[index] for index in indices]

    def take(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """A new uint8 array, images x height x width x channels."""
        return self._pixels.take(self._rows[np.asarray(indices, np.intp)])

    def inputs(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """What a network is given of each image: all of it, or one of its tiles."""
        return self.scenes.middles(indices) if self.scenes else self.take(indices)

    def miniatures(self, indices: np.ndarray) -> np.ndarray:
        """Small grey squares, whatever the network's size. Only images that came from files have one."""
        return self._miniatures.take(self._rows[indices])


def decode(
    samples: Sequence[Sample], resize: Resize, advance: Advance | None = None, memory_limit: int = MEMORY_LIMIT
) -> Store:
    """Decode the images on every core. Unreadable ones are named in `findings` and left out."""
    pixels = SpillingArray(len(samples), resize.shape, np.uint8, memory_limit)
    thumbnails = np.zeros((len(samples), *THUMBNAIL), np.uint8)
    coarseness = np.zeros(len(samples), np.float32)
    remarks: dict[int, list[Finding]] = {}
    ranges: dict[int, ValueRange] = {}
    miniatures = miniatures_for(len(samples))
    unmoved = resize.place(resize.width, resize.height)
    step = max(1, min(_CHUNK_IMAGES, _CHUNK_BYTES // (resize.height * resize.width * resize.channels)))

    def decode_one(index: int, into: np.ndarray) -> Placement | Finding:
        name, source = samples[index].name, samples[index].image
        ready = isinstance(source, np.ndarray) and source.dtype == np.uint8 and not resize.exposures
        if ready and (planes := np.atleast_3d(np.asarray(source))).shape == into.shape:
            into[:] = planes
            return unmoved
        try:
            decoded = resize.decode(source)
        except UnreadableImage as error:
            kind = "off-scale" if is_off_scale(error) else "unreadable"
            return Finding(kind, f"{name} is left out: {error.reason}", (name,))
        if found := list(_remarks(name, decoded)):
            remarks[index] = found
        if decoded.values:
            ranges[index] = decoded.values
        placement = resize.place(decoded.header.width, decoded.header.height)
        image = decoded.resized(*placement.inner_size)
        into[:] = resize.pad(image, placement)
        thumbnails[index], coarseness[index] = thumbnail(image), decoded.coarseness
        miniatures.write(index, miniature(decoded, image)[None])
        return placement

    def decode_chunk(start: int) -> list[Placement | Finding]:
        chunk = np.zeros((min(step, len(samples) - start), *resize.shape), np.uint8)
        results = [decode_one(start + offset, into) for offset, into in enumerate(chunk)]
        pixels.write(start, chunk)
        return results

    results: list[Placement | Finding] = []
    for done in in_threads(decode_chunk, range(0, len(samples), step)):
        results += done
        if advance:
            advance(len(done))

    placements = tuple(result for result in results if isinstance(result, Placement))
    findings = tuple(result for result in results if isinstance(result, Finding))
    if not placements:
        raise InputError(f"no image could be read. {findings[0].message}" if findings else "there are no images")
    findings += tuple(finding for index in sorted(remarks) for finding in remarks[index])
    if ranges and resize.levels:
        findings += tuple(check_levels({samples[index].name: ranges[index] for index in sorted(ranges)}, resize.levels))
    readable = np.array([isinstance(result, Placement) for result in results])
    kept = tuple(compress(samples, readable))
    sizes = np.array([(placement.width, placement.height) for placement in placements])
    sources = tuple(sample.image for sample in kept)
    fingerprints = Fingerprints(sources, thumbnails[readable], sizes, coarseness[readable], resize)
    lost = tuple(compress(samples, ~readable))
    rows, scenes = np.flatnonzero(readable), Scenes(resize, sources, sizes.tolist()) if resize.tiled else None
    return Store(resize, kept, placements, fingerprints, findings, lost, pixels, rows, miniatures, scenes)


def _remarks(name: str, decoded: Decoded) -> Iterator[Finding]:
    if decoded.others:
        message = f"{name} has {decoded.others}, and only the first is used; to use the others, save each as a file"
        yield Finding("pages", message, (name,))
    if decoded.spare:
        message = f"{name} has a further channel that holds data, not transparency, and is left out"
        yield Finding("channels", f"{message}; to use it, save the one or three channels that matter", (name,))
    if decoded.rescaled:
        message = f"{name} is not on the scale of the training images, so its values are multiplied by"
        yield Finding("rescaled", f"{message} {decoded.rescaled:.4g}", (name,))
