"""Real runs, good and bad. The verdict names the fault of each, and approves only the good ones."""

import json
import shutil

import numpy as np
import pytest
from drawn_classes import QUICK, SHAPES, write_classes
from PIL import Image
from small_models import small_model

import convolva
from convolva import tasks
from convolva.model.evaluating import gather_evidence
from convolva.tasks.spatial import shapes

ENOUGH = QUICK | {"epochs": 30}


def clean(data):
    write_classes(data / "train", 40)
    write_classes(data / "test", 20, seed=1)


def shuffled(data):
    clean(data)
    files = sorted(data.rglob("*.png"))
    for number, (file, shape) in enumerate(
        zip(files, np.random.default_rng(0).choice(SHAPES, len(files)), strict=True)
    ):
        file.rename(file.parents[1] / shape / f"moved{number}.png")


def leaking(data):
    clean(data)
    for file in sorted(data.glob("train/*/0?.png")):
        shutil.copy(file, data / "test" / file.parent.name / f"again{file.name}")


def with_a_class_like_another(data):
    clean(data)
    for split, each, seed in (("train", 4, 2), ("test", 10, 3)):
        (write_classes(data / "spare" / split, each, seed, shapes=["disc"]) / "disc").rename(data / split / "rare")
    shutil.rmtree(data / "spare")


def half_unreadable(data):
    clean(data)
    for file in sorted(data.glob("train/*/*.png")):
        file.with_name(f"cut{file.name}").write_bytes(file.read_bytes()[:100])


def one_class_to_test_on(data):
    write_classes(data / "train", 40)
    write_classes(data / "test", 19, seed=1, shapes=["disc"])


CLASSIFIERS = {
    "good": (clean, {}, None),
    "good, on one class": (one_class_to_test_on, {}, None),
    "good, by folds": (lambda data: write_classes(data, 40), {"folds": 2}, None),
    "too short": (clean, {"epochs": 1, "lr": 0.002}, "too short"),
    "shuffled labels": (shuffled, {}, "labels may be wrong or shuffled"),
    "a leak": (leaking, {}, "leak"),
    "a class never found": (with_a_class_like_another, {"balance": False}, "never finds rare"),
    "unreadable files": (half_unreadable, {}, "120 of the 300 images"),
    "no validation": (lambda data: write_classes(data, 40), {"val": 0}, "say nothing of new images"),
    "a learning rate of nothing": (clean, {"lr": 1e-7}, "hardly moved"),
}
FAULTS = {fault for _, _, fault in CLASSIFIERS.values()} - {None, "never finds rare"}


def verdict_of(folder):
    return json.loads((folder / "training.json").read_bytes())["evaluations"][-1]["verdict"]


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifiers(name, tmp_path):
    write, options, fault = CLASSIFIERS[name]
    write(tmp_path / "data")
    convolva.train(tmp_path / "data", tmp_path / "run", **ENOUGH | options)
    verdict = verdict_of(tmp_path / "run")
    said = " ".join(verdict["problems"])
    assert verdict["approved"] == (fault is None) == (not said), said
    assert fault is None or fault in said
    if name in ("too short", "a leak", "unreadable files"):
        assert [other for other in FAULTS if other in said] == [fault]
    assert ("ship it" in (tmp_path / "run/report.html").read_text()) == verdict["approved"]


@pytest.mark.parametrize("task", ["detect", "localize", "landmarks"])
def test_one_epoch_of_the_other_tasks_is_too_short(task, tmp_path, monkeypatch):
    monkeypatch.setattr(shapes, "IMAGES", {"train": 16, "val": 24, "test": 24})
    options = tasks.named(task).write_demo(tmp_path / "data").options
    convolva.train(tmp_path / "data", tmp_path / "run", task=task, **{**options, "epochs": 1, "quiet": True})
    verdict = verdict_of(tmp_path / "run")
    assert not verdict["approved"] and any("too short" in problem for problem in verdict["problems"])


def test_a_count_that_the_threshold_was_fitted_to_is_marked_and_only_there(tmp_path_factory):
    small = small_model("detect", tmp_path_factory)
    model = convolva.load(small.folder)
    validation, test = (model.evaluate(small.data, split) for split in ("val", "test"))
    assert (validation.fitted, test.fitted) == (("found",), ()) and "not a test" in str(validation)


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    home = tmp_path_factory.mktemp("good")
    write_classes(home / "data", 40, side=48)
    return convolva.train(home / "data", home / "run", **ENOUGH | {"size": 48}), home / "data"


def test_recompressed_and_mirrored_copies_of_training_images_are_a_leak(good, tmp_path):
    model, data = good
    write_classes(tmp_path, 10, seed=5, side=48)
    assert model.evaluate(tmp_path).verdict.approved
    for number, file in enumerate(sorted(data.glob("*/[01]?.png"))):
        image = Image.open(file).resize((96, 96))
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if number % 2 else image
        image.save(tmp_path / file.parent.name / f"copy{file.stem}.jpg", quality=70)
    evaluation = model.evaluate(tmp_path)
    (problem,) = evaluation.verdict.problems
    assert 45 <= int(problem.split()[3]) <= 60 and "leak" in problem and not evaluation.intervals
    assert "like one in the training data" in str(evaluation) and "earlier split" not in str(evaluation)


def test_enlarged_copies_are_a_leak_at_a_small_input_too(tmp_path_factory, tmp_path):
    small = small_model("classify", tmp_path_factory)
    model = convolva.load(small.folder)
    for file in sorted(small.data.glob("train/*.png")):
        Image.open(file).resize((48, 48)).save(tmp_path / f"{file.stem}.jpg", quality=70)
    (tmp_path / "labels.csv").write_text((small.data / "train/labels.csv").read_text().replace(".png", ".jpg"))
    copies, new = (gather_evidence(model.subject(), data, None, None) for data in (tmp_path, small.data))
    assert copies.learned.sum() >= 0.9 * copies.run.training_images and not new.learned.any()


def test_a_report_on_other_images_of_the_same_names_is_about_those(good, tmp_path, monkeypatch):
    model, _ = good
    record = json.loads((model.path / "training.json").read_bytes())
    other = shutil.copytree(model.path, tmp_path / "run")
    data = write_classes(tmp_path / "november", 10, seed=5, side=48)
    shutil.copy(data / "disc/00.png", data / "disc/twin.png")
    record["suspects"] = [{"image": str(data / "disc/01.png"), "badness": 1, "message": "labelled disc, looks odd"}]
    (other / "training.json").write_text(json.dumps(record))
    convolva.load(other).evaluate(data, report=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "looks odd" not in page and "november" in page and "are duplicates of one image" in page


def test_larger_images_are_no_leak_for_keypoints(tmp_path_factory, tmp_path):
    small = small_model("landmarks", tmp_path_factory)
    header, *rows = (small.data / "test/labels.csv").read_text().splitlines()
    scaled = [header]
    for name, *cells in (row.split(",") for row in rows):
        image = Image.open(small.data / "test" / name)
        image.resize((6 * image.width, 6 * image.height)).save(tmp_path / name)
        scaled.append(",".join([name, *(cell and str(6 * float(cell)) for cell in cells)]))
    (tmp_path / "labels.csv").write_text("\n".join(scaled))
    convolva.load(small.folder).evaluate(tmp_path, report=tmp_path / "page.html")
    assert "in validation but" not in (tmp_path / "page.html").read_text()


def test_other_labels_or_the_users_threshold_are_named_and_not_the_length_of_the_run(good, tmp_path):
    model, data = good[0], write_classes(tmp_path, 10, seed=5, side=48)
    assert "--threshold" in model.evaluate(data, threshold=1).verdict.problems[0]
    (data / "disc").rename(data / "unheard of")
    assert "unheard of (none of 10, not trained on)" in " ".join(model.evaluate(data).verdict.problems)
    for old, new in (("bars", "disc"), ("stripes", "bars"), ("unheard of", "stripes")):
        (data / old).rename(data / new)
    said = " ".join(model.evaluate(data).verdict.problems)
    assert "these labels may be wrong" in said and "too short" not in said


def test_a_class_that_failed_in_validation_is_a_problem_though_the_test_split_lacks_it(tmp_path):
    clean(data := tmp_path / "data")
    (write_classes(tmp_path / "spare", 10, seed=2, shapes=["disc"]) / "disc").rename(data / "train/rare")
    convolva.train(data, tmp_path / "run", val=0.5, balance=False, **ENOUGH)
    assert "rare (none of 5 in validation)" in " ".join(verdict_of(tmp_path / "run")["problems"])


def test_one_group_is_too_few_to_approve_on(tmp_path):
    write_classes(tmp_path / "data", 40)
    convolva.train(tmp_path / "data", tmp_path / "run", group=r"^(\d)", val=0.25, **ENOUGH)
    (evaluation,) = json.loads((tmp_path / "run/training.json").read_bytes())["evaluations"]
    assert evaluation["metrics"]["accuracy"] > 0.9 and "in 1 group" in evaluation["verdict"]["problems"][0]
