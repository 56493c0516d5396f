"""Edited duplicates and similar images, as `prepare` finds them."""

import csv
import subprocess
import sys
from collections import Counter, defaultdict
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
from drawn_files import said, save, scene
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from convolva import tasks
from convolva.data.files import find_images
from convolva.data.prepare import prepare, prepare_scoring
from convolva.data.records import Dataset, Sample
from convolva.data.resize import Resize
from convolva.data.store import decode
from convolva.model.seen import Seen, digests

SMALL = Resize(32, 32)


def hue_turned(image):
    hue, *rest = image.convert("HSV").split()
    return Image.merge("HSV", (hue.point(lambda value: (value + 15) % 256), *rest)).convert("RGB")


def cropped(image, *shares):
    return image.crop(np.multiply(shares, image.size * 2).tolist())


EDITS = {
    "cropped": lambda image: cropped(image, 0.05, 0.01, 0.98, 0.96),
    "zoomed": lambda image: cropped(image, 0.08, 0.08, 0.92, 0.92).resize(image.size),
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "gamma": lambda image: image.point(lambda value: 255 * (value / 255) ** 1.4),
    "recoloured": hue_turned,
    "grey": ImageOps.grayscale,
    "rotated": lambda image: image.rotate(5),
    "rotated far": lambda image: image.rotate(-14, Image.Resampling.BILINEAR),
    "cropped to a corner": lambda image: cropped(image, 0.17, 0, 1, 0.83),
    "rotated with white corners": lambda image: image.rotate(-3, Image.Resampling.BICUBIC, True, fillcolor="white"),
    "darkened on its side": lambda image: ImageEnhance.Brightness(image.rotate(90, expand=True)).enhance(0.8),
    "letterboxed": lambda image: ImageOps.pad(image.resize((240, 135)), (256, 256), color=(114, 114, 114)),
    "padded on one side": lambda image: ImageOps.expand(image, (0, 0, image.width // 2, 0)),
    "framed and darkened": lambda image: ImageOps.expand(ImageEnhance.Brightness(image).enhance(0.8), 40, "white"),
    "all at once": lambda image: hue_turned(ImageOps.mirror(image).rotate(3)).resize((200, 200)),
}


def dataset(paths, labels=None, splits=None):
    labels, splits = labels or "a" * len(paths), splits or [None] * len(paths)
    samples = [
        Sample(str(i), one, (label,), split=split)
        for i, (one, label, split) in enumerate(zip(paths, labels, splits, strict=True))
    ]
    return Dataset(Path(), "", "labels", tuple(sorted(set(labels))), tuple(samples))


def found(paths, kind="duplicate", resize=SMALL, labels=None):
    findings = prepare(dataset(paths, labels), resize, 0).findings
    return [list(map(int, finding.files)) for finding in findings if finding.kind == kind]


def saved(folder, images):
    return [save(folder / f"{index}.jpg", np.asarray(image), quality=85) for index, image in enumerate(images)]


def filmed(background, rng, count, flicker=0.0, side=20):
    """Frames from a fixed camera, with a dark square somewhere in each."""
    for _ in range(count):
        frame = background * rng.uniform(1 - flicker, 1 + flicker) + rng.normal(0, 2, background.shape)
        y, x = rng.integers(15, np.subtract(background.shape[:2], side + 15))
        frame[y : y + side, x : x + side] = 10
        yield frame.clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("photos"), [scene(seed, 240, 180) for seed in range(12)])


@pytest.mark.parametrize("resize", [Resize(16, 16), Resize(224, 224, "letterbox")], ids=["tiny input", "large input"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_duplicate_is_found_whichever_comes_first(photos, tmp_path, edit, resize):
    (copy,) = saved(tmp_path, [EDITS[edit](Image.open(photos[3]))])
    assert found([*photos, copy], resize=resize) == [[3, 12]]
    assert found([copy, *photos], resize=resize) == [[0, 4]]


def test_edits_are_joined_without_their_original(photos, tmp_path):
    copies = saved(tmp_path, [Image.open(photos[0]).rotate(angle) for angle in (-4, 2, 5)])
    assert found([*copies, *photos[1:]]) == [[0, 1, 2]]


def test_an_edit_of_a_letterboxed_image_is_found_though_its_bars_are_tilted(photos, tmp_path):
    boxed = [ImageOps.pad(Image.open(photo), (240, 240)) for photo in photos]
    assert found(saved(tmp_path, [*boxed, boxed[2].rotate(5, Image.Resampling.BILINEAR)])) == [[2, 12]]


def test_turned_under_another_label_it_is_another_example(photos, tmp_path):
    image = Image.open(photos[0])
    paths = [*photos, *saved(tmp_path, [image.rotate(180), EDITS["cropped"](Image.open(photos[1]))])]
    assert found(paths, "conflict", labels="a" * 12 + "bb") == [[1, 13]]


def test_with_something_added_it_is_similar_and_no_duplicate(photos, tmp_path):
    image = EDITS["cropped"](Image.open(photos[5]))
    ImageDraw.Draw(image).circle((100, 80), 6, "black")
    paths = [*photos, *saved(tmp_path, [image])]
    assert (found(paths), found(paths, "similar-images")) == ([], [[5, 12]])


@pytest.mark.parametrize("edit", [Image.Image.copy, EDITS["cropped"]], ids=["in place", "cropped"])
def test_a_spot_darker_than_all_else_is_not_taken_for_a_tone_curve(tmp_path, edit):
    clean = [Image.fromarray(scene(seed, 96, 96)) for seed in range(40)]
    spotted = [edit(image) for image in clean]
    for image in spotted:
        image.paste("black", (30, 30, 37, 37))
    assert found(saved(tmp_path, clean + spotted)) == []


def test_faintly_changing_slices_are_similar_and_no_duplicates(photos, tmp_path):
    ends = [Image.fromarray(scene(seed, 200, 200)[..., 0]) for seed in (20, 21)]
    paths = [*saved(tmp_path, [Image.blend(*ends, 0.06 * index) for index in range(5)]), *photos]
    assert (found(paths), found(paths, "similar-images")) == ([], [[0, 1, 2, 3, 4]])


@pytest.mark.parametrize("flicker", [0, 0.2])
def test_under_a_fixed_camera_nothing_is_a_duplicate_and_the_split_keeps_its_size(tmp_path, flicker):
    paths = saved(tmp_path, filmed(scene(0, 160, 120), np.random.default_rng(0), 60, flicker))
    prepared = prepare(dataset(paths, "ab" * 30), SMALL, 0.2)
    assert not said(prepared, "duplicate") + said(prepared, "conflict")
    assert np.bincount(prepared.val % 2).tolist() == pytest.approx([6, 6], abs=1)


def test_identical_parts_off_a_line_are_no_duplicates_and_their_class_is_scored(photos, tmp_path):
    rng, part = np.random.default_rng(0), Image.fromarray(scene(50, 200, 200))
    placed = (part.rotate(rng.uniform(-4, 4), Image.Resampling.BICUBIC, translate=(i % 6, i // 6)) for i in range(30))
    paths, labels = (
        [*saved(tmp_path, [cropped(one, 0.1, 0.1, 0.9, 0.9) for one in placed]), *photos],
        "a" * 30 + "b" * 12,
    )
    drawn = prepare(dataset(paths, labels), SMALL, 0.2)
    assert (drawn.val < 30).sum() == pytest.approx(6, abs=2) and not said(drawn, "duplicate")
    given = prepare(dataset(paths, labels, ["val"] * 10 + ["train"] * 32), SMALL)
    assert given.val.tolist() == given.flattering.tolist() == list(range(10))


def test_nor_are_they_a_leak_where_flaws_break_them_into_small_families(tmp_path):
    rng, parts = np.random.default_rng(0), []
    for index in range(30):
        part = Image.fromarray(scene(50, 200, 200))
        ImageDraw.Draw(part).circle((50 + 20 * (index // 5), 100), 4, "black")
        placed = part.rotate(rng.uniform(-4, 4), Image.Resampling.BICUBIC, translate=(index % 5 * 2, 0))
        parts.append(cropped(placed, 0.1, 0.1, 0.9, 0.9))
    paths = saved(tmp_path, [*parts, *(scene(seed, 160, 160) for seed in range(40))])
    given = prepare(dataset(paths, splits=["val", "train"] * 35), SMALL)
    assert not said(given, "leak") and given.flattering.tolist() == list(range(0, 30, 2))


def shots_of(part, rng, count, play):
    """Of parts that look the same, through a noisy sensor. With no `play`, they lie in a jig."""
    for _ in range(count):
        angle, *shift = rng.uniform(-play, play, 3).tolist()
        placed = Image.fromarray(part).rotate(angle, Image.Resampling.BICUBIC, translate=shift)
        pixels = np.asarray(cropped(placed, 0.1, 0.1, 0.9, 0.9))
        yield (pixels + rng.normal(0, 2, pixels.shape)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("play", [0, 3])
@pytest.mark.parametrize(("products", "count"), [(2, 3), (6, 5), (2, 20)])
def test_a_likeness_that_a_whole_class_shares_is_no_leak(tmp_path, products, count, play):
    rng, places = np.random.default_rng(0), np.arange(products * count)
    paths = saved(tmp_path, [one for n in range(products) for one in shots_of(scene(n, 200, 200), rng, count, play)])
    labels = [str(place // count) for place in places]
    given = dataset(paths, labels, ["train" if place % count else "val" for place in places])
    prepared, scoring = prepare(given, SMALL), prepare_scoring(given, SMALL)
    assert {finding.kind for finding in (*prepared.findings, *scoring.findings)} == {"similar-images"}
    assert prepared.val.tolist() == prepared.flattering.tolist() == places[::count].tolist()
    assert len(scoring.indices) == products
    assert set(prepare(dataset(paths, labels), SMALL, 0.2).val // count) == set(range(products))


def test_among_such_shots_a_file_that_is_there_twice_or_was_resized_is_still_a_leak(tmp_path):
    shots = saved(tmp_path, shots_of(scene(0, 200, 200), np.random.default_rng(0), 6, 3))
    smaller = saved(tmp_path / "smaller", [Image.open(shots[2]).resize((120, 120))])
    given = prepare(dataset([*shots, shots[1], *smaller], splits=["train"] * 5 + ["val"] * 3), SMALL)
    assert [one.files for one in given.findings if one.kind == "leak"] == [("1", "6"), ("2", "7")]
    assert given.val.tolist() == [5]


@pytest.mark.parametrize("play", [0, 1])
def test_nor_has_a_model_seen_the_next_shots_of_its_products(tmp_path, play):
    rng = np.random.default_rng(0)
    paths = saved(tmp_path, [one for n in range(3) for one in shots_of(scene(n, 200, 200), rng, 16, play)])
    store, learned, new = decode(dataset(paths).samples, Resize(96, 96)), np.arange(0, 48, 2), np.arange(1, 48, 2)
    assert not Seen.of(store, learned).among(store, new, digests(store, new)).any()


@pytest.mark.parametrize("play", [0, 3])
def test_the_same_few_shots_are_duplicates_in_a_class_of_varied_images(photos, tmp_path, play):
    shots = saved(tmp_path, shots_of(scene(50, 200, 200), np.random.default_rng(0), 3, play))
    assert found([*shots, *photos]) == [[0, 1, 2]]


def test_features_keep_second_shots_on_one_side(tmp_path):
    rng, paths = np.random.default_rng(0), saved(tmp_path, [scene(seed, 96, 96) for seed in range(60)])
    features = rng.normal(size=(20, 64)).repeat(3, 0) + rng.normal(0, 0.3, (60, 64))
    paths.insert(0, tmp_path / "missing.jpg")  # rows are places in the store
    assert not len(prepare(dataset(paths), Resize(64, 64), describe=lambda store: features).relations.similar)
    resize = Resize(96, 96)
    drawn = prepare(dataset(paths), resize, 0.2, describe=lambda store: features)
    assert len(drawn.val) == 12 and len(set(drawn.val // 3)) == 4
    given = prepare(dataset(paths, splits=["train"] * 47 + ["test"] * 14), resize, 0, describe=lambda store: features)
    assert given.flattering.tolist() == [46, 47]


def test_each_clip_stays_on_one_side(tmp_path):
    rng = np.random.default_rng(0)
    frames = [frame for clip in range(10) for frame in filmed(scene(clip, 160, 120), rng, 12, side=12)]
    prepared = prepare(dataset(saved(tmp_path, frames)), SMALL, 0.2)
    assert len(prepared.val) == 24 and len(set(prepared.val // 12)) == 2


def test_a_clip_across_given_splits_is_marked_alike_in_training_and_scoring(photos, tmp_path):
    frames = saved(tmp_path, filmed(scene(99, 160, 120), np.random.default_rng(0), 12, side=12))
    others = saved(tmp_path / "others", [scene(seed, 160, 120) for seed in range(20, 40)])
    given = dataset([*photos, *frames, *others], splits=["train"] * 14 + ["val"] * 30)
    prepared, scoring = prepare(given, SMALL), prepare_scoring(given, SMALL)
    assert len(prepared.val) == len(scoring.indices) == 30
    assert prepared.flattering.tolist() == (scoring.flattering + 14).tolist() == list(range(14, 24))
    assert said(scoring, "similar-images").count("the training and validation splits") == 10


def test_plain_shapes_are_no_duplicates_though_one_can_be_warped_into_another(tmp_path):
    rng, images = np.random.default_rng(0), [Image.new("RGB", (128, 128), "white") for _ in range(60)]
    for image in images:
        colour = tuple(rng.integers(150, size=3).tolist())
        ImageDraw.Draw(image).circle(rng.uniform(54, 74, 2).tolist(), rng.uniform(25, 40), colour)
    assert found(saved(tmp_path, images)) == []


def test_blank_images_hinder_nothing(tmp_path):
    paths = [
        save(tmp_path / f"{level}.png", np.full((90, 1 + level, 3), level, np.uint8)) for level in range(0, 250, 25)
    ]
    assert len(prepare(dataset(paths), SMALL).val) == 2


@pytest.mark.parametrize("task", ["classify", "localize"])
def test_nothing_is_found_in_the_demos(tmp_path, task):
    paths = find_images(tasks.named(task).write_demo(tmp_path).data)
    assert prepare(dataset(paths), SMALL, 0).findings[:-1] == ()  # the last says that there is one class


def test_check_finds_an_edit_without_pytorch(photos, tmp_path):
    saved(tmp_path / "train" / "a", map(Image.open, photos))
    saved(tmp_path / "test" / "a", [EDITS["rotated"](Image.open(photos[0]))])
    command = [sys.executable, "-X", "importtime", "-m", "convolva", "check", tmp_path]
    outcome = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "leak: " in outcome.stdout and " torch\n" not in outcome.stderr


def test_planted_edits_of_real_photos_are_found_and_nothing_else(shared_data, tmp_path):
    photos = find_images(shared_data / "clothing" / "train")
    chosen = np.random.default_rng(0).choice(len(photos), 30, replace=False).tolist()
    edited = [edit(Image.open(photos[index])) for index, edit in zip(chosen, cycle(EDITS.values()))]
    pairs, planted = found(photos + saved(tmp_path, edited)), [[index, 1000 + i] for i, index in enumerate(chosen)]
    assert len(pairs) >= 27 and all(pair in planted for pair in pairs)


@pytest.mark.parametrize("name", ["openfield", "aquarium", "bccd"])
def test_real_frames_and_overlapping_fields_are_no_duplicates(shared_data, name):
    assert found(find_images(shared_data / name)) == []


def test_the_exposures_of_a_real_tile_stay_on_one_side(shared_data):
    with (shared_data / "tiles-groups.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    prepared = prepare(dataset([shared_data / row["image"] for row in rows], [row["label"] for row in rows]), SMALL)
    sides = defaultdict(list)
    for index, row in enumerate(rows):
        sides[row["tile"]].append(index in prepared.val)
    assert np.mean([len(set(tile)) == 1 for tile in sides.values() if len(tile) > 1]) >= 0.9
    drawn, totals = Counter(rows[index]["label"] for index in prepared.val), Counter(row["label"] for row in rows)
    assert all(0.13 < drawn[label] / totals[label] < 0.27 for label in totals)
