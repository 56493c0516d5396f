"""Comparing the engine with PyTorch in float64."""

import copy
from contextlib import contextmanager

import torch
from torch import nn

from convolva.engine import accelerate
from convolva.kernels.operations import convolution
from convolva.kernels.products.microkernels import microkernels

FORWARD = {"float32": 1e-5, "fast": 3e-3}
BACKWARD = {"float32": 1e-4, "fast": 5e-3}


class Function(nn.Module):
    """A module whose forward is `function(module, *inputs)`, with the given children and tensors."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def most_reduced(precision):
    """For an instruction set, the microkernel that goes furthest from float32 in this precision, on any processor."""
    return lambda isa: [micro for micro in microkernels(isa, precision) if not micro.processor][-1]


def force_method(monkeypatch, micro_for, tiling=None):
    """Small shapes would never reach Winograd or int16 by the cost rule."""

    def choose(s, y, filters, window, *_, **__):
        fits = tiling and window.stride == (1, 1) and window.size == (tiling.taps, tiling.taps)
        return convolution.Method(micro_for(s.isa), tiling if fits else None)

    monkeypatch.setattr(convolution, "choose", choose)


def error(result, exact):
    assert result.shape == exact.shape
    return float((result.detach().double() - exact.detach()).norm() / exact.detach().norm().clamp(min=1e-300))


@torch.no_grad()
def check_inference(module, *inputs, precision="float32", native=True):
    fast = accelerate(module.eval(), precision)
    assert (fast.fallbacks(*inputs) == []) == native
    assert error(fast(*inputs), copy.deepcopy(module).double()(*(x.double() for x in inputs))) < FORWARD[precision]


def check_training(module, x, precision="float32", native=True, scale=1.0):
    """The output, every gradient and every buffer after one pass."""
    exact, fast = copy.deepcopy(module).double(), accelerate(module, precision)
    x, exact_x = x.detach().requires_grad_(), x.detach().double().requires_grad_()
    assert (fast.fallbacks(x) == []) == native
    with torch.random.fork_rng(devices=[]):  # so that both draw the same numbers
        y = fast(x)
    exact_y = exact(exact_x)
    assert error(y, exact_y) < FORWARD[precision]
    dy = (torch.randn(y.shape) + 0.25) * scale  # off centre, so that a bias's gradient does not cancel to nothing
    y.backward(dy)
    exact_y.backward(dy.double())
    for ours, theirs in zip((x, *module.parameters()), (exact_x, *exact.parameters()), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        if ours.grad is not None:
            assert error(ours.grad, theirs.grad) < BACKWARD[precision]
    for ours, theirs in zip(module.buffers(), exact.buffers(), strict=True):
        torch.testing.assert_close(ours, theirs, check_dtype=False, atol=1e-5, rtol=FORWARD[precision])
