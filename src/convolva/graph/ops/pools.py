"""Pooling and nearest-neighbour upsampling. To the kernel they differ only in the ranges that it is given."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from convolva.graph.nodes import BatchShape
from convolva.graph.ops.base import CoreOp, Footprint, Gradient, Gradients, Operands
from convolva.kernels.compiler.images import Image, Pair, Window
from convolva.kernels.compiler.program import Schedule
from convolva.kernels.operations import pooling
from convolva.kernels.operations.pooling import Ranges

if TYPE_CHECKING:
    from torch import Tensor


class _OverRanges(CoreOp):
    maximum: bool  # or else an average

    takes_halves = True

    @property
    def kind(self) -> str:
        return "max pool" if self.maximum else "average pool"

    @abstractmethod
    def length(self, axis: int, inputs: int) -> int:
        """Of the output."""

    @abstractmethod
    def ranges(self, axis: int, inputs: int, outputs: int) -> Ranges: ...

    def output_shape(self, inputs: Sequence[BatchShape]) -> BatchShape:
        batch, channels, height, width = inputs[0]
        return batch, channels, self.length(0, height), self.length(1, width)

    def _both_ranges(self, operands: Operands) -> tuple[Ranges, Ranges]:
        x, y = operands.inputs[0], operands.output
        return self.ranges(0, x.height, y.height), self.ranges(1, x.width, y.width)

    def forward(self, s: Schedule, operands: Operands) -> None:
        pooling.pool(s, operands.inputs[0], operands.output, *self._both_ranges(operands), self.maximum)

    def maximum_gradient(self, s: Schedule, operands: Operands, dy: Image, dx: Image) -> Image:
        pooling.maximum_gradient(s, operands.inputs[0], operands.output, dy, dx, *self._both_ranges(operands))
        return dx

    def backward(self, s: Schedule, operands: Operands, dy: Gradient, gradients: Gradients) -> None:
        if self.maximum:
            gradients.give(0, self.maximum_gradient(s, operands, dy.image, gradients.blank(0)), owned=True)
        elif wanted := gradients.of_input(0):
            dx, earlier = wanted
            pooling.average_gradient(s, dy.image, dx, *self._both_ranges(operands), earlier)


@dataclass(frozen=True)
class Pool(_OverRanges):
    maximum: bool
    window: Window  # without dilation, and padded alike before and after
    ceil_mode: bool = False
    counts_padding: bool = True

    def length(self, axis: int, inputs: int) -> int:
        size, stride, padding = self.window.size[axis], self.window.stride[axis], self.window.before[axis]
        count = (inputs + 2 * padding - size + (stride - 1) * self.ceil_mode) // stride + 1
        return count - ((count - 1) * stride >= inputs + padding)  # no window may start in the padding at the end

    def ranges(self, axis: int, inputs: int, outputs: int) -> Ranges:
        size, stride, padding = self.window.size[axis], self.window.stride[axis], self.window.before[axis]
        return Ranges.sliding(inputs, outputs, size, stride, padding, self.counts_padding)

    def footprint(self, axis: int, inputs: int, outputs: int) -> Footprint:
        return Footprint(self.window.size[axis], self.window.stride[axis])

    def replay(self, inputs: Sequence[Tensor], weights: Sequence[Tensor | None]) -> Tensor:
        from convolva.graph.torch_internals import aten

        geometry = self.window.size, self.window.stride, self.window.before
        if self.maximum:
            return aten.max_pool2d(inputs[0], *geometry, ceil_mode=self.ceil_mode)
        return aten.avg_pool2d(inputs[0], *geometry, self.ceil_mode, self.counts_padding)


@dataclass(frozen=True)
class AdaptivePool(_OverRanges):
    maximum: bool
    size: Pair  # of the output

    @property
    def kind(self) -> str:
        return f"{'global' if self.size == (1, 1) else 'adaptive'} {super().kind}"

    def length(self, axis: int, inputs: int) -> int:
        return self.size[axis]

    def ranges(self, axis: int, inputs: int, outputs: int) -> Ranges:
        return Ranges.adaptive(inputs, outputs)

    def footprint(self, axis: int, inputs: int, outputs: int) -> Footprint:
        return Footprint.adaptive(inputs, outputs)

    def replay(self, inputs: Sequence[Tensor], weights: Sequence[Tensor | None]) -> Tensor:
        from convolva.graph.torch_internals import aten

        if self.maximum:
            return aten.adaptive_max_pool2d(inputs[0], self.size)[0]
        return aten.adaptive_avg_pool2d(inputs[0], self.size)


@dataclass(frozen=True)
class Upsample(_OverRanges):
    """To the nearest pixel: an average over a range of one."""

    size: Pair  # of the output

    kind = "upsample"
    maximum = False

    def length(self, axis: int, inputs: int) -> int:
        return self.size[axis]

    def ranges(self, axis: int, inputs: int, outputs: int) -> Ranges:
        return Ranges.nearest(inputs, outputs)

    def footprint(self, axis: int, inputs: int, outputs: int) -> Footprint:
        return Footprint(1, inputs, outputs)

    def replay(self, inputs: Sequence[Tensor], weights: Sequence[Tensor | None]) -> Tensor:
        from convolva.graph.torch_internals import aten

        return aten.upsample_nearest2d(inputs[0], self.size)
