"""Schedules the forward pass of fused layers, for inference and training alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby

from convolva.graph import nodes
from convolva.graph.fuse import Layer
from convolva.graph.nodes import Graph, Node
from convolva.kernels import batch_norm, pointwise, pooling
from convolva.kernels.batch_norm import Affine
from convolva.kernels.convolution import Convolution, Keeper, Precision
from convolva.kernels.direct import CACHE_WORDS, Epilogue
from convolva.kernels.images import Image
from convolva.kernels.layer_norm import layer_norm
from convolva.kernels.memory import Address, room, zeros
from convolva.kernels.pointwise import Formula
from convolva.kernels.pooling import Ranges
from convolva.kernels.program import Schedule, ceil_div
from convolva.kernels.weights import Filters

_AMORTISING_PIXELS = 784  # with this many on each thread, reading a layer's weights costs little beside using them
_FEWEST_PIXELS = 96  # with fewer, threads do better to share out the weights


@dataclass(frozen=True)
class Stored:
    """A tensor of weights."""

    data: Address
    strides: tuple[int, ...]


@dataclass
class Record:
    """What a layer did, for the backward pass."""

    layer: Layer
    inputs: list[Image]
    output: Image
    result: Image  # the core's, or the input if there is no core
    formula: Formula | None = None  # what came after the core
    affine: Affine | None = None
    convolution: Convolution | None = None
    pooled: Image | None = None  # what the layer's max pool was applied to


def ranges(node: Node, x: Image) -> tuple[Ranges, Ranges]:
    """Down and across, for a pooling or upsampling node."""

    def along(axis: int, inputs: int) -> Ranges:
        outputs = node.shape[2 + axis]
        if not isinstance(node.op, nodes.Pool):
            return Ranges.nearest(inputs, outputs)
        if (window := node.op.window) is None:
            return Ranges.adaptive(inputs, outputs)
        size, stride, padding = window.size[axis], window.stride[axis], window.before[axis]
        return Ranges.sliding(inputs, outputs, size, stride, padding, node.op.counts_padding)

    return along(0, x.height), along(1, x.width)


def uses_batch_statistics(layer: Layer) -> bool:
    return layer.norm is not None and isinstance(layer.norm.op, nodes.BatchNorm) and layer.norm.op.of_batch


@dataclass
class Forward:
    s: Schedule
    graph: Graph
    precision: Precision
    weights: dict[int, Stored]
    images: dict[int, Image]  # of the whole batch. It starts with the inputs and outputs
    keeper: Callable[[Layer], Keeper | None]
    differentiable: set[int]  # nodes that will have a gradient
    records: list[Record] = field(default_factory=list)

    def run(self, layers: Sequence[Layer]) -> None:
        homes = self._homes(layers)
        groups = [
            (size, [layer for _, layer in group]) for size, group in groupby(self._chunks(layers), lambda c: c[0])
        ]

        def root(node: int) -> int:
            return root(homes[node][0]) if node in homes else node

        spans = Counter(
            n for _, group in groups for n in {root(i) for layer in group for i in (*layer.images, layer.output)}
        )
        for node in (node for node, count in spans.items() if count > 1 and node not in self.images):
            self.images[node] = self._new(node)
        team, batch = self.s, self.graph[layers[0].output].shape[0]
        for thread in range(team.threads):
            self.s, start, stop = team.apart(thread), *(batch * i // team.threads for i in (thread, thread + 1))
            for size, group in groups:
                for first in range(start, stop, size) if size else ():
                    self._group(group, (first, min(size, stop - first)), homes)
        self.s = team
        for group in (group for size, group in groups if not size):
            self._group(group, None, homes)

    def _group(self, layers: Sequence[Layer], part: tuple[int, int] | None, homes: dict[int, tuple[int, int]]) -> None:
        local: dict[int, Image] = {}
        for layer in layers:
            self._layer(layer, lambda node: self._image(node, part, homes, local))

    def _new(self, node: int, batch: int = 0) -> Image:
        n, channels, height, width = self.graph[node].image
        return Image.new(batch or n, height, width, channels)

    def _image(
        self, node: int, part: tuple[int, int] | None, homes: dict[int, tuple[int, int]], local: dict[int, Image]
    ) -> Image:
        if node in homes:
            whole, first = homes[node]
            return self._image(whole, part, homes, local).some_channels(first, self.graph[node].shape[1])
        if node in self.images:
            return self.images[node].some_images(*part) if part else self.images[node]
        if node not in local:
            local[node] = self._new(node, part[1] if part else 0)
        return local[node]

    def _homes(self, layers: Sequence[Layer]) -> dict[int, tuple[int, int]]:
        """Nodes that are some channels of another, and their first channel there. These cost no copying.

        A layer writes straight into the concatenation that it feeds, a slice stays where it is, and so does a
        concatenation of what lies side by side already, as each one in a DenseNet block does.
        """
        ops = [(layer, layer.core.op) for layer in layers if layer.core]
        homes = {
            layer.output: (layer.inputs[0], op.first)
            for layer, op in ops
            if isinstance(op, nodes.Slice) and layer.output not in self.images
        }
        for layer in (layer for layer, op in reversed(ops) if isinstance(op, nodes.Concat)):
            firsts = list(accumulate((self.graph[node].image[1] for node in layer.inputs), initial=0))
            whole, start = homes.get(layer.inputs[0], (None, 0))
            in_place = all(
                homes.get(node) == (whole, start + at) for node, at in zip(layer.inputs, firsts, strict=False)
            )
            if whole is not None and in_place and layer.output not in self.images.keys() | homes:
                homes[layer.output] = whole, start
            for node, first in zip(layer.inputs, firsts, strict=False):
                if node not in self.images:
                    homes.setdefault(node, (layer.output, first))
        return homes

    def _chunks(self, layers: Sequence[Layer]) -> list[tuple[int, Layer]]:
        """How many images a thread takes through each layer at a time, or 0 where the team shares the whole batch.

        Early layers have large maps and small weights. Each thread takes its own images through all of them, a few
        at a time, while their maps are in its cache. Late layers are the other way round, and wait for more images.
        """
        batches = {self.graph[layer.output].shape[0] for layer in layers}
        if (
            self.differentiable
            or len(batches) > 1
            or any(uses_batch_statistics(x) or not self.keeper(x) for x in layers)
        ):
            return [(0, layer) for layer in layers]
        chunks, area, floats, share = [], 1, 1, ceil_div(min(batches), self.s.threads)
        even = share * self.s.threads <= 1.1 * min(batches)
        for layer in reversed(layers):
            _, channels, height, width = (layer.core or self.graph[layer.output]).image
            area, floats = max(area, height * width), max(floats, channels * height * width)
            wanted = max(ceil_div(_AMORTISING_PIXELS, area), CACHE_WORDS // floats)
            alone = even and share * area >= _FEWEST_PIXELS
            chunks.append((min(1 << (wanted - 1).bit_length(), share) if alone else 0, layer))
        return chunks[::-1]

    def _addresses(self, node: Node) -> list[Address | None]:
        return [None if weight is None else self.weights[weight].data for weight in node.weights]

    def _layer(self, layer: Layer, image: Callable[[int], Image]) -> None:
        inputs, output = [image(node) for node in layer.inputs], image(layer.output)
        addend = None if layer.addend is None else image(layer.addend)
        record = Record(layer, inputs, output, inputs[0])
        self.records.append(record)
        core = layer.core
        if core is None:
            self._finish(record, addend, output)
        elif isinstance(core.op, nodes.Conv):
            self._convolve(record, core, core.op, addend)
        elif isinstance(core.op, nodes.Concat):
            for x, stop in zip(inputs, accumulate(x.channels for x in inputs), strict=True):
                self._copy(x, output.some_channels(stop - x.channels, x.channels))
        elif isinstance(core.op, nodes.Slice):
            self._copy(inputs[0].some_channels(core.op.first, output.channels), output)
        elif isinstance(core.op, nodes.Gate):
            pointwise.apply(self.s, Formula(inputs[0], gate=inputs[1]), output)
        elif isinstance(core.op, nodes.LayerNorm):
            weight, bias = (self.weights[index].data for index in layer.weights)
            layer_norm(self.s, inputs[0], weight, bias, core.op.eps, output)
        else:
            maximum = isinstance(core.op, nodes.Pool) and core.op.maximum
            pooling.pool(self.s, inputs[0], output, *ranges(core, inputs[0]), maximum)

    def _affine(self, layer: Layer, x: Image, offset: Address | None = None) -> Affine | None:
        """What the layer's norm does to `x + offset`."""
        if layer.norm is None:
            return None
        op, tensors = layer.norm.op, self._addresses(layer.norm)
        if isinstance(op, nodes.BatchNorm):
            weight, bias, mean, variance = tensors
            norm = batch_norm.Norm(weight, bias, mean, variance, op.eps, op.momentum)
        else:  # a scale is a norm whose mean is 0 and whose variance comes to 1
            norm = batch_norm.Norm(tensors[0], None, blank := zeros(x.channels), blank, 1.0, 0.0)

        def make(s: Schedule, data: Address) -> None:
            if uses_batch_statistics(layer):
                batch_norm.from_batch(s, norm, x, Affine.at(data, x.channels))
            else:
                batch_norm.from_running(s, norm, x.channels, Affine.at(data, x.channels), offset)

        if not uses_batch_statistics(layer) and (keeper := self.keeper(layer)):
            return Affine.at(keeper("affine", 4 * x.channels, make), x.channels)
        make(self.s, data := room(4 * x.channels))
        return Affine.at(data, x.channels)

    def _finish(self, record: Record, addend: Image | None, y: Image) -> None:
        affine = record.affine = self._affine(record.layer, record.result)
        scale, shift = (affine.scale, affine.shift) if affine else (None, None)
        record.formula = Formula(record.result, scale, shift, addend=addend, activation=record.layer.activation)
        pointwise.apply(self.s, record.formula, y)

    def _copy(self, x: Image, y: Image) -> None:
        if x != y:
            pointwise.apply(self.s, Formula(x), y)

    def _convolve(self, record: Record, core: Node, op: nodes.Conv, addend: Image | None) -> None:
        layer, (x,), bias = record.layer, record.inputs, self._addresses(core)[1]
        stored, (height, width) = self.weights[layer.weights[0]], op.window.size
        row, column, *_ = strides = stored.strides
        strides = (row, height * width * column, width * column, column) if op.dense else strides
        filters = Filters.of(stored.data, (core.shape[1], x.channels // op.groups, height, width), strides, op.groups)
        convolution = record.convolution = Convolution(filters, op.window, self.precision, keeper=self.keeper(layer))
        trains = layer.output in self.differentiable
        y = Image.new(*convolution.output_shape(x)) if layer.pool else record.output

        if uses_batch_statistics(layer) or (trains and (layer.norm or not layer.activation.slope_shows_in_output)):
            record.result = y.blank()
            convolution.forward(self.s, x, record.result, Epilogue(bias))
            self._finish(record, addend, y)
        else:
            if affine := self._affine(layer, y, bias):
                convolution, bias = replace(convolution, gain=affine.scale), affine.shift
            if layer.pool and not trains and convolution.can_pool(self.s, y):
                convolution.forward(self.s, x, record.output, Epilogue(bias, None, layer.activation, pools=True))
                return
            convolution.forward(self.s, x, y, Epilogue(bias, addend, layer.activation))
            record.result, record.formula = y, Formula(y, activation=layer.activation)
        if layer.pool:
            record.pooled = y
            pooling.pool(self.s, y, record.output, *ranges(layer.pool, y), maximum=True)
