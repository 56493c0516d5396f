"""Depthwise convolution: a stencil over a run of pixels in one row, a register of channels at a time.

The forward pass and both gradients multiply along the same links between pixels and taps. They differ only in
which of the three is being summed. The forward pass also serves groups narrow enough to lie inside a register, for
which a matrix product would leave most lanes idle.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from convolva.kernels.compiler.dtypes import I64
from convolva.kernels.compiler.emit import Emitter, Floats, Index, Pointer, Strip, Value
from convolva.kernels.compiler.images import Image, ImageArg, PixelTable, Window, raster
from convolva.kernels.compiler.isa import InstructionSet
from convolva.kernels.compiler.memory import Address, constant, new_buffer, offset_table, zeros
from convolva.kernels.compiler.program import Partition, PartitionArg, Schedule
from convolva.kernels.compiler.rounding import ceil_div
from convolva.kernels.compiler.routine import Int32s, routine
from convolva.kernels.operations.activations import Activation
from convolva.kernels.operations.epilogue import Epilogue
from convolva.kernels.operations.reduction import reduce_parts
from convolva.kernels.products.microkernels import panel
from convolva.kernels.products.weights import Filters

LONGEST = 15  # taps along a side; the code grows with it


@dataclass(frozen=True)
class Stencil:
    """A run of target pixels, and the source pixels that it is made from. `transposed` goes from dy to dx."""

    window: Window
    run: int
    transposed: bool = False

    @classmethod
    def of(cls, isa: InstructionSet, window: Window, width: int, transposed: bool = False) -> Stencil:
        """The run that wastes least of `width`. Transposed, every run has to start in the same phase of the stride."""
        stride = window.stride[1]
        if transposed and stride > 1:
            return cls(window, max(8 // stride, 1) * stride, True)
        longer = (14, 10) if 7 <= window.size[1] <= isa.registers - 16 else ()  # to share the loads of so many taps
        return cls(window, min((*longer, 8, 7, 5, 4), key=lambda run: ceil_div(width, run) * (run + 2)), transposed)

    @property
    def links(self) -> list[tuple[int, int, int]]:
        """(source, target, tap) along a row, the source as an offset from `origin`."""
        stride, dilation = self.window.stride[1], self.window.dilation[1]
        pairs = [(target, tap) for target in range(self.run) for tap in range(self.window.size[1])]
        if not self.transposed:
            return sorted((target * stride + tap * dilation, target, tap) for target, tap in pairs)
        spans = [(target - tap * dilation, target, tap) for target, tap in pairs]
        return sorted((span // stride, target, tap) for span, target, tap in spans if span % stride == 0)

    @property
    def start(self) -> int:
        """Where the first run of a row starts."""
        return -(self.window.before[1] % self.window.stride[1]) if self.transposed else 0

    def origin(self, x: Value) -> Value:
        stride, padding = self.window.stride[1], self.window.before[1]
        return (x + padding) // stride if self.transposed else x * stride - padding

    def source_row(self, y: Value, tap: Value) -> Value:
        """Negative where there is none."""
        stride, shift = self.window.stride[0], tap * self.window.dilation[0] - self.window.before[0]
        if not self.transposed:
            return y * stride + shift
        return y.e.select((y >= shift) & ((y - shift) % stride).equals(0), (y - shift) // stride, -1)


class _Run(NamedTuple):
    """The addresses that one run needs. Rows of the window that miss the image are left out."""

    n: Value
    y: Value
    x: Value
    rows: Value
    taps: Pointer  # for each row, the index of its first tap
    table: PixelTable

    def sources(self, row: Value) -> Iterator[tuple[int, Floats]]:
        for i, offset in enumerate(self.table.offsets):
            yield offset, self.table.pixel(row, i)

    def prefetch(self, stencil: Stencil, source: ImageArg, c: Strip) -> None:
        """The pixels that the run below will be the first to read."""
        (down, across), left = stencil.window.stride, stencil.origin(self.x)
        below = self.y * down + (stencil.window.reach[0] - stencil.window.before[0])
        for i, j in product(range(down), range(stencil.run * across)):
            (source.pixel(self.n, below + i, left + j) + c.start).prefetch()

    def locate(self, image: ImageArg, run: int, outside: Pointer) -> PixelTable:
        table = PixelTable(image, 1, range(run), outside)
        table.locate(0, self.n, self.y, self.x)
        return table


def _runs(
    e: Emitter, stencil: Stencil, source: ImageArg, target: ImageArg, first: Value, count: Value, zeros: Pointer
) -> Iterator[_Run]:
    offsets, (height, width) = sorted({link[0] for link in stencil.links}), stencil.window.size
    table, taps = PixelTable(source, height, offsets, zeros), e.stack(I64, height)
    across = ceil_div(target.width - stencil.start, stencil.run)
    for _, n, y, index in raster(e, first, count, target.height, across):
        x, rows = index * stencil.run + stencil.start, e.variable(0)
        for tap in e.range(height):
            line = stencil.source_row(y, tap)
            with e.when(line.within(source.height)):
                table.locate(rows.value, n, line, stencil.origin(x))
                taps[rows.value] = tap * width
                rows.value += 1
        yield _Run(n, y, x, rows.value, taps, table)


def _count_runs(stencil: Stencil, target: Image) -> int:
    return target.batch * target.height * ceil_div(target.width - stencil.start, stencil.run)


def _member(pixel: Floats, c: Strip, member: Index, group: int) -> Value:
    """In each lane, that member of the lane's group."""
    if isinstance(member, Value):
        return pixel[member + c.start].spread(c.lanes)
    return pixel[c].shuffle(lane - lane % group + member for lane in range(c.lanes))


@routine
def slide(
    e: Emitter,
    stencil: Stencil,
    group: int,
    ragged: bool,
    activation: Activation,
    adds: bool,
    *,
    x: ImageArg,
    taps: Pointer,
    y: ImageArg,
    bias: Pointer,
    addend: ImageArg,
    spans: PartitionArg,
    runs: PartitionArg,
    zeros: Pointer,
) -> None:
    """A task is a span of channels on some runs. Each output channel sums over the `group` channels around it."""
    span_index, index = divmod(e.task, runs.pieces)
    first, channels = spans.piece(span_index)
    x, y, addend = (image.from_channel(first) for image in (x, y, addend))
    for run in _runs(e, stencil, x, y, *runs.piece(index), zeros):
        targets = run.locate(y, stencil.run, e.scratch)
        extra = run.locate(addend, stencil.run, zeros) if adds else None
        for c in e.strips(channels, ragged):
            if not stencil.transposed:
                run.prefetch(stencil, x, c)
            sums = [e.variable((bias + first)[c]) for _ in range(stencil.run)]
            for row in e.range(run.rows):
                for member in e.range(group) if group == e.lanes else range(group):
                    line, pitch = taps + first + (run.taps[row] * group + member) * spans.total, spans.total * group
                    weights = [(line + i * pitch)[c] for i in range(stencil.window.size[1])]
                    for offset, pixel in run.sources(row):
                        value = _member(pixel, c, member, group)
                        for _, target, tap in (link for link in stencil.links if link[0] == offset):
                            sums[target].value += value * weights[tap]
            for i, result in enumerate(sums):
                targets.pixel(0, i)[c] = activation(result.value + extra.pixel(0, i)[c] if extra else result.value)


@routine
def correlate_taps(
    e: Emitter,
    stencil: Stencil,
    ragged: bool,
    *,
    x: ImageArg,
    dy: ImageArg,
    parts: Pointer,
    channels: Value,
    runs: PartitionArg,
    zeros: Pointer,
) -> None:
    taps = parts + e.task * channels * stencil.window.taps
    for k in e.strips(channels * stencil.window.taps):
        taps[k] = 0.0
    for run in _runs(e, stencil, x, dy, *runs.piece(e.task), zeros):
        table = run.locate(dy, stencil.run, zeros)
        for c in e.strips(channels, ragged):
            run.prefetch(stencil, x, c)
            gradients = [table.pixel(0, i)[c] for i in range(stencil.run)]
            for row in e.range(run.rows):
                sums = [e.variable(e.zeros()) for _ in range(stencil.window.size[1])]
                for offset, pixel in run.sources(row):
                    value = pixel[c]
                    for _, target, tap in (link for link in stencil.links if link[0] == offset):
                        sums[tap].value += value * gradients[target]
                for i, result in enumerate(sums):
                    (taps + (run.taps[row] + i) * channels)[c] += result.value


@routine
def arrange_taps(
    e: Emitter, *, source: Pointer, starts: Int32s, taps: Int32s, gain: Pointer, channels: Value, out: Pointer
) -> None:
    tap = source + taps[e.task]
    for c in e.strips(channels):
        value = e.variable(tap.pick(starts, c))
        with e.when(gain.given):
            value.value *= gain[c]
        (out + e.task * channels)[c] = value.value


def pack(s: Schedule, filters: Filters, target: Address, gain: Address | None = None) -> None:
    """Lay the weights out tap by tap, each channel times its `gain`."""
    taps, starts = filters.offsets("yxi"), filters.offsets("go")
    s.add(
        arrange_taps(),
        tasks=len(taps),
        source=filters.data,
        starts=offset_table(starts),
        taps=constant(taps),
        gain=gain,
        channels=len(starts),
        out=target.require(len(taps) * len(starts)),
    )


def convolve(
    s: Schedule,
    x: Image,
    taps: Address,
    y: Image,
    window: Window,
    group: int,
    epilogue: Epilogue,
    transposed: bool = False,
) -> None:
    stencil, blank = Stencil.of(s.isa, window, y.width, transposed), zeros(y.channels)
    total = _count_runs(stencil, y)
    runs, spans = s.streaming_partition(total, stencil.run * y.pixel_bytes * group), Partition(y.channels, 1, 1)
    if 8 * y.pixels <= y.channels:  # threads then keep to the channels that they have in the products on either side
        spans = Partition(y.channels, max(1, min(s.threads, y.channels // panel(s.isa))), s.isa.lanes)
        runs = Partition(total, min(total, s.threads // spans.pieces), 1)
    s.add(
        slide(stencil, group, s.isa.ragged(y.channels), epilogue.activation, epilogue.addend is not None),
        tasks=runs.pieces * spans.pieces,
        scratch_bytes=y.pixel_bytes,
        x=x,
        taps=taps,
        y=y,
        bias=epilogue.bias or blank,
        addend=epilogue.addend,
        spans=spans,
        runs=runs,
        zeros=blank,
    )


def weight_gradient(s: Schedule, x: Image, dy: Image, dw: Filters, window: Window) -> None:
    stencil = Stencil.of(s.isa, window, dy.width)
    total = _count_runs(stencil, dy)
    runs = s.partition(total, min(4096, ceil_div(total, 2 * s.threads)))
    parts = new_buffer(runs.pieces * window.taps * dy.channels)
    s.add(
        correlate_taps(stencil, s.isa.ragged(dy.channels)),
        runs.pieces,
        x=x,
        dy=dy,
        parts=parts,
        channels=dy.channels,
        runs=runs,
        zeros=zeros(dy.channels),
    )
    reduce_parts(s, parts, runs.pieces, 1, dw.offsets("yxg"), dw.data)
