"""The range of a deep image and of a data set, and what a model does with an image on another scale."""

import re

import numpy as np
import pytest
from drawn_files import on_scale, said, scene
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from convolva.data.images import UnreadableImage, read_image
from convolva.data.records import Sample
from convolva.data.resize import Resize
from convolva.data.statistics import statistics_of
from convolva.data.store import decode

SIDE = 48
PHOTOS = [scene(seed, SIDE, SIDE)[..., 0] for seed in range(20)]
seeds = st.integers(0, 10**6)


def samples_of(images, labels=None):
    labels = labels or ["ab"[index % 2] for index in range(len(images))]
    return [
        Sample(f"<{index}>", image, (label,)) for index, (image, label) in enumerate(zip(images, labels, strict=True))
    ]


def trained_on(images, labels=None):
    seen = statistics_of(samples_of(images, labels))
    return Resize(SIDE, SIDE, channels=1, levels=seen.levels, exposures=seen.exposures)


def shown(resize, image):
    return resize.load(image)[0][..., 0].astype(int)


def kinds(store):
    return {finding.kind for finding in store.findings}


def stored(images, labels=None):
    return decode(samples_of(images, labels), trained_on(images, labels))


def cells(rng, background=100, brightness=600):
    """A few broad spots of about that brightness."""
    light = np.max([field(rng, 1, 3, 0, 10_000) for _ in range(4)], 0) / 10_000
    return np.rint(background + brightness * (light + rng.normal(0, 0.01, light.shape))).astype(np.uint16)


def field(rng, spots, sigma=1.0, background=100, brightness=3000):
    """Points of light through a lens, on a dark background with shot noise."""
    rows, columns = np.indices((SIDE, SIDE))
    light = np.full((SIDE, SIDE), float(background))
    for y, x in rng.integers(3, SIDE - 3, (spots, 2)):
        light += brightness * np.exp(-((rows - y) ** 2 + (columns - x) ** 2) / (2 * sigma**2))
    return rng.poisson(light).astype(np.uint16)


FAULTS = {
    "saturated": (np.uint16, 65535, 0.3),
    "hot": (np.uint16, 41_234, 0),
    "nines": (np.int16, -9999, 0.7),
    "well log": (np.float32, -99_999.25, 0.7),
    "least": (np.int16, -32768, 0.7),
    "nan": (np.float32, np.nan, 0.7),
    "infinite": (np.float32, np.inf, 0.1),
    "float limit": (np.float32, -3.4e38, 0.7),
    "netcdf": (np.float32, 9.96921e36, 0.7),
    "absurd": (np.float64, 1e12, 0.7),
}


@pytest.mark.parametrize("fault", FAULTS)
@given(seeds, st.sampled_from([1, 5, 20]), st.booleans())
def test_faults_in_any_number_of_images_leave_the_range_alone(fault, seed, affected, lone):
    (kind, value, share), rng = FAULTS[fault], np.random.default_rng(seed)
    images = [on_scale(photo, 1023).astype(kind) for photo in PHOTOS]
    for image in images[:affected]:
        y, x = rng.integers(SIDE - 1, size=2)
        side = 1 + seed % 2
        image[np.s_[y : y + side, x : x + side] if lone or not share else np.s_[: int(share * SIDE)]] = value
    resize, sound = trained_on(images), images[0] == on_scale(PHOTOS[0], 1023)
    assert resize.exposures.content == (0, 1023)
    if fault == "hot" and affected > 1:  # so many could be what is looked for, and get headroom
        assert resize.levels[0] == 0 and resize.levels[1] <= 3 * 1023
    else:
        assert np.array_equal(shown(resize, images[0])[sound], PHOTOS[0][sound])
    assert np.corrcoef(read_image(images[0])[sound][:, 0], PHOTOS[0][sound])[0, 1] > 0.999


def test_faults_of_several_kinds_in_one_image_leave_the_range_alone():
    image = on_scale(PHOTOS[0], 1023).astype(np.float32)
    image[0], image[1], image[2], image[3], image[4, 9], image[4, 30] = -9999, 65535, np.nan, -3.4e38, 30_000, -5000
    assert np.array_equal(read_image(image)[5:, :, 0], PHOTOS[0][5:])


@pytest.mark.parametrize("fault", [(np.s_[:9, :9], 50_000), (np.s_[9, ::4], np.arange(12) * 4000 + 9000)])
def test_an_unusual_marker_or_many_hot_pixels_in_a_few_images_leave_the_range_alone(fault):
    images = [on_scale(photo, 1023) for photo in PHOTOS * 3]
    for image in images[:3]:
        image[fault[0]] = fault[1]
    store = decode(samples_of(images), trained_on(images))
    assert (store.resize.levels, store.findings) == ((0, 1023), ())


EXTREMES = {
    "cosmic ray": np.s_[10:13, 20:23],
    "track": (np.arange(30), np.arange(30) + 5),
    "column": np.s_[:, 20],
    "two columns": np.s_[:, 20:22],
    "hot pixels": tuple(np.random.default_rng(1).integers(SIDE, size=(2, 40))),
}


@pytest.mark.parametrize("affected", [2, 20, 40])
@pytest.mark.parametrize("where", EXTREMES)
def test_extremes_leave_the_content_its_grey_levels_and_stand_out(where, affected):
    rng, places = np.random.default_rng(0), EXTREMES[where]
    images, sound = [cells(rng) for _ in range(40)], np.ones((SIDE, SIDE), bool)
    sound[places] = False
    for image in images[:affected]:
        image[places] = rng.uniform(5000 if where == "hot pixels" else 30_000, 60_000, image[places].shape)
    store = stored(images)
    pixels = store.take(range(40))[..., 0]
    assert store.findings == () and np.ptp(pixels[:, sound], axis=1).min() >= 64
    assert pixels[0][places].min() == 255 and pixels[:, sound].max() < (128 if affected > 2 else 200)


def test_hot_pixels_of_every_brightness_leave_the_content_its_grey_levels():
    rng = np.random.default_rng(0)
    images = [cells(rng) for _ in range(20)]
    for image in images:
        image[EXTREMES["hot pixels"]] += np.geomspace(10, 60_000, 40).astype(np.uint16)
    assert trained_on(images).levels[1] <= 4095


def test_dead_pixels_get_room_below_the_content():
    rng = np.random.default_rng(0)
    images = [cells(rng, 30_000) for _ in range(20)]
    for image in images:
        image[10:13, 20:23] = rng.uniform(100, 900, (3, 3))
    pixels = stored(images).take([0])[0, ..., 0]
    assert pixels[10:13, 20:23].max() == 0 and pixels[14:].min() > 128 and np.ptp(pixels[14:]) >= 64


def test_an_image_with_headroom_is_still_known_on_another_scale():
    images = [on_scale(photo, 4095) for photo in PHOTOS]
    for image in images:
        image[3, 4] = 50_000
    resize = trained_on(images)
    expected = shown(resize, on_scale(PHOTOS[0], 4095))
    assert resize.levels[1] > 8000
    for image in (on_scale(PHOTOS[0], 1), on_scale(PHOTOS[0], 65535), PHOTOS[0]):
        assert np.abs(shown(resize, image) - expected).max() <= 1


@pytest.mark.parametrize("having", [np.s_[::2], np.s_[:3]], ids=["half", "a rare class"])
def test_one_bright_pixel_on_noise_is_the_content_and_the_cost_is_named(having):
    rng = np.random.default_rng(0)
    images, labels = rng.normal(300, 20, (40, SIDE, SIDE)).astype(np.uint16), np.full(40, "no")
    labels[having] = "ok"
    for image in images[having]:
        image[*rng.integers(SIDE, size=2)] = rng.uniform(20_000, 60_000)
    store = stored(list(images), labels.tolist())
    assert store.resize.levels == (0, 65535) and len(store) == 40
    message, brightest = said(store, "few-levels"), images.max((1, 2)).argmax()
    assert "0 to 65535 leaves 1 grey level" in message and f"{images.max()} in <{brightest}>" in message


def test_a_bright_pixel_that_marks_a_class_is_far_above_content_that_stays_visible():
    rng = np.random.default_rng(0)
    images = [cells(rng) for _ in range(20)]
    for image in images[::2]:
        image[*rng.integers(SIDE, size=2)] = 40_000
    store = stored(images)
    marked, plain = store.take([0, 1])
    assert store.findings == () and marked.max() == 255 and 24 < np.ptp(plain) < plain.max() < 40


def test_on_its_own_noise_with_a_bright_pixel_shows_both():
    image = np.random.default_rng(0).normal(300, 20, (SIDE, SIDE)).astype(np.uint16)
    image[5, 7] = 50_000
    *noise, pixel = np.sort(read_image(image)[..., 0], None)
    assert pixel == 255 and 64 < noise[-1] < 128


def test_a_hot_pixel_that_never_moves_is_no_content_even_on_noise():
    images = np.random.default_rng(0).normal(300, 20, (20, SIDE, SIDE)).astype(np.uint16)
    images[:, 5, 7] = 50_000
    store = stored(list(images))
    assert store.resize.levels[1] < 1000 and store.findings == ()


@pytest.mark.parametrize("bright", [4, 10, 30])
@pytest.mark.parametrize("exposure", [0.2, 0.1, 0.07, 0.05])
def test_one_camera_at_two_exposures_has_one_range(exposure, bright):
    rng = np.random.default_rng(0)
    images = [np.uint16(cells(rng, 800, 3000) * (1 if index < bright else exposure)) for index in range(40)]
    store = stored(images)
    assert store.resize.levels == (0, 4095) and len(store) == 40
    assert kinds(store) == ({"few-levels"} if exposure < 0.1 and bright < 20 else set())


def test_floats_of_varying_gain_have_one_range():
    rng = np.random.default_rng(0)
    images = [np.float32(cells(rng, 50, 400)) * gain for gain in (1, 1, 1, 1.5, 9) * 8]
    store = stored(images)
    assert store.findings == () and 9 * 440 <= store.resize.levels[1] < 5000


def test_a_share_that_would_flatten_all_the_others_is_left_out_and_named():
    rng = np.random.default_rng(0)
    store = stored([np.float32(cells(rng)) * (1e5 if index < 8 else 1) for index in range(40)])
    assert (store.resize.levels, len(store), kinds(store)) == ((0, 1023), 32, {"off-scale"})


@pytest.mark.parametrize("having", [4, 8, 16])
def test_soft_bright_artefacts_in_a_minority_of_each_class_leave_the_content_its_grey_levels(having):
    rng = np.random.default_rng(0)
    images = [np.tile(cells(rng), (4, 4)) for _ in range(40)]
    for image in images[:having]:
        image[:SIDE, :SIDE] += field(rng, 1, 1.5, 0, rng.uniform(20_000, 50_000))
    store = stored(images)
    black, white = store.resize.levels
    assert not store.findings and 255 * 600 / (white - black) > 48 and white > 2 * np.max(images[having:])
    # As the mark of a class, they are what there is to learn.
    assert trained_on(images, "a" * having + "b" * (40 - having)).levels[1] > 20_000


def test_a_range_that_flattens_the_background_under_bright_spots_is_named():
    rng = np.random.default_rng(0)
    images = [np.tile(cells(rng), (4, 4)) for _ in range(10)]
    for image in images:
        image[:SIDE, :SIDE] += field(rng, 1, 1, 0, 50_000)
    assert "leaves 3 grey levels" in said(stored(images), "few-levels")


def test_a_border_of_zeros_does_not_flatten_values_far_above_it():
    images = [photo.astype(np.uint16) * 4 + 29_000 for photo in PHOTOS]
    for image in images:
        image[:5] = 0
    assert trained_on(images).levels == pytest.approx((29_000, 30_020), abs=20)


@given(seeds, st.sampled_from([0.6, 1, 2]), st.sampled_from([0, 5, 100]), st.sampled_from([2, 10, 20]))
def test_sparse_spots_are_not_clipped_however_few_images_have_one(seed, sigma, background, having):
    rng = np.random.default_rng(seed)
    images = [field(rng, int(index < having), sigma, background) for index in range(20)]
    store = decode(samples_of(images), trained_on(images))
    assert store.resize.levels[1] >= 2900 and kinds(store) <= {"few-levels"}


@pytest.mark.parametrize(("side", "count"), [(1, 12), (3, 1), (4, 3)])
@pytest.mark.parametrize("noise", [0, 20])
def test_flat_spots_of_a_class_are_not_clipped(side, count, noise):
    rng = np.random.default_rng(0)
    images = rng.integers(0, noise + 1, (20, SIDE, SIDE)).astype(np.uint16)
    for image in images[::2]:
        for y, x in rng.integers(SIDE - side, size=(count, 2)):
            image[y : y + side, x : x + side] = 3000
    store = decode(samples_of(list(images)), trained_on(list(images)))
    assert (store.resize.levels, kinds(store)) == ((0, 4095), {"few-levels"} if noise else set())
    assert np.abs(shown(store.resize, images[0] * 16) - shown(store.resize, images[0])).max() <= 1


def test_an_empty_field_is_not_brightened_or_refused():
    rng = np.random.default_rng(0)
    resize = trained_on([field(rng, 5) for _ in range(10)])
    empty = field(rng, 0)
    assert shown(resize, empty).mean() == pytest.approx(255 * 100 / resize.levels[1], abs=0.5)


def test_twelve_bits_do_not_pass_for_a_dark_field_among_many_exposures():
    rng = np.random.default_rng(0)
    images = [field(rng, 3, 2, background, 20_000) for background in np.geomspace(100, 9000, 20)]
    resize = trained_on(images)
    assert np.abs(shown(resize, images[3] // 16) - shown(resize, images[3])).max() <= 1
    with pytest.raises(UnreadableImage, match="not plain"):
        resize.load(images[-1] // 16)


@pytest.mark.parametrize("theirs", [1, None, 4095, 65535])
@pytest.mark.parametrize("ours", [1, 1023, 4095, 65535])
def test_an_image_on_another_scale_looks_as_it_would_on_the_models(ours, theirs):
    resize = trained_on([on_scale(photo, ours) for photo in PHOTOS])
    for photo in PHOTOS:
        image = on_scale(photo, theirs) if theirs else photo
        if (ours, theirs) == (1023, 4095):  # or is it four times the light?
            with pytest.raises(UnreadableImage, match="not plain"):
                resize.load(image)
        else:
            assert np.abs(shown(resize, image) - photo).max() <= 1


@given(seeds, st.sampled_from([1, None, 65535]))
def test_a_dim_image_on_another_scale_is_never_taken_for_a_bright_one(seed, theirs):
    gains = np.random.default_rng(seed).uniform(0.15, 1, len(PHOTOS))
    photos = [photo * gain for photo, gain in zip(PHOTOS, gains, strict=True)]
    resize = trained_on([on_scale(photo, 4095) for photo in photos])
    for photo in photos:
        try:
            pixels = shown(resize, on_scale(photo, theirs) if theirs else np.rint(photo).astype(np.uint8))
        except UnreadableImage:
            assert theirs == 65535 and photo.max() < 64  # which 14 bits could hold
        else:
            assert np.abs(pixels - photo).max() <= 1


def test_a_dim_image_that_was_shifted_to_16_bits_is_plain():
    images = [on_scale(photo / (1 + index % 5), 4095) for index, photo in enumerate(PHOTOS)]
    resize = trained_on(images)
    assert all(np.abs(shown(resize, image << 4) - shown(resize, image)).max() <= 1 for image in images)


@pytest.mark.parametrize(
    "change",
    [
        lambda values: values + 30_000,
        lambda values: values * 1000.0,
        lambda values: values * 3,
        lambda values: values - 5000.0,
        lambda values: values * 1e-7,
        lambda values: (values - values.mean()) / values.std(),
        lambda values: values // 16,
        lambda values: (values >> 8).astype(np.uint8),
        lambda values: values * np.nan,
    ],
    ids=["offset", "huge", "triple", "negative", "tiny", "standardised", "dark or 8-bit", "upper byte", "no data"],
)
def test_an_image_on_no_plain_scale_is_refused(change):
    images = [on_scale(photo, 4095) for photo in PHOTOS]
    with pytest.raises(UnreadableImage, match=r"not plain|no-data"):
        trained_on(images).load(change(images[0]))


@pytest.mark.parametrize("gain", [0, 0.1, 0.3, 1.5])
def test_a_darker_or_brighter_image_on_the_same_scale_stays_so(gain):
    resize = trained_on([on_scale(photo, 4095) for photo in PHOTOS])
    assert np.abs(shown(resize, on_scale(PHOTOS[0] * gain, 4095)) - (PHOTOS[0] * gain).clip(0, 255)).max() <= 1


def test_a_model_of_ordinary_images_refuses_one_without_data():
    with pytest.raises(UnreadableImage, match="no-data"):
        trained_on(PHOTOS).load(np.full((SIDE, SIDE), np.nan))


def test_bytes_are_refused_for_a_model_of_measurements_unless_it_learned_from_some():
    scans = [photo.astype(np.int16) * 8 - 1000 for photo in PHOTOS]
    with pytest.raises(UnreadableImage, match="it has 8 bits"):
        trained_on(scans).load(PHOTOS[0])
    assert np.array_equal(shown(trained_on(scans + PHOTOS[:5]), PHOTOS[0]), PHOTOS[0])


@pytest.mark.parametrize("count", [1, 4, 10])
@pytest.mark.parametrize(("usual", "other"), [(4095, 65535), (65535, 4095), (4095, 1), (1, 4095)])
def test_training_rescales_and_names_images_on_another_scale(usual, other, count):
    images = [on_scale(photo, other if index < count else usual) for index, photo in enumerate(PHOTOS)]
    store = decode(samples_of(images), trained_on(images))
    assert np.abs(store.take(range(20))[..., 0].astype(int) - PHOTOS).max() <= 1
    assert [finding.kind for finding in store.findings] == ["rescaled"] * count


def test_training_leaves_out_and_names_an_image_far_from_all_others():
    images = [photo.astype(np.uint16) * 4 + (9000 if index == 7 else 29_000) for index, photo in enumerate(PHOTOS)]
    store = decode(samples_of(images), trained_on(images))
    assert len(store) == 19 and "<7> is left out" in said(store, "off-scale")
    assert np.ptp(store.take([0])) > 128


def test_a_class_that_is_far_brighter_stays_brighter():
    images = [on_scale(photo, 65535 if index < 3 else 2000) for index, photo in enumerate(PHOTOS)]
    labels = ["lit"] * 3 + ["dark"] * 17
    store = decode(samples_of(images, labels), trained_on(images, labels))
    assert (store.resize.levels, kinds(store)) == ((0, 65535), {"few-levels"})


@given(seeds, st.sampled_from([1e-6, 1, 300, 1e7]), st.sampled_from([0, -0.5, 30]))
def test_no_image_of_an_ordinary_set_is_touched(seed, scale, offset):
    gains = np.random.default_rng(seed).uniform(0.1, 1, len(PHOTOS))
    images = [np.float32((photo / 255 * gain + offset) * scale) for photo, gain in zip(PHOTOS, gains, strict=True)]
    assert decode(samples_of(images), trained_on(images)).findings == ()


@pytest.mark.filterwarnings("error")
@given(st.data(), st.sampled_from(["i1", "u2", ">u2", "i2", "u4", "i8", "f2", "f4", "f8"]))
def test_any_array_of_numbers_is_an_image_and_a_model_of_it_takes_it_as_it_is(data, kind):
    shape = data.draw(st.tuples(st.integers(1, 12), st.integers(1, 12), st.sampled_from([1, 3, 4])))
    image = data.draw(arrays(kind, shape))
    assert read_image(image).shape == (*shape[:2], 3)
    assume(not np.isnan(image[..., :3]).all())
    assert trained_on([image]).decode(image).rescaled is None


def test_the_description_reproduces_the_mapping():
    images = [np.float32(scene(seed, SIDE, SIDE) / 7000 + 293.15) for seed in range(4)]
    resize = Resize(SIDE, SIDE, levels=trained_on(images).levels)
    black, white = map(float, re.search(r"from (\S+)\.\.(\S+) linearly", " ".join(resize.describe()["steps"])).groups())
    assert np.abs(resize.load(images[0])[0] - np.interp(images[0], (black, white), (0, 255))).max() <= 0.51
