"""Layer norm, as ConvNeXt has it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from convolva.graph.ops.base import CoreOp, Gradient, Gradients, Operands
from convolva.kernels.compiler.program import Schedule
from convolva.kernels.operations import layer_norm

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class LayerNorm(CoreOp):
    """Over the channels of each pixel. Weights: weight, bias."""

    eps: float

    kind = "layer norm"

    def forward(self, s: Schedule, operands: Operands) -> None:
        weight, bias = operands.required(0).data, operands.required(1).data
        layer_norm.layer_norm(s, operands.inputs[0], weight, bias, self.eps, operands.output)

    def backward(self, s: Schedule, operands: Operands, dy: Gradient, gradients: Gradients) -> None:
        x, weight, dx = operands.inputs[0], operands.required(0).data, dy.image if dy.owned else dy.image.blank()
        layer_norm.gradients(s, x, weight, self.eps, dy.image, dx, gradients.of_weight(0), gradients.of_weight(1))
        gradients.give(0, dx, owned=True)

    def replay(self, inputs: Sequence[Tensor], weights: Sequence[Tensor | None]) -> Tensor:
        from convolva.graph.torch_internals import aten

        x, (weight, bias) = inputs[0].movedim(1, -1), weights
        return aten.layer_norm(x, x.shape[-1:], weight, bias, self.eps).movedim(-1, 1)
