"""Tiles and training crops are parts of the one scaled image."""

from dataclasses import replace

import numpy as np
import pytest
from drawn_files import save, scene
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from convolva.data.augment import Augmentation
from convolva.data.records import Sample
from convolva.data.resize import PADDING, Resize, Tiling
from convolva.data.scenes import Scenes
from convolva.data.store import decode
from convolva.data.tiles import Layout, Scene


def tiled(scale=1.0, size=(96, 128), overlap=32):
    return Resize(*size, "tiles", tiling=Tiling(scale, overlap))


@given(st.integers(1, 3000), st.sampled_from([64, 96, 256, 512]), st.sampled_from([0.1, 0.25, 0.5]))
def test_tiles_cover_the_image_and_overlap(length, side, share):
    lefts = np.array(Layout.of(tiled(size=(side, side), overlap=int(share * side)), length, 1).lefts)
    assert lefts[0] == 0 and length <= lefts[-1] + side < max(length + 32, side + 1)
    assert ((np.diff(lefts) > 0) & (np.diff(lefts) <= side - int(share * side))).all()


@pytest.mark.parametrize("scale", [0.4, 1.0, 1.7])
@pytest.mark.parametrize("orientation", [1, 6])
def test_each_tile_is_a_crop_of_the_upright_scaled_image(tmp_path, scale, orientation):
    pixels = scene(0, 330, 250)
    seen = Scene.of(tiled(scale), save(tmp_path / "a.png", pixels, orientation))
    scaled = np.asarray(Image.fromarray(pixels).resize(seen.layout.placement.inner_size, Image.Resampling.BILINEAR))
    padded = np.pad(scaled, ((0, 128), (0, 128), (0, 0)), constant_values=PADDING).astype(int)
    for (left, top), tile in zip(seen.layout.corners, seen.cut(seen.layout.corners), strict=True):
        assert abs(tile - padded[top : top + 96, left : left + 128]).max() <= 2  # a rounding each way


@pytest.mark.parametrize("scale", [0.5, 1.0])
def test_a_crop_from_blocks_is_the_warp_of_the_whole_image(tmp_path, scale):
    paths = [save(tmp_path / f"{i}.png", scene(i, 300 + 70 * i, 410 - 90 * i)) for i in range(3)]
    store = decode([Sample(path.name, path) for path in paths], tiled(scale))
    augmentation = Augmentation(mirror=True, rotate=180, scale=(0.7, 1.4), shift=1, brightness=0.2, border="grey")
    warp = augmentation.draw(0, 3, (96, 128))
    for index, (path, crop) in enumerate(zip(paths, store.scenes.warped([0, 1, 2], warp), strict=True)):
        seen = Scene.of(store.resize, path)
        assert abs(crop.astype(int) - warp[[index]].images(np.asarray(seen.image)[None])).max() <= 1
        np.testing.assert_array_equal(store.inputs([index]), seen.cut([seen.layout.middle]))


def test_another_tile_keeps_the_scale_and_a_model_without_one_fits_each_tile_to_its_input():
    assert tiled(0.5).with_tile(512) == tiled(0.5, (256, 256))
    assert tiled(0.5).with_tile(0) == replace(tiled(0.5), fit="letterbox")
    assert Resize(240, 320, "letterbox").with_tile(640) == tiled(0.5, (320, 320), 80)


@pytest.mark.parametrize(("mosaic", "around"), [(False, {PADDING}), (True, {PADDING, 10, 200})])
def test_a_crop_keeps_its_image_whatever_is_put_around_it(mosaic, around):
    images = [np.full((40, 50, 3), value, np.uint8) for value in (10, 200)]
    scenes, warp, seen = Scenes(tiled(), images, [(50, 40)] * 2), Augmentation().draw(0, 2, (96, 128)), set()
    for left in range(4):
        moved = replace(warp, matrices=np.array([[[1.0, 0, left], [0, 1, 20]]] * 2))
        crop = scenes.warped([0, 1], moved, mosaic)[0]
        assert (crop[20:60, left : left + 50] == 10).all()
        seen |= set(np.unique(crop[62:]).tolist())
    assert seen == around
