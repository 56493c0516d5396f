import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from drawn_files import on_scale, save, scene
from PIL import Image, ImageOps

from convolva.data.duplicates import Fingerprints, find_duplicates
from convolva.data.files import find_images
from convolva.data.records import Sample
from convolva.data.resize import Resize
from convolva.data.statistics import statistics_of
from convolva.data.store import decode


def families(sources, size=32):
    store = decode([Sample("", source) for source in sources], Resize(size, size, "letterbox"))
    return find_duplicates(store.fingerprints).tolist()


def copy_of(image, path, scale=1.0, quality=90, mirror=False, method=Image.Resampling.BICUBIC):
    image = image.resize((round(image.width * scale), round(image.height * scale)), method)
    (ImageOps.mirror(image) if mirror else image).save(path, quality=quality)
    return path


@pytest.mark.parametrize("size", [28, 224])
@pytest.mark.parametrize(
    ("suffix", "how"),
    [
        ("png", {}),
        ("bmp", {"mirror": True}),
        ("jpg", {"quality": 15}),
        ("webp", {"quality": 50}),
        ("jpg", {"scale": 1.7}),
        ("png", {"scale": 0.4, "method": Image.Resampling.NEAREST}),
        ("jpg", {"scale": 0.25, "quality": 50, "mirror": True}),
    ],
    ids=str,
)
def test_a_duplicate_is_found_among_other_images(tmp_path, suffix, how, size):
    originals = [save(tmp_path / f"{seed}.png", scene(seed, 320, 240), compress_level=0) for seed in range(3)]
    copy = copy_of(Image.open(originals[1]), tmp_path / f"copy.{suffix}", **how)
    assert families([*originals, copy], size) == [0, 1, 2, 1]


def test_a_crowd_of_equal_files_is_one_family(tmp_path):
    crowd = [save(tmp_path / f"{index}.png", scene()) for index in range(30)]
    assert families([*crowd, save(tmp_path / "last.jpg", scene())]) == [0] * 31


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_frames_in_which_one_small_thing_moves_are_not_duplicates(tmp_path, suffix):
    frames = np.stack([scene(0, 480, 360) // 2 + 120] * 5)
    for index, frame in enumerate(frames):
        frame[200:212, 100 + 2 * index : 120 + 2 * index] = 0
    assert families([save(tmp_path / f"{i}.{suffix}", frame) for i, frame in enumerate(frames)]) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_slices_that_change_faintly_are_not_duplicates(tmp_path, suffix):
    ends = [Image.fromarray(scene(seed, 200, 200)[..., 0]) for seed in (0, 1)]
    slices = [np.asarray(Image.blend(*ends, 0.06 * index)) for index in range(5)]
    assert families([save(tmp_path / f"{i}.{suffix}", pixels) for i, pixels in enumerate(slices)]) == [0, 1, 2, 3, 4]


def test_one_shape_in_two_colours_of_equal_brightness_is_not_a_duplicate(tmp_path):
    shirts = np.full((2, 100, 100, 3), 255, np.uint8)
    shirts[0, 40:60, 40:60], shirts[1, 40:60, 40:60] = (150, 100, 100), (100, 126, 100)
    assert families([save(tmp_path / f"{index}.png", shirt) for index, shirt in enumerate(shirts)]) == [0, 1]


def test_handwritten_digits_are_all_different(tmp_path):
    from sklearn.datasets import load_digits

    digits = load_digits()
    ones = (digits.images[digits.target == 1] * 15).astype(np.uint8)
    files = [save(tmp_path / f"{index}.png", one) for index, one in enumerate(ones)]
    assert families(files) == list(range(len(ones)))
    assert families([*ones, ones[3], ones[5][:, ::-1]])[-3:] == [len(ones) - 1, 3, 5]


def test_a_copy_on_another_scale_is_looked_at_again_as_it_was_decoded(tmp_path):
    greys = [scene(seed, 96, 96)[..., 0] for seed in range(8)]
    files = [save(tmp_path / f"{index}.png", on_scale(grey, 4095)) for index, grey in enumerate(greys)]
    samples = [Sample("", file) for file in (*files, save(tmp_path / "bytes.png", greys[2]))]
    seen = statistics_of(samples[:-1])
    store = decode(samples, Resize(32, 32, levels=seen.levels, exposures=seen.exposures))
    assert find_duplicates(store.fingerprints).tolist() == [*range(8), 2]
    samples[-1] = Sample("", save(tmp_path / "wide.png", on_scale(greys[5], 65535)))
    assert find_duplicates(decode(samples, store.resize).fingerprints).tolist() == [*range(8), 5]


def test_the_search_keeps_no_matrix_of_all_pairs():
    count = 20_000
    thumbnails = np.random.default_rng(0).integers(0, 256, (count, 16, 16, 3), np.uint8)
    prints = Fingerprints((Path(),) * count, thumbnails, np.full((count, 2), 99), np.zeros(count), Resize(8, 8))
    tracemalloc.start()
    found = find_duplicates(prints)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(found, np.arange(count)) and peak < count**2 / 3


def test_planted_duplicates_of_real_photos_are_found_and_nothing_else(shared_data, tmp_path):
    photos = find_images(shared_data / "clothing" / "train")[::3]
    rng = np.random.default_rng(0)
    chosen = rng.choice(len(photos), 30, replace=False).tolist()
    ways = zip(chosen, rng.choice([0.3, 0.5, 1, 1.3], 30), rng.integers(20, 95, 30).tolist(), strict=True)
    copies = [copy_of(Image.open(photos[i]), tmp_path / f"{i}.jpg", scale, q, i % 2) for i, scale, q in ways]
    assert families(photos + copies) == [*range(len(photos)), *chosen]


def test_real_video_frames_are_not_duplicates(shared_data):
    frames = find_images(shared_data / "openfield")
    assert families(frames) == list(range(116))
