"""Runs of pixels, against pycocotools and SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco
from scipy import ndimage

from convolva.data.regions import LabelImage, Region, inverse_map

pytestmark = pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")  # pycocotools' own use of NumPy


@st.composite
def bitmaps(draw):
    """From empty to full, and from specks to runs that span columns."""
    rng, shape = np.random.default_rng(draw(st.integers(0, 999))), draw(st.tuples(*[st.integers(1, 70)] * 2))
    noise = ndimage.uniform_filter(rng.random(shape), draw(st.sampled_from([1, 5, 40])))
    return noise > draw(st.sampled_from([-1, 0.45, 0.5, 0.55, 2]))


def whole(region, shape):
    region.paint(canvas := np.zeros(shape, bool), True)
    return canvas


@given(bitmaps())
def test_the_rle_is_pycocotools_own_both_ways(bitmap):
    theirs, region = coco.encode(np.asfortranarray(bitmap, np.uint8)), Region.of(bitmap)
    assert region.rle(*bitmap.shape[::-1]) == {"size": list(bitmap.shape), "counts": theirs["counts"].decode()}
    np.testing.assert_array_equal(Region.of_rle(theirs).runs, region.runs)
    np.testing.assert_array_equal(whole(region, bitmap.shape), bitmap)
    x, y, width, height = coco.toBbox(theirs)
    assert (region.area, region.box) == (coco.area(theirs), (x, y, x + width, y + height))


@pytest.mark.parametrize("counts", ["", "o", "0~", [3, 2], [7, -1], "11"])
def test_counts_that_are_not_of_the_size_are_refused(counts):
    with pytest.raises(ValueError, match="run-length"):
        Region.of_rle({"size": [2, 3], "counts": counts})


@given(bitmaps())
def test_pieces_are_scipys_components(bitmap):
    numbers, count = ndimage.label(bitmap, np.ones((3, 3)))
    pieces = Region.of(bitmap).pieces()
    assert sorted(whole(one, bitmap.shape).tobytes() for one in pieces) == sorted(
        (numbers == number).tobytes() for number in range(1, count + 1)
    )
    np.testing.assert_array_equal(whole(Region.union(pieces), bitmap.shape), bitmap)


@given(bitmaps(), st.integers(0, 999))
def test_a_warp_takes_the_nearest_value_as_scipy_does(bitmap, seed):
    rng, size = np.random.default_rng(seed), (50, 60)
    labels, matrix = bitmap * rng.choice([7, 300, 70_000], bitmap.shape), rng.normal(np.eye(2, 3), (0.3, 0.3, 15))
    y, x = np.indices(size) + 0.5
    across, down = np.einsum("ij,jyx->iyx", inverse_map(matrix), [x, y, np.ones(size)]) - 0.5
    expected = ndimage.map_coordinates(labels, [down, across], order=0, mode="grid-constant", cval=-1)
    assert (LabelImage.of(labels).warped(matrix, size, -1) != expected).mean() < 0.005  # Pillow steps in fixed point
    assert (whole(Region.of(bitmap).warped(matrix, *size[::-1]), size) != (expected > 0)).mean() < 0.005


def test_a_polygon_that_reaches_far_outside_takes_no_time_or_memory():
    region = Region.of_polygons([np.array([(2, 3), (9e8, 3), (9e8, 7), (2, 7)])], 20, 10)
    assert (region.box, region.area) == ((2, 3, 20, 7), 18 * 4)
