"""Lists of splits and labels, laid out as public data sets' own descriptions and torchvision's readers have them."""

import json

import numpy as np
import pytest
from drawn_files import corners, lay_out, said, save, write
from torchvision import datasets

from convolva.data.formats import read_dataset
from convolva.errors import InputError


def written(root, files):
    for name, lines in files.items():
        write(root / name, "".join(f"{line}\n" for line in lines))
    return root


def summary(dataset):
    return {sample.image: (*sample.labels, sample.split) for sample in dataset.samples}


def assert_read_as_torchvision_does(dataset, readers, files):
    expected = {
        file: (reader.classes[label].lower().replace(" ", "_"), split)
        for split, reader in readers.items()
        for file, label in zip(getattr(reader, files), reader._labels, strict=True)
    }
    assert {file: (name.lower(), split) for file, (name, split) in summary(dataset).items()} == expected
    assert dataset.doubts == []


BIRDS = ["001.Black_footed_Albatross", "002.Laysan_Albatross"]


def cub(root, folders=True, classes="111222"):
    images = [f"{BIRDS[i // 3]}/" * folders + f"Bird_{i:04}_79.jpg" for i in range(6)]
    files = {
        "images.txt": images,
        "train_test_split.txt": "011101",
        "image_class_labels.txt": classes,
        "classes.txt": BIRDS,
        "bounding_boxes.txt": ["6.0 7.0 32.0 30.0"] * 6,
        "parts/part_locs.txt": ["1 0.0 0.0 0"] * 6,
    }
    lay_out(root / "images", *images)
    return written(root, {name: (f"{i} {line}" for i, line in enumerate(some, 1)) for name, some in files.items()})


@pytest.mark.parametrize("folders", [True, False], ids=["in class folders", "in one folder"])
def test_cub(tmp_path, folders):
    dataset = read_dataset(cub(tmp_path, folders))
    splits = "test", "train", "train", "train", "test", "train"
    assert list(summary(dataset).values()) == [(BIRDS[i // 3], split) for i, split in enumerate(splits)]
    assert dataset.doubts == [] and "bounding_boxes.txt" in said(dataset, "unused")


def test_a_list_that_contradicts_the_folders_wins_if_it_has_their_names_and_is_otherwise_a_doubt(tmp_path):
    file = cub(tmp_path, classes="121222") / "image_class_labels.txt"
    dataset = read_dataset(tmp_path)
    assert [sample.labels for sample in dataset.samples[:3]] == [(BIRDS[i],) for i in (0, 1, 0)]
    assert str(file) in said(dataset, "format")
    (tmp_path / "classes.txt").unlink()
    assert str(file) in read_dataset(tmp_path).doubts[0] and read_dataset(file).names == ("1", "2")


def food(root):
    dishes = "apple_pie", "waffles"
    for split, numbers in {"train": (1005649, 1014775), "test": (38795,)}.items():
        images = {dish: [f"{dish}/{number + i}" for number in numbers] for i, dish in enumerate(dishes)}
        names = [name for some in images.values() for name in some]
        lay_out(root / "images", *(f"{name}.jpg" for name in names))
        written(root / "meta", {f"{split}.txt": names, f"{split}.json": [json.dumps(images)]})
    return written(root, {"meta/classes.txt": dishes, "meta/labels.txt": ["Apple pie", "Waffles"]})


def test_food_101(tmp_path):
    dataset = read_dataset(food(tmp_path / "food-101"))
    readers = {split: datasets.Food101(tmp_path, split) for split in ("train", "test")}
    assert_read_as_torchvision_does(dataset, readers, "_image_files")


def test_json_that_gives_other_classes_is_a_doubt(tmp_path):
    file = food(tmp_path) / "meta/train.json"
    write(file, file.read_text().replace('"waffles":', '"pancakes":'))
    assert str(file) in read_dataset(tmp_path).doubts[0]


@pytest.fixture
def pets(tmp_path):
    root = tmp_path / "oxford-iiit-pet"
    lines = [f"{name}_{i} {ids}" for i in range(4) for name, ids in (("Bengal", "1 1 1"), ("great_dane", "2 2 1"))]
    box = "<name>pet</name><bndbox><xmin>5</xmin><ymin>5</ymin><xmax>30</xmax><ymax>30</ymax></bndbox>"
    for index, name in enumerate(line.split()[0] for line in lines):
        save(root / f"images/{name}.jpg")
        save(root / f"annotations/trimaps/{name}.png", np.full((60, 80), 2, np.uint8))
        if index < 6:
            write(root / f"annotations/xmls/{name}.xml", f"<annotation><object>{box}</object></annotation>")
    everything = ["#Image CLASS-ID SPECIES BREED ID", *lines]
    return written(
        root / "annotations", {"trainval.txt": lines[:6], "test.txt": lines[6:], "list.txt": everything}
    ).parent


def test_oxford_pets(pets):
    readers = {"train": datasets.OxfordIIITPet(pets.parent), "test": datasets.OxfordIIITPet(pets.parent, "test")}
    assert_read_as_torchvision_does(read_dataset(pets, "labels"), readers, "_images")


def test_its_boxes_are_on_the_photos_and_not_on_the_masks(pets):
    dataset = read_dataset(pets)
    assert [(one.image.suffix, corners(one)) for one in dataset.samples] == [(".jpg", [("pet", 5, 5, 30, 30)])] * 6
    assert "label list" in said(dataset, "format")


FACES = [f"{i:06}.jpg" for i in range(1, 7)]
TICKS = [f"{face} {('-1', ' 1')[i % 2]}  1" for i, face in enumerate(FACES)]
PARTS = [f"{face} {part}" for face, part in zip(FACES, "000112", strict=True)]


def as_csv(lines):
    return [",".join(line.split()) for line in lines]


@pytest.mark.parametrize(
    "files",
    [
        {"list_attr_celeba.txt": ["6", "Smiling Young ", *TICKS], "list_eval_partition.txt": PARTS},
        {
            "list_attr_celeba.csv": as_csv(["image_id Smiling Young", *TICKS]),
            "list_eval_partition.csv": as_csv(["image_id partition", *PARTS]),
        },
    ],
    ids=["original", "Kaggle"],
)
def test_celeba(tmp_path, files):
    lay_out(tmp_path / "img_align_celeba", *FACES)
    dataset = read_dataset(written(tmp_path, files | {"identity_CelebA.txt": [f"{face} 2880" for face in FACES]}))
    assert [sample.labels for sample in dataset.samples] == [("Young",), ("Smiling", "Young")] * 3
    assert [sample.split for sample in dataset.samples] == ["train"] * 3 + ["val"] * 2 + ["test"]
    assert read_dataset(tmp_path, label_column="smiling").names == ("-1", "1")


@pytest.mark.parametrize(("name", "words"), [("list_eval_partition", "012"), ("my_split", ["train", "val", "test"])])
def test_one_list_of_all_splits_beside_class_folders(tmp_path, name, words):
    lay_out(tmp_path, *(f"{'ab'[i % 2]}/{face}" for i, face in enumerate(FACES)))
    dataset = read_dataset(written(tmp_path, {f"{name}.txt": (f"{f} {words[i // 2]}" for i, f in enumerate(FACES))}))
    assert ([sample.split for sample in dataset.samples], dataset.doubts) == (["train", "val", "test"] * 2, [])


def test_numbered_splits_survive_a_spreadsheet_and_an_unknown_one_is_refused(tmp_path):
    lay_out(tmp_path, *(f"{'ab'[i % 2]}/{face}" for i, face in enumerate(FACES)))
    files = {"labels.csv": ["file,p,q", *(f"{face},{i % 2}.00E+00,{1 - i % 2}E+00" for i, face in enumerate(FACES))]}
    rows = ["partition;image_id", *(f"{i // 2},0;{face}" for i, face in enumerate(FACES)), "Total"]
    dataset = read_dataset(written(tmp_path, files | {"list_eval_partition.csv": rows}))
    assert list(summary(dataset).values()) == [(name, split) for split in ("train", "val", "test") for name in "qp"]
    with pytest.raises(InputError, match=r"partition\.csv, line 2: '7'"):
        read_dataset(written(tmp_path, {"list_eval_partition.csv": [rows[0], f"7;{FACES[0]}"]}))


def test_other_numbered_parts_are_not_guessed(tmp_path):
    lay_out(tmp_path, *(f"{'ab'[i % 2]}/{face}" for i, face in enumerate(FACES)))
    dataset = read_dataset(written(tmp_path, {"splits.txt": PARTS}))
    assert not any(sample.split for sample in dataset.samples) and "splits.txt" in dataset.doubts[0]


@pytest.mark.parametrize(
    ("words", "key", "names"),
    [
        (["0", "1"], ["cat", "dog"], ("cat", "dog")),
        (["1", "2"], ["cat", "dog"], ("cat", "dog")),
        (["1", "2"], ["cat", "dog", "eel"], ("1", "2")),
        (["Boeing 707", "A300"], [], ("A300", "Boeing 707")),
    ],
    ids=["from 0", "from 1", "from either", "words"],
)
def test_the_names_of_the_classes(tmp_path, words, key, names):
    lines = (f"{face} {words[i % 2]}" for i, face in enumerate(FACES))
    assert read_dataset(written(lay_out(tmp_path, *FACES), {"labels.txt": lines, "classes.txt": key})).names == names


def test_boxes_are_not_taken_for_classes(tmp_path):
    lines = (f"{face} {i % 2} {i % 3} 20 20" for i, face in enumerate(FACES))
    with pytest.raises(InputError, match=r"train\.txt names the images"):
        read_dataset(written(lay_out(tmp_path, *FACES), {"train.txt": lines}))


def test_celebas_attributes_can_be_given_from_their_own_folder(tmp_path):
    lay_out(tmp_path / "Img/img_align_celeba", *FACES)
    written(tmp_path, {"Anno/list_attr_celeba.txt": ["6", "Smiling Young ", *TICKS]})
    assert read_dataset(tmp_path / "Anno/list_attr_celeba.txt").names == ("Smiling", "Young")


@pytest.mark.parametrize("key", ["synset_words.txt", "labels.txt"])
def test_caffes_keys_name_the_classes_and_its_test_list_has_none(tmp_path, key):
    names, unknown = ["n01 tench, Tinca tinca", "n02 goldfish"], ["x.jpg", "y.jpg", "z.jpg"]
    files = {"train.txt": [f"{face} {i % 2}" for i, face in enumerate(FACES)], "test.txt": [f"{x} 0" for x in unknown]}
    dataset = read_dataset(written(lay_out(tmp_path, *FACES, *unknown), files | {key: names}))
    assert [sample.labels for sample in dataset.samples] == [(name,) for name in names] * 3
    assert "placeholder" in said(dataset, "format") and "3 images" in said(dataset, "unlabelled")


def test_classes_that_are_named_after_their_images_say_so(tmp_path):
    images = [f"{('IMG', 'DSC')[i % 2]}_{i}.jpg" for i in range(6)]
    written(lay_out(tmp_path, *images), {"labels.txt": [f"{image} {i % 2}" for i, image in enumerate(images)]})
    assert "0 is IMG and 1 is DSC" in said(read_dataset(tmp_path), "format")
