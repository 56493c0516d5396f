"""Two 1x1 convolutions in a row, a block of pixels at a time, so that the wide image between them stays in cache."""

from __future__ import annotations

from typing import NamedTuple

from convolva.kernels.compiler.dtypes import F32
from convolva.kernels.compiler.emit import Emitter, Pointer
from convolva.kernels.compiler.images import Image, ImageArg, Matrix, require_shape
from convolva.kernels.compiler.program import PartitionArg, Schedule
from convolva.kernels.compiler.routine import routine
from convolva.kernels.operations.activations import Activation
from convolva.kernels.operations.convolution import Convolution
from convolva.kernels.operations.direct import left_rows
from convolva.kernels.operations.epilogue import Epilogue
from convolva.kernels.products.blocking import has_few_rows
from convolva.kernels.products.matmul import multiply
from convolva.kernels.products.microkernels.base import Microkernel
from convolva.kernels.products.packing import WORD, PanelWidth, line_pitch
from convolva.kernels.products.prefetch import OutputBlock, prefetch_queue
from convolva.kernels.products.weights import PackedWeights, PackedWeightsArg, WeightLayout


class Dense(NamedTuple):
    """A convolution in one group whose window is one pixel, and where its result would go."""

    convolution: Convolution
    epilogue: Epilogue
    output: Image


class _Code(NamedTuple):
    """What one of the two products is specialised on."""

    micro: Microkernel
    known: int
    last: PanelWidth
    activation: Activation

    @classmethod
    def of(cls, w: PackedWeights, epilogue: Epilogue) -> _Code:
        return cls(w.micro, w.micro.known_length(w.terms), w.micro.last_panel(w.columns), epilogue.activation)


@routine
def convolve_twice(
    e: Emitter,
    one: _Code,
    two: _Code,
    *,
    x: ImageArg,
    w1: PackedWeightsArg,
    bias1: Pointer,
    w2: PackedWeightsArg,
    bias2: Pointer,
    addend: ImageArg,
    y: ImageArg,
    blocks: PartitionArg,
) -> None:
    (first, count), area = blocks.piece(e.task), y.height * y.width
    hidden = Matrix(e.scratch, line_pitch(w1.columns))
    free, group = hidden.row(count), e.value(0)
    b1, b2 = w1.panels(one.micro, group), w2.panels(two.micro, group)

    a, _ = left_rows(e, one.micro, one.known, x.matrix.at(first), count, w1, group, free)
    here = OutputBlock(first, count, area)
    soon = prefetch_queue(e, one.micro.tiles(count, w1.columns), here.span(addend), here.span(y))
    multiply(e, a, b1, one.last, count, hidden, then=b2.data, soon=soon, bias=bias1, activation=one.activation)

    a, _ = left_rows(e, two.micro, two.known, hidden, count, w2, group, free)
    soon = prefetch_queue(e, two.micro.tiles(count, w2.columns), OutputBlock(first + count, count, area).span(x))
    out, extra = y.matrix.at(first), addend.matrix.at(first)
    multiply(
        e, a, b2, two.last, count, out, then=b1.data, soon=soon, bias=bias2, addend=extra, activation=two.activation
    )


def forward(s: Schedule, x: Image, first: Dense, second: Dense) -> None:
    """The first has no addend, and its output may be left unwritten."""
    hidden, y = first.output, second.output
    if has_few_rows(x.pixels, x.channels, hidden.channels) or y.dtype != F32:
        first.convolution.forward(s, x, hidden, first.epilogue)
        second.convolution.forward(s, hidden, y, second.epilogue)
        return
    require_shape(first.convolution.output_shape(x), hidden)
    require_shape(second.convolution.output_shape(hidden), y, second.epilogue.addend)
    w1, w2 = (
        convolution.packed(s, WeightLayout("yxi", "o", convolution.method(s, output).micro))
        for convolution, _, output in (first, second)
    )
    rows, pitch = w1.micro.rows, line_pitch(hidden.channels)
    blocks = s.partition(x.pixels, max(16 * rows, min(34 * rows, s.isa.l2_bytes // F32.nbytes(pitch))), rows)
    line = max(w.micro.line_words(w.terms) for w in (w1, w2))
    s.add(
        convolve_twice(_Code.of(w1, first.epilogue), _Code.of(w2, second.epilogue)),
        tasks=blocks.pieces,
        scratch_bytes=WORD.nbytes(blocks.longest * (pitch + line + 1)),
        x=x,
        w1=w1,
        bias1=first.epilogue.bias,
        w2=w2,
        bias2=second.epilogue.bias,
        addend=second.epilogue.addend,
        y=y,
        blocks=blocks,
    )
