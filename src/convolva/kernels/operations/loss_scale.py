"""Loss scaling. A backward pass is linear, so it can run on gradients that have been moved into float16's range.

The scale is a power of two, and follows from the gradients of this call alone, so results repeat.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from convolva.kernels.compiler.dtypes import F32, I32, I64
from convolva.kernels.compiler.emit import Emitter, Pointer, Value
from convolva.kernels.compiler.memory import Address, new_buffer
from convolva.kernels.compiler.program import PartitionArg, Schedule
from convolva.kernels.compiler.routine import Float64s, routine
from convolva.kernels.operations.noise import energies

# Of the given gradients. Those of trained and new networks then peak near 2^10, with root mean squares from 2^-7 up.
_LOG_NORM = 7


@routine
def choose_scale(e: Emitter, *, parts: Float64s, count: Value, out: Pointer) -> None:
    energy = e.variable(parts[0])
    for i in e.range(1, count):
        energy.value += parts[i]
    log_norm = (energy.value.view(I64) >> 53) - 511  # half of the exponent
    power = e.min(e.max(_LOG_NORM - log_norm, -126), 126).to(I32)
    out.of(I32)[0], out.of(I32)[1] = (127 + power) << 23, (127 - power) << 23


@routine
def multiply_by(e: Emitter, *, source: Pointer, factor: Pointer, target: Pointer, pieces: PartitionArg) -> None:
    (first, count), by = pieces.piece(e.task), factor[0]
    for k in e.strips(count):
        (target + first)[k] = (source + first)[k] * by


def _size(whole: Address) -> int:
    return whole.buffer.nbytes // F32.itemsize


@dataclass(frozen=True)
class LossScale:
    """Each gradient that it is given is the whole of its buffer."""

    factors: Address  # the scale, and its inverse

    @classmethod
    def of(cls, s: Schedule, gradients: Sequence[Address]) -> LossScale:
        parts, count = energies(s, [(gradient, _size(gradient)) for gradient in gradients])
        s.add(choose_scale(), 1, parts=parts, count=count, out=(factors := new_buffer(2)))
        return cls(factors)

    def scaled(self, s: Schedule, gradient: Address) -> Address:
        _multiply(s, gradient, self.factors, copy := new_buffer(_size(gradient)))
        return copy

    def undo(self, s: Schedule, gradient: Address) -> None:
        _multiply(s, gradient, self.factors + 1, gradient)


def _multiply(s: Schedule, source: Address, factor: Address, target: Address) -> None:
    pieces = s.partition(_size(source), 1 << 16, F32.per_cache_line)
    s.add(multiply_by(), pieces.pieces, source=source, factor=factor, target=target, pieces=pieces)
