import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from convolva import nets, ops
from convolva.errors import InputError
from convolva.nets.line import as_written

LAYERS = [
    "conv 6 3x2 stride=2x1",
    "conv 8 4 same stride=2",
    "conv 4 3 dilation=2 pad=1x0",
    "maxpool 3 stride=2 pad=1",
    "avgpool 2x1",
    "bn",
    "tanh",
    "dropout 0.1",
    "residual 8 stride=2 se",
    "residual repeat=2",
    "bottleneck 12",
    "separable 6 5x5 stride=2",
    "inverted 4 expand=2 stride=2",
    "inception 9",
    "inception 1 2 3 1 2 3",
    "vgg 4 1",
    "se",
]


@given(st.lists(st.sampled_from(LAYERS), max_size=4), st.integers(40, 50), st.integers(40, 50))
def test_the_worked_out_shapes_are_the_real_ones(layers, height, width):
    net = nets.create(", ".join([*layers, "dense 5", "relu", "dense 3"]), channels=2, size=(height, width))
    assert net(torch.zeros(2, 2, height, width)).shape == (2, 3)


@given(st.text("conv dense gap pad=x0123-,.", max_size=30))
def test_any_text_is_a_network_or_a_message(text):
    try:
        net = nets.outline(f"conv 2, {text}", size=8)
    except InputError as error:
        assert str(error).startswith("Layer ")
    else:
        assert net.classifier.in_features > 0


def test_a_line_can_spell_lenet():
    line = (
        "conv 6 5x5 pad=2, sigmoid, avgpool 2, conv 16 5x5, sigmoid, avgpool 2, dense 120, sigmoid, dense 84, sigmoid"
    )
    torch.manual_seed(0)
    typed = nets.create(f"{line}, dense 10, softmax", channels=1, size=28)
    torch.manual_seed(0)
    built_in = nets.create("lenet")
    x = torch.randn(2, 1, 28, 28)
    assert torch.equal(typed(x), built_in(x))
    assert typed.feature_maps((1, 28, 28))[-1].stride == 4


def test_a_layer_is_an_activation_of_a_correlation_plus_a_bias():
    layer = as_written("conv 4 4x3 same stride=2, relu", (3, 9, 10)).double()
    (conv,) = (module for module in layer.modules() if isinstance(module, nn.Conv2d))
    x = torch.randn(3, 9, 10, dtype=torch.float64)
    expected = torch.from_numpy(ops.correlate(x, conv.weight.detach(), "same", 2)) + conv.bias[:, None, None]
    torch.testing.assert_close(layer(x), expected.relu())


@pytest.mark.parametrize(
    "typed",
    [
        "Conv2D 8 5 \N{MULTIPLICATION SIGN} 5 padding = 2; ReLU;\r\n max_pool 2x2,\n gap, FC 3,",
        "conv filters=8 kernel=5 same, relu, pool, gap, linear 3",
    ],
)
def test_lines_as_people_type_them(typed):
    assert str(nets.outline(typed)) == str(nets.outline("conv 8 5x5 pad=2, relu, maxpool 2, gap, dense 3"))


def test_the_classifier_follows_the_classes():
    assert nets.outline("conv 8, gap, dense 10", classes=3).classifier.weight.shape == (3, 8)
    assert nets.outline("conv 8, relu", classes=3).classifier.weight.shape == (3, 8)
    assert nets.outline("conv 8, gap, dense 20, relu", classes=3).classifier.weight.shape == (3, 20)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("conv 8 5x5, maxpool 2, conv 4 7x7", 'Layer 3, "conv 4 7x7", is reached by 8x6x6 and needs at least 8x7x7'),
        ("maxpool 4 repeat=3", 'Layer 1, "maxpool 4 repeat=3", is reached by 3x1x1 and needs at least 3x4x4'),
        ("gap, conv 8", 'Layer 2, "conv 8", is reached by a vector of 3 and needs a map'),
        ("conv 8 groups=2", "is reached by 3x16x16 and needs channels and filters in multiples of 2"),
        ("conv 8, rleu", "Did you mean relu"),
        ("conv, relu", "needs a number for its filters"),
        ("conv 3x3 8", "for its filters, not '3x3'"),
        ("conv 8 strid=2", "has no use for 'strid='. It is written: conv FILTERS"),
        ("conv 8 relu", "for its kernel, not 'relu'"),
        ("conv 8 same pad=1", "pad twice"),
        ("maxpool 2 same", "equally on both sides"),
        ("dropout 50", "from 0 to below 1"),
        ("separable 8 4x4", "odd size"),
        ("relu repeat=999999", "limit of 2,000 layers"),
        ("dense " + "9" * 5000, "to 1,000,000"),
        ("conv 1000000, conv 1000000 1000000 same", "more weights than can be counted"),
        (", ,", "no layers"),
    ],
    ids=lambda text: text[:24],
)
def test_mistakes_are_named(line, message):
    with pytest.raises(InputError, match=re.escape(message)):
        nets.outline(line, size=16)
