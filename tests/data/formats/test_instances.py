"""Polygons, and several objects with keypoints, in the two formats that have them."""

import json

import numpy as np
import pytest
from drawn_files import as_stored, rasterised, said, save, write
from pycocotools import mask as rle
from pycocotools.coco import COCO

from convolva.data.formats import read_dataset
from convolva.data.images import read_image
from convolva.data.records import Mask
from convolva.tasks.landmarks.scorer import LandmarksScorer

# In an image of 80 x 60. No turn or flip leaves them as they are.
PARTS = [[8, 6, 40, 6, 40, 14, 18, 14, 18, 44, 8, 44], [50, 30, 70, 30, 70, 36, 50, 36]]


def write_coco(folder, annotations, width=80, height=60):
    document = {
        "images": [{"id": 1, "file_name": "a.png", "width": width, "height": height}],
        "categories": [{"id": 1, "name": "cat", "keypoints": ["nose", "tail"]}],
        "annotations": [{"id": k, "image_id": 1, "category_id": 1} | one for k, one in enumerate(annotations, 1)],
    }
    return write(folder / "labels.json", json.dumps(document))


def write_yolo(folder, rows, more=""):
    write(folder / "data.yaml", f"names: [cat]\n{more}")
    write(folder / "a.txt", "\n".join(" ".join(map(str, [0, *row])) for row in rows))


def paint(folder, parts, orientation=None):
    covered = rasterised(Mask.of(parts), 60, 80)
    save(folder / "a.png", 255 * covered.astype(np.uint8), orientation)
    return covered


def assert_the_mask_covers_what_is_painted(folder):
    (sample,) = read_dataset(folder).samples
    (instance,), painted = sample.instances, read_image(sample.image)[..., 0] > 0
    rows, columns = np.nonzero(painted)
    np.testing.assert_array_equal(rasterised(instance.mask, 60, 80), painted)
    assert instance.box == pytest.approx((columns.min(), rows.min(), columns.max() + 1, rows.max() + 1))
    return instance


@pytest.mark.parametrize("orientation", range(1, 9))
def test_coco_polygons_are_masks_of_the_upright_image(tmp_path, orientation):
    paint(tmp_path, PARTS, orientation)
    theirs = COCO(write_coco(tmp_path, [{"segmentation": PARTS}]))
    instance = assert_the_mask_covers_what_is_painted(tmp_path)
    assert rasterised(instance.mask, 60, 80).sum() == rle.area(theirs.annToRLE(theirs.anns[1])) > 0


@pytest.mark.parametrize("orientation", range(5, 9))
@pytest.mark.parametrize("scale", [1, 3])
def test_coco_polygons_that_were_drawn_on_the_stored_pixels_are_turned(tmp_path, orientation, scale):
    paint(tmp_path, PARTS, orientation)
    corners = as_stored(np.arange(61 * 81).reshape(61, 81), orientation)  # where each corner of a pixel is stored
    vertices = (np.reshape(part, (-1, 2)) for part in PARTS)
    stored = [
        [scale * int(n) for x, y in part for n in np.argwhere(corners == 81 * y + x)[0, ::-1]] for part in vertices
    ]
    theirs = COCO(write_coco(tmp_path, [{"segmentation": stored}], 60 * scale, 80 * scale))
    instance = assert_the_mask_covers_what_is_painted(tmp_path)
    assert rasterised(instance.mask, 60, 80).sum() * scale**2 == rle.area(theirs.annToRLE(theirs.anns[1]))


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_a_yolo_polygon_is_a_mask_of_the_upright_image(tmp_path, orientation):
    covered = paint(tmp_path, PARTS[:1], orientation)
    write_yolo(tmp_path, [(np.reshape(PARTS[0], (-1, 2)) / (80, 60)).ravel()])
    assert rasterised(assert_the_mask_covers_what_is_painted(tmp_path).mask, 60, 80).sum() == covered.sum()


@pytest.mark.parametrize(
    "segmentation",
    [None, [], [[]], [8, 6, 40, 30], [["x", "y"]], [[10**400, 1]], {"counts": [4800], "size": [60, 80]}],
    ids=["null", "empty", "empty part", "flat", "words", "huge", "run lengths"],
)
def test_a_box_outlives_a_segmentation_that_is_no_polygon(tmp_path, segmentation):
    paint(tmp_path, PARTS)
    write_coco(tmp_path, [{"bbox": [8, 6, 32, 24], "segmentation": segmentation}])
    (instance,) = read_dataset(tmp_path).samples[0].instances
    assert (instance.box, instance.mask) == ((8, 6, 40, 30), None)


SMALL = {"bbox": [8, 6, 16, 12], "keypoints": [10, 9, 2, 20, 15, 1]}
LARGE = {"bbox": [40, 15, 30, 30], "keypoints": [0, 0, 0, 60, 30, 2]}


def as_yolo(annotation):
    x, y, width, height = annotation["bbox"]
    box = np.divide([x + width / 2, y + height / 2, width, height], (80, 60) * 2)
    return [*box, *np.divide(annotation["keypoints"], (80, 60, 1) * 2)]


@pytest.mark.parametrize("format", ["COCO", "YOLO"])
def test_every_object_keeps_its_own_box_and_keypoints(tmp_path, format):
    paint(tmp_path, PARTS)
    if format == "COCO":
        write_coco(tmp_path, [SMALL, LARGE])
    else:
        write_yolo(tmp_path, map(as_yolo, [SMALL, LARGE]), "kpt_shape: [2, 3]\nkpt_names: [nose, tail]")
    dataset = read_dataset(tmp_path, "points")
    small, large = dataset.samples[0].instances
    assert [*small.box, *large.box] == pytest.approx([8, 6, 24, 18, 40, 15, 70, 45])
    assert [[(p.name, round(p.x), round(p.y), p.visible) for p in one.points] for one in (small, large)] == [
        [("nose", 10, 9, True), ("tail", 20, 15, False)],
        [("tail", 60, 30, True)],
    ]
    assert dataset.samples[0].subject is large and not dataset.findings
    assert "keypoints in 1 image; the largest" in said(LandmarksScorer.prepare(dataset), "format")


def test_an_object_that_is_there_twice_is_one_instance(tmp_path):
    paint(tmp_path, PARTS)
    write_coco(tmp_path, [SMALL, SMALL])
    dataset = read_dataset(tmp_path)
    assert len(dataset.samples[0].instances) == 1 and "is there twice" in said(dataset, "bad-box")
