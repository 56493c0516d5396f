"""A convolution of any kind: picks the method by a cost rule, so that results repeat, and schedules it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace

from convolva.host.precision import Precision
from convolva.kernels.compiler.images import Image, Window, require_shape
from convolva.kernels.compiler.memory import Address
from convolva.kernels.compiler.program import Schedule
from convolva.kernels.operations import depthwise, direct, weight_gradient, winograd
from convolva.kernels.operations.epilogue import Epilogue
from convolva.kernels.operations.weight_cache import CacheGetter, Derivation, uncached
from convolva.kernels.products import weights
from convolva.kernels.products.blocking import has_few_rows
from convolva.kernels.products.microkernels import microkernels
from convolva.kernels.products.microkernels.base import Microkernel
from convolva.kernels.products.packing import WORD
from convolva.kernels.products.toom_cook import Tiling
from convolva.kernels.products.weights import Filters, PackedWeights, WeightLayout

_TILINGS = Tiling(2, 3), Tiling(4, 3), Tiling(2, 5)


@dataclass(frozen=True)
class Method:
    micro: Microkernel
    tiling: Tiling | None = None  # Winograd's


def choose(
    s: Schedule, y: Image, filters: Filters, window: Window, precision: Precision, repacks: bool, may_tile: bool = True
) -> Method:
    """The cheapest way to make `y`, or to sum over it for a weight gradient."""
    isa, costs, inputs, outputs = s.isa, s.isa.costs, filters.inputs, s.isa.padded(filters.outputs)

    def cost(method: Method) -> float:
        micro, tiling = method.micro, method.tiling
        if tiling:
            down, across = tiling.grid(y.height, y.width)
            rows, terms = y.batch * down * across, inputs * tiling.planes
            moving = costs.transform * tiling.planes * (isa.padded(inputs) + outputs)
            packed, lines = tiling.planes * isa.padded(inputs), tiling.planes
        else:
            rows, terms, lines = y.pixels, inputs * window.taps, 1
            moving, packed = costs.im2col * terms * (window != Window()), terms
        moving += micro.packing_cost * (packed + lines * (outputs + 4 * isa.lanes))
        words = terms * outputs / micro.terms_per_word
        reading = costs.pack_weight if repacks else costs.read_weight if words * WORD.itemsize > isa.l2_bytes else 0
        return rows * (terms * micro.cost(outputs) + moving) + words * reading

    regular = may_tile and not s.direct and window.stride == window.dilation == (1, 1)
    tilings = [tiling for tiling in _TILINGS if regular and window.size == (tiling.taps, tiling.taps)]
    return min(
        (Method(micro, tiling) for micro in microkernels(isa, precision) for tiling in (None, *tilings)), key=cost
    )


@dataclass(frozen=True)
class Convolution:
    """With `cached`, packed weights outlive the run. Without it they are packed just before each use."""

    filters: Filters
    window: Window
    precision: Precision
    gain: Address | None = None  # for each filter
    cached: CacheGetter | None = None
    gate: Image | None = None  # a factor for each channel of each input image. Only forward, and only for 1x1 filters

    @property
    def is_depthwise(self) -> bool:
        return self._is_stencil(lanes=1)

    def _is_stencil(self, lanes: int) -> bool:
        return depthwise.is_stencil(self.filters.groups, self.filters.inputs, self.filters.outputs, self.window, lanes)

    def method(self, s: Schedule, y: Image) -> Method:
        return choose(s, y, self.filters, self.window, self.precision, repacks=self.cached is None)

    def can_pool(self, s: Schedule, y: Image) -> bool:
        return not self._is_stencil(s.isa.lanes) and self.method(s, y).tiling is not None

    def output_shape(self, x: Image) -> tuple[int, int, int, int]:
        if x.channels != self.filters.groups * self.filters.inputs or self.filters.size != self.window.size:
            raise ValueError(f"filters of shape {self.filters.shape} do not fit {x.shape} and {self.window}")
        return x.batch, *self.window.output(x.height, x.width), self.filters.groups * self.filters.outputs

    def _derived(self, s: Schedule, name: Hashable, size: int, derive: Derivation) -> Address:
        return (self.cached or uncached)(s, (name, self.filters.shape, self.filters.data.offset), size, derive)

    def taps(self, s: Schedule) -> Address:
        size = self.window.taps * self.filters.groups * self.filters.inputs**2
        return self._derived(s, "taps", size, lambda s, at: depthwise.pack(s, self.filters, at, self.gain))

    def packed(self, s: Schedule, layout: WeightLayout) -> PackedWeights:
        plan = PackedWeights.plan(self.filters, layout)

        def pack(s: Schedule, at: Address) -> None:
            weights.pack(s, self.filters, plan.at(at), self.gain)

        return plan.at(self._derived(s, layout, plan.size, pack))

    def packed_for_product(self, s: Schedule, y: Image) -> PackedWeights:
        """For a routine that has no tiles."""
        method = choose(s, y, self.filters, self.window, self.precision, repacks=self.cached is None, may_tile=False)
        return self.packed(s, WeightLayout("yxi", "o", method.micro))

    def _as_dense(self, x: Image) -> tuple[Image, Window]:
        """A window that covers the whole of a contiguous image has nothing to gather."""
        if self.window == Window((x.height, x.width), self.window.stride) and x.pitch == self.filters.inputs:
            return Image(x.data, x.batch, 1, 1, x.area * x.channels, x.area * x.channels), Window()
        return x, self.window

    def forward(self, s: Schedule, x: Image, y: Image, epilogue: Epilogue = Epilogue()) -> None:  # noqa: B008
        batch, height, width, channels = shape = self.output_shape(x)
        require_shape((batch, height // 2, width // 2, channels) if epilogue.pools else shape, y, epilogue.addend)
        this = self
        if self.cached and not epilogue.pools:
            window, rows, columns = self.window.touching(x.height, x.width)
            this = replace(self, filters=self.filters.cropped(rows, columns), window=window)
        if self._is_stencil(s.isa.lanes):
            return depthwise.convolve(s, x, this.taps(s), y, this.window, self.filters.inputs, epilogue)
        method = this.method(s, Image.new(*shape))
        this = this._evenly_shared(s, batch * height * width, method.micro.panel)
        if method.tiling:
            packed = this.packed(s, WeightLayout("i", "o", method.micro, method.tiling))
            return winograd.forward(s, x, packed, y, this.window, method.tiling, epilogue)
        packed, (x, window) = this.packed(s, WeightLayout("yxi", "o", method.micro)), this._as_dense(x)
        return direct.forward(s, x, packed, y, window, epilogue, self.gate)

    def _evenly_shared(self, s: Schedule, pixels: int, panel: int) -> Convolution:
        """On few pixels, threads share out the filters. If whole panels would not be fair, each gets its own."""
        filters = self.filters
        share, rest = divmod(filters.outputs, s.threads)
        fair = not rest and share % s.isa.lanes == 0 and share % panel != 0 and share > panel // 2
        few = has_few_rows(pixels, filters.inputs * self.window.taps, filters.outputs)
        if s.threads > 1 and filters.groups == 1 and few and fair:
            return replace(self, filters=filters.in_parts(s.threads))
        return self

    def data_gradient(self, s: Schedule, dy: Image, dx: Image, addend: Image | None = None) -> None:
        """dx = the gradient of the input + addend, which may be `dx` itself."""
        require_shape(self.output_shape(dx), dy)
        require_shape(dx.shape, addend)
        epilogue = Epilogue(addend=addend)
        if self.window.stride == (1, 1) and (self.is_depthwise or 2 * dy.area > dx.area):
            backward = replace(self, filters=self.filters.reversed(), window=self.window.reversed())
            return backward.forward(s, dy, dx, epilogue)
        if self.is_depthwise:
            return depthwise.convolve(s, dy, self.taps(s), dx, self.window, 1, epilogue, transposed=True)
        micro = choose(s, dy, self.filters, self.window, self.precision, repacks=True, may_tile=False).micro
        direct.transposed(s, dy, self.packed(s, WeightLayout("o", "yxi", micro)), dx, addend, self.window)

    def weight_gradient(self, s: Schedule, x: Image, dy: Image, target: Address) -> None:
        """Write the gradient of the filters at `target`, laid out as they are."""
        require_shape(self.output_shape(x), dy)
        dw = replace(self.filters, data=target)
        if self.is_depthwise:
            return depthwise.weight_gradient(s, x, dy, dw, self.window)
        method = self.method(s, dy)
        x, window = (x, self.window) if method.tiling else self._as_dense(x)
        weight_gradient.weight_gradient(s, x, dy, dw, window, method.micro, method.tiling)
