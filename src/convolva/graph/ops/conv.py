"""Convolution, and the dense layer, which is a convolution whose window is its whole input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np

from convolva.graph.nodes import BatchShape
from convolva.graph.ops.base import Footprint, FusingOp, Gradient, Gradients, Operands
from convolva.kernels.compiler.images import Window
from convolva.kernels.compiler.memory import Address
from convolva.kernels.compiler.program import Schedule
from convolva.kernels.operations import pointwise
from convolva.kernels.operations.convolution import Convolution
from convolva.kernels.operations.epilogue import Epilogue
from convolva.kernels.operations.pointwise import Formula
from convolva.kernels.operations.reduction import reduce_parts
from convolva.kernels.products.weights import Filters

if TYPE_CHECKING:
    from torch import Tensor


def bias_gradient(s: Schedule, dy: Gradient, target: Address) -> None:
    sums = dy.sums or pointwise.gradient_sums(s, Formula(dy.image), dy.image)
    reduce_parts(s, sums.first, sums.rows.pieces, 1, np.arange(dy.image.channels), target)


@dataclass(frozen=True)
class Conv(FusingOp):
    """Weights: filters, bias. A `dense` layer's filters are a matrix, with a column for each of (c, h, w)."""

    channels: int  # of the output
    window: Window
    groups: int = 1
    dense: bool = False

    takes_halves = True

    @property
    def kind(self) -> str:
        return "dense" if self.dense else "depthwise conv" if 1 < self.groups == self.channels else "conv"

    @property
    def is_pointwise(self) -> bool:
        """Whether it is one matrix that multiplies each pixel."""
        return self.window == Window() and self.groups == 1

    def output_shape(self, inputs: Sequence[BatchShape]) -> BatchShape:
        batch, _, height, width = inputs[0]
        return batch, self.channels, *self.window.output(height, width)

    def macs(self, x: BatchShape, y: BatchShape) -> int:
        return math.prod(y[1:]) * self.window.taps * x[1] // self.groups

    def footprint(self, axis: int, inputs: int, outputs: int) -> Footprint:
        return Footprint(self.window.reach[axis], self.window.stride[axis])

    def convolution(self, operands: Operands, gain: Address | None = None) -> Convolution:
        weight, (height, width) = operands.required(0), self.window.size
        row, column, *_ = strides = weight.strides
        if self.dense:
            strides = row, height * width * column, width * column, column
        shape = self.channels, operands.inputs[0].channels // self.groups, height, width
        filters = Filters.of(weight.data, shape, strides, self.groups)
        return Convolution(filters, self.window, operands.precision, gain, operands.cached)

    def bias(self, operands: Operands) -> Address | None:
        return operands.optional(1)

    def can_pool(self, s: Schedule, operands: Operands) -> bool:
        return self.convolution(operands).can_pool(s, operands.output)

    def forward_fused(self, s: Schedule, operands: Operands, gain: Address | None, epilogue: Epilogue) -> None:
        self.convolution(operands, gain).forward(s, operands.inputs[0], operands.output, epilogue)

    def backward(self, s: Schedule, operands: Operands, dy: Gradient, gradients: Gradients) -> None:
        convolution = self.convolution(operands)
        if bias := gradients.of_weight(1):
            bias_gradient(s, dy, bias)
        if filters := gradients.of_weight(0):
            convolution.weight_gradient(s, operands.inputs[0], dy.image, filters)
        if wanted := gradients.of_input(0):
            convolution.data_gradient(s, dy.image, *wanted)

    def replay(self, inputs: Sequence[Tensor], weights: Sequence[Tensor | None]) -> Tensor:
        from convolva.graph.torch_internals import aten

        window = self.window
        padded = aten.constant_pad_nd(inputs[0], (window.before[1], window.after[1], window.before[0], window.after[0]))
        filters = cast("Tensor", weights[0]).reshape(self.channels, -1, *window.size)
        return aten.conv2d(padded, filters, weights[1], window.stride, (0, 0), window.dilation, self.groups)
