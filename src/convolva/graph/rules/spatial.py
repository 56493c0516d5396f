"""What changes the height and width of each channel by itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from convolva.graph import ops
from convolva.graph.ops.base import NativeOp
from convolva.graph.recorder import Recorder, require
from convolva.graph.rules.table import pair, rule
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
    t: Recorder, x: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **others: Any
) -> Tensor:
    require(mode == "nearest" and x.ndim == 4 and not any(others.values()) and (size is None) != (scale_factor is None))
    if size is None:
        factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * 2
        require(all(factor in (1, 2, 4, 8, 16) for factor in factors))  # others round differently
        size = [n * int(factor) for n, factor in zip(x.shape[2:], factors, strict=True)]
    return _spatial(t, x, ops.Upsample(pair(size)))
