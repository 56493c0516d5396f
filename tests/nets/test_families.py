import zlib

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from convolva import nets
from convolva.errors import InputError
from convolva.graph.nodes import Foreign
from convolva.graph.trace import trace
from convolva.nets.factory import as_defined

PUBLISHED = {
    "lenet": 61_706,
    "alexnet": 62_378_344,
    "zfnet": 62_378_344 - 96 * 3 * (11**2 - 7**2),
    "vgg11": 132_863_336,
    "vgg13": 133_047_848,
    "vgg16": 138_357_544,
    "vgg19": 143_667_240,
    "vgg16_bn": 138_365_992,
    "googlenet": 6_998_552,
    "resnet18": 11_689_512,
    "resnet34": 21_797_672,
    "resnet50": 25_557_032,
    "resnet101": 44_549_160,
    "resnet152": 60_192_808,
    "seresnet50": 28_088_024,
    "mobilenet_v1": 4_231_976,
    "mobilenet_v2": 3_504_872,
    "mobilenet_v3_large": 5_483_032,
    "convnext_tiny": 28_589_128,
}
# One of each family, at a small size that it accepts.
FAMILIES = {
    "lenet": 28,
    "alexnet": 63,
    "zfnet": 63,
    "vgg11": 32,
    "googlenet": 32,
    "resnet18": 32,
    "seresnet50": 32,
    "mobilenet_v1": 32,
    "mobilenet_v2": 32,
    "mobilenet_v3_large": 32,
    "convnext_tiny": 32,
}


def parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_parameter_counts(name):
    assert parameters(nets.outline(name)) == PUBLISHED[name]


def test_lenet_layer_by_layer():
    layers = [module for module in nets.outline("lenet").modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    assert list(map(parameters, layers)) == [156, 2_416, 48_120, 10_164, 850]


def test_googlenet_has_the_outputs_of_its_papers_table():
    net = nets.outline("googlenet")
    blocks = [module for module in net.modules() if isinstance(module, nets.Inception)]
    assert [block.outputs for block in blocks] == [256, 480, 512, 512, 512, 528, 832, 832, 1024]
    assert {block.five[1].conv.kernel_size for block in blocks} == {(5, 5)}
    assert [found.height for found in net.feature_maps((3, 224, 224))] == [112, 56, 28, 14, 7]


@pytest.mark.parametrize(("name", "sizes"), [("alexnet", [55, 27, 13, 6]), ("zfnet", [110, 26, 13, 6])])
def test_the_sizes_in_the_papers_figures(name, sizes):
    assert [found.height for found in nets.outline(name).feature_maps((3, 224, 224))] == sizes


@pytest.mark.parametrize("name", FAMILIES)
def test_any_classes_channels_and_size(name):
    size = FAMILIES[name] + 3, 2 * FAMILIES[name] + 1
    net = nets.create(name, classes=7, channels=5, size=size).eval()
    logits = net(torch.randn(2, 5, *size))
    assert logits.shape == (2, 7) and logits.isfinite().all()


@pytest.mark.parametrize(
    ("name", "least"), [("lenet", 12), ("alexnet", 63), ("zfnet", 53), ("vgg11", 32), ("convnext_tiny", 32)]
)
def test_too_small_an_input_is_told_the_least_that_works(name, least):
    nets.outline(name, size=least)
    with pytest.raises(InputError, match=f"at least {least}\\."):
        nets.outline(name, size=least - 1)


def test_feature_maps_leave_the_network_as_it_was():
    net = nets.create("resnet18")
    net.stages[0].eval()
    maps = net.feature_maps((3, 64, 96))
    assert [(m.channels, m.stride, m.width) for m in maps[1:]] == [
        (64, 4, 24),
        (128, 8, 12),
        (256, 16, 6),
        (512, 32, 3),
    ]
    assert not net.stages[0].training and net.stages[1].training
    assert not any(value for key, value in net.state_dict().items() if key.endswith("num_batches_tracked"))


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_learns_from_scratch(name):
    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(n_class=2, return_X_y=True))
    images = nn.functional.interpolate(images.view(-1, 1, 8, 8).float() / 6 - 0.8, FAMILIES[name], mode="bilinear")
    steps = 32 if name == "lenet" else 18  # sigmoids learn slowly, and LeNet's steps cost nothing
    order = torch.randperm(len(labels))  # the digits come writer by writer
    held_out, batches = order[:104], order[104:].view(-1, 16).repeat(2, 1)[:steps]
    net = nets.create(name, classes=2, channels=1, size=FAMILIES[name]).to(memory_format=torch.channels_last)
    # As in the recipes, the rate warms up and decays, and is low where large layers without batch norm would die.
    rate = 5e-5 if parameters(net) > 10**7 else 2e-4 if name == "googlenet" else 1e-3
    optimiser = torch.optim.Adam(net.parameters(), fused=True)
    for step, batch in enumerate(batches):
        optimiser.param_groups[0]["lr"] = rate * min((step + 1) / 4, (steps - step) / (steps - 3))
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(images[batch]), labels[batch]).backward()
        optimiser.step()
    for module in net.modules():  # no dropout, but the batch's own statistics: a few steps do not settle running ones
        module.training = isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)
    with torch.no_grad():
        assert (net(images[held_out]).argmax(1) == labels[held_out]).float().mean() > 0.8


@pytest.mark.parametrize("seed", range(3))
def test_gradients_do_not_explode_through_a_deep_network_without_shortcuts(seed):
    torch.manual_seed(seed)
    net, x = nets.create("mobilenet_v1", classes=2), torch.randn(8, 3, 64, 64, requires_grad=True)
    y = net.stages(x)
    dy = torch.randn_like(y)
    (dx,) = torch.autograd.grad(y, x, dy)
    assert (dx.norm() * x.std()) / (dy.norm() * y.std()) < 10  # it would be over 100 with every ReLU cut at the mean


@pytest.mark.parametrize("typed", ["ResNet-18", " resnet_18 ", "ResNet 18"])
def test_names_as_people_type_them(typed):
    assert nets.describe(typed) == nets.describe("resnet18")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"network": "resnet19"}, "Did you mean resnet1"),
        ({"network": "lenet", "classes": 0}, "classes must be at least 1"),
        ({"network": "lenet", "pretrained": True}, "no pretrained weights"),
        ({"network": "conv 64, dense 4096"}, "over the limit"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        nets.create(**arguments)


def test_saved_models_keep_fitting():
    """Model folders hold weights by these names, and must open in every later release."""
    line = "conv 8 2 same, bn, residual 9 se, bottleneck, separable, inverted, inception 8, vgg 4, se, dense 4, dense 2"
    names = [*FAMILIES, "vgg11_bn", line]
    keys = {name: [(key, *value.shape) for key, value in nets.outline(name).state_dict().items()] for name in names}
    assert zlib.crc32(repr(keys.pop("convnext_tiny")).encode()) == 1141147271
    assert zlib.crc32(repr(list(keys.values())).encode()) == 1790269738


@pytest.mark.parametrize("name", nets.NAMES)
def test_every_built_in_runs_wholly_on_our_kernels(name):
    description = nets.describe(name)
    for size in (description.size, 331):
        shape = description.channels, size, size
        graph = trace(as_defined(name, shape).eval(), shape)
        assert not [graph[index].op.name for index in graph.live() if isinstance(graph[index].op, Foreign)]
