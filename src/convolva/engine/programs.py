"""The programs of a subgraph's two passes, for one choice of storage types."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import Generic, TypeVar

import numpy as np

from convolva.engine.backward import BackwardPass
from convolva.engine.forward import ForwardPass, Saved
from convolva.engine.halves import Watch, gradients_suit_halves, only_added
from convolva.graph.fuse import FusedLayer, Subgraph
from convolva.graph.nodes import Graph
from convolva.graph.ops.base import Gradient, WeightTensor
from convolva.host.precision import Precision
from convolva.kernels.compiler.dtypes import F16, F32, I64
from convolva.kernels.compiler.images import Image
from convolva.kernels.compiler.memory import Address, Block, Buffer, MemoryPool, new_buffer
from convolva.kernels.compiler.program import Program, Schedule
from convolva.kernels.operations import half_range, reorder
from convolva.kernels.operations.loss_scale import LossScale
from convolva.kernels.operations.weight_cache import CacheGetter

_LONGEST_REST = 63  # calls

Variant = TypeVar("Variant")


@dataclass(frozen=True)
class Received:
    """An input as the caller passes it."""

    raw: Image
    planar: bool
    normalisation: tuple[Address, ...]  # a scale and a shift, or nothing

    @property
    def buffers(self) -> list[Buffer]:
        return [address.buffer for address in (self.raw.data, *self.normalisation)]

    def image(self, s: Schedule) -> Image:
        """As the layers read it."""
        if not (self.planar or self.normalisation):
            return self.raw
        reorder.to_image(s, self.raw.data, image := self.raw.blank(), self.planar, *self.normalisation)
        return image


@dataclass(frozen=True)
class Interface:
    """What all the programs of a subgraph have in common."""

    graph: Graph
    subgraph: Subgraph
    precision: Precision
    inputs: Mapping[int, Received]
    weights: Mapping[int, WeightTensor]
    outputs: Mapping[int, Image]
    differentiable: Set[int]
    cached: Callable[[FusedLayer], CacheGetter | None]


def _watching(s: Schedule, intact: Address, halves: Set[int]) -> AbstractContextManager[Schedule]:
    return half_range.watching(s, intact) if halves else nullcontext(s)


@dataclass(frozen=True)
class ForwardSteps:
    s: Schedule
    intact: Address
    saved: Sequence[Saved]

    @classmethod
    def of(cls, s: Schedule, given: Interface, halves: Set[int]) -> ForwardSteps:
        """With the nodes in `halves` stored in float16."""
        graph, layers = given.graph.with_dtypes(dict.fromkeys(halves, F16)), given.subgraph.layers
        watch = Watch(new_buffer(1, I64), only_added(layers, halves))
        images = {node: received.image(s) for node, received in given.inputs.items()} | {**given.outputs}
        forward = ForwardPass(graph, given.precision, given.weights, images, given.cached, given.differentiable, watch)
        with _watching(s, watch.intact, halves) as watched:
            return cls(s, watch.intact, forward.schedule(watched, layers))


@dataclass(frozen=True)
class Returned:
    """A gradient that the backward pass returns."""

    node: int
    data: Address
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes


@dataclass(frozen=True)
class BackwardSteps:
    s: Schedule
    intact: Address
    given: Sequence[Buffer]  # the gradients of the outputs
    returned: Sequence[Returned]

    @classmethod
    def of(cls, s: Schedule, given: Interface, saved: Sequence[Saved], halves: Set[int]) -> BackwardSteps:
        """With the gradients of the nodes in `halves` stored in float16, if the layers suit that."""
        halves = halves if given.differentiable and gradients_suit_halves(given.subgraph.layers) else set()
        graph, differentiable = given.graph.with_dtypes(dict.fromkeys(halves, F16)), given.differentiable
        dys = {node: y.blank() for node, y in given.outputs.items() if node in differentiable}
        dxs = {node: x.raw.blank() for node, x in given.inputs.items() if node in differentiable}
        returned: list[Returned] = []

        def new_gradient(node: int) -> Address:
            shape, strides = graph[node].shape, tuple(map(F32.nbytes, given.weights[node].strides))
            returned.append(Returned(node, new_buffer(math.prod(shape)), shape, strides))
            return returned[-1].data

        scale = LossScale.of(s, [dy.data for dy in dys.values()]) if halves else None
        gradients = {
            node: Gradient(replace(dy, data=scale.scaled(s, dy.data)) if scale else dy, owned=bool(scale))
            for node, dy in dys.items()
        }
        watch = Watch(new_buffer(1, I64))
        by_image = bool(dxs) and not any(layer.uses_batch_statistics for layer in given.subgraph.layers)
        with _watching(s, watch.intact, halves) as watched:
            BackwardPass(watched, graph, differentiable, gradients, new_gradient, dxs, watch, by_image).schedule(saved)
        returned += [Returned(node, dx.data, dx.shape, None) for node, dx in dxs.items() if node in gradients]
        if scale:
            for result in returned:
                scale.undo(s, result.data)
        return cls(s, watch.intact, [dy.data.buffer for dy in dys.values()], returned)


class CheckedProgram:
    """A program that leaves its `results` in a block of memory, after the flag that its tests clear."""

    def __init__(self, s: Schedule, intact: Address, passed: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        self.results = Block([intact.buffer, *results])
        self._program = Program(s, [*passed, *self.results.buffers])

    def run(self, addresses: Sequence[int], memory: MemoryPool) -> np.ndarray | None:
        """The block, or None if float16 has not held these values."""
        block = memory.take(self.results.nbytes)
        block[0] = 1
        self._program.run_at([*addresses, *self.results.addresses(block)], memory.take(self._program.arena_bytes))
        return block if block[0] else None


class Fallback(Generic[Variant]):
    """Code that stores float16, and the same in float32, which is compiled when first needed.

    A network whose values never suit float16 would pay for both at every call. So from the second failure in a row,
    ever more calls go straight to float32.
    """

    def __init__(self, usual: Variant, widened: Callable[[], Variant]) -> None:
        self.usual, self.wide = usual, cache(widened)
        self._rest = self._next_rest = 0

    def run(self, attempt: Callable[[Variant], np.ndarray | None]) -> tuple[np.ndarray, bool]:
        """The result of the first attempt that has one, and whether that was in float32."""
        if self._rest > 0:
            self._rest -= 1
        elif (result := attempt(self.usual)) is not None:
            self._next_rest = 0
            return result, False
        else:
            self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest + 1, _LONGEST_REST)
        result = attempt(self.wide())
        assert result is not None  # it has no tests
        return result, True
