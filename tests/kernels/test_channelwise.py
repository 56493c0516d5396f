"""Pooling, norms, activations, gates and concatenation, against PyTorch in float64 and between guard pages."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from kernel_checks import Function, check_inference, check_training, error, threads
from torch import nn
from torch.nn import functional

from convolva.engine import accelerate
from convolva.nets import StochasticDepth

pytestmark = pytest.mark.usefixtures("each_isa", "guarded")

sizes = st.sampled_from([1, 2, 5, 8, 13])
shapes = st.tuples(st.sampled_from([1, 3]), st.sampled_from([1, 3, 17, 80]), sizes, sizes)
teams = st.integers(1, 3)


def check(module, shape, team=2):
    torch.manual_seed(0)
    with threads(team):
        check_training(module, torch.randn(shape) * 3)
        check_inference(module, torch.randn(shape) * 3)


@settings(max_examples=40)
@given(
    shape=shapes,
    size=st.tuples(st.integers(1, 5), st.integers(1, 3)),
    stride=st.integers(1, 3),
    padded=st.booleans(),
    ceil_mode=st.booleans(),
    kind=st.sampled_from(["max", "average", "average without padding"]),
    team=teams,
)
def test_sliding_pools(shape, size, stride, padded, ceil_mode, kind, team):
    padding = tuple(n // 2 * padded for n in size)
    assume(all(n + 2 * p >= k for n, p, k in zip(shape[2:], padding, size, strict=True)))
    if kind == "max":
        check(nn.MaxPool2d(size, stride, padding, ceil_mode=ceil_mode), shape, team)
    else:
        check(nn.AvgPool2d(size, stride, padding, ceil_mode, kind == "average"), shape, team)


@given(
    shape=shapes,
    size=st.tuples(sizes, sizes),
    kind=st.sampled_from([nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d, nn.Upsample]),
    team=teams,
)
def test_adaptive_pools_and_upsampling(shape, size, kind, team):
    assume(size != shape[2:])  # that is a copy
    check(kind(size), shape, team)


@settings(max_examples=40)
@given(
    shape=shapes,
    how=st.one_of(
        st.fixed_dictionaries({"size": st.tuples(sizes, sizes)}),
        st.fixed_dictionaries(
            {
                "scale_factor": st.tuples(*[st.sampled_from([0.3, 1.0, 1.1, 2.0, 3.7])] * 2),
                "recompute_scale_factor": st.booleans(),
            }
        ),
    ),
    align_corners=st.booleans(),
    team=teams,
)
def test_bilinear_resizing(shape, how, align_corners, team):
    assume(all(n * factor >= 1 for n, factor in zip(shape[2:], how.get("scale_factor", ()), strict=False)))
    layer = nn.Upsample(mode="bilinear", align_corners=align_corners, **how)
    assume(layer(torch.empty(shape)).shape != shape)  # that is a copy
    check(layer, shape, team)


@settings(max_examples=40)
@given(
    shape=shapes,
    sides=st.tuples(*[st.integers(-2, 4)] * 4),
    mode=st.sampled_from(["constant", "reflect", "replicate", "circular"]),
    team=teams,
)
def test_padding(shape, sides, mode, team):
    if mode == "constant":
        assume(min(shape[2:]) > 4 or min(sides) >= 0)
    else:
        sides = [min(abs(side), 9 if mode == "replicate" else min(shape[2:]) - (mode == "reflect")) for side in sides]
    assume(any(sides))
    check(Function(lambda _, x: functional.pad(x, sides, mode, -1.5 * (mode == "constant"))), shape, team)


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect", "replicate", "circular"])
def test_a_convolution_after_padding(padding_mode):
    layers = nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(3, 5, 3, 2, (1, 2), padding_mode=padding_mode)
    check(nn.Sequential(*layers), (2, 3, 8, 5))


def test_padding_copies_what_is_not_finite():
    x = torch.tensor([torch.inf, 1, torch.nan, 2]).view(1, 1, 2, 2)
    for layer in nn.ConstantPad2d(1, -torch.inf), nn.ReflectionPad2d(1):
        torch.testing.assert_close(accelerate(layer)(x), layer(x), equal_nan=True)


@settings(max_examples=30)
@given(
    shape=shapes,
    groups=st.sampled_from([1, 2, 5]),
    affine=st.booleans(),
    after=st.sampled_from([nn.Identity(), nn.ReLU(), nn.SiLU(), nn.Sequential(nn.Tanh(), nn.LeakyReLU())]),
    team=teams,
)
def test_group_norm(shape, groups, affine, after, team):
    batch, size, height, width = shape
    assume(size * height * width > 2)  # the gradient of fewer cancels to nothing
    norm = nn.GroupNorm(groups, groups * size, affine=affine)
    for parameter in norm.parameters():
        parameter.data.uniform_(-2, 2)
    check(nn.Sequential(norm, after), (batch, groups * size, height, width), team)


def test_group_norm_of_large_images_far_from_zero():
    for norm in nn.GroupNorm(3, 18), nn.InstanceNorm2d(18, affine=True):
        check_training(norm, torch.randn(3, 18, 67, 50) + 50 * torch.arange(3).view(3, 1, 1, 1))


def test_instance_norm_with_running_statistics_is_pytorchs():
    check_training(nn.InstanceNorm2d(4, track_running_stats=True), torch.randn(2, 4, 5, 5), native=False)


@pytest.mark.parametrize("inplace", [False, True])
def test_dropout_draws_what_pytorch_would(inplace):
    maps = nn.Conv2d(3, 17, 3), nn.Dropout2d(0.3, inplace), StochasticDepth(0.3), nn.AdaptiveAvgPool2d(1)
    vectors = nn.Flatten(), nn.Linear(17, 20), nn.Dropout(0.4, inplace), nn.Linear(20, 3)
    check_training(nn.Sequential(*maps, *vectors), torch.randn(4, 3, 6, 6))


def test_ties_in_a_max_pool_go_to_the_first():
    check_training(nn.MaxPool2d(3, 2, 1), torch.randint(2, (2, 17, 9, 9)).float())


@pytest.mark.parametrize("pool", [nn.MaxPool2d(2), nn.MaxPool2d(4, 1), nn.AvgPool2d(2)], ids=str)
def test_pools_keep_a_nan_wherever_it_is(pool):
    x = torch.randn(16, 1, 4, 4)
    x.view(16, 16).fill_diagonal_(torch.nan)
    assert torch.equal(accelerate(pool)(x).isnan(), pool(x).isnan())


ACTIVATIONS = [
    *(kind() for kind in (nn.ReLU, nn.ReLU6, nn.Sigmoid, nn.Tanh, nn.SiLU, nn.Hardswish, nn.Hardsigmoid, nn.GELU)),
    nn.LeakyReLU(0.2),
    nn.LeakyReLU(-0.5),
]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations(activation):
    check(activation, (2, 17, 5, 3))
    check(nn.Sequential(nn.Conv2d(17, 17, 1), activation, nn.MaxPool2d(2)), (2, 17, 5, 4))
    extremes = torch.tensor([[0.0, 1e-6, -1e-6, 20, -20, 100, -100, 1e30, -1e30, torch.nan]])
    exact = activation(extremes.double())
    torch.testing.assert_close(accelerate(activation)(extremes).double(), exact, rtol=1e-5, atol=1e-12, equal_nan=True)


@given(
    shape=shapes,
    affine=st.booleans(),
    tracks=st.booleans(),
    frozen=st.booleans(),
    activation=st.sampled_from([nn.Identity(), nn.ReLU(), nn.SiLU()]),
    adds=st.booleans(),
    team=teams,
)
def test_batch_norm(shape, affine, tracks, frozen, activation, adds, team):
    assume(shape[0] * shape[2] * shape[3] > 4)
    norm = nn.BatchNorm2d(shape[1], affine=affine, track_running_stats=tracks).train(not frozen)
    for tensor in norm.parameters():
        tensor.data.uniform_(0.5, 2)
    check(Function(lambda m, x: m.act(m.norm(x) + x if adds else m.norm(x)), norm=norm, act=activation), shape, team)


def test_batch_norm_far_from_zero():
    norm, x = nn.BatchNorm2d(3, momentum=1.0), torch.randn(8, 3, 40, 40) + 1000
    accelerate(norm)(x)
    assert error(norm.running_var, x.double().var((0, 2, 3))) < 1e-5


@pytest.mark.parametrize(("size", "stride", "groups"), [(1, 1, 1), (3, 2, 1), (3, 1, 21), (3, 2, 21)])
def test_sums_that_follow_a_convolution_task_by_task(size, stride, groups):
    def unit():
        return nn.Conv2d(21, 21, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(21), nn.SiLU()

    check(nn.Sequential(*unit(), *unit(), nn.Conv2d(21, 5, 1), nn.GELU()), (9, 21, 16, 19))


def test_a_global_average_of_one_large_image():
    check(nn.AdaptiveAvgPool2d(1), (1, 17, 13, 8), team=3)


def test_batch_norm_of_vectors():
    check(nn.Sequential(nn.Linear(5, 17, bias=False), nn.BatchNorm1d(17), nn.ReLU()), (9, 5))


@given(shape=shapes, team=teams)
def test_squeeze_and_excitation(shape, team):
    def excite(m, x):
        return x * torch.sigmoid(m.dense(x.mean((2, 3)))).view(len(x), -1, 1, 1) + x

    check(Function(excite, dense=nn.Linear(shape[1], shape[1])), shape, team)


@given(shape=shapes, team=teams)
def test_concatenation_in_place_and_by_copy(shape, team):
    def stack(m, x):
        a, b = m.first(x), functional.max_pool2d(x, 3, 1, 1)
        both = torch.cat([a, b], 1)
        return torch.cat([torch.cat([a, b, m.second(both), x, a], 1).tanh(), both], 1)

    check(
        Function(stack, first=nn.Conv2d(shape[1], 5, 3, padding=1), second=nn.Conv2d(shape[1] + 5, 16, 1)), shape, team
    )


def test_slices_of_channels():
    def shuffle(m, x):
        a, b, c = m.first(x).split([3, 17, 4], 1)
        low, high = torch.cat([c, m.second(b)], 1).chunk(2, 1)
        return torch.cat([high[:, 1:4] + a, low, x[:, -2:]], 1)

    check_inference(
        Function(shuffle, first=nn.Conv2d(3, 24, 1), second=nn.Conv2d(17, 7, 3, 1, 1)), torch.randn(3, 3, 9, 20)
    )


@given(shape=shapes, team=teams, p=st.sampled_from([0, 0.5]))
def test_layer_norm_layer_scale_and_stochastic_depth(shape, team, p):
    def block(m, x):
        branch = m.dense(m.norm(m.mix(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        return x + m.drop(branch * m.scale.view(1, -1, 1, 1))

    channels = shape[1]
    assume(channels > 1)  # or every gradient in front of the norm is zero
    parts = {"mix": nn.AvgPool2d(3, 1, 1), "norm": nn.LayerNorm(channels), "dense": nn.Linear(channels, channels)}
    parts["norm"].weight.data.uniform_(0.5, 2)
    check(Function(block, scale=nn.Parameter(torch.randn(channels)), drop=StochasticDepth(p), **parts), shape, team)


def test_a_factor_for_each_image_has_its_gradient():
    module = Function(lambda m, x: x * m.factor(x.mean((2, 3), keepdim=True)), factor=nn.Conv2d(17, 1, 1))
    check(module, (3, 17, 5, 2))


def test_gelu_and_its_slope_everywhere():
    x = torch.linspace(-12, 12, 16_000).view(1, 16, 10, 100).requires_grad_()
    y, exact = accelerate(nn.GELU())(x), functional.gelu(x.double())
    slope, exact_slope = (torch.autograd.grad(each.sum(), x)[0] for each in (y, exact))
    assert (y - exact).abs().max() < 1.5e-6
    assert (slope - exact_slope).abs().max() < 5e-6
