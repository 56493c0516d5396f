"""The product in scaled int16, at twice the rate of float32.

Each block of a line (a row on the left, a column on the right) is scaled to an L2 norm of `NORM`, and rounded. By
Cauchy-Schwarz the dot product of two such blocks fits an int32, so nothing needs calibrating. Terms sit two to a
word, and each block's scale is the word after it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import ClassVar

from convolva.kernels.compiler.dtypes import F32, I16, I32, ROUNDER
from convolva.kernels.compiler.emit import Emitter, Index, Pointer, Strip, Value, four_totals
from convolva.kernels.compiler.images import Matrix
from convolva.kernels.compiler.rounding import ceil_div
from convolva.kernels.compiler.routine import routine
from convolva.kernels.products.microkernels.base import Microkernel
from convolva.kernels.products.packing import MOST_STAGED, PanelWidth, staged_rows

NORM = 32000.0
_LONGEST_KNOWN = 256  # rows this short are worth code of their own, without loops


class ScaledInt16(Microkernel):
    operand, accumulator = I16, I32
    precision = "fast"
    scales = 1
    rounding_variance = 2 * NORM**2 / 12  # each operand is off by up to half a step, times the norm of the other
    balanced = True
    headroom: ClassVar[int] = 1  # no element exceeds NORM / headroom

    def known_length(self, terms: int) -> int:
        return terms if terms <= _LONGEST_KNOWN else 0

    def pack_rows(
        self, e: Emitter, known: int, source: Matrix, count: Index, terms: Value, balance: Pointer, target: Matrix
    ) -> None:
        terms = e.value(known or terms)
        for first, lines in e.blocks(count, staged_rows(e, terms)):
            for start, length in e.blocks(terms, self.block):
                place = target.at(first, self.line_words(start))
                self.pack_row_block(e, known, source.at(first, start), lines, length, balance + start, place)

    def pack_row_block(
        self, e: Emitter, known: int, source: Matrix, count: Value, terms: Value, balance: Pointer, target: Matrix
    ) -> None:
        quantise_rows(known, self.headroom)(e, source=source, count=count, terms=terms, balance=balance, target=target)

    def pack_columns(
        self, e: Emitter, width: PanelWidth, source: Matrix, terms: Value, columns: Index, target: Matrix
    ) -> None:
        quantise_columns(width, self.headroom)(e, source=source, terms=terms, columns=columns, target=target)

    def multiply_add(self, total: Value, a: Value, b: Value) -> Value:
        # LLVM makes one vpdpwssd of this, or a vpmaddwd and an add.
        products = a.view(I16).to(I32) * b.view(I16).to(I32)
        lanes = products.type.lanes
        return total + (products.shuffle(range(0, lanes, 2)) + products.shuffle(range(1, lanes, 2)))

    def finish(self, total: Value, row_scale: Callable[[int], Value], column_scale: Callable[[int], Value]) -> Value:
        return total.to(F32) * row_scale(0) * column_scale(0)


_Term = Callable[[Value, Value], Value]
_Combine = Callable[[Value, Value], Value]


def _scale(
    e: Emitter, squares: Value, sweep: Callable[[_Term, _Combine], Value], factors: Pointer, headroom: int
) -> Value:
    """norm / NORM of the lines that have these sums of squares, which allow for the `headroom` already.

    `sweep(term, combine)` goes over the lines again, and gives `term` each value with its line's entry in `factors`.
    """
    norm = e.variable(squares.sqrt())
    lost = ~((squares > 1e-24) & (squares < 1e36))
    with e.when(e.any(lost)):
        # The squares under- or overflowed, or the line is all zeros. Divide by the largest magnitude first.
        peak = sweep(lambda x, _: abs(x), e.max)
        with e.when(e.any(lost & (peak > 0.0))):
            peak = e.min(e.max(peak, 1e-37), 1e37)
            factors[e.strip(lanes=peak.type.lanes)] = 1.0 / peak
            relative = sweep(lambda x, factor: (x * factor) * (x * factor), Value.__add__).sqrt()
            norm.value = peak * e.max(relative, float(headroom))
    return e.max(norm.value * (1 / NORM), 1e-37)


def _rounded(x: Value, inverse: Value) -> Value:
    """Halves of words: each even one is an element of `x * inverse` as an int16."""
    return (x * inverse + ROUNDER).view(I16)


@routine
def quantise_rows(
    e: Emitter,
    known: int,
    headroom: int,
    *,
    source: Matrix,
    count: Value,
    terms: Value,
    balance: Pointer,
    target: Matrix,
) -> None:
    """Pack one block of up to `MOST_STAGED` rows, each term multiplied by its `balance` first."""
    length: Index = known or terms
    squares, scales, inverses = (e.stack(F32, MOST_STAGED) for _ in range(3))
    for first in e.range(0, count, 4):
        rows = [source.row(e.min(first + i, count - 1)) for i in range(4)]
        sums = [e.variable(e.zeros()) for _ in rows]
        for k in e.strips(length):
            for total, row in zip(sums, rows, strict=True):
                x = row[k] * balance[k]
                total.value += x * x
        by_lane = [total.value for total in sums]
        whole = four_totals(by_lane)
        if headroom > 1:  # no square exceeds the sum in its lane
            whole = e.max(whole, four_totals(by_lane, e.max) * float(headroom**2))
        squares[e.strip(first, lanes=4)] = whole

    for first, rows_here in e.blocks(count, 4):

        def sweep(term: _Term, combine: _Combine, first: Value = first, rows: Value = rows_here) -> Value:
            for i in e.range(first, first + rows):
                total = e.variable(e.zeros())
                for k in e.strips(terms):
                    total.value = combine(term(source.row(i)[k] * balance[k], inverses[i]), total.value)
                scales[i] = total.value.reduce(combine)
            return scales[e.strip(first, count, 4)]

        four = e.strip(first, lanes=4)
        scales[four] = _scale(e, squares[four], sweep, inverses + first, headroom)
        inverses[four] = 1.0 / scales[four]

    for i in e.range(count):
        row, out, pairs = source.row(i), target.row(i), ceil_div(length, 2)
        for k in e.strips(length, lanes=2 * e.lanes):
            packed = _rounded(row[k] * balance[k], inverses[i]).shuffle(range(0, 4 * e.lanes, 2))
            out[e.strip(k.start // 2, None if k.mask is None else pairs)] = packed.view(F32)
        out[pairs] = scales[i]


@routine
def quantise_columns(
    e: Emitter, width: PanelWidth, headroom: int, *, source: Matrix, terms: Value, columns: Value, target: Matrix
) -> None:
    strips = width.strips(e, columns)
    whole = [e.strip(strip.start) for strip in strips]
    chains = max(1, 4 // width.vectors)  # independent sums, to hide the latency of each
    sums = [[e.variable(e.zeros()) for _ in range(chains)] for _ in strips]
    peaks = [e.variable(e.zeros()) for _ in strips]
    for ks in e.unrolled(terms, *{chains: 0, 1: 0}):
        for strip, totals, peak in zip(strips, sums, peaks, strict=True):
            values = [source.row(k)[strip] for k in ks]
            for x, total in zip(values, totals, strict=False):
                total.value += x * x
            if headroom > 1:
                peak.value = e.max(peak.value, reduce(e.max, map(abs, values)))

    inverses, factors = [], e.stack(F32, e.lanes)
    for strip, place, totals, peak in zip(strips, whole, sums, peaks, strict=True):

        def sweep(term: _Term, combine: _Combine, at: Strip = strip) -> Value:
            total = e.variable(e.zeros())
            for k in e.range(terms):
                total.value = combine(term(source.row(k)[at], factors[e.strip()]), total.value)
            return total.value

        squares = reduce(Value.__add__, (total.value for total in totals))
        scale = _scale(e, e.max(squares, peak.value * peak.value * float(headroom**2)), sweep, factors, headroom)
        target.row(ceil_div(terms, 2))[place] = scale
        inverses.append(1.0 / scale)

    interleaved = [half + second for half in range(0, 2 * e.lanes, 2) for second in (0, 2 * e.lanes)]
    for ks in e.unrolled(terms, 2, 1):
        for strip, place, inverse in zip(strips, whole, inverses, strict=True):
            even, odd, *_ = *(_rounded(source.row(k)[strip], inverse) for k in ks), e.zeros(I32).view(I16)
            target.row(ks[0] // 2)[place] = even.shuffle(interleaved, odd).view(F32)
