"""Instances are placed and warped as the pixels of their images are."""

import numpy as np
import pytest
from drawn_files import rasterised
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from spatial_cases import SIZE, config

from convolva.data.augment import Augmentation
from convolva.data.instances import SPARE, Instances
from convolva.data.records import Box, Instance, Keypoint, Mask, Sample
from convolva.data.resize import Resize
from convolva.tasks.segment.learner import SegmentLearner

GEOMETRY = Augmentation(mirror=True, flip_vertical=True, rotate=180, scale=(0.7, 1.2), stretch=0.3, border="black")


def ellipse(x, y, across, down):
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    return np.stack([x + across * np.cos(angles), y + down * np.sin(angles)], 1).ravel()


# A turned box is the one around the ellipse that filled it. The letter is in two parts, and no mirror image of itself.
EGG, SPOT = Mask.of([ellipse(135, 110, 32, 18)]), Mask.of([ellipse(148, 104, 6, 6)])
LETTER = Mask.of([[175, 110, 187, 110, 187, 145, 205, 145, 205, 157, 175, 157], ellipse(150, 150, 9, 12)])
INSTANCES = [Instance("letter", LETTER.box, mask=LETTER), Instance("egg", EGG.box, (Keypoint("spot", 148, 104),), EGG)]


def assert_same_but_for_the_outline(mask, pixels):
    around = np.ones((3, 3))
    outline = ndimage.binary_dilation(pixels, around) & ndimage.binary_dilation(~pixels, around)
    assert pixels.any() and (mask == pixels)[~outline].all()
    assert mask.sum() == pytest.approx(pixels.sum(), rel=0.08)
    assert ndimage.center_of_mass(mask) == pytest.approx(ndimage.center_of_mass(pixels), abs=0.5)


@given(st.integers(0, 9999), st.sampled_from(["stretch", "letterbox"]))
def test_one_warp_moves_boxes_keypoints_and_masks_as_it_moves_the_pixels(seed, fit):
    original = 255 * np.dstack([rasterised(mask, 240, 320) for mask in (LETTER, EGG, SPOT)]).astype(np.uint8)
    pixels, placement = Resize(200, 224, fit).load(original)
    warp = GEOMETRY.draw(seed, 3, (200, 224))
    placed = Instances.placed([INSTANCES] * 3, [placement] * 3, ["egg", "letter"], ["spot"])
    moved, sample = warp.instances(placed), Sample("x", original, instances=tuple(INSTANCES))
    learner = SegmentLearner(config("segment", ["egg", "letter"]), None, None)
    numbers = learner.label_images([sample] * 3, [placement] * 3, warp)
    assert moved.classes.tolist() == [[1, 0]] * 3 and np.isnan(moved.points[:, 0]).all()
    for index, image in enumerate(warp.images(np.stack([pixels] * 3))):
        letter, egg, spot = np.moveaxis(image > 127, 2, 0)
        assert_same_but_for_the_outline(numbers[index] == 1, letter)
        assert_same_but_for_the_outline(numbers[index] == 2, egg)
        rows, columns = np.nonzero(egg)
        assert moved.boxes[index, 1] == pytest.approx(
            [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1.1
        )
        y, x = np.add(ndimage.center_of_mass(image[..., 2] * ndimage.binary_dilation(spot, iterations=3)), 0.5)
        assert moved.points[index, 1, 0] == pytest.approx([x, y, 1], abs=0.25)


def test_a_moved_instance_is_trained_on_ignored_or_gone():
    warp = Augmentation().draw(0, 2, SIZE)
    warp.matrices[:, 0, 2] = -20  # twenty pixels to the left
    instances = [
        Instance("b", Box(60, 20, 100, 60)),
        Instance("a", Box(0, 0, 44, 40)),  # a tenth stays in view
        Instance("a", Box(0, 0, 30, 40)),  # none does
        Instance("a", Box(60, 20, 100, 60), ignore=True),
        Instance("unknown", Box(60, 20, 100, 60)),
    ]
    half = Resize(*SIZE, "letterbox").place(192, 128)
    moved = warp.instances(Instances.placed([instances, []], [half, half], ("a", "b")))
    assert moved.boxes[0, 0] == pytest.approx([10, 10, 30, 30])
    assert moved.classes.tolist() == [[1, 0, SPARE, 0, 0], [SPARE] * 5]
    assert moved.ignore.tolist() == [[False, True, False, True, True], [False] * 5]
