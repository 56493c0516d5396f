"""Against scikit-image, and against geometry."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.measure import regionprops

from convolva.data.regions import Region
from convolva.errors import InputError
from convolva.tasks.dense.measurements import PixelSize, measurements


@given(st.integers(0, 999))
def test_they_are_those_of_regionprops(seed):
    rng = np.random.default_rng(seed)
    numbers, _ = ndimage.label(ndimage.gaussian_filter(rng.normal(size=(40, 50)), (2, 3)) > 0.02)
    values = rng.integers(60_000, size=(40, 50, 3), dtype=np.uint16)
    for theirs in regionprops(numbers, values):
        expected = {
            "area": theirs.area * 0.25,
            "perimeter": theirs.perimeter_crofton * 0.5,
            "centroid_x": (theirs.centroid[1] + 0.5) * 0.5,  # it counts from the centre of the first pixel
            "centroid_y": (theirs.centroid[0] + 0.5) * 0.5,
            "major_axis": theirs.axis_major_length * 0.5,
            "minor_axis": theirs.axis_minor_length * 0.5,
            "unit": "mm",
            "mean_intensity": theirs.intensity_mean.mean(),
            **dict(zip(("mean_red", "mean_green", "mean_blue"), theirs.intensity_mean, strict=True)),
        }
        ours = measurements(Region.of(numbers == theirs.label), PixelSize.of("0.5mm"), values)
        assert ours == pytest.approx(expected, abs=1e-6)


def test_a_disc_measures_as_in_geometry():
    disc = np.hypot(*(np.indices((101, 101)) - 50)) <= 40
    ours = measurements(Region.of(disc), PixelSize())
    assert [ours["area"], ours["perimeter"], ours["major_axis"]] == pytest.approx([1600 * np.pi, 80 * np.pi, 80], 0.01)


@pytest.mark.parametrize(
    ("text", "size"), [("0.05mm", (0.05, "mm")), (" 0,65 µm", (0.65, "µm")), ("2e-3 in/px", (0.002, "in"))]
)
def test_a_pixel_size_as_people_type_it(text, size):
    assert PixelSize.of(text) == PixelSize(*size)


@pytest.mark.parametrize("text", ["0.05", "mm", "0mm", "-1mm", "1,250nm", "600dpi", "1e999m", "2=cmd"])
def test_one_that_is_none_or_is_in_doubt_is_refused(text):
    with pytest.raises(InputError, match="--pixel-size"):
        PixelSize.of(text)
