"""Training that begins from the weights of a model folder."""

import shutil

import numpy as np
import pytest
import torch
from command_line import run
from drawn_classes import QUICK, TINY_NETWORK
from PIL import Image

import convolva
from convolva import nets

PROBE = QUICK | {"transfer": "head", "size": 24}


@pytest.fixture(scope="module", params=["RGB", "L"])
def source(request, shapes, tmp_path_factory):
    """Images in colour or in grey, and a model that learned them from scratch."""
    home = tmp_path_factory.mktemp("source")
    for path in shutil.copytree(shapes, home / "data").rglob("*.png"):
        Image.open(path).convert(request.param).save(path)
    model = convolva.train(home / "data", home / "run", **QUICK | {"epochs": 1})
    assert model.config.resize.channels == len(request.param)
    return home / "data", model


@torch.no_grad()
def features(model, image):
    pixels, _ = model.config.resize.load(image)
    return model.module.stages(model.backend.normalise(pixels[None], model.config))


def test_the_weights_bring_their_normalisation_and_so_give_the_same_features(source, tmp_path):
    data, first = source
    second = convolva.train(data, tmp_path, weights=first.path / "weights.safetensors", **PROBE)
    np.testing.assert_array_equal(second.config.mean, np.broadcast_to(first.config.mean, 3), strict=True)
    np.testing.assert_array_equal(second.config.std, np.broadcast_to(first.config.std, 3), strict=True)
    image = data / "disc" / "00.png"
    torch.testing.assert_close(features(second, image), features(first, image), rtol=1e-4, atol=1e-5)


def test_a_mismatch_names_the_network_that_they_were_saved_from(source, tmp_path):
    data, first = source
    outcome = run("train", data, "--out", tmp_path / "run", "--weights", first.path / "weights.safetensors")
    assert outcome.status == 2 and outcome.err.endswith(f"saved from, {TINY_NETWORK}.\n")


@pytest.mark.parametrize("config", [None, '{"architectures": ["ResNet"]}'], ids=["alone", "another library's folder"])
def test_away_from_their_folder_they_keep_their_normalisation(source, tmp_path, config):
    data, first = source
    weights = shutil.copy(first.path / "weights.safetensors", tmp_path)
    if config:
        (tmp_path / "config.json").write_text(config)
    model = convolva.train(data, tmp_path / "run", weights=weights, **PROBE)
    assert set(model.config.mean) == set(first.config.mean) != set(nets.describe("resnet18").weights.mean)
