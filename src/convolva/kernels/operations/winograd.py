"""Winograd convolution: transform a block of tiles, multiply plane by plane, and transform back, all in cache."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from itertools import chain
from typing import NamedTuple

from convolva.kernels.compiler.dtypes import F32
from convolva.kernels.compiler.emit import Emitter, Floats, Index, Pointer, Strip, Value
from convolva.kernels.compiler.images import Image, ImageArg, Matrix, PixelTable, Window, raster
from convolva.kernels.compiler.memory import zeros
from convolva.kernels.compiler.program import PartitionArg, Schedule
from convolva.kernels.compiler.routine import routine
from convolva.kernels.operations.activations import Activation
from convolva.kernels.operations.epilogue import Epilogue
from convolva.kernels.products.blocking import split
from convolva.kernels.products.matmul import LeftOperand, multiply
from convolva.kernels.products.microkernels.base import Microkernel
from convolva.kernels.products.packing import WORD, PanelWidth, line_pitch
from convolva.kernels.products.prefetch import OutputBlock, prefetch_queue
from convolva.kernels.products.toom_cook import Tiling, Transform, sandwich, transposed
from convolva.kernels.products.weights import PackedWeights, PackedWeightsArg


class TileRange(NamedTuple):
    """A run of tiles, out of a grid on each image."""

    first: Value
    length: Value
    down: Value
    across: Value

    def each(self) -> Iterator[tuple[Value, ...]]:
        return raster(self.first.e, self.first, self.length, self.down, self.across)


class Planes(NamedTuple):
    """Transformed tiles: the channels of tile `t` in plane `p` are at `t * tile_step + p * plane_step`."""

    data: Floats
    tile_step: Index
    plane_step: Index

    def at(self, tile: Index, plane: Index) -> Floats:
        return self.data + tile * self.tile_step + plane * self.plane_step

    def plane(self, index: Value) -> Matrix:
        return Matrix(self.at(0, index), index.e.value(self.tile_step))

    def each_plane(self, tile: Value, c: Strip) -> Iterator[Floats]:
        """One addition for each plane. Left to itself, LLVM would keep every plane's offset, and spill them."""
        pointer = self.at(tile, 0) + c.start
        while True:
            yield pointer
            pointer = tile.e.opaque(pointer + self.plane_step)

    def transformed(self, matrix: Transform, tile: Value, c: Strip) -> Iterator[list[Value]]:
        """The columns of matrix @ tile @ matrix'. The planes come row by row, so it works on the transpose."""
        places, side = self.each_plane(tile, c), len(matrix[0])
        return sandwich(matrix, ([next(places)[Strip(0, c.lanes, c.mask)] for _ in range(side)] for _ in range(side)))


def _square(image: ImageArg, n: Value, top: Value, left: Value, side: int, outside: Pointer) -> PixelTable:
    """The pixels of one tile."""
    table = PixelTable(image, side, range(side), outside)
    for y in range(side):
        table.locate(y, n, top + y, left)
    return table


@routine
def to_planes(
    e: Emitter,
    matrix: Transform,
    stride: int,
    ragged: bool,
    *,
    image: ImageArg,
    top: Value,
    left: Value,
    channels: Value,
    tiles: TileRange,
    planes: Planes,
    zeros: Pointer,
) -> None:
    """planes = matrix @ tile @ matrix', for tiles `stride` apart on an image padded by `top` and `left`."""
    side = len(matrix[0])
    for t, n, down, across in tiles.each():
        square = _square(image, n, down * stride - top, across * stride - left, side, zeros)
        for c in e.strips(channels, ragged):
            columns = ([square.pixel(y, x)[c] for y in range(side)] for x in range(side))
            values = chain.from_iterable(sandwich(matrix, columns))
            for value, place in zip(values, planes.each_plane(t, c), strict=False):
                place[e.strip()] = value


@routine
def from_planes(
    e: Emitter,
    tiling: Tiling,
    ragged: bool,
    activation: Activation,
    adds: bool,
    pools: bool,
    *,
    planes: Planes,
    channels: Value,
    tiles: TileRange,
    y: ImageArg,
    bias: Pointer,
    addend: ImageArg,
    spare: Pointer,
) -> None:
    """y = pool(activation(A' planes A + bias + addend)). What overhangs the image goes to `spare`."""
    side, pool = tiling.outputs // 2 if pools else tiling.outputs, 2 if pools else 1
    for t, n, down, across in tiles.each():
        targets = _square(y, n, down * side, across * side, side, spare)
        extra = _square(addend, n, down * side, across * side, side, bias) if adds else None
        for c in e.strips(channels, ragged):
            columns, shift = planes.transformed(transposed(tiling.a), t, c), bias[c]
            for j in range(side):
                sums = [next(columns) for _ in range(pool)]
                for i in range(side):
                    pooled = [column[i * pool + dy] for column in sums for dy in range(pool)]
                    value = reduce(e.maximum, pooled) + shift
                    targets.pixel(i, j)[c] = activation(value + extra.pixel(i, j)[c] if extra else value)


@routine
def convolve_tiles(
    e: Emitter,
    micro: Microkernel,
    known: int,
    tiling: Tiling,
    ragged: bool,
    last: PanelWidth,
    activation: Activation,
    adds: bool,
    pools: bool,
    *,
    x: ImageArg,
    top: Value,
    left: Value,
    w: PackedWeightsArg,
    y: ImageArg,
    bias: Pointer,
    addend: ImageArg,
    down: Value,
    across: Value,
    blocks: PartitionArg,
    spans: PartitionArg,
    zeros: Pointer,
) -> None:
    """A task is a span of filters, on a block of tiles, in one group."""
    group, span_index, block_index = w.task(blocks)
    tiles = TileRange(*blocks.piece(block_index), down, across)
    (first_column, span), block, sweep = spans.piece(span_index), tiles.length, micro.panel

    line = line_pitch(w.terms) if micro.reads(F32) else micro.line_words(w.terms)
    inputs = Planes(e.scratch, line, line_pitch(block * line))
    products = Planes(inputs.at(0, tiling.planes), sweep, line_pitch(block * sweep))
    free = products.at(0, tiling.planes)

    def transform(some: TileRange, planes: Planes) -> None:
        image = w.inputs_of(x, group, w.terms)
        to_planes(tiling.bt, tiling.outputs, ragged)(
            e, image=image, top=top, left=left, channels=w.terms, tiles=some, planes=planes, zeros=zeros
        )

    if micro.reads(F32):
        transform(tiles, inputs)
    else:
        stage = Matrix(free, line_pitch(w.terms))
        for t in e.range(tiles.length):
            transform(tiles._replace(first=tiles.first + t, length=e.value(1)), Planes(stage.data, 0, stage.pitch))
            target = Matrix(inputs.at(t, 0), e.value(inputs.plane_step))
            micro.pack_rows(e, known, stage, tiling.planes, w.terms, w.balance_of(micro, group), target)

    ahead = OutputBlock(tiles.first + tiles.length, block, down * across)
    coming = ahead.span(x, tiling.side), ahead.span(addend, tiling.outputs)
    soon = prefetch_queue(e, micro.tiles(tiles.length, w.columns) * (w.groups * tiling.planes), *coming)
    for start, columns in e.blocks(span, sweep):
        column, matrix = first_column + start, group * tiling.planes
        following = w.panels(micro, matrix, e.select(start + sweep < span, column + sweep, first_column)).data
        for p in e.range(tiling.planes):
            b = w.panels(micro, matrix + p, column, columns)
            then = (b.data + w.matrix_words).otherwise(following, p + 1 < tiling.planes)
            a = LeftOperand(inputs.at(0, p), line)
            multiply(e, a, b, last, tiles.length, products.plane(p), then=then, soon=soon)
        channel = group * w.columns + column
        from_planes(tiling, last.ragged, activation, adds, pools)(
            e,
            planes=products,
            channels=columns,
            tiles=tiles,
            y=y.from_channel(channel),
            bias=bias + channel,
            addend=addend.from_channel(channel),
            spare=free,
        )


def forward(
    s: Schedule, x: Image, w: PackedWeights, y: Image, window: Window, tiling: Tiling, epilogue: Epilogue
) -> None:
    micro, (down, across) = w.micro, tiling.grid(*window.output(x.height, x.width))
    # Weights that stay in cache leave space for few tiles. Those that do not need many to pay for reading them.
    stay = WORD.nbytes(w.matrix_words * tiling.planes) <= s.isa.l2_bytes
    blocks, spans = split(s, x.batch * down * across, w, micro.rows * (3 if stay else 11))
    block, sweep, blank = blocks.longest, micro.panel, zeros(max(w.terms, y.channels))
    line = line_pitch(max(w.terms, micro.line_words(w.terms)))
    pitches = line_pitch(block * line) + line_pitch(block * sweep) + line_pitch(max(w.terms, sweep))
    known, ragged, last = micro.known_length(w.terms), s.isa.ragged(w.terms), micro.last_panel(w.columns)
    adds = epilogue.addend is not None
    s.add(
        convolve_tiles(micro, known, tiling, ragged, last, epilogue.activation, adds, epilogue.pools),
        tasks=w.groups * blocks.pieces * spans.pieces,
        scratch_bytes=WORD.nbytes(tiling.planes * pitches),
        x=x,
        top=window.before[0],
        left=window.before[1],
        w=w,
        y=y,
        bias=epilogue.bias or blank,
        addend=epilogue.addend,
        down=down,
        across=across,
        blocks=blocks,
        spans=spans,
        zeros=blank,
    )


def is_in(s: Schedule) -> bool:
    return any(isinstance(fixed, Tiling) for step in s.steps for fixed in step.routine.fixed)
