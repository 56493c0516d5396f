"""Any convolution as a matrix product: a row for each output pixel, times a column for each filter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from convolva.kernels.compiler.dtypes import F32
from convolva.kernels.compiler.emit import Emitter, Floats, Index, Pointer, Value
from convolva.kernels.compiler.images import Image, ImageArg, Matrix, Window
from convolva.kernels.compiler.program import PartitionArg, Schedule
from convolva.kernels.compiler.rounding import ceil_div
from convolva.kernels.compiler.routine import routine
from convolva.kernels.operations.activations import IDENTITY, Activation
from convolva.kernels.operations.epilogue import Epilogue
from convolva.kernels.operations.im2col import Grid, Patch, col2im, im2col
from convolva.kernels.products.blocking import split
from convolva.kernels.products.matmul import LeftOperand, Panels, multiply
from convolva.kernels.products.microkernels.base import Microkernel
from convolva.kernels.products.packing import MOST_STAGED, WORD, PanelWidth, aligned, line_pitch, staged_rows
from convolva.kernels.products.prefetch import OutputBlock, prefetch_queue
from convolva.kernels.products.weights import PackedWeights, PackedWeightsArg


class Pixels(NamedTuple):
    """A block of a convolution's output pixels, and the input that they are made from."""

    x: ImageArg
    grid: Grid
    first: Value
    length: Value
    gate: Matrix | None = None  # a factor for each channel of each image of `x`


class Product(NamedTuple):
    """What the code of a convolution is specialised on. It works at the start of the scratch."""

    micro: Microkernel
    known: int
    patch: Patch | None
    last: PanelWidth
    long: bool
    activation: Activation

    @classmethod
    def of(cls, w: PackedWeights, patch: Patch | None = None, activation: Activation = IDENTITY) -> Product:
        micro = w.micro
        known, last = micro.known_length(w.terms), micro.last_panel(w.columns)
        return cls(micro, known, patch, last, w.terms > micro.block, activation)

    def left(self, pixels: Pixels, w: PackedWeightsArg, group: Index = 0) -> tuple[LeftOperand, Floats]:
        """A row for each pixel, packed if it needs that, and what is left of the scratch."""
        (_, grid, first, count, gate), micro, patch = pixels, self.micro, self.patch
        e, x = first.e, w.inputs_of(pixels.x, group, patch.channels if patch else w.terms)
        if micro.reads(x.data.dtype) and not (patch or gate):
            return LeftOperand(x.matrix.row(first), x.pitch), e.scratch
        packed, balance = Matrix(e.scratch, micro.line_words(w.terms) | 1), w.balance_of(micro, group)
        free = e.scratch + aligned(count * packed.pitch)
        if gate:  # it joins the balance, which each term is multiplied by anyway
            area = x.height * x.width
            for n in e.range(first // area, ceil_div(first + count, area)):
                for k in e.strips(w.terms):
                    free[k] = gate.row(n)[k] * balance[k] if micro.balanced else gate.row(n)[k]
                start, stop = e.max(n * area, first), e.min((n + 1) * area, first + count)
                micro.pack_rows(
                    e, self.known, x.matrix.at(start), stop - start, w.terms, free, packed.at(start - first)
                )
        elif not patch:
            micro.pack_rows(e, self.known, x.matrix.at(first), count, w.terms, balance, packed)
        elif micro.reads(F32):
            im2col(patch)(e, image=x, grid=grid, first=first, count=count, matrix=packed)
        else:
            stage = Matrix(free, aligned(w.terms))
            for start, lines in e.blocks(count, staged_rows(e, w.terms)):
                im2col(patch)(e, image=x, grid=grid, first=first + start, count=lines, matrix=stage)
                micro.pack_rows(e, self.known, stage, lines, w.terms, balance, packed.at(start))
        return LeftOperand(packed.data, packed.pitch), free

    def convolve(
        self,
        pixels: Pixels,
        w: PackedWeightsArg,
        out: Matrix,
        bias: Pointer,
        addend: Matrix | None,
        coming: Sequence[tuple[Pointer, Value]],
        group: Index = 0,
        b: Panels | None = None,
        then: Pointer | None = None,
    ) -> None:
        """`out` and `addend` start at the block. It prefetches what is `coming`, and `then` the next weights."""
        e, count, b = pixels.first.e, pixels.length, b or w.panels(self.micro, group)
        a, free = self.left(pixels, w, group)
        soon = prefetch_queue(e, self.micro.tiles(count, w.columns) * w.groups, *coming)
        epilogue: dict[str, Any] = {"bias": bias, "addend": addend, "activation": self.activation}
        multiply(e, a, b, self.last, count, out, then=then or b.data, soon=soon, long=self.long, spare=free, **epilogue)

    def ahead(self, pixels: Pixels) -> tuple[Pointer, Value]:
        """The input of the next block."""
        following = OutputBlock(pixels.first + pixels.length, pixels.length, pixels.grid.height * pixels.grid.width)
        return following.span(pixels.x, self.patch.window.reach[0] if self.patch else 0)


def scratch_words(w: PackedWeights, pixels: int) -> int:
    """What a `Product` needs for a block: its packed rows, and then a stage for those or a panel of sums."""
    stage = (MOST_STAGED + 1) * (w.terms + WORD.per_cache_line)
    return aligned(pixels * (w.micro.line_words(w.terms) + 1)) + aligned(max(stage, pixels * w.micro.panel))


def most_pixels(s: Schedule, w: PackedWeights) -> int:
    """In a block, so that its packed rows stay in cache."""
    in_cache = s.isa.l2_bytes // WORD.nbytes(w.micro.line_words(w.terms))
    return max(8 * w.micro.rows, min(34 * w.micro.rows, in_cache))


@routine
def convolve(
    e: Emitter,
    product: Product,
    gated: bool,
    *,
    x: ImageArg,
    gate: Matrix,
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
    pixels = Pixels(x, Grid(y.height, y.width), first, count, gate if gated else None)
    b, channel = w.panels(product.micro, group, column, columns), group * w.columns + column
    following = OutputBlock(first + count, count, y.height * y.width)
    coming = product.ahead(pixels), following.span(addend), following.span(y)
    out, extra = y.matrix.at(first, channel), addend.matrix.at(first, channel)
    product.convolve(pixels, w, out, (bias + channel).otherwise(e.null, bias.given), extra, coming, group, b)


def forward(
    s: Schedule, x: Image, w: PackedWeights, y: Image, window: Window, epilogue: Epilogue, gate: Image | None = None
) -> None:
    product = Product.of(w, Patch.of(x, window, w.terms // window.taps), epilogue.activation)
    blocks, spans = split(s, y.pixels, w, most_pixels(s, w))
    s.add(
        convolve(product, gate is not None),
        tasks=w.groups * blocks.pieces * spans.pieces,
        scratch_bytes=WORD.nbytes(scratch_words(w, blocks.longest)),
        writes=(y, blocks) if w.groups == spans.pieces == 1 else None,
        x=x,
        gate=gate,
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
    product: Product,
    patch: Patch,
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
    micro, area = product.micro, dy.height * dy.width
    b = w.panels(micro, group)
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
        a, free = product.left(Pixels(dy, grid, first, rows), w, group)
        patches, coming = Matrix(free, line_pitch(w.columns)), OutputBlock(first + rows, block, area).span(dy)
        soon = prefetch_queue(e, micro.tiles(rows, w.columns) * w.groups, coming)
        multiply(e, a, b, product.last, rows, patches, then=b.data, soon=soon)
        col2im(patch)(e, image=target, grid=grid, first=first, count=rows, matrix=patches)
    prepare((image + count) * dx.height)


def transposed(s: Schedule, dy: Image, w: PackedWeights, dx: Image, addend: Image | None, window: Window) -> None:
    """dx = addend + the data gradient: each pixel of `dy` gives the gradient of the patch that it was made from."""
    micro, patch = w.micro, Patch.of(dx, window, dx.channels // w.groups)
    block = micro.rows * (8 if WORD.nbytes(w.matrix_words) <= s.isa.l2_bytes else 17)
    images, slack = s.partition(dy.batch, ceil_div(block, dy.area)), WORD.per_cache_line
    s.add(
        convolve_transposed(Product.of(w), patch),
        tasks=w.groups * images.pieces,
        scratch_bytes=WORD.nbytes(block * (micro.line_words(w.terms) + 1 + w.columns + 2 * slack) + slack),
        dy=dy,
        w=w,
        dx=dx,
        addend=addend,
        images=images,
        block=block,
    )
