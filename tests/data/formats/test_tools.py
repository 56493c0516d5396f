"""What LabelMe, CVAT, Label Studio and VIA write besides upright boxes, and fields that change a label's meaning."""

import json

import numpy as np
import pytest
from drawn_files import by_name, corners, lay_out, marks, said, write
from hypothesis import given
from hypothesis import strategies as st
from label_writers import coco, cvat, label_studio, labelme, labelme_shape, table, via
from PIL import Image, ImageDraw

from convolva.data.formats import read_dataset, shapes
from convolva.data.records import Box
from convolva.errors import InputError

UPRIGHT = ("bar", 35, 10, 45, 50)  # the box (20, 25, 60, 35), turned by 90 degrees about its centre
CATEGORIES = [{"id": 1, "name": "bar"}]
VOC = (
    "<annotation><object><name>bar</name><bndbox><xmin>20</xmin><ymin>25</ymin><xmax>60</xmax><ymax>35</ymax></bndbox>"
    "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes></object></annotation>"
)


@pytest.fixture
def read(tmp_path):
    def read(files, images=("a.jpg",), **wanted):
        for name, content in files.items():
            write(tmp_path / name, content)
        return read_dataset(lay_out(tmp_path, *images), **wanted)

    return read


def region(label="bar", **value):
    return value | {"rectanglelabels": [label]}


@pytest.mark.parametrize(
    "files",
    [
        cvat({"a.jpg": ['<box label="bar" xtl="20" ytl="25" xbr="60" ybr="35" rotation="90"/>']}),
        cvat({"a.jpg": ['<ellipse label="bar" cx="40" cy="30" rx="20" ry="5" rotation="270"/>']}),
        cvat({"a.jpg": ['<polygon label="bar" points="35,10;45,30;40,50"/>']}),
        cvat({"a.jpg": ['<mask label="bar" rle="0, 400" left="35" top="10" width="10" height="40"/>']}),
        coco({"a.jpg": [{"category_id": 1, "bbox": [20, 25, 40, 10], "attributes": {"rotation": 90}}]}, CATEGORIES),
        {"a.xml": VOC},
        {"a.csv": "file,class,xmin,ymin,xmax,ymax,angle\na.jpg,bar,20,25,60,35,90"},
        {"a.csv": f"file,class,cx,cy,w,h,angle_rad\na.jpg,bar,40,30,40,10,{np.pi / 2}"},
        labelme({"a.jpg": [labelme_shape("bar", "polygon", (35, 10), (45, 30), (40, 50))]}),
        labelme({"a.jpg": [labelme_shape("bar", "polygon", (35, y), (45, y), (40, 30), group=1) for y in (10, 50)]}),
        label_studio({"a.jpg": [region(x=45 / 0.8, y=10 / 0.6, width=50, height=10 / 0.6, rotation=90)]}),
        label_studio({"a.jpg": [region(x=50, y=50, radiusX=5 / 0.8, radiusY=20 / 0.6, rotation=0)]}, "csv"),
        via({"a.jpg": [({"name": "ellipse", "cx": 40, "cy": 30, "rx": 20, "ry": 5, "theta": np.pi / 2}, "bar")]}),
        via({"a.jpg": [({"name": "polygon", "all_points_x": [35, 45, 40], "all_points_y": [10, 30, 50]}, "bar")]}),
    ],
    ids=lambda files: next(iter(files)),
)
def test_other_shapes_become_their_upright_boxes_and_are_counted(read, files):
    dataset = read(files)
    assert corners(dataset.samples[0]) == [UPRIGHT]
    assert "upright boxes around them: 1 shape" in said(dataset, "reduced")


@given(st.integers(-360, 360), st.sampled_from(["rectangle", "ellipse"]))
def test_a_turned_shape_has_the_extent_that_pillow_gives_it(degrees, kind):
    image = Image.new("L", (400, 400))
    getattr(ImageDraw.Draw(image), kind)((120, 170, 279, 229), 255)
    if kind == "ellipse":
        ours, pivot = shapes.ellipse("", 200, 200, 80, 30, degrees), (200, 200)
    else:
        ours = shapes.rectangle("", Box(120, 170, 280, 230), degrees, pivot := (170, 180))
    assert ours.box == pytest.approx(image.rotate(-degrees, center=pivot).getbbox(), abs=1.5)


def test_a_label_studio_brush_gives_its_extent(read):
    runs, start = [], 0
    for y in range(10, 50):
        runs += [(0, 4 * (80 * y + 35) - start), (255, 40)]
        start = 4 * (80 * y + 45)
    runs.append((0, 4 * 4800 - start))
    bits = f"{4 * 4800:032b}{7:05b}" + "1111" * 4 + "".join(f"100{n - 1:016b}{value:08b}" for value, n in runs)
    rle = [int(bits[i : i + 8].ljust(8, "0"), 2) for i in range(0, len(bits), 8)]
    files = label_studio({"a.jpg": [{"format": "rle", "rle": rle, "brushlabels": ["bar"]}]})
    assert corners(read(files).samples[0]) == [UPRIGHT]


def test_label_studio_uses_neither_predictions_nor_skipped_work_and_prefers_the_ground_truth(read):
    def annotation(name, **more):
        return {"result": [{"from_name": "choice", "value": {"choices": [name]}}], **more}

    tasks = {
        "a": {"annotations": [annotation("x", ground_truth=True), annotation("y", updated_at="2024")]},
        "b c": {"annotations": [annotation("y", updated_at="2024"), annotation("x", updated_at="2023")]},
        "d": {"annotations": [annotation("x", was_cancelled=True)], "predictions": [annotation("x")]},
    }
    urls = {name: f"/data/local-files/?d=set/{name.replace(' ', '%20')}.jpg" for name in tasks}
    export = json.dumps([task | {"data": {"image": urls[name]}} for name, task in tasks.items()])
    dataset = read({"export.json": export}, [f"{name}.jpg" for name in tasks])
    assert {name: sample.labels for name, sample in by_name(dataset).items()} == {"a.jpg": ("x",), "b c.jpg": ("y",)}
    assert "no annotation" in said(dataset, "unlabelled") and "2 images" in said(dataset, "reduced")


def test_cvat_tracks_label_frames_and_subsets_are_splits(read):
    box = '<box frame="{}" outside="{}" xtl="35" ytl="10" xbr="45" ybr="50"/>'.format
    tracks = "".join(f'<track label="bar" subset="{s}">{box(0, 0)}{box(1, 1)}</track>' for s in ("Train", "Validation"))
    images = [f"images/{subset}/frame_000000.PNG" for subset in ("Train", "Validation")]
    dataset = read({"annotations.xml": f"<annotations><meta/>{tracks}</annotations>"}, images)
    assert [(s.split, s.image.parent.name, *corners(s)) for s in dataset.samples] == [
        ("train", "Train", UPRIGHT),
        ("val", "Validation", UPRIGHT),
    ]


def test_a_cvat_skeleton_has_visible_hidden_and_absent_points(read):
    point = '<points label="{}" outside="{}" occluded="{}" points="5,6"/>'.format
    parts = point("nose", 0, 0) + point("ear", 0, 1) + point("tail", 1, 0)
    (sample,) = read(cvat({"a.jpg": [f'<skeleton label="cat">{parts}</skeleton>']})).samples
    assert [(point.name, point.visible) for point in sample.subject.points] == [("nose", True), ("ear", False)]


def test_the_task_chooses_among_shapes_points_and_flags_and_the_rest_are_counted(read):
    drawn = [labelme_shape("bar", "rectangle", (35, 10), (45, 50)), labelme_shape("tip", "point", (40, 11))]
    files = labelme({"a.jpg": drawn}, {"a.jpg": {"sharp": True, "dark": False}})
    points, boxes, classes = (read(files, kind=kind) for kind in (None, "boxes", "labels"))
    assert marks(points.samples[0]) == {"tip": (40, 11)} and "1 tag" in said(points, "reduced")
    assert corners(boxes.samples[0]) == [UPRIGHT] and "1 point" in said(boxes, "reduced")
    assert classes.samples[0].labels == ("sharp",) and "1 shape" in said(classes, "reduced")


def test_via_asks_which_attribute_has_the_classes(read):
    shape = {"name": "rect", "x": 35, "y": 10, "width": 10, "height": 40}
    regions = [{"shape_attributes": shape, "region_attributes": {"part": {"bar": True}, "quality": "good"}}]
    files = {"via.json": json.dumps({"a.jpg9": {"filename": "a.jpg", "regions": regions}})}
    with pytest.raises(InputError, match="which of part, quality has the classes; give --label-column"):
        read(files)
    assert corners(read(files, label_column="part").samples[0]) == [UPRIGHT]


def test_crowds_are_counted_and_cvat_brush_masks_are_objects(read):
    crowd = {"category_id": 1, "bbox": [1, 1, 9, 9], "iscrowd": 1, "segmentation": {"counts": [], "size": [60, 80]}}
    brushed = crowd | {"bbox": [35, 10, 10, 40], "attributes": {"occluded": False}}
    dataset = read(coco({"a.jpg": [crowd, brushed]}, CATEGORIES))
    assert [one.ignore for one in dataset.samples[0].instances] == [True, False]
    assert "scored: 1 box" in said(dataset, "reduced") and "not as crowds: 1 mask" in said(dataset, "reduced")


def test_a_coco_keypoint_file_that_is_passed_over_is_named_and_the_task_chooses_it(read):
    one = {"category_id": 1, "bbox": [35, 10, 10, 40]}
    files = {
        "instances.json": coco({"a.jpg": [one]}, CATEGORIES)["export.json"],
        "person_keypoints.json": coco({"a.jpg": [one | {"keypoints": [5, 6, 2]}]}, CATEGORIES)["export.json"],
    }
    assert "person_keypoints.json" in said(read(files), "reduced")
    assert read(files, kind="points").kind == "points"


def test_open_images_confidence_and_groups(read):
    images = "a.jpg", "b.jpg"
    rows = [(image, "human", name, int(image == name[1])) for image in "ab" for name in ("/a", "/b")]
    dataset = read({"labels.csv": table(("ImageID", "Source", "LabelName", "Confidence"), *rows)}, images)
    assert [sample.labels for sample in dataset.samples] == [("/a",), ("/b",)]
    header = "ImageID", "LabelName", "Confidence", "XMin", "XMax", "YMin", "YMax", "IsGroupOf"
    rows = ("a", "x", 1, 0.1, 0.5, 0.1, 0.5, 1), ("b", "x", 1, 0.1, 0.5, 0.1, 0.5, 0), ("b", "y", 0, 0, 1, 0, 1, 0)
    dataset = read({"labels.csv": table(header, *rows)}, images)
    assert [[(one.box, one.ignore) for one in s.instances] for s in dataset.samples] == [
        [((8, 6, 40, 30), ignored)] for ignored in (True, False)
    ]


@pytest.mark.parametrize(
    "content",
    [
        'image_id,bbox\na,"[45.0, 40, 10, 15]"',
        'image,boxes\na.jpg,"45 40 55 55"',
        "a.jpg,45,40,55,55,object",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\nobject,45,40,10,15,a.jpg",
    ],
)
def test_tables_of_boxes_as_competitions_write_them(read, content):
    assert corners(read({"train.csv": content}).samples[0]) == [("object", 45, 40, 55, 55)]


def test_four_numbers_that_fit_either_way_are_refused(read):
    with pytest.raises(InputError, match="bbox_xyxy or bbox_xywh"):
        read({"train.csv": 'image_id,bbox\na,"[1, 2, 10, 15]"'})
    assert corners(read({"train.csv": 'image_id,bbox_xywh\na,"[1, 2, 10, 15]"'}).samples[0])[0][3:] == (11, 17)


@pytest.mark.parametrize(
    ("content", "first", "remark"),
    [
        ("Id,Target\na,0 16\nb,2", ("0", "16"), "separated by ' '"),
        ("Path,Age,Edema,Mass\na.jpg,61,1.0,-1.0\nb.jpg,35,,1.0", ("Edema",), "-1 (uncertain"),
        ("lesion_id,image_id,dx,dx_type\nL1,a,nv,histo\nL2,b,mel,histo", ("nv",), "column dx"),
    ],
)
def test_tables_of_classes_as_competitions_write_them(read, content, first, remark):
    dataset = read({"train.csv": content}, ("a.jpg", "b.jpg"))
    assert dataset.samples[0].labels == first and remark in said(dataset, "format") + said(dataset, "reduced")


def test_deeplabcut_animals_are_instances_unless_the_task_is_landmarks(read):
    rows = [
        ("scorer", *["me"] * 6),
        ("individuals", "one", "one", "two", "two", "single", "single"),
        ("bodyparts", *["snout"] * 4, "feeder", "feeder"),
        ("coords", *"xyxyxy"),
        ("a.jpg", 1, 2, 3, 4, 5, 6),
    ]
    files = {"CollectedData_me.csv": table(*rows)}
    animals = read(files).samples[0].instances
    assert [[(point.name, point.x) for point in one.points] for one in animals] == [
        [("snout", 1)],
        [("snout", 3)],
    ]
    assert read(files, kind="points").names == ("one snout", "two snout", "single feeder")


def test_a_keypoint_that_was_typed_in_two_ways_is_one(read):
    drawn = {f"{i}.jpg": [labelme_shape(name, "point", (5, 6))] for i, name in enumerate(["nose", "Nose", "nose"])}
    dataset = read(labelme(drawn), drawn)
    assert dataset.names == ("nose",) and "'Nose'" in said(dataset, "similar-names")


def test_an_attribute_is_counted_or_else_gives_the_classes(read):
    attributes = '<attribute name="type">bar</attribute><attribute name="difficult">true</attribute>'
    files = cvat({"a.jpg": [f'<box label="cell" xtl="35" ytl="10" xbr="45" ybr="50">{attributes}</box>']})
    assert "attribute type is not used" in said(read(files), "reduced")
    (sample,) = read(files, label_column="type").samples
    assert corners(sample) == [UPRIGHT] and sample.instances[0].ignore


def test_label_studio_choices_on_a_region_are_its_class(read):
    box = {"x": 35 / 0.8, "y": 10 / 0.6, "width": 10 / 0.8, "height": 40 / 0.6}
    assert corners(read(label_studio({"a.jpg": [box, box | {"choices": ["bar"]}]})).samples[0]) == [UPRIGHT]


@pytest.mark.parametrize("write_as", [lambda name: table(("image", "label"), ("a.jpg", name), ("b.jpg", "x")), None])
def test_two_versions_of_the_labels_are_not_merged(read, write_as):
    def exported(name):
        return label_studio({"a.jpg": [{"choices": [name]}]})["project-3.json"]

    suffix = "csv" if write_as else "json"
    files = {f"labels_{name}.{suffix}": (write_as or exported)(name) for name in "xy"}
    with pytest.raises(InputError, match=rf"labels_x\.{suffix} and .*labels_y\.{suffix} label .*a\.jpg differently"):
        read(files, ("a.jpg", "b.jpg"))


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("is_valid", ("FALSCH", "WAHR")),
        ("is_valid", ("0.0", "1.0")),
        ("Phase", ("train", "val")),
        ("wo", ("train", "dev")),
    ],
)
def test_a_column_of_splits_as_it_is_saved_again(read, heading, cells):
    rows = ("image", "label", heading), ("a.jpg", "x", cells[0]), ("b.jpg", "y", cells[1])
    assert [one.split for one in read({"labels.csv": table(*rows)}, ("a.jpg", "b.jpg")).samples] == ["train", "val"]


def test_numbers_as_a_spreadsheet_saves_them(read):
    rows = ("id", "label"), (7, 1), (8, "1.0"), (9, 2), (10, "#REF!")
    dataset = read({"labels.csv": table(*rows)}, [f"{number:04}.jpg" for number in range(7, 11)])
    assert {name: one.labels for name, one in by_name(dataset).items()} == {
        "0007.jpg": ("1",),
        "0008.jpg": ("1",),
        "0009.jpg": ("2",),
    }


@pytest.mark.parametrize("folder", ["images", "my photos"])
def test_label_studios_yolo_export_beside_the_users_own_images(tmp_path, folder):
    lay_out(tmp_path / folder, "a.jpg", "my cat (1).jpg", "b c.png", "empty.jpg", "never uploaded.jpg")
    write(tmp_path / "classes.txt", "cat\n")
    write(tmp_path / "labels/0a1b2c3d-empty.txt", "")
    for name in ("5d9e7849-a", "ffff0000-a", "17c0ffee-my_cat_1", "9b1e44d0__b%20c"):
        write(tmp_path / f"labels/{name}.txt", "0 0.5 0.5 0.5 0.5\n")
    dataset = read_dataset(tmp_path)
    boxes = {name: [("cat", 20, 15, 60, 45)] for name in ("a.jpg", "my cat (1).jpg", "b c.png")} | {"empty.jpg": []}
    assert {name: corners(sample) for name, sample in by_name(dataset).items()} == boxes
    assert "left out" in said(dataset, "unlabelled") and not dataset.files.unused
    write(tmp_path / "labels/ffff0000-a.txt", "0 0.5 0.5 0.2 0.2\n")
    with pytest.raises(InputError, match=r"5d9e7849-a\.txt and .*ffff0000-a\.txt"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("export", ["json", "yolo"])
def test_label_studios_uploads_of_one_name_are_read_after_the_cure_that_the_error_gives(tmp_path, export):
    lay_out(tmp_path, "3/a.jpg", "4/a.jpg")  # the project's number is 3 too
    uploads = {"3": "5d9e7849-a", "4": "ffff0000-a"}
    if export == "json":
        (task,) = json.loads(label_studio({"a.jpg": [{"choices": ["cat"]}]})["project-3.json"])
        tasks = [task | {"data": {"image": f"/data/upload/3/{name}.jpg"}} for name in uploads.values()]
        write(tmp_path / "export.json", json.dumps(tasks))
    else:
        for name in uploads.values():
            write(tmp_path / f"labels/{name}.txt", "0 0.5 0.5 0.5 0.5\n")
    with pytest.raises(InputError, match=r"could be .* rename the right one to 5d9e7849-a\.jpg\. .* media/upload"):
        read_dataset(tmp_path)
    renamed = [
        (tmp_path / folder / "a.jpg").rename(tmp_path / folder / f"{one}.jpg") for folder, one in uploads.items()
    ]
    assert [sample.image for sample in read_dataset(tmp_path).samples] == renamed
