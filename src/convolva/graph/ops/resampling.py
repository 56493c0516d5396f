"""Bilinear resizing and padding. To the kernel they differ only in the taps that it is given."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from convolva.graph.nodes import BatchShape
from convolva.graph.ops.base import CoreOp, Footprint, Gradient, Gradients, Operands
from convolva.kernels.compiler.images import Pair
from convolva.kernels.compiler.program import Schedule
from convolva.kernels.operations.resampling import Taps, resample

if TYPE_CHECKING:
    from torch import Tensor

# PyTorch's modes that repeat the image's own pixels, and NumPy's names for them.
_REPEATING: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class _Resampling(CoreOp):
    fill: float = 0.0  # of a pixel that has no taps

    takes_halves = True

    @abstractmethod
    def taps(self, axis: int, inputs: int) -> Taps: ...

    def _both_taps(self, operands: Operands) -> tuple[Taps, Taps]:
        return self.taps(0, operands.inputs[0].height), self.taps(1, operands.inputs[0].width)

    def forward(self, s: Schedule, operands: Operands) -> None:
        resample(s, operands.inputs[0], operands.output, *self._both_taps(operands), self.fill)

    def backward(self, s: Schedule, operands: Operands, dy: Gradient, gradients: Gradients) -> None:
        (down, across), dx = self._both_taps(operands), gradients.blank(0)
        resample(s, dy.image, dx, down.transposed, across.transposed)
        gradients.give(0, dx, owned=True)


@dataclass(frozen=True)
class Bilinear(_Resampling):
    """Without antialiasing. PyTorch spaces the outputs by the `factors`, if it has them, and not by the sizes."""

    size: Pair  # of the output
    align_corners: bool = False
    factors: tuple[float, float] | None = None

    kind = "bilinear resize"

    def output_shape(self, inputs: Sequence[BatchShape]) -> BatchShape:
        return *inputs[0][:2], *self.size

    def taps(self, axis: int, inputs: int) -> Taps:
        outputs = self.size[axis]
        if self.align_corners or outputs == inputs:
            return Taps.linear(np.linspace(0, inputs - 1, outputs), inputs)
        factor = self.factors[axis] if self.factors else outputs / inputs
        return Taps.linear((np.arange(outputs) + 0.5) / factor - 0.5, inputs)

    def footprint(self, axis: int, inputs: int, outputs: int) -> Footprint:
        return Footprint(2, inputs, outputs)

    def replay(self, inputs: Sequence[Tensor], weights: Sequence[Tensor | None]) -> Tensor:
        from convolva.graph.torch_internals import aten

        return aten.upsample_bilinear2d(inputs[0], self.size, self.align_corners, *(self.factors or ()))


@dataclass(frozen=True)
class Pad(_Resampling):
    """A negative amount crops. A convolution takes zeros as its own padding, and then this never runs."""

    before: Pair  # above and to the left
    after: Pair
    mode: str = "constant"
    fill: float = 0.0

    kind = "pad"

    @property
    def adds_zeros(self) -> bool:
        """And does nothing else."""
        return self.mode == "constant" and self.fill == 0 and min(*self.before, *self.after) >= 0

    def output_shape(self, inputs: Sequence[BatchShape]) -> BatchShape:
        batch, channels, height, width = inputs[0]
        return batch, channels, self.before[0] + height + self.after[0], self.before[1] + width + self.after[1]

    def taps(self, axis: int, inputs: int) -> Taps:
        before, after = self.before[axis], self.after[axis]
        if self.mode in _REPEATING:
            return Taps.copying(np.pad(np.arange(inputs), (before, after), _REPEATING[self.mode]))
        sources = np.arange(-before, inputs + after)
        return Taps.copying(np.where(sources < inputs, sources, -1))

    def replay(self, inputs: Sequence[Tensor], weights: Sequence[Tensor | None]) -> Tensor:
        from convolva.graph.torch_internals import aten

        sides = self.before[1], self.after[1], self.before[0], self.after[0]
        return aten.pad(inputs[0], sides, self.mode, self.fill)
