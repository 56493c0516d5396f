"""Tests of whether float16 has held the values that a program stored in it.

Overflow raises a flag in the processor. Underflow does not tell anything, since every image has some values near
zero. It adds an error that no longer shrinks with the values, so an image has to stand clear of that floor.
Each test clears the int64 at `intact` if it fails.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from convolva.kernels.compiler.dtypes import F32, I32, VOID
from convolva.kernels.compiler.emit import Emitter, Pointer, Value
from convolva.kernels.compiler.images import Image, Matrix
from convolva.kernels.compiler.memory import Address
from convolva.kernels.compiler.program import PartitionArg, Schedule
from convolva.kernels.compiler.routine import Int64s, Real, routine
from convolva.kernels.operations.batch_norm import Affine, AffineArg

_FLOOR = 2.0**-14  # the least normal number. Below it, an error is what it would be there: 3e-4 of it
_MOST_OFF_CENTRE = 8  # deviations. A norm multiplies the relative error of its input, 2e-4, by so much
_OVERFLOWED = 1 << 3  # in MXCSR, of which each thread has its own


def _status(e: Emitter) -> Pointer:
    status = e.stack(I32)
    e.call("@llvm.x86.sse.stmxcsr", VOID, status.address)
    return status


def _require(e: Emitter, holds: Value, intact: Pointer) -> None:
    with e.when(~holds):
        intact[0] = 0


def _require_no_overflow(e: Emitter, intact: Pointer) -> None:
    _require(e, (_status(e)[0] & _OVERFLOWED).equals(0), intact)


@routine
def forget_overflow(e: Emitter) -> None:
    status = _status(e)
    status[0] &= ~_OVERFLOWED
    e.call("@llvm.x86.sse.ldmxcsr", VOID, status.address)


@routine
def notice_overflow(e: Emitter, *, intact: Int64s) -> None:
    _require_no_overflow(e, intact)


@contextmanager
def watching(s: Schedule, intact: Address) -> Iterator[Schedule]:
    """Adds steps that must not overflow. Those that come after a failed test are skipped."""
    for thread in range(s.threads):
        s.apart(thread).add(forget_overflow(), 1)
    yield s.only_if(intact)
    for thread in range(s.threads):
        s.apart(thread).add(notice_overflow(), 1, intact=intact)


class NoiseGain(NamedTuple):
    """For each filter of a layer, by how much it multiplies the variance of errors in its input."""

    values: Address
    filters: int


class _NoiseGainArg(NamedTuple):
    values: Pointer
    filters: Value


def _squares(e: Emitter, values: Pointer, count: Value) -> Value:
    total = e.variable(e.zeros())
    for k in e.strips(count):
        total.value += values[k] * values[k]
    return total.value.reduce()


@routine
def square_filters(
    e: Emitter, *, weights: Pointer, length: Value, scale: Pointer, filters: PartitionArg, out: Pointer
) -> None:
    first, count = filters.piece(e.task)
    for i in e.range(first, first + count):
        gain = e.variable(1.0)
        with e.when(weights.given):
            gain.value = _squares(e, weights + i * length, length)
        with e.when(scale.given):
            gain.value *= scale[i] * scale[i]
        out[i] = gain.value


def measure_gain(s: Schedule, weights: Address | None, length: int, scale: Address | None, out: NoiseGain) -> None:
    """Of filters that are each a run of `length` weights, times their `scale`. Either may be missing."""
    filters = s.streaming_partition(out.filters, F32.nbytes(length))
    s.add(
        square_filters(), filters.pieces, weights=weights, length=length, scale=scale, filters=filters, out=out.values
    )


@routine
def compare_with_floor(
    e: Emitter, *, x: Matrix, channels: Value, pixels: Value, own: Real, gain: _NoiseGainArg, intact: Int64s
) -> None:
    """It stops as soon as it has seen enough, which is nearly always at the first pixel."""
    gains = e.variable(e.zeros())
    for k in e.strips(gain.filters):
        gains.value += gain.values[k]
    noise = own + gains.value.reduce() / e.max(gain.filters, 1).to(F32)
    wanted, found = noise * _FLOOR**2 * (pixels * channels).to(F32), e.variable(0.0)
    pixel = e.variable(0)
    with e.repeat() as as_long_as:
        as_long_as((found.value < wanted) & (pixel.value < pixels))
        found.value += _squares(e, x.row(e.task * pixels + pixel.value), channels)
        pixel.value += 1
    _require(e, found.value >= wanted, intact)
    _require_no_overflow(e, intact)  # only so as to give up early


def require_above_floor(
    s: Schedule, x: Image, gain: NoiseGain | None, own: bool, by_image: bool, intact: Address
) -> None:
    """That its mean square is above its `own` floor, plus that of a float16 input that has come through `gain`."""
    tasks, pixels = (x.batch, x.area) if by_image else (1, x.pixels)
    s.add(compare_with_floor(), tasks, x=x, channels=x.channels, pixels=pixels, own=own, gain=gain, intact=intact)


@routine
def compare_with_spread(e: Emitter, *, affine: AffineArg, channels: Value, intact: Int64s) -> None:
    margin = e.variable(e.zeros())
    for c in e.strips(channels):
        scale, mean = affine.scale[c], affine.mean[c]
        weight, bias = scale / e.max(affine.inverse_deviation[c], 1e-30), affine.shift[c] + mean * scale
        rounded = scale * (abs(mean) + _FLOOR) * (1 / _MOST_OFF_CENTRE)
        margin.value += weight * weight + bias * bias - rounded * rounded
    _require(e, margin.value.reduce() >= 0.0, intact)


def require_centred(s: Schedule, affine: Affine, channels: int, intact: Address) -> None:
    """That the input of a norm varies by enough, beside its mean and the floor, to survive being rounded."""
    s.add(compare_with_spread(), 1, affine=affine, channels=channels, intact=intact)
