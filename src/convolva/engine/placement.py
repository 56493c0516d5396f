"""Where a subgraph's images live, and how many of them go through each layer at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import groupby

from convolva.graph.fuse import FusedLayer
from convolva.graph.nodes import Graph
from convolva.kernels.compiler.dtypes import F32
from convolva.kernels.compiler.program import Schedule
from convolva.kernels.compiler.rounding import ceil_div

_AMORTISING_PIXELS = 784  # with this many on each thread, reading a layer's weights costs little beside using them
_FEWEST_PIXELS = 96  # with fewer, threads do better to share out the weights

Groups = list[tuple[int, list[FusedLayer]]]


@dataclass(frozen=True)
class Alias:
    """Where a node lies that is some channels of another."""

    host: int
    first: int


def find_aliases(graph: Graph, layers: Sequence[FusedLayer], given: Set[int]) -> dict[int, Alias]:
    """The nodes that can lie inside another, which saves copying them. Those that are `given` have their place.

    A layer writes straight into the concatenation that it feeds, a slice stays where it is, and so does a
    concatenation of what lies side by side already, as each one in a DenseNet block does.
    """
    aliases: dict[int, Alias] = {}

    def place(node: int, alias: Alias) -> None:
        if node not in given and graph[node].dtype == graph[alias.host].dtype:
            aliases.setdefault(node, alias)

    cores = [(layer, layer.core.op) for layer in layers if layer.core]
    for layer, op in cores:
        if (first := op.output_in_input()) is not None:
            place(layer.output, Alias(layer.inputs[0], first))
    for layer, op in reversed(cores):
        firsts = op.inputs_in_output([graph[node].image for node in layer.inputs])
        parts, start = list(zip(layer.inputs, firsts, strict=False)), aliases.get(layer.inputs[0])
        if parts and start and all(aliases.get(node) == Alias(start.host, start.first + at) for node, at in parts):
            place(layer.output, start)
        for node, first in parts:
            place(node, Alias(layer.output, first))
    return aliases


def outermost(node: int, aliases: Mapping[int, Alias]) -> int:
    """The node whose memory this one lies in."""
    return outermost(aliases[node].host, aliases) if node in aliases else node


def group_by_chunk(graph: Graph, layers: Sequence[FusedLayer], s: Schedule) -> Groups:
    """Layers by how many images a thread takes through them at a time: 0 where the team shares the whole batch.

    Early layers have large maps and small weights. Each thread takes its own images through all of them, a few at a
    time, while their maps are in its cache. Late layers are the other way round, and wait for more images.
    """
    batch, *others = {graph[layer.output].shape[0] for layer in layers}
    sizes, area, nbytes, share = {}, 1, 1, ceil_div(batch, s.threads)
    even = not others and share * s.threads <= 1.1 * batch
    for layer in reversed(layers):
        node = layer.core.node if layer.core else graph[layer.output]
        _, channels, height, width = node.image
        area, nbytes = max(area, height * width), max(nbytes, F32.nbytes(channels * height * width))
        wanted = max(ceil_div(_AMORTISING_PIXELS, area), s.isa.l2_bytes // nbytes)
        alone = even and share * area >= _FEWEST_PIXELS
        sizes[layer.output] = min(1 << (wanted - 1).bit_length(), share) if alone else 0
    return [(size, list(group)) for size, group in groupby(layers, lambda layer: sizes[layer.output])]


def crossing(groups: Groups, aliases: Mapping[int, Alias]) -> set[int]:
    """The nodes that more than one group touches, which must hold the whole batch."""
    touched = ({outermost(n, aliases) for layer in group for n in (*layer.images, layer.output)} for _, group in groups)
    return {node for node, count in Counter(node for each in touched for node in each).items() if count > 1}
