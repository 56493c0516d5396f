"""Activation functions and their slopes, on vectors. Every one keeps a NaN."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from convolva.kernels.compiler.dtypes import F32, I32, ROUNDER
from convolva.kernels.compiler.emit import Value


@dataclass(frozen=True)
class Activation:
    name: str = "identity"
    leak: float = 0.0  # of leaky_relu

    def __bool__(self) -> bool:
        return self.name != "identity"

    def __call__(self, x: Value) -> Value:
        return _FUNCTIONS[self.name][0](x, self.leak)

    def slope(self, x: Value) -> Value:
        return _FUNCTIONS[self.name][1](x, self.leak)

    @property
    def slope_shows_in_output(self) -> bool:
        """Whether `slope(f(x)) == slope(x)`, so that training need not keep `x`."""
        return self.name in ("identity", "relu", "relu6", "leaky_relu") and self.leak >= 0


IDENTITY = Activation()


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]


def _clamp(x: Value, low: float, high: float) -> Value:
    return x.e.min(x.e.max(x, low), high)


def _between(x: Value, low: float, high: float, inside: Value | float) -> Value:
    return x.e.select((x > low) & (x < high), inside, 0.0)


# A minimax fit of 2^r within a half of 0, to 1e-7 of its value.
_POWER = 1, 0.693146978, 0.240222421, 0.0555073374, 0.00967151277, 0.00132647273
_BIASED = ROUNDER + 127  # adding this leaves the exponent of a power of two in the low bits


def _sigmoid(x: Value) -> Value:
    """exp(-x) is 2^n 2^r, with r within a half of 0."""
    x, factor = _clamp(x, -88.0, 87.0), -math.log2(math.e)
    rounded = x * factor + _BIASED
    power = _polynomial(x * factor + (_BIASED - rounded), _POWER)
    return 1.0 / (power * (rounded.view(I32) << 23).view(F32) + 1.0)


def _sigmoid_slope(x: Value) -> Value:
    """The sigmoid's slope, from the side on which 1 - sigmoid does not cancel."""
    small = _sigmoid(-abs(x))
    return small - small * small


def _tanh(x: Value) -> Value:
    series = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return x.e.select(abs(x) < 0.25, series, _sigmoid(x * 2.0) * 2.0 - 1.0)


# A minimax fit of q, such that q(t)^16 and t q(t)^16 are within 5e-7 of P(Z > t) and t P(Z > t), and its first root.
_TAIL = 0.95760333956, -0.04775639794, -0.01783906028, -0.00130126077, 0.00063214986, -2.768078e-05, -1.98578e-06
_TAIL_END = 7.69


def _gelu(x: Value) -> Value:
    """x P(Z < x), which is relu(x) - |x| P(Z > |x|). It takes neither an exponential nor a division."""
    t = x.e.min(abs(x), _TAIL_END)
    return x.e.max(x, 0.0) - t * _squarings(_polynomial(t, _TAIL), 4)[-1]


def _gelu_slope(x: Value) -> Value:
    """(t q^16)' is q^15 (q + 16 t q')."""
    t = x.e.min(abs(x), _TAIL_END)
    factor = _polynomial(t, [c * (1 + 16 * k) for k, c in enumerate(_TAIL)])
    below = math.prod(_squarings(_polynomial(t, _TAIL), 3), start=factor)
    return x.e.select(x < 0.0, below, 1.0 - below)


def _squarings(x: Value, count: int) -> list[Value]:
    return [x, *(_squarings(x * x, count - 1) if count else ())]


def _hardsigmoid(x: Value) -> Value:
    return _clamp(x * (1 / 6) + 0.5, 0.0, 1.0)


_Function = Callable[[Value, float], Value]
_FUNCTIONS: dict[str, tuple[_Function, _Function]] = {
    "identity": (lambda x, _: x, lambda x, _: x.e.value(1.0, x.type)),
    "relu": (lambda x, _: x.e.max(x, 0.0), lambda x, _: x.e.select(x <= 0.0, 0.0, 1.0)),
    "relu6": (lambda x, _: _clamp(x, 0.0, 6.0), lambda x, _: _between(x, 0.0, 6.0, 1.0)),
    "leaky_relu": (lambda x, leak: x.e.select(x < 0.0, x * leak, x), lambda x, leak: x.e.select(x > 0.0, 1.0, leak)),
    "sigmoid": (lambda x, _: _sigmoid(x), lambda x, _: _sigmoid_slope(x)),
    "tanh": (lambda x, _: _tanh(x), lambda x, _: _sigmoid_slope(x * 2.0) * 4.0),
    "silu": (lambda x, _: x * _sigmoid(x), lambda x, _: (s := _sigmoid(x)) * (x * (1.0 - s) + 1.0)),
    "hardsigmoid": (lambda x, _: _hardsigmoid(x), lambda x, _: _between(x, -3.0, 3.0, 1 / 6)),
    "hardswish": (
        lambda x, _: x * _hardsigmoid(x),
        lambda x, _: x.e.select(x >= 3.0, 1.0, _between(x, -3.0, 3.0, x * (1 / 3) + 0.5)),
    ),
    "gelu": (lambda x, _: _gelu(x), lambda x, _: _gelu_slope(x)),
}
