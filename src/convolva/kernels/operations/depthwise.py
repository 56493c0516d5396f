"""Depthwise convolution: a stencil over a tile of pixels, a register of channels at a time.

A row of the tile is summed in registers, and the rows below it find most of their sources in the first-level cache.

The forward pass and both gradients multiply along the same links between pixels and taps. They differ only in
which of the three is being summed. The forward pass also serves groups narrow enough to lie inside a register, for
which a matrix product would leave most lanes idle.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add
from typing import NamedTuple

from convolva.kernels.compiler.dtypes import I64
from convolva.kernels.compiler.emit import Emitter, Floats, Index, Pointer, Strip, Value
from convolva.kernels.compiler.images import Image, ImageArg, PixelTable, Window, raster
from convolva.kernels.compiler.isa import InstructionSet
from convolva.kernels.compiler.memory import Address, constant, new_buffer, offset_table, zeros
from convolva.kernels.compiler.program import Partition, PartitionArg, Schedule
from convolva.kernels.compiler.rounding import Count, ceil_div
from convolva.kernels.compiler.routine import Int32s, routine
from convolva.kernels.operations.activations import Activation
from convolva.kernels.operations.epilogue import Epilogue
from convolva.kernels.operations.reduction import reduce_parts
from convolva.kernels.products.microkernels import panel
from convolva.kernels.products.weights import Filters

_LONGEST = 15  # taps along a side; the code grows with it
TALLEST = 8  # rows in a tile
_CHAINS = 8  # independent sums that keep the multipliers busy


def is_stencil(groups: int, inputs: int, outputs: int, window: Window, lanes: int) -> bool:
    """Whether these routines suit a convolution, because each of its groups lies inside one register."""
    return groups > 1 and inputs == outputs and lanes % inputs == 0 and max(window.size) <= _LONGEST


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
        if transposed:
            return cls(window, max(8 // stride, 1) * stride, True)
        longer = (14, 12, 10) if window.size[1] <= isa.registers - 16 else ()
        runs = *longer, 8, 7, 5, 4
        return cls(window, min(runs, key=lambda run: ceil_div(width, run) * (run + 2)))

    @cached_property
    def links(self) -> list[tuple[int, int, int]]:
        """(source, target, tap) along a row, the source as an offset from `origin`."""
        stride, dilation = self.window.stride[1], self.window.dilation[1]
        pairs = [(target, tap) for target in range(self.run) for tap in range(self.window.size[1])]
        if not self.transposed:
            return sorted((target * stride + tap * dilation, target, tap) for target, tap in pairs)
        spans = [(target - tap * dilation, target, tap) for target, tap in pairs]
        return sorted((span // stride, target, tap) for span, target, tap in spans if span % stride == 0)

    def links_from(self, source: int) -> list[tuple[int, int]]:
        return [(target, tap) for offset, target, tap in self.links if offset == source]

    @property
    def start(self) -> int:
        """Where the first run of a row starts."""
        return -(self.window.before[1] % self.window.stride[1]) if self.transposed else 0

    def runs(self, width: Count) -> Count:
        return ceil_div(width - self.start, self.run)

    def origin(self, x: Value) -> Value:
        stride, padding = self.window.stride[1], self.window.before[1]
        return (x + padding) // stride if self.transposed else x * stride - padding

    def source_row(self, y: Value, tap: Index) -> Value:
        """Negative where there is none."""
        stride, shift = self.window.stride[0], tap * self.window.dilation[0] - self.window.before[0]
        if not self.transposed:
            return y * stride + shift
        return y.e.select((y >= shift) & ((y - shift) % stride).equals(0), (y - shift) // stride, -1)


class _Tiles(NamedTuple):
    """The tiles of a batch: a band of rows, by a run of pixels. The bands start at the row `top`."""

    bands: Partition
    pieces: Partition  # of all the tiles, in raster order
    top: int = 0

    @classmethod
    def over(cls, s: Schedule, stencil: Stencil, target: Image, cut: Callable[[int, int], Partition]) -> _Tiles:
        """`cut` shares out a number of tiles, given the pixels in each."""
        bands = Partition(target.height, ceil_div(target.height, TALLEST), 1)
        across = target.batch * stencil.runs(target.width)
        if across * bands.pieces % s.threads and across < s.threads * TALLEST:
            bands = s.partition(target.height, TALLEST)
        return cls(bands, cut(across * bands.pieces, bands.longest * stencil.run))


class TilesArg(NamedTuple):
    """`_Tiles` in a routine."""

    bands: PartitionArg
    pieces: PartitionArg
    top: Value

    def each(self, piece: Value, stencil: Stencil, width: Value) -> Iterator[_Tile]:
        e = piece.e
        for _, n, band, run in raster(e, *self.pieces.piece(piece), self.bands.pieces, stencil.runs(width)):
            (first, rows), x = self.bands.piece(band), run * stencil.run + stencil.start
            y, wraps = self.top + first, x + stencil.run >= width
            following = e.select(wraps, y + rows, y), e.select(wraps, stencil.start, x + stencil.run)
            yield _Tile(stencil, n, y, x, rows, following)


@dataclass(frozen=True)
class _Tile:
    stencil: Stencil
    n: Value
    y: Value
    x: Value
    rows: Value
    following: tuple[Value, Value]  # the corner of the next tile

    def targets(self, image: ImageArg, outside: Pointer) -> PixelTable:
        table = PixelTable(image, TALLEST, range(self.stencil.run), outside)
        for row in self.n.e.range(self.rows):
            table.locate(row, self.n, self.y + row, self.x)
        return table

    def prefetch_targets(self, image: ImageArg, row: Value, c: Strip) -> None:
        y, x = self.following
        image.pixel(self.n, y + row, x).prefetch_share(self.stencil.run, c)

    def prefetch_sources(self, image: ImageArg, row: Value, c: Strip) -> None:
        """Those that this row of the next tile is the first to read."""
        (y, x), stencil, window = self.following, self.stencil, self.stencil.window
        (down, across), left = window.stride, stencil.origin(x)
        if stencil.transposed:
            first = image.pixel(self.n, (y + row + window.before[0]) // down, left)
            return first.prefetch_share(stencil.run // across, c)
        for i in range(min(down, window.size[0])):
            last = stencil.source_row(y + row, window.size[0] - 1 - i)
            image.pixel(self.n, last, left).prefetch_share(stencil.run * min(across, window.size[1]), c)


class _Sources:
    """The addresses of the pixels that a tile reads. Rows of the tile share the lines that their windows do."""

    def __init__(self, tile: _Tile, image: ImageArg, zeros: Pointer, ring: Value | None = None) -> None:
        e, stencil, window = tile.n.e, tile.stencil, tile.stencil.window
        height, overlaps = window.size[0], window.dilation[0] == 1 and not stencil.transposed
        self._step = min(window.stride[0], height) if overlaps else height
        lines = (TALLEST - 1) * self._step + height
        self._table = PixelTable(image, lines, sorted({link[0] for link in stencil.links}), zeros)
        self._inside = e.stack(I64, lines)
        for row in e.range(tile.rows):
            for tap in e.range(e.select(row > 0, height - self._step, 0), height):
                line, y = row * self._step + tap, stencil.source_row(tile.y + row, tap)
                self._inside[line] = e.select(inside := y.within(image.height), 1, 0)
                with e.when(inside):
                    self._table.locate(line, tile.n, y, stencil.origin(tile.x), ring)

    @contextmanager
    def under(self, row: Value, tap: Index) -> Iterator[Callable[[], Iterator[tuple[int, Floats]]]]:
        """Skipped if that row of the window misses the image. Otherwise, it gives each offset with its pixel."""
        line, table = row * self._step + tap, self._table
        with row.e.when(self._inside[line].differs(0)):
            yield lambda: ((offset, table.pixel(line, i)) for i, offset in enumerate(table.offsets))


def _member(pixel: Floats, c: Strip, member: Index, group: int) -> Value:
    """In each lane, that member of the lane's group."""
    if isinstance(member, Value):
        return pixel[member + c.start].spread(c.lanes)
    return pixel[c].shuffle(lane - lane % group + member for lane in range(c.lanes))


class Sliding(NamedTuple):
    """What `slide` is specialised on. Each output channel sums over the `group` channels around it."""

    stencil: Stencil
    group: int
    ragged: bool
    activation: Activation
    adds: bool
    reads_ring: bool = False  # of rows, which are in the cache
    writes_cache: bool = False

    @classmethod
    def of(
        cls, isa: InstructionSet, window: Window, group: int, y: Image, epilogue: Epilogue, transposed: bool = False
    ) -> Sliding:
        stencil = Stencil.of(isa, window, y.width, transposed)
        return cls(stencil, group, isa.ragged(y.channels), epilogue.activation, epilogue.addend is not None)


@routine
def slide(
    e: Emitter,
    sliding: Sliding,
    *,
    x: ImageArg,
    ring: Value,
    taps: Pointer,
    y: ImageArg,
    bias: Pointer,
    addend: ImageArg,
    spans: PartitionArg,
    tiles: TilesArg,
    zeros: Pointer,
) -> None:
    """A task is a span of channels on some tiles."""
    stencil, group, ragged, activation, adds, reads_ring, writes_cache = sliding
    span_index, piece = divmod(e.task, tiles.pieces.pieces)
    (first, channels), (height, width) = spans.piece(span_index), stencil.window.size
    x, y, addend = (image.from_channel(first) for image in (x, y, addend))
    for tile in tiles.each(piece, stencil, y.width):
        sources, targets = _Sources(tile, x, zeros, ring if reads_ring else None), tile.targets(y, e.scratch)
        extra = tile.targets(addend, zeros) if adds else None
        for c in e.strips(channels, ragged):
            for row in e.range(tile.rows):
                if not reads_ring:
                    tile.prefetch_sources(x, row, c)
                if not writes_cache:
                    tile.prefetch_targets(y, row, c)
                sums = [e.variable((bias + first)[c]) for _ in range(stencil.run)]
                for tap in e.range(height):
                    with sources.under(row, tap) as pixels:
                        for member in e.range(group) if group == e.lanes else range(group):
                            line = taps + first + (tap * width * group + member) * spans.total
                            weights = [(line + i * group * spans.total)[c] for i in range(width)]
                            for offset, pixel in pixels():
                                value = _member(pixel, c, member, group)
                                for target, across in stencil.links_from(offset):
                                    sums[target].value += value * weights[across]
                for i, result in enumerate(sums):
                    total = result.value + extra.pixel(row, i)[c] if extra else result.value
                    targets.pixel(row, i)[c] = activation(total)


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
    tiles: TilesArg,
    zeros: Pointer,
) -> None:
    (height, width), taps = stencil.window.size, parts + e.task * channels * stencil.window.taps
    chains = max(1, min(ceil_div(_CHAINS, width), (e.isa.registers - stencil.run - 1) // width))
    for k in e.strips(channels * stencil.window.taps):
        taps[k] = 0.0
    for tile in tiles.each(e.task, stencil, dy.width):
        sources, given = _Sources(tile, x, zeros), tile.targets(dy, zeros)
        for c in e.strips(channels, ragged):
            for tap in e.range(height):
                sums = [[e.variable(e.zeros()) for _ in range(chains)] for _ in range(width)]
                for row in e.range(tile.rows):
                    with e.when((row % height).equals(tap)):
                        tile.prefetch_sources(x, row, c)
                        tile.prefetch_targets(dy, row, c)
                    with sources.under(row, tap) as pixels:
                        gradients = [given.pixel(row, i)[c] for i in range(stencil.run)]
                        for offset, pixel in pixels():
                            value = pixel[c]
                            for target, across in stencil.links_from(offset):
                                sums[across][target % chains].value += value * gradients[target]
                for across, totals in enumerate(sums):
                    (taps + (tap * width + across) * channels)[c] += reduce(add, (total.value for total in totals))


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


def _whole_bands(s: Schedule, y: Image, bands: Partition) -> Partition | None:
    """Tasks that are runs of pixels, which another routine can follow. That takes equal bands, and enough of them."""
    if y.height % bands.pieces or y.batch * bands.pieces < 4 * s.threads:
        return None
    band = bands.longest * y.width
    return s.partition(y.pixels, max(band, min(1024, s.isa.l2_bytes // 4 // y.pixel_bytes)), band)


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
    sliding, blank = Sliding.of(s.isa, window, group, y, epilogue, transposed), zeros(y.channels)
    # On few pixels, threads keep to the channels that they have in the products on either side.
    sharing = max(1, min(s.threads, y.channels // panel(s.isa))) if 8 * y.pixels <= y.channels else 1
    spans, team = Partition(y.channels, sharing, s.isa.lanes), replace(s, threads=s.threads // sharing)
    tiles = _Tiles.over(
        team, sliding.stencil, y, lambda n, pixels: team.streaming_partition(n, pixels * y.pixel_bytes * group)
    )
    pixels = _whole_bands(s, y, tiles.bands) if sharing == 1 else None
    if pixels:
        tiles = tiles._replace(pieces=Partition(tiles.pieces.total, pixels.pieces, sliding.stencil.runs(y.width)))
    s.add(
        slide(sliding),
        tasks=tiles.pieces.pieces * spans.pieces,
        scratch_bytes=y.pixel_bytes,
        writes=(y, pixels) if pixels else None,
        x=x,
        ring=0,
        taps=taps,
        y=y,
        bias=epilogue.bias or blank,
        addend=epilogue.addend,
        spans=spans,
        tiles=tiles,
        zeros=blank,
    )


def weight_gradient(s: Schedule, x: Image, dy: Image, dw: Filters, window: Window) -> None:
    stencil = Stencil.of(s.isa, window, dy.width)
    tiles = _Tiles.over(s, stencil, dy, lambda n, _: s.partition(n, min(512, ceil_div(n, 2 * s.threads))))
    tasks = tiles.pieces.pieces
    parts = new_buffer(tasks * window.taps * dy.channels)
    s.add(
        correlate_taps(stencil, s.isa.ragged(dy.channels)),
        tasks,
        x=x,
        dy=dy,
        parts=parts,
        channels=dy.channels,
        tiles=tiles,
        zeros=zeros(dy.channels),
    )
    reduce_parts(s, parts, tasks, 1, dw.offsets("yxg"), dw.data)
