"""A patch on PyTorch takes effect once, wherever and whenever it is made."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn import functional

from convolva import accelerate, freeze
from convolva.graph.recognise import has_rule
from convolva.graph.rules.table import RULES

HALVED_BEFORE_IMPORT = """
import functools, torch
from torch.nn import functional

def halve(owner, name):
    function = getattr(owner, name)
    setattr(owner, name, functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) / 2))

for name in "conv2d", "batch_norm", "elu", "max_pool2d", "dropout":
    halve(functional, name)
halve(torch.Tensor, "mean"), halve(torch.Tensor, "norm"), halve(torch._C._nn, "leaky_relu")
functional.silu = functional.relu

import test_patches
test_patches.check(calls=1)
"""


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers().extend([nn.ELU(), nn.SiLU(), nn.MaxPool2d(2, 1, dilation=2)])

    def forward(self, x):
        y = self.layers(x)
        return y.mean((2, 3)) + y.mean((1, 2, 3))[:, None] + y.flatten(2).norm(dim=2)


def layers():
    torch.manual_seed(0)
    stages = nn.BatchNorm2d(4), nn.LeakyReLU(), nn.Dropout(), nn.MaxPool2d(2), nn.ReLU()
    return nn.Sequential(nn.Conv2d(3, 4, 1), *stages).eval()


def results(function, x):
    y = function(x)
    return y, torch.autograd.grad(y.square().sum(), x, create_graph=True)


def check(fast=None, module=None, calls=1):
    module = module or Network().eval()
    fast, x = fast or accelerate(module), torch.randn(2, 3, 8, 8, requires_grad=True)
    for _ in range(calls):
        torch.testing.assert_close(results(fast, x), results(module, x))
    torch.testing.assert_close(freeze(module, x.detach(), "float32")(x.detach()), module(x))


def test_nothing_in_pytorch_is_taken_for_a_patch():
    assert [function for function in RULES if not has_rule(function)] == []


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch, "batch_norm"),
        (torch, "relu"),
        (torch, "max_pool2d"),
        (torch._C._nn, "leaky_relu"),
        (torch._VF, "dropout"),
    ],
)
def test_a_patch_beneath_a_functional(owner, name):
    check(fast := accelerate(module := layers()), module, calls=4)
    function = getattr(owner, name)
    with patch.object(owner, name, lambda *args: function(*args) / 2):
        check(fast, module)
    assert not fast.fallbacks(torch.randn(2, 3, 8, 8))


def test_a_functional_that_is_still_held_after_another_has_taken_its_place():
    module = layers()
    module[-1].forward = functional.relu
    with patch.object(functional, "relu", functional.silu):
        check(module=module)


def test_patches_made_before_import():
    subprocess.run([sys.executable, "-c", HALVED_BEFORE_IMPORT], cwd=Path(__file__).parent, check=True, timeout=120)
