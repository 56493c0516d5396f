"""Convolutions and dense layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from convolva.graph import ops
from convolva.graph.nodes import Foreign
from convolva.graph.recorder import Recorder, require
from convolva.graph.rules.table import pair, rule
from convolva.graph.torch_internals import aten
from convolva.kernels.compiler.images import Window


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
    made_by = t.nodes[source].op
    if isinstance(made_by, Foreign) and isinstance(made_by.call, _ZeroPad) and window.before == window.after == (0, 0):
        source, (left, right, top, bottom) = made_by.uses[0].node, made_by.call.sides
        window = replace(window, before=(top, left), after=(bottom, right))
    weights = t.weight(weight), t.vector(bias, len(weight))
    return t.add(ops.Conv(len(weight), window, groups), [source], weights)


@dataclass(frozen=True)
class _ZeroPad:
    sides: tuple[int, ...]

    def __call__(self, x: Tensor) -> Tensor:
        return aten.constant_pad_nd(x, self.sides)


@rule("pad", moves_only=True)
def _pad(t: Recorder, x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Left to PyTorch, unless only convolutions use the result: they take the padding as their own."""
    require(mode == "constant" and not value and len(pad) == 4 and min(pad) >= 0)
    n, channels, height, width = t.shape(t.image(x, "nchw"))
    return t.foreign_step("pad", _ZeroPad(tuple(pad)), [x], (n, channels, height + sum(pad[2:]), width + sum(pad[:2])))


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
