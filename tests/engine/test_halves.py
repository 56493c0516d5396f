"""`fast` stores images in float16, and is as exact for values that float16 cannot hold."""

import copy

import pytest
import torch
from kernel_checks import BACKWARD, FORWARD, Function, check_inference, check_training, error, threads
from torch import nn

from convolva import accelerate, freeze
from convolva.engine import halves
from convolva.engine.programs import CheckedProgram
from convolva.kernels.compiler.isa import current

pytestmark = [
    pytest.mark.usefixtures("guarded"),
    pytest.mark.skipif(not current().stores_halves, reason="`fast` is float32 here"),
]


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """Small images are stored in float16 too. For each run of a program: the bytes it left, or None if it failed."""
    monkeypatch.setattr(halves, "outgrows_cache", lambda shape, *_: shape[2:] != (1, 1))
    sizes, run = [], CheckedProgram.run

    def noted(*arguments):
        block = run(*arguments)
        sizes.append(None if block is None else block.nbytes)
        return block

    monkeypatch.setattr(CheckedProgram, "run", noted)
    return sizes


def unit(inputs, outputs, size, stride=1, groups=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


@pytest.fixture
def network():
    """Smooth, so that rounding changes the gradients only a little."""

    def forward(m, x):
        x = m.stem(x)
        x = torch.cat([m.block(x) + x, x * x.mean((2, 3), keepdim=True).sigmoid()], 1)
        return m.head(x)

    stem = nn.Sequential(unit(3, 24, 3), nn.AvgPool2d(2))
    block = nn.Sequential(unit(24, 40, 1), unit(40, 40, 3, groups=40), unit(40, 24, 1)[:2])
    head = nn.Sequential(unit(48, 48, 3, 2, groups=48), unit(48, 16, 3, 2), nn.Conv2d(16, 5, 1))
    return Function(forward, stem=stem, block=block, head=head)


def linear(*gains):
    """Without biases, so that it computes the same at any scale. Each layer's weights are multiplied by its gain."""
    layers = [nn.Conv2d(16, 16, 3, padding="same", dilation=1 + i % 2, bias=False) for i in range(len(gains))]
    for layer, gain in zip(layers, gains, strict=True):
        layer.weight.data *= gain
    return nn.Sequential(*layers)


def images(channels=3):
    return torch.randn(4, channels, 20, 18)


@pytest.mark.parametrize("scale", [1, 1e-25, 1e25])
def test_ordinary_values_and_gradients_of_any_scale_need_no_second_run(each_isa, runs, network, scale):
    check_training(network, images(), "fast", scale=scale)
    check_inference(network, images(), precision="fast")
    assert None not in runs


def test_training_keeps_half_the_memory(runs, network):
    def kept(precision):
        accelerate(network, precision)(torch.randn(4, 3, 60, 58))
        return runs[-1]

    assert kept("fast") < 0.55 * kept("float32")


@pytest.mark.parametrize("resampling", [nn.Upsample(scale_factor=2, mode="bilinear"), nn.ReflectionPad2d(3)], ids=str)
def test_resampling_keeps_half_the_memory_too(each_isa, runs, resampling):
    module = nn.Sequential(unit(3, 16, 3), resampling, unit(16, 16, 3), nn.Conv2d(16, 5, 1))
    check_training(module, images(), "fast")
    assert None not in runs
    for precision in ("float32", "fast"):
        accelerate(module, precision)(images())
    assert runs[-1] < 0.55 * runs[-2]


@pytest.mark.parametrize("team", [1, 3])
@pytest.mark.parametrize("gains", [(1e6, 1, 1e-6), (1e-6, 1, 1e6), (1e-12, 1e12, 1), (1, 1e-5, 1)], ids=str)
def test_a_layer_out_of_range(runs, gains, team):
    with threads(team):
        check_inference(linear(*gains), images(16), precision="fast")
        check_training(linear(*gains), images(16), "fast")
    assert None in runs


@pytest.mark.parametrize("team", [1, 2, 3])
@pytest.mark.parametrize("place", [0, 3])
def test_an_overflow_that_an_activation_would_hide(runs, team, place):
    module, x = nn.Sequential(*linear(1e3), nn.AvgPool2d(2), nn.Hardsigmoid()), images(16)
    x[place] *= 50
    with threads(team), torch.no_grad():
        assert accelerate(module.eval(), "fast")(x).isfinite().all()
    assert None in runs


@pytest.mark.parametrize("scale", [1e-3, 1e-6, 1e-12])
@torch.no_grad()
def test_one_faint_image_among_others(scale):
    module, x = linear(1, 1, 1).eval(), images(16)
    x[2] *= scale
    assert error(freeze(module, x)(x)[2], module.double()(x.double())[2]) < FORWARD["fast"]


@torch.no_grad()
def test_faint_data_beside_a_no_data_value():
    module, x = linear(1, 1).eval(), images(16) * 1e-7
    x[..., :6] = -9999
    assert error(freeze(module, x)(x)[..., 10:], module.double()(x.double())[..., 10:]) < FORWARD["fast"]


def test_faint_channels_that_large_weights_bring_back():
    module = linear(1, 1, 1)
    module[0].weight.data[:8] *= 1e-7
    module[1].weight.data[:, :8] *= 1e7
    check_inference(module, images(16), precision="fast")


@pytest.mark.parametrize(("scale", "shift"), [(65535, 0), (1e-7, 0), (1, 30)])
def test_inputs_that_nobody_normalised_move_the_statistics_once(runs, scale, shift):
    module = nn.Sequential(unit(3, 16, 1), unit(16, 16, 3, groups=16))
    module[0][0].weight.data *= 3
    check_training(module, torch.rand(4, 3, 20, 18) * scale + shift, "fast")
    assert None in runs


@pytest.mark.parametrize("gain", [1e-9, 1e-5])
def test_gradients_that_dwindle_run_again_alone(runs, network, gain):
    network.block[2][1].weight.data *= gain
    check_training(network, images(), "fast")
    assert [size is None for size in runs[-3:]] == [False, True, False]


def test_a_branch_that_starts_at_zero_needs_no_second_run(runs):
    module = Function(
        lambda m, x: m.last(m.branch(x) + m.shortcut(x)), branch=linear(1, 0), shortcut=linear(1), last=linear(1)
    )
    check_inference(module, images(16), precision="fast")
    assert None not in runs


def test_faint_branches_whose_sum_is_the_output():
    module = Function(lambda m, x: m.a(x) + m.b(x), a=linear(1e-8), b=linear(1e-8))
    check_inference(module, images(16), precision="fast")


def test_each_backward_pass_follows_its_own_forward_pass():
    module, x = linear(1, 1, 1), images(16)
    fast, exact = accelerate(module, "fast"), copy.deepcopy(module).double()
    for each, given in ((fast, x), (exact, x.double())):
        (each(given).square().sum() + (each(given * 1e6) / 1e6).sum()).backward()
    assert (
        max(error(a.grad, b.grad) for a, b in zip(module.parameters(), exact.parameters(), strict=True))
        < BACKWARD["fast"]
    )


@torch.no_grad()
def test_a_network_that_never_suits_is_seldom_tried(runs):
    frozen = freeze(linear(1e-9, 1).eval(), x := images(16))
    first, *others = (frozen(x) for _ in range(20))
    assert runs.count(None) == 5
    assert all(torch.equal(first, y) for y in others)


@torch.no_grad()
def test_one_odd_call_changes_no_later_one():
    frozen = freeze(linear(1, 1).eval(), x := images(16))
    before, _, after = frozen(x), frozen(x * 1e9), frozen(x)
    assert torch.equal(before, after)
