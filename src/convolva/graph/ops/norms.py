"""Batch norm, and a learned scale. Each comes to `x * scale + shift`, which a convolution before it can fold in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from convolva.graph.ops.base import Gradients, NormOp, Operands
from convolva.kernels.compiler.images import Image
from convolva.kernels.compiler.memory import Address, new_buffer, zeros
from convolva.kernels.compiler.program import Schedule
from convolva.kernels.operations import batch_norm
from convolva.kernels.operations.batch_norm import Affine, Norm
from convolva.kernels.operations.pointwise import Sums
from convolva.kernels.operations.weight_cache import uncached

if TYPE_CHECKING:
    from torch import Tensor


def _running_affine(s: Schedule, operands: Operands, norm: Norm, offset: Address | None) -> Affine:
    channels = operands.output.channels

    def derive(s: Schedule, data: Address) -> None:
        batch_norm.from_running(s, norm, channels, Affine.at(data, channels), offset)

    return Affine.at((operands.cached or uncached)(s, "affine", Affine.size(channels), derive), channels)


@dataclass(frozen=True)
class BatchNorm(NormOp):
    """Weights: weight, bias, running mean, running variance."""

    eps: float
    momentum: float
    training: bool

    kind = "batch norm"
    standardises = True

    @property
    def uses_batch_statistics(self) -> bool:
        return self.training

    @property
    def has_effect(self) -> bool:
        return self.training

    @property
    def updated_weights(self) -> Sequence[int]:
        return (2, 3) if self.training else ()

    def forward(self, s: Schedule, operands: Operands, offset: Address | None) -> Affine:
        weight, bias, mean, variance = map(operands.optional, range(4))
        norm, (x,) = Norm(weight, bias, mean, variance, self.eps, self.momentum), operands.inputs
        if not self.training:
            return _running_affine(s, operands, norm, offset)
        affine = Affine.at(new_buffer(Affine.size(x.channels)), x.channels)
        batch_norm.from_batch(s, norm, x, affine)
        return affine

    def backward(
        self, s: Schedule, x: Image, affine: Affine, sums: Sums, gradients: Gradients
    ) -> tuple[Address, Address]:
        return batch_norm.backward(s, sums, affine, x, self.training, gradients.of_weight(0), gradients.of_weight(1))

    def replay(self, inputs: Sequence[Tensor], weights: Sequence[Tensor | None]) -> Tensor:
        from convolva.graph.torch_internals import aten

        mean, variance = (None, None) if self.training else weights[2:]
        return aten.batch_norm(inputs[0], *weights[:2], mean, variance, self.training, 0.0, self.eps, False)


@dataclass(frozen=True)
class Scale(NormOp):
    """Weights: a factor for each channel."""

    kind = "scale"

    def forward(self, s: Schedule, operands: Operands, offset: Address | None) -> Affine:
        blank = zeros(operands.output.channels)  # a norm whose mean is 0, and whose variance comes to 1
        return _running_affine(s, operands, Norm(operands.required(0).data, None, blank, blank, 1.0, 0.0), offset)

    def backward(
        self, s: Schedule, x: Image, affine: Affine, sums: Sums, gradients: Gradients
    ) -> tuple[Address, Address]:
        return batch_norm.backward(s, sums, affine, x, False, gradients.of_weight(0), None)

    def replay(self, inputs: Sequence[Tensor], weights: Sequence[Tensor | None]) -> Tensor:
        return inputs[0] * cast("Tensor", weights[0]).reshape(-1, 1, 1)
