"""Real weights on real photos, against timm. The weights are downloaded on the first run."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from convolva import accelerate, nets
from convolva.errors import InputError
from convolva.nets.files import fetch


def photos(description):
    """scikit-learn's two: a Chinese temple and a dahlia."""
    pixels = [Image.fromarray(photo).resize((description.size,) * 2) for photo in load_sample_images().images]
    normalised = (np.stack(pixels) / 255 - description.weights.mean) / description.weights.std
    return torch.from_numpy(normalised).float().permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    "name", ["resnet18", "resnet50", "vgg16", "mobilenet_v2", "mobilenet_v3_large", "inception_v3", "convnext_tiny"]
)
@torch.no_grad()
def test_timms_logits(name):
    description = nets.describe(name)
    try:
        net = nets.create(name, pretrained=True).eval()
    except InputError as error:
        if "Could not download" not in str(error):
            raise
        pytest.skip("no network access")
    x = photos(description)
    file = {"file": str(fetch(description.weights))}
    reference = timm.create_model(description.weights.source.removeprefix("timm/"), True, pretrained_cfg_overlay=file)
    expected = reference.eval()(x)
    for runner, tolerance in ((net, 1e-5), (accelerate(net), 1e-4), (accelerate(net, precision="fast"), 5e-3)):
        assert (runner(x) - expected).norm() < tolerance * expected.norm()
