import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from command_line import run
from drawn_classes import TINY_NETWORK, weights_of, write_classes
from PIL import Image

QUICKLY = ("--model", TINY_NETWORK, "--epochs", 1)


def test_help_imports_nothing_slow():
    script = "import sys, convolva.cli.application as c; c.application(); "
    script += "print(sys.modules.keys() & {'numpy', 'torch', 'PIL'})"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


def test_predict_goes_past_unreadable_images(run_folder, data, tmp_path):
    good, cut = data / "test" / "disc" / "00.png", tmp_path / "cut.jpg"
    Image.open(good).resize((200, 200)).save(cut)
    cut.write_bytes(cut.read_bytes()[:1500])
    outcome = run("predict", run_folder, cut, good, tmp_path / "missing.jpg", "--json")
    first, second, third = map(json.loads, outcome.out.splitlines())
    assert outcome.status == 2
    assert first == {"image": str(cut), "error": "the file ends in the middle of the image"}
    assert list(second) == ["image", "label", "score", "top", "unfamiliar"]
    assert second["top"][0] == {"label": "disc", "score": second["score"]}
    assert "no such file" in third["error"]


def test_the_table_holds_no_formula(run_folder, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    renamed = shutil.copytree(run_folder, "renamed")
    config = tmp_path / renamed / "config.json"
    config.write_text(config.read_text().replace('"disc"', '"=1+1"'))
    shutil.copy(data / "test" / "disc" / "00.png", "@é.png")
    assert run("predict", renamed, "@é.png", "gone.png", "--csv", "answers.csv").status == 2
    with (tmp_path / "answers.csv").open(encoding="utf-8-sig") as file:
        answer, failure = csv.DictReader(file)
    assert (answer["image"], answer["label"], answer["error"]) == ("'@é.png", "'=1+1", "")
    assert float(answer["score"]) > 0.3
    assert failure["error"]


def test_drawings_keep_images_of_one_name_apart_and_never_replace_them(run_folder, data, tmp_path):
    assert run("predict", run_folder, data / "test", "--draw", tmp_path).status == 0
    original, drawn = (Image.open(folder / "disc" / "00.png") for folder in (data / "test", tmp_path))
    assert len(list(tmp_path.rglob("*.png"))) == 30
    assert drawn.size == original.size
    assert not np.array_equal(drawn, original)
    refused = run("predict", run_folder, data / "test", "--draw", data / "test")
    assert (refused.status, "would overwrite" in refused.err) == (2, True)


@pytest.mark.parametrize(
    ("option", "name", "kept"),
    [("--csv", "00.png", "00.png"), ("--csv", "labels.csv", "labels.csv"), ("--draw", ".", "00.png")],
)
def test_predict_replaces_no_file_of_the_users(run_folder, data, tmp_path, option, name, kept):
    shutil.copy(data / "train" / "bars" / "00.png", tmp_path)
    (tmp_path / "labels.csv").write_text("image,label\n00.png,bars\n")
    before = (tmp_path / kept).read_bytes()
    outcome = run("predict", run_folder, data / "test" / "disc" / "00.png", option, tmp_path / name)
    assert (outcome.status, "would overwrite" in outcome.err) == (2, True)
    assert (tmp_path / kept).read_bytes() == before


def test_predict_replaces_its_own_files(run_folder, data, tmp_path):
    png, jpeg = shutil.copy(data / "test" / "disc" / "00.png", tmp_path), tmp_path / "00.jpg"
    Image.open(png).save(jpeg)
    arguments = ("predict", run_folder, png, jpeg, "--csv", tmp_path / "answers.csv", "--draw", tmp_path / "drawn")
    assert [run(*arguments).status for _ in range(2)] == [0, 0]


def test_eval_prints_the_documented_keys(run_folder, data):
    printed = json.loads(run("eval", run_folder, data, "--json").out)
    low, high = printed["intervals"]["accuracy"]
    assert (printed["task"], printed["images"], printed["split"]) == ("classify", 30, "test")
    assert low < printed["metrics"]["accuracy"] <= high
    assert printed["guess_metrics"]["accuracy"] == pytest.approx(1 / 3)
    assert "Training images: 90" in run("eval", run_folder, data, "--split", "train").out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["train", "nowhere"], "nowhere"),
        (["train", "empty"], "empty"),
        (["train", "single"], "two classes or more"),
        (["train", "DATA", "--task", "paint"], "no task 'paint'"),
        (["train", "DATA", "--model", "resnet19"], "Did you mean resnet18"),
        (["train", "DATA", "--model", "lenet", "--transfer", "head"], "no pretrained weights"),
        (["train", "DATA", "--epochs", "0"], "--epochs must be"),
        (["train", "DATA", "--lr", "nan"], "--lr must be"),
        (["train", "DATA", "--val", "20"], "--val must be"),
        (["train", "DATA", "--loss", "squared"], "cross-entropy"),
        (["train", "DATA", "--device", "tpu"], "no device 'tpu'"),
        (["train", "DATA", "--device", "cuda:63"], "finds no cuda:63"),
        (["train", "single", "--out", "single/run"], "inside the data"),
        (["train", "DATA", "--out", "RUN"], "already holds a finished model"),
        (["demo", "--out", "RUN"], "other than a demo"),
        (["demo", "--out", "single/blank/00.png/run"], "cannot be a model folder"),
        (["predict", "RUN", ""], "could not be read"),
        (["predict", "nowhere", "a.jpg"], "nowhere is not a folder"),
        (["predict", "empty", "a.jpg"], "config.json"),
        (["predict", "RUN", "empty"], "no images"),
        (["predict", "RUN", "DATA", "--threshold", "50"], "from 0 to 1"),
        (["eval", "RUN", "DATA", "--split", "holdout"], "no split 'holdout'"),
        (["eval", "RUN", "single"], "knows none"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(run_folder, data, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    write_classes(tmp_path / "single", each=4, shapes=["blank"])
    outcome = run(*({"DATA": data, "RUN": run_folder}.get(argument, argument) for argument in arguments))
    assert outcome.status == 2
    assert words in outcome.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "single"]


def test_train_names_a_truncated_image_and_goes_on(tmp_path, monkeypatch):
    monkeypatch.chdir(write_classes(tmp_path / "shapes", each=6))
    cut = tmp_path / "shapes" / "disc" / "00.png"
    cut.write_bytes(cut.read_bytes()[:300])
    before = sorted((tmp_path / "shapes").rglob("*"))
    first, second = run("train", ".", *QUICKLY), run("train", ".", *QUICKLY)
    assert (first.status, second.status) == (0, 0)
    assert "00.png" in first.err
    assert "no pretrained weights" in first.out
    # Each run got a folder of its own, outside the data, and the same seed gave the same model.
    assert sorted((tmp_path / "shapes").rglob("*")) == before
    assert weights_of(tmp_path / "shapes-model") == weights_of(tmp_path / "shapes-model-2")
    assert run("train", ".", *QUICKLY, "--seed", 1, "--overwrite").status == 0
    assert weights_of(tmp_path / "shapes-model") != weights_of(tmp_path / "shapes-model-2")


def test_a_class_of_the_test_split_alone_is_no_output(tmp_path):
    write_classes(tmp_path / "data" / "train", each=4, shapes=["bars", "stripes"])
    write_classes(tmp_path / "data" / "test", each=2, seed=1)
    outcome = run("train", tmp_path / "data", "--out", tmp_path / "run", *QUICKLY)
    assert json.loads((tmp_path / "run" / "config.json").read_text())["names"] == ["bars", "stripes"]
    assert "not trained on count as wrong: disc" in outcome.out


def test_a_test_split_that_cannot_be_scored_does_not_cost_the_model(tmp_path):
    write_classes(tmp_path / "data" / "train", each=4)
    write_classes(tmp_path / "data" / "test", each=2, seed=1, shapes=["cats", "dogs"])
    outcome = run("train", tmp_path / "data", "--out", tmp_path / "run", *QUICKLY)
    assert (outcome.status, "The test split is not scored" in outcome.err) == (0, True)
    assert run("predict", tmp_path / "run", tmp_path / "data" / "test").status == 0


def test_the_demo_learns_digits(tmp_path):
    outcome = run("demo", "--out", tmp_path / "digits")
    test = json.loads((tmp_path / "digits" / "training.json").read_text())["evaluations"][-1]
    assert outcome.status == 0
    assert test["split"] == "test"
    assert test["metrics"]["accuracy"] > 0.93
    assert len(list((tmp_path / "digits" / "examples" / "drawn").iterdir())) == 10
