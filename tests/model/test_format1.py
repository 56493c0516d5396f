"""What format 1 wrote opens in every later release, and means the same.

The files in `format1/` are frozen: a release that fails here has to change, and the files never do. Each model is a few
layers, trained briefly on its task's drawn shapes, and `answers.json` is what it said of `picture.png` in float32.
"""

import hashlib
import itertools
import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from command_line import run
from drawn_files import tiff
from PIL import Image
from safetensors import safe_open
from spatial_cases import config
from torch.utils._pytree import tree_flatten

import convolva
from convolva import tasks
from convolva.data.formats import read_dataset
from convolva.data.prepare import prepare
from convolva.data.resize import Resize
from convolva.tasks.classify import recipes
from convolva.training import loop
from convolva.training.checkpoint import Checkpoint
from convolva.training.trainer import Trainer

FROZEN = Path(__file__).parent / "format1"
RELEASED = ["classify", "localize", "landmarks", "detect"]


def write_gratings(folder):
    """The data of the unfinished run, free of any library's random numbers and drawing."""
    rows, columns = np.indices((16, 16))
    for name, axis in {"bars": columns, "stripes": rows}.items():
        (folder / name).mkdir(parents=True)
        for index in range(12):
            pixels = (axis + index) // (2 + index % 3) % 2 * 120 + (rows * columns + 1) * (index + 3) % 97
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index:02}.png")
    return folder


def write_exposures(folder):
    """The data of the other unfinished run: four exposures of each pattern, which format 1 took for four images."""
    for name in "ab":
        (folder / name).mkdir(parents=True)
        for index in range(40):
            cells = np.frombuffer(hashlib.shake_128(f"{name}{index // 4}".encode()).digest(400), np.uint8)
            pixels = cells.reshape(20, 20).repeat(4, 0).repeat(4, 1) // 2 + 20 * (index % 4) + 30 * (name == "b")
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index:02}.png")
    return folder


def write_deep(folder, kind):
    """The data of two more unfinished runs. Of each, a later release makes other pixels, duplicates or images."""
    for name in "ab":
        (folder / name).mkdir(parents=True)
        for index in range(16):
            noise = np.frombuffer(hashlib.shake_128(f"{name}{index}".encode()).digest(768), np.uint8)
            values = noise.reshape(16, 16, 3).astype(np.uint16) * (4 if index % 2 else 12) + 900 * (name == "b")
            if kind == "deep-grey":  # on two scales, and with a hot pixel
                values = values[..., 0] * (1 if index % 4 else 16)
                values[3, 4] = 60_000
            (folder / name / f"{index:02}.tif").write_bytes(tiff(values.astype("f8") if index == 15 else values))
    return folder


def assert_answers(model, folder):
    answer = model.predict([(folder / "picture.png").read_bytes()])[0].json()
    frozen = json.loads((folder / "answers.json").read_text())
    values, expected = (tree_flatten({key: one[key] for key in frozen})[0] for one in (answer, frozen))
    assert values == [pytest.approx(one, rel=2e-3, abs=1e-3) if isinstance(one, float) else one for one in expected]


@pytest.mark.parametrize("task", RELEASED)
def test_a_model_folder_predicts_the_same(task):
    assert_answers(convolva.load(FROZEN / task, precision="float32"), FROZEN / task)


@pytest.mark.parametrize(("fill", "words"), [(b"\0", "only zeros"), (b"\xff", "NaN")])
def test_its_weights_have_no_checksum_but_gross_damage_shows(tmp_path, fill, words):
    folder = shutil.copytree(FROZEN / "classify", tmp_path / "model")
    content = (folder / "weights.safetensors").read_bytes()
    header = content[: 8 + int.from_bytes(content[:8], "little")]
    (folder / "weights.safetensors").write_bytes(header.ljust(len(content), fill))
    outcome = run("predict", folder, folder / "picture.png")
    assert (outcome.status, outcome.out) == (2, "") and words in outcome.err


def test_its_record_still_reaches_a_report(tmp_path):
    data, report = write_gratings(tmp_path / "data"), tmp_path / "report.html"
    outcome = run("eval", FROZEN / "classify", data, "--report", report)
    assert (outcome.status, outcome.err) == (0, "")
    assert "learned from" in outcome.out
    assert "Overfitting" in report.read_text(encoding="utf-8")


def test_a_checkpoint_resumes_to_the_model_of_the_unbroken_run(tmp_path, monkeypatch):
    for choice in ("propose", "revise"):  # a later release may choose otherwise, so it is not asked
        monkeypatch.setattr(recipes, choice, None)
    out = shutil.copytree(FROZEN / "unfinished", tmp_path / "run")
    outcome = run("train", write_gratings(tmp_path / "data"), "--out", out, "--resume")
    assert "Resuming 50%" in outcome.out, outcome.err
    assert_answers(convolva.load(out, precision="float32"), FROZEN / "classify")
    for name in ("config.json", "training.json"):
        assert keys_in(json.loads((out / name).read_text())) >= keys_in(
            json.loads((FROZEN / "classify" / name).read_text())
        )


def test_a_checkpoint_keeps_a_split_that_would_now_be_drawn_otherwise(tmp_path):
    """`unbroken.json` has the validation images and the losses of the same run, where it was not interrupted."""
    data, out = write_exposures(tmp_path / "data"), shutil.copytree(FROZEN / "exposures", tmp_path / "run")
    unbroken = json.loads((out / "unbroken.json").read_text())
    (out / "unbroken.json").unlink()
    today = prepare(read_dataset(data), Resize(16, 16), 0.2)
    assert [f"{one.labels[0]}/{one.image.name}" for one in today.store.samples_at(today.val)] != unbroken["val"]
    outcome = run("train", data, "--out", out, "--resume")
    assert "Resuming" in outcome.out, outcome.err
    record = json.loads((out / "training.json").read_text())
    assert [epoch["val"]["loss"] for epoch in record["history"]] == pytest.approx(unbroken["losses"], rel=2e-3)
    assert record["evaluations"][0]["details"]["without_similar"]["images"] == 0


@pytest.mark.parametrize("again", [False, True], ids=["once", "stopped again"])
@pytest.mark.parametrize("kind", ["deep-colour", "deep-grey"])
def test_a_checkpoint_keeps_the_mapping_of_its_deep_images(tmp_path, monkeypatch, kind, again):
    """`unbroken.json` has the losses, the input and an answer of the same run, where it was not interrupted."""
    data, out = write_deep(tmp_path / "data", kind), shutil.copytree(FROZEN / kind, tmp_path / "run")
    unbroken = json.loads((out / "unbroken.json").read_text())
    (out / "unbroken.json").unlink()
    if again:
        step, steps = Trainer.step, itertools.count()
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(loop, "CHECKPOINT_COST", 1e9)
            patch.setattr(Trainer, "step", lambda *inputs: step(*inputs) if next(steps) < 6 else 1 / 0)
            convolva.train(data, out, resume=True)
        assert Checkpoint.from_bytes((out / "checkpoint.safetensors").read_bytes(), out).format == 2
    model = convolva.train(data, out, resume=True)
    history = json.loads((out / "training.json").read_text())["history"]
    assert [epoch["val"]["loss"] for epoch in history] == pytest.approx(unbroken["losses"], rel=2e-3)
    stored = json.loads((out / "config.json").read_text())
    assert stored["mean"] == unbroken["mean"] and stored["resize"].items() >= unbroken["resize"].items()
    assert model.predict(data / "b" / "01.tif")[0].score == pytest.approx(unbroken["score"], rel=5e-3)


def keys_in(value, path=""):
    """The path of every key, at any depth. The reasons and the worst images come and go."""
    if isinstance(value, dict):
        inner = [keys_in(item, f"{path}/{key}") for key, item in value.items() if key not in ("reasons", "worst")]
        return {f"{path}/{key}" for key in value}.union(*inner)
    return set().union(*(keys_in(item, path) for item in value)) if isinstance(value, list) else set()


def test_a_checkpoint_is_written_as_it_was(tmp_path):
    frozen, again = FROZEN / "unfinished" / "checkpoint.safetensors", tmp_path / "checkpoint.safetensors"
    again.write_bytes(Checkpoint.from_bytes(frozen.read_bytes(), frozen).to_bytes())
    with safe_open(frozen, "np") as before, safe_open(again, "np") as after:
        assert after.keys() == before.keys()
        assert json.loads(after.metadata()["convolva"]).items() >= json.loads(before.metadata()["convolva"]).items()


@pytest.mark.parametrize("task", RELEASED)
def test_a_network_has_the_stored_names(task):
    with safe_open(FROZEN / task / "weights.safetensors", "np") as stored:
        assert sorted(convolva.load(FROZEN / task).module.state_dict()) == sorted(stored.keys())


def test_the_heads_that_no_frozen_folder_has_keep_their_names():
    networks = [tasks.named(task).learner.build(config(task, loss="squared")) for task in ("localize", "landmarks")]
    keys = [(key, *value.shape) for network in networks for key, value in network.state_dict().items()]
    assert zlib.crc32(repr(keys).encode()) == 3255650192


@pytest.mark.parametrize("task", RELEASED)
def test_a_folder_without_its_settings_gets_a_message_that_names_one(task, tmp_path):
    folder = shutil.copytree(FROZEN / task, tmp_path / "model")
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | {"settings": {}}))
    outcome = run("predict", folder, folder / "picture.png")
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert "config.json" in outcome.err and any(f"`{name}`" in outcome.err for name in stored["settings"])


@pytest.mark.parametrize("task", ["localize", "landmarks", "detect"])
@pytest.mark.parametrize("edit", [{"strides": []}, {"strides": [0]}, {"width": -1}], ids=str)
def test_an_impossible_setting_is_named(task, edit, tmp_path):
    folder = shutil.copytree(FROZEN / task, tmp_path / "model")
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | {"settings": stored["settings"] | edit}))
    with pytest.raises(convolva.InputError, match=f"config.json.*{next(iter(edit))}"):
        convolva.load(folder)
