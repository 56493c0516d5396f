"""Networks that run wholly on the kernels, in training too."""

import pytest
import timm
import torch
import torchvision
from kernel_checks import FORWARD, Function, check_training, error
from torch import nn
from torch.nn import functional

from convolva.engine import Plan, accelerate, freeze, plan
from convolva.host.cache import Cache
from convolva.kernels.operations import weight_cache


def u_net(transposed, norm):
    def unit(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False, padding_mode="reflect")
        return nn.Sequential(convolution, norm(outputs), nn.SiLU())

    def forward(m, x):
        skip = m.first(x)
        up = m.up(m.bottom(functional.avg_pool2d(skip, 2)))
        up = functional.pad(up, [0, skip.shape[3] - up.shape[3], 0, skip.shape[2] - up.shape[2]])
        return m.head(m.last(torch.cat([skip, up], 1)))

    up = nn.ConvTranspose2d(16, 16, 2, 2, bias=False) if transposed else nn.UpsamplingBilinear2d(scale_factor=2)
    return Function(forward, first=unit(3, 8), bottom=unit(8, 16), up=up, last=unit(24, 8), head=nn.Conv2d(8, 2, 1))


@pytest.mark.parametrize("transposed", [True, False], ids=["transposed", "bilinear"])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, lambda channels: nn.GroupNorm(4, channels)], ids=["batch", "group"])
@pytest.mark.parametrize("size", [(12, 8), (13, 9)], ids=["even", "odd"])
def test_a_u_net(transposed, norm, size, tmp_path, monkeypatch):
    network, x = u_net(transposed, norm), torch.randn(3, 3, *size)
    check_training(network, x)
    frozen = freeze(network, x[:1], "float32")
    assert frozen.graph
    for cache in plan.PLANS, weight_cache.PACKED:
        monkeypatch.setitem(vars(cache), "files", Cache(str(tmp_path), 1 << 20))
    Plan.cached("u-net", lambda: network, (3, *size))
    (stored,) = Plan.cached("u-net", None, (3, *size), "float32")(x.permute(0, 2, 3, 1).numpy())
    exact = network.double().eval()(x.double())
    assert error(frozen(x), exact) < FORWARD["float32"]
    assert error(torch.from_numpy(stored), exact) < FORWARD["float32"]


@pytest.mark.parametrize(
    "define",
    [
        torchvision.models.convnext_tiny,
        torchvision.models.efficientnet_b0,
        lambda: timm.create_model("convnext_atto", drop_rate=0.1, drop_path_rate=0.1),
        lambda: timm.create_model("tf_efficientnet_b0", drop_rate=0.2, drop_path_rate=0.1),
    ],
    ids=["convnext", "efficientnet", "timm's convnext", "timm's efficientnet"],
)
def test_training_leaves_nothing_to_pytorch(define):
    assert accelerate(define().train()).fallbacks(torch.randn(2, 3, 32, 32)) == []
