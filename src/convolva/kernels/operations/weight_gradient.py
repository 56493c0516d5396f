"""The gradient of a convolution's weights: dy' @ patches, a product that sums over pixels.

A task takes a part of the pixels and a span of the filters. It packs both operands a block at a time and adds up
their products. The parts are summed afterwards.
Winograd's version is the transpose of its forward pass, G' [(A dy A') * (B' x B)] G, with the same saving.
"""

from __future__ import annotations

import math
from itertools import product
from typing import Any

from convolva.kernels.compiler.dtypes import F64
from convolva.kernels.compiler.emit import Emitter, Index, Pointer, Value
from convolva.kernels.compiler.images import Image, ImageArg, Matrix, Window
from convolva.kernels.compiler.memory import new_buffer, zeros
from convolva.kernels.compiler.program import Partition, PartitionArg, Schedule
from convolva.kernels.compiler.rounding import Count, ceil_div
from convolva.kernels.compiler.routine import Float64s, routine
from convolva.kernels.operations.im2col import Grid, Patch, im2col
from convolva.kernels.operations.noise import is_drowned, rounding_energy
from convolva.kernels.operations.reduction import reduce_parts
from convolva.kernels.operations.winograd import Planes, TileRange, to_planes
from convolva.kernels.products.matmul import LeftOperand, Panels, multiply
from convolva.kernels.products.microkernels import microkernels
from convolva.kernels.products.microkernels.base import Microkernel
from convolva.kernels.products.packing import WORD, PanelWidth, aligned, line_pitch
from convolva.kernels.products.prefetch import OutputBlock, prefetch_queue
from convolva.kernels.products.toom_cook import Tiling, Transform, transposed
from convolva.kernels.products.weights import Filters, is_consecutive

_UNIT = 6  # terms that every microkernel takes without a remainder


def _add_product(
    e: Emitter, a: Panels, b: Panels, last: PanelWidth, out: Matrix, fresh: Value, then: Pointer, soon: Pointer
) -> None:
    """out += a' @ b, or out = a' @ b if `fresh`. Both were packed as panels."""
    for row, rows in e.blocks(a.columns, a.micro.panel):
        lines, target = a.at(row), out.at(row)
        addend = Matrix(e.null.otherwise(target.data, fresh), out.pitch)
        multiply(e, LeftOperand(lines.data, 1, lines.pitch), b, last, rows, target, then=then, soon=soon, addend=addend)


def _packed_size(micro: Microkernel, terms: Count, columns: Count) -> Count:
    return line_pitch(micro.line_words(terms) * aligned(columns))


@routine
def correlate_patches(
    e: Emitter,
    micro: Microkernel,
    patch: Patch | None,
    last_filters: PanelWidth,
    last_terms: PanelWidth,
    *,
    x: ImageArg,
    dy: ImageArg,
    sums: Pointer,
    noise: Float64s,
    groups: Value,
    terms: Value,
    parts: PartitionArg,
    spans: PartitionArg,
    block: Value,
) -> None:
    rest, span_index = divmod(e.task, spans.pieces)
    (part, group), filters = divmod(rest, groups), spans.total
    (first_pixel, count), (first_filter, span) = parts.piece(part), spans.piece(span_index)
    out = Matrix(sums.floats, terms).at((part * groups + group) * filters + first_filter)
    x = x.from_channel(group * (patch.channels if patch else terms))

    def pack(source: Matrix, target: Panels, last: PanelWidth) -> None:
        for first, width in target.each(last):
            micro.pack_columns(e, width, source.at(0, first), target.terms, target.columns - first, target.at(first))

    energy = e.variable(e.value(0, F64))
    for start, rows in e.blocks(count, block):
        a = Panels(micro, e.scratch, rows, span)
        b = Panels(micro, a.data + _packed_size(micro, rows, span), rows, terms)
        first = first_pixel + start
        patches = x.matrix.at(first)
        if patch:
            patches = Matrix(b.data.floats + _packed_size(micro, rows, terms), line_pitch(terms))
            im2col(patch)(e, image=x, grid=Grid(dy.height, dy.width), first=first, count=rows, matrix=patches)
        pack(patches, b, last_terms)
        pack(dy.matrix.at(first, group * filters + first_filter), a, last_filters)
        ahead = OutputBlock(first + rows, block, dy.height * dy.width)
        coming = ahead.span(x, patch.window.reach[0] if patch else 0), ahead.span(dy)
        soon = prefetch_queue(e, micro.tiles(span, terms), *coming)
        _add_product(e, a, b, last_terms, out, start.equals(0), b.data, soon)
        if micro.rounding_variance:
            energy.value += rounding_energy(e, a, b)
    noise[e.task] = energy.value


@routine
def to_taps(
    e: Emitter, tiling: Tiling, ragged: bool, *, planes: Planes, filters: Value, channels: Value, out: Pointer
) -> None:
    for row in e.range(filters):
        for c in e.strips(channels, ragged):
            for x, column in enumerate(planes.transformed(transposed(tiling.g), row, c)):
                for y, value in enumerate(column):
                    (out + (row * tiling.taps**2 + y * tiling.taps + x) * channels)[c] = value


@routine
def correlate_tiles(
    e: Emitter,
    micro: Microkernel,
    tiling: Tiling,
    last_filters: PanelWidth,
    last_channels: PanelWidth,
    *,
    x: ImageArg,
    top: Value,
    left: Value,
    dy: ImageArg,
    sums: Pointer,
    noise: Float64s,
    groups: Value,
    channels: Value,
    down: Value,
    across: Value,
    parts: PartitionArg,
    spans: PartitionArg,
    block: Value,
    zeros: Pointer,
) -> None:
    rest, span_index = divmod(e.task, spans.pieces)
    (part, group), filters = divmod(rest, groups), spans.total
    (first_tile, count), (first_filter, span) = parts.piece(part), spans.piece(span_index)
    stage = Planes(e.scratch, micro.panel, line_pitch(block * micro.panel))
    totals = Planes(stage.at(0, tiling.planes), line_pitch(channels), line_pitch(span * line_pitch(channels)))

    gains = e.stack(F64, tiling.planes)  # by which the last transform multiplies the energy of each plane's errors
    for plane, (above, beside) in enumerate(product(tiling.g, repeat=2)):
        gains[plane] = sum(g * g for g in above) * sum(g * g for g in beside)

    x, dy = x.from_channel(group * channels), dy.from_channel(group * filters + first_filter)

    def pack(
        matrix: Transform,
        image: ImageArg,
        padding: tuple[Index, Index],
        tiles: TileRange,
        target: Panels,
        step: Value,
        last: PanelWidth,
    ) -> None:
        """Transform tiles and pack them as panels, with each plane `step` words after the one before."""
        for first, width in target.each(last):
            columns = e.min(target.columns - first, micro.panel)
            to_planes(matrix, tiling.outputs, width.ragged)(
                e,
                image=image.from_channel(first),
                top=padding[0],
                left=padding[1],
                channels=columns,
                tiles=tiles,
                planes=stage,
                zeros=zeros,
            )
            for p in e.range(tiling.planes):
                lines = target.moved(p * step).at(first)
                micro.pack_columns(e, width, stage.plane(p), tiles.length, columns, lines)

    energy = e.variable(e.value(0, F64))
    for start, rows in e.blocks(count, block):
        tiles = TileRange(first_tile + start, rows, down, across)
        a = Panels(micro, totals.at(0, tiling.planes), rows, span)
        b = Panels(micro, a.data + _packed_size(micro, rows, span), rows, channels)
        step = _packed_size(micro, rows, span) + _packed_size(micro, rows, channels)
        pack(tiling.bt, x, (top, left), tiles, b, step, last_channels)
        pack(tiling.a, dy, (0, 0), tiles, a, step, last_filters)
        ahead = OutputBlock(tiles.first + rows, block, down * across)
        coming = ahead.span(x, tiling.side), ahead.span(dy, tiling.outputs)
        soon = prefetch_queue(e, micro.tiles(span, channels) * tiling.planes, *coming)
        for p in e.range(tiling.planes):
            dy_plane, x_plane = a.moved(p * step), b.moved(p * step)
            fresh, then = start.equals(0), dy_plane.data + step
            _add_product(e, dy_plane, x_plane, last_channels, totals.plane(p), fresh, then, soon)
            if micro.rounding_variance:
                energy.value += rounding_energy(e, dy_plane, x_plane) * gains[p]
    noise[e.task] = energy.value

    out = sums + ((part * groups + group) * filters + first_filter) * tiling.taps**2 * channels
    to_taps(tiling, last_channels.ragged)(e, planes=totals, filters=span, channels=channels, out=out)


def _block(s: Schedule, micro: Microkernel, dw: Filters, tiling: Tiling | None) -> int:
    """The most pixels or tiles at a time. Few keep the operands in cache, and many make fewer passes over the sums."""
    sums = WORD.nbytes(dw.outputs * dw.inputs * (tiling.planes if tiling else dw.count("yx")))
    return min(_UNIT * (32 if sums > (8 if tiling else 2) * s.isa.l2_bytes else 11 if tiling else 22), micro.block)


def weight_gradient(
    s: Schedule, x: Image, dy: Image, dw: Filters, window: Window, micro: Microkernel, tiling: Tiling | None
) -> None:
    """Write the gradient to `dw`, in which each filter must be one run of memory, in any order."""
    down, across = tiling.grid(dy.height, dy.width) if tiling else (dy.height, dy.width)
    total = dy.batch * down * across
    block = _block(s, micro, dw, tiling)
    offsets, filters, panel = dw.offsets("yxi"), dw.outputs, micro.panel
    spans = Partition(filters, ceil_div(filters, 256 if tiling else 512), panel)
    if total <= block * s.threads:  # too few pixels to share out
        spans = s.partition(filters, spans.longest, panel)
    span, tasks = s.isa.padded(spans.longest), dw.groups * spans.pieces
    parts = Partition(total, min(s.threads // math.gcd(tasks, s.threads), ceil_div(total, block)), 2)
    block = Partition(parts.longest, ceil_div(parts.longest, block), _UNIT).longest
    size, in_place = dw.groups * filters * len(offsets), parts.pieces == 1 and is_consecutive(offsets)
    sums = dw.data.require(size) if in_place else new_buffer(parts.pieces * size)
    shared: dict[str, Any] = {
        "x": x,
        "dy": dy,
        "sums": sums,
        "noise": (noise := new_buffer(parts.pieces * tasks, F64)),
        "groups": dw.groups,
        "parts": parts,
        "spans": spans,
        "block": block,
    }
    terms = dw.inputs if tiling else len(offsets)
    operands = _packed_size(micro, block, span) + _packed_size(micro, block, terms)
    if tiling:
        stage, totals = line_pitch(block * panel), line_pitch(span * line_pitch(terms))
        s.add(
            correlate_tiles(micro, tiling, micro.last_panel(filters), micro.last_panel(terms)),
            tasks=parts.pieces * tasks,
            scratch_bytes=WORD.nbytes(tiling.planes * (stage + totals + operands)),
            top=window.before[0],
            left=window.before[1],
            channels=terms,
            down=down,
            across=across,
            zeros=zeros(panel),
            **shared,
        )
    else:
        patch = Patch.of(x, window, dw.inputs)
        s.add(
            correlate_patches(micro, patch, micro.last_panel(filters), micro.last_panel(terms)),
            tasks=parts.pieces * tasks,
            scratch_bytes=WORD.nbytes(operands + (block * line_pitch(terms) if patch else 0)),
            terms=terms,
            **shared,
        )
    if not in_place:
        reduce_parts(s, sums, parts.pieces, dw.groups * filters, offsets, dw.data)
    if micro.rounding_variance:
        again = s.only_if(is_drowned(s, dw.data, size, noise, parts.pieces * tasks))
        weight_gradient(again, x, dy, dw, window, microkernels(s.isa, "float32")[0], None)
