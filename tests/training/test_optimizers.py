import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from convolva.training.optimizers import MUON_RATE, Muon, orthogonalised


@given(
    st.integers(0, 1000), st.integers(1, 40), st.lists(st.integers(1, 200), min_size=1, max_size=3), st.integers(-4, 4)
)
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(seed, rows, widths, exponent):
    torch.manual_seed(seed)
    matrices = [torch.randn(rows, width) * 10.0**exponent for width in widths]
    for matrix, result in zip(matrices, orthogonalised(matrices), strict=True):
        left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
        turned = left.T @ result.double() @ right.T
        torch.testing.assert_close(turned, turned.diag().diag(), atol=0.02, rtol=0)
        assert ((turned.diag()[values > 0.01 * values.norm()] - 0.95).abs() < 0.3).all()


def test_no_gradient_is_no_direction():
    assert not orthogonalised([torch.zeros(4, 9)])[0].any()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_muon_steps_as_pytorch_s_does_on_the_flattened_filters(layout):
    torch.manual_seed(0)
    filters = torch.nn.Parameter(torch.randn(8, 4, 3, 3).contiguous(memory_format=layout))
    matrix = torch.nn.Parameter(filters.detach().flatten(1).clone())
    ours = Muon([filters], 0.01)
    theirs = torch.optim.Muon([matrix], 0.01 * MUON_RATE, weight_decay=0, momentum=0.9)
    for _ in range(4):
        filters.grad = torch.randn_like(filters)
        matrix.grad = filters.grad.flatten(1).clone()
        matrix.data *= 8**0.5 / matrix.data.norm()
        ours.step()
        theirs.step()
    torch.testing.assert_close(filters.flatten(1), matrix, atol=0.005, rtol=0)
