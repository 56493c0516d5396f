"""Joining and slicing channels, which copies nothing where the engine has placed one image inside the other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING

from convolva.graph.nodes import BatchShape
from convolva.graph.ops.base import CoreOp, Gradient, Gradients, Operands
from convolva.kernels.compiler.images import Image
from convolva.kernels.compiler.program import Schedule
from convolva.kernels.operations import pointwise
from convolva.kernels.operations.pointwise import Formula

if TYPE_CHECKING:
    from torch import Tensor


def _copy(s: Schedule, x: Image, y: Image) -> None:
    if x != y:
        pointwise.apply(s, Formula(x), y)


def _parts(whole: Image, like: Sequence[Image]) -> list[Image]:
    stops = accumulate(x.channels for x in like)
    return [whole.some_channels(stop - x.channels, x.channels) for x, stop in zip(like, stops, strict=True)]


@dataclass(frozen=True)
class Concat(CoreOp):
    kind = "concat"
    takes_halves = True

    def output_shape(self, inputs: Sequence[BatchShape]) -> BatchShape:
        batch, _, height, width = inputs[0]
        return batch, sum(shape[1] for shape in inputs), height, width

    def inputs_in_output(self, inputs: Sequence[BatchShape]) -> Sequence[int]:
        return list(accumulate((shape[1] for shape in inputs[:-1]), initial=0))

    def forward(self, s: Schedule, operands: Operands) -> None:
        for x, part in zip(operands.inputs, _parts(operands.output, operands.inputs), strict=True):
            _copy(s, x, part)

    def backward(self, s: Schedule, operands: Operands, dy: Gradient, gradients: Gradients) -> None:
        for position, part in enumerate(_parts(dy.image, operands.inputs)):
            gradients.give(position, part, dy.owned)

    def replay(self, inputs: Sequence[Tensor], weights: Sequence[Tensor | None]) -> Tensor:
        from convolva.graph.torch_internals import aten

        return aten.cat(list(inputs), 1)


@dataclass(frozen=True)
class ChannelSlice(CoreOp):
    first: int
    count: int

    kind = "slice"
    takes_halves = True
    has_backward = False

    def output_shape(self, inputs: Sequence[BatchShape]) -> BatchShape:
        batch, _, height, width = inputs[0]
        return batch, self.count, height, width

    def output_in_input(self) -> int:
        return self.first

    def forward(self, s: Schedule, operands: Operands) -> None:
        _copy(s, operands.inputs[0].some_channels(self.first, self.count), operands.output)

    def replay(self, inputs: Sequence[Tensor], weights: Sequence[Tensor | None]) -> Tensor:
        return inputs[0].narrow(1, self.first, self.count)
