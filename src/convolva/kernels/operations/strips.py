"""Convolutions in a row, a few pixels at a time, so that the wide images between them exist only in a core's cache.

A stencil with a product before it, after it or both, as in an inverted residual block, goes a strip of rows at a time.
Two 1x1 layers, as in a ConvNeXt block, need no whole rows.
"""

from __future__ import annotations

from typing import NamedTuple

from convolva.kernels.compiler.emit import Emitter, Pointer, Value
from convolva.kernels.compiler.images import Image, ImageArg, require_shape
from convolva.kernels.compiler.memory import zeros
from convolva.kernels.compiler.program import Partition, PartitionArg, Schedule
from convolva.kernels.compiler.rounding import ceil_div
from convolva.kernels.compiler.routine import routine
from convolva.kernels.operations import depthwise
from convolva.kernels.operations.convolution import Convolution
from convolva.kernels.operations.depthwise import Sliding, TilesArg
from convolva.kernels.operations.direct import Pixels, Product, scratch_words
from convolva.kernels.operations.epilogue import Epilogue
from convolva.kernels.operations.im2col import Grid, Patch
from convolva.kernels.products.packing import WORD, line_pitch
from convolva.kernels.products.prefetch import OutputBlock
from convolva.kernels.products.weights import PackedWeights, PackedWeightsArg

_BLOCK = 168  # pixels in one product: whole tiles of six or seven rows


class Stage(NamedTuple):
    """A convolution, and where its result would go. Only the last has an addend, and only its output is written."""

    convolution: Convolution
    epilogue: Epilogue
    output: Image

    def product(self, s: Schedule, x: Image) -> tuple[Product, PackedWeights]:
        require_shape(self.convolution.output_shape(x), self.output, self.epilogue.addend)
        w, patch = self.convolution.packed_for_product(s, self.output), Patch.of(x, self.convolution.window, x.channels)
        return Product.of(w, patch, self.epilogue.activation), w


@routine
def convolve_twice(
    e: Emitter,
    one: Product,
    two: Product,
    *,
    x: ImageArg,
    w1: PackedWeightsArg,
    bias1: Pointer,
    w2: PackedWeightsArg,
    bias2: Pointer,
    addend: ImageArg,
    y: ImageArg,
    blocks: PartitionArg,
    reserved: Value,
) -> None:
    (first, count), grid = blocks.piece(e.task), Grid(y.height, y.width)
    hidden = ImageArg(e.scratch + reserved, y.height, y.width, line_pitch(w1.columns))
    pixels, here = Pixels(x, grid, first, count), OutputBlock(first, count, y.height * y.width)
    one.convolve(pixels, w1, hidden.matrix, bias1, None, [here.span(addend), here.span(y)], then=w2.data)
    out, extra = y.matrix.at(first), addend.matrix.at(first)
    two.convolve(Pixels(hidden, grid, e.value(0), count), w2, out, bias2, extra, [one.ahead(pixels)], then=w1.data)


def pair(s: Schedule, x: Image, first: Stage, second: Stage) -> None:
    """Both have 1x1 filters in one group."""
    (one, w1), (two, w2) = first.product(s, x), second.product(s, first.output)
    rows, pitch = w1.micro.rows, line_pitch(first.output.channels)
    blocks = s.partition(x.pixels, max(16 * rows, min(34 * rows, s.isa.l2_bytes // WORD.nbytes(pitch))), rows)
    reserved = max(scratch_words(w, blocks.longest) for w in (w1, w2))
    s.add(
        convolve_twice(one, two),
        tasks=blocks.pieces,
        scratch_bytes=WORD.nbytes(reserved + blocks.longest * pitch),
        x=x,
        w1=w1,
        bias1=first.epilogue.bias,
        w2=w2,
        bias2=second.epilogue.bias,
        addend=second.epilogue.addend,
        y=second.output,
        blocks=blocks,
        reserved=reserved,
    )


class _Strip(NamedTuple):
    """The input of the stencil, and the scratch: what the products reserve, a ring of input rows, the output rows."""

    height: int
    width: int
    channels: int
    reserved: int  # words
    ring: int
    rows: int


class _StripArg(NamedTuple):
    """`_Strip` in a routine."""

    height: Value
    width: Value
    channels: Value
    reserved: Value
    ring: Value
    rows: Value


def _one_image(image: ImageArg, n: Value) -> ImageArg:
    return image._replace(data=image.matrix.at(n * image.height * image.width).data)


@routine
def convolve_strips(
    e: Emitter,
    before: Product | None,
    sliding: Sliding,
    after: Product | None,
    *,
    x: ImageArg,
    w1: PackedWeightsArg,
    bias1: Pointer,
    taps: Pointer,
    bias2: Pointer,
    w3: PackedWeightsArg,
    bias3: Pointer,
    addend: ImageArg,
    y: ImageArg,
    bands: PartitionArg,
    strip: _StripArg,
    zeros: Pointer,
) -> None:
    """A task is a band of one image. Only the rows that two bands share are computed twice."""
    n, band = divmod(e.task, bands.pieces)
    (top, height), stencil, pitch = bands.piece(band), sliding.stencil, line_pitch(strip.channels)
    x, addend, y = (_one_image(image, n) for image in (x, addend, y))
    ring = ImageArg(e.scratch + strip.reserved, strip.height, strip.width, pitch)
    ready, one = e.variable(0), e.value(1)  # rows of the ring before `ready` are there, or not needed

    def fill_ring(product: Product, start: Value, stop: Value) -> None:
        ready.value = e.max(ready.value, start)
        with e.repeat() as as_long_as:
            as_long_as(ready.value < stop)
            place = ready.value % strip.ring
            count = e.min(stop - ready.value, strip.ring - place)
            for first, length in e.blocks(count * strip.width, _BLOCK):
                block = Pixels(x, Grid(strip.height, strip.width), ready.value * strip.width + first, length)
                out = ring.matrix.at(place * strip.width + first)
                product.convolve(block, w1, out, bias1, None, [product.ahead(block)])
            ready.value += count

    def project(product: Product, source: ImageArg, start: Value, pixels: Value) -> None:
        for first, length in e.blocks(pixels, _BLOCK):
            block = Pixels(source, Grid(y.height, y.width), start + first, length)
            following = OutputBlock(block.first + length, length, y.height * y.width)
            out, extra = y.matrix.at(block.first), addend.matrix.at(block.first)
            product.convolve(block, w3, out, bias3, extra, [following.span(y), following.span(addend)])

    for offset, rows in e.blocks(height, strip.rows):
        row = top + offset
        if before:
            last = stencil.source_row(row + rows - 1, stencil.window.size[0] - 1)
            fill_ring(before, stencil.source_row(row, 0), e.min(last + 1, strip.height))
        # In the scratch, it is an image of which only these rows exist.
        target = ImageArg(ring.pixel(0, strip.ring, -(row * y.width)), y.height, y.width, pitch) if after else y
        depthwise.slide(sliding)(
            e,
            0,
            x=ring if before else x,
            ring=strip.ring,
            taps=taps,
            y=target,
            bias=bias2,
            addend=None if after else addend,
            spans=PartitionArg(strip.channels, one, one),
            tiles=TilesArg(PartitionArg(rows, one, one), PartitionArg(stencil.runs(y.width), one, one), row),
            zeros=zeros,
        )
        if after:
            project(after, target, row * y.width, rows * y.width)


def around_stencil(s: Schedule, x: Image, before: Stage | None, middle: Stage, after: Stage | None) -> None:
    """The one `before` has one group, and the one `after` has 1x1 filters too."""
    source, last, window = before.output if before else x, after or middle, middle.convolution.window
    require_shape(middle.convolution.output_shape(source), middle.output, middle.epilogue.addend)
    one, w1 = before.product(s, x) if before else (None, None)
    three, w3 = after.product(s, middle.output) if after else (None, None)
    y, pitch, blank = last.output, line_pitch(source.channels), zeros(source.channels)

    def ring(rows: int) -> int:
        return min((rows - 1) * window.stride[0] + window.reach[0], source.height) if before else 0

    def words(rows: int) -> int:
        return (ring(rows) * source.width + (rows * y.width if after else 0)) * pitch

    bands = s.partition(y.height, 64) if x.batch % s.threads else Partition(y.height, 1, 1)
    most = max(n for n in range(1, depthwise.TALLEST + 1) if n == 1 or WORD.nbytes(words(n)) <= s.isa.l2_bytes)
    rows = ceil_div(bands.longest, ceil_div(bands.longest, most))
    reserved = max(pitch, *(scratch_words(w, _BLOCK) for w in (w1, w3) if w))
    sliding = Sliding.of(s.isa, window, middle.convolution.filters.inputs, middle.output, middle.epilogue)
    s.add(
        convolve_strips(one, sliding._replace(reads_ring=bool(before), writes_cache=bool(after)), three),
        tasks=x.batch * bands.pieces,
        scratch_bytes=WORD.nbytes(reserved + words(rows)),
        x=x,
        w1=w1,
        bias1=before and before.epilogue.bias,
        taps=middle.convolution.taps(s),
        bias2=middle.epilogue.bias or blank,
        w3=w3,
        bias3=after and after.epilogue.bias,
        addend=last.epilogue.addend,
        y=y,
        bands=bands,
        strip=_Strip(source.height, source.width, source.channels, reserved, ring(rows), rows),
        zeros=blank,
    )
