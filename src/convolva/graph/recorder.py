"""What the `rules` need of whatever records a module's calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from convolva.graph.nodes import BatchShape, Foreign, Node, Op, Use, View, Weight
from convolva.graph.ops import native
from convolva.graph.ops.base import NativeOp


class Unmatched(Exception):
    """A call is not one that a rule knows, so it is PyTorch's to make."""


def require(condition: object) -> None:
    if not condition:
        raise Unmatched


class Recorder(ABC):
    """Hands out tensors that stand for nodes. How they do so is the subclass's own business."""

    def __init__(self, dtype: torch.dtype, differentiable: bool) -> None:
        self.dtype, self.differentiable = dtype, differentiable
        self.nodes: list[Node] = []

    @abstractmethod
    def use(self, x: Tensor) -> Use:
        """What a tensor stands for."""

    @abstractmethod
    def caller(self) -> str:
        """The path of the module that is making the present call."""

    @abstractmethod
    def stand_in(self, use: Use, shape: Sequence[int], alias_of: Tensor | None = None) -> Tensor:
        """A new tensor that stands for a node, and that PyTorch may have made a view of another."""

    @abstractmethod
    def overwrite(self, x: Tensor, new: Tensor) -> Tensor:
        """From now on `x` stands for `new`."""

    # What rules ask. Each of these raises `Unmatched` for a tensor that the kernels cannot take in that part.

    def is_held(self, x: Tensor) -> bool:
        """Whether it is one of the module's own tensors."""
        return isinstance(self.nodes[self.use(x).node].op, Weight)

    def view(self, x: Tensor) -> View:
        require(isinstance(x, Tensor) and x.dtype == self.dtype and x.ndim in (2, 4) and x.numel())
        require(not self.is_held(x))
        return self.use(x).view or ("nchw" if x.ndim == 4 else "flat")

    def image(self, x: Tensor, view: View) -> int:
        require(self.view(x) == view)
        return self.use(x).node

    def shape(self, node: int) -> BatchShape:
        return self.nodes[node].image

    def weight(self, x: Tensor) -> int:
        require(x.dtype == self.dtype and x.numel() and self.nodes[self.use(x).node].shape == x.shape)
        require(self.use(x).view is None)
        return self.use(x).node

    def vector(self, x: Tensor | None, length: int) -> int | None:
        if x is None:
            return None
        require(x.dtype == self.dtype and x.numel() == length and not self.nodes[self.use(x).node].is_native)
        return self.use(x).node

    # Recording

    def add(
        self,
        op: NativeOp,
        inputs: Sequence[int],
        weights: Sequence[int | None] = (),
        view: View = "nchw",
        alias_of: Tensor | None = None,
    ) -> Tensor:
        """Record an operation from the table, and return the tensor that stands for its result."""
        require(native(op).has_backward or not self.differentiable)
        shape = op.output_shape([self.shape(node) for node in inputs])
        require(min(shape) > 0)
        # Images and weights lie in different orders, so no node can be both.
        images, others = {*inputs}, {*weights}
        require(images.isdisjoint(others))
        require(
            all(images.isdisjoint(n.weights) and (not n.is_native or others.isdisjoint(n.inputs)) for n in self.nodes)
        )
        n, c, h, w = shape
        seen = (n, c * h * w) if view == "flat" else (n, h, w, c) if view == "nhwc" else shape
        return self.stand_in(Use(self.append(op, shape, inputs, weights).node, view), seen, alias_of)

    def foreign_step(
        self, name: str, call: Callable[..., Tensor], inputs: Sequence[Tensor], shape: Sequence[int]
    ) -> Tensor:
        """Record a call that PyTorch will make, on the way to or from a kernel, if its result is still needed."""
        uses = tuple(map(self.use, inputs))
        return self.stand_in(self.append(Foreign(name, call, uses), shape, [use.node for use in uses]), shape)

    def alias(self, x: Tensor, shape: Sequence[int], view: View | None) -> Tensor:
        """The value of `x`, reshaped or with its axes in another order."""
        return self.stand_in(Use(self.use(x).node, view), shape, alias_of=x)

    def copy(self, x: Tensor) -> Tensor:
        """The same value in memory of its own."""
        require(not self.is_held(x))
        return self.stand_in(self.use(x), x.shape)

    def append(
        self,
        op: Op,
        shape: Sequence[int],
        inputs: Sequence[int] = (),
        weights: Sequence[int | None] = (),
        name: str = "",
    ) -> Use:
        """Any node, unchecked."""
        self.nodes.append(Node(name or self.caller(), op, tuple(shape), tuple(inputs), tuple(weights)))
        return Use(len(self.nodes) - 1)
