"""ConvNeXt trains wholly on the kernels, by whoever's definition."""

import pytest
import timm
import torch
from kernel_checks import check_training
from torchvision.models.convnext import CNBlockConfig, ConvNeXt

from convolva import accelerate, nets
from convolva.nets.convnext import convnext

SHAPE = 3, 37, 50


def ours():
    nets.initialise(network := convnext(SHAPE, 5, depths=(1, 2), width=24, drop_rate=0.5))
    return network


def timms(conv_mlp=False):
    options = {"depths": (1, 1, 2, 1), "dims": (24, 24, 48, 48), "drop_path_rate": 0.5, "ls_init_value": 0.5}
    return timm.create_model("convnext_tiny", num_classes=5, conv_mlp=conv_mlp, **options)


def timms_smaller_ones():
    return timms(conv_mlp=True)


def torchvisions():
    stages = [CNBlockConfig(24, 48, 1), CNBlockConfig(48, None, 2)]
    return ConvNeXt(stages, stochastic_depth_prob=0.5, layer_scale=0.5, num_classes=5)


@pytest.mark.parametrize("precision", ["float32", "fast"])
@pytest.mark.parametrize("define", [ours, timms, timms_smaller_ones, torchvisions])
def test_gradients_with_stochastic_depth(define, precision):
    torch.manual_seed(0)
    check_training(define(), torch.randn(6, *SHAPE), precision)


@pytest.mark.parametrize("define", [ours, timms, torchvisions])
def test_drawing_the_blocks_to_drop_does_not_interrupt_the_program(define):
    def programs(node):
        before = set().union(*(programs(each) for each, _ in node.next_functions if each))
        return before | {node} if "Differentiable" in node.name() else before

    assert len(programs(accelerate(define())(torch.randn(6, *SHAPE)).grad_fn)) == 1


def test_beneath_frozen_stages():
    network = ours()
    network.stages[:1].requires_grad_(False).eval()
    check_training(network, torch.randn(6, *SHAPE))


def test_stochastic_depth_drops_whole_images_and_keeps_the_mean():
    torch.manual_seed(0)
    drop, x = nets.StochasticDepth(0.2), torch.ones(4000, 2, 2, 2)
    y = drop(x).flatten(1)
    assert y.unique(dim=0).tolist() == [[0] * 8, [1.25] * 8]
    assert y.mean() == pytest.approx(1, abs=0.03)
    assert drop.eval()(x) is x


def test_its_stages_at_a_size_that_the_strides_do_not_divide():
    maps = nets.outline("convnext_tiny").feature_maps((3, 200, 330))
    assert [(m.channels, m.stride, m.width) for m in maps] == [(96, 4, 82), (192, 8, 41), (384, 16, 20), (768, 32, 10)]
