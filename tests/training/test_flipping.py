"""Drawn things whose mirror images are known. The names of the classes give nothing away."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from drawn_classes import QUICK, TINY_NETWORK
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from spatial_cases import SETTINGS

import convolva
from convolva import tasks
from convolva.data.augment import Augmentation
from convolva.data.formats import read_dataset
from convolva.data.prepare import Prepared
from convolva.data.records import Box, Dataset, Instance, Sample
from convolva.data.resize import Resize, Tiling
from convolva.data.store import decode
from convolva.tasks.config import Config
from convolva.tasks.recipe import Recipe
from convolva.training.flipping import FlipTrial
from convolva.training.loader import ImageLoader
from convolva.training.setup import Setup

ARROW = np.array([-1 - 0.2j, 0.2 - 0.2j, 0.2 - 0.7j, 1, 0.2 + 0.7j, 0.2 + 0.2j, -1 + 0.2j])
ARROWS = {"east": ARROW, "west": -ARROW, "south": 1j * ARROW, "north": -1j * ARROW}
POLYGONS = {f"{n}-gon": np.exp(2j * np.pi * np.arange(n) / n) for n in (3, 4, 5, 6, 20)}  # drawn at any angle
SIDE = 48
SEEDS = st.integers(0, 10_000)


def scene(rng, names, radii=(7, 11), places=None):
    """An image and its objects, each in a quarter of its own unless it is alone or has a place."""
    image, objects = Image.fromarray(rng.integers(0, 90, (SIDE, SIDE, 3), np.uint8)), []
    quarters = rng.permutation([1 + 1j, 1 + 3j, 3 + 1j, 3 + 3j]) * SIDE / 4
    for name, centre in zip(names, places or quarters, strict=False):
        if len(names) == 1 and not places:
            centre = complex(*rng.uniform(radii[1], SIDE - radii[1], 2))
        shape = ARROWS[name] if name in ARROWS else POLYGONS[name] * np.exp(1j * rng.uniform(0, 7))
        points = (centre + rng.uniform(*radii) * shape).view(float).reshape(-1, 2)
        ImageDraw.Draw(image).polygon(points.ravel().tolist(), tuple(rng.integers(150, 256, 3).tolist()))
        objects.append(Instance(name, Box(*points.min(0), *points.max(0))))
    return np.asarray(image), tuple(objects)


def photos(rng, counts):
    return [Sample("", scene(rng, [name])[0], (name,)) for name, count in counts.items() for _ in range(count)]


def scenes(rng, names, each=3, count=60):
    drawn = (scene(rng, rng.choice(names, each).tolist()) for _ in range(count))
    return [Sample("", pixels, instances=objects) for pixels, objects in drawn]


def setup_for(samples, task="classify", side=SIDE, resize=None, **flips):
    names = tuple(sorted({name for sample in samples for name in sample.classes}))
    data = Dataset(Path(), "", tasks.named(task).labels, names, tuple(samples))
    resize, settings = resize or Resize(side, side), SETTINGS.get(task, {"multi_label": data.multi_label})
    config = Config(task, "", names, resize, (0,) * 3, (1,) * 3, settings=settings)
    recipe = Recipe(model="", size=(side, side), fit="stretch", transfer="none", epochs=1, batch=2, loss="")
    recipe = replace(recipe, augmentation=Augmentation(**flips or {"mirror": True}))
    everything = np.arange(len(samples))
    images = Prepared(everything, *[everything[:0]] * 3, (), None, decode(samples, resize))
    return Setup(None, tasks.named(task).learner(config, recipe, data), images, "")


def settled(*arguments, insisted=False, **keywords):
    setup = setup_for(*arguments, **keywords)
    return FlipTrial(setup, insisted).keeping_labels(setup.recipe)


def flipped_classes(recipe, names, flip="mirror"):
    return set(names) - set(recipe.unflipped) if getattr(recipe.augmentation, flip) else set()


@settings(max_examples=4)
@given(SEEDS, st.integers(12, 40))
def test_only_the_twins_among_many_classes_go_unflipped(seed, count):
    counts = dict.fromkeys([*POLYGONS, "north"], 30) | {"east": count, "west": count}
    recipe = settled(photos(np.random.default_rng(seed), counts))
    assert flipped_classes(recipe, counts) == {*POLYGONS, "north"}
    assert "east, west face one way" in recipe.reasons["augmentation"]


@settings(max_examples=6)
@given(SEEDS, st.integers(2, 30))
def test_chance_and_wrong_labels_leave_flips_on(seed, count):
    rng = np.random.default_rng(seed)
    samples = photos(rng, dict.fromkeys(POLYGONS, count))
    samples += [replace(one, labels=(rng.choice(list(POLYGONS)),)) for one in photos(rng, {"east": 2, "west": 2})]
    assert settled(samples).augmentation.mirror


@settings(max_examples=3)
@given(SEEDS)
def test_the_images_of_one_scene_count_once(seed):
    rng, samples = np.random.default_rng(seed), []
    for name in ("3-gon", "4-gon"):
        for one in photos(rng, {name: 12}):
            samples += [replace(one, image=(one.image * gain).astype(np.uint8)) for gain in (0.6, 0.7, 0.8, 0.9, 1)]
    assert settled(samples).augmentation.mirror


@settings(max_examples=3)
@given(SEEDS)
def test_twins_among_several_labels(seed):
    names = ["east", "west", *POLYGONS]
    drawn = scenes(np.random.default_rng(seed), names, each=2, count=200)
    recipe = settled([Sample("", one.image, tuple(sorted(set(one.classes)))) for one in drawn])
    assert flipped_classes(recipe, names).isdisjoint(ARROWS)


@pytest.mark.parametrize(("task", "each"), [("detect", 3), ("localize", 1)])
@pytest.mark.parametrize(
    ("flip", "twins"),
    [("mirror", ["east", "west"]), ("flip_vertical", ["north", "south"]), ("quarter_turns", ["east", "south"])],
)
def test_each_kind_of_flip_is_tested_on_the_boxes(task, each, flip, twins):
    rng, harmless = np.random.default_rng(0), ["3-gon", "4-gon", "5-gon"]
    with_twins, without = (scenes(rng, names, each, 120 // each) for names in (harmless + twins, harmless))
    assert not flipped_classes(settled(with_twins, task, **{flip: True}), twins, flip)
    assert flipped_classes(settled(without, task, **{flip: True}), harmless, flip) == set(harmless)


def test_twins_that_only_a_tile_shows():
    """Shrunk to the input, an arrow is under two pixels long."""
    rng, tiles = np.random.default_rng(0), Resize(SIDE, SIDE, fit="tiles", tiling=Tiling(1.0, 16))

    def flipped(*names):
        drawn = scenes(rng, names, 3, 40)
        wide = [
            replace(
                one,
                image=np.pad(one.image, ((150, 150), (300, 300), (0, 0))),
                instances=tuple(replace(i, box=Box(*np.add(i.box, (300, 150) * 2))) for i in one.instances),
            )
            for one in drawn
        ]
        return flipped_classes(settled(wide, "detect", resize=tiles), names)

    assert flipped("east", "west", "3-gon", "4-gon").isdisjoint(ARROWS)
    assert flipped("3-gon", "4-gon") == {"3-gon", "4-gon"}


def test_objects_that_look_alike_and_are_named_by_their_side():
    rng, samples = np.random.default_rng(0), []
    for _ in range(30):
        places = [complex(rng.uniform(low, low + 12), rng.uniform(6, 42)) for low in (6, 30)]
        pixels, objects = scene(rng, ["20-gon"] * 2, (2, 3), places)
        samples.append(Sample("", pixels, instances=tuple(map(Instance, "pq", (one.box for one in objects)))))
    assert not settled(samples, "detect").augmentation.mirror


def test_a_twin_that_is_left_unlabelled_stops_every_flip():
    samples = scenes(np.random.default_rng(0), ["east", "west", "4-gon", "20-gon"])
    samples = [replace(one, instances=tuple(o for o in one.instances if o.label != "west")) for one in samples]
    assert not settled(samples, "detect").augmentation.mirror


def test_names_count_where_the_images_show_nothing():
    names = {"3-gon": "left hand", "4-gon": "right hand"}
    samples = photos(np.random.default_rng(0), dict.fromkeys(POLYGONS, 3))
    recipe = settled([replace(one, labels=(names.get(one.labels[0], one.labels[0]),)) for one in samples])
    assert recipe.unflipped == ("left hand", "right hand")


def test_the_user_may_insist():
    samples = photos(np.random.default_rng(0), {"east": 20, "west": 20})
    assert not settled(samples).augmentation.mirror
    assert flipped_classes(settled(samples, insisted=True), ["east", "west"]) == {"east", "west"}


def test_real_photos_are_flipped(shared_data):
    for folder, task in (("clothing/train", "classify"), ("aquarium", "detect")):
        samples = read_dataset(shared_data / folder).samples[:: 3 if task == "classify" else 1]
        assert settled(samples, task, side=160).augmentation.mirror


def test_the_loader_flips_every_image_but_those_of_the_spared_classes():
    setup = setup_for(photos(np.random.default_rng(0), {"east": 20, "north": 20}))
    setup = setup.following(replace(setup.recipe, unflipped=("east",)))
    loader, rows = ImageLoader(setup, setup.images.train, None), np.arange(40)
    changed = (loader.draw(rows, (0,))[0] != loader.draw(rows)[0]).any((1, 2, 3))
    assert not changed[:20].any() and changed[20:].any()


@pytest.mark.parametrize("pretrained", [False, True])
def test_twins_are_learned(tmp_path, pretrained):
    """They are each other's mirror image, so with flips their recall is a half."""
    rng, options = np.random.default_rng(0), QUICK | {"epochs": 12, "size": 24, "val": 0.3}
    for index, one in enumerate(photos(rng, dict.fromkeys(["east", "west", "4-gon", "20-gon"], 60))):
        (tmp_path / "data" / one.labels[0]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(scene(rng, one.labels, (15, 20))[0]).save(tmp_path / "data" / one.labels[0] / f"{index}.png")
    if pretrained:
        torch.manual_seed(0)
        save_file(convolva.nets.create(TINY_NETWORK, 4, size=24).state_dict(), tmp_path / "weights.safetensors")
        options |= {"weights": tmp_path / "weights.safetensors", "transfer": "full"}
    convolva.train(tmp_path / "data", tmp_path / "run", **options)
    record = json.loads((tmp_path / "run" / "training.json").read_text())
    assert (record["recipe"]["augmentation"]["mirror"], record["recipe"]["unflipped"]) == (True, ["east", "west"])
    assert sum(record["evaluations"][0]["per_name"][name]["recall"] for name in ("east", "west")) > 1.5
