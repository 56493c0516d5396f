"""Schedules the backward pass from what the forward one saved."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from convolva.engine.forward import Saved, new_image
from convolva.engine.halves import Watch
from convolva.graph.fuse import Fused, FusedLayer
from convolva.graph.nodes import Graph, Node
from convolva.graph.ops.base import Gradient, NormOp
from convolva.kernels.compiler.dtypes import F16
from convolva.kernels.compiler.images import Image
from convolva.kernels.compiler.memory import Address
from convolva.kernels.compiler.program import Schedule
from convolva.kernels.operations import pointwise
from convolva.kernels.operations.batch_norm import Affine
from convolva.kernels.operations.half_range import NoiseGain
from convolva.kernels.operations.pointwise import Formula


@dataclass(frozen=True)
class BackwardPass:
    s: Schedule
    graph: Graph  # whose types are those of the gradients
    differentiable: Set[int]
    gradients: dict[int, Gradient]  # so far. It starts with those of the outputs
    new_gradient: Callable[[int], Address]  # a buffer for a gradient of that weight
    destinations: Mapping[int, Image]  # where the gradients of the inputs are wanted
    watch: Watch
    by_image: bool  # whether each image's gradient has to be exact, and not only their sum
    _gains: dict[int | None, NoiseGain] = field(default_factory=dict)  # through which float16 has come to a gradient

    def schedule(self, layers: Sequence[Saved]) -> None:
        for saved in reversed(layers):
            if saved.layer.output in self.gradients:
                self._layer(saved, self.gradients[saved.layer.output])
        for node, dx in self.destinations.items():
            if gradient := self.gradients.get(node):
                self._test(gradient.image, node)
                if gradient.image != dx:
                    pointwise.apply(self.s, Formula(gradient.image), dx)

    def _test(self, image: Image, node: int | None = None) -> None:
        """A gradient. If it is that of a `node`, the layers that read the node may have amplified an error."""
        self.watch.image(self.s, image, self._gains.get(node), by_image=self.by_image)

    def blank(self, node: int) -> Image:
        return new_image(self.graph[node])

    def accumulator(self, node: int) -> tuple[Image, Image | None]:
        """Where to write a node's gradient, and the gradient so far, which the writer must add in."""
        earlier = self.gradients.get(node)
        dx = earlier.image if earlier and earlier.owned else self.destinations.get(node) or self.blank(node)
        self.gradients[node] = Gradient(dx, owned=True)
        return dx, earlier.image if earlier else None

    def give(self, node: int, image: Image, owned: bool) -> None:
        """Add a finished image to the gradient of a node."""
        if node not in self.differentiable:
            return
        if widens := image.dtype == F16 != self.graph[node].dtype:
            self._test(image)
        if widens or node in self.gradients:
            dx, earlier = self.accumulator(node)
            pointwise.apply(self.s, Formula(image, addend=earlier), dx)
        else:
            self.gradients[node] = Gradient(image, owned)

    def _layer(self, saved: Saved, dy: Gradient) -> None:
        layer, formula = saved.layer, saved.formula
        if not (formula and (layer.norm or layer.activation)):
            self._test(dy.image, layer.output)
        if formula and layer.norm and saved.affine:
            dy = self._norm(layer, layer.norm, formula, saved.affine, self._unpool(saved, dy))
        elif formula:
            if layer.activation:
                # Only an activation whose slope shows in its output is pooled, so the smaller image will do.
                formula = replace(formula, x=saved.pool.output) if saved.pool else formula
                dz = dy.image if dy.owned else self.blank(layer.output)
                dy = Gradient(dz, True, pointwise.gradient_sums(self.s, formula, dy.image, dz))
                self._test(dz, layer.output)
            dy = self._unpool(saved, dy)
            if layer.addend is not None:
                dy = replace(dy, owned=False)
                self.give(layer.addend, dy.image, dy.owned)
        if saved.gain and dy.image.dtype == F16:
            self._gains[layer.inputs[0]] = saved.gain
        if layer.core and saved.core:
            layer.core.op.backward(self.s, saved.core, dy, _OfNode(self, layer.core.node))
        else:
            self.give(layer.inputs[0], dy.image, dy.owned)

    def _unpool(self, saved: Saved, dy: Gradient) -> Gradient:
        """A max pool only moves gradients, so their sums stay what they were."""
        if saved.layer.pool and saved.pool:
            dx = saved.layer.pool.op.maximum_gradient(self.s, saved.pool, dy.image, self.blank(saved.layer.nodes[0]))
            self._test(dx)
            return Gradient(dx, True, dy.sums)
        return dy

    def _norm(self, layer: FusedLayer, norm: Fused[NormOp], formula: Formula, affine: Affine, dy: Gradient) -> Gradient:
        """Back through the activation, the sum and the norm."""
        x, image = formula.x, dy.image
        through = (image if dy.owned else self.blank(layer.output)) if layer.addend in self.differentiable else None
        sums = pointwise.gradient_sums(self.s, formula, image, through, affine.mean)
        self._test(image, layer.output)  # only now, so that the sums can follow the step that wrote it
        slope, offset = norm.op.backward(self.s, x, affine, sums, _OfNode(self, norm.node))
        dx = image if dy.owned and through is None else self.blank(layer.nodes[0])
        if through:
            formula, image = Formula(x, formula.scale, formula.shift), through
        pointwise.input_gradient(self.s, formula, image, slope, offset, dx)
        self._test(dx)
        if through and layer.addend is not None:
            self.give(layer.addend, through, owned=True)
        return Gradient(dx, owned=True)


@dataclass(frozen=True)
class _OfNode:
    """The `Gradients` that one node's operation is given."""

    backward: BackwardPass
    node: Node

    def wants(self, position: int) -> bool:
        return self.node.inputs[position] in self.backward.differentiable

    def of_weight(self, position: int) -> Address | None:
        weight = self.node.weights[position]
        if weight is None or weight not in self.backward.differentiable:
            return None
        return self.backward.new_gradient(weight)

    def of_input(self, position: int) -> tuple[Image, Image | None] | None:
        if not self.wants(position):
            return None
        return self.backward.accumulator(self.node.inputs[position])

    def blank(self, position: int) -> Image:
        return self.backward.blank(self.node.inputs[position])

    def give(self, position: int, image: Image, owned: bool) -> None:
        self.backward.give(self.node.inputs[position], image, owned)
