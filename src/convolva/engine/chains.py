"""Finds the layers that inference runs as one step, because only the next one reads the image between them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass

from convolva.graph.fuse import FusedLayer
from convolva.graph.nodes import Graph
from convolva.graph.ops import Conv, Gate
from convolva.kernels.compiler.dtypes import F32
from convolva.kernels.compiler.images import Window
from convolva.kernels.compiler.program import Schedule
from convolva.kernels.operations.depthwise import is_stencil
from convolva.kernels.products.blocking import has_few_rows

# A letter is a layer: a 1x1 Product, a Widening one, a Strided one, a Depthwise stencil or a Gate.
_CHAINS = re.compile("[PWS]D[PW]?|D[PW]|W[PW]|G[PW]|.")


@dataclass(frozen=True)
class Chain:
    layers: Sequence[FusedLayer]
    letters: str


def find_chains(
    graph: Graph, layers: Sequence[FusedLayer], needed: Set[int], s: Schedule, batch: int
) -> Iterator[Chain]:
    """All the layers in order, most of them alone. Nodes that are `needed` elsewhere must be written."""
    readers = Counter(node for layer in layers for node in layer.images)
    letters = [_letter(graph, layer, s) for layer in layers]

    def is_linked(i: int) -> bool:
        layer, hidden = layers[i], layers[i].output
        private = layers[i + 1].inputs[0] == hidden and readers[hidden] == 1 and hidden not in needed
        pair = letters[i] + letters[i + 1]
        return private and layer.addend is None and _pays(graph, layer, layers[i + 1], pair, s, batch)

    start = 0
    while start < len(layers):
        stop = start + 1
        while stop < min(start + 3, len(layers)) and is_linked(stop - 1):
            stop += 1
        match = _CHAINS.match("".join(letters[start:stop]))
        assert match
        yield Chain(layers[start : start + match.end()], match[0])
        start += match.end()


def _letter(graph: Graph, layer: FusedLayer, s: Schedule) -> str:
    op, inputs = layer.core and layer.core.op, graph[layer.inputs[0]].image[1]
    if isinstance(op, Gate):
        return "G"
    if not isinstance(op, Conv) or layer.pool:
        return "-"
    if is_stencil(op.groups, inputs // op.groups, op.channels // op.groups, op.window, s.isa.lanes):
        return "D"
    if op.is_pointwise:
        return "W" if op.channels > inputs else "P"
    return "S" if op.groups == 1 and op.window.stride != Window().stride else "-"


def _pays(graph: Graph, first: FusedLayer, second: FusedLayer, letters: str, s: Schedule, batch: int) -> bool:
    """A chain shares out pixels alone, and comes back to all its weights for each few of them."""
    _, channels, height, width = graph[first.output].image
    if "G" in letters:
        return True
    if "D" not in letters:
        return not has_few_rows(batch * height * width, graph[first.inputs[0]].image[1], channels)
    others = graph[second.output if letters[0] == "D" else first.inputs[0]].image[1]
    light = F32.nbytes(channels * others) <= s.isa.l2_bytes // 2
    return light and F32.nbytes(batch * height * width * channels) > s.threads * s.isa.l2_bytes // 4
