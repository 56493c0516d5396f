"""The arithmetic of a network: each layer's output, parameters, multiply-adds and receptive field."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from convolva.graph.nodes import Foreign, Graph, Input, Node, Weight
from convolva.graph.ops import native
from convolva.graph.ops.base import Footprint
from convolva.kernels.compiler.rounding import ceil_div


@dataclass(frozen=True)
class LayerCost:
    name: str
    kind: str
    output: tuple[int, ...]  # for one image
    parameters: int  # that no earlier layer has used
    macs: int  # for one image
    receptive_field: tuple[int, int]


@dataclass(frozen=True)
class _Field:
    """Along one axis: the input pixels that one unit sees, and the distance between neighbouring units."""

    size: Fraction = Fraction(1)
    jump: Fraction = Fraction(1)
    whole: bool = False  # every unit sees the whole input already, as after squeeze-and-excitation

    def through(self, footprint: Footprint) -> _Field:
        size = self.size if self.whole else self.size + (footprint.reach - 1) * self.jump
        return _Field(size, self.jump * footprint.stride / footprint.upsampling, self.whole or footprint.whole)


def _kind_and_macs(graph: Graph, node: Node) -> tuple[str, int]:
    if isinstance(node.op, Foreign):
        return node.op.name, node.op.macs // graph[0].shape[0]
    op = native(node.op)
    return op.kind, op.macs(graph[node.inputs[0]].image, node.image)


def _field(graph: Graph, node: Node, axis: int, fields: dict[int, tuple[_Field, ...]]) -> _Field:
    seen = [(graph[i], fields[i][axis]) for i in node.inputs if i in fields]
    source, first = max(seen, key=lambda pair: math.prod(pair[0].shape[2:]))  # a gate's map, not its factors
    widest = _Field(max(field.size for _, field in seen), first.jump, any(field.whole for _, field in seen))
    if not isinstance(node.op, Foreign):
        return widest.through(native(node.op).footprint(axis, source.image[2 + axis], node.image[2 + axis]))
    if "attention" in node.op.name:
        return replace(widest, size=max(widest.size, Fraction(graph[0].image[2 + axis])), whole=True)
    if len(source.shape) != 4 or len(node.shape) not in (2, 4):
        return widest
    return widest.through(_foreign_footprint(node.op, axis, source.image[2 + axis], node.image[2 + axis]))


def _foreign_footprint(op: Foreign, axis: int, inputs: int, outputs: int) -> Footprint:
    """Of an operation that PyTorch runs. One that is not known to slide or resample is judged by its shapes."""
    positional, keywords = op.arguments

    def argument(position: int, name: str, default: Any) -> Any:
        value = (positional[position] if position < len(positional) else keywords.get(name)) or default
        return value[-2:][axis % len(value)] if isinstance(value, tuple | list) else value

    match op.name:
        case "conv2d":
            return Footprint((argument(1, "weight", 1) - 1) * argument(5, "dilation", 1) + 1, argument(3, "stride", 1))
        case "max_pool2d" | "max_pool2d_with_indices" | "avg_pool2d":
            size, dilation = argument(1, "kernel_size", 1), argument(4, "dilation", 1) if "max" in op.name else 1
            return Footprint((size - 1) * dilation + 1, argument(2, "stride", size))
        case "interpolate":
            reaches = {"bilinear": 2, "bicubic": 4, "area": ceil_div(inputs, outputs)}
            return Footprint(reaches.get(argument(3, "mode", ""), 1), inputs, outputs)
        case "pixel_shuffle" | "pixel_unshuffle":
            return Footprint(ceil_div(inputs, outputs), inputs, outputs)
    return Footprint.adaptive(inputs, outputs) if outputs == 1 < inputs else Footprint()


def costs(graph: Graph) -> list[LayerCost]:
    """A row for each operation on the input. Where branches meet, the receptive field is the widest one's."""
    fields: dict[int, tuple[_Field, ...]] = {}
    uncounted: dict[int, set[int]] = {}  # the parameters that each weight, or tensor made from weights, stands for
    counted: set[int] = set()
    rows = []
    for index in graph.live():
        node = graph[index]
        parameters = set().union(*(uncounted.get(i, set()) for i in node.sources))
        if isinstance(node.op, Input):
            fields[index] = _Field(), _Field()
        elif isinstance(node.op, Weight):
            uncounted[index] = {index} if node.op.trainable else set()
        elif not any(i in fields for i in node.inputs):
            uncounted[index] = parameters
        else:
            down, across = fields[index] = tuple(_field(graph, node, axis, fields) for axis in (0, 1))
            size = sum(math.prod(graph[i].shape) for i in parameters - counted)
            counted |= parameters
            field, (kind, macs) = (math.ceil(down.size), math.ceil(across.size)), _kind_and_macs(graph, node)
            output = node.image[1:] if len(node.shape) == 2 else node.shape[1:]
            rows.append(LayerCost(node.name, kind, output, size, macs, field))
    return rows
