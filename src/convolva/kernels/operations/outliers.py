"""Whether a batch of images has values, such as a no-data value, that stand apart from all the others.

Winograd spreads a pixel's rounding error, or its NaN, over a whole tile, to outputs that do not depend on that pixel.
Each image's two highest powers of two are found by reading every value, which shows one no-data value, however rare or
common. After a layer it has become many values, and those show as a gap in a sample of the batch's pixels.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from convolva.kernels.compiler.dtypes import I32
from convolva.kernels.compiler.emit import Emitter, Pointer, Value
from convolva.kernels.compiler.memory import constant, new_buffer
from convolva.kernels.compiler.program import PartitionArg, Program, Schedule
from convolva.kernels.compiler.routine import Int32s, Int64s, routine

_SAMPLES = 256
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, and never in step with an image's rows
_FEWEST = 32  # values in an image; fewer have gaps by chance, so the batch is taken as a whole
_IGNORED = 3  # of the smallest samples, which may be near zero by chance
# Magnitudes are compared as their bits, which makes a NaN the largest, and a ratio a difference.
_GAP, _INFINITY = 6 << 23, 0xFF << 23  # the first is a factor of 64


def _largest(e: Emitter, values: Pointer, count: Value) -> Value:
    largest = e.variable(e.zeros(I32))
    for k in e.strips(count):
        largest.value = e.max(largest.value, values[k] & 0x7FFFFFFF)
    return largest.value.reduce(e.max)


def _two_highest(e: Emitter, values: Pointer, count: Value) -> tuple[Value, Value]:
    """Of the different exponents."""
    top, second = e.variable(e.zeros(I32)), e.variable(e.zeros(I32))
    for k in e.strips(count):
        exponent = values[k] & _INFINITY
        second.value = e.max(second.value, e.select(exponent.differs(top.value), e.min(exponent, top.value), 0))
        top.value = e.max(top.value, exponent)
    highest = top.value.reduce(e.max)
    return highest, e.select(top.value < highest, top.value, second.value).reduce(e.max)


@routine
def measure_magnitudes(
    e: Emitter,
    *,
    x: Int32s,
    pieces: PartitionArg,
    starts: Int64s,
    samples: Value,
    channels: Value,
    out: Int32s,
    count: Value,
) -> None:
    """The largest magnitude in each sampled pixel, and after those, the two highest powers in each piece."""
    image, piece = divmod(e.task, pieces.pieces)
    first, length = pieces.piece(piece)
    for place, power in enumerate(_two_highest(e, x + (image * pieces.total + first), length)):
        out[samples + 2 * e.task + place] = power
    for i in e.range(e.task, samples, count):
        out[i] = _largest(e, x + starts[i], channels)


@routine
def find_gaps(e: Emitter, *, measured: Int32s, samples: Value, images: Value, each: Value, found: Int32s) -> None:
    """From `measure_magnitudes`, which gave `each` powers for an image. The highest of all joins the samples."""
    found[0], highest = 0, e.variable(e.value(0, I32))
    for image in e.range(images):
        top, second = _two_highest(e, measured + (samples + image * each), each)
        highest.value = e.max(highest.value, top)
        with e.when(top.equals(_INFINITY) | ((top - second > _GAP) & (second > 0))):
            found[0] = 1
    measured[samples] = highest.value
    for i in e.range(samples + 1):
        below, rank = e.variable(e.zeros(I32)), e.variable(e.zeros(I32))
        for k in e.strips(samples + 1):
            smaller = e.select(measured[k] < measured[i], measured[k], 0)
            below.value, rank.value = e.max(below.value, smaller), rank.value + e.min(smaller, 1)
        with e.when((rank.value.reduce() > _IGNORED) & (measured[i] - below.value.reduce(e.max) > _GAP)):
            found[0] = 1


class OutlierTest:
    """For contiguous float32 images, wherever they lie."""

    def __init__(self, s: Schedule, images: int, area: int, channels: int) -> None:
        starts = np.unique((np.arange(_SAMPLES) * _GOLDEN % 1 * images * area).astype(np.int64)) * channels
        images, size = (images, area * channels) if area * channels >= _FEWEST else (1, images * area * channels)
        pieces = s.partition(size, 1 << 16, s.isa.lanes)
        tasks = images * pieces.pieces
        x, measured = new_buffer(images * size, I32), new_buffer(len(starts) + 2 * tasks, I32)
        sampling: dict[str, Any] = {"starts": constant(starts), "samples": len(starts), "channels": channels}
        s.add(measure_magnitudes(), tasks, backwards=True, x=x, out=measured, pieces=pieces, count=tasks, **sampling)
        found = new_buffer(1, I32)
        s.add(
            find_gaps(), 1, measured=measured, samples=len(starts), images=images, each=2 * pieces.pieces, found=found
        )
        self._program = Program(s, [x.buffer, found.buffer])

    def __call__(self, address: int) -> bool:
        found = ctypes.c_int32()
        self._program.run_at([address, ctypes.addressof(found)])
        return bool(found)
