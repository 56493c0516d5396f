"""Layer norm over the channels of each pixel, and its gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from convolva.kernels.compiler.dtypes import F32
from convolva.kernels.compiler.emit import Emitter, Floats, Pointer, Strip, Value, four_totals
from convolva.kernels.compiler.images import Image, Matrix, require_shape
from convolva.kernels.compiler.memory import Address
from convolva.kernels.compiler.program import PartitionArg, Schedule
from convolva.kernels.compiler.routine import Real, routine
from convolva.kernels.operations.pointwise import Sums, SumsArg
from convolva.kernels.operations.reduction import reduce_parts

_TOGETHER = 4  # pixels, which hide the latency of each other's sums


def _means(channels: Value, count: int, term: Callable[[int, Strip], Value]) -> Value:
    """In lane `i`, the mean of `term(i, c)` over the channels, for `count` pixels."""
    e = channels.e
    sums = [e.variable(e.zeros()) for _ in range(count)]
    for c in e.strips(channels):
        for i, total in enumerate(sums):
            total.value += term(i, c)
    return four_totals([total.value for total in sums] * (_TOGETHER // count)) * (1.0 / channels.to(F32))


class _Standardised:
    """Some pixels, each less its mean and over its deviation."""

    def __init__(self, pixels: Sequence[Floats], channels: Value, eps: Value) -> None:
        self._pixels = pixels
        self._mean = _means(channels, len(pixels), lambda i, c: pixels[i][c])
        self.inverse = 1.0 / (_means(channels, len(pixels), self._square) + eps).sqrt()

    def _centred(self, i: int, c: Strip) -> Value:
        return self._pixels[i][c] - self._mean.lane(i)

    def _square(self, i: int, c: Strip) -> Value:
        centred = self._centred(i, c)
        return centred * (centred if c.mask is None else centred.e.select(c.mask, centred, 0.0))

    def __call__(self, i: int, c: Strip) -> Value:
        return self._centred(i, c) * self.inverse.lane(i)


@routine
def normalise_pixels(
    e: Emitter,
    *,
    x: Matrix,
    weight: Pointer,
    bias: Pointer,
    y: Matrix,
    eps: Real,
    channels: Value,
    pixels: PartitionArg,
) -> None:
    first, count = pixels.piece(e.task)
    for some in e.unrolled(count, _TOGETHER, 1):
        z, targets = _Standardised([x.row(first + i) for i in some], channels, eps), [y.row(first + i) for i in some]
        for c in e.strips(channels):
            factor, shift = weight[c], bias[c]
            for image in (x, y):
                image.prefetch_beyond(first + some[0], len(some), c)
            for i, target in enumerate(targets):
                target[c] = z(i, c) * factor + shift


def layer_norm(s: Schedule, x: Image, weight: Address, bias: Address, eps: float, y: Image) -> None:
    require_shape(x.shape, y)
    pixels = s.streaming_partition(x.pixels, x.pixel_bytes)
    s.add(
        normalise_pixels(),
        pixels.pieces,
        x=x,
        weight=weight.require(x.channels),
        bias=bias.require(x.channels),
        y=y,
        eps=eps,
        channels=x.channels,
        pixels=pixels,
    )


@routine
def differentiate_pixels(
    e: Emitter, *, x: Matrix, weight: Pointer, dy: Matrix, dx: Matrix, sums: SumsArg, eps: Real, channels: Value
) -> None:
    """With z standardised and g = dy * weight: dx = (g - mean(g) - z * mean(g * z)) / deviation."""
    (first, count), (plain, products) = sums.rows.piece(e.task), sums.cleared(channels)
    for some in e.unrolled(count, _TOGETHER, 1):
        sources, given, targets = ([image.row(first + i) for i in some] for image in (x, dy, dx))
        z = _Standardised(sources, channels, eps)

        def g(i: int, c: Strip, given: list[Floats] = given) -> Value:
            return given[i][c] * weight[c]

        def along(i: int, c: Strip, z: _Standardised = z) -> Value:
            return g(i, c) * z(i, c)

        offset, slope = (_means(channels, len(some), term) for term in (g, along))
        for c in e.strips(channels):
            a, b = plain[c], products[c]
            for image in (x, dy):
                image.prefetch_beyond(first + some[0], len(some), c)
            for i, target in enumerate(targets):
                gradient, standard = given[i][c], z(i, c)
                a, b = a + gradient, b + gradient * standard
                target[c] = (g(i, c) - offset.lane(i) - standard * slope.lane(i)) * z.inverse.lane(i)
            plain[c], products[c] = a, b


def gradients(
    s: Schedule, x: Image, weight: Address, eps: float, dy: Image, dx: Image, dw: Address | None, db: Address | None
) -> None:
    """`dx` may be `dy`. The statistics are taken again, which costs little once the pixels are in the cache."""
    require_shape(x.shape, dy, dx)
    sums, weight = Sums.over(s, x), weight.require(x.channels)
    s.add(
        differentiate_pixels(),
        sums.rows.pieces,
        x=x,
        weight=weight,
        dy=dy,
        dx=dx,
        sums=sums,
        eps=eps,
        channels=x.channels,
    )
    for parts, target in ((sums.second, dw), (sums.first, db)):
        if target:
            reduce_parts(s, parts, sums.rows.pieces, 1, np.arange(x.channels), target)
