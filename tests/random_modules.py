"""Random modules that do what real ones do besides calling layers, and a comparison of them with plain PyTorch.

Others are made of stock layers alone, whose Python `accelerate` skips, and are tampered with between calls.
`python tests/random_modules.py 5000` compares that many of each kind. The tests keep a sample.
"""

import random
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from unittest.mock import patch

import numpy as np
import torch
import torchvision
from torch import nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from convolva import accelerate
from convolva.engine.deferred import shortcuts
from convolva.nets import blocks

CHANNELS = 8
TOLERANCE = 2e-3  # a fault is of the order of 1, and a batch norm of nearly equal values magnifies rounding
GLOBALS = {"gain": 1.0}
script = getattr(torch.jit, "script", lambda code: code)  # PyTorch 2.16 has no TorchScript

with warnings.catch_warnings(action="ignore"):

    @script
    def swish(x):
        return x * x.sigmoid()

    @script
    def halve_in_place(x):
        return x.mul_(0.5)

    SCRIPTED = script(nn.Sequential(nn.Tanh(), nn.Identity()))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh() ** 3

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * 3 * x.tanh() ** 2 * (1 - x.tanh() ** 2)


STEPS = {}


def step(weight=1):
    """A step takes the module, its own layers, the newest tensor and an earlier one, and returns one like them."""
    return lambda function: STEPS.setdefault(function.__name__, (function, weight))


@step(8)
def conv(m, own, x, earlier):
    return own.conv(x)


@step(5)
def conv_norm_activation(m, own, x, earlier):
    return own.act(own.norm(own.conv(x)))


@step(2)
def shared_layers(m, own, x, earlier):
    return m.shared.norm(m.shared.conv(x))


@step(2)
def activation(m, own, x, earlier):
    return own.act(x)


@step(3)
def residual(m, own, x, earlier):
    y = own.norm(own.conv(x))
    y += earlier
    return y.relu_()


@step(2)
def add(m, own, x, earlier):
    return x + earlier


@step()
def gate(m, own, x, earlier):
    return x * own.dense(x.mean((2, 3))).sigmoid().view(len(x), -1, 1, 1)


@step()
def pool_and_enlarge(m, own, x, earlier):
    return functional.interpolate(functional.avg_pool2d(x, 2), size=x.shape[2:])


@step()
def max_pool(m, own, x, earlier):
    return functional.max_pool2d(own.conv(x) + m.ramp(x), 3, 1, 1).add_(1)


@step()
def pad(m, own, x, earlier):
    return functional.conv2d(functional.pad(x, (0, 2, 1, 1)), m.shared.wide)


@step()
def reflect_and_crop(m, own, x, earlier):
    return functional.pad(functional.pad(x, (1, 0, 0, 1), "reflect"), (0, -1, -1, 0))


@step()
def resize_and_back(m, own, x, earlier):
    return functional.interpolate(functional.interpolate(x, None, 1.5, "bilinear"), x.shape[2:], None, "bilinear", True)


@step()
def transposed_conv(m, own, x, earlier):
    return functional.conv_transpose2d(x, m.shared.wide, own.norm.bias, padding=1)


@step(2)
def group_norm(m, own, x, earlier):
    return own.act(functional.group_norm(x, 2, own.norm.weight, own.norm.bias))


@step()
def drop_channels(m, own, x, earlier):
    return functional.dropout2d(own.conv(x), 0.3, m.training, inplace=m.config.skips)


@step(2)
def drop_through_a_view(m, own, x, earlier):
    pooled = functional.adaptive_avg_pool2d(own.conv(x), 1)
    flat = functional.dropout(pooled.flatten(1), 0.3, m.training, inplace=True)
    if m.config.skips:
        m.log.append(pooled)
    return x * own.dense(flat).view(pooled.shape) + earlier * pooled


@step()
def swap_halves(m, own, x, earlier):
    first, second = x.chunk(2, 1)
    return torch.cat([second, first.relu()], 1)


@step()
def write_through_a_view_of_what_was_read(m, own, x, earlier):
    source = x.detach().clone()
    y = functional.avg_pool2d(source, 3, 1, 1)
    source[:, :2].zero_()
    return x + y + source[:, 1:2]


@step()
def write_through_a_slice(m, own, x, earlier):
    y = own.conv(x)
    y[:, : CHANNELS // 2].mul_(0.5)
    return y


@step()
def write_beside_a_view(m, own, x, earlier):
    y = own.conv(x)
    flat = y.flatten(1)
    y.relu_()
    return flat.reshape(y.shape) + earlier


@step()
def write_through_a_view(m, own, x, earlier):
    y = own.conv(x)
    y.permute(0, 2, 3, 1).relu_()
    return y


@step()
def overwrite_the_earlier(m, own, x, earlier):
    y = own.conv(x) + earlier
    earlier.mul_(0.5)
    return y


@step()
def channels_last_layers(m, own, x, earlier):
    y = functional.layer_norm(x.permute(0, 2, 3, 1), (CHANNELS,), own.norm.weight, own.norm.bias)
    return own.dense(y).permute(0, 3, 1, 2)


@step()
def change_the_layout(m, own, x, earlier):
    m.log.append(x.is_contiguous())
    return x.contiguous(memory_format=torch.channels_last) if x.is_contiguous() else x.contiguous()


@step()
def view_if_possible(m, own, x, earlier):
    try:
        return x.view(len(x), -1).tanh().view(x.shape)
    except RuntimeError:
        return -x


@step()
def scale(m, own, x, earlier):
    return x * own.norm.weight.view(1, -1, 1, 1)


@step(2)
def settings(m, own, x, earlier):
    if m.config.skips:
        return x
    gain = m.gains[0] * m.table["gain"] * float(m.array[0]) * type(m).gain * GLOBALS["gain"]
    return functional.leaky_relu(own.conv(x), m.config.leak) * gain


@step()
def branch_on_a_value(m, own, x, earlier):
    return own.conv(x) if x[0, 0, 0, 0] > 0.123 else x.tanh()


@step()
def divide_by_a_value(m, own, x, earlier):
    return x / (1 + float(x.detach().abs().max()))


@step()
def branch_on_identity(m, own, x, earlier):
    return own.conv(x) if x is earlier else own.conv(x) - earlier


@step()
def count(m, own, x, earlier):
    m.config.calls += 1
    return x.relu() if m.config.calls % 2 else x.sigmoid()


@step()
def draw(m, own, x, earlier):
    noise = torch.randn(x.shape, generator=m.generator) * m.rng.random()
    return functional.dropout(x, 0.3, m.training) + noise


@step(2)
def store(m, own, x, earlier):
    m.log.append(x)
    return x


@step()
def store_a_view(m, own, x, earlier):
    m.log.append(own.conv(x).permute(0, 2, 3, 1))
    return x


@step()
def read_statistics(m, own, x, earlier):
    before = own.norm.running_mean.clone()
    return own.norm(x) + (own.norm.running_mean - before).view(1, -1, 1, 1) * 10


@step()
def change_a_weight_after_its_use(m, own, x, earlier):
    y = own.conv(x)
    own.conv.bias.data += 0.1
    return y


@step()
def script_changes_a_weight_after_its_use(m, own, x, earlier):
    bias = own.conv.bias.data
    y = own.conv(x)
    halve_in_place(bias)
    return y


@step()
def reuse_a_numpy_buffer(m, own, x, earlier):
    buffer = np.ones(x.shape, np.float32)
    y = functional.conv2d(torch.from_numpy(buffer), m.shared.wide.detach(), padding=1)
    buffer[:] = 5
    return y + x


@step()
def cut_the_gradient(m, own, x, earlier):
    y = own.conv(x)
    y.detach_()
    return y + x


@step()
def without_gradients(m, own, x, earlier):
    with torch.no_grad():
        y = own.conv(x).relu()
    return y + x


@step()
def in_inference_mode(m, own, x, earlier):
    with torch.inference_mode():
        y = own.conv(swish(own.conv(x.detach() + 0)))
    return SCRIPTED(y.clone()) + x


@step()
def in_autocast(m, own, x, earlier):
    y = own.conv(x)
    with torch.autocast("cpu"):
        m.log.append(own.conv(y).dtype)
    return y


@step()
def hook_a_tensor(m, own, x, earlier):
    y = own.conv(x)
    if y.requires_grad:
        y.register_hook(lambda gradient: gradient * 0.5)
    return y.relu()


@step()
def scripted(m, own, x, earlier):
    return swish(x)


@step()
def scripted_in_place(m, own, x, earlier):
    return halve_in_place(own.conv(x))


@step()
def scripted_module(m, own, x, earlier):
    return SCRIPTED(x)


@step()
def custom_function(m, own, x, earlier):
    return Cube.apply(x) + Reverse.apply(earlier)


@step()
def gradient_of_a_captured_tensor(m, own, x, earlier):
    y = own.conv(x)
    z = Reverse.apply(y)
    if y.requires_grad:
        y.register_hook(lambda gradient: m.gradients.append(gradient.clone()))
    return z + y.relu()


@step()
def checkpointed(m, own, x, earlier):
    return checkpoint(lambda y: own.conv(y).tanh(), x, use_reentrant=False)


@step()
def on_another_thread(m, own, x, earlier):
    with ThreadPoolExecutor(1) as pool:
        m.log.append(pool.submit(lambda: float(x.detach().abs().sum())).result())
    return x


@step()
def computed_weights(m, own, x, earlier):
    weight = m.shared.wide[:, : CHANNELS // 2] * earlier.mean().cos()
    return functional.conv2d(x, weight, padding=1, groups=2) + functional.conv2d(
        x, m.shared.wide[..., ::2, ::2], padding=1, dilation=2
    )


class Layers(nn.Module):
    def __init__(self, rng):
        super().__init__()
        size, groups = rng.choice([(1, 1), (3, 1), (3, 1), (3, CHANNELS), (5, 2)])
        self.conv = nn.Conv2d(CHANNELS, CHANNELS, size, padding=size // 2, groups=groups)
        self.norm = nn.BatchNorm2d(CHANNELS, momentum=rng.choice([0.1, 0.1, 0.1, None]))
        self.norm.bias.data.fill_(0.05)  # a constant channel would land on ReLU's corner, where rounding decides
        self.act = rng.choice([nn.ReLU(), nn.ReLU(True), nn.SiLU(), nn.GELU(), nn.Hardswish(True), nn.Tanh()])
        self.dense = nn.Linear(CHANNELS, CHANNELS)


class Random(nn.Module):
    gain = 1.0

    def __init__(self, seed):
        super().__init__()
        self.rng, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        torch.manual_seed(seed)
        names = self.rng.choices(list(STEPS), [weight for _, weight in STEPS.values()], k=self.rng.randint(2, 8))
        self.plan = [(name, self.rng.random() < 0.4) for name in names]  # and whether its input becomes the earlier one
        self.own, self.shared = nn.ModuleList(Layers(self.rng) for _ in names), Layers(self.rng)
        self.shared.wide = nn.Parameter(torch.randn(CHANNELS, CHANNELS, 3, 3) / 8)
        self.gains, self.table, self.array = [1.0], {"gain": 1.0}, np.ones(1)
        self.config = types.SimpleNamespace(skips=False, leak=0.1, calls=0)
        self.log, self.gradients = [], []

    def ramp(self, x):
        """It breaks ties, which rounding would break one way here and another way there."""
        return torch.linspace(0, 1, x[0, 0].numel()).view(x.shape[2:])

    def forward(self, x):
        earlier = x = x * 1
        for (name, remembers), own in zip(self.plan, self.own, strict=True):
            x, earlier = STEPS[name][0](self, own, x, earlier), x if remembers else earlier
        return {"x": x, "mean": x.mean((2, 3))}


def change(m, rng):
    """One of the things that people do to a module between two calls."""
    own, value = rng.choice([*m.own, m.shared]), rng.uniform(0.5, 1.5)
    weight = own.conv.weight

    def by_numpy():
        weight.detach().numpy().flat[rng.randrange(weight.numel())] += 3

    def by_dlpack():
        np.asarray(torch.from_dlpack(own.norm.running_var))[0] *= 9

    def replace_a_layer():
        torch.manual_seed(rng.randrange(1000))
        own.conv = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=2, dilation=2)

    def step_an_optimiser():
        if graded := [p for p in m.parameters() if p.requires_grad and p.is_contiguous()]:
            for p in graded:
                p.grad = torch.full_like(p, value)
            torch.optim.SGD(graded, 0.01, fused=True).step()

    rng.choice(
        [
            lambda: m.gains.__setitem__(0, value),
            lambda: m.table.update(gain=value),
            lambda: m.array.fill(value),
            lambda: setattr(m.config, "skips", not m.config.skips),
            lambda: setattr(m.config, "leak", value),
            lambda: setattr(Random, "gain", value),
            lambda: GLOBALS.update(gain=value),
            lambda: m.train(not m.training),
            lambda: vars(own.norm).update(training=not own.norm.training),
            lambda: setattr(own.norm, "eps", value),
            lambda: weight.data.clamp_(-0.05, 0.05),
            lambda: setattr(weight, "data", weight.data.transpose(2, 3)),
            lambda: weight.requires_grad_(not weight.requires_grad),
            lambda: own.to(memory_format=torch.channels_last),
            lambda: own.conv.register_forward_hook(lambda _, inputs, y: y * value),
            lambda: own.norm.register_forward_hook(lambda _, inputs, y: m.log.append(y)),
            lambda: own.conv.register_forward_pre_hook(lambda _, inputs: inputs[0].relu()),
            lambda: own.dense.register_full_backward_hook(lambda _, dx, dy: m.gradients.append(dy[0].clone())),
            lambda: nn.utils.parametrizations.weight_norm(own.dense) if type(own.dense) is nn.Linear else None,
            lambda: setattr(own, "act", nn.LeakyReLU(value)),
            lambda: m.plan.reverse(),
            by_numpy,
            by_dlpack,
            replace_a_layer,
            step_an_optimiser,
        ]
    )()


def observe(call, m, x, mode, seed):
    """All that can be seen of one call, by name."""
    torch.manual_seed(seed)
    m.zero_grad()
    m.log.clear()
    m.gradients.clear()
    x = x.clone().requires_grad_(mode in ("backward", "twice"))
    with {"no_grad": torch.no_grad, "inference": torch.inference_mode}.get(mode, nullcontext)():
        outputs = call(x)
    outputs = outputs if isinstance(outputs, dict) else {"x": outputs}
    seen = outputs | {f"log {i}": item for i, item in enumerate(m.log)} | {"drawn": torch.rand(1)}
    seen |= {
        f"kind of {name}": (type(y), y.requires_grad, y.is_contiguous())
        for name, y in seen.items()
        if torch.is_tensor(y)
    }
    seen |= {name: buffer.clone() for name, buffer in m.named_buffers()} | {"calls": m.config.calls}
    stored = [y for y in (outputs["x"], *m.log) if torch.is_tensor(y) and y.requires_grad]
    if stored and mode != "forward":
        loss = sum((y * torch.randn(y.shape)).sum() for y in stored)
        for y in stored:
            y.retain_grad()
        try:
            if mode == "twice":
                (dx,) = torch.autograd.grad(loss, x, create_graph=True, allow_unused=True)
                loss = loss if dx is None else loss + dx.tanh().sum()
            loss.backward()
        except RuntimeError as error:
            return seen | {"failure": str(error)}
        gradients = {"input": x.grad} | {name: p.grad for name, p in m.named_parameters()}
        if mode != "twice":  # where it depends on whether a derivative is written in terms of its input or its output
            gradients |= {f"stored {i}": y.grad for i, y in enumerate(stored)}
        seen |= {f"gradient of {name}": g for name, g in (gradients | dict(enumerate(m.gradients))).items()}
    return seen


def differences(ours, theirs):
    if "failure" in theirs:  # PyTorch refuses a gradient whose tensors were overwritten, where we may have kept them
        ours = {name: ours.get(name) for name in theirs} | {"failure": theirs["failure"]}
    # A gradient that should cancel to nothing, such as a bias's before a batch norm, is held to the others' size.
    floor = max(
        (float(y.detach().norm()) for name, y in theirs.items() if "gradient" in name and y is not None), default=0
    )
    for name in ours.keys() | theirs.keys():
        a, b = ours.get(name), theirs.get(name)
        if "gradient" in name and (a is None) != (b is None) and "failure" not in ours:
            a, b = (torch.zeros(()) if y is None else y.abs().max() for y in (a, b))  # no gradient, or one of zeros
        if isinstance(a, float) and isinstance(b, float):
            a, b = torch.tensor(a), torch.tensor(b)
        if torch.is_tensor(a) and torch.is_tensor(b) and a.shape == b.shape:
            size = max(float(b.detach().float().norm()), 0.1 * floor * ("gradient" in name), 0.01)
            if not (error := float((a - b).detach().float().norm()) / size) < TOLERANCE:
                yield f"{name} is off by {error:.2g}"
        elif torch.is_tensor(a) or torch.is_tensor(b) or a != b:
            yield f"{name} is {str(a)[:120]}, not {str(b)[:40]}"


def disagreement(fast, twins, x, mode, seed):
    with warnings.catch_warnings(action="ignore"):
        theirs = observe(twins[1], twins[1], x, mode, seed)
        return sorted(differences(observe(fast, twins[0], x, mode, seed), theirs))


def compare(seed, calls=5):
    """Raises an AssertionError where an accelerated module and its plain twin differ."""
    rng, twins = random.Random(seed), (Random(seed), Random(seed))
    fast, shape = accelerate(twins[0]), (rng.choice([2, 3]), CHANNELS, rng.choice([4, 7]), 6)
    layout = rng.choice([torch.contiguous_format, torch.channels_last])
    modes = rng.sample(["no_grad", "inference", "forward", "weights", "backward", "backward", "twice"], 2)
    if "on_another_thread" in dict(twins[0].plan):  # PyTorch can fail to differentiate twice what two threads have made
        modes = [mode.replace("twice", "backward") for mode in modes]
    for m in twins:
        m.train(seed % 2 == 0)
    for number in range(calls):
        x, mode = torch.randn(shape).contiguous(memory_format=layout), rng.choice(modes)
        found = disagreement(fast, twins, x, mode, seed + number)
        assert not found, f"seed {seed}, call {number} ({mode}), {[name for name, _ in twins[0].plan]}: {found[:2]}"
        for _ in range(rng.randint(0, 2)):
            state = rng.random()
            for m in twins:
                change(m, random.Random(state))
    Random.gain = GLOBALS["gain"] = 1.0


STOCK_BLOCKS = [
    lambda: blocks.BasicBlock(CHANNELS, CHANNELS, excite=True),
    lambda: blocks.InvertedResidual(CHANNELS, CHANNELS, 2 * CHANNELS),
    lambda: blocks.Inception(CHANNELS, 2, 2, 2, 2, 2, 2),
    lambda: torchvision.models.resnet.BasicBlock(CHANNELS, CHANNELS),
    lambda: torchvision.ops.SqueezeExcitation(CHANNELS, 4),
    lambda: nn.AvgPool2d(3, 1, 1),
    lambda: nn.GELU(),
]


def stock(seed):
    """A network in which all the code is PyTorch's or ours."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layers = blocks.named(
        conv=nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1),
        norm=nn.BatchNorm2d(CHANNELS),
        act=nn.LeakyReLU(0.3),
        skip=blocks.Residual(nn.LeakyReLU(0.2), activation=None),
        body=nn.Sequential(*(make() for make in rng.choices(STOCK_BLOCKS, k=rng.randint(0, 2)))),
        block=torchvision.models.mobilenetv2.InvertedResidual(CHANNELS, CHANNELS, 1, 1),
        pool=blocks.GlobalAveragePool(),
        drop=nn.Dropout(0.0),
        dense=nn.Linear(CHANNELS, CHANNELS),
        last=nn.Tanh(),
    )
    m = nn.Sequential(layers).eval()
    m.drop.train()
    m.conv.stride = [1, 1]
    for norm in (each for each in m.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.bias.data.uniform_(0.05, 0.2)
    m.log, m.gradients, m.config = [], [], types.SimpleNamespace(calls=0)
    return m


def halved(function):
    return lambda *args, **kwargs: function(*args, **kwargs) * 0.5


def halving(owner, name):
    return patch.object(owner, name, halved(getattr(owner, name)))


def swap_by_name(table, first, second):
    """The values keep their order."""
    names = {first: second, second: first}
    items = [(names.get(name, name), value) for name, value in table.items()]
    table.clear()
    table.update(items)


def swapping_the_tensors(m):
    m.zero_grad()
    torch.utils.swap_tensors(m.dense.weight, nn.Parameter(m.dense.weight.detach().T.clone()))


class Halved(nn.LeakyReLU):
    forward = halved(nn.LeakyReLU.forward)


class Counting:
    """A setting that is true at every third reading."""

    def __init__(self):
        self.reads = 0

    def __bool__(self):
        self.reads += 1
        return self.reads % 3 == 0


# Each changes what a `stock` network does. One that returns a context manager is undone by that.
TAMPERING = {
    "class forward": lambda m: halving(nn.Conv2d, "forward"),
    "inherited forward": lambda m: halving(nn.Sequential, "forward"),
    "our forward": lambda m: halving(blocks.GlobalAveragePool, "forward"),
    "torchvision's forward": lambda m: halving(type(m.block), "forward"),
    "instance forward": lambda m: halving(m.dense, "forward"),
    "helper method": lambda m: halving(m.conv, "_conv_forward"),
    "inherited method": lambda m: halving(nn.Linear, "_call_impl"),
    "special method": lambda m: halving(nn.Linear, "__call__"),
    "compiled call": lambda m: patch.object(m.act, "_compiled_call_impl", halved(m.act.forward)),
    "code": lambda m: replacing(nn.Tanh.forward, "__code__", nn.Sigmoid.forward.__code__),
    "functional": lambda m: halving(functional, "conv2d"),
    "functional in Python": lambda m: halving(functional, "batch_norm"),
    "another functional": lambda m: patch.object(functional, "leaky_relu", functional.elu),
    "function of torch": lambda m: patch.object(torch, "tanh", torch.sigmoid),
    "method of tensors": lambda m: halving(torch.Tensor, "mean"),
    "global": lambda m: patch.object(nn.modules.linear, "F", types.SimpleNamespace(linear=halved(functional.linear))),
    "class property": lambda m: patch.object(nn.LeakyReLU, "negative_slope", property(lambda _: 0.9), create=True),
    "subclass": lambda m: replacing(m.act, "__class__", Halved),
    "dictionary": lambda m: replacing(m.act, "__dict__", vars(m.act) | {"negative_slope": 0.8}),
    "stride": lambda m: patch.object(m.conv, "stride", (2, 1)),
    "stride in its list": lambda m: m.conv.stride.__setitem__(1, 3 - m.conv.stride[1]),
    "padding mode": lambda m: patch.object(m.conv, "padding_mode", "reflect"),
    "eps": lambda m: setattr(m.norm, "eps", m.norm.eps + 1),
    "p": lambda m: patch.object(m.drop, "p", 0.5),
    "in place": lambda m: patch.object(m.skip.body, "inplace", True),
    "branch": lambda m: setattr(m.block, "use_res_connect", not m.block.use_res_connect),
    "setting with state": lambda m: patch.object(m.block, "use_res_connect", Counting()),
    "setting in an array": lambda m: patch.object(m.block, "use_res_connect", np.zeros(1)),
    "mode": lambda m: patch.object(m.norm, "training", True),
    "new child": lambda m: m.body.append(nn.Sigmoid()),
    "replaced child": lambda m: setattr(m, "last", nn.SiLU() if type(m.last) is nn.Tanh else nn.Tanh()),
    "swapped children": lambda m: patch.dict(m._modules, dense=m.last, last=m.dense),
    "swapped names": lambda m: swap_by_name(m.norm._parameters, "weight", "bias"),
    "hook": lambda m: m.norm.register_forward_hook(lambda _, inputs, y: m.log.append(y)),
    "pre-hook": lambda m: m.register_forward_pre_hook(lambda _, inputs: -inputs[0]),
    "backward hook": lambda m: m.dense.register_full_backward_hook(lambda _, dx, dy: m.gradients.append(dy[0])),
    "global hook": lambda m: register_module_forward_hook(lambda layer, _, y: -y if layer is m.act else y),
    "parametrization": lambda m: nn.utils.parametrize.register_parametrization(m.conv, "weight", nn.Softsign()),
    "new parameter": lambda m: setattr(m.dense, "bias", nn.Parameter(m.dense.bias.detach() + 1)),
    "no parameter": lambda m: patch.dict(m.dense._parameters, bias=None),
    "tied parameters": lambda m: patch.dict(m.dense._parameters, bias=m.norm.weight),
    "new buffer": lambda m: setattr(m.norm, "running_mean", m.norm.running_mean + 0.3),
    "values": lambda m: m.dense.weight.data.neg_(),
    "strides": lambda m: setattr(m.dense.weight, "data", m.dense.weight.data.T),
    "negated view": lambda m: replacing(m.dense.weight, "data", torch._neg_view(m.dense.weight.data)),
    "swapped tensors": swapping_the_tensors,
    "frozen": lambda m: m.dense.weight.requires_grad_(not m.dense.weight.requires_grad),
}


def replacing(owner, name, value):
    """`patch.object`, for an attribute that cannot be deleted."""
    (undo := ExitStack()).callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
    return undo


def tampered(name, twins):
    undo = ExitStack()
    for m in twins:
        if hasattr(result := TAMPERING[name](m), "__exit__"):
            undo.enter_context(result)
    return undo


def on_a_kink(m, x, seed):
    """Whether an input of a ReLU is within rounding of zero, where either slope is a right gradient."""
    nearest = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("relu", "leaky_relu", "hardtanh"):
                nearest.append(args[0].abs().where(args[0] != 0, 1).min())
            return function(*args, **(kwargs or {}))

    torch.manual_seed(seed)
    with torch.no_grad(), Watch():
        m(x.clone())
    return min(nearest) < torch.finfo().eps


def compare_stock(seed, rounds=3):
    """`compare`, with enough calls before each change for the Python to be skipped."""
    rng, twins = random.Random(seed), (stock(seed), stock(seed))
    fast, names = accelerate(twins[0]), rng.sample(sorted(TAMPERING), rounds)
    mode = rng.choice(["no_grad", "inference", "weights", "backward", "twice"])
    layout = rng.choice([torch.contiguous_format, torch.channels_last])

    def check(calls):
        for _ in range(calls):
            x = torch.randn(2, CHANNELS, 5, 6).contiguous(memory_format=layout)
            found = disagreement(fast, twins, x, mode, draw := rng.randrange(1000))
            if found and all(on_a_kink(m, x, draw) for m in twins):  # both, since a call may move their statistics
                found = [line for line in found if not line.startswith("gradient of")]
            assert not found, f"seed {seed} ({mode}), {name} of {names}: {found[:2]}"

    with patch.object(shortcuts, "_PERIOD", 1):
        for name in names:
            check(3)
            with tampered(name, twins):
                check(rng.choice([1, 4]))
        check(1)


if __name__ == "__main__":
    failures = 0
    for seed in range(*map(int, sys.argv[1:])):
        for comparison in (compare, compare_stock):
            try:
                comparison(seed)
            except Exception as error:
                failures += 1
                print(f"{comparison.__name__}({seed}): {type(error).__name__}: {error}"[:600], flush=True)
    sys.exit(f"{failures} failed" if failures else 0)
