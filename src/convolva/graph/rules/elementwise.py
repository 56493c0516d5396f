"""Activations, sums and products."""

from __future__ import annotations

from operator import methodcaller

from torch import Tensor

from convolva.graph import ops
from convolva.graph.recorder import Recorder, require
from convolva.graph.rules.norms import channelwise
from convolva.graph.rules.table import number, rule
from convolva.kernels.operations.activations import Activation


def _activate(t: Recorder, x: Tensor, activation: Activation, inplace: bool = False) -> Tensor:
    y = t.add(ops.Activate(activation), [t.image(x, t.view(x))], view=t.view(x))
    return t.overwrite(x, y) if inplace else y


for _name in ("relu", "relu6", "sigmoid", "tanh", "silu", "hardswish", "hardsigmoid"):
    rule(_name, f"{_name}_")(lambda t, x, inplace=False, *, name=_name: _activate(t, x, Activation(name), inplace))


@rule("leaky_relu", "leaky_relu_")
def _leaky_relu(t: Recorder, x: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return _activate(t, x, Activation("leaky_relu", number(negative_slope)), inplace)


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


@rule("mul", "mul_")
def _multiply(t: Recorder, x: Tensor, other: Tensor) -> Tensor:
    require(isinstance(x, Tensor) and isinstance(other, Tensor))
    x, other = sorted((x, other), key=lambda tensor: (-tensor.numel(), t.is_held(tensor)))
    view = t.view(x)
    source = t.image(x, view)
    n, channels, _, _ = t.shape(source)
    gates = {"nchw": ((n, channels, 1, 1), (n, 1, 1, 1)), "flat": ((n, channels),), "nhwc": ()}[view]
    if other.shape in gates and not t.is_held(other):
        if other.shape[1] != channels:  # a factor for each image, as in stochastic depth
            other = t.foreign_step("expand", methodcaller("expand", -1, channels, 1, 1), [other], (n, channels, 1, 1))
        require(t.shape(gate := t.image(other, view)) == (n, channels, 1, 1))  # and not a flattened map
        return t.add(ops.Gate(), [source, gate], view=view)
    trailing = (channels, 1, 1) if view == "nchw" else (channels,)
    require(other.shape[-len(trailing) :] == trailing and other.ndim <= x.ndim)
    return channelwise(t, x, ops.Scale(), [other], view)
