"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from convolva.graph import ops
from convolva.graph.nodes import View
from convolva.graph.ops.base import NativeOp
from convolva.graph.recorder import Recorder, require
from convolva.graph.rules.table import number, rule


def channelwise(t: Recorder, x: Tensor, op: NativeOp, weights: Sequence[Tensor | None], view: View) -> Tensor:
    source = t.image(x, view)
    shape = t.shape(source)
    require(view != "flat" or shape[2:] == (1, 1))
    return t.add(op, [source], [t.vector(weight, shape[1]) for weight in weights], view)


@rule("batch_norm", owners=[functional])  # torch.batch_norm takes its arguments in another order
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


@rule("group_norm")
def _group_norm(
    t: Recorder, x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    require(t.view(x) != "nhwc" and isinstance(num_groups, int) and num_groups > 0 and x.shape[1] % num_groups == 0)
    return channelwise(t, x, ops.GroupNorm(num_groups, number(eps)), (weight, bias), t.view(x))


@rule("instance_norm", owners=[functional])
def _instance_norm(
    t: Recorder,
    x: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    require(use_input_stats and running_mean is None and running_var is None and x.shape[2:].numel() > 1)
    return _group_norm(t, x, x.shape[1], weight, bias, eps)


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
