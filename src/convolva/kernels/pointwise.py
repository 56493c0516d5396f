"""y = activation(x * scale + shift + addend), and its gradient.

That one formula is a batch norm with its residual add and activation, a squeeze-and-excitation gate, a lone
activation, a sum, and a copy.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from convolva.kernels.activations import IDENTITY, Activation
from convolva.kernels.emit import Emitter, Pointer, Strip, Value
from convolva.kernels.images import Image, Rows, require_shape
from convolva.kernels.memory import Address, room
from convolva.kernels.program import Schedule, ceil_div
from convolva.kernels.routine import routine


class Form(NamedTuple):
    """Which parts of the formula there are."""

    activation: Activation
    affine: bool
    gated: bool
    adds: bool


@dataclass(frozen=True)
class Formula:
    x: Image
    scale: Address | None = None  # one for each channel, as is the shift that comes with it
    shift: Address | None = None
    gate: Image | None = None  # a scale for each channel of each image
    addend: Image | None = None
    activation: Activation = IDENTITY

    def __post_init__(self) -> None:
        require_shape(self.x.shape, self.addend)
        require_shape((self.x.batch, 1, 1, self.x.channels), self.gate)

    @property
    def form(self) -> Form:
        return Form(self.activation, self.scale is not None, self.gate is not None, self.addend is not None)


class _Operands(NamedTuple):
    x: Rows
    scale: Pointer
    shift: Pointer
    gate: Rows
    addend: Rows

    def total(self, form: Form, row: Value, image: Value, c: Strip) -> Value:
        """What the activation is applied to."""
        value = self.x.row(row)[c]
        if form.affine:
            value = value * self.scale[c] + self.shift[c]
        if form.gated:
            value = value * self.gate.row(image)[c]
        return value + self.addend.row(row)[c] if form.adds else value


@routine
def evaluate(
    e: Emitter, form: Form, *, operands: _Operands, y: Rows, channels: Value, area: Value, total: Value, block: Value
) -> None:
    first, count = e.share(e.task, block, total)
    for row in e.range(first, first + count):
        image = row // area
        for c in e.strips(channels):
            y.row(row)[c] = form.activation(operands.total(form, row, image, c))


def apply(s: Schedule, formula: Formula, y: Image) -> None:
    require_shape(formula.x.shape, y)
    block = s.streaming_block(y.pixels, y.channels)
    tasks = ceil_div(y.pixels, block)
    s.add(
        evaluate(formula.form),
        tasks,
        operands=formula,
        y=y,
        channels=y.channels,
        area=y.area,
        total=y.pixels,
        block=block,
    )


@dataclass(frozen=True)
class Sums:
    """Two sums for each channel, over each of `parts` blocks of pixels."""

    first: Address
    second: Address
    parts: int
    block: int

    @classmethod
    def over(cls, s: Schedule, x: Image, block: int = 0) -> Sums:
        # Short enough for float32 to add up accurately.
        block = block or min(s.streaming_block(x.pixels, x.channels), 2048)
        parts = ceil_div(x.pixels, block)
        return cls(room(parts * x.channels), room(parts * x.channels), parts, block)


class Totals(NamedTuple):
    """`Sums` in a routine."""

    first: Pointer
    second: Pointer
    parts: Value
    block: Value

    def add_up(self, total: Value, channels: Value, terms: Callable[[Value, Strip], tuple[Value, Value]]) -> None:
        """This task's sums of `a` and of `a * b`, where `a, b = terms(row, c)`."""
        e = total.e
        start, count = e.share(e.task, self.block, total)
        first, second = self.first + e.task * channels, self.second + e.task * channels
        for c in e.strips(channels):
            first[c] = second[c] = 0.0
        for rows in e.unrolled(count, 4, 1):
            for c in e.strips(channels):
                (a, b), *rest = (terms(start + row, c) for row in rows)
                plain, products = a, a * b
                for a, b in rest:
                    plain, products = plain + a, products + a * b
                first[c] += plain
                second[c] += products


@routine
def differentiate(
    e: Emitter,
    form: Form,
    stores: bool,
    *,
    operands: _Operands,
    dy: Rows,
    centre: Pointer,
    out: Rows,
    sums: Totals,
    channels: Value,
    total: Value,
) -> None:
    def terms(row: Value, c: Strip) -> tuple[Value, Value]:
        gradient = dy.row(row)[c] * form.activation.slope(operands.total(form, row, row, c))
        if stores:
            out.row(row)[c] = gradient
        x = operands.x.row(row)[c]
        return gradient, x - centre[c] if form.affine else x

    sums.add_up(total, channels, terms)


def gradient_sums(
    s: Schedule, formula: Formula, dy: Image, out: Image | None = None, centre: Address | None = None, block: int = 0
) -> Sums:
    """With g the gradient in front of the activation: sums of g and of g * (x - centre), and g itself in `out`."""
    require_shape(formula.x.shape, dy, out)
    sums = Sums.over(s, dy, block)
    s.add(
        differentiate(formula.form, out is not None),
        sums.parts,
        backwards=True,
        operands=formula,
        dy=dy,
        centre=centre,
        out=out,
        sums=sums,
        channels=dy.channels,
        total=dy.pixels,
    )
    return sums


@routine
def mix(
    e: Emitter,
    form: Form,
    *,
    operands: _Operands,
    dy: Rows,
    slope: Pointer,
    offset: Pointer,
    dx: Rows,
    channels: Value,
    total: Value,
    block: Value,
) -> None:
    first, count = e.share(e.task, block, total)
    for row in e.range(first, first + count):
        for c in e.strips(channels):
            gradient = dy.row(row)[c] * form.activation.slope(operands.total(form, row, row, c))
            dx.row(row)[c] = gradient * operands.scale[c] + (operands.x.row(row)[c] * slope[c] + offset[c])


def input_gradient(s: Schedule, formula: Formula, dy: Image, slope: Address, offset: Address, dx: Image) -> None:
    """dx = g * scale + x * slope + offset. The last two terms are what flows through a batch's statistics."""
    require_shape(formula.x.shape, dy, dx)
    block = s.streaming_block(dx.pixels, dx.channels)
    s.add(
        mix(formula.form),
        ceil_div(dx.pixels, block),
        operands=formula,
        dy=dy,
        slope=slope,
        offset=offset,
        dx=dx,
        channels=dx.channels,
        total=dx.pixels,
        block=block,
    )
