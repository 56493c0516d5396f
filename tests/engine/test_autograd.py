"""To autograd, an accelerated module's results are what PyTorch's would be, those that it has kept included."""

import copy

import pytest
import random_modules
import torch
from kernel_checks import Function
from torch import nn
from torch.utils.dlpack import to_dlpack

from convolva import accelerate
from convolva.graph import torch_internals


def two_layers(forward):
    return Function(forward, a=nn.Conv2d(8, 8, 3, padding=1), b=nn.Conv2d(8, 8, 3, padding=1), c=nn.Linear(288, 2))


def same(module, use):
    """`use(call, module, x)` gives the same with and without `accelerate`, the first time and again."""
    x, twin = torch.randn(2, 8, 6, 6, requires_grad=True), copy.deepcopy(module)
    fast = accelerate(twin)
    for _ in range(2):
        torch.testing.assert_close(use(fast, twin, x), use(module, module, x), atol=1e-4, rtol=1e-4)


KEEPING = {
    "a feature map": lambda m, x: (m.b(h := m.a(x).relu_()).tanh() + h, h),
    "a flattened one": lambda m, x: (m.c(h := m.b(m.a(x)).flatten(1)), h),
    "a copy": lambda m, x: (m.b(h := (y := m.a(x)).contiguous(memory_format=torch.channels_last)) + y, h),
    "one that is overwritten": lambda m, x: (m.b((h := m.a(x)).relu_()), h),
    "the first of several": lambda m, x: (m.b(g := m.b(h := m.a(x))), h, g),
}


@pytest.mark.parametrize("forward", KEEPING)
def test_the_gradient_of_a_result_that_later_layers_have_read(forward):
    def grad_cam(call, _, x):
        y, *kept = call(x)
        kept[0].register_hook((heard := []).append)
        return torch.autograd.grad(y.square().sum(), [*kept, x]), heard

    same(two_layers(KEEPING[forward]), grad_cam)


def test_each_branch_has_a_backward_pass_of_its_own():
    def one_by_one(call, module, x):
        return [
            torch.autograd.grad(y.sum(), layer.weight) for y, layer in zip(call(x), (module.a, module.b), strict=True)
        ]

    same(two_layers(lambda m, x: (m.a(x), m.b(x))), one_by_one)


def test_an_unused_branch_of_nans_spoils_no_gradient():
    module = two_layers(lambda m, x: ((h := m.a(x)).tanh(), m.b(h)))
    module.b.weight.data.fill_(torch.nan)
    same(module, lambda call, module, x: torch.autograd.grad(call(x)[0].sum(), module.a.weight))


def test_an_input_has_a_gradient_in_its_own_layout():
    same(two_layers(lambda m, x: m.a(x)), lambda call, _, x: torch.autograd.grad(call(x).sum(), x)[0].view(2, -1))


class Marked(torch.Tensor):
    pass


def refilling(m, x):
    shared = torch.from_numpy(array := x.detach().numpy().copy())
    first = m.a(shared)
    array += 1
    return first * m.a(shared)


def writing_by_dlpack(m, x):
    alias = torch.from_dlpack(own := x.detach().clone())
    y = m.a(own)
    alias.add_(1)
    return y


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.b(m.a(x).as_subclass(Marked)).as_subclass(torch.Tensor),
        lambda m, x: torch.vmap(m.b)(m.a(x)),
        lambda m, x: torch.func.grad(lambda y: m.b(y).square().sum())(m.a(x)),
        lambda m, x: torch.nn.functional.leaky_relu(m.a(x), 0),
        refilling,
        writing_by_dlpack,
    ],
)
def test_less_usual_ways_to_pass_a_result_on(forward):
    same(two_layers(forward), lambda call, _, x: call(x))


@pytest.fixture(params=["as built", "unguarded"])
def each_guard(request, monkeypatch):
    """Also as in the builds of PyTorch that cannot refuse a read."""
    if request.param == "unguarded":
        monkeypatch.setattr(torch_internals, "GUARDS_READS", False)


ESCAPES = {
    "exported": lambda m, y: to_dlpack(y),
    "read": lambda m, y: torch.Tensor.as_subclass(y, Marked) + 1,
    "copied": lambda m, y: torch.Tensor.as_subclass(y, torch.Tensor).contiguous(memory_format=torch.channels_last),
    "deferred": lambda m, y: m.b(torch.Tensor.as_subclass(y, torch.Tensor)),
    "returned": lambda m, y: torch.Tensor.as_subclass(y, Marked),
}


@pytest.mark.parametrize("escape", ESCAPES)
@pytest.mark.parametrize("grad", [False, True])
def test_a_way_that_cannot_be_heard_gets_an_error_with_its_cure(each_guard, escape, grad):
    x, escaping = torch.randn(1, 8, 6, 6), ESCAPES[escape]
    with torch.set_grad_enabled(grad):
        with pytest.raises(RuntimeError, match="Clone it first"):
            accelerate(two_layers(lambda m, x: escaping(m, m.a(x))))(x).sum()
        accelerate(two_layers(lambda m, x: escaping(m, m.a(x).clone())))(x)


@torch.no_grad()
def test_weights_cannot_be_swapped_under_a_deferred_call_but_can_between_calls():
    with pytest.raises(RuntimeError, match="Cannot swap"):
        swapping = two_layers(lambda m, x: (m.a(x), torch.utils.swap_tensors(m.a.weight, m.b.weight)))
        accelerate(swapping)(torch.randn(1, 8, 6, 6))
    module, x = two_layers(lambda m, x: m.a(x)), torch.randn(1, 8, 6, 6)
    (fast := accelerate(module))(x)
    torch.utils.swap_tensors(module.a.weight, module.b.weight)
    torch.testing.assert_close(fast(x), module(x))


@pytest.mark.parametrize("seed", range(40, 50))
def test_random_modules_on_a_build_of_pytorch_that_cannot_guard_reads(monkeypatch, seed):
    monkeypatch.setattr(torch_internals, "GUARDS_READS", False)
    random_modules.compare(seed)


def test_what_was_padded_for_a_convolution_may_be_overwritten_before_the_backward_pass():
    torch.manual_seed(0)
    plain, gradients = nn.Sequential(nn.ZeroPad2d((0, 2, 1, 1)), nn.Conv2d(8, 8, 3)), []
    for module in (plain, accelerate(plain, "float32")):
        y = module(x := torch.arange(2 * 8 * 36.0).view(2, 8, 6, 6).sin())
        x.zero_()
        gradients.append(torch.autograd.grad(y.square().sum(), plain[1].weight)[0])
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
