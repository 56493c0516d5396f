"""y = activation(x * scale + shift + addend), and its gradient.

That one formula is a batch norm with its residual add and activation, a squeeze-and-excitation gate, a lone
activation, a sum, and a copy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from convolva.kernels.compiler.emit import Emitter, Pointer, Strip, Value
from convolva.kernels.compiler.images import Image, Matrix, require_shape
from convolva.kernels.compiler.memory import Address, new_buffer
from convolva.kernels.compiler.program import Partition, PartitionArg, Schedule
from convolva.kernels.compiler.routine import Routine, routine
from convolva.kernels.operations.activations import IDENTITY, Activation

_TOGETHER = 4  # rows that are added up in registers
_MOST_ROWS = 2048  # that float32 adds up accurately


class FormulaParts(NamedTuple):
    """Which parts of the formula there are."""

    activation: Activation
    affine: bool
    gated: bool
    adds: bool
    shown: bool


@dataclass(frozen=True)
class Formula:
    x: Image
    scale: Address | None = None  # one for each channel, as is the shift that comes with it
    shift: Address | None = None
    gate: Image | None = None  # a scale for each channel of each image
    addend: Image | None = None
    activation: Activation = IDENTITY
    result: Image | None = None  # only for a gradient: y, in which the activation's slope shows

    def __post_init__(self) -> None:
        require_shape(self.x.shape, self.addend, self.result)
        require_shape((self.x.batch, 1, 1, self.x.channels), self.gate)

    @property
    def parts(self) -> FormulaParts:
        parts = self.scale, self.gate, self.addend, self.result
        return FormulaParts(self.activation, *(part is not None for part in parts))


class _FormulaArg(NamedTuple):
    x: Matrix
    scale: Pointer
    shift: Pointer
    gate: Matrix
    addend: Matrix
    result: Matrix

    def total(self, parts: FormulaParts, row: Value, image: Value, c: Strip) -> Value:
        """What the activation is applied to."""
        value = self.x.row(row)[c]
        if parts.affine:
            value = value * self.scale[c] + self.shift[c]
        if parts.gated:
            value = value * self.gate.row(image)[c]
        return value + self.addend.row(row)[c] if parts.adds else value

    def slope(self, parts: FormulaParts, row: Value, c: Strip) -> Value:
        return parts.activation.slope(self.result.row(row)[c] if parts.shown else self.total(parts, row, row, c))


@routine
def evaluate(
    e: Emitter,
    parts: FormulaParts,
    *,
    operands: _FormulaArg,
    y: Matrix,
    channels: Value,
    area: Value,
    rows: PartitionArg,
) -> None:
    first, count = rows.piece(e.task)
    for row in e.range(first, first + count):
        image = row // area
        for c in e.strips(channels):
            y.row(row)[c] = parts.activation(operands.total(parts, row, image, c))


def apply(s: Schedule, formula: Formula, y: Image) -> None:
    require_shape(formula.x.shape, y)
    arguments: dict[str, Any] = {"operands": formula, "y": y, "channels": y.channels, "area": y.area}
    rows = None if formula.addend else s.pieces_just_written(formula.x)
    if rows and y.data.buffer not in s.steps[-1].buffers:  # which that step's other tasks may still be reading
        return s.add_to_last(evaluate(formula.parts), rows=rows, **arguments)
    rows = s.streaming_partition(y.pixels, y.pixel_bytes)
    s.add(evaluate(formula.parts), rows.pieces, rows=rows, **arguments)


@dataclass(frozen=True)
class Sums:
    """Two sums for each channel, over each piece of the pixels."""

    first: Address
    second: Address
    rows: Partition

    @classmethod
    def new(cls, rows: Partition, channels: int) -> Sums:
        return cls(new_buffer(rows.pieces * channels), new_buffer(rows.pieces * channels), rows)

    @classmethod
    def over(cls, s: Schedule, x: Image, by_image: bool = False) -> Sums:
        longest = min(s.streaming_partition(x.pixels, x.pixel_bytes).longest, _MOST_ROWS)
        return cls.new(Partition(x.pixels, x.batch, x.area) if by_image else s.partition(x.pixels, longest), x.channels)

    @classmethod
    def take(cls, s: Schedule, summing: Routine, of: Image, by_image: bool = False, **arguments: Any) -> Sums:
        """Schedule a routine that takes them, in the tasks that write `of` if those come just before."""
        if not by_image and (rows := s.pieces_just_written(of)) and rows.longest <= _MOST_ROWS:
            s.add_to_last(summing, sums=(sums := cls.new(rows, of.channels)), channels=of.channels, **arguments)
        else:
            sums = cls.over(s, of, by_image)
            s.add(summing, sums.rows.pieces, backwards=True, sums=sums, channels=of.channels, **arguments)
        return sums


class SumsArg(NamedTuple):
    """`Sums` in a routine."""

    first: Pointer
    second: Pointer
    rows: PartitionArg

    def of_piece(self, piece: Value, channels: Value) -> tuple[Pointer, Pointer]:
        return self.first + piece * channels, self.second + piece * channels

    def cleared(self, channels: Value) -> tuple[Pointer, Pointer]:
        """This task's two rows of sums, set to zero."""
        e = channels.e
        first, second = self.of_piece(e.task, channels)
        for c in e.strips(channels):
            first[c] = second[c] = 0.0
        return first, second

    def add_up(
        self,
        channels: Value,
        terms: Callable[[Value, Strip], tuple[Value, Value]],
        reads: Sequence[Matrix] = (),
        out: Matrix | None = None,
    ) -> None:
        """This task's sums of `a` and of `a * b`, where `a, b = terms(row, c)`. It prefetches what that `reads`.

        `a` goes to `out`, after several rows are read: a masked load would wait for a store to the row before it.
        """
        e = channels.e
        (start, count), (first, second) = self.rows.piece(e.task), self.cleared(channels)
        for rows in e.unrolled(count, _TOGETHER, 1):
            for c in e.strips(channels):
                for matrix in reads:
                    matrix.prefetch_beyond(start + rows[0], len(rows), c)
                (a, b), *rest = pairs = [terms(start + row, c) for row in rows]
                if out:
                    for row, (kept, _) in zip(rows, pairs, strict=True):
                        out.row(start + row)[c] = kept
                plain, products = a, a * b
                for a, b in rest:
                    plain, products = plain + a, products + a * b
                first[c] += plain
                second[c] += products


@routine
def differentiate(
    e: Emitter,
    parts: FormulaParts,
    stores: bool,
    *,
    operands: _FormulaArg,
    dy: Matrix,
    centre: Pointer,
    out: Matrix,
    sums: SumsArg,
    channels: Value,
) -> None:
    def terms(row: Value, c: Strip) -> tuple[Value, Value]:
        gradient = dy.row(row)[c] * operands.slope(parts, row, c)
        x = operands.x.row(row)[c]
        return gradient, x - centre[c] if parts.affine else x

    reads = [dy, operands.x, *[operands.addend] * parts.adds, *[operands.result] * parts.shown]
    sums.add_up(channels, terms, reads, out if stores else None)


def gradient_sums(
    s: Schedule,
    formula: Formula,
    dy: Image,
    out: Image | None = None,
    centre: Address | None = None,
    by_image: bool = False,
) -> Sums:
    """With g the gradient in front of the activation: sums of g and of g * (x - centre), and g itself in `out`."""
    require_shape(formula.x.shape, dy, out)
    summing = differentiate(formula.parts, out is not None)
    return Sums.take(s, summing, dy, by_image, operands=formula, dy=dy, centre=centre, out=out)


@routine
def mix(
    e: Emitter,
    parts: FormulaParts,
    *,
    operands: _FormulaArg,
    dy: Matrix,
    slope: Pointer,
    offset: Pointer,
    dx: Matrix,
    channels: Value,
    rows: PartitionArg,
) -> None:
    first, count = rows.piece(e.task)
    for row in e.range(first, first + count):
        for c in e.strips(channels):
            gradient = dy.row(row)[c] * operands.slope(parts, row, c)
            dx.row(row)[c] = gradient * operands.scale[c] + (operands.x.row(row)[c] * slope[c] + offset[c])


def input_gradient(s: Schedule, formula: Formula, dy: Image, slope: Address, offset: Address, dx: Image) -> None:
    """dx = g * scale + x * slope + offset. The last two terms are what flows through a batch's statistics."""
    require_shape(formula.x.shape, dy, dx)
    rows = s.streaming_partition(dx.pixels, dx.pixel_bytes)
    s.add(
        mix(formula.parts),
        rows.pieces,
        operands=formula,
        dy=dy,
        slope=slope,
        offset=offset,
        dx=dx,
        channels=dx.channels,
        rows=rows,
    )
