"""Fetches the next block's input while the multipliers work on this one.

Transforming and packing wait on memory and leave the multipliers idle, and the product does the opposite. So the
microkernel prefetches a few lines before each tile, at the rate that finishes them as the product ends.
"""

from __future__ import annotations

from typing import NamedTuple

from convolva.kernels.compiler.dtypes import I64, PTR, U8
from convolva.kernels.compiler.emit import Emitter, Index, Pointer, Value
from convolva.kernels.compiler.images import ImageArg
from convolva.kernels.compiler.rounding import CACHE_LINE, ceil_div

_STREAMS = 3
_MOST_LINES = 64  # in one burst; more would stall the product


class OutputBlock(NamedTuple):
    """A block of output pixels or tiles, of which each image has `per_image`."""

    first: Value
    length: Index
    per_image: Value

    def span(self, image: ImageArg, lead: int = 0) -> tuple[Pointer, Value]:
        """The same share of an image's memory, `lead` rows further on, and its length."""
        area = image.height * image.width
        start = self.first * area // self.per_image + image.width * lead
        return image.matrix.row(start), area * self.length * image.pitch // self.per_image


def prefetch_queue(e: Emitter, tiles: Value, *spans: tuple[Pointer, Value]) -> Pointer:
    """A queue for the microkernel to work through while it sums this many tiles."""
    queue = e.stack(I64, 2 * _STREAMS)
    for i, (start, length) in enumerate([*spans, *[(e.null, e.value(0))] * (_STREAMS - len(spans))]):
        queue.of(PTR)[2 * i] = start.address
        queue[2 * i + 1] = e.min(ceil_div(length, tiles * start.dtype.per_cache_line), _MOST_LINES)
    return queue


def prefetch_some(e: Emitter, queue: Pointer) -> None:
    with e.when(queue.given):
        for i in range(_STREAMS):
            cursor, lines = Pointer(queue.of(PTR)[2 * i], U8), queue[2 * i + 1]
            for line in e.range(lines):
                (cursor + line * CACHE_LINE).prefetch()
            queue.of(PTR)[2 * i] = (cursor + lines * CACHE_LINE).address
