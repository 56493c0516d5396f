"""What Pillow does not make of a TIFF: which of its images are pages, deep colour, and any page without a search."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO

import numpy as np
import tifffile
from PIL import ExifTags, Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffPage

from convolva.data.pixels import Raster

_GDAL_NODATA = 42113
_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_CUT_SHORT = "the file ends in the middle of the image"


@dataclass(frozen=True, slots=True)
class Directory:
    """Where a page is. A TIFF is a chain of directories, each with the tags of one image."""

    index: int
    offset: int
    plane: int = 0  # ImageJ past 4 GB, and MetaMorph, put all the pages' pixels after the one directory


class Tiff:
    def __init__(self, file: IO[bytes]) -> None:
        file.seek(0)
        # For these dialects tifffile would read every directory at once, or open the files that this one names.
        self._tiff = tifffile.TiffFile(file, is_ome=False, is_lsm=False, is_ndpi=False, is_scanimage=False)
        self._file = self._tiff.filehandle
        if not self._tiff.pages:
            raise ValueError(_CUT_SHORT)

    def pages(self, most: float = math.inf) -> Iterator[Directory]:
        """All but thumbnails, masks and the levels of a pyramid. Where the chain breaks, a page that cannot be read."""
        first, last = self._tiff.pages.first, None
        for directory in self._chain(most):
            try:
                tags = self._tags(directory)
            except ValueError:
                yield directory
                return
            if not (tags.is_reduced or tags.is_mask or (last and _is_level_of(last, tags))):
                last = tags
                yield directory
        if last is None:
            yield Directory(0, first.offset)
        elif last is first:
            planes = self._planes()
            _check_count(planes, most)
            yield from (Directory(0, first.offset, plane) for plane in range(1, planes))

    def page(self, directory: Directory) -> TiffImage:
        return TiffImage(self._tags(directory), directory)

    def _chain(self, most: float) -> Iterator[Directory]:
        """tifffile's own walk only logs a broken link, and follows a long circle for ever."""
        layout, offset, seen = self._tiff.tiff, self._tiff.pages.first.offset, set[int]()
        while offset and offset not in seen:
            _check_count(len(seen) + 1, most)
            yield Directory(len(seen), offset)
            seen.add(offset)
            self._file.seek(offset)
            (tags,) = struct.unpack(layout.tagnoformat, self._file.read(layout.tagnosize))
            self._file.seek(offset + layout.tagnosize + tags * layout.tagsize)
            (offset,) = struct.unpack(layout.offsetformat, self._file.read(layout.offsetsize).ljust(layout.offsetsize))

    def _tags(self, directory: Directory) -> TiffPage:
        if directory.index == 0:
            return self._tiff.pages.first
        if directory.offset >= self._file.size:
            raise ValueError(_CUT_SHORT)
        self._file.seek(directory.offset)
        return TiffPage(self._tiff, directory.index)

    def _planes(self) -> int:
        first = self._tiff.pages.first
        if not (first.is_imagej or first.is_stk or first.is_shaped) or not first.is_final:
            return 1
        if len(list(self._chain(math.inf))) > 1:
            return 1
        declared = (self._tiff.imagej_metadata or {}).get("images") or self._tiff.series[0].size // first.size
        held = (self._file.size - first.dataoffsets[0]) // first.nbytes
        return min(declared, held + 1)  # in a file that is cut short, the last says so


class TiffImage:
    """One page, before it is decoded."""

    def __init__(self, tags: TiffPage, directory: Directory) -> None:
        self._tags, self.directory = tags, directory
        self.size = tags.imagewidth, tags.imagelength
        self.orientation = tags.tags.valueof(ExifTags.Base.Orientation, 1)
        # Strips or tiles. Each is decoded whole, and a tile may be larger than its image.
        self.segments = len(tags.dataoffsets)
        self.segment_pixels = tags.tilewidth * tags.tilelength * tags.tiledepth or tags.imagewidth * tags.rowsperstrip
        size = 1 if tags.dtype is None or tags.photometric == PHOTOMETRIC.PALETTE else tags.dtype.itemsize
        self.deep_bytes = size * tags.samplesperpixel if size > 1 else 0
        self.grey = tags.photometric in _GREY and self._bands < 3

    @property
    def needs_pillow(self) -> bool:
        """Pillow knows more colour models, but reaches a page only by reading all those before it."""
        tags = self._tags
        if self.deep_bytes:
            return tags.photometric not in (*_GREY, PHOTOMETRIC.RGB)
        later = self.directory.index or self.directory.plane
        bands = tags.photometric == PHOTOMETRIC.MINISBLACK and self._bands > 1
        plain = tags.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)
        plain &= tags.bitspersample == 8 and tags.dtype == np.uint8 and EXTRASAMPLE.ASSOCALPHA not in tags.extrasamples
        return not (plain and (later or bands))

    def read(self) -> Image.Image | Raster:
        """As it is stored: perhaps on its side."""
        tags, bands = self._tags, self._bands
        if bands not in (1, 3) or tags.samplesperpixel > 6:
            count = max(bands, tags.samplesperpixel)
            raise ValueError(f"it has {count} bands, and only grey or RGB can be read; save the one or three to use")
        if tags.imagedepth > 1:
            raise ValueError(f"it is a volume of {tags.imagedepth} slices; save them as the pages of a stack")
        if tags.dtype is None or tags.dtype.kind == "c":
            raise ValueError("its samples are not real numbers of a known size")
        planes, _, height, width, interleaved = tags.shaped
        samples = np.moveaxis(self._samples().reshape(planes, height, width, interleaved), 0, 2)
        samples = samples.reshape(height, width, -1)[..., : bands + self._has_alpha]
        if tags.photometric == PHOTOMETRIC.PALETTE and tags.colormap is not None:
            return Image.fromarray((tags.colormap.T >> 8).astype(np.uint8)[samples[..., 0]])
        if not self.deep_bytes:
            return Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)
        no_data = tags.nodata if _GDAL_NODATA in tags.tags else None
        raster = Raster.of(samples, EXTRASAMPLE.ASSOCALPHA in tags.extrasamples, no_data)
        return replace(raster, spare=True) if tags.samplesperpixel > samples.shape[2] else raster

    @property
    def _has_alpha(self) -> bool:
        tags = self._tags
        if tags.photometric == PHOTOMETRIC.RGB:
            return tags.samplesperpixel > 3 and tags.extrasamples[:1] != (EXTRASAMPLE.UNSPECIFIED,)
        return tags.extrasamples[-1:] in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))

    @property
    def _bands(self) -> int:
        """GDAL calls three bands of 16 bits grey with two extras."""
        return 3 if self._tags.photometric == PHOTOMETRIC.RGB else self._tags.samplesperpixel - self._has_alpha

    def _samples(self) -> np.ndarray:
        tags, file = self._tags, self._tags.parent.filehandle
        if tags.is_final:
            start = tags.dataoffsets[0] + self.directory.plane * tags.nbytes
            if start + tags.nbytes > file.size:
                raise ValueError(_CUT_SHORT)
            file.seek(start)
            return file.read_array(np.dtype(tags.dtype).newbyteorder(tags.parent.byteorder), tags.size)
        ends = (offset + count for offset, count in zip(tags.dataoffsets, tags.databytecounts, strict=False))
        if (tags.is_tiled or tags.compression != COMPRESSION.NONE) and max(ends, default=0) > file.size:
            raise ValueError(_CUT_SHORT)
        return tags.asarray(maxworkers=1)  # callers already give each image a thread


def _is_level_of(page: TiffPage, other: TiffPage) -> bool:
    """Slide scanners do not flag the levels that follow a tiled image: the same shape, at half the size or less."""
    scale = other.imagewidth / max(page.imagewidth, 1)
    return page.is_tiled and scale < 0.55 and abs(other.imagelength - scale * page.imagelength) <= 2


def _check_count(count: int, most: float) -> None:
    if count > most:
        raise ValueError(f"the stack is over the limit of {most:,} pages; split it")
