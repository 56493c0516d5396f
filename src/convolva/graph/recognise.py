"""Which calls into PyTorch are operations that we have kernels for.

Each rule takes a recorder and the call's own arguments, and returns the tensor that stands for the result. It
raises `Unmatched` for anything unusual, an invalid call included, and the call is then PyTorch's to make.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import methodcaller
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from convolva.graph import ops
from convolva.graph.nodes import Foreign, View
from convolva.graph.ops.base import NativeOp
from convolva.graph.patches import intact_test, original
from convolva.graph.recorder import Recorder, Unmatched, require
from convolva.graph.torch_internals import aten
from convolva.kernels.compiler.images import Pair, Window
from convolva.kernels.compiler.rounding import ceil_div
from convolva.kernels.operations.activations import Activation

Rule = Callable[..., Tensor]
RULES: dict[Any, Rule] = {}
MOVES_ONLY: set[Any] = set()  # the functions that compute nothing, and are worth recording only between kernels


def has_rule(function: Any) -> bool:
    """Not while anything that it calls in turn is patched, since no kernel would run the patch."""
    return function in RULES and (function not in _INTACT or _INTACT[function]())


def recognise(t: Recorder, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Record a call by its rule, and return what stands for its result. Without a rule that matches, raise."""
    require(has_rule(function))
    try:
        return RULES[function](t, *args, **kwargs)
    except (TypeError, AttributeError, IndexError, ZeroDivisionError) as error:  # arguments that the rule does not know
        raise Unmatched from error


def _functions(names: str) -> list[Any]:
    """Every function and method of these names."""
    found = (original(owner, name) for name in names.split() for owner in (torch, functional, Tensor))
    return [function for function in found if function]


def rule(names: str, in_place: str = "", moves_only: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        def overwriting(t: Recorder, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return t.overwrite(x, function(t, x, *args, **kwargs))

        RULES.update(dict.fromkeys(_functions(names), function) | dict.fromkeys(_functions(in_place), overwriting))
        MOVES_ONLY.update(_functions(names) if moves_only else ())
        return function

    return register


def _number(value: object) -> float:
    if not isinstance(value, int | float):
        raise Unmatched
    return float(value)


def _pair(value: int | Sequence[int]) -> Pair:
    values = [value] if isinstance(value, int) else list(value)
    require(len(values) in (1, 2) and all(isinstance(v, int) for v in values))
    return values[0], values[-1]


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
    window = Window(_pair(weight.shape[2:]), _pair(stride), _pair(dilation))
    require(min(*window.stride, *window.dilation) > 0)
    if padding == "same" and window.stride == (1, 1):
        (tall, wide) = window.reach
        window = replace(window, before=((tall - 1) // 2, (wide - 1) // 2), after=(tall // 2, wide // 2))
    elif padding != "valid":
        require(not isinstance(padding, str) and min(_pair(padding)) >= 0)
        window = replace(window, before=_pair(padding), after=_pair(padding))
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


def _channelwise(t: Recorder, x: Tensor, op: NativeOp, weights: Sequence[Tensor | None], view: View) -> Tensor:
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
    op = ops.BatchNorm(_number(eps), _number(momentum) if training else 0.0, training)
    return _channelwise(t, x, op, (weight, bias, running_mean, running_var), t.view(x))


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
    return _channelwise(t, x, ops.LayerNorm(_number(eps)), (weight, bias), t.view(x))


def _activate(t: Recorder, x: Tensor, activation: Activation, inplace: bool = False) -> Tensor:
    y = t.add(ops.Activate(activation), [t.image(x, t.view(x))], view=t.view(x))
    return t.overwrite(x, y) if inplace else y


for _name in ("relu", "relu6", "sigmoid", "tanh", "silu", "hardswish", "hardsigmoid"):
    rule(_name, f"{_name}_")(lambda t, x, inplace=False, *, name=_name: _activate(t, x, Activation(name), inplace))


@rule("leaky_relu", "leaky_relu_")
def _leaky_relu(t: Recorder, x: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return _activate(t, x, Activation("leaky_relu", _number(negative_slope)), inplace)


@rule("hardtanh", "hardtanh_")
def _hardtanh(t: Recorder, x: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    require((min_val, max_val) == (0, 6))
    return _activate(t, x, Activation("relu6"), inplace)


@rule("gelu")
def _gelu(t: Recorder, x: Tensor, approximate: str = "none") -> Tensor:
    require(approximate == "none")
    return _activate(t, x, Activation("gelu"))


@rule("add", "add_")
def _add(t: Recorder, x: Tensor, other: Tensor) -> Tensor:
    view = t.view(x)
    a, b = t.image(x, view), t.image(other, view)
    require(t.shape(a) == t.shape(b))
    return t.add(ops.Add(), [a, b], view=view)


@rule("mul")
def _multiply(t: Recorder, x: Tensor, other: Tensor) -> Tensor:
    require(isinstance(x, Tensor) and isinstance(other, Tensor))
    x, other = sorted((x, other), key=lambda tensor: (-tensor.numel(), t.is_held(tensor)))
    view = t.view(x)
    source = t.image(x, view)
    n, channels, _, _ = t.shape(source)
    if view == "nchw" and other.shape in ((n, channels, 1, 1), (n, 1, 1, 1)) and not t.is_held(other):
        if other.shape[1] != channels:  # a factor for each image, as in stochastic depth
            other = t.foreign_step("expand", methodcaller("expand", -1, channels, 1, 1), [other], (n, channels, 1, 1))
        return t.add(ops.Gate(), [source, t.image(other, view)])
    trailing = (channels, 1, 1) if view == "nchw" else (channels,)
    require(other.shape[-len(trailing) :] == trailing and other.ndim <= x.ndim)
    return _channelwise(t, x, ops.Scale(), [other], view)


def _spatial(t: Recorder, x: Tensor, op: NativeOp) -> Tensor:
    return t.add(op, [t.image(x, "nchw")])


def _pool_window(size: Any, stride: Any, padding: Any) -> Window:
    window = Window(_pair(size), _pair(stride or size), before=_pair(padding), after=_pair(padding))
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
    require(_pair(dilation) == (1, 1) and not return_indices)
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
    if _pair(output_size) == x.shape[2:]:
        return t.copy(x)
    return _spatial(t, x, ops.AdaptivePool(maximum=False, size=_pair(output_size)))


@rule("adaptive_max_pool2d")
def _adaptive_max_pool(t: Recorder, x: Tensor, output_size: Any, return_indices: bool = False) -> Tensor:
    require(not return_indices)
    return _spatial(t, x, ops.AdaptivePool(maximum=True, size=_pair(output_size)))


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
    return _spatial(t, x, ops.Upsample(_pair(size)))


@rule("cat concat")
def _concatenate(t: Recorder, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    require(len(tensors) and (view := t.view(tensors[0])) != "nhwc" and dim % tensors[0].ndim == 1)
    sources = [t.image(x, view) for x in tensors]
    shapes = [t.shape(source) for source in sources]
    n, _, height, width = shapes[0]
    require({(s[0], *s[2:]) for s in shapes} == {(n, height, width) if view == "nchw" else (n, 1, 1)})
    return t.add(ops.Concat(), sources, view=view)


def _channels(t: Recorder, x: Tensor, first: int, count: int) -> Tensor:
    return t.add(ops.ChannelSlice(first, count), [t.image(x, "nchw")], alias_of=x)


@rule("split", moves_only=True)
def _split(t: Recorder, x: Tensor, split_size: Any, dim: int = 0) -> Any:
    require(x.ndim == 4 and dim in (1, -3))
    channels = x.shape[1]
    if isinstance(split_size, int):
        require(split_size > 0)
        split_size = [min(split_size, channels - first) for first in range(0, channels, split_size)]
    require(sum(split_size) == channels)
    return tuple(_channels(t, x, sum(split_size[:i]), count) for i, count in enumerate(split_size))


@rule("chunk", moves_only=True)
def _chunk(t: Recorder, x: Tensor, chunks: int, dim: int = 0) -> Any:
    require(x.ndim == 4 and chunks > 0)
    return _split(t, x, ceil_div(x.shape[1], chunks), dim)


@rule("__getitem__", moves_only=True)
def _index(t: Recorder, x: Tensor, index: Any) -> Tensor:
    require(x.ndim == 4 and isinstance(index, tuple) and 2 <= len(index) <= 4)
    batch, channels, *rest = index
    require(all(part is ... or (isinstance(part, slice) and part == slice(None)) for part in rest))
    require(isinstance(batch, slice) and batch == slice(None) and isinstance(channels, slice))
    first, stop, step = channels.indices(x.shape[1])
    require(step == 1)
    return _channels(t, x, first, stop - first)


@rule("view reshape", moves_only=True)
def _reshape(t: Recorder, x: Tensor, *shape: Any) -> Tensor:
    wanted = list(shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape)
    require(wanted and all(isinstance(n, int) and n for n in wanted) and wanted.count(-1) < 2)
    final = tuple(x.numel() // -math.prod(wanted) if n == -1 else n for n in wanted)
    require(math.prod(final) == x.numel())
    if t.is_held(x):
        require(x.numel() in x.shape and not t.differentiable)  # with gradients, autograd has to see the view
        return t.alias(x, final, None)
    require(t.view(x) != "nhwc")
    n, channels, height, width = t.shape(t.image(x, t.view(x)))
    require(final in ((n, channels, height, width), (n, channels * height * width)))
    return t.alias(x, final, "nchw" if len(final) == 4 else "flat")


@rule("flatten", moves_only=True)
def _flatten(t: Recorder, x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    require(x.ndim > 1 and start_dim == 1 and end_dim in (-1, x.ndim - 1))
    return _reshape(t, x, len(x), -1)


@rule("permute", moves_only=True)
def _permute(t: Recorder, x: Tensor, *dims: Any) -> Tensor:
    order = tuple(dims[0] if len(dims) == 1 and isinstance(dims[0], Sequence) else dims)
    require((t.view(x), order) in (("nchw", (0, 2, 3, 1)), ("nhwc", (0, 3, 1, 2))))
    return t.alias(x, tuple(x.shape[axis] for axis in order), "nhwc" if order[1] == 2 else "nchw")


@rule("dropout dropout2d", moves_only=True)
def _dropout(t: Recorder, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    require(not training or p == 0)
    return x


@rule("contiguous", moves_only=True)
def _contiguous(t: Recorder, x: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
    return x if x.is_contiguous(memory_format=memory_format) else t.copy(x)


@rule("float", moves_only=True)
def _float(t: Recorder, x: Tensor) -> Tensor:
    require(x.dtype == torch.float32)
    return x


@rule("to", moves_only=True)
def _to(t: Recorder, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    require(all(not isinstance(a, Tensor) and a in (x.dtype, torch.device("cpu")) for a in (*args, *kwargs.values())))
    return x


_INTACT = {function: intact_test(function) for function in RULES if isinstance(function, FunctionType)}
