"""Weights saved by timm and torchvision, with random values so that nothing is downloaded."""

from dataclasses import replace

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

from convolva import nets
from convolva.errors import InputError
from convolva.nets.factory import key_maps
from convolva.nets.loading import load
from convolva.tasks.network import LinearHead, TaskNetwork


def scrambled(module):
    """With every norm and layer scale different, so that two of them changing places would show."""
    torch.manual_seed(0)
    for name, parameter in module.named_parameters():
        if name.endswith("layer_scale"):
            nn.init.uniform_(parameter, 0.5, 1)
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d | nn.LayerNorm):
            nn.init.uniform_(norm.weight, 0.5, 1)
            nn.init.uniform_(norm.bias, -0.5, 0.5)
            norm.momentum = 1.0
    with torch.no_grad():
        module.train()(torch.randn(4, 3, 64, 64))
    return module.eval()


@torch.no_grad()
def assert_same_logits(ours, theirs, size=64):
    x = torch.randn(2, 3, size, size)
    expected = theirs.eval()(x)
    assert (ours.eval()(x) - expected).norm() < 1e-4 * expected.norm()


@pytest.fixture(scope="module")
def resnet():
    return scrambled(torchvision.models.resnet18(num_classes=7))


@pytest.fixture(scope="module")
def resnet_file(resnet, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "resnet18.pth"
    torch.save(resnet.state_dict(), path)
    return path


def filled(name, theirs, keys=None, size=None):
    """Sorted, because the order of a file's layers must not matter."""
    ours = nets.outline(name, size=size)
    load(ours, dict(sorted(theirs.state_dict().items())), None, key_maps(nets.describe(name)), keys)
    return ours


def timms(name):
    return timm.create_model(nets.describe(name).weights.source.removeprefix("timm/"))


@pytest.mark.parametrize("name", ["resnet34", "resnet50", "mobilenet_v2", "mobilenet_v3_large", "convnext_tiny"])
def test_torchvisions_definitions(name):
    theirs = scrambled(torchvision.models.get_model(name))
    assert_same_logits(filled(name, theirs), theirs)


@pytest.mark.parametrize(
    "name", ["resnet18", "resnet50", "seresnet50", "mobilenet_v1", "mobilenet_v2", "mobilenet_v3_large", "vgg11_bn"]
)
def test_timms_definitions(name):
    theirs = scrambled(timms(name))
    assert_same_logits(filled(name, theirs, size=64), theirs)


@pytest.mark.parametrize(
    "name", [n for n in nets.NAMES if nets.describe(n).weights and nets.describe(n).kind != "timm"]
)
def test_every_depth_has_the_names_and_shapes_of_both_libraries(name):
    """On the meta device, where the largest cost nothing."""
    with torch.device("meta"):
        definitions = {"timm": timms(name)}
        if name in torchvision.models.list_models():
            definitions["torchvision"] = torchvision.models.get_model(name)
    assert definitions.keys() <= key_maps(nets.describe(name)).keys()
    for library, theirs in definitions.items():
        sizes = [sorted(map(torch.numel, net.parameters())) for net in (filled(name, theirs, library), theirs)]
        assert sizes[0] == sizes[1]


def test_vgg_with_batch_norm_on_a_small_input():
    theirs = scrambled(torchvision.models.vgg11_bn(init_weights=False))
    ours = filled("vgg11_bn", theirs, size=96)
    assert ours.pool.dense[1].in_features == 512 * 3 * 3
    assert_same_logits(ours, theirs, size=96)


def test_a_state_dict_keeps_its_own_classes(resnet, resnet_file):
    assert_same_logits(nets.create("resnet18", weights=resnet_file), resnet)
    assert_same_logits(nets.create("timm:resnet18", weights=resnet_file), resnet)


def test_other_classes_change_only_the_classifier(resnet_file):
    kept, changed = (nets.create("resnet18", classes, weights=resnet_file).eval() for classes in (7, 3))
    x = torch.randn(1, 3, 32, 32)
    assert changed(x).shape == (1, 3) and torch.equal(kept.features(x), changed.features(x))
    assert all(parameter.requires_grad for parameter in changed.parameters())


@pytest.mark.parametrize("channels", [1, 4])
def test_other_channels_see_grey_as_rgb_does(resnet, resnet_file, channels):
    grey = torch.randn(1, 1, 32, 32)
    net = nets.create("resnet18", channels=channels, weights=resnet_file).eval()
    torch.testing.assert_close(net(grey.repeat(1, channels, 1, 1)), resnet(grey.repeat(1, 3, 1, 1)), atol=1e-4, rtol=0)


def test_a_half_precision_checkpoint_from_data_parallel(resnet, tmp_path):
    state = {f"module.{key}": value.half() for key, value in resnet.state_dict().items() if value.ndim}
    torch.save({"epoch": 3, "state_dict": state}, tmp_path / "checkpoint.tar")
    weight = nets.create("resnet18", weights=tmp_path / "checkpoint.tar").classifier.weight
    torch.testing.assert_close(weight, resnet.fc.weight.half().float())


@pytest.mark.parametrize("name", ["mobilenet_v2", "conv 4, bn, residual 8, gap, dense 3", "timm:test_resnet"])
def test_our_own_files(name, tmp_path):
    saved = scrambled(nets.create(name, size=64))
    save_file(saved.state_dict(), tmp_path / "weights.bin")
    loaded = nets.create(name, size=64, weights=tmp_path / "weights.bin")
    (tmp_path / "weights.bin").write_bytes(b"")
    assert_same_logits(loaded, saved)


def test_the_weights_of_a_trained_classifier(tmp_path):
    net = nets.create("lenet", classes=3, channels=3, size=64)
    trained = TaskNetwork(net.stages, LinearHead(1, net.pool, net.classifier))
    save_file(trained.state_dict(), tmp_path / "weights.safetensors")
    assert_same_logits(nets.create("lenet", channels=3, size=64, weights=tmp_path / "weights.safetensors"), trained)


def test_torchvisions_inception_with_its_auxiliary_head(tmp_path):
    theirs = torchvision.models.inception_v3(num_classes=4, init_weights=False)
    torch.save(theirs.state_dict(), tmp_path / "inception.pth")
    assert_same_logits(nets.create("inception_v3", size=75, weights=tmp_path / "inception.pth"), theirs, size=75)


@pytest.mark.parametrize("name", ["resnet34", "lenet", "timm:resnet10t"])
def test_another_networks_weights_are_refused(resnet_file, name):
    with pytest.raises(InputError, match=f"resnet18.pth does not fit {name}"):
        nets.create(name, weights=resnet_file)


def test_the_right_shapes_in_the_right_order_are_not_enough(resnet, tmp_path):
    """Layers of the same shapes may be wired in another way, which only their names give away."""
    torch.save({key.replace("layer", "stage"): value for key, value in resnet.state_dict().items()}, tmp_path / "a.pth")
    with pytest.raises(InputError, match=r"does not fit resnet18: it has no layer layer1\.0\.conv1"):
        nets.create("resnet18", weights=tmp_path / "a.pth")
    layers = [layer for layer in nets.create("lenet").modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    torch.save(nn.Sequential(*layers).state_dict(), tmp_path / "b.pth")
    with pytest.raises(InputError, match="does not fit lenet"):
        nets.create("lenet", weights=tmp_path / "b.pth")


def test_a_layer_too_many_is_named(resnet, tmp_path):
    torch.save(resnet.state_dict() | {"layer1.0.se.fc1.weight": torch.zeros(4, 64)}, tmp_path / "a.pth")
    with pytest.raises(InputError, match=r"its layer1\.0\.se\.fc1 is not a layer"):
        nets.create("resnet18", weights=tmp_path / "a.pth")


def test_the_record_of_another_networks_weights_names_that_network(resnet_file):
    with pytest.raises(InputError, match=r"does not fit lenet.*saved from, resnet18\."):
        nets.create("lenet", weights=replace(nets.weights_for("resnet18"), file=resnet_file))


def test_files_that_are_not_weights(resnet, tmp_path):
    torch.save(nn.Linear(2, 2), tmp_path / "module.pt")
    torch.save([torch.zeros(2)], tmp_path / "list.pt")
    save_file({"a.weight": torch.zeros(99)}, tmp_path / "cut.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "cut.safetensors").read_bytes()[:-9])
    (tmp_path / "cut.pth").write_bytes((tmp_path / "list.pt").read_bytes()[:-99])
    (tmp_path / "page.pth").write_text("<html>Not found</html>")
    (tmp_path / "empty.pth").touch()
    for path in [*tmp_path.iterdir(), tmp_path / "missing.pth", tmp_path]:
        with pytest.raises(InputError, match=path.name):
            nets.create("resnet18", weights=path)
