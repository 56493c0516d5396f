"""Every file is an image, a label file, clutter or unused, and folders are classes only beyond doubt."""

import json
import zipfile

import numpy as np
import pytest
from drawn_files import lay_out, said, save, scene, write
from hypothesis import given
from hypothesis import strategies as st

from convolva.data.files import find_images
from convolva.data.formats import read_dataset
from convolva.errors import InputError

IMAGES = [f"day{day}/shot{day}{i}.jpg" for day in (1, 2) for i in range(4)]
NAMES = [image.partition("/")[2] for image in IMAGES]


@pytest.fixture
def root(tmp_path):
    return lay_out(tmp_path / "data", *IMAGES)


def disc(seed=0):
    y, x = np.mgrid[:60, :80]
    return np.uint8(255) * (np.hypot(x - 30 - seed, y - 30) < 15)


@given(st.sets(st.sampled_from([".DS_Store", "day1/Thumbs.db", "README.md", "a.zip", "day2/x.bin", "notes.txt"])))
def test_every_file_is_counted_once_and_the_unused_are_named(tmp_path_factory, others):
    root = lay_out(tmp_path_factory.mktemp("set"), *IMAGES)
    for name in others:
        write(root / name, "nothing of note")
    dataset = read_dataset(root)
    files = dataset.files
    assert (files.images, files.labels, dataset.doubts) == (8, (), [])
    assert sorted([*files.clutter, *files.unused]) == sorted(root / name for name in others)
    assert {file.name for file in files.unused} == {name.rpartition("/")[2] for name in others} & {
        *("a.zip", "x.bin", "notes.txt")
    }
    assert all(str(file) in said(dataset, "unused") for file in files.unused)


@pytest.mark.parametrize(
    ("name", "content", "cure"),
    [
        (
            "meta.csv",
            "file,grade,site\n" + "".join(f"{name},a,b\n" for name in NAMES),
            "--label-column: grade and site",
        ),
        ("meta.csv", ("file,grade\n" + "".join(f"{name},é\n" for name in NAMES)).encode("utf-16"), "UTF-8"),
        ("truth.json", json.dumps(dict.fromkeys(NAMES, "ok")), "CSV"),
        ("day1/gt.txt", "".join(f"{name[:-4]} 3 4 9 9\n" for name in NAMES), "CSV"),
        ("marks.xml", "".join(f"<pic src='C:\\lab\\{name}'/>" for name in NAMES), "COCO"),
        ("graded.csv", "image,label,score\n" + "".join(f"{name},a,3\n" for name in NAMES), "--label-column"),
        ("labels.csv.gz", b"\x1f\x8b", "CSV"),
        ("labels.csv", "patient,diagnosis\nP1,a\nP2,b\n", "named like labels"),
    ],
    ids=["table", "UTF-16", "JSON", "text", "XML", "scores", "gzip", "other keys"],
)
def test_a_file_that_names_the_images_is_a_doubt(root, name, content, cure):
    file = write(root / name, content)
    (doubt,) = read_dataset(root).doubts
    assert str(file) in doubt and cure in doubt


def test_so_are_a_spreadsheet_and_files_named_after_the_images(root):
    with zipfile.ZipFile(root / "grades.xlsx", "w") as book:
        book.writestr("xl/sharedStrings.xml", "".join(f"<si><t>{name}</t></si>" for name in NAMES))
    for image in IMAGES:
        write((root / image).with_suffix(".pts"), "version: 1\n3 4")
    sidecars, spreadsheet = read_dataset(root).doubts
    assert "shot10.pts" in sidecars and "grades.xlsx" in spreadsheet and "CSV UTF-8" in spreadsheet


def test_class_names_predictions_and_raw_files_are_no_doubt(root):
    write(root / "labels.txt", "0 day1\n1 day2\n")
    write(root / "answers.csv", "image,label,score,error\n" + "".join(f"{image},day1,0.9,\n" for image in IMAGES))
    write(root / "class_labels.json", json.dumps({"0": "day1", "1": "day2"}))
    write(root / "MD5SUMS", "".join(f"d41d8cd9  {image}\n" for image in IMAGES))
    for image in IMAGES:
        write((root / image).with_suffix(".CR2"), b"II*\0")
    dataset = read_dataset(root)
    assert (dataset.names, dataset.doubts, len(dataset.files.unused)) == (("day1", "day2"), [], 11)


def test_the_label_column_answers_the_doubt(root):
    write(root / "meta.csv", "file,Grade,site\n" + "".join(f"{name},{'xy'[i % 2]},b\n" for i, name in enumerate(NAMES)))
    dataset = read_dataset(root, label_column="grade")
    assert ([sample.labels for sample in dataset.samples], dataset.doubts) == ([("x",), ("y",)] * 4, [])
    with pytest.raises(InputError, match="'stage'"):
        read_dataset(root, label_column="stage")


@pytest.mark.parametrize("suffix", [".json", ".csv", ".xml", ".yaml", ".txt"])
def test_an_unrelated_large_file_hinders_nothing(root, suffix, monkeypatch):
    monkeypatch.setattr("convolva.data.formats.reading.MAX_LABEL_BYTES", 1 << 20)
    file = write(root / f"embeddings{suffix}", b"0.5,0.25\n" * (1 << 18))
    dataset = read_dataset(root)
    assert (len(dataset.samples), dataset.files.unused, dataset.doubts) == (8, (file,), [])


@pytest.mark.parametrize(
    "place",
    [
        "{day}/{stem}.png",
        "{day}/{stem}_mask.png",
        "{day}/binary/{stem}.png",
        "{day}/{stem}_road.jpg",
        "GroundTruth/{day}/{stem}.bmp",
    ],
)
def test_masks_are_the_labels_unless_the_folders_are_asked_for(root, place):
    masks = [place.format(day=image[:4], stem=image[5:-4]) for image in IMAGES]
    for index, mask in enumerate(masks):
        save(root / mask, disc(index))
    pixels, folders = read_dataset(root), read_dataset(root, "labels")
    for dataset in (pixels, folders):
        assert [sample.image for sample in dataset.samples] == [root / image for image in IMAGES]
    assert (pixels.kind, pixels.files.images, len(pixels.files.labels)) == ("pixels", 8, 8)
    assert "left out of the classes" in said(folders, "masks") and folders.files.images == 16


def test_a_folder_of_masks_is_told_by_its_pixels_whatever_it_is_called(tmp_path):
    for i in range(6):
        save(tmp_path / f"eingang/{i}.png", scene(i))
        save(tmp_path / f"ziel/{i}.png", disc(i))
    assert "ziel" in read_dataset(tmp_path).doubts[0]
    assert {sample.image.parent.name for sample in read_dataset(tmp_path, "pixels").samples} == {"eingang"}


def test_masks_are_told_from_scans_that_are_mostly_black(tmp_path):
    for i in range(6):
        save(tmp_path / f"scans/image_{i}.png", scene(i)[..., 0] * (disc(i) > 0))
        save(tmp_path / f"masks/mask_{i}.png", disc(i))
    dataset = read_dataset(tmp_path)
    assert dataset.kind == "pixels" and dataset.files.labels[0].name == "mask_0.png"


def test_a_class_of_drawings_that_only_may_be_masks_is_never_removed(tmp_path):
    for i in range(6):
        save(tmp_path / f"photo/{i}.png", scene(i))
        save(tmp_path / f"sketch/{i}.png", disc(i))
        save(tmp_path / f"mask/drawn{i}.png", disc(i))
    assert read_dataset(tmp_path, "labels").names == ("mask", "photo", "sketch")


@pytest.mark.parametrize(
    ("name", "header", "rows"), [("cat/info.csv", "file,photographer", 4), ("facts.csv", "file,species", 8)]
)
def test_a_table_that_may_be_about_something_else_does_not_replace_the_folders(tmp_path, name, header, rows):
    images = [f"{folder}/{folder}{i}.jpg" for folder in ("cat", "dog") for i in range(4)]
    content = "".join(f"{image},{'xy'[i % 2]}\n" for i, image in enumerate(images[:rows]))
    file = write(lay_out(tmp_path, *images) / name, f"{header}\n{content}")
    dataset = read_dataset(tmp_path, "labels")
    assert dataset.names == ("cat", "dog") and str(file) in dataset.doubts[0]
    assert read_dataset(file).names == ("x", "y")


def test_one_stray_labelme_file_does_not_make_a_detection_set(root):
    shapes = [{"label": "x", "points": [[1, 1], [9, 9]], "shape_type": "rectangle"}]
    write(root / "day1/shot10.json", json.dumps({"shapes": shapes, "imagePath": "shot10.jpg"}))
    assert "shot10.json" in read_dataset(root).doubts[0]
    assert [read_dataset(root, kind).names for kind in ("labels", "boxes")] == [("day1", "day2"), ("x",)]


@pytest.mark.parametrize(
    "lists",
    [
        {"test_errors.txt": NAMES[:2]},
        {"train1.txt": NAMES[2:], "test1.txt": NAMES[:2], "train2.txt": NAMES[:6], "test2.txt": NAMES[6:]},
    ],
    ids=["a log", "folds"],
)
def test_lists_that_are_not_one_split_are_named_and_not_followed(root, lists):
    for name, lines in lists.items():
        write(root / name, "\n".join(lines))
    dataset = read_dataset(root)
    assert [sample.split for sample in dataset.samples] == [None] * 8
    assert {str(root / name) for name in lists} <= {file for one in dataset.findings for file in one.files}


def test_photos_of_masks_and_drawings_of_labels_are_classes(tmp_path):
    for i in range(6):
        for name in ("with_mask", "without_mask"):
            save(tmp_path / f"faces/{name}/{i}.png")
        for name in ("label", "stamp"):
            save(tmp_path / f"drawings/{name}/{i}.png", disc(i))
    for dataset in map(read_dataset, tmp_path.iterdir()):
        assert (len(dataset.samples), dataset.doubts) == (12, [])


@pytest.mark.parametrize(
    "lists",
    [
        {"train.txt": "\n".join(IMAGES[1:-1]), "test.txt": f"{IMAGES[0]}\n{IMAGES[-1]}"},
        {"splits/test_list.txt": f"{NAMES[0]} 0\r\n{NAMES[-1]} 1\r\n"},
        {"parts.csv": f"file,split\n{NAMES[0]},test\n{NAMES[-1]},Test\n{NAMES[1]},train\n{NAMES[2]},train"},
    ],
    ids=["paths", "names with numbers", "table"],
)
def test_split_lists_are_followed(root, lists):
    for name, content in lists.items():
        write(root / name, content)
    dataset = read_dataset(root)
    assert [sample.image.name for sample in dataset.samples if sample.split == "test"] == [NAMES[0], NAMES[-1]]
    assert (dataset.names, dataset.doubts, len(dataset.files.labels)) == (("day1", "day2"), [], len(lists))


def link(path, target):
    try:
        path.symlink_to(target, target_is_directory=True)
    except OSError:
        pytest.skip("this account may not make links")


def test_links_that_loop_are_named_and_not_followed(root):
    lay_out(root.parent, "private/a.jpg")
    for name, target in {"day1/up": root.parent, "day1/itself": root / "day1", "day2/root": root}.items():
        link(root / name, target)
    dataset = read_dataset(root)
    assert [sample.image for sample in dataset.samples] == find_images(root) == [root / image for image in IMAGES]
    assert said(dataset, "link").count("not followed") == 3


def test_folders_that_all_link_to_each_other_are_read_in_linear_time(tmp_path):
    folders = [lay_out(tmp_path / f"c{i}", "a.jpg") for i in range(12)]
    for folder in folders:
        for other in set(folders) - {folder}:
            link(folder / other.name, other)
    assert len(find_images(tmp_path)) <= 12 * 12


def test_a_link_out_of_the_data_is_followed_and_named(root):
    link(root / "day3", lay_out(root.parent / "disk", "a.jpg"))
    dataset = read_dataset(root)
    assert dataset.names == ("day1", "day2", "day3") and "outside" in said(dataset, "link")
