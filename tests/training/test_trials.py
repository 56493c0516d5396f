"""What short trials choose. Two tiny networks stand in for the small and the large backbone."""

import json
import shutil

import numpy as np
import pytest
import torch
from drawn_classes import write_classes
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from torch import nn

import convolva
from convolva import nets
from convolva.errors import InputError
from convolva.nets.files import Unavailable
from convolva.training import ridge
from convolva.training.flipping import FlipTrial

SMALL, LARGE = "mobilenet_v3_large", "convnext_tiny"


@given(st.integers(0, 100), st.sampled_from([1, 5]), st.sampled_from([6, 90]))
def test_held_out_answers_are_scikit_learns(seed, rows, width):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(12, rows, width)).astype(np.float32)
    features = (features - features.mean((0, 1))) / features.std((0, 1))
    values, folds = features[..., :2] + rng.normal(size=(12, rows, 2)).astype(np.float32), np.arange(12) % 3
    inputs = np.pad(features.reshape(-1, width) / width**0.5, ((0, 0), (0, 1)), constant_values=1)
    split, targets = PredefinedSplit(folds.repeat(rows)), values.reshape(-1, 2)
    each = [cross_val_predict(Ridge(one, fit_intercept=False), inputs, targets, cv=split) for one in ridge.PENALTIES]
    ours = ridge.held_out(features, values, [folds == fold for fold in range(3)])
    np.testing.assert_allclose(ours.reshape(-1, 2), min(each, key=lambda x: np.square(x - targets).sum()), atol=2e-3)


def test_features_that_are_asked_about_have_no_part_in_the_fit():
    features = np.random.default_rng(0).normal(size=(60, 1, 4)).astype(np.float32)
    values, folds = features[..., :1], [np.arange(60) % 3 == fold for fold in range(3)]
    np.testing.assert_allclose(ridge.held_out(features, values, folds, asked=-features), -values, atol=0.03)


def write_colours(folder, wrong=0):
    rng = np.random.default_rng(0)
    for channel, name in enumerate(("red", "green", "blue")):
        (folder / name).mkdir(parents=True)
        for index in range(16):
            pixels = rng.integers(0, 150, (32, 32, 3)) + 100 * np.eye(3, dtype=int)[channel - (index < wrong)]
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index}.png")
    return folder


@pytest.fixture
def backbones(monkeypatch):
    """By name, how many of its two stages see colour, or None for weights that cannot be had. Notes those fetched."""
    sight, fetched = {}, set()

    def create(network, classes, *_, weights=None):
        if weights and sight[network] is None:
            raise Unavailable(f"no {network}")
        fetched.add(network)
        stages = [nn.Conv2d(3, 3, 1, 4, bias=False), nn.Conv2d(3, 3, 1, 2, bias=False)]
        for index, stage in enumerate(stages):
            stage.weight.data = (torch.eye(3) if index < sight[network] else torch.ones(3, 3))[..., None, None]
        return nets.Network(stages, nets.GlobalAveragePool(), nn.Linear(3, classes))

    monkeypatch.setattr(nets, "create", create, raising=False)
    monkeypatch.setattr(nets, "outline", create, raising=False)
    return sight, fetched


def recipe_of(data, out, **options):
    convolva.train(data, out, quiet=True, **options)
    return json.loads((out / "training.json").read_text())["recipe"]


@pytest.mark.parametrize(
    ("small", "large", "options", "chosen", "why"),
    [
        (0, 2, {}, LARGE, "in a trial, convnext_tiny erred"),
        (0, 0, {}, SMALL, "convnext_tiny was not clearly better"),
        (2, 2, {}, SMALL, "next to no mistakes"),
        (0, None, {}, SMALL, "could not be downloaded"),
        (None, 0, {}, LARGE, ""),
        (0, 2, {"transfer": "head"}, SMALL, ""),
        (0, 2, {"minutes": 1e-6}, SMALL, "--minutes"),
    ],
    ids=["better", "a tie", "solved", "offline", "only the large is cached", "the quick way", "no time"],
)
def test_the_backbone(backbones, tmp_path, small, large, options, chosen, why):
    sight, fetched = backbones
    sight |= {SMALL: small, LARGE: large}
    recipe = recipe_of(write_colours(tmp_path / "data"), tmp_path / "run", **options)
    assert recipe["model"] == chosen and why in recipe["reasons"]["model"]
    if small == 2 or "transfer" in options:
        assert fetched == {SMALL}


def test_with_neither_backbone_the_error_is_about_the_small_one(backbones, tmp_path):
    backbones[0].update({SMALL: None, LARGE: None})
    with pytest.raises(InputError, match=f"no {SMALL}"):
        convolva.train(write_classes(tmp_path / "data", each=5), tmp_path / "run")


def test_a_last_stage_that_adds_nothing_is_fine_tuned_and_the_smaller_choice_is_named(backbones, tmp_path, capsys):
    backbones[0].update({SMALL: 0, LARGE: 2})
    convolva.train(write_colours(tmp_path / "data", wrong=3), tmp_path / "run", val=0)
    printed = capsys.readouterr().out
    assert "partial" in printed and "the pretrained last stage was not clearly better" in printed
    assert "ms an image" in printed and f"--model {SMALL} gives a smaller" in printed


def test_keypoints_that_only_a_larger_input_shows_get_one(tmp_path):
    """Each point is on a patch of fine stripes, which is plain grey once the image is shrunk."""
    rng, rows = np.random.default_rng(0), ["image,a_x,a_y,b_x,b_y"]
    for index in range(20):
        image, points = Image.new("L", (352, 128), 128), rng.uniform((20, 20, 270, 20), (80, 108, 332, 108)).round()
        for (x, y), (across, down) in zip(points.reshape(2, 2), ((1, 0), (0, 1)), strict=True):
            for dx, dy in np.ndindex(12, 12):
                ImageDraw.Draw(image).point((x + dx - 6, y + dy - 6), 255 * ((across * dx + down * dy) % 2))
        image.save(tmp_path / f"{index}.png")
        rows.append(",".join([f"{index}.png", *map(str, points)]))
    (tmp_path / "points.csv").write_text("\n".join(rows))
    model = "conv 32 3x3 same, relu, avgpool 4, conv 32 1x1, relu, avgpool 2"
    recipe = recipe_of(tmp_path / "points.csv", tmp_path.with_name(f"{tmp_path.name}-run"), model=model, epochs=1)
    assert recipe["size"] == [128, 352] and "in a trial" in recipe["reasons"]["size"]


def write_shapes(folder, draw, each=24):
    """The two classes of `draw(pen, centre, label, rng)`, on noise."""
    rng = np.random.default_rng(0)
    for label, index in np.ndindex(2, each):
        image = Image.fromarray(rng.integers(0, 60, (64, 64, 3), np.uint8))
        draw(ImageDraw.Draw(image), rng.uniform(26, 38, 2), label, rng)
        (folder / "ab"[label]).mkdir(parents=True, exist_ok=True)
        image.save(folder / "ab"[label] / f"{index}.png")
    return folder


def cells(pen, centre, label, rng):
    pen.circle(tuple(centre), rng.uniform(14, 20), ("red", "lime")[label])


def grains(pen, centre, label, rng):
    for offset in range(-18, 19, 9):
        pen.line([*(centre + np.roll([-20, offset], label)), *(centre + np.roll([20, offset], label))], "white", 3)


def peaks(pen, centre, label, rng):
    pen.regular_polygon((*centre, rng.uniform(20, 25)), 3, 180 * label, "white")


@pytest.mark.parametrize(
    ("draw", "each", "options", "turns"),
    [
        (cells, 24, {}, (True, True)),
        (grains, 24, {}, (True, False)),
        (peaks, 24, {}, (False, False)),
        (cells, 8, {}, (False, False)),
        (cells, 24, {"flip": False}, (False, False)),
        (cells, 24, {"rotate": 0}, (True, False)),
    ],
    ids=["no way up", "a grain", "a way up", "too few to test each class", "no flips", "no rotation"],
)
def test_flips_that_only_some_images_allow(monkeypatch, tmp_path, draw, each, options, turns):
    monkeypatch.setattr(FlipTrial, "keeping_labels", lambda _, recipe: recipe)  # which would make up for a mistake
    data = write_shapes(tmp_path / "data", draw, each)
    first = recipe_of(data, tmp_path / "run", epochs=1, size=96, model=SMALL, **options)["augmentation"]
    assert (first["flip_vertical"], first["quarter_turns"]) == turns
    if all(turns):
        assert recipe_of(data, tmp_path / "again", from_=tmp_path / "run", epochs=1)["augmentation"] == first


def test_ten_photos_a_class_get_the_large_backbone_frozen(shared_data, tmp_path):
    for folder in sorted((shared_data / "clothing/train").iterdir()):
        (tmp_path / "data" / folder.name).mkdir(parents=True)
        for file in sorted(folder.iterdir())[:10]:
            shutil.copy(file, tmp_path / "data" / folder.name)
    recipe = recipe_of(tmp_path / "data", tmp_path / "run")
    assert (recipe["model"], recipe["transfer"]) == (LARGE, "head")
    (evaluation,) = json.loads((tmp_path / "run/training.json").read_text())["evaluations"]
    assert evaluation["images"] == 100 and evaluation["metrics"]["accuracy"] > 0.85
