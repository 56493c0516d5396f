"""`predict --labels`: what is written is read back the same, and nobody's corrections are lost."""

import json
import shutil
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from made_up_answers import CASES, NAMES, answers_for, model_for, write_photos
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from convolva import InputError, tasks
from convolva.data.formats import read_dataset
from convolva.data.images import read_values
from convolva.model.inputs import listed_inputs
from convolva.model.labels import FORMATS, label_format

EDITABLE = [name for name in FORMATS if name != "deeplabcut"]


def kind_of(case):
    return tasks.named(model_for(case).config.task).labels


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("inputs") / "photos")


def write(case, form, paths, folder, seed=0):
    named = listed_inputs(paths)
    output = label_format(form, folder, model_for(case)).output([source for _, source in named], 1)
    with output.open(answers_for(case, named, seed)) as answers:
        return list(answers)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def in_order(rows):
    return sorted(rows, key=lambda row: (row[0], np.round(row[1:], 1).tolist()))


def assert_same_rows(read, given):
    read, given = in_order(read), in_order(given)
    assert [row[0] for row in read] == [row[0] for row in given]
    for ours, theirs in zip(read, given, strict=True):
        assert ours[1:] == pytest.approx(theirs[1:], abs=1e-3)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("case", "form"), [(case, form) for case in CASES for form in EDITABLE if kind_of(case) in FORMATS[form].kinds]
)
def test_train_reads_back_the_same_answers_on_the_same_pixels(case, form, seed, photos, tmp_path):
    answers, kind = write(case, form, photos, tmp_path / "written", seed), kind_of(case)
    dataset = read_dataset((tmp_path / "written").rename(tmp_path / "moved"), kind)
    samples = {read_values(sample.image).tobytes(): sample for sample in dataset.samples}
    assert dataset.kind == kind and len(samples) == len(answers) - (case == "classify")  # one is unsure
    assert {finding.kind for finding in dataset.findings} - {"format", "unlabelled", "split"} == {"predicted"}
    for result, source in answers[case == "classify" :]:
        sample, given = samples[read_values(source).tobytes()], result.json()
        objects = given.get("objects", [given] if given.get("box") or "points" in given else [])
        if kind == "labels":
            assert set(sample.labels) == set(result.counts())
        if kind in ("boxes", "poses", "masks"):
            read = [(one.label, *one.box) for one in sample.instances]
            assert_same_rows(read, [(one["label"], *one["box"]) for one in objects])
        if kind in ("points", "poses"):
            flags = form != "label-studio"  # which has no hidden points

            def point(name, x, y, visible, box):
                return name, x, y, visible and flags, *(box if kind == "poses" else ())  # noqa: B023

            read = [point(p.name, p.x, p.y, p.visible, one.box) for one in sample.instances for p in one.points]
            wanted = [
                point(name, *place, one["scores"][name] >= 0.5, one.get("box"))
                for one in objects
                for name, place in one["points"].items()
            ]
            assert_same_rows(read, wanted)
        if kind in ("pixels", "masks"):
            names = np.array(list(given.get("areas", ["background", *(one["label"] for one in objects)])))
            painted = np.zeros(result.mask.shape, int)
            for number, one in enumerate(sample.instances, 1):
                one.mask.region(*result.size).paint(painted, number)
            read = np.array(["background", *(one.label for one in sample.instances)])[painted]
            np.testing.assert_array_equal(read, names[result.mask])


@pytest.mark.parametrize("relative", [False, True])
def test_deeplabcuts_table_of_images_is_read_back(relative, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(photos[0], tmp_path / "here"))
    images = [Path(name) if relative else Path(name).absolute() for name in ("a.png", "day 1/a.png", "turned.jpg")]
    answers = write("landmarks", "deeplabcut", images, Path("tables"))
    for sample, (result, _) in zip(read_dataset("tables").samples, answers, strict=True):
        assert sample.image.samefile(result.image)
        assert {point.name: (point.x, point.y) for point in sample.subject.points} == result.points


@pytest.mark.filterwarnings("ignore:__array__ implementation")
@pytest.mark.parametrize(("case", "measure"), [("detect", "bbox"), ("segment", "segm"), ("pose", "keypoints")])
def test_pycocotools_scores_the_answers_as_perfect_against_their_file(case, measure, photos, tmp_path):
    answers, detections = write(case, "coco", photos, tmp_path), []
    truth = COCO(tmp_path / "annotations.json")
    categories = {category["name"]: category for category in truth.cats.values()}
    for image, (result, _) in zip(truth.imgs.values(), answers, strict=True):
        assert read_values(tmp_path / image["file_name"]).shape[:2] == (image["height"], image["width"])
        for one in result.json()["objects"]:
            (x0, y0, x1, y1), category = one["box"], categories[one["label"]]
            shape = {"bbox": [x0, y0, x1 - x0, y1 - y0]} if case == "detect" else {"segmentation": one.get("mask")}
            if case == "pose":
                shape = {
                    "keypoints": [v for name in category["keypoints"] for v in (*one["points"].get(name, (0, 0)), 1)]
                }
            detections.append({"image_id": image["id"], "category_id": category["id"], "score": one["score"], **shape})
    scoring = COCOeval(truth, truth.loadRes(detections), measure)
    scoring.params.kpt_oks_sigmas = np.full(3, 0.01)
    scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    assert scoring.stats[0] == pytest.approx(1)


def test_yolo_has_fractions_and_names_that_any_yaml_reader_takes_for_text(photos, tmp_path):
    write("pose", "yolo", photos, tmp_path)
    assert yaml.safe_load((tmp_path / "data.yaml").read_bytes())["names"] == dict(enumerate(NAMES))
    rows = np.array([line.split() for file in tmp_path.rglob("*.txt") for line in file.read_text().splitlines()], float)
    fractions = np.delete(rows, [0, 7, 10, 13], 1)
    assert rows.shape[1] == 5 + 3 * 3 and fractions.min() >= 0 and fractions.max() == 1


@pytest.mark.parametrize("case", CASES)
def test_label_studios_results_use_the_controls_and_labels_of_its_interface(case, photos, tmp_path):
    write(case, "label-studio", photos, tmp_path)
    controls = {one.get("name"): one for one in ElementTree.parse(tmp_path / "label_config.xml").getroot()}
    found = json.loads((tmp_path / "tasks.json").read_bytes())
    assert all((tmp_path / unquote(task["data"]["image"].partition("?d=")[2])).is_file() for task in found)
    results = [result for task in found for result in task["predictions"][0]["result"]]
    assert len(results) > 10
    for result in results:
        control = controls[result["from_name"]]
        assert (control.tag.lower(), control.get("toName")) == (result["type"], result["to_name"])
        assert set(result["value"][result["type"]]) <= {label.get("value") for label in control}


def test_a_prediction_that_nobody_accepted_in_label_studio_is_no_label(photos, tmp_path):
    write("detect", "label-studio", photos, tmp_path)
    exported = [task | {"annotations": []} for task in json.loads((tmp_path / "tasks.json").read_bytes())]
    exported[1]["annotations"] = exported[1]["predictions"]
    (tmp_path / "export.json").write_text(json.dumps(exported))
    assert len(read_dataset(tmp_path / "export.json").samples) == 1


@pytest.mark.parametrize("form", FORMATS)
def test_a_models_answers_are_replaced_and_a_corrected_file_stops_everything(form, photos, tmp_path):
    write("landmarks", form, photos, tmp_path)
    first = contents(tmp_path)
    write("landmarks", form, photos, tmp_path, seed=1)
    changed = [file for file, content in contents(tmp_path).items() if content != first[file] and file.suffix]
    assert changed
    for file in {min(changed), max(changed)}:
        ours = file.read_bytes()
        for corrected in (ours + b"\n", b"", first[file]):
            file.write_bytes(corrected)
            before = contents(tmp_path)
            with pytest.raises(InputError, match="has been corrected") as refusal:
                write("landmarks", form, photos, tmp_path, seed=2)
            assert str(file) in str(refusal.value) and contents(tmp_path) == before
        file.write_bytes(ours)


def test_a_file_that_is_corrected_during_a_run_is_kept(photos, tmp_path):
    named = listed_inputs(photos[0] / "a.png")
    output = label_format("labelme", tmp_path, model_for("detect")).output([named[0][1]], 1)
    (tmp_path / "a.json").write_text("mine")
    with pytest.raises(InputError, match="has been corrected"), output.open(answers_for("detect", named, 0)) as answers:
        list(answers)
    assert (tmp_path / "a.json").read_text() == "mine"


def test_only_uncorrected_files_are_called_a_models(photos, tmp_path):
    answers = write("detect", "labelme", photos, tmp_path)
    (tmp_path / "photos/a.json").write_text(json.dumps(json.loads((tmp_path / "photos/a.json").read_bytes())))
    (finding,) = (one for one in read_dataset(tmp_path).findings if one.kind == "predicted")
    assert len(finding.files) == len(answers) - 1 and str(tmp_path / "photos/a.json") not in finding.files


@pytest.mark.parametrize(
    ("name", "words"), [("images/a.png", "another image"), ("data.yaml", "another set of classes")]
)
def test_neither_an_image_nor_the_meaning_of_earlier_labels_is_replaced(name, words, photos, tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=words):
        write("detect", "yolo", photos[:1], tmp_path)
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


def test_images_in_the_folder_are_labelled_where_they_are(photos, tmp_path):
    folder = shutil.copytree(photos[0], tmp_path / "photos", ignore=shutil.ignore_patterns("*.tif"))
    before = contents(folder)
    write("detect", "labelme", [folder / "day 1", folder / "day 1/a.png"], folder)
    assert contents(folder).keys() - before.keys() == {folder / "day 1/a.json", folder / ".predicted"}


def test_two_images_that_would_share_a_label_file_are_refused(photos, tmp_path):
    images = [shutil.copy(photos[0] / "a.png", tmp_path / name) for name in ("a.png", "a.bmp")]
    with pytest.raises(InputError, match="would both be written to"):
        write("detect", "yolo", images, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    write("detect", "coco", images, tmp_path / "out")
    assert sorted(sample.image.name for sample in read_dataset(tmp_path / "out").samples) == ["a.bmp", "a.png"]


@pytest.mark.parametrize(
    ("case", "form", "others"),
    [
        ("classify", "coco", "csv, labelme, label-studio"),
        ("segment", "csv", "coco, yolo, labelme, label-studio"),
        ("pose", "voc", "coco, yolo, labelme, label-studio, deeplabcut"),
    ],
)
def test_a_format_that_cannot_hold_the_answers_is_refused_with_those_that_can(case, form, others, tmp_path):
    with pytest.raises(InputError, match=rf"choose from: {others}\.$"):
        label_format(form, tmp_path, model_for(case))


def test_a_second_batch_does_not_drop_the_answers_of_the_first(photos, tmp_path):
    write("detect", "coco", photos, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="would drop the answers for other images"):
        write("detect", "coco", [photos[0] / "a.png"], tmp_path)
    assert contents(tmp_path) == before
