"""What changes the height and width of each channel by itself."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from convolva.graph import ops
from convolva.graph.ops.base import NativeOp
from convolva.graph.recorder import Recorder, require
from convolva.graph.rules.table import number, pair, rule
from convolva.kernels.compiler.images import Window


def _spatial(t: Recorder, x: Tensor, op: NativeOp) -> Tensor:
    return t.add(op, [t.image(x, "nchw")])


def _pool_window(size: Any, stride: Any, padding: Any) -> Window:
    window = Window(pair(size), pair(stride or size), before=pair(padding), after=pair(padding))
    require(min(window.stride) > 0 and all(0 <= 2 * p <= n for p, n in zip(window.before, window.size, strict=True)))
    return window


@rule("max_pool2d")
def _max_pool(
    t: Recorder,
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    require(pair(dilation) == (1, 1) and not return_indices)
    return _spatial(t, x, ops.Pool(True, _pool_window(kernel_size, stride, padding), ceil_mode))


@rule("avg_pool2d")
def _average_pool(
    t: Recorder,
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    require(divisor_override is None)
    return _spatial(t, x, ops.Pool(False, _pool_window(kernel_size, stride, padding), ceil_mode, count_include_pad))


@rule("adaptive_avg_pool2d")
def _adaptive_average_pool(t: Recorder, x: Tensor, output_size: Any) -> Tensor:
    if pair(output_size) == x.shape[2:]:
        return t.copy(x)
    return _spatial(t, x, ops.AdaptivePool(maximum=False, size=pair(output_size)))


@rule("adaptive_max_pool2d")
def _adaptive_max_pool(t: Recorder, x: Tensor, output_size: Any, return_indices: bool = False) -> Tensor:
    require(not return_indices)
    return _spatial(t, x, ops.AdaptivePool(maximum=True, size=pair(output_size)))


@rule("mean")
def _mean(t: Recorder, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    require(isinstance(dim, Sequence) and sorted(axis % 4 for axis in dim) == [2, 3])
    y = _spatial(t, x, ops.AdaptivePool(maximum=False, size=(1, 1)))
    return y if keepdim else t.alias(y, y.shape[:2], "flat")


@rule("interpolate")
def _interpolate(
    t: Recorder,
    x: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    require(x.ndim == 4 and not antialias and (size is None) != (scale_factor is None))
    factors = None
    if size is None:
        given = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * 2
        require(len(given) == 2 and all(0 < number(factor) < math.inf for factor in given))
        size = [int(n * factor) for n, factor in zip(x.shape[2:], given, strict=True)]
        factors = None if recompute_scale_factor else (number(given[0]), number(given[1]))
    if mode == "bilinear":
        op = ops.Bilinear(pair(size), bool(align_corners), factors)
        return t.copy(x) if op.size == x.shape[2:] else _spatial(t, x, op)
    require(mode == "nearest" and {*(factors or ())} <= {1, 2, 4, 8, 16})  # others round differently
    return _spatial(t, x, ops.Upsample(pair(size)))


@rule("pad")
def _pad(t: Recorder, x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    require(len(pad) == 4 or (len(pad) == 2 and mode == "constant"))
    (left, right), (top, bottom), fill = pair(pad[:2]), pair(pad[2:] or 0), number(value or 0)
    _, _, height, width = t.shape(t.image(x, "nchw"))
    for length, sides in ((height, (top, bottom)), (width, (left, right))):
        if mode == "constant":
            require(length + sum(min(side, 0) for side in sides) > 0 and not math.isnan(fill))
        else:
            most = {"reflect": length - 1, "circular": length, "replicate": math.inf}.get(mode, -1)
            require(not fill and min(sides) >= 0 and max(sides) <= most)
    return _spatial(t, x, ops.Pad((top, left), (bottom, right), mode, fill)) if any(pad) else t.copy(x)
