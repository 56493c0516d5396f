"""The per-channel arithmetic of batch norm. The passes over pixels are `pointwise`'s."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import NamedTuple

from convolva.kernels.compiler.dtypes import F32, F64
from convolva.kernels.compiler.emit import Emitter, Pointer, Strip, Value
from convolva.kernels.compiler.images import Image, Matrix
from convolva.kernels.compiler.memory import Address, new_buffer
from convolva.kernels.compiler.program import Schedule
from convolva.kernels.compiler.rounding import ceil_div
from convolva.kernels.compiler.routine import Real, routine
from convolva.kernels.operations.pointwise import Sums, SumsArg


@dataclass(frozen=True)
class Norm:
    """A batch norm's tensors, any of which may be missing."""

    weight: Address | None
    bias: Address | None
    mean: Address | None
    variance: Address | None
    eps: float
    momentum: float


@dataclass(frozen=True)
class Affine:
    """What a norm comes to, `x * scale + shift`, and the statistics behind it."""

    scale: Address
    shift: Address
    mean: Address
    inverse_deviation: Address

    @classmethod
    def size(cls, channels: int) -> int:
        return len(fields(cls)) * channels

    @classmethod
    def at(cls, data: Address, channels: int) -> Affine:
        data.require(cls.size(channels))
        return cls(*(data + i * channels for i in range(len(fields(cls)))))


class _NormArg(NamedTuple):
    weight: Pointer
    bias: Pointer
    mean: Pointer
    variance: Pointer
    eps: Real
    momentum: Real


class AffineArg(NamedTuple):
    """`Affine` in a routine."""

    scale: Pointer
    shift: Pointer
    mean: Pointer
    inverse_deviation: Pointer


def _optional(e: Emitter, pointer: Pointer, c: Strip, default: float) -> Value:
    value = e.variable(e.zeros() + default)
    with e.when(pointer.given):
        value.value = pointer[c]
    return value.value.to(F64)


def _totals(e: Emitter, sums: SumsArg, channels: Value, c: Strip) -> tuple[Value, Value]:
    first, second = e.variable(e.zeros(F64)), e.variable(e.zeros(F64))
    for part in e.range(sums.rows.pieces):
        first.value += (sums.first + part * channels)[c].to(F64)
        second.value += (sums.second + part * channels)[c].to(F64)
    return first.value, second.value


def _write_affine(e: Emitter, norm: _NormArg, mean: Value, variance: Value, out: AffineArg, c: Strip) -> None:
    inverse = 1.0 / (variance + norm.eps.to(F64)).sqrt()
    scale = _optional(e, norm.weight, c, 1.0) * inverse
    shift = _optional(e, norm.bias, c, 0.0) - mean * scale
    for pointer, value in zip(out, (scale, shift, mean, inverse), strict=True):
        pointer[c] = value.to(F32)


@routine
def use_running(e: Emitter, *, norm: _NormArg, offset: Pointer, out: AffineArg, channels: Value) -> None:
    c = e.strip(e.task * e.lanes, channels)
    _write_affine(e, norm, norm.mean[c].to(F64) - _optional(e, offset, c, 0.0), norm.variance[c].to(F64), out, c)


def from_running(s: Schedule, norm: Norm, channels: int, out: Affine, offset: Address | None = None) -> None:
    """The norm of `x + offset`, by its running statistics."""
    s.add(use_running(), ceil_div(channels, s.isa.lanes), norm=norm, offset=offset, out=out, channels=channels)


@routine
def sum_moments(e: Emitter, *, x: Matrix, sums: SumsArg, channels: Value) -> None:
    """Leaves the mean of its piece, and the sum of the squares about that."""
    first, count = sums.rows.piece(e.task)
    pivot = x.row(first + count * 3 // 7)  # moments about a pixel do not cancel, however far from zero the mean is
    sums.add_up(channels, lambda row, c: (deviation := x.row(row)[c] - pivot[c], deviation), [x])
    (plain, squares), share = sums.of_piece(e.task, channels), 1.0 / count.to(F32)
    for c in e.strips(channels):
        offset = plain[c] * share
        plain[c], squares[c] = pivot[c] + offset, squares[c] - offset * plain[c]


@routine
def use_moments(e: Emitter, *, norm: _NormArg, sums: SumsArg, out: AffineArg, channels: Value) -> None:
    c, count = e.strip(e.task * e.lanes, channels), sums.rows.total.to(F64)
    pivot, first, second = sums.first[c].to(F64), e.variable(e.zeros(F64)), e.variable(e.zeros(F64))
    for piece in e.range(sums.rows.pieces):
        means, squares = sums.of_piece(piece, channels)
        offset, size = means[c].to(F64) - pivot, sums.rows.piece(piece)[1].to(F64)
        first.value += offset * size
        second.value += offset * offset * size + squares[c].to(F64)
    offset = first.value / count
    mean, variance = pivot + offset, e.max(second.value / count - offset * offset, 0.0)
    _write_affine(e, norm, mean, variance, out, c)
    with e.when(norm.mean.given):
        for running, new in ((norm.mean, mean), (norm.variance, variance * (count / (count - 1.0)))):
            running[c] += (new.to(F32) - running[c]) * norm.momentum


def from_batch(s: Schedule, norm: Norm, x: Image, out: Affine) -> None:
    """The norm of `x` by its own statistics, which also move the running ones."""
    sums = Sums.take(s, sum_moments(), x, x=x)
    s.add(use_moments(), ceil_div(x.channels, s.isa.lanes), norm=norm, sums=sums, out=out, channels=x.channels)


@routine
def use_gradient_sums(
    e: Emitter,
    *,
    sums: SumsArg,
    affine: AffineArg,
    weight: Pointer,
    bias: Pointer,
    slope: Pointer,
    offset: Pointer,
    channels: Value,
    share: Real,
) -> None:
    c = e.strip(e.task * e.lanes, channels)
    plain, centred = (total.to(F32) for total in _totals(e, sums, channels, c))
    inverse, pull = affine.inverse_deviation[c], affine.scale[c] * -share
    for pointer, gradient in ((weight, centred * inverse), (bias, plain)):
        with e.when(pointer.given):
            pointer[c] = gradient
    slope[c] = centred * inverse * inverse * pull
    offset[c] = plain * pull - affine.mean[c] * slope[c]


def backward(
    s: Schedule, sums: Sums, affine: Affine, x: Image, of_batch: bool, weight: Address | None, bias: Address | None
) -> tuple[Address, Address]:
    """Write the gradients of the `weight` and `bias`. Return the slope and offset of `pointwise.input_gradient`."""
    slope, offset = new_buffer(x.channels), new_buffer(x.channels)
    s.add(
        use_gradient_sums(),
        ceil_div(x.channels, s.isa.lanes),
        sums=sums,
        affine=affine,
        weight=weight,
        bias=bias,
        slope=slope,
        offset=offset,
        channels=x.channels,
        share=1 / x.pixels if of_batch else 0.0,
    )
    return slope, offset
