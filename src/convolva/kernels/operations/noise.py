"""Whether rounding has drowned a weight gradient, which is known once the gradient is.

A scaled product's error follows the largest values in a block of pixels. Where those are outliers that the loss
ignores, such as a no-data value, the gradient is small beside that error. The scales give the error to expect, at
almost no cost, and where it is too large the gradient is computed again in float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from convolva.kernels.compiler.dtypes import F64, I64
from convolva.kernels.compiler.emit import Emitter, Pointer, Value
from convolva.kernels.compiler.memory import Address, new_buffer
from convolva.kernels.compiler.program import PartitionArg, Schedule
from convolva.kernels.compiler.routine import Float64s, Int64s, routine
from convolva.kernels.products.matmul import Panels

TOLERATED = 2.5e-3  # the relative error to expect: half of what `fast` promises


def _energy(e: Emitter, values: Pointer, count: Value) -> Value:
    """The sum of the squares, in float64, where it neither under- nor overflows."""
    total = e.variable(e.zeros(F64))
    for k in e.strips(count):
        x = values[k].to(F64)
        total.value += x * x
    return total.value.reduce()


def rounding_energy(e: Emitter, a: Panels, b: Panels) -> Value:
    """The expected sum of the squared errors of a' @ b, each of which is one packed block."""

    def of_scales(operand: Panels) -> Value:
        total = e.variable(e.value(0, F64))
        for first, columns in e.blocks(operand.columns, operand.micro.panel):
            total.value += _energy(e, operand.at(first).row(operand.micro.depth(operand.terms)).floats, columns)
        return total.value

    return of_scales(a) * of_scales(b) * a.micro.rounding_variance


@routine
def sum_energy(e: Emitter, *, values: Pointer, pieces: PartitionArg, out: Float64s) -> None:
    first, count = pieces.piece(e.task)
    out[e.task] = _energy(e, values + first, count)


@routine
def compare_energies(
    e: Emitter, *, signal: Float64s, signals: Value, noise: Float64s, noises: Value, drowned: Int64s
) -> None:
    margin = e.variable(e.value(0, F64))
    for i in e.range(signals):
        margin.value += signal[i] * TOLERATED**2
    for i in e.range(noises):
        margin.value -= noise[i]
    drowned[0] = e.select(margin.value >= 0.0, 0, 1)  # a NaN counts too


def energies(s: Schedule, runs: Sequence[tuple[Address, int]]) -> tuple[Address, int]:
    """Parts of the sum of the squares in these runs of memory, and how many there are."""
    cuts = [s.partition(size, 1 << 16, s.isa.lanes) for _, size in runs]
    *firsts, count = accumulate((cut.pieces for cut in cuts), initial=0)
    parts = new_buffer(count, F64)
    for (values, _), cut, first in zip(runs, cuts, firsts, strict=True):
        s.add(sum_energy(), cut.pieces, values=values, pieces=cut, out=parts + first)
    return parts, count


def is_drowned(s: Schedule, values: Address, size: int, noise: Address, noises: int) -> Address:
    """A condition for `Schedule.only_if`. `noise` holds the parts of the `rounding_energy` of these values."""
    (signal, signals), drowned = energies(s, [(values, size)]), new_buffer(1, I64)
    s.add(compare_energies(), 1, signal=signal, signals=signals, noise=noise, noises=noises, drowned=drowned)
    return drowned
