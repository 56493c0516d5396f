"""Groups a graph's nodes into layers that each make one pass over memory, and those into subgraphs of native code."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Generic, TypeVar

from convolva.graph.nodes import Foreign, Graph, Node
from convolva.graph.ops import Activate, Add, Pool, native
from convolva.graph.ops.base import CoreOp, FusingOp, NativeOp, NormOp
from convolva.kernels.compiler.images import Window
from convolva.kernels.operations.activations import IDENTITY, Activation

_HALVING = Window(size=(2, 2), stride=(2, 2))

Role = TypeVar("Role", bound=NativeOp, covariant=True)


@dataclass(frozen=True)
class Fused(Generic[Role]):
    """A node in a layer, with its operation in the role that it has there."""

    op: Role
    node: Node


@dataclass(frozen=True)
class FusedLayer:
    """output = pool(activation(norm(core(inputs)) + addend)), where any part may be missing."""

    inputs: tuple[int, ...]
    nodes: tuple[int, ...] = ()  # that it stands for, in order
    core: Fused[CoreOp] | None = None
    norm: Fused[NormOp] | None = None
    addend: int | None = None
    activation: Activation = IDENTITY
    pool: Fused[Pool] | None = None

    @property
    def output(self) -> int:
        return self.nodes[-1] if self.nodes else self.inputs[0]

    @property
    def images(self) -> tuple[int, ...]:
        return self.inputs if self.addend is None else (*self.inputs, self.addend)

    @property
    def weights(self) -> list[int]:
        return [w for part in (self.core, self.norm) if part for w in part.node.weights if w is not None]

    @property
    def uses_batch_statistics(self) -> bool:
        return self.norm is not None and self.norm.op.uses_batch_statistics


@dataclass(frozen=True)
class Subgraph:
    """Layers that run as one program."""

    layers: tuple[FusedLayer, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def nodes(self) -> list[int]:
        return [node for layer in self.layers for node in layer.nodes]

    @property
    def weights(self) -> list[int]:
        return list(dict.fromkeys(node for layer in self.layers for node in layer.weights))

    @property
    def updated_weights(self) -> list[int]:
        """Those that a forward pass writes to."""
        parts = [part for layer in self.layers for part in (layer.core, layer.norm) if part]
        nodes = (part.node.weights[position] for part in parts for position in part.op.updated_weights)
        return [node for node in nodes if node is not None]


def _extended(graph: Graph, layer: FusedLayer, index: int) -> FusedLayer | None:
    """The layer with the node that consumes its output taken in, if that fits its formula."""
    node, nodes = graph[index], (*layer.nodes, index)
    if layer.core and isinstance(node.op, Activate) and (core := layer.core.op.followed_by(node.op.activation)):
        return replace(layer, nodes=nodes, core=replace(layer.core, op=core))
    if layer.pool or (layer.core and not isinstance(layer.core.op, FusingOp)):
        return None
    match op := native(node.op):
        case Pool(maximum=True, window=window) if window == _HALVING and layer.core and layer.addend is None:
            _, _, height, width = graph[layer.output].image
            # The kernel pools before it activates, which is the same for a function that never falls.
            if layer.activation.slope_shows_in_output and node.shape[2:] == (height // 2, width // 2):
                return replace(layer, nodes=nodes, pool=Fused(op, node))
        case _ if layer.activation:
            pass
        case NormOp() if layer.norm is None and layer.addend is None:
            return replace(layer, nodes=nodes, norm=Fused(op, node))
        case Add() if layer.addend is None:
            return replace(layer, nodes=nodes, addend=sum(node.inputs) - layer.output)
        case Activate(activation):
            return replace(layer, nodes=nodes, activation=activation)
    return None


def _started(graph: Graph, index: int) -> FusedLayer:
    node = graph[index]
    if isinstance(op := native(node.op), CoreOp):
        return FusedLayer(node.inputs, (index,), core=Fused(op, node))
    if layer := _extended(graph, FusedLayer(node.inputs[:1]), index):
        return layer
    raise NotImplementedError(f"{op.kind} has neither a kernel nor a place in a layer's formula")


def _by_outputs(graph: Graph, live: Sequence[int]) -> list[list[int]]:
    """The nodes, grouped by the outputs that depend on them. What feeds more outputs comes first."""
    fed = dict.fromkeys(live, 0)  # a bit for each output
    for place, use in enumerate(graph.outputs):
        fed[use.node] |= 1 << place
    for index in reversed(live):
        for source in graph[index].sources:
            fed[source] |= fed[index]
    groups = defaultdict(list)
    for index in live:
        groups[fed[index]].append(index)
    return [groups[outputs] for outputs in sorted(groups, key=int.bit_count, reverse=True)]


def fuse(graph: Graph, by_outputs: bool = False) -> list[Subgraph | int]:
    """Subgraphs, and between them the index of each foreign node, in an order in which they can execute.

    `by_outputs` keeps branches apart, so that a backward pass from one output leaves the others' branches alone.
    """
    live = graph.live()
    uses = Counter([source for index in live for source in graph[index].sources] + [u.node for u in graph.outputs])
    steps: list[Subgraph | int] = []
    layers: dict[int, FusedLayer] = {}  # of the open subgraph, by their outputs

    def close() -> None:
        inside = Counter(image for layer in layers.values() for image in layer.images)
        outputs = tuple(index for index in layers if uses[index] > inside[index])
        if layers:
            steps.append(Subgraph(tuple(layers.values()), tuple(i for i in inside if i not in layers), outputs))
        layers.clear()

    groups = _by_outputs(graph, live) if by_outputs else [live]
    firsts = {group[0] for group in groups if group}
    for index in chain.from_iterable(groups):
        node = graph[index]
        # A foreign node that needs nothing from the open subgraph goes ahead of it, and leaves it in one piece.
        if index in firsts or not layers.keys().isdisjoint(
            node.inputs if isinstance(node.op, Foreign) else node.weights
        ):
            close()
        if isinstance(node.op, Foreign):
            steps.append(index)
        elif node.is_native:
            for source in sorted(node.inputs, reverse=True):
                if source in layers and uses[source] == 1 and (longer := _extended(graph, layers[source], index)):
                    del layers[source]
                    layers[index] = longer
                    break
            else:
                layers[index] = _started(graph, index)
    close()
    return steps
