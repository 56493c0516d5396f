"""`freeze` keeps the weights and the control flow that its example met, for any batch size."""

import random
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
from kernel_checks import FORWARD, Function, error
from random_modules import swish
from torch import nn

from convolva import accelerate, freeze
from convolva.errors import InputError


def convolving(forward, **parts):
    torch.manual_seed(0)
    return Function(forward, conv=nn.Conv2d(3, 8, 3), **parts).eval()


def images(count):
    return torch.randn(count, 3, 10, 12)


@torch.no_grad()
def agrees(frozen, module, *inputs):
    torch.testing.assert_close(frozen(*inputs), module(*inputs), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("precision", FORWARD)
@pytest.mark.parametrize(
    ("name", "whole"), [("resnet18", True), ("tf_efficientnet_b0", True), ("mobilevit_xxs", False)]
)
def test_networks(name, whole, precision):
    torch.manual_seed(0)
    network, x = timm.create_model(name).eval(), torch.randn(3, 3, 64, 64)
    frozen = freeze(network, x[:1], precision)
    assert bool(frozen.graph) == whole
    assert error(frozen(x), network.double()(x.double())) < FORWARD[precision]


FORWARDS = {
    "all on kernels": lambda m, x: m.conv(x).relu().mean((2, 3)),
    "the batch size in a view": lambda m, x: m.conv(x).reshape(len(x) * 8, -1).softmax(1),
    "a new tensor for each image": lambda m, x: torch.cat([m.conv(x), torch.ones(len(x), 1, 8, 10)], 1),
    "a token for each image": lambda m, x: torch.cat([m.conv.bias.expand(len(x), -1), m.conv(x).flatten(1)], 1),
    "a range over the batch": lambda m, x: m.conv(x)[torch.arange(len(x)), 0],
    "writes in place": lambda m, x: (y := m.conv(x), y[:, :2].zero_())[0],
    "accumulates in a new tensor": lambda m, x: torch.zeros(8).add_(m.conv(x).mean((0, 2, 3))),
    "computed weights": lambda m, x: torch.conv2d(x, m.conv.weight / m.conv.weight.norm()),
    "scripted": lambda m, x: swish(m.conv(x)),
    "nested results": lambda m, x: {"y": (y := m.conv(x)), "more": [y, len(x), None, m.conv.bias]},
    "nested results of kernels": lambda m, x: {"y": (y := m.conv(x)), "more": [y.relu(), len(x), None]},
    "fills a cache": lambda m, x: m.conv(x) + (vars(m).get("cache") or vars(m).setdefault("cache", [torch.ones(1)]))[0],
    "a few images at a time": lambda m, x: torch.cat([m.conv(x[i : i + 4]) for i in range(0, len(x), 4)]),
    "one image at a time": lambda m, x: torch.stack([m.conv(each) for each in x]),
    "weights over the batch size": lambda m, x: torch.conv2d(x, m.conv.weight / min(len(x), 4)),
    "a tensor of its size": lambda m, x: x + x.new(x.size()).zero_(),
    "returns its input": lambda m, x: x,
    "changes its input": lambda m, x: m.conv(x.clone().mul_(2)),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("example", [1, 2])
@pytest.mark.parametrize("forward", FORWARDS)
def test_it_takes_any_batch_size(forward, example, layout):
    module = convolving(FORWARDS[forward])
    frozen = freeze(module, images(example), "float32")
    for count in (1, 5, 2, 5):
        agrees(frozen, module, images(count).contiguous(memory_format=layout))


@pytest.mark.parametrize("forward", FORWARDS)
def test_it_is_the_module_in_eval_mode_as_it_was(forward):
    module, x = nn.Sequential(nn.Dropout(), nn.BatchNorm2d(3), convolving(FORWARDS[forward])).train(), images(2)
    frozen = freeze(accelerate(module), x, "float32")
    assert module.training
    with torch.no_grad():
        expected = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, module.eval()(x))
        for tensor in module.state_dict().values():
            tensor.add_(1)
    torch.testing.assert_close(frozen(x), expected, atol=2e-5, rtol=1e-4)


def test_several_arguments():
    module = convolving(lambda m, x, gain, shift: m.conv(x) * gain[:, None, None, None] + shift)
    frozen = freeze(module, (images(2), torch.rand(2), torch.tensor(1.0)), "float32")
    agrees(frozen, module, images(3), torch.rand(3), torch.tensor(-1.0))


def test_a_branch_on_a_value_stays_as_it_was_and_says_so():
    module, x = convolving(lambda m, x: m.conv(x) if x.sum() > 0 else -m.conv(x)), images(2).abs()
    with pytest.warns(UserWarning, match="reads the values"):
        frozen = freeze(module, x, "float32")
    agrees(frozen, module.conv, -images(3).abs())


def test_random_numbers_are_drawn_at_each_call():
    frozen = freeze(convolving(lambda m, x: m.conv(x) + torch.rand(1)), x := images(1))
    assert not torch.equal(frozen(x), frozen(x))


def test_a_global_that_has_changed_is_kept_out():
    gain = torch.ones(1)
    module, x = convolving(lambda m, x: m.conv(x).sin() * gain), images(2)
    frozen, expected = freeze(module, x, "float32"), module(x)
    gain += 1
    torch.testing.assert_close(frozen(x), expected)
    with pytest.raises(InputError, match="only batches of 2: something outside the module"):
        frozen(images(3))


def test_the_module_is_left_as_it_was():
    class Merging(nn.Conv2d):
        def train(self, mode=True):
            self.weight.data += 1
            return super().train(mode)

    before = (module := Merging(3, 4, 1)).weight.detach().clone()
    frozen = freeze(module, images(1), "float32")
    assert module.training and torch.equal(module.weight, before)
    agrees(frozen, module.eval(), images(2))


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda m, x: (y := x[x > 0]) / len(y), "depend on their values"),
        (lambda m, x: m.conv.bias.data.add_(1), "changes its own tensors"),
        (lambda m, x: (y := x[:, : x[0, :, 0, 0].argmax() + 1]) / y.shape[1], "depend on their values"),
        (lambda m, x: setattr(m.conv.bias, "data", m.conv.bias.sign()) or m.conv(x), "assigns to the `data`"),
        (lambda m, x: setattr(m, "state", m.conv(x) + getattr(m, "state", 0)) or m.state, "keeps state"),
        (lambda m, x: m.conv(x) * random.random(), "random numbers"),
        (lambda m, x: m.conv(x.as_subclass(torch.Tensor)), "where no tape can follow"),
        (lambda m, x: ThreadPoolExecutor(1).submit(m.conv, x).result(), "where no tape can follow"),
        (lambda m, x: types.SimpleNamespace(y=m.conv(x)), "hide tensors"),
    ],
)
def test_what_a_snapshot_cannot_hold_is_refused(forward, cause):
    with pytest.raises(InputError, match=cause):
        freeze(convolving(forward), images(2))


@pytest.mark.parametrize("x", [images(1)[..., 1:], images(1).double(), images(0), images(1)[0], images(1).numpy()])
def test_an_input_unlike_the_example_is_refused(x):
    with pytest.raises(InputError, match=r"like its example \(torch.float32 \(2, 3, 10, 12\)\)"):
        freeze(nn.Conv2d(3, 4, 3), images(2))(x)


@pytest.mark.parametrize("forward", ["all on kernels", "scripted"])
def test_threads_may_share_it_and_results_stay(forward):
    frozen, inputs = freeze(convolving(FORWARDS[forward]), images(1)), [images(1 + i % 3) for i in range(30)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(frozen, inputs))
    assert all(torch.equal(y, frozen(x)) for x, y in zip(inputs, results, strict=True))


@torch.no_grad()
def test_a_patched_functional_is_applied_once(monkeypatch):
    elu = torch.nn.functional.elu
    monkeypatch.setattr(torch.nn.functional, "elu", lambda *args, **kwargs: elu(*args, **kwargs) / 2)
    module, x = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ELU()), torch.randn(2, 3, 5, 5)
    torch.testing.assert_close(freeze(module, x, "float32")(x), module(x))
