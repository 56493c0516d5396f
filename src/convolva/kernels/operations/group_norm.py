"""Group norm with the activation that follows it, and their gradients.

As in batch norm, one pass takes sums for each channel, those come to `x * scale + shift`, and a second pass applies
that. Here each image has a scale and a shift of its own, so no piece of the pixels spans two images.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from convolva.kernels.compiler.dtypes import F32, F64
from convolva.kernels.compiler.emit import Emitter, Pointer, Strip, Value
from convolva.kernels.compiler.images import Image, Matrix, require_shape
from convolva.kernels.compiler.memory import Address, new_buffer
from convolva.kernels.compiler.program import Partition, Schedule
from convolva.kernels.compiler.rounding import ceil_div
from convolva.kernels.compiler.routine import Real, routine
from convolva.kernels.operations.activations import Activation
from convolva.kernels.operations.pointwise import Sums, SumsArg
from convolva.kernels.operations.reduction import reduce_parts


class _Terms(NamedTuple):
    """For each channel of one image."""

    scale: Pointer
    shift: Pointer
    mean: Pointer
    inverse_deviation: Pointer


@dataclass(frozen=True)
class Groups:
    """The input of a norm, and what its forward pass leaves for the backward one."""

    x: Image
    channels: int
    size: int  # of a group
    area: int
    pieces: int  # of an image
    terms: Address

    def new_sums(self) -> Sums:
        rows = Partition(self.x.pixels, self.x.batch * self.pieces, 1)
        return Sums(new_buffer(rows.pieces * self.channels), new_buffer(rows.pieces * self.channels), rows)


class _GroupsArg(NamedTuple):
    """`Groups` in a routine."""

    x: Matrix
    channels: Value
    size: Value
    area: Value
    pieces: Value
    terms: Pointer

    def terms_of(self, image: Value) -> _Terms:
        count = len(_Terms._fields)
        return _Terms(*(self.terms + (image * count + i) * self.channels for i in range(count)))

    def pivot(self, image: Value, c: Strip) -> Value:
        """Moments about one of the image's pixels do not cancel, however far from zero the mean is."""
        return self.x.row(image * self.area + self.area * 3 // 7)[c]  # off the border, where half way would be on it

    def normalised(self, terms: _Terms, row: Value, c: Strip) -> Value:
        return self.x.row(row)[c] * terms.scale[c] + terms.shift[c]

    def rows(self, piece: Value) -> Iterator[Value]:
        return piece.e.range(*(ceil_div(self.area * i, self.pieces) for i in (piece, piece + 1)))

    def strips(self, first: Value) -> Iterator[Strip]:
        """Of the group that starts at this channel."""
        e, stop = first.e, first + self.size
        return (e.strip(start, stop) for start in e.range(first, stop, e.lanes))

    def means(
        self, sums: SumsArg, first: Value, of: Callable[[Strip, Value, Value], tuple[Value, Value]]
    ) -> tuple[Value, Value]:
        """Over a group of this task's image, in float64: the means of what `of` makes of each channel's mean sums."""
        e = first.e
        totals = [e.variable(e.zeros(F64)) for _ in range(2)]
        for c in self.strips(first):
            assert c.mask is not None
            pair = [e.variable(e.zeros(F64)) for _ in range(2)]
            for piece in e.range(e.task * self.pieces, (e.task + 1) * self.pieces):
                for total, rows in zip(pair, (sums.first, sums.second), strict=True):
                    total.value += (rows + piece * self.channels)[c].to(F64)
            for total, term in zip(totals, of(c, *(each.value / self.area.to(F64) for each in pair)), strict=True):
                total.value += e.select(c.mask, term, 0.0)
        a, b = (total.value.reduce() / self.size.to(F64) for total in totals)
        return a, b


@routine
def sum_image_moments(e: Emitter, *, groups: _GroupsArg, sums: SumsArg) -> None:
    image = e.task // groups.pieces
    sums.add_up(groups.channels, lambda row, c: (deviation := groups.x.row(row)[c] - groups.pivot(image, c), deviation))


@routine
def use_group_moments(
    e: Emitter, *, groups: _GroupsArg, sums: SumsArg, weight: Pointer, bias: Pointer, eps: Real
) -> None:
    """A task is an image."""
    terms = groups.terms_of(e.task)

    def about_zero(c: Strip, first: Value, second: Value) -> tuple[Value, Value]:
        pivot = groups.pivot(e.task, c).to(F64)
        return pivot + first, second + (pivot + first * 2.0) * pivot

    for first in e.range(0, groups.channels, groups.size):
        mean, square = groups.means(sums, first, about_zero)
        inverse = 1.0 / (e.max(square - mean * mean, 0.0) + eps.to(F64)).sqrt()
        for c in groups.strips(first):
            scale = weight[c].to(F64) * inverse
            for pointer, value in zip(terms, (scale, bias[c].to(F64) - mean * scale, mean, inverse), strict=True):
                pointer[c] = value.to(F32)


@routine
def normalise_groups(e: Emitter, activation: Activation, *, groups: _GroupsArg, y: Matrix) -> None:
    terms = groups.terms_of(e.task // groups.pieces)
    for row in groups.rows(e.task):
        for c in e.strips(groups.channels):
            y.row(row)[c] = activation(groups.normalised(terms, row, c))


def forward(
    s: Schedule, x: Image, count: int, weight: Address, bias: Address, eps: float, activation: Activation, y: Image
) -> Groups:
    """y = activation(norm(x)), with the channels in `count` groups."""
    require_shape(x.shape, y)
    pieces = min(ceil_div(Sums.over(s, x).rows.pieces, x.batch), x.area)
    terms = new_buffer(x.batch * len(_Terms._fields) * x.channels)
    groups = Groups(x, x.channels, x.channels // count, x.area, pieces, terms)
    sums, weight, bias = groups.new_sums(), weight.require(x.channels), bias.require(x.channels)
    s.add(sum_image_moments(), sums.rows.pieces, backwards=True, groups=groups, sums=sums)
    s.add(use_group_moments(), x.batch, groups=groups, sums=sums, weight=weight, bias=bias, eps=eps)
    s.add(normalise_groups(activation), sums.rows.pieces, groups=groups, y=y)
    return groups


@routine
def sum_image_gradients(e: Emitter, activation: Activation, *, groups: _GroupsArg, dy: Matrix, sums: SumsArg) -> None:
    """Of g, the gradient in front of the activation, and of g * (x - mean)."""
    terms = groups.terms_of(e.task // groups.pieces)

    def both(row: Value, c: Strip) -> tuple[Value, Value]:
        g = dy.row(row)[c] * activation.slope(groups.normalised(terms, row, c))
        return g, groups.x.row(row)[c] - terms.mean[c]

    sums.add_up(groups.channels, both)


class _FromSums(NamedTuple):
    """Each has a value for every channel of every image."""

    weight: Pointer  # that image's share of its gradient
    bias: Pointer
    slope: Pointer  # what flows through the statistics: dx = g * scale + x * slope + offset
    offset: Pointer

    def of_image(self, image: Value, channels: Value) -> _FromSums:
        return _FromSums(*(rows + image * channels for rows in self))


@routine
def use_group_gradients(e: Emitter, *, groups: _GroupsArg, sums: SumsArg, out: _FromSums) -> None:
    """A task is an image."""
    terms, out, area = groups.terms_of(e.task), out.of_image(e.task, groups.channels), groups.area.to(F32)

    def scaled(c: Strip, plain: Value, centred: Value) -> tuple[Value, Value]:
        out.weight[c], out.bias[c] = centred.to(F32) * terms.inverse_deviation[c] * area, plain.to(F32) * area
        return plain * terms.scale[c].to(F64), centred * terms.scale[c].to(F64)

    for first in e.range(0, groups.channels, groups.size):
        plain, centred = (mean.to(F32) for mean in groups.means(sums, first, scaled))
        slope = -centred * terms.inverse_deviation[first] * terms.inverse_deviation[first]
        for c in groups.strips(first):
            out.slope[c], out.offset[c] = slope, -plain - terms.mean[first] * slope


@routine
def differentiate_groups(
    e: Emitter, activation: Activation, *, groups: _GroupsArg, dy: Matrix, found: _FromSums, dx: Matrix
) -> None:
    image = e.task // groups.pieces
    terms, found = groups.terms_of(image), found.of_image(image, groups.channels)
    for row in groups.rows(e.task):
        for c in e.strips(groups.channels):
            g = dy.row(row)[c] * activation.slope(groups.normalised(terms, row, c))
            dx.row(row)[c] = g * terms.scale[c] + (groups.x.row(row)[c] * found.slope[c] + found.offset[c])


def backward(
    s: Schedule, groups: Groups, activation: Activation, dy: Image, dx: Image, dw: Address | None, db: Address | None
) -> None:
    """`dx` may be `dy`."""
    x, sums = groups.x, groups.new_sums()
    require_shape(x.shape, dy, dx)
    found = SimpleNamespace(**{name: new_buffer(x.batch * x.channels) for name in _FromSums._fields})
    s.add(sum_image_gradients(activation), sums.rows.pieces, backwards=True, groups=groups, dy=dy, sums=sums)
    s.add(use_group_gradients(), x.batch, groups=groups, sums=sums, out=found)
    s.add(differentiate_groups(activation), sums.rows.pieces, groups=groups, dy=dy, found=found, dx=dx)
    for shares, target in ((found.weight, dw), (found.bias, db)):
        if target:
            reduce_parts(s, shares, x.batch, 1, np.arange(x.channels), target)
