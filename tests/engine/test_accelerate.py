"""`accelerate` changes the speed and nothing else."""

import copy
import io

import pytest
import random_modules
import timm
import torch
import torchvision
from kernel_checks import Function, check_inference, error, threads
from torch import nn
from torch.nn import functional

from convolva import summary
from convolva.engine import accelerate, freeze, runner
from convolva.engine.accelerated import unwrapped
from convolva.errors import InputError


@pytest.fixture
def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(True), nn.Conv2d(32, 8, 3)).eval()


@pytest.fixture
def x():
    return torch.randn(2, 3, 12, 12)


@torch.no_grad()
def agrees(fast, *args, **kwargs):
    torch.testing.assert_close(fast(*args, **kwargs), unwrapped(fast)(*args, **kwargs), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "native"),
    [
        ("efficientnet_b0", True),
        ("convnext_atto", True),
        ("regnety_004", True),
        ("densenet121", True),
        ("res2net50_26w_4s", True),
        ("mobilevit_xxs", False),
        ("nf_regnet_b0", False),
    ],
)
def test_networks_that_are_not_ours(name, native):
    torch.manual_seed(0)
    check_inference(timm.create_model(name), torch.randn(2, 3, 64, 96), native=native)


@pytest.mark.parametrize(("team", "batch"), [(1, 5), (2, 6), (2, 21), (3, 9), (3, 4)])
def test_a_batch_goes_through_in_chunks(guarded, team, batch):
    def forward(m, x):
        early = m.stem(x).relu()
        late = m.down(torch.cat([early, m.side(early)], 1))
        return m.head(late.mean((2, 3))) + early.mean((2, 3))

    parts = {"stem": nn.Conv2d(3, 40, 3), "side": nn.Conv2d(40, 8, 1), "down": nn.Conv2d(48, 16, 3, 4)}
    with threads(team):
        check_inference(Function(forward, head=nn.Linear(16, 40), **parts), torch.randn(batch, 3, 60, 50))


def test_it_shares_parameters_keys_modes_and_attributes(network):
    network.classes = 8
    fast = accelerate(network)
    assert all(a is b for a, b in zip(fast.parameters(), network.parameters(), strict=True))
    assert list(fast.state_dict()) == list(network.state_dict())
    assert fast.classes == 8
    assert fast.train().training
    assert network[1].training
    network.eval()
    assert not fast.training
    assert fast[0] is network[0]
    assert len(fast) == len(list(fast)) == 4
    assert unwrapped(accelerate(fast, "fast")) is network


def test_outputs_have_pytorchs_memory_format(network, x):
    with torch.no_grad():
        for each in (x, x.contiguous(memory_format=torch.channels_last)):
            assert accelerate(network)(each).stride() == network(each).stride()


def test_an_output_survives_the_next_call(network):
    fast, x = accelerate(network), torch.randn(4, 3, 60, 60).contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        kept = fast(x)[1:]
        fast(-x)
        assert error(kept, network(x)[1:].double()) < 1e-5


def fused_step(network):
    for parameter in network.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(network.parameters(), lr=0.1, fused=True).step()


CHANGES = {
    "in place": lambda n: n[0].weight.detach()[5, 1, 1, 1].add_(3),
    "through data": lambda n: n[0].weight.data.mul_(2),
    "one value, through data": lambda n: n[3].weight.data[1, 2, 0, 1].add_(5),
    "one value, through NumPy": lambda n: n[0].weight.detach().numpy()[7, 1, 2].fill(5),
    "two values swapped": lambda n: n[0].weight.data[0, 0, 0, :2].copy_(n[0].weight.data[0, 0, 0, :2].flip(0)),
    "new data": lambda n: setattr(n[0].weight, "data", torch.randn(32, 3, 3, 3)),
    "new parameter": lambda n: setattr(n[3], "bias", nn.Parameter(torch.ones(8))),
    "fused optimiser": fused_step,
    "statistics": lambda n: (n.train()(torch.randn(2, 3, 9, 9) * 9), n.eval()),
    "state dict": lambda n: n.load_state_dict({k: v + 1 for k, v in n.state_dict().items()}),
    "assigned state dict": lambda n: n.load_state_dict({k: v + 1 for k, v in n.state_dict().items()}, assign=True),
    "memory format": lambda n: n.to(memory_format=torch.channels_last)[0].weight.data.neg_(),
    "new layer": lambda n: n.append(nn.Sigmoid()),
    "setting": lambda n: setattr(n[0], "stride", (2, 2)),
    "mode": lambda n: n[1].train(),
    "hook": lambda n: n[2].register_forward_hook(lambda module, inputs, y: -y),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_notices_changes(network, x, change):
    fast = accelerate(network)
    agrees(fast, x)
    CHANGES[change](network)
    agrees(fast, x)


def test_it_can_be_copied_and_pickled(network, x):
    fast = accelerate(network, "float32")
    agrees(fast, x)
    torch.save(fast, io.BytesIO())
    twin = copy.deepcopy(fast)
    twin[0].weight.data.zero_()
    agrees(twin, x)
    agrees(fast, x)
    assert network[0].weight.any()
    assert next(twin.parameters()) is next(unwrapped(twin).parameters())


def test_pytorch_runs_the_rest_inside_the_same_plan(x):
    def forward(m, x, scale=1.0, extra=None):
        y = m.norm(m.first(x))
        y[:, 0] = 0
        a, b = m.second(y).view(len(x), 2, -1).unbind(1)
        return {"sum": a * scale + b, "both": (functional.softmax(a, 1), extra), "pooled": y.amax((2, 3))}

    parts = {"first": nn.Conv2d(3, 8, 3), "norm": nn.LocalResponseNorm(2), "second": nn.Conv2d(8, 4, 1)}
    fast = accelerate(Function(forward, **parts).eval())
    agrees(fast, x)
    agrees(fast, x, scale=2.0, extra=x)
    assert "norm: local_response_norm" in fast.fallbacks(x)
    assert not any("conv" in line for line in fast.fallbacks(x))


def operators_of_pytorch(call):
    with torch.profiler.profile() as profile, torch.no_grad():
        call()
    return {event.name for event in profile.events()}


def test_a_forward_that_reads_values_is_still_fused_between_the_reads(x):
    def forward(m, x):
        m.calls += 1
        y = m.first(x).relu()
        return m.second(y).relu() if x.sum() > 0 else m.second(y).sigmoid()

    fast = accelerate(Function(forward, first=nn.Conv2d(3, 8, 3), second=nn.Conv2d(8, 4, 3), calls=0).eval())
    assert fast.fallbacks(x) == ["sum", "gt"]
    for each in (x, -x):
        agrees(fast, each)
    assert fast.calls == 4
    assert not operators_of_pytorch(lambda: fast(x)) & {"aten::conv2d", "aten::relu", "aten::sigmoid"}


def test_padding_in_front_of_a_convolution_costs_nothing():
    fast = accelerate(timm.create_model("tf_efficientnet_b0").eval())
    assert fast.fallbacks(torch.randn(2, 3, 64, 96)) == []
    assert "pad" not in {layer.kind for layer in summary(unwrapped(fast), (3, 64, 96)).layers}


def test_a_detector_from_torchvision():
    torch.manual_seed(0)
    options = {"weights_backbone": None, "num_classes": 3, "min_size": 64, "max_size": 96}
    network = torchvision.models.detection.fcos_resnet50_fpn(**options, score_thresh=0.0).eval()
    fast, images = accelerate(network), [torch.rand(3, 64, 80)]
    with torch.no_grad():
        (ours,), (theirs,) = fast(images), network(images)
    torch.testing.assert_close(ours["scores"], theirs["scores"], atol=1e-3, rtol=0)
    assert not any("conv2d" in line for line in fast.fallbacks(images))


@pytest.mark.parametrize("seed", range(40))
def test_random_modules_that_change_between_calls(seed):
    random_modules.compare(seed)


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning", "ignore:.*torch.jit:FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.parametrize("make", [lambda m, x: torch.jit.script(m), lambda m, x: torch.jit.trace(m, x)])
def test_a_module_that_cannot_be_seen_into_is_pytorchs(network, x, make):
    agrees(accelerate(make(network, x)), x)


@pytest.mark.parametrize("engine", [accelerate, lambda module: freeze(module, torch.ones(1, 3, 12, 12), "float32")])
@torch.no_grad()
def test_a_compiled_function_inside_forward(network, x, engine):
    double = torch.compile(lambda y: y.mul_(2), backend="aot_eager")
    module = Function(lambda m, x: double(m.network(y := x + 1)) + double(y).mean(), network=network)
    expected = module(x)
    torch.testing.assert_close(engine(module)(x), expected, atol=2e-5, rtol=1e-4)


def test_a_failure_in_forward_leaves_nothing_behind(network, x):
    def forward(m, x):
        m.kept = m.network(x)
        raise KeyError

    fast = accelerate(Function(forward, network=network))
    with pytest.raises(KeyError):
        fast(x)
    assert type(fast.kept) is torch.Tensor
    torch.testing.assert_close(fast.kept, network(x), atol=2e-5, rtol=1e-4)


def test_other_types_and_empty_batches_are_pytorchs(network, x):
    agrees(accelerate(network), x[:0])
    agrees(accelerate(network[:1]), x[0])
    with torch.autocast("cpu"):
        assert accelerate(network)(x).dtype == torch.bfloat16
    agrees(accelerate(network.double()), x.double())


def test_where_generated_code_cannot_run_pytorch_does(network, x, monkeypatch):
    monkeypatch.setattr(runner, "kernels_can_run", lambda: False)
    assert "cannot run" in accelerate(network).fallbacks(x)[0]
    agrees(accelerate(network), x)


def test_inference_mode_and_nesting(network, x):
    with torch.inference_mode():
        agrees(accelerate(copy.deepcopy(network)), x + 1)
    outer = accelerate(nn.Sequential(accelerate(network), nn.ReLU()).eval())
    assert outer.fallbacks(x) == []
    agrees(outer, x)


def test_mistakes_get_pytorchs_own_errors(network):
    with pytest.raises(RuntimeError, match="channels"):
        accelerate(network)(torch.randn(1, 4, 12, 12))
    with pytest.raises(InputError, match="precision"):
        accelerate(network, "int8")


def test_the_methods_that_the_module_has_overridden_are_its_own():
    class Own(nn.Sequential):
        precision = "its own"

        def eval(self):
            heard.append("eval")
            return super().eval()

        def parameters(self):
            return self[1].parameters()

        def _apply(self, function):
            heard.append("moved")
            return super()._apply(function)

    heard, module = [], Own(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1))
    module.register_load_state_dict_post_hook(lambda *_: heard.append("loaded"))
    fast = accelerate(module)
    assert fast.eval().float().apply(lambda each: each is module and heard.append("applied")) is fast
    fast.load_state_dict(fast.state_dict())
    fast[0] = nn.Identity()
    assert heard == ["eval", "moved", "applied", "loaded"] and isinstance(module[0], nn.Identity)
    assert (len(list(fast.parameters())), fast.precision) == (2, "its own")
