"""Transposed convolution, against PyTorch in float64 and between guard pages."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from kernel_checks import Function, check_inference, check_training, force_method, most_reduced, threads
from torch import nn

from convolva.kernels.products.toom_cook import Tiling

pytestmark = pytest.mark.usefixtures("each_isa", "guarded")


def check(module, shape, precision="float32"):
    check_training(module, torch.randn(shape), precision)
    check_inference(module, torch.randn(shape), precision=precision)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@settings(max_examples=30)
@given(
    channels=st.sampled_from([(1, 1, 1), (3, 17, 1), (20, 6, 2), (18, 18, 18), (4, 8, 4)]),
    size=pairs(1, 4),
    stride=pairs(1, 3),
    padding=pairs(0, 2),
    extra=pairs(0, 2),
    dilation=pairs(1, 2),
    image=pairs(1, 6),
    team=st.integers(1, 3),
)
def test_any_window(channels, size, stride, padding, extra, dilation, image, team):
    torch.manual_seed(0)
    extra = tuple(each % max(limits) for each, *limits in zip(extra, stride, dilation, strict=True))
    assume(all((image[i] - 1) * stride[i] + (size[i] - 1) * dilation[i] >= 2 * padding[i] for i in (0, 1)))
    inputs, outputs, groups = channels
    with threads(team):
        check(
            nn.ConvTranspose2d(inputs, outputs, size, stride, padding, extra, groups, True, dilation),
            (2, inputs, *image),
        )


@pytest.mark.parametrize("precision", ["float32", "fast"])
@pytest.mark.parametrize("window", [(2, 2), (4, 2, 1), (3, 2, 1, 1), (3, 1, 1)], ids=str)
def test_a_step_up_in_a_u_net(monkeypatch, precision, window):
    """Its norm, sum and activation are fused, and it writes into the concatenation."""
    force_method(monkeypatch, most_reduced(precision), Tiling(2, 3) if window[1] == 1 else None)

    def forward(m, x):
        skip = m.skip(x)
        return torch.cat([skip, (m.norm(m.up(x)) + skip).tanh()], 1)

    up, skip = nn.ConvTranspose2d(40, 19, *window, bias=False), nn.ConvTranspose2d(40, 19, *window)
    check(Function(forward, up=up, skip=skip, norm=nn.BatchNorm2d(19)), (1, 40, 9, 7), precision)
