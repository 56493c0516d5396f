"""Packs filters as the right operand of a product. Training does so at every step, so this is generated code too.

Filters are read through tables of offsets, so one routine serves any memory layout, either direction of a
convolution, and the flipped filters of a data gradient.

For int16, each term is first divided by its *balance*, the mean magnitude of its weights, and the activations are
multiplied by the same. Otherwise a channel of large values and small weights would take all of its row's precision.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from convolva.kernels.emit import I32, Emitter, Pointer, Strip, Value
from convolva.kernels.images import Pair, Rows
from convolva.kernels.memory import Address, constant
from convolva.kernels.packing import BLOCK, Panels, Width, pack_columns, words
from convolva.kernels.program import Schedule, ceil_div
from convolva.kernels.routine import routine
from convolva.kernels.toom_cook import Tiling, sandwich


@dataclass(frozen=True)
class Filters:
    """Weights with the axes (group, output, input, y, x), at any strides."""

    data: Address
    shape: tuple[int, ...]
    strides: tuple[int, ...]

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

    def offsets(self, axes: str) -> np.ndarray:
        """The offset of each combination of these of the axes "goiyx", the last one changing fastest."""
        total = np.zeros(1, np.int32)
        for axis in map("goiyx".index, axes):
            total = np.add.outer(total, np.arange(self.shape[axis], dtype=np.int32) * self.strides[axis]).ravel()
        return total

    def reversed(self) -> Filters:
        """The filters of the data gradient: turned half round, with inputs and outputs exchanged."""
        (groups, outputs, inputs, height, width), (g, o, i, y, x) = self.shape, self.strides
        corner = self.data + (height - 1) * y + (width - 1) * x
        return Filters(corner, (groups, inputs, outputs, height, width), (g, i, o, -y, -x))


@dataclass(frozen=True)
class Layout:
    """Which axes of the filters are summed over, which become columns, and in what arithmetic."""

    terms: str
    columns: str
    paired: bool
    tiling: Tiling | None = None


@dataclass(frozen=True)
class Packed:
    """For each group, a matrix of panels for each plane. After them all comes the balance of each term."""

    data: Address
    terms: int
    columns: int
    matrix: int  # words in one
    matrices: int
    groups: int

    @property
    def balance(self) -> Address:
        return self.data + self.matrix * self.matrices

    @property
    def size(self) -> int:
        return self.matrix * self.matrices + self.groups * self.terms

    @classmethod
    def plan(cls, s: Schedule, filters: Filters, layout: Layout) -> Packed:
        """The shape of the result, with the filters' own address standing in until `at` gives it one."""
        terms, columns = len(filters.offsets(layout.terms)), len(filters.offsets(layout.columns))
        matrices = filters.groups * (layout.tiling.planes if layout.tiling else 1)
        matrix = words(terms, layout.paired) * s.isa.padded(columns)
        return cls(filters.data, terms, columns, matrix, matrices, filters.groups)

    def at(self, data: Address) -> Packed:
        return replace(self, data=data.require(self.size))


class Weights(NamedTuple):
    """`Packed` in a routine."""

    data: Pointer
    terms: Value
    columns: Value
    matrix: Value
    groups: Value
    balance: Pointer

    def panels(self, matrix: Value, paired: bool, first: Value | int = 0, count: Value | None = None) -> Panels:
        start = self.data + matrix * self.matrix + words(self.terms, paired) * first
        return Panels(start, self.terms, self.columns if count is None else count)


class _Source(NamedTuple):
    data: Pointer
    group_step: Value
    y_step: Value
    x_step: Value
    terms: Pointer  # tables of offsets
    columns: Pointer
    gain: Pointer

    def square(self, start: Pointer, side: int) -> list[list[Pointer]]:
        return [[start + (self.y_step * y + self.x_step * x) for x in range(side)] for y in range(side)]


def read(start: Pointer, table: Pointer, where: Strip, consecutive: bool) -> Value:
    """The values at the offsets that `table` lists. Loading them is much cheaper than gathering."""
    return start[where] if consecutive else start.gather(table.of(I32)[where])


def is_consecutive(offsets: np.ndarray) -> bool:
    return bool((offsets == np.arange(len(offsets))).all())


@routine
def measure_balance(e: Emitter, side: int, consecutive: bool, *, source: _Source, target: Weights) -> None:
    group, index = divmod(e.task, (target.terms + e.lanes - 1) // e.lanes)
    k, total = e.strip(index * e.lanes, target.terms), e.variable(e.zeros())
    for column in e.range(target.columns):
        start = source.data + group * source.group_step + source.columns.of(I32)[column]
        first, *rest = (
            abs(read(tap, source.terms, k, consecutive)) for row in source.square(start, side) for tap in row
        )
        gain = e.variable(1.0)
        with e.when(source.gain.given):
            gain.value = abs(source.gain[group * target.columns + column])
        total.value += sum(rest, first) * gain.value
    (target.balance + group * target.terms)[k] = total.value / (target.columns * side**2).to(total.type)


@routine
def pack_weights(
    e: Emitter, paired: bool, tiling: Tiling | None, consecutive: bool, *, source: _Source, target: Weights
) -> None:
    """A task is one register's worth of columns in one group."""
    group, index = divmod(e.task, (target.columns + e.lanes - 1) // e.lanes)
    n, planes = e.strip(index * e.lanes, target.columns), tiling.planes if tiling else 1
    gain = e.variable(e.zeros() + 1.0)
    with e.when(source.gain.given):
        gain.value = (source.gain + group * target.columns)[n]
    for first, terms in e.blocks(target.terms, BLOCK):
        stage = Rows(e.scratch, (terms | 1) * e.lanes)
        for k in e.range(terms):
            start = source.data + group * source.group_step + source.terms.of(I32)[first + k]
            factor = gain.value
            if paired:
                balance = target.balance[group * target.terms + first + k]
                factor = factor * e.select(balance < 1e-37, 0.0, 1.0 / balance)
            taps = source.square(start, tiling.taps if tiling else 1)
            square = [[read(tap, source.columns, n, consecutive) * factor for tap in row] for row in taps]
            for plane, value in enumerate(v for row in (sandwich(tiling.g, square) if tiling else square) for v in row):
                stage.row(plane)[e.strip(k * e.lanes)] = value
        for p in e.range(planes):
            lines = target.panels(group * planes + p, paired).vector(index * e.lanes, paired)
            pack_columns(paired, Width(1))(
                e,
                source=Rows(stage.row(p), e.value(e.lanes)),
                terms=terms,
                columns=e.lanes,
                target=lines.at(words(first, paired)),
            )


def pack(s: Schedule, filters: Filters, layout: Layout, target: Packed, gain: Address | None = None) -> None:
    """Pack `filters`, each column times its `gain`, which is how batch norm is folded in."""
    terms, columns, tiling = filters.offsets(layout.terms), filters.offsets(layout.columns), layout.tiling
    group_step, _, _, y_step, x_step = filters.strides
    source = _Source(filters.data, group_step, y_step, x_step, constant(terms), constant(columns), gain)  # type: ignore[arg-type]
    if layout.paired:
        tasks = filters.groups * ceil_div(len(terms), s.isa.lanes)
        s.add(measure_balance(tiling.taps if tiling else 1, is_consecutive(terms)), tasks, source=source, target=target)
    s.add(
        pack_weights(layout.paired, tiling, is_consecutive(columns)),
        tasks=filters.groups * ceil_div(len(columns), s.isa.lanes),
        scratch=(tiling.planes if tiling else 1) * (min(len(terms), BLOCK) + 1) * s.isa.lanes,
        source=source,
        target=target,
    )
