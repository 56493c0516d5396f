"""Schedules the forward pass of fused layers, for inference and training alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from convolva.engine.chains import Chain, find_chains
from convolva.engine.halves import Watch
from convolva.engine.placement import Alias, crossing, find_aliases, group_by_chunk
from convolva.graph.fuse import FusedLayer
from convolva.graph.nodes import Graph, Node
from convolva.graph.ops import Conv
from convolva.graph.ops.base import FusingOp, Operands, WeightTensor
from convolva.host.precision import Precision
from convolva.kernels.compiler.dtypes import F16
from convolva.kernels.compiler.images import Image
from convolva.kernels.compiler.memory import Address
from convolva.kernels.compiler.program import Schedule
from convolva.kernels.operations import half_range, pointwise, strips
from convolva.kernels.operations.batch_norm import Affine
from convolva.kernels.operations.epilogue import Epilogue
from convolva.kernels.operations.half_range import NoiseGain
from convolva.kernels.operations.pointwise import Formula
from convolva.kernels.operations.strips import Stage
from convolva.kernels.operations.weight_cache import CacheGetter, uncached


@dataclass(frozen=True)
class Saved:
    """What a layer ran on, for the backward pass."""

    layer: FusedLayer
    core: Operands | None = None
    formula: Formula | None = None  # what came between the core and the pool
    affine: Affine | None = None  # of a norm that was not folded into the core
    pool: Operands | None = None
    gain: NoiseGain | None = None  # if it read float16


def new_image(node: Node, batch: int = 0) -> Image:
    """A buffer for a node's value, or for `batch` of its images."""
    n, channels, height, width = node.image
    return Image.new(batch or n, height, width, channels, node.dtype)


@dataclass(frozen=True)
class ForwardPass:
    graph: Graph
    precision: Precision
    weights: Mapping[int, WeightTensor]
    images: dict[int, Image]  # of the whole batch. It starts with the inputs and outputs
    cached: Callable[[FusedLayer], CacheGetter | None]
    differentiable: Set[int]  # nodes that will have a gradient
    watch: Watch

    def schedule(self, s: Schedule, layers: Sequence[FusedLayer]) -> list[Saved]:
        """Returns what the layers that take the whole batch at once have saved. In training that is all of them."""
        aliases = find_aliases(self.graph, layers, self.images.keys())
        groups = group_by_chunk(self.graph, layers, s) if self._only_infers(layers) else [(0, list(layers))]
        for node in crossing(groups, aliases) - self.images.keys():
            self.images[node] = new_image(self.graph[node])
        batch = self.graph[layers[0].output].shape[0]
        for thread in range(s.threads):
            start, stop = (batch * i // s.threads for i in (thread, thread + 1))
            for size, group in groups:
                for first in range(start, stop, size) if size else ():
                    self._group(s.apart(thread), group, aliases, range(first, min(first + size, stop)))
        return [saved for size, group in groups if not size for saved in self._group(s, group, aliases, None)]

    def _only_infers(self, layers: Sequence[FusedLayer]) -> bool:
        """Whether nothing is kept for later, and no pixel waits for the rest of the batch."""
        return not self.differentiable and all(self.cached(x) and not x.uses_batch_statistics for x in layers)

    def _group(
        self, s: Schedule, layers: Sequence[FusedLayer], aliases: Mapping[int, Alias], chunk: range | None
    ) -> list[Saved]:
        local: dict[int, Image] = {}

        def image(node: int) -> Image:
            if alias := aliases.get(node):
                return image(alias.host).some_channels(alias.first, self.graph[node].shape[1])
            if node in self.images:
                return self.images[node].some_images(chunk.start, len(chunk)) if chunk else self.images[node]
            if node not in local:
                local[node] = new_image(self.graph[node], len(chunk or ()))
            return local[node]

        chains: Iterable[Chain] = (Chain([layer], "") for layer in layers)
        if self._only_infers(layers):
            batch = len(chunk) if chunk else self.graph[layers[0].output].shape[0]
            chains = find_chains(self.graph, layers, {*self.images, *aliases}, s, batch)
        saved = []
        for chain in chains:
            *others, last = chain.layers
            saved.append(self._chain(s, chain, image) if others else self._layer(s, last, image))
            self.watch.image(s, image(last.output), saved[-1].gain, last.output)
        return saved

    def _chain(self, s: Schedule, chain: Chain, image: Callable[[int], Image]) -> Saved:
        x, *gate = map(image, chain.layers[0].inputs)
        layers = chain.layers[len(gate) :]
        first, *others = stages = [self._stage(s, layer, image) for layer in layers]
        if gate:
            replace(first.convolution, gate=gate[0]).forward(s, x, first.output, first.epilogue)
        elif (middle := chain.letters.find("D")) >= 0:
            before, after = stages[:middle], stages[middle + 1 :]
            strips.around_stencil(s, x, before[0] if before else None, stages[middle], after[0] if after else None)
        else:
            strips.pair(s, x, first, *others)
        return Saved(layers[-1], gain=self._gain(s, layers[0], x, first.convolution.gain))

    def _stage(self, s: Schedule, layer: FusedLayer, image: Callable[[int], Image]) -> Stage:
        assert layer.core and isinstance(layer.core.op, Conv)
        op, node = layer.core.op, layer.core.node
        core = self._operands(layer, node, [image(layer.inputs[0])], image(layer.output))
        gain, bias = self._folded(s, layer, op, core)
        addend = None if layer.addend is None else image(layer.addend)
        return Stage(op.convolution(core, gain), Epilogue(bias, addend, layer.activation), core.output)

    def _gain(self, s: Schedule, layer: FusedLayer, x: Image, scale: Address | None) -> NoiseGain | None:
        """Of a layer's filters and the `scale` of its norm, if its input `x` is in float16."""
        if x.dtype != F16:
            return None
        weights, length, filters = None, 1, self.graph[layer.output].image[1]
        if layer.core and (node := layer.core.node.weights[0]) is not None:
            weights, length = self.weights[node].data, math.prod(self.graph[node].shape) // filters

        def derive(s: Schedule, values: Address) -> None:
            half_range.measure_gain(s, weights, length, scale, NoiseGain(values, filters))

        return NoiseGain((self.cached(layer) or uncached)(s, "noise gain", filters, derive), filters)

    def _operands(self, layer: FusedLayer, node: Node, inputs: Sequence[Image], output: Image) -> Operands:
        weights = [None if weight is None else self.weights[weight] for weight in node.weights]
        return Operands(inputs, weights, output, self.precision, self.cached(layer))

    def _layer(self, s: Schedule, layer: FusedLayer, image: Callable[[int], Image]) -> Saved:
        inputs, output = [image(node) for node in layer.inputs], image(layer.output)
        addend = None if layer.addend is None else image(layer.addend)
        if layer.core is None:
            return self._pointwise(s, layer, inputs[0], addend, output, inputs[0])
        op, node = layer.core.op, layer.core.node
        y = new_image(self.graph[layer.nodes[0]], output.batch) if layer.pool else output
        core = self._operands(layer, node, inputs, y)
        if isinstance(op, FusingOp):
            return self._fused(s, layer, op, core, addend, output)
        op.forward(s, core)
        return Saved(layer, core)

    def _fused(
        self, s: Schedule, layer: FusedLayer, op: FusingOp, core: Operands, addend: Image | None, output: Image
    ) -> Saved:
        """With as much of the layer in the core's epilogue as may be. The core's output is the pool's input."""
        y, trains = core.output, layer.output in self.differentiable
        if layer.uses_batch_statistics or (trains and (layer.norm or not layer.activation.slope_shows_in_output)):
            z = y.blank(self.graph[layer.nodes[0]].dtype)  # for the statistics, or for the backward pass
            op.forward(s, core := replace(core, output=z))
            saved = replace(self._pointwise(s, layer, z, addend, y, core.inputs[0]), core=core)
            self.watch.image(s, z, by_image=not layer.uses_batch_statistics)
        else:
            scale, bias = self._folded(s, layer, op, core)
            gain = self._gain(s, layer, core.inputs[0], scale)
            if layer.pool and not trains and op.can_pool(s, core):
                epilogue = Epilogue(bias, activation=layer.activation, pools=True)
                op.forward_fused(s, replace(core, output=output), scale, epilogue)
                return Saved(layer, gain=gain)
            op.forward_fused(s, core, scale, Epilogue(bias, addend, layer.activation))
            saved = Saved(layer, core, Formula(y, activation=layer.activation), gain=gain)
        if layer.pool is None:
            return saved
        self.watch.image(s, y)
        layer.pool.op.forward(s, pool := self._operands(layer, layer.pool.node, [y], output))
        return replace(saved, pool=pool)

    def _folded(
        self, s: Schedule, layer: FusedLayer, op: FusingOp, core: Operands
    ) -> tuple[Address | None, Address | None]:
        """The gain of each filter and the bias, with the layer's norm in them."""
        affine = self._affine(s, layer, core.output, core.output, offset=op.bias(core))
        return (affine.scale, affine.shift) if affine else (None, op.bias(core))

    def _affine(self, s: Schedule, layer: FusedLayer, x: Image, y: Image, offset: Address | None) -> Affine | None:
        if layer.norm is None:
            return None
        return layer.norm.op.forward(s, self._operands(layer, layer.norm.node, [x], y), offset)

    def _pointwise(
        self, s: Schedule, layer: FusedLayer, x: Image, addend: Image | None, y: Image, source: Image
    ) -> Saved:
        """The layer's norm, sum and activation, in a pass of their own. Its core has made `x` of `source`."""
        scale = shift = None
        if affine := self._affine(s, layer, x, y, offset=None):
            scale, shift = affine.scale, affine.shift
            self.watch.norm(s, x, affine)
        pointwise.apply(s, formula := Formula(x, scale, shift, addend=addend, activation=layer.activation), y)
        if addend and layer.activation.slope_shows_in_output and layer.output not in self.images:
            formula = replace(formula, addend=None, result=y)  # which the next layer keeps anyway
        gain = self._gain(s, layer, source, scale) if layer.core or affine else None
        return Saved(layer, formula=formula, affine=affine, gain=gain)
