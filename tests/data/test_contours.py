import numpy as np
import pytest
from pycocotools import mask as coco
from scipy import ndimage

from convolva.data.contours import polygon_of
from convolva.data.regions import Region


def filled(polygon, height, width):
    return Region.of_rle(coco.frPyObjects([polygon.ravel().tolist()], height, width)[0])


@pytest.mark.parametrize("seed", range(40))
def test_pycocotools_fills_the_same_pixels_with_holes_and_parts(seed):
    rng = np.random.default_rng(seed)
    bitmap = ndimage.gaussian_filter(rng.normal(size=rng.integers(1, 50, 2)), seed % 5) > 0
    bitmap[0, 0] = True
    region = Region.of(bitmap, 3, 2)
    np.testing.assert_array_equal(filled(polygon_of(region), 60, 60).runs, region.runs)


@pytest.mark.parametrize("radius", [55, 150, 500])
def test_a_large_outline_has_few_vertices_and_nearly_the_same_pixels(radius):
    y, x = np.mgrid[:1100, :1100] - 550.3
    region = Region.of(np.hypot(x, y) < radius)
    polygon = polygon_of(region)
    again = filled(polygon, 1100, 1100)
    assert len(polygon) < 70 and again.box == region.box
    assert coco.iou([region.rle(1100, 1100)], [again.rle(1100, 1100)], [0]) > 0.975
