"""Group norm, and instance norm, which has a group for each channel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from convolva.graph.ops.base import CoreOp, Gradient, Gradients, Operands
from convolva.kernels.compiler.memory import constant
from convolva.kernels.compiler.program import Schedule
from convolva.kernels.operations import group_norm
from convolva.kernels.operations.activations import IDENTITY, Activation

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class GroupNorm(CoreOp):
    """Weights: weight, bias. Either may be missing."""

    groups: int
    eps: float
    activation: Activation = IDENTITY  # only in a fused layer

    kind = "group norm"

    def followed_by(self, activation: Activation) -> CoreOp | None:
        return None if self.activation else replace(self, activation=activation)

    def forward(self, s: Schedule, operands: Operands) -> None:
        (x,), y = operands.inputs, operands.output
        weight, bias = (
            operands.optional(position) or constant(np.full(x.channels, default, np.float32))
            for position, default in enumerate((1, 0))
        )
        operands.saved.append(group_norm.forward(s, x, self.groups, weight, bias, self.eps, self.activation, y))

    def backward(self, s: Schedule, operands: Operands, dy: Gradient, gradients: Gradients) -> None:
        (groups,), dx = operands.saved, dy.image if dy.owned else dy.image.blank()
        group_norm.backward(s, groups, self.activation, dy.image, dx, gradients.of_weight(0), gradients.of_weight(1))
        gradients.give(0, dx, owned=True)

    def replay(self, inputs: Sequence[Tensor], weights: Sequence[Tensor | None]) -> Tensor:
        from convolva.graph.torch_internals import aten

        return aten.group_norm(inputs[0], self.groups, *weights, self.eps)
