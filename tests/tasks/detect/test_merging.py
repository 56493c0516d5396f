"""A detector that is right about what each tile shows is right about the image."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from convolva.data.resize import Resize, Tiling
from convolva.data.tiles import Layout
from convolva.tasks.detect.merging import merged
from convolva.tasks.spatial.boxes import area

LAYOUT = Layout.of(Resize(128, 160, "tiles", tiling=Tiling(0.5, 32)), 1100, 900)


def seen_in_tiles(boxes, classes, rng):
    """Each tile reports every part of a box that it has, even a sliver, with edges that are a little off."""
    tiles = []
    for corner in LAYOUT.corners:
        parts = (boxes - corner * 2).clip(0, LAYOUT.size[::-1] * 2)
        shown = area(parts) > 0
        parts = (parts + rng.uniform(-0.3, 0.3, parts.shape))[shown].astype(np.float32)
        tiles.append({"boxes": parts, "scores": rng.uniform(0.5, 1, len(parts)), "classes": classes[shown]})
    return merged(LAYOUT, tiles)


def assert_the_same(found, boxes, classes):
    assert len(found["boxes"]) == len(boxes)
    nearest = abs(found["boxes"][:, None] - 2 * boxes).max(2).argmin(0)
    np.testing.assert_allclose(found["boxes"][nearest], 2 * boxes, atol=0.61)
    assert (found["classes"][nearest] == classes).all() and (np.diff(found["scores"]) <= 0).all()


@given(st.integers(0, 999))
def test_a_crowd_of_boxes_that_overlap_a_little(seed):
    rng = np.random.default_rng(seed)
    lows = rng.permutation(np.mgrid[0:520:16, 0:420:16].reshape(2, -1).T)[:400] + rng.uniform(0, 3, (400, 2))
    boxes, classes = np.hstack([lows, lows + rng.uniform(10, 19, lows.shape)]), rng.integers(2, size=400)
    assert_the_same(seen_in_tiles(boxes, classes, rng), boxes, classes)


def test_a_box_that_no_tile_sees_whole_is_put_together():
    boxes, classes = np.array([(20.0, 30, 500, 70), (100, 110, 330, 400)]), np.array([0, 1])
    assert_the_same(seen_in_tiles(boxes, classes, np.random.default_rng(0)), boxes, classes)


def test_an_image_with_nothing_in_it():
    assert seen_in_tiles(np.zeros((0, 4)), np.zeros(0, int), np.random.default_rng(0))["boxes"].shape == (0, 4)
