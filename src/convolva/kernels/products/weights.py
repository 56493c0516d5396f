"""Packs filters as the right operand of a product. Training does so at every step, so this is generated code too.

Filters are read through tables of offsets, so one routine serves any memory layout, either direction of a
convolution, and the flipped filters of a data gradient.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from convolva.kernels.compiler.dtypes import F32, I64
from convolva.kernels.compiler.emit import Emitter, Index, Pointer, Strip, Value, transpose
from convolva.kernels.compiler.images import ImageArg, Matrix, Pair
from convolva.kernels.compiler.memory import Address, constant, offset_table
from convolva.kernels.compiler.program import PartitionArg, Schedule
from convolva.kernels.compiler.rounding import ceil_div
from convolva.kernels.compiler.routine import Int32s, routine
from convolva.kernels.products.balance import measure_balance
from convolva.kernels.products.matmul import Panels
from convolva.kernels.products.microkernels.base import Microkernel
from convolva.kernels.products.packing import PanelWidth
from convolva.kernels.products.toom_cook import Tiling, sandwich

_AHEAD = 32  # weights; what a later task will read from the same row


@dataclass(frozen=True)
class Filters:
    """Weights with the axes (group, output, input, y, x), at any strides."""

    data: Address
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    shares_input: bool = False  # whether every group reads the same channels

    def __post_init__(self) -> None:
        spans = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        below, above = sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)
        (self.data + below).require(above - below + 1)
        if above - below >= 2**31:
            raise ValueError("a layer may have at most 2^31 weights")

    @classmethod
    def of(cls, data: Address, shape: tuple[int, ...], strides: tuple[int, ...], groups: int = 1) -> Filters:
        """From PyTorch's (outputs, inputs / groups, height, width)."""
        outputs = shape[0] // groups
        return cls(data, (groups, outputs, *shape[1:]), (outputs * strides[0], *strides))

    @property
    def groups(self) -> int:
        return self.shape[0]

    @property
    def outputs(self) -> int:
        """In one group, as are `inputs`."""
        return self.shape[1]

    @property
    def inputs(self) -> int:
        return self.shape[2]

    @property
    def size(self) -> Pair:
        return self.shape[3], self.shape[4]

    def count(self, axes: str) -> int:
        """The combinations of these of the axes "goiyx"."""
        return math.prod(self.shape["goiyx".index(axis)] for axis in axes)

    def offsets(self, axes: str) -> np.ndarray:
        """The offset of each combination, the last one changing fastest."""
        total = np.zeros(1, np.int32)
        for axis in map("goiyx".index, axes):
            total = np.add.outer(total, np.arange(self.shape[axis], dtype=np.int32) * self.strides[axis]).ravel()
        return total

    def in_parts(self, parts: int) -> Filters:
        """One group of filters as several that share their input."""
        (_, outputs, *shape), (_, step, *strides) = self.shape, self.strides
        return Filters(self.data, (parts, outputs // parts, *shape), (outputs // parts * step, step, *strides), True)

    def cropped(self, rows: range, columns: range) -> Filters:
        corner = self.data + rows.start * self.strides[3] + columns.start * self.strides[4]
        return replace(self, data=corner, shape=(*self.shape[:3], len(rows), len(columns)))

    def reversed(self) -> Filters:
        """The filters of the data gradient: turned half round, with inputs and outputs exchanged."""
        (groups, outputs, inputs, height, width), (g, o, i, y, x) = self.shape, self.strides
        corner = self.data + (height - 1) * y + (width - 1) * x
        return Filters(corner, (groups, inputs, outputs, height, width), (g, i, o, -y, -x))


@dataclass(frozen=True)
class WeightLayout:
    """Which axes of the filters are summed over, which become columns, and for which microkernel."""

    terms: str
    columns: str
    micro: Microkernel
    tiling: Tiling | None = None


@dataclass(frozen=True)
class PackedWeights:
    """For each group, a matrix of panels for each plane. After them all comes the balance of each term."""

    data: Address
    layout: WeightLayout
    terms: int
    columns: int
    matrix_words: int
    matrices: int
    groups: int
    shares_input: bool

    @property
    def micro(self) -> Microkernel:
        return self.layout.micro

    @property
    def balance(self) -> Address:
        return self.data + self.matrix_words * self.matrices

    @property
    def size(self) -> int:
        return self.matrix_words * self.matrices + self.groups * self.terms

    @classmethod
    def plan(cls, filters: Filters, layout: WeightLayout) -> PackedWeights:
        """The shape of the result, with the filters' own address standing in until `at` gives it one."""
        terms, columns = filters.count(layout.terms), filters.count(layout.columns)
        matrices = filters.groups * (layout.tiling.planes if layout.tiling else 1)
        words = layout.micro.line_words(terms) * layout.micro.isa.padded(columns)
        return cls(filters.data, layout, terms, columns, words, matrices, filters.groups, filters.shares_input)

    def at(self, data: Address) -> PackedWeights:
        return replace(self, data=data.require(self.size))


class PackedWeightsArg(NamedTuple):
    """`PackedWeights` in a routine."""

    data: Pointer
    terms: Value
    columns: Value
    matrix_words: Value
    groups: Value
    shares_input: Value
    balance: Pointer

    def inputs_of(self, x: ImageArg, group: Index, channels: Index) -> ImageArg:
        return x.from_channel((1 - self.shares_input) * group * channels)

    def balance_of(self, micro: Microkernel, group: Index) -> Pointer:
        return self.balance + self.terms * group if micro.balanced else self.terms.e.null

    def task(self, blocks: PartitionArg) -> tuple[Value, Value, Value]:
        """This task's group, span of columns and block of rows. A thread keeps to its weights where it can."""
        rest, block = divmod(self.groups.e.task, blocks.pieces)
        span, group = divmod(rest, self.groups)
        return group, span, block

    def panels(self, micro: Microkernel, matrix: Index, first: Index = 0, count: Value | None = None) -> Panels:
        start = self.data + matrix * self.matrix_words + micro.line_words(self.terms) * first
        return Panels(micro, start, self.terms, self.columns if count is None else count)


class _Gather(NamedTuple):
    """How to fetch a matrix of weights whose columns are to become lanes, wherever they lie."""

    data: Address
    group_step: int
    columns: Address  # the offset of each
    runs: Address  # of the rows
    run_count: int
    gain: Address | None


class _GatherArg(NamedTuple):
    """`_Gather` in a routine."""

    data: Pointer
    group_step: Value
    columns: Int32s
    runs: Int32s
    run_count: Value
    gain: Pointer

    def fetch(self, e: Emitter, consecutive: bool, group: Value, strip: Strip) -> None:
        """Copy a register's worth of columns to the scratch, a row after another."""
        start, step = self.data + group * self.group_step, 2 + (1 if consecutive else e.lanes)
        for run in e.range(self.run_count):
            entry = self.runs + run * step
            if consecutive:
                (start + entry[0] + strip.start + _AHEAD).prefetch()
                rows = [(start + entry[0])[strip]]
            else:
                lanes = e.strip(0, entry[1].to(I64))
                rows = transpose([(start + entry[0] + self.columns[strip.start + i])[lanes] for i in range(e.lanes)])
            for i, row in enumerate(rows):
                e.scratch[e.strip(entry[2 + i].to(I64) * e.lanes)] = row


def is_consecutive(offsets: np.ndarray) -> bool:
    return bool((offsets == np.arange(len(offsets))).all())


def _runs(offsets: np.ndarray, longest: int) -> np.ndarray:
    """Offsets that follow each other in memory: the first of each run, its length, and the `longest` indices."""
    order = np.argsort(offsets)
    ordered, position = offsets[order], np.arange(len(offsets))
    breaks = np.flatnonzero(np.diff(ordered, prepend=ordered[0]) != 1)
    firsts = np.flatnonzero((position - breaks[np.searchsorted(breaks, position, "right") - 1]) % longest == 0)
    lengths, lanes = np.diff(firsts, append=len(offsets)), np.arange(longest)
    # The lanes past the end of a run go to a spare row.
    indices = np.where(lanes < lengths[:, None], order.take(firsts[:, None] + lanes, mode="clip"), len(offsets))
    return np.column_stack([ordered[firsts], lengths, indices]).astype(np.int32, order="C")


@routine
def pack_weights(
    e: Emitter,
    micro: Microkernel,
    tiling: Tiling | None,
    consecutive: bool,
    *,
    source: _GatherArg,
    target: PackedWeightsArg,
) -> None:
    """A task is one register's worth of columns in one group."""
    group, index = divmod(e.task, ceil_div(target.columns, e.lanes))
    n, (planes, side) = e.strip(index * e.lanes, target.columns), (tiling.planes, tiling.taps) if tiling else (1, 1)
    gain = e.variable(e.zeros() + 1.0)
    with e.when(source.gain.given):
        gain.value = (source.gain + group * target.columns)[n]
    source.fetch(e, consecutive, group, n)
    for first, terms in e.blocks(target.terms, micro.block):
        stage = Matrix(e.scratch + (target.terms * side**2 + 1) * e.lanes, (terms | 1) * e.lanes)
        for k in e.range(terms):
            factor, taps = gain.value, Matrix(e.scratch + (first + k) * side**2 * e.lanes, e.value(e.lanes))
            if micro.balanced:
                balance = target.balance[group * target.terms + first + k]
                factor = factor * e.select(balance < 1e-37, 0.0, 1.0 / balance)
            square = [[taps.row(y * side + x)[e.strip()] * factor for y in range(side)] for x in range(side)]
            for plane, value in enumerate(v for row in (sandwich(tiling.g, square) if tiling else square) for v in row):
                stage.row(plane)[e.strip(k * e.lanes)] = value
        for p in e.range(planes):
            lines = target.panels(micro, group * planes + p).at(index * e.lanes)
            staged = Matrix(stage.row(p), e.value(e.lanes))
            micro.pack_columns(e, PanelWidth(1), staged, terms, e.lanes, lines.at(micro.line_words(first)))


def pack(s: Schedule, filters: Filters, target: PackedWeights, gain: Address | None = None) -> None:
    """Pack `filters`, each column times its `gain`, which is how batch norm is folded in."""
    layout, micro, tiling = target.layout, target.micro, target.layout.tiling
    tap_axes, planes = ("yx", tiling.planes) if tiling else ("", 1)
    if micro.balanced:
        groups, terms, columns, taps = (filters.offsets(axes) for axes in ("g", layout.terms, layout.columns, tap_axes))
        measure_balance(s, filters.data, groups, terms, columns, taps, gain, target.balance)
    rows, columns = filters.offsets(layout.terms + tap_axes), filters.offsets(layout.columns)
    consecutive, lanes = is_consecutive(columns), s.isa.lanes
    runs = _runs(rows, longest=1 if consecutive else lanes)
    s.add(
        pack_weights(micro, tiling, consecutive),
        tasks=filters.groups * ceil_div(len(columns), lanes),
        scratch_bytes=F32.nbytes((len(rows) + 1 + planes * (min(target.terms, micro.block) + 1)) * lanes),
        source=_Gather(filters.data, filters.strides[0], offset_table(columns), constant(runs), len(runs), gain),
        target=target,
    )
