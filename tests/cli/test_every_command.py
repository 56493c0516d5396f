"""Each command once, in a process of its own as a user runs it, among names that are not ASCII and hold spaces."""

import csv
import json
import subprocess
import sys

import httpx
import numpy as np
import onnxruntime
import pytest
from drawn_classes import SHAPES, TINY_NETWORK, write_classes
from PIL import Image
from scipy import ndimage

from convolva.cli.application import COMMANDS

CONVOLVA = [sys.executable, "-m", "convolva"]


def convolva(*arguments):
    done = subprocess.run([*CONVOLVA, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("commands") / "mes données 猫")


@pytest.fixture(scope="module")
def model(data):
    out = data.with_name("mon modèle 猫")
    convolva("train", data, "--out", out, "--model", TINY_NETWORK, "--epochs", 10, "--batch", 16, "--lr", 0.02)
    return out


@pytest.fixture(scope="module")
def answers(model, data):
    """In float32, on PyTorch's kernels, for the images in order."""
    lines = convolva("predict", model, data, "--json", "--device", "torch-cpu", "--precision", "float32")
    return [json.loads(line) for line in lines.splitlines()]


def test_no_command_is_left_out():
    assert {f"test_{name}" for name in COMMANDS} <= globals().keys()


def test_demo(tmp_path):
    convolva("demo", "--out", tmp_path)
    assert json.loads((tmp_path / "training.json").read_bytes())["evaluations"][-1]["metrics"]["accuracy"] > 0.9


def test_label(model, data, tmp_path):
    command = [*CONVOLVA, "label", data, "--out", tmp_path / "mes étiquettes.csv", "--model", model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            address = server.stdout.readline().split()[-1].decode()
            assert httpx.get(f"{address}/view", timeout=None, trust_env=False).json()["view"]["labelled"] == 90
        finally:
            server.kill()
    checked = json.loads(convolva("check", tmp_path / "mes étiquettes.csv", "--json"))
    assert checked["classes"] == dict.fromkeys(SHAPES, 30)


def test_train(model):
    history = json.loads((model / "training.json").read_bytes())["history"]
    assert history[-1]["train"]["loss"] < 0.8 * history[0]["train"]["loss"]
    assert (model / "report.html").is_file() and not (model / "checkpoint.safetensors").exists()


def test_predict(model, data, answers, tmp_path):
    convolva("predict", model, data, "--csv", tmp_path / "a.csv", "--draw", tmp_path / "b", "--explain", tmp_path / "c")
    with (tmp_path / "a.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["image"] for row in rows] == [answer["image"] for answer in answers]
    assert [float(row["score"]) for row in rows] == pytest.approx([answer["score"] for answer in answers], abs=0.01)
    assert len(list(tmp_path.rglob("*.png"))) == 2 * len(answers)


def test_eval(model, data, answers, tmp_path):
    printed = convolva("eval", model, data, "--json", "--precision", "float32", "--report", tmp_path / "report.html")
    right = np.array([answer["label"] for answer in answers]) == np.repeat(SHAPES, 30)
    assert json.loads(printed)["metrics"]["accuracy"] == pytest.approx(right.mean(), abs=1e-3)
    assert "<svg" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_compare(model, data):
    comparison = json.loads(convolva("compare", model, model, data, "--split", "val", "--json"))
    assert (comparison["difference"], comparison["disagreements"]) == (0, []) and comparison["images"] > 9


def test_check(data):
    assert json.loads(convolva("check", data, "--json"))["classes"] == dict.fromkeys(SHAPES, 30)


def test_summary():
    assert json.loads(convolva("summary", "resnet18", "--json"))["parameters"] == 11_689_512


def test_filter(data, tmp_path):
    convolva("filter", data / "disc" / "00.png", "--kernel", "1 0 -1; 2 0 -2; 1 0 -1", "--out", tmp_path / "edges.npy")
    planes = np.array(Image.open(data / "disc" / "00.png"), float).transpose(2, 0, 1)
    expected = ndimage.correlate(planes, np.outer([1, 2, 1], [1, 0, -1])[None], mode="constant")
    np.testing.assert_allclose(np.load(tmp_path / "edges.npy"), expected, atol=1e-2)


def test_export(model, answers):
    convolva("export", model, "--out", model / "model.onnx")
    config = json.loads((model / "config.json").read_bytes())
    image = Image.open(answers[0]["image"]).resize((config["resize"]["width"], config["resize"]["height"]))
    (scores,) = onnxruntime.InferenceSession(model / "model.onnx").run(["scores"], {"images": np.array(image)[None]})
    assert scores.max() == pytest.approx(answers[0]["score"], abs=0.01)


def test_serve(model, data, answers):
    with subprocess.Popen([*CONVOLVA, "serve", model, "--port", "0"], stdout=subprocess.PIPE) as server:
        try:
            address = server.stdout.readline().split()[-1].decode()
            upload = {"image": (data / "bars" / "00.png").read_bytes()}
            answer = httpx.post(f"{address}/predict", files=upload, timeout=None, trust_env=False).json()
        finally:
            server.kill()
    assert answer["score"] == pytest.approx(answers[0]["score"], abs=0.01)
