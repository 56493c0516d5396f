"""Batches of channels-last images, as the scheduler describes them and as routines receive them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from convolva.kernels.compiler.dtypes import F16, F32, I64, PTR, U8, DType
from convolva.kernels.compiler.emit import Emitter, Floats, Index, Pointer, Strip, Value
from convolva.kernels.compiler.memory import Address, new_buffer
from convolva.kernels.compiler.rounding import ceil_div, round_up

Pair = tuple[int, int]

STORAGE_TYPES = F32, F16, U8  # what an image may hold. Bytes can be read, but not written
_AHEAD = 4096  # bytes


@dataclass(frozen=True)
class Window:
    """How a kernel slides. Each pair is (vertical, horizontal)."""

    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    before: Pair = (0, 0)  # padding above and to the left
    after: Pair = (0, 0)

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def reach(self) -> Pair:
        """Pixels from the first tap to the last."""
        return (self.size[0] - 1) * self.dilation[0] + 1, (self.size[1] - 1) * self.dilation[1] + 1

    def output(self, height: int, width: int) -> Pair:
        axes = zip((height, width), self.before, self.after, self.reach, self.stride, strict=True)
        rows, columns = ((n + before + after - reach) // stride + 1 for n, before, after, reach, stride in axes)
        return rows, columns

    def touching(self, height: int, width: int) -> tuple[Window, range, range]:
        """The window without the outer taps that only ever see padding, and the rows and columns that are left."""
        kept, axes = [], zip(self.size, self.stride, self.dilation, self.before, self.after, strict=True)
        for n, outputs, axis in zip((height, width), self.output(height, width), axes, strict=True):
            size, stride, dilation, before, after = axis
            first = max(0, ceil_div(before - (outputs - 1) * stride, dilation))
            taps = range(first, min(size, (n - 1 + before) // dilation + 1)) or range(size)
            kept.append((len(taps), before - taps.start * dilation, after - (size - taps.stop) * dilation, taps))
        sizes, befores, afters, (rows, columns) = zip(*kept, strict=True)
        return replace(self, size=sizes, before=befores, after=afters), rows, columns

    def reversed(self) -> Window:
        """The window of the data gradient, when the stride is 1."""
        before, after = ((self.reach[0] - 1 - y, self.reach[1] - 1 - x) for y, x in (self.before, self.after))
        return replace(self, before=before, after=after)


@dataclass(frozen=True)
class Image:
    """Pixels in row order, `pitch` elements apart. A wider pitch makes it some of the channels of another."""

    data: Address
    batch: int
    height: int
    width: int
    channels: int
    pitch: int

    def __post_init__(self) -> None:
        if min(self.batch, self.height, self.width, self.channels) < 1 or self.pitch < self.channels:
            raise ValueError(f"not an image: {self}")
        if self.dtype not in STORAGE_TYPES:
            raise TypeError(f"an image cannot hold {self.dtype}")
        self.data.require((self.pixels - 1) * self.pitch + self.channels)

    @classmethod
    def new(cls, batch: int, height: int, width: int, channels: int, dtype: DType = F32) -> Image:
        return cls(new_buffer(batch * height * width * channels, dtype), batch, height, width, channels, channels)

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.height, self.width, self.channels

    @property
    def area(self) -> int:
        return self.height * self.width

    @property
    def pixels(self) -> int:
        return self.batch * self.area

    @property
    def pixel_bytes(self) -> int:
        return self.dtype.nbytes(self.channels)

    def blank(self, dtype: DType = F32) -> Image:
        """A new image of this shape."""
        return Image.new(*self.shape, dtype)

    def some_channels(self, first: int, count: int) -> Image:
        return replace(self, data=self.data + first, channels=count)

    def some_images(self, first: int, count: int) -> Image:
        return replace(self, data=self.data + first * self.area * self.pitch, batch=count)


def require_shape(shape: tuple[int, ...], *images: Image | None) -> None:
    for image in images:
        if image is not None and image.shape != shape:
            raise ValueError(f"expected an image of shape {shape}, got {image.shape}")


class Matrix(NamedTuple):
    """A matrix in a routine. An `Image` passed as one has a row for each pixel."""

    data: Floats
    pitch: Value

    def row(self, index: Index) -> Floats:
        return self.data + index * self.pitch

    def at(self, row: Index, column: Index = 0) -> Matrix:
        """The matrix that starts there. One that was not given stays so."""
        return Matrix((self.row(row) + column).otherwise(self.data, self.data.given), self.pitch)

    def prefetch_beyond(self, first: Value, rows: int, c: Strip) -> None:
        """For a loop that takes these rows side by side, which does not look like a stream to the processor."""
        (self.row(first + rows) + _AHEAD // self.data.dtype.itemsize).prefetch_share(rows, c)

    def either(self, other: Matrix, keep: Value) -> Iterator[Matrix]:
        """This matrix where `keep` holds, and `other` where not. For two types, the loop's body is emitted twice."""
        if other is self:
            yield self
        elif other.data.dtype == self.data.dtype:
            yield Matrix(self.data.otherwise(other.data, keep), keep.e.select(keep, self.pitch, other.pitch))
        else:
            for matrix, condition in ((self, keep), (other, ~keep)):
                with keep.e.when(condition):
                    yield matrix


class ImageArg(NamedTuple):
    """An `Image` in a routine."""

    data: Floats
    height: Value
    width: Value
    pitch: Value

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.data, self.pitch)

    def pixel(self, image: Index, y: Index, x: Index) -> Floats:
        return self.data + (self.width * (self.height * image + y) + x) * self.pitch

    def from_channel(self, channel: Index) -> ImageArg:
        return self._replace(data=self.matrix.at(0, channel).data)


class PixelTable:
    """The addresses of some pixels in each of `lines` rows of an image, with `outside` for any that it does not have.

    Padding then costs the inner loops nothing: they read from a row of zeros, or write to a spare row.
    """

    def __init__(self, image: ImageArg, lines: int, offsets: Sequence[int], outside: Pointer) -> None:
        self.image, self.offsets, self._outside = image, offsets, outside
        self._pitch = round_up(len(offsets), PTR.per_cache_line)
        self._table = image.pitch.e.stack(PTR, lines * self._pitch)

    def locate(self, line: Index, n: Value, y: Value, x: Value, ring: Value | None = None) -> None:
        """Fill a line with the pixel at each offset from `x`, in row `y` of image `n`.

        With a `ring`, the image's memory has only so many rows, which take turns.
        """
        e, image, lanes = x.e, self.image, x.e.isa.lanes_of(PTR)
        table = self._table + line * self._pitch
        start, width = (
            image.pixel(n, y if ring is None else y % ring, x),
            e.select(y.within(image.height), image.width, 0),
        )
        for first in range(0, len(self.offsets), lanes):
            steps = e.constant([*self.offsets, *[0] * lanes][first : first + lanes], I64)
            addresses = (start + steps * image.pitch).otherwise(self._outside, (steps + x).within(width))
            table[e.strip(first, lanes=lanes)] = addresses.address

    def pixel(self, line: Index, index: int) -> Floats:
        return self.image.data.at((self._table + line * self._pitch).follow(index))


def raster(e: Emitter, first: Value, count: Value, height: Value, width: Value) -> Iterator[tuple[Value, ...]]:
    """(i, image, y, x) for `count` cells of a batch of grids, from cell `first`, with no division in the loop."""
    line, x0 = divmod(first, width)
    image, y, x = map(e.variable, (*divmod(line, height), x0))
    for i in e.range(count):
        yield i, image.value, y.value, x.value
        x.value += 1
        with e.when(x.value.equals(width)):
            x.value, y.value = 0, y.value + 1
            with e.when(y.value.equals(height)):
                y.value, image.value = 0, image.value + 1
