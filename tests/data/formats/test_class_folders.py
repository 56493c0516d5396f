import unicodedata

import pytest
from drawn_files import lay_out, said, write

from convolva.data.formats import read_dataset
from convolva.errors import InputError


def found(root):
    return [f"{sample.split or '-'} {sample.labels[0]}" for sample in read_dataset(root).samples]


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("cat dog", "- cat, - dog"),
        ("Testing/cat Training/cat Training/dog VALID/dog", "test cat, train cat, train dog, val dog"),
        ("train/a train/b validation/b", "train a, train b, val b"),
        ("train/a train/b", "- a, - b"),
        ("archive/data/test/a archive/data/train/a archive/data/train/b", "test a, train a, train b"),
        ("archive/a archive/b", "- a, - b"),
        ("seg_test/seg_test/a seg_train/seg_train/a seg_train/seg_train/b", "test a, train a, train b"),
        ("test_set/a training_set/a training_set/b", "test a, train a, train b"),
        ("a/test a/train b/train", "test a, train a, train b"),
        ("cat/day1 cat/day2 dog", "- cat, - cat, - dog"),
        ("bus car train", "- bus, - car, - train"),
        ("car train", "- car, - train"),
        ("freight_train test_tube", "- freight_train, - test_tube"),
        ("test/train train/car train/train", "test train, train car, train train"),
        ("test/Cat train/cat train/dog", "test cat, train cat, train dog"),
        ("A a", "- A, - a"),
        ("007 10 7", "- 007, - 10, - 7"),
        ("test train/a train/b", "- a, - b"),
        ("test/unknown train/a train/b", "- a, - b"),
        ("pred train/a train/b", "- a, - b"),
        ("cat dog test/Cat", "train cat, train dog, test cat"),
        ("backup/cat backup/dog cat dog", "- cat, - dog"),
        ("1/2 1/3 2/1 2/3 3/1", "- 1, - 1, - 2, - 2, - 3"),
    ],
)
def test_layouts(tmp_path, folders, expected):
    lay_out(tmp_path, *(f"{folder}/x.jpg" for folder in folders.split()))
    assert found(tmp_path) == expected.split(", ")


@pytest.mark.parametrize(
    ("folders", "doubted"),
    [("cat dog test", True), ("test_ok train_ok", True), ("bus train", False), ("test_negative test_positive", False)],
)
def test_classes_that_look_like_splits_are_named(tmp_path, folders, doubted):
    lay_out(tmp_path, *(f"{folder}/x.jpg" for folder in folders.split()))
    assert ("not splits" in said(read_dataset(tmp_path), "split")) == doubted


def test_names_in_any_script_match_across_splits_however_accents_are_spelt(tmp_path):
    decomposed = unicodedata.normalize("NFD", "crème brûlée")
    lay_out(tmp_path, f"test/{decomposed}/a b.jpg", "train/crème brûlée/é.JPG", "train/猫/一.png")
    assert read_dataset(tmp_path).names == ("crème brûlée", "猫")


def test_clutter_is_neither_class_nor_image(tmp_path):
    lay_out(
        tmp_path, "a/1.jpg", "b/1.jpg", ".ipynb_checkpoints/1.jpg", "a/.ipynb_checkpoints/1.jpg", "__MACOSX/a/1.jpg"
    )
    for name in ("a/._1.jpg", "a/.DS_Store", "b/Thumbs.db"):
        write(tmp_path / name, b"\0")
    assert found(tmp_path) == ["- a", "- b"] and not read_dataset(tmp_path).findings


def test_nothing_is_dropped_in_silence(tmp_path):
    lay_out(tmp_path, "a/1.jpg", "b/1.jpg", "loose.jpg")
    write(tmp_path / "a/scan.dcm", b"x")
    (tmp_path / "empty").mkdir()
    named = {name for finding in read_dataset(tmp_path).findings for name in finding.files}
    assert named == {str(tmp_path / name) for name in ("loose.jpg", "a/scan.dcm", "empty")}


@pytest.mark.parametrize(
    "images", ["a.jpg", "train/a.jpg test/a.jpg", "images/a.jpg photos/b.png", "train/images/a.jpg"]
)
def test_images_without_labels_are_refused(tmp_path, images):
    with pytest.raises(InputError, match=r"no labels. Put each class in a folder"):
        read_dataset(lay_out(tmp_path, *images.split()))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", "file,patient\n1.jpg,p\n2.jpg,q\n3.jpg,q\n4.jpg,p"),
        ("out.csv", "image,label,score\n1.jpg,b,1\n2.jpg,b,1\n3.jpg,a,1\n4.jpg,a,1"),
        ("labels.csv", "ClassId,Name\na,Apple\nb,Banana"),
        ("doubts.csv", "file,label\n1.jpg,b"),
        ("notes.csv", b"caf\xe9,x"),
        ("info.json", '{"images": 4}'),
        ("a/1.txt", "a photo of an apple"),
    ],
)
def test_other_files_in_the_folder_are_not_taken_for_labels(tmp_path, name, content):
    lay_out(tmp_path, "a/1.jpg", "a/2.jpg", "b/3.jpg", "b/4.jpg")
    write(tmp_path / name, content)
    assert found(tmp_path) == ["- a", "- a", "- b", "- b"]


def test_a_table_of_labels_comes_before_the_folders_and_that_is_said(tmp_path):
    lay_out(tmp_path, "part1/1.jpg", "part2/2.jpg")
    write(tmp_path / "truth.csv", "file,label\n1.jpg,a\n2.jpg,b")
    assert found(tmp_path) == ["- a", "- b"] and "truth.csv" in said(read_dataset(tmp_path), "format")


@pytest.mark.parametrize(("name", "cure"), [("labels.xlsx", "CSV UTF-8"), ("data.zip", "unpack"), ("a.jpg", "folder")])
def test_a_file_of_another_kind_gets_its_cure(tmp_path, name, cure):
    with pytest.raises(InputError, match=cure):
        read_dataset(write(tmp_path / name, b"x"))
