"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from convolva.graph import ops
from convolva.graph.nodes import View
from convolva.graph.ops.base import NativeOp
from convolva.graph.patches import original
from convolva.graph.recorder import Recorder, require
from convolva.graph.rules.table import RULES, number, rule


def channelwise(t: Recorder, x: Tensor, op: NativeOp, weights: Sequence[Tensor | None], view: View) -> Tensor:
    source = t.image(x, view)
    shape = t.shape(source)
    require(view != "flat" or shape[2:] == (1, 1))
    return t.add(op, [source], [t.vector(weight, shape[1]) for weight in weights], view)


def _batch_norm(
    t: Recorder,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    require(t.view(x) != "nhwc" and (running_mean is None) == (running_var is None))
    require(x.numel() > x.shape[1] if training else running_mean is not None)
    require(not training or all(s is None or t.is_held(s) for s in (running_mean, running_var)))
    op = ops.BatchNorm(number(eps), number(momentum) if training else 0.0, training)
    return channelwise(t, x, op, (weight, bias, running_mean, running_var), t.view(x))


if _function := original(functional, "batch_norm"):  # torch.batch_norm takes its arguments in another order
    RULES[_function] = _batch_norm


@rule("layer_norm")
def _layer_norm(
    t: Recorder,
    x: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    require(t.view(x) != "nchw" and tuple(normalized_shape) == x.shape[-1:])
    require(weight is not None and bias is not None)
    return channelwise(t, x, ops.LayerNorm(number(eps)), (weight, bias), t.view(x))
