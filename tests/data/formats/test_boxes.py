"""Pascal VOC, COCO and YOLO, and what all the formats of boxes share."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from drawn_files import by_name, corners, lay_out, marks, said, save, scene, write

from convolva.data.formats import read_dataset
from convolva.errors import InputError
from convolva.tasks.landmarks.scorer import LandmarksScorer

CAT = ("cat", 8, 6, 40, 30)


def voc_object(name, *box, more=""):
    sides = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
    return f"<object>{more}<name>{name}</name><bndbox>{sides}</bndbox></object>"


def voc(*boxes, size=(80, 60), more=""):
    objects = "".join(voc_object(*box) for box in boxes)
    return f"<annotation>{more}<size><width>{size[0]}</width><height>{size[1]}</height></size>{objects}</annotation>"


def coco(annotations, images=("a.jpg",), categories=({"id": 1, "name": "cat"},)):
    listed = [{"id": 900 - i, "file_name": name, "width": 80, "height": 60} for i, name in enumerate(images)]
    annotations = [{"id": i, "image_id": 900, "category_id": 1, **one} for i, one in enumerate(annotations)]
    return json.dumps({"images": listed, "annotations": annotations, "categories": list(categories)})


@pytest.fixture
def root(tmp_path):
    return lay_out(tmp_path, "images/a.jpg")


def read(root, name, content):
    write(root / name, content)
    return read_dataset(root)


def test_bad_boxes_are_mended_or_left_out_and_each_is_named(root):
    faulty = [
        ("cat", -9, 6, 99, 30),
        ("cat", 5, 5, 5, 9),
        ("cat", 90, 0, 99, 9),
        ("cat", 9, 9, 2, 2),
        ("cat", "nan", 1, 5, 5),
    ]
    dataset = read(root, "a.xml", voc(CAT, CAT, *faulty))
    assert corners(dataset.samples[0]) == [CAT, ("cat", 0, 6, 80, 30), ("cat", 2, 2, 9, 9)]
    assert [finding.kind for finding in dataset.findings] == ["bad-box"] * 6


@pytest.mark.parametrize(("size", "box"), [((80, 60), CAT), ((0, 0), CAT), ((60, 80), ("cat", 6, 40, 30, 72))])
def test_the_stored_size_tells_which_way_up_labels_were_drawn(tmp_path, size, box):
    save(tmp_path / "a.jpg", scene(), orientation=6)
    assert corners(read(tmp_path, "a.xml", voc(box, size=size)).samples[0]) == [CAT]


def test_labels_of_an_image_that_was_changed_since(root):
    scaled = read(root, "a.xml", voc(("cat", 80, 60, 400, 300), size=(800, 600)))
    assert corners(scaled.samples[0]) == [CAT] and "scaled" in said(scaled, "bad-size")
    with pytest.raises(InputError, match="its labels are for 800 x 200 pixels, but it has 80 x 60"):
        read(root, "a.xml", voc(("cat", 80, 60, 400, 100), size=(800, 200)))


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("a.xml", "<filename>other.jpg</filename>"),
        ("a.xml", "<filename>gone.png</filename>"),
        ("renamed.xml", "<filename>a</filename>"),
        ("renamed.xml", r"<path>C:\Users\me\a.jpg</path>"),
    ],
)
def test_voc_finds_its_image(root, name, more):
    lay_out(root, "images/other.jpg", "SegmentationClass/a.png")
    assert [sample.image for sample in read(root, f"xml/{name}", voc(CAT, more=more)).samples] == [
        root / "images/a.jpg"
    ]


def test_voc_parts_are_not_objects_and_difficult_ones_do_not_count(root):
    part = voc_object("head", 1, 1, 2, 2).replace("object", "part")
    more = voc_object("cat", 8.5, "6,5", 40, 30, more=part) + voc_object(*CAT, more="<difficult>1</difficult>")
    (sample,) = read(root, "a.xml", voc(more=more)).samples
    assert corners(sample) == [("cat", 8.5, 6.5, 40, 30), CAT]
    assert [one.ignore for one in sample.instances] == [False, True]


@pytest.mark.parametrize(("database", "expected"), [("Unknown", (0, 1)), ("The VOC2007 Database", (0, 0))])
def test_voc_counts_from_one_only_in_the_official_sets(root, database, expected):
    dataset = read(root, "a.xml", voc(("cat", 0, 1, 80, 60), more=f"<source><database>{database}</database></source>"))
    assert corners(dataset.samples[0]) == [("cat", *expected, 80, 60)] and not dataset.findings


def test_voc_image_sets_give_the_splits(tmp_path):
    for name in "abcde":
        lay_out(tmp_path, f"VOC/JPEGImages/{name}.jpg")
        write(tmp_path / f"VOC/Annotations/{name}.xml", voc(CAT))
    lists = {"trainval": "a\r\nb\r\nc\r\n", "val": "b", "test": "d.jpg\n\n", "cat_test": "a -1"}
    for name, content in lists.items():
        write(tmp_path / f"VOC/ImageSets/Main/{name}.txt", content)
    dataset = read_dataset(tmp_path)
    assert [sample.split for sample in dataset.samples] == ["train", "val", "train", "test"]
    assert "in no list" in said(dataset, "split")
    assert list(by_name(read_dataset(tmp_path / "VOC/ImageSets/Main/test.txt"))) == ["d.jpg"]


def test_one_broken_label_file_costs_only_its_image(root):
    lay_out(root, "images/b.jpg")
    write(root / "b.xml", voc(CAT)[:-9])
    dataset = read(root, "a.xml", voc(CAT))
    assert len(dataset.samples) == 1 and "b.xml" in said(dataset, "bad-label")


def test_coco_agrees_with_pycocotools(root):
    from pycocotools.coco import COCO

    annotations = [{"bbox": [8, 6, 32, 24], "iscrowd": 0}, {"bbox": [1.5, 2, 3, 4], "iscrowd": 1}]
    (sample,) = read(root, "annotations/instances.json", coco(annotations)).samples
    theirs = COCO(root / "annotations/instances.json").imgToAnns[900]
    ours = [
        {"bbox": [*one.box[:2], *np.subtract(one.box[2:], one.box[:2])], "iscrowd": one.ignore} for one in sample.boxed
    ]
    assert ours == [{key: one[key] for key in ("bbox", "iscrowd")} for one in theirs]
    assert len(read_dataset(root / "annotations/instances.json").samples) == 1


@pytest.mark.parametrize("place", ["{split}/_annotations.coco.json", "annotations/instances_{split}2017.json"])
def test_coco_has_a_file_for_each_split_and_no_parent_class(tmp_path, place):
    categories = [{"id": 0, "name": "pets", "supercategory": "none"}, {"id": 1, "name": "cat", "supercategory": "pets"}]
    for split in ("train", "valid"):
        lay_out(tmp_path, f"{split}/a.jpg")
        write(tmp_path / place.format(split=split), coco([{"bbox": [8, 6, 32, 24]}], categories=categories))
    dataset = read_dataset(tmp_path)
    assert dataset.names == ("cat",)
    assert [(sample.split, sample.image.parent.name) for sample in dataset.samples] == [
        ("train",) * 2,
        ("val", "valid"),
    ]


def test_coco_keypoints_are_unlabelled_hidden_or_visible(root):
    person = {"id": 1, "name": "person", "keypoints": ["nose", "left_eye", "right_eye"]}
    small = {"bbox": [0, 0, 5, 5], "keypoints": [1, 1, 2] * 3}
    large = {"bbox": [0, 0, 50, 50], "keypoints": [0, 0, 0, 5, 6, 1, 7, 8, 2]}
    dataset = read(root, "k.json", coco([small, large], categories=[person]))
    assert (dataset.kind, dataset.mirror, dataset.names) == ("poses", (0, 2, 1), ("person",))
    assert [(p.name, p.x, p.visible) for p in dataset.samples[0].subject.points] == [
        ("left_eye", 5, False),
        ("right_eye", 7, True),
    ]
    assert "largest" in said(LandmarksScorer.prepare(dataset), "format")


@pytest.mark.parametrize(
    ("larger", "subject"),
    [
        ([{"bbox": [0, 0, 40, 40], "keypoints": [0, 0, 0]}, {"bbox": [0, 0, 40, 40], "keypoints": [9, 9, 2]}], [9]),
        ([{"bbox": [-40, -40, 42, 42], "keypoints": [1, 1, 2]}], [1]),
        ([{"bbox": [0, 0, 40, 40], "keypoints": [-1, -1, 2]}], []),
    ],
    ids=["its box is there twice", "it overhangs", "its points are off the image"],
)
def test_the_subject_is_the_largest_object_as_it_was_labelled(root, larger, subject):
    small, other = {"bbox": [50, 50, 5, 5], "keypoints": [52, 52, 2]}, {"keypoints": [5, 5, 2], "image_id": 899}
    save(root / "b.jpg")
    content = coco([small, *larger, other], ("a.jpg", "b.jpg"), [{"id": 1, "name": "cat", "keypoints": ["nose"]}])
    assert [point.x for point in read(root, "k.json", content).samples[0].subject.points] == subject


@pytest.mark.parametrize("segmentation", [[1, 1, 9, 9], [[[1, 1], [9, 9]]], [[1, None]], [["a", 1]], [[1e308, 1]]])
def test_a_malformed_polygon_matters_only_without_a_box(root, segmentation):
    assert read(root, "c.json", coco([{"bbox": [8, 6, 32, 24], "segmentation": segmentation}])).names == ("cat",)
    with pytest.raises(InputError, match="a list of polygons"):
        read(root, "c.json", coco([{"segmentation": segmentation}]))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (coco([{"bbox": [1, 2, 3, 4]}])[:-5], "not valid JSON"),
        (coco([{"bbox": [1, 2, 3]}]), "not valid COCO"),
        (coco([{}]), "has no 'bbox'"),
        (coco([{"bbox": [1, 2, 3, 4], "category_id": 5}]), "category 5"),
        (coco([{"bbox": [1, 2, 3, 4]}], categories=[{"id": 1, "name": None}]), "has no name"),
        (coco([{"bbox": [1, 2, 3, 4]}], ["a.jpg", "b.jpg"]).replace("899", "900"), "two images have the id 900"),
    ],
    ids=["cut", "short box", "no box", "unknown category", "no name", "repeated id"],
)
def test_broken_coco_is_refused_and_never_read_as_class_folders(root, content, cause):
    with pytest.raises(InputError, match=cause):
        read(lay_out(root, "more/b.jpg"), "x.json", content)


ROW = "1 0.3 0.3 0.4 0.4\n"


@pytest.fixture
def yolo(tmp_path):
    for split in ("train", "valid"):
        lay_out(tmp_path, f"set/{split}/images/a.jpg")
        write(tmp_path / f"set/{split}/labels/a.txt", ROW)
    return tmp_path / "set"


@pytest.mark.parametrize(
    "config",
    [
        "train: train/images\nval: valid/images\nnames: [no, cat]",
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: {1: cat, 0: no}",
        "train: /Users/me/set/train/images\nval: D:\\me\\valid\\images\ntest: /Users/me/test/images\nnames: [no, cat]",
        "path: ../datasets/pets\ntrain: [train/images]\nval: valid\ntest:\nnames:\n  0: no\n  1: cat",
        "train: train.txt\nval: valid\nnames: [no, cat]",
        "names: [no, cat]",
        "# pets\rnames: [no, cat]\r",
    ],
)
def test_yolo_configurations(yolo, config, monkeypatch):
    write(yolo / "train.txt", "/content/set/train/images/a.jpg\n")
    write(yolo / "data.yaml", config)
    monkeypatch.chdir(yolo)
    for source in (yolo, yolo / "data.yaml", Path(), "data.yaml"):
        assert [(s.split, *corners(s)) for s in read_dataset(source).samples] == [("train", CAT), ("val", CAT)]
    for source in ("valid", "valid/labels", "valid/images"):
        assert [corners(sample) for sample in read_dataset(source).samples] == [[CAT]]


@pytest.mark.parametrize(
    "row",
    [ROW, "1 0.1 0.1 0.5 0.2 0.3 0.5", "\ufeff1.0\t0,3 0,3 0,4 0,4\r\n\r\n", "1,0.3,0.3,0.4,0.4", "1 .3 .3 .4 .4 .9"],
)
def test_yolo_rows(root, row):
    write(root / "images/classes.txt", "dog\ncat\n")
    assert corners(read(root, "images/a.txt", row).samples[0]) == [CAT]


@pytest.mark.parametrize(
    ("row", "cause"), [("1 24 18 32 24", "these are pixels"), ("2 .3 .3 .4 .4", "class 2"), ("1 .3 .3 .4", "neither")]
)
def test_yolo_rows_that_cannot_be_meant(root, row, cause):
    write(root / "data.yaml", "names: [dog, cat]")
    with pytest.raises(InputError, match=f"a.txt, line 2: .*{cause}"):
        read(root, "labels/a.txt", ROW + row)


def test_yolo_images_of_nothing_differ_from_a_set_without_labels(yolo):
    lay_out(yolo, "train/images/empty.jpg", "train/images/fileless.jpg", "test/images/unlabelled.jpg")
    write(yolo / "train/labels/empty.txt", "")
    dataset = read(yolo, "data.yaml", "train: train\nval: valid\ntest: test\nnames: [dog, cat]")
    assert {name: len(s.boxed) for name, s in by_name(dataset).items()} == {
        "a.jpg": 1,
        "empty.jpg": 0,
        "fileless.jpg": 0,
    }
    assert {Path(name).stem for finding in dataset.findings for name in finding.files} == {"fileless", "unlabelled"}
    with pytest.raises(InputError, match="no YOLO label files were found"):
        read(yolo, "data.yaml", "train: test\nnames: [dog, cat]")


def test_yolo_with_broken_yaml_is_refused(yolo):
    with pytest.raises(InputError, match=r"data.yaml: this is not valid YAML"):
        read(yolo, "data.yaml", "names:\n\t0: dog")


@pytest.mark.parametrize(("values", "points"), [(3, "0.5 0.5 2 0 0 0 0.25 0.1 1"), (2, "0.5 0.5 0 0 0.25 0.1")])
def test_yolo_keypoints(root, values, points):
    write(root / "labels/a.txt", f"0 0.3 0.3 0.4 0.4 {points}")
    dataset = read(root, "data.yaml", f"names: [cat]\nkpt_shape: [3, {values}]\nflip_idx: [0, 2, 1]")
    assert (dataset.kind, dataset.mirror) == ("points", (0, 2, 1))
    assert marks(dataset.samples[0]) == {"0": (40, 30), "2": (20, 6)}
    assert dataset.samples[0].subject.points[1].visible == (values == 2)


def test_the_real_sets(shared_data):
    cells, fish = (read_dataset(shared_data / name) for name in ("bccd", "aquarium"))
    assert Counter(sample.split for sample in cells.samples) == {"train": 205, "val": 87, "test": 72}
    objects = sum(file.read_text().count("<object>") for file in (shared_data / "bccd/Annotations").iterdir())
    assert sum(len(sample.boxed) for sample in cells.samples) + len(cells.findings) == objects
    assert Counter(sample.split for sample in fish.samples) == {"train": 64, "val": 24} and len(fish.names) == 7


@pytest.mark.parametrize("config", ["train: ../two/train/images", "path: /home/me/two\ntrain: train/images"])
def test_a_yolo_path_as_written_wins_over_a_namesake(yolo, config):
    two = yolo / "two" if "path" in config else yolo.parent / "two"
    write(lay_out(two, "train/images/b.jpg") / "train/labels/b.txt", ROW)
    assert list(by_name(read(yolo, "data.yaml", f"{config}\nnames: [dog, cat]"))) == ["b.jpg"]


def test_cvat_subsets_of_yolo(tmp_path):
    for subset in ("Train", "Validation", "Test"):
        write(lay_out(tmp_path, f"obj_{subset}_data/frame.PNG") / f"obj_{subset}_data/frame.txt", ROW)
        write(tmp_path / f"{subset}.txt", f"data/obj_{subset}_data/frame.PNG\n")
    dataset = read(tmp_path, "obj.names", "dog\ncat\n")
    assert [(s.split, *corners(s)) for s in dataset.samples] == [("test", CAT), ("train", CAT), ("val", CAT)]
    assert not dataset.findings


def test_yolo_boxes_with_keypoints_do_not_pass_for_polygons(root):
    write(root / "labels/a.txt", "0 .5 .5 .4 .4 .42 .42 .58 .42 .5 .52 .44 .6 .56 .6")
    with pytest.raises(InputError, match=r"kpt_shape: \[5, 2\]"):
        read(root, "data.yaml", "names: [face]")


@pytest.mark.parametrize("key", ["path", "train", "names", "kpt_shape", "kpt_names"])
def test_yaml_aliases_are_not_expanded(yolo, key):
    levels = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(30))
    config = {"train": "train", "val": "valid", "names": "[dog, cat]", key: "*a30"}
    with pytest.raises(InputError, match=r"data\.yaml"):
        read(yolo, "data.yaml", levels + "".join(f"{key}: {value}\n" for key, value in config.items()))


def test_a_yolo_class_without_a_name_goes_by_number(yolo):
    dataset = read(yolo, "data.yaml", "names: [dog, '']")
    assert dataset.names == ("1",) and "no name for class 1" in said(dataset, "format")


def test_each_folder_of_labelimg_has_its_own_classes(tmp_path):
    for day, names in {"day1": "dog\ncat", "day2": "bird\nhen\ncat"}.items():
        write(lay_out(tmp_path, f"{day}/a.jpg") / f"{day}/classes.txt", names)
        write(tmp_path / f"{day}/a.txt", f"{names.split().index('cat')}{ROW[1:]}")
    assert read_dataset(tmp_path).names == ("cat",)


def test_a_few_yolo_files_and_a_models_predictions_do_not_outweigh_voc(tmp_path):
    for name in "abcd":
        write(lay_out(tmp_path, f"{name}.jpg", f"runs/detect/predict/{name}.jpg") / f"{name}.xml", voc(CAT))
        write(tmp_path / f"runs/detect/predict/labels/{name}.txt", ROW)
    assert read(tmp_path, "a.txt", ROW).format == "Pascal VOC"
