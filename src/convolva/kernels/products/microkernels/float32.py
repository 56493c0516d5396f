"""The product in float32, for which packing is only copying."""

from __future__ import annotations

from collections.abc import Callable

from convolva.kernels.compiler.dtypes import F32
from convolva.kernels.compiler.emit import Emitter, Index, Pointer, Value
from convolva.kernels.compiler.images import Matrix
from convolva.kernels.compiler.routine import routine
from convolva.kernels.products.microkernels.base import Microkernel
from convolva.kernels.products.packing import PanelWidth


class Float32(Microkernel):
    operand = accumulator = F32
    precision = "float32"

    def pack_rows(
        self, e: Emitter, known: int, source: Matrix, count: Index, terms: Value, balance: Pointer, target: Matrix
    ) -> None:
        for i in e.range(count):
            for k in e.strips(terms):
                value = e.variable(source.row(i)[k])
                with e.when(balance.given):
                    value.value *= balance[k]
                target.row(i)[k] = value.value

    def pack_columns(
        self, e: Emitter, width: PanelWidth, source: Matrix, terms: Value, columns: Index, target: Matrix
    ) -> None:
        copy_columns(width)(e, source=source, terms=terms, columns=columns, target=target)

    def multiply_add(self, total: Value, a: Value, b: Value) -> Value:
        return total + a * b

    def finish(self, total: Value, row_scale: Callable[[int], Value], column_scale: Callable[[int], Value]) -> Value:
        return total


@routine
def copy_columns(
    e: Emitter, width: PanelWidth, *, source: Matrix, terms: Value, columns: Value, target: Matrix
) -> None:
    strips = width.strips(e, columns)
    for k in e.range(terms):
        for strip in strips:
            target.row(k)[e.strip(strip.start)] = source.row(k)[strip]
