"""An activation function. It has no kernel of its own: it is a term in a layer's formula."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from convolva.graph.ops.base import NativeOp
from convolva.kernels.operations.activations import Activation

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Activate(NativeOp):
    activation: Activation

    @property
    def kind(self) -> str:
        return self.activation.name

    def replay(self, inputs: Sequence[Tensor], weights: Sequence[Tensor | None]) -> Tensor:
        from convolva.graph.torch_internals import aten

        name, leak = self.activation.name, self.activation.leak
        return aten.leaky_relu(inputs[0], leak) if name == "leaky_relu" else getattr(aten, name)(inputs[0])
