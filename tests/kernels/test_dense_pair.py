"""Two pointwise layers that run as one, against PyTorch in float64 and between guard pages."""

import pytest
import torch
from kernel_checks import Function, check_inference, force_method, most_reduced, threads
from torch import nn
from torch.nn import functional

from convolva.kernels.operations import dense_pair

pytestmark = pytest.mark.usefixtures("guarded")


@pytest.fixture
def paired(monkeypatch):
    """Gains an entry whenever the routine is scheduled."""
    calls, routine = [], dense_pair.convolve_twice
    monkeypatch.setattr(dense_pair, "convolve_twice", lambda *fixed: calls.append(fixed) or routine(*fixed))
    torch.manual_seed(0)
    return calls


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
