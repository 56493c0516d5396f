"""Layers that run as one step, against PyTorch in float64 and between guard pages."""

import pytest
import torch
from hypothesis import assume, example, given
from hypothesis import strategies as st
from kernel_checks import Function, check_inference, force_method, most_reduced, threads
from torch import nn
from torch.nn import functional

from convolva.engine import chains, placement
from convolva.kernels.compiler.isa import current
from convolva.kernels.operations import direct, strips

pytestmark = pytest.mark.usefixtures("guarded")


def spy(monkeypatch, module, name):
    """Gains an entry whenever that routine is scheduled."""
    calls, routine = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *fixed: calls.append(fixed) or routine(*fixed))
    return calls


@pytest.fixture
def paired(monkeypatch):
    return spy(monkeypatch, strips, "convolve_twice")


@pytest.fixture
def in_strips(monkeypatch):
    """Small images would not be worth it."""
    monkeypatch.setattr(chains, "_pays", lambda *_: True)
    monkeypatch.setattr(placement, "_FEWEST_PIXELS", 0)  # or threads might share the work anew within the chain
    return spy(monkeypatch, strips, "convolve_strips")


def unit(inputs, outputs, *geometry, **options):
    norm = nn.BatchNorm2d(outputs)
    norm.weight.data.uniform_(0.5, 2)
    norm.bias.data.normal_()
    return nn.Sequential(nn.Conv2d(inputs, outputs, *geometry, **options), norm, nn.Hardswish())


@pytest.mark.parametrize("precision", ["float32", "fast"])
@given(
    shape=st.sampled_from([(1, 5, 9), (2, 1, 3), (3, 40, 7), (1, 70, 31)]),
    before=st.sampled_from([None, (1, 1), (1, 1), (3, 2)]),
    stencil=st.sampled_from([(3, 1, 1), (3, 2, 1), (5, 1, 2), (3, 1, 4), (3, 1, 2, 2), (1, 3, 0)]),
    after=st.booleans(),
    channels=st.sampled_from([(21, 1), (48, 1), (48, 4)]),
    team=st.integers(1, 3),
)
@example(shape=(3, 40, 7), before=(1, 1), stencil=(3, 2, 1), after=False, channels=(21, 1), team=3)
def test_around_a_stencil(each_isa, monkeypatch, in_strips, precision, shape, before, stencil, after, channels, team):
    assume(before or after)
    force_method(monkeypatch, most_reduced(precision))
    (hidden, group), (batch, height, width) = channels, shape
    layers = [unit(5, hidden, *before, before[0] // 2)] if before else []
    layers += [unit(hidden, hidden, *stencil, groups=hidden // group), *([unit(hidden, 19, 1)] if after else [])]
    in_strips.clear()
    with threads(team):
        check_inference(
            nn.Sequential(*layers), torch.randn(batch, 5 if before else hidden, height, width), precision=precision
        )
    assert in_strips


@pytest.mark.parametrize("layers", [slice(0, 2), slice(1, 3), slice(0, 3)], ids=str)
def test_a_shortcut_around_rows_too_long_for_the_cache(each_isa, in_strips, layers):
    body = nn.Sequential(unit(40, 40, 1), unit(40, 40, 3, 1, 1, groups=40), unit(40, 40, 1))[layers]
    body[-1][-1] = nn.Identity()
    x = torch.randn(1, 40, 7, current().l2_bytes // 400)
    check_inference(Function(lambda m, x: m.body(x) + x, body=body), x)
    assert in_strips


@pytest.mark.parametrize("precision", ["float32", "fast"])
@pytest.mark.parametrize(("shape", "outputs"), [((5, 21, 3, 3), 19), ((3, 1100, 2, 1), 200), ((2, 16, 23, 19), 24)])
def test_a_gate_joins_the_layer_after_it(each_isa, monkeypatch, precision, shape, outputs):
    force_method(monkeypatch, most_reduced(precision))
    products = spy(monkeypatch, direct, "convolve")
    module = Function(
        lambda m, x: m.project(x * x.mean((2, 3), keepdim=True).tanh()), project=unit(shape[1], outputs, 1)
    )
    with threads(3):
        check_inference(module, torch.randn(shape), precision=precision)
    assert all(gated for _, gated in products)


@pytest.mark.parametrize("precision", ["float32", "fast"])
@pytest.mark.parametrize(
    ("shape", "hidden", "team"), [((1, 5, 23, 19), 21, 1), ((3, 48, 9, 13), 192, 2), ((2, 19, 11, 7), 1100, 3)]
)
def test_with_norms_activations_and_a_shortcut(each_isa, monkeypatch, paired, precision, shape, hidden, team):
    force_method(monkeypatch, most_reduced(precision))
    first, second = nn.Conv2d(shape[1], hidden, 1), nn.Conv2d(hidden, shape[1], 1, bias=False)
    body = nn.Sequential(first, nn.BatchNorm2d(hidden), nn.GELU(), second, nn.BatchNorm2d(shape[1]))
    for norm in (body[1], body[4]):
        norm.weight.data.uniform_(0.5, 2)
        norm.bias.data.normal_()
    with threads(team):
        check_inference(
            Function(lambda m, x: (m.body(x) + x).relu(), body=body), torch.randn(shape), precision=precision
        )
    assert paired


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, hidden: m.second(hidden) + hidden,
        lambda m, hidden: torch.cat([m.second(hidden), hidden], 1),
        lambda m, hidden: functional.avg_pool2d(torch.cat([m.second(hidden), hidden], 1), 30),
    ],
    ids=["added", "concatenated", "concatenated, then pooled"],
)
def test_an_image_that_has_another_reader_is_written(paired, forward):
    parts = {"first": nn.Conv2d(8, 32, 1), "second": nn.Conv2d(32, 32, 1)}
    check_inference(Function(lambda m, x: forward(m, m.first(x).relu()), **parts), torch.randn(4, 8, 30, 30))
    assert not paired


def test_three_in_a_row(paired):
    check_inference(nn.Sequential(*(nn.Conv2d(c, 2 * c, 1) for c in (4, 8, 16))), torch.randn(1, 4, 20, 20))
    assert paired
