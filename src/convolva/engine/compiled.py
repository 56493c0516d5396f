"""A subgraph compiled into programs, which take the addresses of its inputs, weights and outputs."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np

from convolva.engine.forward import new_image
from convolva.engine.halves import halved
from convolva.engine.programs import BackwardSteps, CheckedProgram, Fallback, ForwardSteps, Interface, Received
from convolva.graph.fuse import FusedLayer, Subgraph
from convolva.graph.nodes import Graph
from convolva.graph.ops.base import WeightTensor
from convolva.host.precision import Precision
from convolva.kernels.compiler.dtypes import F16, F32
from convolva.kernels.compiler.memory import Buffer, MemoryPool, new_buffer
from convolva.kernels.compiler.program import Schedule
from convolva.kernels.operations import winograd
from convolva.kernels.operations.outliers import OutlierTest
from convolva.kernels.operations.weight_cache import CacheGetter, Derivations


@dataclass(frozen=True)
class InputFormat:
    """How an input arrives: with its channels first if `planar`, and with a scale and a shift if `normalised`."""

    planar: bool = False
    normalised: bool = False


class Outliers(Exception):
    """These inputs need a program from a `direct` schedule. Nothing has been run."""


class CompiledSubgraph:
    """Images are (n, h, w, c). Each weight is contiguous or channels-last, with the `strides` given for its node.

    If it `caches`, what it derives from the weights is left to `derivations`. Otherwise it packs them at every run.
    A pass whose values do not suit float16 runs again in float32.
    """

    def __init__(
        self,
        s: Schedule,
        graph: Graph,
        subgraph: Subgraph,
        precision: Precision,
        formats: Sequence[InputFormat],
        strides: Mapping[int, tuple[int, ...]],
        differentiable: Set[int] = frozenset(),
        caches: bool = False,
    ) -> None:
        inputs = {node: _received(graph, node, how) for node, how in zip(subgraph.inputs, formats, strict=True)}
        weights = {
            node: WeightTensor(new_buffer(math.prod(graph[node].shape)), strides[node]) for node in subgraph.weights
        }
        outputs = {node: new_image(graph[node]) for node in subgraph.outputs}
        buffers, positions = [w.data.buffer for w in weights.values()], {node: i for i, node in enumerate(weights)}
        self.outputs = list(outputs.values())
        self.derivations = derivations = Derivations(s.isa, buffers)

        def cached(layer: FusedLayer) -> CacheGetter | None:
            if not caches:
                return None
            parts = [part for part in (layer.core, layer.norm) if part]
            layouts = [w if w is None else (graph[w].shape, strides[w]) for part in parts for w in part.node.weights]
            name = *(part.op for part in parts), *layouts
            return derivations.getter(name, tuple(positions[node] for node in layer.weights))

        given = Interface(graph, subgraph, precision, inputs, weights, outputs, differentiable, cached)
        may_narrow = precision == "fast" and s.isa.stores_halves and not s.direct
        halves, blank = halved(graph, subgraph, s, bool(differentiable)) if may_narrow else set(), s.fresh()
        forward = ForwardSteps.of(s, given, halves)
        derived = [item.address.buffer for item in derivations.items]
        passed = [buffer for x in inputs.values() for buffer in x.buffers]
        passed += [*buffers, *(y.data.buffer for y in self.outputs), *derived]

        def widened() -> _Passes:
            steps = ForwardSteps.of(blank.fresh(), given, set())
            assert len(derivations.items) == len(derived)  # no method may depend on a storage type
            return _Passes(given, passed, steps, set())

        self._passes = Fallback(usual := _Passes(given, passed, forward, halves), widened)
        self.graded_outputs = [i for i, node in enumerate(subgraph.outputs) if node in differentiable]
        # Each use of a weight has a gradient of its own, so this may name a node twice.
        self.gradients, self.needed_later = usual.gradients, usual.needed_later
        place = {buffer: position for position, buffer in enumerate(passed)}
        narrows = any(buffer.dtype == F16 for buffer in s.buffers)  # what a chain hides is never stored
        tested = [x for x in inputs.values() if x.raw.dtype == F32] if narrows or winograd.is_in(s) else []
        self._outlier_tests = {place[x.raw.data.buffer]: _outlier_test(s, x) for x in tested}
        updated = (weights[node].data.buffer for node in subgraph.updated_weights if narrows)
        self._updated = {place[buffer]: buffer.nbytes for buffer in updated}

    def forward(self, addresses: Sequence[int], memory: MemoryPool) -> np.ndarray:
        """Given the inputs, weights, outputs and derived items in turn. Returns the memory that `backward` needs."""
        if any(test(addresses[position]) for position, test in self._outlier_tests.items()):
            raise Outliers
        before = {addresses[i]: ctypes.string_at(addresses[i], nbytes) for i, nbytes in self._updated.items()}

        def attempt(passes: _Passes) -> np.ndarray | None:
            if (kept := passes.forward.run(addresses, memory)) is None:
                for address, statistics in before.items():
                    ctypes.memmove(address, statistics, len(statistics))
            return kept

        kept, is_wide = self._passes.run(attempt)
        kept[0] = is_wide  # over the flag, which has done its job
        return kept

    def backward(self, addresses: Sequence[int], kept: np.ndarray, memory: MemoryPool) -> list[np.ndarray]:
        """An array for each of `gradients`.

        `addresses` are those of `forward`, `ABSENT` unless `needed_later`, and then the graded outputs' gradients.
        """
        return (self._passes.wide() if kept[0] else self._passes.usual).backward(addresses, kept, memory)


def _received(graph: Graph, node: int, how: InputFormat) -> Received:
    raw = new_image(graph[node])
    return Received(raw, how.planar, (new_buffer(raw.channels), new_buffer(raw.channels)) if how.normalised else ())


def _outlier_test(s: Schedule, x: Received) -> OutlierTest:
    images, channels = (x.raw.batch * x.raw.channels, 1) if x.planar else (x.raw.batch, x.raw.channels)
    return OutlierTest(s.fresh(), images, x.raw.area, channels)


class _Passes:
    """A forward program, and the backward ones that can follow it."""

    def __init__(self, given: Interface, passed: Sequence[Buffer], forward: ForwardSteps, halves: Set[int]) -> None:
        blank, saved = forward.s.fresh(), forward.saved
        steps = BackwardSteps.of(blank.fresh(), given, saved, halves)
        later, known = steps.s.buffers, set(passed)
        kept = [b for b in forward.s.buffers if b in later and b.content is None and b not in known] if later else []
        self.forward = CheckedProgram(forward.s, forward.intact, passed, kept)
        self.gradients = [result.node for result in steps.returned]
        self.needed_later = [buffer in later for buffer in passed]
        self._returned, left = steps.returned, self.forward.results.buffers

        def compiled(steps: BackwardSteps) -> CheckedProgram:
            results = [result.data.buffer for result in steps.returned]
            return CheckedProgram(steps.s, steps.intact, [*passed, *steps.given, *left], results)

        self._backward = Fallback(
            compiled(steps), lambda: compiled(BackwardSteps.of(blank.fresh(), given, saved, set()))
        )

    def backward(self, addresses: Sequence[int], kept: np.ndarray, memory: MemoryPool) -> list[np.ndarray]:
        addresses = [*addresses, *self.forward.results.addresses(kept)]
        block, _ = self._backward.run(lambda program: program.run(addresses, memory))
        places = zip(self._returned, self._backward.usual.results.starts[1:], strict=True)
        return [np.ndarray(result.shape, np.float32, block, start, result.strides) for result, start in places]
