"""A network that runs wholly on the kernels. It can be stored, loaded and run without torch."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from convolva.engine.compiled import CompiledSubgraph, InputFormat, Outliers
from convolva.engine.lru_cache import LruCache
from convolva.graph.fuse import Subgraph, fuse
from convolva.graph.nodes import Graph, Use
from convolva.graph.serialise import from_json, to_json
from convolva.host.precision import Precision
from convolva.host.threads import thread_count
from convolva.kernels.compiler import isa
from convolva.kernels.compiler.dtypes import DType
from convolva.kernels.compiler.memory import MemoryPool, address_of
from convolva.kernels.compiler.program import Schedule
from convolva.kernels.compiler.rounding import CACHE_LINE, round_up
from convolva.kernels.operations import reorder
from convolva.kernels.operations.array_cache import Mapped
from convolva.kernels.operations.weight_cache import Derived, WeightCache


@dataclass(frozen=True)
class _Bound:
    """A program for one batch size, with all that it takes but its input and outputs."""

    compiled: CompiledSubgraph
    weights: list[int]
    derived: Derived
    outputs: list[int]  # for each of the graph's, its place among the program's


class FrozenGraph:
    """A graph of one input and no foreign nodes, with its weights, which are contiguous and never change."""

    def __init__(
        self, graph: Graph, weights: dict[int, np.ndarray], precision: Precision, fingerprint: bytes | None = None
    ) -> None:
        self._graph, self._weights, self._precision = graph, weights, precision
        self._memory, self._programs = MemoryPool(), LruCache[_Bound](limit=64)
        self._weight_cache = WeightCache(fingerprint)

    def to_arrays(self) -> list[np.ndarray]:
        """The bytes of its JSON, then the weights."""
        head = json.dumps([to_json(self._graph), list(self._weights)]).encode()
        return [np.frombuffer(head.ljust(round_up(len(head), CACHE_LINE)), np.uint8), *self._weights.values()]

    @classmethod
    def from_mapped(cls, stored: Mapped, precision: Precision) -> FrozenGraph:
        head, *arrays = stored.arrays
        text, nodes = json.loads(head.tobytes())
        graph = from_json(text)
        weights = {
            node: array.view(graph[node].dtype.numpy).reshape(graph[node].shape)
            for node, array in zip(nodes, arrays, strict=True)
        }
        return cls(graph, weights, precision, stored.fingerprint)

    def __call__(
        self, images: np.ndarray, scale: np.ndarray, shift: np.ndarray, threads: int | None
    ) -> list[np.ndarray]:
        """The outputs for `images * scale + shift`, which are contiguous, (n, h, w, c)."""
        if images.shape[3] > reorder.MOST_CHANNELS:  # too many for the program to normalise as it reads them
            return self.run([images * scale + shift], InputFormat(), threads)
        return self.run([images, scale, shift], InputFormat(normalised=True), threads)

    def run(self, arrays: list[np.ndarray], how: InputFormat, threads: int | None = None) -> list[np.ndarray]:
        """`arrays` are contiguous, and as `how` says. But for its batch size, the first has the shape of the input."""
        try:
            return self._run(arrays, how, threads, direct=False)
        except Outliers:
            return self._run(arrays, how, threads, direct=True)

    def _run(self, arrays: list[np.ndarray], how: InputFormat, threads: int | None, direct: bool) -> list[np.ndarray]:
        key = len(arrays[0]), DType.of(arrays[0]), how, isa.current(), threads or thread_count(), direct
        bound = self._programs.get(key, lambda: self._bind(*key))
        outputs = [
            np.ndarray(y.shape, y.dtype.numpy, self._memory.take(y.data.buffer.nbytes)) for y in bound.compiled.outputs
        ]
        addresses = [*map(address_of, arrays), *bound.weights, *map(address_of, outputs), *bound.derived.addresses]
        bound.compiled.forward(addresses, self._memory)
        return [_present(outputs[place], use) for place, use in zip(bound.outputs, self._graph.outputs, strict=True)]

    def _bind(self, batch: int, dtype: DType, how: InputFormat, *schedule: Any) -> _Bound:
        graph = self._graph.with_batch(batch).with_dtypes({0: dtype})
        (whole,) = (step for step in fuse(graph) if isinstance(step, Subgraph))
        arrays = {node: self._weights[node] for node in whole.weights}
        strides = {node: tuple(step // array.itemsize for step in array.strides) for node, array in arrays.items()}
        compiled = CompiledSubgraph(Schedule(*schedule), graph, whole, self._precision, [how], strides, caches=True)
        addresses = list(map(address_of, arrays.values()))
        derived = self._weight_cache.derive(compiled.derivations, whole.weights, addresses)
        return _Bound(compiled, addresses, derived, [whole.outputs.index(use.node) for use in graph.outputs])


def _present(image: np.ndarray, use: Use) -> np.ndarray:
    planes = image.transpose(0, 3, 1, 2)
    return image if use.view == "nhwc" else planes.reshape(len(image), -1) if use.view == "flat" else planes
