"""The matrix product behind every convolution that mixes channels, forward and backward: the loops around a tile."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import NamedTuple

from convolva.kernels.compiler.dtypes import F32
from convolva.kernels.compiler.emit import Emitter, Floats, Index, Pointer, Value
from convolva.kernels.compiler.images import Matrix
from convolva.kernels.compiler.rounding import ceil_div, round_up
from convolva.kernels.compiler.routine import Int64s, routine
from convolva.kernels.products.microkernels.base import Microkernel
from convolva.kernels.products.packing import WORD, PanelWidth
from convolva.kernels.products.prefetch import prefetch_some

Elementwise = Callable[[Value], Value]


class LeftOperand(NamedTuple):
    """Word `k` of line `i` is at `i * line_step + k * word_step`. One of the two steps is 1."""

    data: Pointer
    line_step: Index
    word_step: Index = 1


@dataclass(frozen=True)
class Panels:
    """A right operand, packed for a microkernel."""

    micro: Microkernel
    data: Pointer
    terms: Value
    columns: Value

    def moved(self, words: Value) -> Panels:
        return replace(self, data=self.data + words)

    def each(self, last: PanelWidth) -> Iterator[tuple[Value, PanelWidth]]:
        """The first column and the width of each panel."""
        e, panel = self.columns.e, self.micro.panel
        whole = self.columns - self.columns % panel
        for first in e.range(0, whole, panel):
            yield first, PanelWidth(self.micro.vectors)
        if last.vectors:
            with e.when(whole < self.columns):
                yield whole, last

    def at(self, column: Value) -> Matrix:
        """A panel from a column at the start of a register on, with a row for each word."""
        e, panel = column.e, self.micro.panel
        first = column - column % panel
        width = e.min(round_up(self.columns - first, e.lanes), panel)
        return Matrix(self.data.floats + first * self.micro.line_words(self.terms) + (column - first), width)


@routine
def multiply_panel(
    e: Emitter,
    micro: Microkernel,
    width: PanelWidth,
    activation: Elementwise | None,
    transposed: bool = False,
    *,
    a: LeftOperand,
    b: Pointer,
    rows: Value,
    terms: Value,
    columns: Value,
    out: Matrix,
    bias: Pointer,
    addend: Matrix,
    last: Value,
    ahead: Pointer,
    soon: Int64s,
) -> None:
    """out = a @ b + bias + addend, for one block of one panel, then the activation if the block is the `last`.

    Meanwhile it prefetches from `ahead`, the weights that the next call will want, and the `prefetch_queue` in `soon`.
    The lines of `a` lie side by side if it is `transposed`, and otherwise its words do.
    """
    a = a._replace(line_step=1) if transposed else a._replace(word_step=1)  # which frees registers in the inner loop
    depth, strips, pitch = micro.depth(terms), width.strips(e, columns), width.vectors * e.lanes
    cache_line = WORD.per_cache_line
    pace = e.min(ceil_div(e.value(pitch), e.max(rows // micro.rows, 1)), cache_line)  # so that it ends with the tiles

    def left(starts: list[Pointer], i: int, k: Value) -> Value:
        return starts[i].of(micro.accumulator)[k * a.word_step].spread(e.lanes)

    def right(wanted: Pointer, k: Value) -> list[Value]:
        (wanted + k * pace).prefetch()
        return [(b + k * pitch).of(micro.accumulator)[e.strip(strip.start)] for strip in strips]

    def row_scale(start: Pointer, i: int) -> Value:
        return start[(depth + i) * a.word_step]

    def column_scale(column: Index, i: int) -> Value:
        return (b + (depth + i) * pitch)[e.strip(column)]

    for lines in e.unrolled(rows, *micro.heights(transposed)):
        starts = [a.data + line * a.line_step for line in lines]
        tile = [[e.variable(e.zeros(micro.accumulator)) for _ in strips] for _ in lines]
        wanted = ahead + lines[0] // micro.rows * depth * pace
        prefetch_some(e, soon)
        for line, offset in product(lines, range(0, pitch, cache_line)) if transposed else ():
            (
                out.row(line + len(lines)) + offset
            ).prefetch()  # a weight gradient's sums may be far larger than the cache
        micro.accumulate(tile, depth, partial(left, starts), partial(right, wanted))

        shifts = [e.variable(e.zeros()) for _ in strips]  # always added, which is free beside a scale
        with e.when(bias.given):
            for strip, shift in zip(strips, shifts, strict=True):
                shift.value = bias[strip]
        results = []
        for line, start, totals in zip(lines, starts, tile, strict=True):
            for strip, total, shift in zip(strips, totals, shifts, strict=True):
                value = micro.finish(total.value, partial(row_scale, start), partial(column_scale, strip.start))
                results.append((line, strip, e.variable(value + shift.value)))
        with e.when(addend.data.given):
            for line, strip, result in results:
                result.value += addend.row(line)[strip]
        if activation:
            with e.when(last.differs(0)):
                for _, _, result in results:
                    result.value = activation(result.value)
        for line, strip, result in results:
            out.row(line)[strip] = result.value


def multiply(
    e: Emitter,
    a: LeftOperand,
    b: Panels,
    last: PanelWidth,
    rows: Value,
    out: Matrix,
    *,
    then: Pointer,
    soon: Pointer,
    bias: Pointer | None = None,
    addend: Matrix | None = None,
    activation: Elementwise | None = None,
    long: bool = True,
    spare: Floats | None = None,
) -> None:
    """out = activation(a @ b + bias + addend). `then` is the right operand of the product that comes next.

    Unless it is `long`, the sum is one block. Otherwise its blocks are added up in `out`, or if that is narrower than
    float32, in a panel at `spare`.
    """
    micro, bias, addend = b.micro, bias or e.null, addend or Matrix(e.null, out.pitch)
    if out.data.dtype == F32 or not long:
        spare = None
    elif spare is None:
        raise TypeError(f"sums cannot be added up in {out.data.dtype}")
    for first, width in b.each(last):
        panel, pitch = b.data + first * micro.line_words(b.terms), width.vectors * e.lanes
        target, extra = out.at(0, first), addend.at(0, first)
        sums = Matrix(spare, e.value(pitch)) if spare else target
        for start, terms in e.blocks(b.terms, micro.block):
            opening, closing = start.equals(0), (start + terms).equals(b.terms)
            ahead = panel + micro.line_words(start + terms) * pitch
            call = partial(
                multiply_panel(micro, width, activation or None, isinstance(a.word_step, Value)),
                ahead=then.otherwise(ahead, closing & (first + pitch >= b.columns)),
                a=a._replace(data=a.data + micro.line_words(start) * a.word_step),
                b=panel + micro.line_words(start) * pitch,
                rows=rows,
                terms=terms,
                columns=b.columns - first,
                bias=(bias + first).otherwise(e.null, opening & bias.given),
                soon=soon,
            )
            for source in extra.either(sums if long else extra, opening):
                for result in target.either(sums, closing):
                    call(e, out=result, addend=source, last=e.select(closing, 1, 0))
