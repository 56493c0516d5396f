"""A module's Python is skipped only where that cannot be told from its results."""

import cProfile
import sys
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import random_modules
import torch
import torchvision
from kernel_checks import Function
from random_modules import CHANNELS, TAMPERING, differences, disagreement, observe, stock, tampered
from torch import nn
from torchvision.models import convnext

from convolva import accelerate, nets
from convolva.engine import runner


@pytest.fixture
def x():
    return torch.randn(2, CHANNELS, 5, 6)


def skips_python(call):
    """In its fourth call."""
    for _ in range(3):
        call()
    with patch.object(runner, "Session", wraps=runner.Session) as session:
        call()
    return not session.called


@pytest.mark.parametrize("name", TAMPERING)
def test_any_change_shows_in_the_next_call(name, x):
    twins, untouched = (stock(1), stock(1)), observe(m := stock(1), m, x, "backward", 0)
    fast = accelerate(twins[0])
    assert skips_python(lambda: observe(fast, twins[0], x, "backward", 0))
    with tampered(name, twins):
        assert not disagreement(fast, twins, x, "backward", 0)
        assert any(differences(observe(twins[1], twins[1], x, "backward", 0), untouched))


def test_a_gradient_of_a_gradient_applies_a_patch_once(x):
    twins = stock(1), stock(1)
    with tampered("functional", twins):
        assert not disagreement(accelerate(twins[0]), twins, x, "twice", 0)


@pytest.mark.parametrize("seed", [*range(10), 999, 3761])  # in the last two, a ReLU's input is within rounding of zero
def test_random_stock_networks_that_are_tampered_with(seed):
    random_modules.compare_stock(seed)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.MaxPool2d(2),
        lambda: nets.create("lenet", classes=4, channels=3, size=32),
        lambda: nets.create("mobilenet_v2", classes=4, size=32),
        lambda: torchvision.models.googlenet(init_weights=False, aux_logits=False),
        lambda: convnext.ConvNeXt([convnext.CNBlockConfig(16, None, 2)], stochastic_depth_prob=0.5, num_classes=4),
    ],
)
@torch.no_grad()
def test_stock_networks_are_skipped(make):
    fast, x = accelerate(make().eval()), torch.randn(1, 3, 32, 32)
    assert skips_python(lambda: fast(x))


@torch.no_grad()
def test_other_code_always_runs_and_so_does_what_reads_an_array(x):
    own = accelerate(Function(lambda m, x: m.conv(x), conv=nn.Conv2d(CHANNELS, 4, 1)))
    assert not skips_python(lambda: own(x))
    (fast := accelerate(stock(1))).block.use_res_connect = np.ones(1)
    assert not skips_python(lambda: fast(x))


@torch.no_grad()
def test_state_behind_a_borrowed_method_or_a_partial(x):
    module, outside = nn.Sequential(nn.Conv2d(CHANNELS, 4, 1), nn.ReLU()), nn.LeakyReLU()
    leaky = partial(nn.functional.leaky_relu)
    for forward, settings in ((outside.forward, vars(outside)), (leaky, leaky.keywords)):
        module[1].forward = forward
        skips_python(partial(fast := accelerate(module), x))
        settings["negative_slope"] = 0.5
        torch.testing.assert_close(fast(x), module(x))


@torch.no_grad()
def test_state_behind_a_builtin_method(x):
    module, substitutes = nn.Sequential(nn.Conv2d(CHANNELS, 4, 1), nn.ReLU()), {}
    module.register_forward_pre_hook(substitutes.get)
    skips_python(partial(fast := accelerate(module), x))
    substitutes[module] = -x
    torch.testing.assert_close(fast(x), module(x))


@torch.no_grad()
def test_each_kind_of_input_has_its_own_shortcut(x):
    fast = accelerate(module := nn.Sequential(nn.Conv2d(CHANNELS, 4, 3), nn.ReLU()))
    kinds = x, x[:1], x.contiguous(memory_format=torch.channels_last), x[..., ::2], torch.from_numpy(x.numpy())
    assert all(skips_python(lambda each=each: fast(each)) for each in kinds)
    for each in (*kinds, torch._neg_view(x)):
        torch.testing.assert_close(fast(each), module(each), check_stride=True)


@torch.no_grad()
def test_a_change_from_another_thread_in_the_watched_call(x):
    fast = accelerate(module := stock(1))
    fast(x), fast(x)
    leave = runner.Session.__exit__
    with patch.object(runner.Session, "__exit__", lambda *args: (setattr(module.norm, "eps", 1.0), leave(*args))[1]):
        fast(x)
    torch.testing.assert_close(fast(x), module(x))


@torch.no_grad()
def test_a_profiler_is_left_in_place(x):
    fast = accelerate(stock(1))
    with cProfile.Profile():
        profiler = sys.getprofile()
        skips_python(lambda: fast(x))
        assert sys.getprofile() is profiler
