"""Scaled int16 by Winograd's inner product (1968), which trades a multiplication for two additions:

    a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1

The last two terms are summed once for each line, as it is packed, and follow its scale. The result is exact, since
int32 sums may wrap. It pays where the vector pipes that only add would otherwise be idle: of every three words, two are
paired like this and one is multiplied plainly, which fills two pipes of each kind.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from convolva.kernels.compiler.dtypes import I16, I32
from convolva.kernels.compiler.emit import Emitter, Index, Pointer, Value, Variable, four_totals
from convolva.kernels.compiler.images import Matrix
from convolva.kernels.compiler.routine import routine
from convolva.kernels.products.microkernels.int16 import ScaledInt16
from convolva.kernels.products.packing import PanelWidth

_RUN = 3  # words: a pair, and a plain one


class InnerProductInt16(ScaledInt16):
    scales = 2
    headroom = 2  # so that the sum of two elements is an int16

    def pack_row_block(
        self, e: Emitter, known: int, source: Matrix, count: Value, terms: Value, balance: Pointer, target: Matrix
    ) -> None:
        super().pack_row_block(e, known, source, count, terms, balance, target)
        sum_pairs_of_rows(self, known)(e, lines=target, count=count, terms=terms)

    def pack_columns(
        self, e: Emitter, width: PanelWidth, source: Matrix, terms: Value, columns: Index, target: Matrix
    ) -> None:
        super().pack_columns(e, width, source, terms, columns, target)
        sum_pairs_of_columns(self, width.vectors)(e, lines=target, depth=self.depth(terms))

    def accumulate(
        self,
        tile: Sequence[Sequence[Variable]],
        depth: Value,
        left: Callable[[int, Value], Value],
        right: Callable[[Value], Sequence[Value]],
    ) -> None:
        for *pair, plain in depth.e.unrolled(depth, _RUN, 1):
            if pair:
                columns = list(zip(*map(right, pair), strict=True))
                for i, totals in enumerate(tile):
                    a0, a1 = (left(i, k) for k in pair)
                    for total, (b0, b1) in zip(totals, columns, strict=True):
                        total.value = self.multiply_add(total.value, _add(a0, b1), _add(a1, b0))
            self.add_word(tile, plain, left, right)

    def finish(self, total: Value, row_scale: Callable[[int], Value], column_scale: Callable[[int], Value]) -> Value:
        return super().finish(total - row_scale(1).view(I32) - column_scale(1).view(I32), row_scale, column_scale)


def _add(a: Value, b: Value) -> Value:
    return (a.view(I16) + b.view(I16)).view(I32)


@routine
def sum_pairs_of_rows(
    e: Emitter, micro: InnerProductInt16, known: int, *, lines: Matrix, count: Value, terms: Value
) -> None:
    depth: Index = micro.depth(known) or micro.depth(terms)
    for first in e.range(0, count, 4):
        rows = [lines.row(e.min(first + i, count - 1)).of(I32) for i in range(4)]
        sums = [e.variable(e.zeros(I32)) for _ in rows]
        for k in e.strips(depth - depth % _RUN, lanes=_RUN * e.lanes):
            for total, row in zip(sums, rows, strict=True):
                words = row[k]
                total.value = micro.multiply_add(total.value, *(words.shuffle(range(i, k.lanes, _RUN)) for i in (0, 1)))
        totals = four_totals([total.value for total in sums])
        for i, row in enumerate(rows):
            row[depth + 1] = totals.lane(i)


@routine
def sum_pairs_of_columns(e: Emitter, micro: InnerProductInt16, vectors: int, *, lines: Matrix, depth: Value) -> None:
    sums = [(e.strip(j * e.lanes), e.variable(e.zeros(I32))) for j in range(vectors)]
    for k in e.range(0, depth - depth % _RUN, _RUN):
        for strip, total in sums:
            total.value = micro.multiply_add(total.value, *(lines.row(k + i).of(I32)[strip] for i in (0, 1)))
    for strip, total in sums:
        lines.row(depth + 1).of(I32)[strip] = total.value
