"""What an operation must provide. Each is a frozen dataclass of plain data, so that a graph can be stored.

A layer is `pool(activation(norm(core(inputs)) + addend))`. Nearly any new operation is a `CoreOp`.
Only `replay` may import torch, and only when it is called: a cached plan runs without it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from convolva.graph.nodes import BatchShape, Op
from convolva.host.precision import Precision
from convolva.kernels.compiler.images import Image
from convolva.kernels.compiler.memory import Address
from convolva.kernels.compiler.program import Schedule
from convolva.kernels.compiler.rounding import ceil_div
from convolva.kernels.operations.activations import Activation
from convolva.kernels.operations.batch_norm import Affine
from convolva.kernels.operations.epilogue import Epilogue
from convolva.kernels.operations.pointwise import Sums
from convolva.kernels.operations.weight_cache import CacheGetter

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class WeightTensor:
    data: Address
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Operands:
    """What a node runs on."""

    inputs: Sequence[Image]
    weights: Sequence[WeightTensor | None]
    output: Image
    precision: Precision
    cached: CacheGetter | None  # for what is derived from the weights, unless they may change between runs
    saved: list[Any] = field(default_factory=list)  # what a core's forward pass leaves for its backward one

    def required(self, position: int) -> WeightTensor:
        if (weight := self.weights[position]) is None:
            raise ValueError(f"this operation cannot do without weight {position}")
        return weight

    def optional(self, position: int) -> Address | None:
        return None if (weight := self.weights[position]) is None else weight.data


@dataclass(frozen=True)
class Gradient:
    """Of a node's value."""

    image: Image
    owned: bool  # whether nothing else reads the image, so that it may be overwritten
    sums: Sums | None = None  # of each channel, if the pass that made the image has taken them


class Gradients(Protocol):
    """Where a node's backward pass leaves the gradients of its inputs and weights, each named by its position."""

    def wants(self, position: int) -> bool:
        """Whether that input's is wanted."""

    def of_weight(self, position: int) -> Address | None:
        """Where to write it, if it is wanted."""

    def of_input(self, position: int) -> tuple[Image, Image | None] | None:
        """If it is wanted: where to write it, and the share of the input's other users, which must be added in."""

    def blank(self, position: int) -> Image:
        """A new image, of the shape and type that suit that input's."""

    def give(self, position: int, image: Image, owned: bool) -> None:
        """Hand over a finished share instead. That costs a pass only if the input has other users."""


@dataclass(frozen=True)
class Footprint:
    """Along one axis, an output depends on `reach` inputs, and `upsampling` outputs move on by `stride` inputs."""

    reach: int = 1
    stride: int = 1
    upsampling: int = 1
    whole: bool = False  # whether every output depends on every input

    @classmethod
    def adaptive(cls, inputs: int, outputs: int) -> Footprint:
        reach = max(ceil_div((i + 1) * inputs, outputs) - i * inputs // outputs for i in range(outputs))
        return cls(reach, inputs, outputs, whole=outputs == 1)


class NativeOp(Op, ABC):
    """An operation that runs on the kernels. The defaults are those of one that treats each pixel by itself."""

    has_backward: ClassVar[bool] = True  # if not, PyTorch makes the call whenever gradients are on

    @property
    @abstractmethod
    def kind(self) -> str:
        """Its name in a summary."""

    def output_shape(self, inputs: Sequence[BatchShape]) -> BatchShape:
        return inputs[0]

    def macs(self, x: BatchShape, y: BatchShape) -> int:
        """Multiply-adds for one image."""
        return 0

    def footprint(self, axis: int, inputs: int, outputs: int) -> Footprint:
        return Footprint()

    @property
    def updated_weights(self) -> Sequence[int]:
        """The positions of those that its forward pass writes to."""
        return ()

    @abstractmethod
    def replay(self, inputs: Sequence[Tensor], weights: Sequence[Tensor | None]) -> Tensor:
        """The same in PyTorch, which has second derivatives, on (n, c, h, w). It must update no weight."""


class CoreOp(NativeOp):
    """An operation with a kernel of its own."""

    takes_halves: ClassVar[bool] = False  # whether `fast` may store its images, and their gradients, in float16

    @abstractmethod
    def forward(self, s: Schedule, operands: Operands) -> None: ...

    def backward(self, s: Schedule, operands: Operands, dy: Gradient, gradients: Gradients) -> None:
        raise NotImplementedError(f"{self.kind} has no backward pass")

    def followed_by(self, activation: Activation) -> CoreOp | None:
        """An operation that applies this activation too, forward and backward, if its kernels can."""
        return None

    # Where a value can be some channels of another, the engine may place it there. `forward` must then notice.

    def output_in_input(self) -> int | None:
        """The channel of its input at which its output lies already, if it does."""
        return None

    def inputs_in_output(self, inputs: Sequence[BatchShape]) -> Sequence[int]:
        """The channel of its output at which each input could have been written, if they all could."""
        return ()


class FusingOp(CoreOp):
    """A core that is linear in its filters, and whose kernel does the rest of the layer as its epilogue."""

    @abstractmethod
    def bias(self, operands: Operands) -> Address | None: ...

    @abstractmethod
    def can_pool(self, s: Schedule, operands: Operands) -> bool:
        """Whether the epilogue may pool."""

    @abstractmethod
    def forward_fused(self, s: Schedule, operands: Operands, gain: Address | None, epilogue: Epilogue) -> None:
        """With each filter times its `gain`, and the epilogue's bias in place of its own."""

    def forward(self, s: Schedule, operands: Operands) -> None:
        self.forward_fused(s, operands, None, Epilogue(self.bias(operands)))


class NormOp(NativeOp):
    """An operation that comes to a scale and a shift for each channel, which the engine applies or folds in."""

    standardises: ClassVar[bool] = False  # so that it keeps values and gradients from dwindling

    @property
    def uses_batch_statistics(self) -> bool:
        return False

    @abstractmethod
    def forward(self, s: Schedule, operands: Operands, offset: Address | None) -> Affine:
        """What it does to its input plus `offset`. Only batch statistics may read the input, and have no offset."""

    @abstractmethod
    def backward(
        self, s: Schedule, x: Image, affine: Affine, sums: Sums, gradients: Gradients
    ) -> tuple[Address, Address]:
        """Write the gradients of its weights. Return the slope and offset of `pointwise.input_gradient`."""
