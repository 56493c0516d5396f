import numpy as np
import pytest
import spatial_cases
import torch
from command_line import run
from PIL import Image
from small_models import small_model

import convolva
from convolva import tasks
from convolva.data.resize import Resize
from convolva.inference.backend import Backend
from convolva.inference.explain import overlay
from convolva.model import Model
from convolva.tasks.config import Config


def untrained(config):
    network = tasks.named(config.task).learner.build(config)
    return Model(config, lambda: network, "untrained", Backend("torch-cpu", "float32"))


def classifier(line):
    settings = {"multi_label": False}
    return untrained(Config("classify", line, ("a", "b", "c"), Resize(12, 20), (0.5,) * 3, (0.25,) * 3, 0, settings))


def test_under_average_pooling_it_is_the_original_class_activation_map():
    """Zhou and others, 2016: the last map's channels, weighted by the dense layer's row for the class."""
    torch.manual_seed(0)
    model = classifier("conv 8 3x3 same, relu, gap, dense 3")
    pixels = np.random.default_rng(0).integers(256, size=(2, 12, 20, 3), dtype=np.uint8)
    with torch.no_grad():
        inputs = model.backend.normalise(pixels, model.config)
        weights = model.module.head.dense.weight[model.module(inputs).argmax(1)]
        expected = torch.einsum("nc,nchw->nhw", weights, model.module.stages(inputs)).relu().numpy()
    assert model.explainer.heatmaps(pixels) == pytest.approx(
        255 * expected / expected.max((1, 2), keepdims=True), abs=1
    )


@pytest.mark.parametrize("task", ["localize", "landmarks", "detect", "pose", "semantic", "segment"])
def test_the_heatmap_is_brightest_on_the_objects(task, tmp_path_factory):
    small = small_model(task, tmp_path_factory)
    model = convolva.load(small.folder)
    pixels = np.stack([model.config.resize.load(path)[0] for path in sorted((small.data / "test").glob("*.png"))])
    heatmap, objects = model.explainer.heatmaps(pixels), pixels.max(-1) > 200  # the background is dark
    assert heatmap[objects].mean() > 2 * heatmap[~objects].mean()


def test_padding_is_cut_from_the_heatmap():
    heatmap = np.zeros((40, 40), np.uint8)
    heatmap[10:20, :10] = 255  # the top-left corner of a wide image
    image = overlay(Image.new("L", (400, 200), 128), heatmap, Resize(40, 40, "letterbox").place(400, 200))
    hot = np.asarray(image)[..., 0] > 128
    assert hot[:90, :90].all() and not hot[110:].any() and not hot[:, 110:].any()


@pytest.mark.parametrize("task", ["classify", "detect"])
def test_predict_writes_a_heatmap_for_each_readable_image(task, tmp_path_factory, tmp_path):
    small = small_model(task, tmp_path_factory)
    outcome = run("predict", small.folder, *small.images, small.images[0].with_stem("no"), "--explain", tmp_path)
    assert outcome.status == 2 and len(outcome.out.splitlines()) == 8
    for written, source in zip(sorted(tmp_path.iterdir()), small.images, strict=True):
        assert Image.open(written).size == Image.open(source).size
        assert Image.open(written).tobytes() != Image.open(source).tobytes()


def test_heatmaps_overwrite_no_image_and_no_drawing(tmp_path_factory, tmp_path):
    small = small_model("classify", tmp_path_factory)
    image = small.images[0]
    assert "would overwrite" in run("predict", small.folder, image, "--explain", image.parent).err
    assert "each its own" in run("predict", small.folder, image, "--explain", tmp_path, "--draw", tmp_path).err


def test_a_network_without_maps_says_so():
    with pytest.raises(convolva.InputError, match="no map"):
        untrained(spatial_cases.config("localize", loss="squared")).explain(np.zeros((8, 8), np.uint8))
