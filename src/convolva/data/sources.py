"""Opening whatever is given as an image, as far as its header: a file, its bytes, a page, a frame or an array."""

from __future__ import annotations

import io
import logging
import math
import os
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from convolva.data.deep_colour import deep_reader
from convolva.data.pixels import Raster, from_array, from_deep_grey, is_deep
from convolva.errors import InputError

if TYPE_CHECKING:
    from convolva.data.tiff import Directory

MAX_PIXELS = 178_956_970  # Pillow's own limit
# Pillow warns from half of its limit, which phone cameras have passed.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Without a handler, these print their remarks on a file's oddities, and do not say which file.
for _library in ("tifffile", "imagecodecs"):
    logging.getLogger(_library).addHandler(logging.NullHandler())

# Not everything that Pillow knows: for EPS it would hand the file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")
_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")  # the further images of a phone's JPEG are previews and depth maps
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_UNKNOWN_COARSENESS = 30.0  # for lossy formats that do not say: that of JPEG at quality 30
_LARGEST_SPARE_TILE = 4096 * 4096
_SMALLEST_TILE = 16 * 16  # that TIFF allows


@dataclass(frozen=True, slots=True)
class Page:
    """One page of a TIFF stack."""

    file: str | os.PathLike[str] | bytes
    number: int  # from 0
    directory: Directory


@dataclass(frozen=True, slots=True, eq=False)
class Video:
    """One reading of a video file."""

    file: str


@dataclass(frozen=True, slots=True, eq=False)
class Frame:
    """One frame of a video. Where that is damaged it has no time or size, and `read` raises a ValueError."""

    video: Video
    number: int | None  # from 0, and None for the file as a whole
    time: float | None  # seconds from the first frame
    width: int  # when it is upright
    height: int
    read: Callable[[], Image.Image | Raster]

    @property
    def file(self) -> str:
        return self.video.file


@dataclass(frozen=True, slots=True)
class Shrunk:
    """An image that another process has decoded for a model: upright, on its scale, and at the size that it needs."""

    mode: str
    size: tuple[int, int]
    pixels: bytes
    original: Header
    rescaled: float | None  # the factor that brought its values to the model's scale

    @classmethod
    def of(cls, image: Image.Image, width: int, height: int, rescaled: float | None) -> Shrunk:
        return cls(image.mode, image.size, image.tobytes(), Header(width, height), rescaled)

    @property
    def image(self) -> Image.Image:
        return Image.frombytes(self.mode, self.size, self.pixels)


ImageSource = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | Page | Frame | Shrunk


class UnreadableImage(InputError):
    """An image that cannot be read. `reason` is the message without the file's name."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.reason = reason

    def __str__(self) -> str:
        return ": ".join(self.args)


@dataclass(frozen=True, slots=True)
class Header:
    """An image's upright size, and the EXIF orientation (1 to 8) in which it is stored."""

    width: int
    height: int
    orientation: int = 1

    @classmethod
    def of(cls, size: tuple[int, int], orientation: Any) -> Header:
        """From the stored width and height, and whatever the file has for an orientation."""
        orientation = int(orientation) if orientation in range(1, 9) else 1
        width, height = size[::-1] if orientation >= 5 else size
        return cls(width, height, orientation)

    @property
    def sideways(self) -> bool:
        return self.orientation >= 5

    def within(self, side: int) -> tuple[int, int]:
        """The width and height, shrunk if need be to at most this many pixels."""
        scale = min(side / max(self.width, self.height), 1)
        return max(round(self.width * scale), 1), max(round(self.height * scale), 1)


@dataclass(frozen=True, slots=True)
class Stored:
    """An image that is open, and not yet decoded."""

    header: Header
    grey: bool
    deep_bytes: int  # a pixel, if `read` gives a `Raster`, and otherwise 0
    read: Callable[[], Image.Image | Raster]  # as it is stored: perhaps on its side
    coarseness: float = 0.0  # the step to which compression rounded it; 0 if it is lossless
    others: Callable[[], str | None] = lambda: None  # what the file has after this image, such as "3 pages"
    format: str | None = None  # of its file, as Pillow names it


def pages_of(source: ImageSource, most: float = math.inf) -> list[Page]:
    """The pages of a TIFF that has several, and none for anything else. Raises `UnreadableImage`."""
    if not isinstance(source, bytes) and not (isinstance(source, str | os.PathLike) and os.path.isfile(source)):  # noqa: PTH113 (Path raises for a name that is too long)
        return []
    with explained(source), _binary(source) as file:
        if file.read(4) not in _TIFF_STARTS:
            return []
        from convolva.data.tiff import Tiff

        directories = list(Tiff(file).pages(most))
    return [Page(source, *numbered) for numbered in enumerate(directories)] if len(directories) > 1 else []


@contextmanager
def open_image(source: ImageSource, max_pixels: int = MAX_PIXELS) -> Iterator[Stored]:
    """A failure, here or in the block, raises `UnreadableImage`. A whole stack stands for its first page."""
    if not isinstance(source, str | os.PathLike | bytes | Image.Image | np.ndarray | Page | Frame):
        raise InputError(f"a {type(source).__name__} is not an image: pass a path, bytes, a Pillow image or an array")
    with explained(source):
        if isinstance(source, Frame):
            yield _of_pixels(source.read(), max_pixels)
            return
        if isinstance(source, Image.Image | np.ndarray):
            yield _of_pixels(from_array(source) if isinstance(source, np.ndarray) else source, max_pixels)
            return
        with _binary(source.file if isinstance(source, Page) else source) as file:
            start = file.read(12)
            if start[:4] in _TIFF_STARTS:
                yield _of_tiff(file, source.directory if isinstance(source, Page) else None, max_pixels)
            else:
                yield _of_file(file, start, max_pixels)


@contextmanager
def opened(file: str | os.PathLike[str] | bytes) -> Iterator[Image.Image]:
    """A file as Pillow has it, with its palette and metadata. A failure raises `UnreadableImage`."""
    with explained(file), _binary(file) as binary:
        yield _with_pillow(binary, binary.read(12))


@contextmanager
def explained(source: ImageSource) -> Iterator[None]:
    """Whatever goes wrong in the block is an `UnreadableImage` that names the source."""
    file = source.file if isinstance(source, Page | Frame) else source
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # decoders report damage as anything from SyntaxError to struct.error
        name = os.fspath(file) if isinstance(file, str | os.PathLike) else "the image"
        raise UnreadableImage(name, _explain(error)) from error


def _binary(file: str | os.PathLike[str] | bytes) -> IO[bytes]:
    return io.BytesIO(file) if isinstance(file, bytes) else Path(file).open("rb")


def _of_pixels(pixels: Image.Image | Raster, max_pixels: int) -> Stored:
    if isinstance(pixels, Raster):
        height, width, channels = pixels.values.shape
        _check_size(width, height, max_pixels)
        return Stored(Header(width, height), channels == 1, channels * pixels.values.itemsize, lambda: pixels)
    _check_size(*pixels.size, max_pixels)
    if is_deep(pixels):
        return Stored(
            _header(pixels), True, 2 if pixels.mode.startswith("I;16") else 4, partial(from_deep_grey, pixels)
        )
    return Stored(_header(pixels), pixels.mode in ("1", "L", "LA"), 0, lambda: pixels, _coarseness(pixels))


def _of_file(file: IO[bytes], start: bytes, max_pixels: int) -> Stored:
    image = _with_pillow(file, start)
    stored = replace(_of_pixels(image, max_pixels), format=image.format)
    if read := deep_reader(image, file):
        # Pillow calls a PNG's 16-bit grey with alpha RGBA.
        grey = stored.grey or image.tile[0].args == "LA;16B"
        stored = replace(stored, grey=grey, deep_bytes=2 * len(image.mode), read=lambda: Raster.of(read()))
    if image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False):
        return replace(stored, others=lambda: "several frames")
    return stored


def _of_tiff(file: IO[bytes], directory: Directory | None, max_pixels: int) -> Stored:
    from convolva.data.tiff import Tiff

    def others() -> str | None:
        count = 1 if directory else sum(1 for _ in tiff.pages())
        return f"{count:,} pages" if count > 1 else None

    tiff = Tiff(file)
    page = tiff.page(directory or next(tiff.pages()))
    _check_size(*page.size, max_pixels)
    if max(page.segment_pixels, _SMALLEST_TILE * page.segments) > max(max_pixels, _LARGEST_SPARE_TILE):
        raise ValueError("its tiles or strips are too large or too many; save it with tiles of 256 x 256")
    if page.needs_pillow:
        image = Image.open(file, formats=["TIFF"])
        image.seek(page.directory.index)
        stored = _of_pixels(image, max_pixels)
    else:
        stored = Stored(Header.of(page.size, page.orientation), page.grey, page.deep_bytes, page.read)
    return replace(stored, others=others, format="TIFF")


def _with_pillow(file: IO[bytes], start: bytes) -> ImageFile.ImageFile:
    if not start:
        raise ValueError("the file is empty")
    try:
        image = Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        if start[4:8] != b"ftyp" or start[8:] not in _HEIC_BRANDS:
            raise
        _register_heic()
        image = Image.open(file, formats=["HEIF"])
    _widen_transparent_grey(image)
    return image


def _header(image: Image.Image) -> Header:
    # Pillow turns a TIFF upright by itself. The base class's method, unlike PNG's, decodes nothing.
    try:
        orientation = 1 if image.format == "TIFF" else Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # viewers show an image whose EXIF block is damaged
        orientation = 1
    return Header.of(image.size, orientation)


def _coarseness(image: Image.Image) -> float:
    if tables := getattr(image, "quantization", None):
        luma = tables[min(tables)]
        # The low frequencies, which survive shrinking.
        return sum(sum(luma[row : row + 4]) for row in (0, 8, 16, 24)) / 16
    return _UNKNOWN_COARSENESS if image.format in ("WEBP", "AVIF", "HEIF", "GIF", "JPEG2000") else 0.0


def _widen_transparent_grey(image: ImageFile.ImageFile) -> None:
    """Pillow widens a PNG's 2-bit and 4-bit pixels to 8 bits, but not the value that is transparent."""
    if image.format == "PNG" and image.mode == "L" and "transparency" in image.info:
        white = {"L;2": 3, "L;4": 15}.get(str(image.tile[0].args), 255)
        if image.info["transparency"] <= white:
            image.info["transparency"] *= 255 // white


def _register_heic() -> None:
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        raise ValueError("HEIC images need an extra: pip install 'convolva[heic]'") from None
    register_heif_opener()


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if not width * height:
        raise ValueError("the image has no pixels")
    if width * height > max_pixels:
        limit = f"{max_pixels / 1e6:.0f} megapixels"
        raise ValueError(f"{width} x {height} pixels is over the limit of {limit}; shrink it")


def _explain(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"the image is over the limit of {MAX_PIXELS / 1e6:.0f} megapixels; shrink it"
    if isinstance(error, UnidentifiedImageError):
        return "not a JPEG, PNG, WebP, BMP, GIF, TIFF, AVIF or HEIC image, or its start is damaged"
    if isinstance(error, FileNotFoundError):
        return "there is no such file"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    if "truncated" in str(error).lower():
        return "the file ends in the middle of the image"
    return str(error) if isinstance(error, ValueError) else f"the file is damaged ({error})"
