"""Any resampling that treats rows and columns apart: each channel becomes `down @ x @ across'`, for sparse matrices.

That is bilinear interpolation (two taps along each axis) and every kind of padding (one tap, or none). The gradient of
either is the same product with the matrices transposed, so no two tasks add to one pixel.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convolva.kernels.compiler.dtypes import F32, I64
from convolva.kernels.compiler.emit import Emitter, Pointer, Value
from convolva.kernels.compiler.images import Image, ImageArg, raster, require_shape
from convolva.kernels.compiler.memory import Address, constant
from convolva.kernels.compiler.program import PartitionArg, Schedule
from convolva.kernels.compiler.rounding import ceil_div
from convolva.kernels.compiler.routine import Int32s, Real, routine


@dataclass(frozen=True)
class Taps:
    """Along one axis, output `outputs[k]` takes `weights[k]` times input `inputs[k]`."""

    outputs: np.ndarray
    inputs: np.ndarray
    weights: np.ndarray

    @classmethod
    def linear(cls, positions: np.ndarray, inputs: int) -> Taps:
        """Each output lies at a position among the inputs, or beyond their ends, which it then repeats."""
        fractions, below = np.modf(positions.clip(0, inputs - 1))
        weights = np.stack([1 - fractions, fractions], axis=1)
        outputs, above = np.nonzero(weights)
        return cls(outputs, below[outputs] + above, weights[outputs, above])

    @classmethod
    def copying(cls, sources: np.ndarray) -> Taps:
        """Each output is the input that `sources` names, or nothing where that is negative."""
        outputs = np.flatnonzero(sources >= 0)
        return cls(outputs, sources[outputs], np.ones(len(outputs)))

    @property
    def transposed(self) -> Taps:
        return Taps(self.inputs, self.outputs, self.weights)

    def by_rows(self, inputs: int, outputs: int) -> _SparseRows:
        if self.inputs.max() >= inputs or self.outputs.max() >= outputs:
            raise ValueError("these taps do not fit the images")
        order = np.argsort(self.outputs, kind="stable")
        starts = np.searchsorted(self.outputs[order], np.arange(outputs + 1))
        columns, weights = self.inputs[order].astype(np.int32), self.weights[order].astype(np.float32)
        return _SparseRows(constant(starts.astype(np.int32)), constant(columns), constant(weights))


class _SparseRows(NamedTuple):
    """A matrix in the compressed sparse row format."""

    starts: Address
    columns: Address
    weights: Address


class _SparseRowsArg(NamedTuple):
    starts: Int32s
    columns: Int32s
    weights: Pointer

    def is_empty(self, row: Value) -> Value:
        return self.starts[row].equals(self.starts[row + 1])

    def taps(self, row: Value) -> Iterator[tuple[Value, Value]]:
        for k in row.e.range(self.starts[row].to(I64), self.starts[row + 1].to(I64)):
            yield self.columns[k].to(I64), self.weights[k]


@routine
def blend_taps(
    e: Emitter,
    lanes: int,
    ragged: bool,
    *,
    x: ImageArg,
    y: ImageArg,
    down: _SparseRowsArg,
    across: _SparseRowsArg,
    fill: Real,
    channels: Value,
    pixels: PartitionArg,
) -> None:
    for _, n, row, column in raster(e, *pixels.piece(e.task), y.height, y.width):
        blank = e.select(down.is_empty(row) | across.is_empty(column), fill, 0.0)
        for c in e.strips(channels, ragged, lanes):
            total = e.variable(e.value(blank, F32.times(lanes)))
            for i, vertical in down.taps(row):
                for j, horizontal in across.taps(column):
                    total.value += x.pixel(n, i, j)[c] * (vertical * horizontal)
            y.pixel(n, row, column)[c] = total.value


def resample(s: Schedule, x: Image, y: Image, down: Taps, across: Taps, fill: float = 0.0) -> None:
    """A pixel that has no taps becomes `fill`."""
    require_shape((x.batch, y.height, y.width, x.channels), y)
    # Several registers of channels at once share the cost of the loops over the taps.
    lanes = s.isa.lanes * max(count for count in (1, 2, 4) if s.isa.padded(x.channels) % (count * s.isa.lanes) == 0)
    pixels = s.streaming_partition(y.pixels, ceil_div(x.area, y.area) * x.pixel_bytes)
    s.add(
        blend_taps(lanes, x.channels % lanes != 0),
        pixels.pieces,
        x=x,
        y=y,
        down=down.by_rows(x.height, y.height),
        across=across.by_rows(x.width, y.width),
        fill=fill,
        channels=x.channels,
        pixels=pixels,
    )
