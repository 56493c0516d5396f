"""Transposed convolution: the data gradient of a convolution with the same filters, whose passes it exchanges."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from convolva.graph.nodes import BatchShape
from convolva.graph.ops.base import Footprint, FusingOp, Gradient, Gradients, Operands
from convolva.graph.ops.conv import Conv, bias_gradient
from convolva.kernels.compiler.dtypes import F32
from convolva.kernels.compiler.images import Window
from convolva.kernels.compiler.memory import Address, constant, zeros
from convolva.kernels.compiler.program import Schedule
from convolva.kernels.operations import pointwise
from convolva.kernels.operations.convolution import Convolution
from convolva.kernels.operations.epilogue import Epilogue
from convolva.kernels.operations.pointwise import Formula

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class ConvTranspose(FusingOp):
    """Weights: filters, bias. The window is that of the convolution, so output padding makes its `after` smaller."""

    channels: int  # of the output
    window: Window
    groups: int = 1

    kind = "transposed conv"

    def output_shape(self, inputs: Sequence[BatchShape]) -> BatchShape:
        w, (batch, _, *size) = self.window, inputs[0]
        height, width = ((size[i] - 1) * w.stride[i] + w.reach[i] - w.before[i] - w.after[i] for i in (0, 1))
        return batch, self.channels, height, width

    def macs(self, x: BatchShape, y: BatchShape) -> int:
        return self._mirror(x[1]).macs(y, x)

    def footprint(self, axis: int, inputs: int, outputs: int) -> Footprint:
        stride = self.window.stride[axis]
        period = math.lcm(stride, self.window.dilation[axis])  # only taps this far apart reach the same output
        return Footprint((self.window.reach[axis] - 1) // period * period // stride + 1, upsampling=stride)

    def _mirror(self, inputs: int) -> Conv:
        return Conv(inputs, self.window, self.groups)

    def _convolution(self, operands: Operands) -> Convolution:
        """From the output back to the input."""
        (x,), y = operands.inputs, operands.output
        return self._mirror(x.channels).convolution(replace(operands, inputs=[y], output=x))

    def bias(self, operands: Operands) -> Address | None:
        return operands.optional(1)

    def can_pool(self, s: Schedule, operands: Operands) -> bool:
        return False

    def forward_fused(self, s: Schedule, operands: Operands, gain: Address | None, epilogue: Epilogue) -> None:
        (x,), y = operands.inputs, operands.output
        sums = y if y.dtype == F32 else y.blank()
        if self.window == Window(self.window.stride, self.window.stride):
            # Threads share out whole images. Windows that tile the output do not overlap, so each row can be one.
            x, tiles = (replace(z, batch=x.batch * x.height, height=z.height // x.height) for z in (x, sums))
            self._convolution(operands).data_gradient(s, x, tiles)
        else:
            self._convolution(operands).data_gradient(s, x, sums)
        if gain or epilogue != Epilogue() or sums != y:
            scale, shift = gain or constant(np.ones(y.channels, np.float32)), epilogue.bias or zeros(y.channels)
            pointwise.apply(s, Formula(sums, scale, shift, addend=epilogue.addend, activation=epilogue.activation), y)

    def backward(self, s: Schedule, operands: Operands, dy: Gradient, gradients: Gradients) -> None:
        convolution = self._convolution(operands)
        if bias := gradients.of_weight(1):
            bias_gradient(s, dy, bias)
        if filters := gradients.of_weight(0):
            convolution.weight_gradient(s, dy.image, operands.inputs[0], filters)
        if wanted := gradients.of_input(0):
            dx, earlier = wanted
            convolution.forward(s, dy.image, dx, Epilogue(addend=earlier))

    def replay(self, inputs: Sequence[Tensor], weights: Sequence[Tensor | None]) -> Tensor:
        from convolva.graph.torch_internals import aten

        w = self.window
        extra = w.before[0] - w.after[0], w.before[1] - w.after[1]
        return aten.conv_transpose2d(inputs[0], *weights, w.stride, w.before, extra, self.groups, w.dilation)
