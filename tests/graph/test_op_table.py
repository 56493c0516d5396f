"""One set of tests for every operation in the table, each against the PyTorch call that it is recognised in."""

from dataclasses import dataclass, replace

import pytest
import torch
from kernel_checks import Function, check_inference, check_training, error
from torch import nn
from torch.nn import functional

from convolva import summary
from convolva.graph import ops
from convolva.graph.costs import costs
from convolva.graph.fuse import fuse
from convolva.graph.ops.base import CoreOp, NativeOp
from convolva.graph.rules.table import RULES
from convolva.graph.serialise import from_json, to_json
from convolva.graph.trace import record, trace
from convolva.kernels.operations import pointwise
from convolva.kernels.operations.pointwise import Formula


def random_parameters(module):
    for parameter in module.parameters():
        parameter.data.uniform_(0.5, 2)
    return module


EXAMPLES = {
    ops.Activate: lambda: nn.LeakyReLU(0.3),
    ops.AdaptivePool: lambda: nn.AdaptiveMaxPool2d((3, 2)),
    ops.Add: lambda: Function(lambda _, x: x + x.tanh()),
    ops.BatchNorm: lambda: nn.BatchNorm2d(6),
    ops.Bilinear: lambda: nn.Upsample(scale_factor=(1.7, 0.6), mode="bilinear"),
    ops.ChannelSlice: lambda: Function(lambda _, x: x.tanh()[:, 1:4]),
    ops.Concat: lambda: Function(lambda _, x: torch.cat([x, x.tanh(), x], 1)),
    ops.Conv: lambda: nn.Conv2d(6, 4, (3, 2), (2, 1), (1, 0), groups=2),
    ops.ConvTranspose: lambda: nn.ConvTranspose2d(6, 4, (3, 2), (2, 1), (1, 0), (1, 0), groups=2),
    ops.Gate: lambda: Function(lambda _, x: x * x.mean((2, 3), keepdim=True)),
    ops.GroupNorm: lambda: nn.GroupNorm(2, 6),
    ops.LayerNorm: lambda: Function(
        lambda m, x: m.n(x.tanh().permute(0, 2, 3, 1)).permute(0, 3, 1, 2), n=nn.LayerNorm(6)
    ),
    ops.Pad: lambda: nn.ConstantPad2d((2, -1, 0, 3), 0.5),
    ops.Pool: lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    ops.Scale: lambda: Function(lambda m, x: x * m.factors, factors=nn.Parameter(torch.ones(6, 1, 1))),
    ops.Upsample: lambda: nn.Upsample((11, 9)),
}


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(2, 6, 8, 7)


@pytest.mark.parametrize("kind", ops.OPS, ids=lambda kind: kind.__name__)
class TestEveryOperation:
    @pytest.fixture
    def module(self, kind, x):
        return random_parameters(EXAMPLES[kind]())

    def test_its_shape_and_its_replay_are_pytorchs(self, kind, module, x):
        traced = record(module.double(), x.double(), dict(module.state_dict(keep_vars=True)))
        values = traced.weights | {0: x.double()}
        assert kind in {type(node.op) for node in traced.graph.nodes}
        for index, node in enumerate(traced.graph.nodes):
            if node.is_native:
                values[index] = node.op.replay([values[i] for i in node.inputs], [values.get(i) for i in node.weights])
                assert values[index].shape == node.shape
        assert error(values[traced.graph.outputs[0].node], module(x.double())) < 1e-14

    def test_forward(self, guarded, module, x):
        check_inference(module, x)

    def test_backward_is_ours_only_if_the_table_says_so(self, guarded, kind, module, x):
        check_training(module, x, native=kind.has_backward)

    def test_it_can_be_stored(self, module, x):
        graph = trace(module.eval(), x.shape[1:])
        assert from_json(to_json(graph)) == graph


@dataclass(frozen=True)
class Double(CoreOp):
    kind = "double"

    def forward(self, s, operands):
        pointwise.apply(s, Formula(operands.inputs[0], addend=operands.inputs[0]), operands.output)

    def backward(self, s, operands, dy, gradients):
        pointwise.apply(s, Formula(dy.image, addend=dy.image), dx := dy.image.blank())
        gradients.give(0, dx, owned=True)

    def replay(self, inputs, weights):
        return 2 * inputs[0]


def double(x):
    if torch.overrides.has_torch_function_unary(x):
        return torch.overrides.handle_torch_function(double, (x,), x)
    return 2 * x


def test_an_operation_is_a_class_a_line_in_the_table_and_a_rule(monkeypatch, x):
    monkeypatch.setattr(ops, "OPS", (*ops.OPS, Double))
    monkeypatch.setitem(RULES, double, lambda t, x: t.add(Double(), [t.image(x, "nchw")]))
    network = Function(lambda m, x: functional.silu(double(m.conv(x))), conv=nn.Conv2d(6, 5, 3))
    check_inference(network, x)
    check_training(network, x)
    assert [layer.kind for layer in summary(network, (6, 8, 7)).layers] == ["conv", "double", "silu"]


def with_op(op):
    graph = trace(nn.MaxPool2d(2), (3, 4, 4))
    return replace(graph, nodes=(graph[0], replace(graph[1], op=op)))


@pytest.mark.parametrize("consumer", [fuse, costs, to_json])
def test_an_operation_that_is_not_in_the_table_raises(consumer):
    with pytest.raises((NotImplementedError, TypeError), match="Double"):
        consumer(with_op(Double()))


def test_an_operation_with_no_way_to_run_raises(monkeypatch):
    class Idle(NativeOp):
        kind, replay = "idle", Double.replay

    monkeypatch.setattr(ops, "OPS", (*ops.OPS, Idle))
    with pytest.raises(NotImplementedError, match="idle has neither"):
        fuse(with_op(Idle()))
