"""A right map gives back the objects that it was made of, whole or in tiles."""

from dataclasses import replace

import mask_cases
import numpy as np
import pytest
import spatial_cases
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from convolva.data.resize import Placement, Resize, Tiling
from convolva.data.tiles import Layout
from convolva.tasks.segment.decoder import SegmentDecoder

DECODER = SegmentDecoder(replace(spatial_cases.config("segment"), threshold=0))


def answer(arrays, placement):
    return DECODER.of_whole_images(["x"], [arrays], [placement]).result(0)


def found_in(maps, placement=None):
    placement = placement or Placement.unchanged(*maps.shape[:0:-1])
    return answer(DECODER.assembled([maps], placement), placement)


def assert_same_objects(result, numbers):
    pairs = np.unique(np.stack([result.mask, numbers]).reshape(2, -1), axis=1)
    assert len(set(pairs[0])) == len(set(pairs[1])) == pairs.shape[1] and not pairs[:, 0].any()
    assert [one.label for one in result.objects] == ["ba"[number % 2] for number in pairs[1, 1:]]


@given(st.integers(0, 999), st.integers(0, 60))
def test_touching_cells_come_apart(seed, count):
    numbers = mask_cases.cells(np.random.default_rng(seed), (90, 120), count)
    assert_same_objects(found_in(mask_cases.perfect("segment", numbers)), numbers)


def test_rods_rings_and_an_object_that_another_cuts_in_two():
    numbers, (y, x) = np.zeros((120, 200), np.int32), np.indices((120, 200))
    for rod in range(3):
        numbers[(abs(x - y - 8 * rod) < 4) & (abs(x + y - 60) < 22)] = 1 + rod
    numbers[np.hypot(y - 30, x - 150) < 26], numbers[np.hypot(y - 30, x - 150) < 12] = 4, 5
    numbers[80:110, 20:180], numbers[65:120, 110:125] = 6, 7
    assert_same_objects(found_in(mask_cases.perfect("segment", numbers)), numbers)


@given(st.integers(0, 999))
def test_tiles_that_each_see_only_their_part_cut_nothing_and_count_nothing_twice(seed):
    numbers = mask_cases.cells(np.random.default_rng(seed), (150, 230), 120)
    layout, padded = Layout.of(Resize(96, 96, "tiles", tiling=Tiling(1, 32)), 230, 150), np.pad(numbers, (0, 96))
    tiles = ({"maps": mask_cases.perfect("segment", padded[y : y + 96, x : x + 96])} for x, y in layout.corners)
    assert_same_objects(answer(DECODER.merged(layout, tiles), layout.placement), numbers)


@pytest.mark.parametrize("size", [(40, 30), (333, 250)])
def test_masks_are_resized_as_scipy_resizes_them(size):
    numbers = mask_cases.cells(np.random.default_rng(0), (60, 80), 20)
    result = found_in(mask_cases.perfect("segment", numbers), Placement(*size, 0, 0, 80, 60))
    zoom = size[1] / 60, size[0] / 80
    theirs = [ndimage.zoom(1.0 * (numbers == n), zoom, order=1, mode="nearest", grid_mode=True) for n in range(1, 21)]
    assert sum(one.area for one in result.objects) == np.count_nonzero(result.mask)  # so none overlap
    assert sorted(one.area for one in result.objects) == pytest.approx(
        sorted((np.array(theirs) > 0.5).sum((1, 2))), abs=1
    )


@pytest.mark.parametrize("value", [0.01, -1, np.nan, np.inf])
def test_a_map_that_says_nothing_gives_no_objects(value):
    maps = np.zeros((6, 64, 64), np.float32)
    maps[0] = value
    assert found_in(maps).objects == ()
