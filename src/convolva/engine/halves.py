"""Which images `fast` stores in float16, and the tests that tell when a call's values do not suit that."""

from __future__ import annotations

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass

from convolva.engine.placement import find_aliases, outermost
from convolva.graph.fuse import FusedLayer, Subgraph
from convolva.graph.nodes import Graph
from convolva.graph.ops import Gate
from convolva.kernels.compiler.dtypes import F16, F32
from convolva.kernels.compiler.images import Image
from convolva.kernels.compiler.memory import Address
from convolva.kernels.compiler.program import Schedule
from convolva.kernels.operations import half_range
from convolva.kernels.operations.batch_norm import Affine
from convolva.kernels.operations.half_range import NoiseGain

_UNIT = 8  # channels. AVX2 has no masked load of float16, so it would move any others one by one


def outgrows_cache(shape: Sequence[int], s: Schedule, trains: bool) -> bool:
    """What training keeps leaves the caches in any case, however many cores there are."""
    return F32.nbytes(math.prod(shape)) > 2 * s.isa.l2_bytes * (1 if trains else s.threads)


def halved(graph: Graph, subgraph: Subgraph, s: Schedule, trains: bool) -> set[int]:
    """The nodes that gain by it, and whose writers and readers all take it. Those that share memory go together."""
    ends = {*subgraph.inputs, *subgraph.outputs}
    refused = ends | {node for node in subgraph.nodes if graph[node].image[1] % _UNIT}
    for layer in subgraph.layers:
        if layer.core and not layer.core.op.takes_halves:
            refused.update(layer.images, layer.nodes)
    aliases = find_aliases(graph, subgraph.layers, ends)
    hosts = {node: outermost(node, aliases) for node in (*subgraph.inputs, *subgraph.nodes)}
    refused = {hosts[node] for node in refused}
    return {
        node for node, host in hosts.items() if host not in refused and outgrows_cache(graph[host].shape, s, trains)
    }


def gradients_suit_halves(layers: Sequence[FusedLayer]) -> bool:
    """One scale serves a whole backward pass. Without batch norms, or behind a layer scale, gradients outrun it."""
    return {layer.norm.op.standardises for layer in layers if layer.norm} == {True}


def only_added(layers: Sequence[FusedLayer], halves: Set[int]) -> set[int]:
    """The residual branches, which may be tiny or zero without harm, as long as their sum is tested."""
    branches: dict[int, bool] = {}
    for layer in reversed(layers):
        is_sum = layer.addend is not None and not (layer.core or layer.norm)
        is_dropped = bool(layer.core and isinstance(layer.core.op, Gate)) and branches.get(layer.output, False)
        for position, node in enumerate(layer.images):
            added = position == len(layer.inputs) or (position == 0 and (is_sum or is_dropped))
            branches[node] = branches.get(node, True) and added and layer.output in halves
    return {node for node, only in branches.items() if only}


@dataclass(frozen=True)
class Watch:
    """Schedules the tests of one pass. Images in float32 need none, unless they were made from float16."""

    intact: Address
    branches: Set[int] = frozenset()  # that are `only_added`

    def image(
        self, s: Schedule, x: Image, gain: NoiseGain | None = None, node: int | None = None, by_image: bool = True
    ) -> None:
        """`gain` is that of the layer that has made it, if that read float16."""
        own = x.dtype == F16 and node not in self.branches
        if own or gain:
            half_range.require_above_floor(s, x, gain, own, by_image, self.intact)

    def norm(self, s: Schedule, x: Image, affine: Affine) -> None:
        if x.dtype == F16:
            half_range.require_centred(s, affine, x.channels, self.intact)
