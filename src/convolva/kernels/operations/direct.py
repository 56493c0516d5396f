"""Any convolution as a matrix product: a row for each output pixel, times a column for each filter."""

from __future__ import annotations

from convolva.kernels.compiler.dtypes import F32
from convolva.kernels.compiler.emit import Emitter, Floats, Pointer, Value
from convolva.kernels.compiler.images import Image, ImageArg, Matrix, Window
from convolva.kernels.compiler.program import PartitionArg, Schedule
from convolva.kernels.compiler.rounding import ceil_div
from convolva.kernels.compiler.routine import routine
from convolva.kernels.operations.activations import Activation
from convolva.kernels.operations.epilogue import Epilogue
from convolva.kernels.operations.im2col import Grid, Patch, col2im, im2col
from convolva.kernels.products.blocking import split
from convolva.kernels.products.matmul import LeftOperand, multiply
from convolva.kernels.products.microkernels.base import Microkernel
from convolva.kernels.products.packing import MOST_STAGED, WORD, PanelWidth, aligned, line_pitch, staged_rows
from convolva.kernels.products.prefetch import OutputBlock, prefetch_queue
from convolva.kernels.products.weights import PackedWeights, PackedWeightsArg


def left_rows(
    e: Emitter,
    micro: Microkernel,
    known: int,
    rows: Matrix,
    count: Value,
    w: PackedWeightsArg,
    group: Value,
    at: Floats,
) -> tuple[LeftOperand, Floats]:
    """`count` rows as a left operand, packed `at` some scratch if they need it, and what is left of that."""
    if micro.reads(rows.data.dtype):
        return LeftOperand(rows.data, rows.pitch), at
    packed, free = _room(micro, w, count, at)
    micro.pack_rows(e, known, rows, count, w.terms, w.balance + group * w.terms, packed)
    return LeftOperand(packed.data, packed.pitch), free


def _room(micro: Microkernel, w: PackedWeightsArg, count: Value, at: Floats) -> tuple[Matrix, Floats]:
    packed = Matrix(at, micro.line_words(w.terms) | 1)
    return packed, at + aligned(count * packed.pitch)


def _left(
    e: Emitter,
    micro: Microkernel,
    known: int,
    patch: Patch | None,
    x: ImageArg,
    grid: Grid,
    first: Value,
    count: Value,
    w: PackedWeightsArg,
    group: Value,
) -> tuple[LeftOperand, Floats]:
    """The rows of `count` output pixels, packed at the start of the scratch if they need it, and what is left of it."""
    x = w.inputs_of(x, group, patch.channels if patch else w.terms)
    if not patch:
        return left_rows(e, micro, known, x.matrix.at(first), count, w, group, e.scratch)
    (packed, free), balance = _room(micro, w, count, e.scratch), w.balance + group * w.terms
    if micro.reads(F32):
        im2col(patch)(e, image=x, grid=grid, first=first, count=count, matrix=packed)
    else:
        stage = Matrix(free, aligned(w.terms))
        for start, lines in e.blocks(count, staged_rows(e, w.terms)):
            im2col(patch)(e, image=x, grid=grid, first=first + start, count=lines, matrix=stage)
            micro.pack_rows(e, known, stage, lines, w.terms, balance, packed.at(start))
    return LeftOperand(packed.data, packed.pitch), free


@routine
def convolve(
    e: Emitter,
    micro: Microkernel,
    known: int,
    patch: Patch | None,
    last: PanelWidth,
    activation: Activation,
    *,
    x: ImageArg,
    w: PackedWeightsArg,
    y: ImageArg,
    bias: Pointer,
    addend: ImageArg,
    blocks: PartitionArg,
    spans: PartitionArg,
) -> None:
    """A task is a span of filters, on a block of pixels, in one group."""
    group, span_index, block_index = w.task(blocks)
    (first, count), (column, columns) = blocks.piece(block_index), spans.piece(span_index)
    a, free = _left(e, micro, known, patch, x, Grid(y.height, y.width), first, count, w, group)
    b, channel = w.panels(micro, group, column, columns), group * w.columns + column
    bias = (bias + channel).otherwise(e.null, bias.given)
    ahead = OutputBlock(first + count, count, y.height * y.width)
    coming = ahead.span(x, patch.window.reach[0] if patch else 0), ahead.span(addend)
    soon = prefetch_queue(e, micro.tiles(count, w.columns) * w.groups, *coming)
    out, extra = y.matrix.at(first, channel), addend.matrix.at(first, channel)
    multiply(
        e, a, b, last, count, out, then=b.data, soon=soon, bias=bias, addend=extra, activation=activation, spare=free
    )


def forward(s: Schedule, x: Image, w: PackedWeights, y: Image, window: Window, epilogue: Epilogue) -> None:
    micro, patch = w.micro, Patch.of(x, window, w.terms // window.taps)
    line = micro.line_words(w.terms)
    in_cache = s.isa.l2_bytes // WORD.nbytes(line)  # rows of the left operand
    blocks, spans = split(s, y.pixels, w, max(8 * micro.rows, min(34 * micro.rows, in_cache)))
    stage = (MOST_STAGED + 1) * (w.terms + WORD.per_cache_line)
    spare = 0 if y.dtype == F32 else blocks.longest * micro.panel
    s.add(
        convolve(micro, micro.known_length(w.terms), patch, micro.last_panel(w.columns), epilogue.activation),
        tasks=w.groups * blocks.pieces * spans.pieces,
        scratch_bytes=WORD.nbytes(blocks.longest * (line + 1) + stage + spare),
        x=x,
        w=w,
        y=y,
        bias=epilogue.bias,
        addend=epilogue.addend,
        blocks=blocks,
        spans=spans,
    )


@routine
def convolve_transposed(
    e: Emitter,
    micro: Microkernel,
    known: int,
    patch: Patch,
    last: PanelWidth,
    *,
    dy: ImageArg,
    w: PackedWeightsArg,
    dx: ImageArg,
    addend: Matrix,
    images: PartitionArg,
    block: Value,
) -> None:
    """A task owns some whole images in one group, so that no two add to the same pixel."""
    index, group = divmod(e.task, w.groups)
    (image, count), grid = images.piece(index), Grid(dy.height, dy.width)
    area, b = dy.height * dy.width, w.panels(micro, group)
    target, extra = dx.from_channel(group * patch.channels), addend.at(0, group * patch.channels)
    ready = e.variable(image * dx.height)

    def prepare(stop: Value) -> None:  # rows of dx, just ahead of their use so that they are still in cache
        with e.when(target.data.address.differs(extra.data.address)):
            for pixel in e.range(ready.value * dx.width, stop * dx.width):
                for c in e.strips(patch.channels, e.isa.ragged(patch.channels)):
                    value = e.variable(e.zeros())
                    with e.when(extra.data.given):
                        value.value = extra.row(pixel)[c]
                    target.matrix.row(pixel)[c] = value.value
        ready.value = stop

    for start, rows in e.blocks(count * area, block):
        first = image * area + start
        n, y = divmod((first + rows - 1) // dy.width, dy.height)
        prepare(n * dx.height + e.min(y * patch.window.stride[0] + patch.window.reach[0], dx.height))
        a, free = _left(e, micro, known, None, dy, grid, first, rows, w, group)
        patches, coming = Matrix(free, line_pitch(w.columns)), OutputBlock(first + rows, block, area).span(dy)
        soon = prefetch_queue(e, micro.tiles(rows, w.columns) * w.groups, coming)
        multiply(e, a, b, last, rows, patches, then=b.data, soon=soon)
        col2im(patch)(e, image=target, grid=grid, first=first, count=rows, matrix=patches)
    prepare((image + count) * dx.height)


def transposed(s: Schedule, dy: Image, w: PackedWeights, dx: Image, addend: Image | None, window: Window) -> None:
    """dx = addend + the data gradient: each pixel of `dy` gives the gradient of the patch that it was made from."""
    micro, patch = w.micro, Patch.of(dx, window, dx.channels // w.groups)
    block = micro.rows * (8 if WORD.nbytes(w.matrix_words) <= s.isa.l2_bytes else 17)
    images, slack = s.partition(dy.batch, ceil_div(block, dy.area)), WORD.per_cache_line
    s.add(
        convolve_transposed(micro, micro.known_length(w.terms), patch, micro.last_panel(w.columns)),
        tasks=w.groups * images.pieces,
        scratch_bytes=WORD.nbytes(block * (micro.line_words(w.terms) + 1 + w.columns + 2 * slack) + slack),
        dy=dy,
        w=w,
        dx=dx,
        addend=addend,
        images=images,
        block=block,
    )
