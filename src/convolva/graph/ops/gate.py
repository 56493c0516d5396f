"""The product at the end of squeeze-and-excitation, and that of stochastic depth."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from convolva.graph.ops.base import CoreOp, Gradient, Gradients, Operands
from convolva.kernels.compiler.program import Schedule
from convolva.kernels.operations import pointwise
from convolva.kernels.operations.pointwise import Formula

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Gate(CoreOp):
    """Images times a factor for each of their channels. Inputs: (n, c, h, w) and (n, c, 1, 1)."""

    kind = "gate"
    takes_halves = True

    def forward(self, s: Schedule, operands: Operands) -> None:
        x, gate = operands.inputs
        pointwise.apply(s, Formula(x, gate=gate), operands.output)

    def backward(self, s: Schedule, operands: Operands, dy: Gradient, gradients: Gradients) -> None:
        x, gate = operands.inputs
        if gradients.wants(1):
            products = pointwise.gradient_sums(s, Formula(x), dy.image, by_image=True).second
            gradients.give(1, replace(gate, data=products, pitch=gate.channels), owned=True)
        if wanted := gradients.of_input(0):
            dx, earlier = wanted
            pointwise.apply(s, Formula(dy.image, gate=gate, addend=earlier), dx)

    def replay(self, inputs: Sequence[Tensor], weights: Sequence[Tensor | None]) -> Tensor:
        return inputs[0] * inputs[1]
