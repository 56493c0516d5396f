"""Pooling. Each output row and column has a range of input rows and columns, listed in a table.

Tables make one routine of max, average, adaptive and global pooling with any padding, of nearest-neighbour
upsampling (a range of one), and of the gradient of every average (the ranges turned round).
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from operator import add, or_
from typing import Any, Literal, NamedTuple

import numpy as np

from convolva.kernels.compiler.dtypes import F32, I64
from convolva.kernels.compiler.emit import Emitter, Floats, Pointer, Strip, Value
from convolva.kernels.compiler.images import Image, ImageArg, raster, require_shape
from convolva.kernels.compiler.memory import Address, constant
from convolva.kernels.compiler.program import Partition, PartitionArg, Schedule
from convolva.kernels.compiler.rounding import ceil_div
from convolva.kernels.compiler.routine import Int32s, routine
from convolva.kernels.products.microkernels import panel

Mode = Literal["max", "weigh outputs", "weigh inputs"]


@dataclass(frozen=True)
class Ranges:
    """Along one axis, output `i` covers the inputs from `starts[i]` to before `stops[i]`, times `weights[i]`."""

    starts: np.ndarray
    stops: np.ndarray
    weights: np.ndarray

    @classmethod
    def sliding(
        cls, inputs: int, outputs: int, size: int, stride: int, padding: int = 0, counts_padding: bool = True
    ) -> Ranges:
        starts = np.arange(outputs) * stride - padding
        stops = np.minimum(starts + size, inputs + padding)
        inside = np.maximum(starts, 0), np.minimum(stops, inputs)
        return cls(*inside, 1 / (stops - starts if counts_padding else inside[1] - inside[0]))

    @classmethod
    def adaptive(cls, inputs: int, outputs: int) -> Ranges:
        edges = np.arange(outputs + 1) * inputs
        starts, stops = edges[:-1] // outputs, ceil_div(edges[1:], outputs)
        return cls(starts, stops, 1 / (stops - starts))

    @classmethod
    def nearest(cls, inputs: int, outputs: int) -> Ranges:
        """Rounded in float32, as PyTorch does it."""
        starts = (np.arange(outputs, dtype=np.float32) * (np.float32(inputs) / np.float32(outputs))).astype(int)
        starts = np.minimum(starts, inputs - 1)
        return cls(starts, starts + 1, np.ones(outputs))

    def turned(self, inputs: int) -> Ranges:
        """For each input, the outputs that cover it. The weights stay with those outputs."""
        each = np.arange(inputs)
        return Ranges(
            np.searchsorted(self.stops, each, "right"), np.searchsorted(self.starts, each, "right"), self.weights
        )

    def tile(self, inputs: int, length: int) -> bool:
        """Whether the ranges all have this length, and cover each input once."""
        edges = np.arange(len(self.starts) + 1) * length
        return (
            int(edges[-1]) == inputs
            and np.array_equal(self.starts, edges[:-1])
            and np.array_equal(self.stops, edges[1:])
        )

    def tables(self, inputs: int, outputs: int) -> _Tables:
        if len(self.starts) != outputs or self.starts.min() < 0 or self.stops.max() > inputs:
            raise ValueError("these ranges do not fit the images")
        bounds = np.stack([self.starts, self.stops], axis=1).astype(np.int32)
        return _Tables(constant(bounds), constant(self.weights.astype(np.float32)))


class _Tables(NamedTuple):
    bounds: Address
    weights: Address


class _TablesArg(NamedTuple):
    bounds: Int32s
    weights: Pointer

    def bound(self, index: Value, side: int) -> Value:
        return self.bounds[index * 2 + side].to(I64)

    def covered(self, index: Value, longest: int = 0) -> Iterable[Value]:
        """A `longest` range unrolls the loop. Shorter ones repeat their end, which a maximum does not notice."""
        e, start, stop = index.e, self.bound(index, 0), self.bound(index, 1)
        return [e.min(start + i, stop - 1) for i in range(longest)] if longest else e.range(start, stop)


def _registers(e: Emitter, channels: Value, together: int) -> Iterator[list[Strip]]:
    """Several registers of channels at once share the cost of the loops over the window."""
    whole = channels - channels % (together * e.lanes)
    for first in e.range(0, whole, together * e.lanes):
        yield [e.strip(first + i * e.lanes) for i in range(together)]
    for first in e.range(whole, channels, e.lanes):
        yield [e.strip(first, channels)]


def _below(x: ImageArg, n: Value, top: Value, left: Value) -> list[Floats]:
    """Two pairs of pixels that the next row of small windows will read. The hardware loses track of such short runs."""
    return [x.pixel(n, top + i, left) for i in range(2)]


@routine
def take_small_maxima(
    e: Emitter,
    longest: int,
    *,
    x: ImageArg,
    y: ImageArg,
    down: _TablesArg,
    across: _TablesArg,
    blocks: PartitionArg,
    channels: Value,
) -> None:
    """Of windows that are short enough to unroll."""
    for _, n, row, column in raster(e, *blocks.piece(e.task), y.height, y.width):
        pixels = [x.pixel(n, i, j) for i, j in product(down.covered(row, longest), across.covered(column, longest))]
        target, below = y.pixel(n, row, column), _below(x, n, down.bound(row, 1), across.bound(column, 0))
        for c in e.strips(channels):
            values = [pixel[c] for pixel in pixels]
            is_nan = reduce(or_, map(Value.unordered, values[::2], [*values[1::2], values[-1]]))
            target[c] = e.select(is_nan, math.nan, reduce(e.max, values))
            for pixel in below:
                pixel.prefetch_share(2, c)


@routine
def sum_small_ranges(
    e: Emitter,
    mode: Mode,
    length: int,
    *,
    x: ImageArg,
    y: ImageArg,
    addend: ImageArg,
    down: _TablesArg,
    across: _TablesArg,
    blocks: PartitionArg,
    channels: Value,
) -> None:
    """Of ranges that all have this short `length`. With few channels, loops over them would cost more than the sums."""
    for _, n, row, column in raster(e, *blocks.piece(e.task), y.height, y.width):
        top, left = down.bound(row, 0), across.bound(column, 0)
        places = [(top + i, left + j) for i, j in product(range(length), repeat=2)]
        weighed = places if mode == "weigh inputs" else [(row, column)] * len(places)
        terms = [
            (x.pixel(n, *at), down.weights[i] * across.weights[j]) for at, (i, j) in zip(places, weighed, strict=True)
        ]
        target, added = y.pixel(n, row, column), addend.pixel(n, row, column)
        for c in e.strips(channels):
            total = e.variable(reduce(add, (pixel[c] * weight for pixel, weight in terms)))
            with e.when(addend.data.given):
                total.value += added[c]
            target[c] = total.value
            for pixel in _below(x, n, top + length, left) if length > 1 else ():
                pixel.prefetch_share(length, c)


@routine
def reduce_ranges(
    e: Emitter,
    mode: Mode,
    *,
    x: ImageArg,
    y: ImageArg,
    addend: ImageArg,
    down: _TablesArg,
    across: _TablesArg,
    blocks: PartitionArg,
    spans: PartitionArg,
) -> None:
    """A task is a block of output pixels and a span of channels."""
    index, span_index = divmod(e.task, spans.pieces)
    channel, span = spans.piece(span_index)
    x, y, addend = (image.from_channel(channel) for image in (x, y, addend))
    blank, combine = (e.zeros() - math.inf, e.maximum) if mode == "max" else (e.zeros(), Value.__add__)
    for _, n, row, column in raster(e, *blocks.piece(index), y.height, y.width):
        for strips in _registers(e, span, 4):
            results = [e.variable(blank) for _ in strips]
            for i in down.covered(row):
                line = [e.variable(blank) for _ in strips]  # summing by rows keeps a large average accurate
                for j in across.covered(column):
                    weight = down.weights[i] * across.weights[j] if mode == "weigh inputs" else 1.0
                    for c, partial in zip(strips, line, strict=True):
                        partial.value = combine(partial.value, x.pixel(n, i, j)[c] * weight)
                for result, partial in zip(results, line, strict=True):
                    result.value = combine(result.value, partial.value)
            if mode == "weigh outputs":
                for result in results:
                    result.value *= down.weights[row] * across.weights[column]
            with e.when(addend.data.given):
                for c, result in zip(strips, results, strict=True):
                    result.value += addend.pixel(n, row, column)[c]
            for c, result in zip(strips, results, strict=True):
                y.pixel(n, row, column)[c] = result.value


def _unrolled(*axes: Ranges) -> int:
    longest = max(int((axis.stops - axis.starts).max()) for axis in axes)
    return longest if longest <= 3 else 0


def _reduce(
    s: Schedule, mode: Mode, x: Image, y: Image, down: Ranges, across: Ranges, addend: Image | None = None
) -> None:
    require_shape((x.batch, y.height, y.width, x.channels), y, addend)
    blocks = s.streaming_partition(y.pixels, ceil_div(x.area, y.area) * x.pixel_bytes)
    tables = {"down": down.tables(x.height, y.height), "across": across.tables(x.width, y.width)}
    shared: dict[str, Any] = {"x": x, "y": y, "blocks": blocks, **tables}
    longest = _unrolled(down, across)
    if longest and mode == "max":
        return s.add(take_small_maxima(longest), blocks.pieces, channels=x.channels, **shared)
    if longest and all((axis.stops - axis.starts == longest).all() for axis in (down, across)):
        return s.add(sum_small_ranges(mode, longest), blocks.pieces, addend=addend, channels=x.channels, **shared)
    spans = Partition(x.channels, 1, 1) if y.pixels >= s.threads else s.partition(x.channels, x.channels, panel(s.isa))
    s.add(reduce_ranges(mode), blocks.pieces * spans.pieces, addend=addend, spans=spans, **shared)


def pool(s: Schedule, x: Image, y: Image, down: Ranges, across: Ranges, maximum: bool) -> None:
    rows = int(down.stops[0] - down.starts[0])
    if not maximum and y.pixels == 1 < s.threads <= rows and x.area > x.channels:
        # The layers on either side share out such an image by its rows, so each thread first adds up its own.
        edges = down.starts[0] + np.arange(s.threads + 1) * rows // s.threads
        parts = Image.new(1, s.threads, 1, x.channels)
        _reduce(s, "weigh outputs", x, parts, Ranges(edges[:-1], edges[1:], down.weights.repeat(s.threads)), across)
        x, down, across = parts, replace(Ranges.adaptive(s.threads, 1), weights=np.ones(1)), Ranges.adaptive(1, 1)
    _reduce(s, "max" if maximum else "weigh outputs", x, y, down, across)


def average_gradient(
    s: Schedule, dy: Image, dx: Image, down: Ranges, across: Ranges, addend: Image | None = None
) -> None:
    _reduce(s, "weigh inputs", dy, dx, down.turned(dx.height), across.turned(dx.width), addend)


@routine
def route_to_maxima(
    e: Emitter,
    longest: int,
    tiled: bool,
    *,
    x: ImageArg,
    y: ImageArg,
    dy: ImageArg,
    dx: ImageArg,
    down: _TablesArg,
    across: _TablesArg,
    channels: Value,
) -> None:
    """A task is an image. Each gradient goes to the first pixel that reached its maximum, as in PyTorch.

    Where the windows are `tiled`, each pixel is in exactly one, and is simply written.
    """
    n, cleared = e.task, e.variable(0)

    def clear(stop: Value) -> None:  # just ahead of their use, so that the rows are still in cache
        for pixel in () if tiled else e.range(cleared.value * dx.width, stop * dx.width):
            for c in e.strips(channels):
                dx.pixel(n, 0, pixel)[c] = 0.0
        cleared.value = stop

    for row in e.range(y.height):
        clear(down.bound(row, 1))
        for column in e.range(y.width):
            below = _below(x, n, down.bound(row, 1), across.bound(column, 0)) if longest else []
            for strips in _registers(e, channels, 4):
                peaks = [y.pixel(n, row, column)[c] for c in strips]
                for c, pixel in product(strips, below):
                    pixel.prefetch_share(2, c)
                waiting = [e.variable(dy.pixel(n, row, column)[c]) for c in strips]
                for i in down.covered(row, longest):
                    for j in across.covered(column, longest):
                        for c, peak, gradient in zip(strips, peaks, waiting, strict=True):
                            value = x.pixel(n, i, j)[c]
                            if x.data.dtype != y.data.dtype:
                                value = value.to(y.data.dtype).to(F32)  # rounded as its maximum was
                            hit = value.equals(peak) | value.differs(value)
                            share = e.select(hit, gradient.value, 0.0)
                            dx.pixel(n, i, j)[c] = share if tiled else share + dx.pixel(n, i, j)[c]
                            gradient.value = e.select(hit, 0.0, gradient.value)
    clear(dx.height)


def maximum_gradient(s: Schedule, x: Image, y: Image, dy: Image, dx: Image, down: Ranges, across: Ranges) -> None:
    require_shape(x.shape, dx)
    require_shape(y.shape, dy)
    longest = _unrolled(down, across)
    s.add(
        route_to_maxima(longest, down.tile(x.height, longest) and across.tile(x.width, longest)),
        x.batch,
        x=x,
        y=y,
        dy=dy,
        dx=dx,
        down=down.tables(x.height, y.height),
        across=across.tables(x.width, y.width),
        channels=x.channels,
    )
