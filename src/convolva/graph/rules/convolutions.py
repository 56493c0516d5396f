"""Convolutions and dense layers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor

from convolva.graph import ops
from convolva.graph.nodes import Input
from convolva.graph.recorder import Recorder, require
from convolva.graph.rules.table import pair, rule
from convolva.kernels.compiler.images import Window


def _may_keep(t: Recorder, node: int) -> bool:
    """For the backward pass, where PyTorch would keep a copy. The owner of an input is then free to overwrite it."""
    return not (t.differentiable and isinstance(t.nodes[node].op, Input))


@rule("conv2d")
def _conv(
    t: Recorder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    source, channels = t.image(x, "nchw"), x.shape[1]
    require(weight.ndim == 4 and weight.shape[1] * groups == channels and weight.shape[0] % groups == 0)
    window = Window(pair(weight.shape[2:]), pair(stride), pair(dilation))
    require(min(*window.stride, *window.dilation) > 0)
    if padding == "same" and window.stride == (1, 1):
        (tall, wide) = window.reach
        window = replace(window, before=((tall - 1) // 2, (wide - 1) // 2), after=(tall // 2, wide // 2))
    elif padding != "valid":
        require(not isinstance(padding, str) and min(pair(padding)) >= 0)
        window = replace(window, before=pair(padding), after=pair(padding))
    if isinstance(pad := t.nodes[source].op, ops.Pad) and pad.adds_zeros and _may_keep(t, t.nodes[source].inputs[0]):
        before, after = (
            (a[0] + b[0], a[1] + b[1]) for a, b in ((window.before, pad.before), (window.after, pad.after))
        )
        (source,), window = t.nodes[source].inputs, replace(window, before=before, after=after)
    weights = t.weight(weight), t.vector(bias, len(weight))
    return t.add(ops.Conv(len(weight), window, groups), [source], weights)


@rule("conv_transpose2d")
def _conv_transpose(
    t: Recorder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    source, before, extra = t.image(x, "nchw"), pair(padding), pair(output_padding)
    require(weight.ndim == 4 and len(weight) == x.shape[1] and groups > 0 and len(weight) % groups == 0)
    after = before[0] - extra[0], before[1] - extra[1]
    window = Window(pair(weight.shape[2:]), pair(stride), pair(dilation), before, after)
    require(min(*window.stride, *window.dilation) > 0 and min(*before, *extra) >= 0)
    require(all(extra[axis] < max(window.stride[axis], window.dilation[axis]) for axis in (0, 1)))
    channels = weight.shape[1] * groups
    return t.add(ops.ConvTranspose(channels, window, groups), [source], (t.weight(weight), t.vector(bias, channels)))


@rule("linear")
def _linear(t: Recorder, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    view = t.view(x)
    require(view in ("flat", "nhwc") and weight.ndim == 2 and weight.shape[1] == x.shape[-1])
    if t.differentiable and view == "flat" and weight.numel() > 1 << 21 and len(x) <= 64:
        return _linear_transposed(t, x, weight, bias)
    source = t.image(x, view)
    _, _, height, width = t.shape(source)
    window = Window((height, width) if view == "flat" else (1, 1))
    weights = t.weight(weight), t.vector(bias, len(weight))
    return t.add(ops.Conv(len(weight), window, dense=True), [source], weights, view)


def _linear_transposed(t: Recorder, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """(weight @ x')'. Training packs the filters at every step, so let those be the few rows and not the matrix."""
    require(weight.dtype == x.dtype)
    rows, filters = (t.foreign_step("contiguous", Tensor.contiguous, [each], each.shape) for each in (weight, x))
    y = t.add(ops.Conv(len(x), Window(), dense=True), [t.image(rows, "flat")], (t.weight(filters), None), "flat")
    return t.foreign_step("transpose", _transposed_plus, [y] if bias is None else [y, bias], (len(x), len(weight)))


def _transposed_plus(y: Tensor, bias: Tensor | None = None) -> Tensor:
    return y.T.contiguous() if bias is None else y.T.contiguous() + bias
