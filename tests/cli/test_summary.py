import json

import numpy as np
import pytest
from command_line import run
from PIL import Image

import convolva

LINE = "conv 64 5x5 pad=2, relu, maxpool 2, gap, dense 10"


@pytest.mark.parametrize("size", ["3x32x32", "(3, 32, 32)", "3 \N{MULTIPLICATION SIGN} 32 X 32"])
def test_json(size):
    result = json.loads(run("summary", LINE, "--input", size, "--json").out)
    assert (result["parameters"], result["macs"]) == (4_864 + 650, 64 * 75 * 32 * 32 + 640)
    assert result["layers"][2] == {
        "name": "maxpool1",
        "kind": "max pool",
        "output": [64, 16, 16],
        "parameters": 0,
        "macs": 0,
        "receptive_field": [6, 6],
    }
    assert result["layers"][-1]["output"] == [10, 1, 1]


def test_a_name_has_its_usual_input():
    rows = [line.split() for line in run("summary", "lenet").out.splitlines()]
    assert rows[1] == ["input", "1x28x28"] and rows[-1][:2] == ["total", "61,706"]


def test_a_line_longer_than_a_file_name():
    assert run("summary", "conv 4 3x3 same, " * 40).status == 0


def test_a_trained_line_is_saved_in_its_folder(tmp_path):
    for shade, label in ((30, "dark"), (150, "light")):
        (tmp_path / "data" / label).mkdir(parents=True)
        for seed in range(6):
            pixels = np.random.default_rng([shade, seed]).integers(shade, shade + 90, (32, 32, 3), np.uint8)
            Image.fromarray(pixels).save(tmp_path / "data" / label / f"{seed}.png")
    line = "conv 8 same, relu, residual 8 stride=2, inception 8, separable 4, gap, dense 2"
    convolva.train(tmp_path / "data", tmp_path / "run", model=line, size=32, epochs=1, quiet=True)
    assert json.loads((tmp_path / "run" / "config.json").read_text())["network"] == line
    saved = json.loads(run("summary", tmp_path / "run", "--json").out)
    typed = json.loads(run("summary", line, "--input", "3x32x32", "--json").out)
    assert [saved[key] for key in ("input", "parameters", "macs")] == [[3, 32, 32], typed["parameters"], typed["macs"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["resnet19"], "Did you mean"),
        (["vgg16", "--input", "224"], "such as 3x224x224"),
        (["vgg16", "--input", "3x-5x8"], "such as 3x224x224"),
        (["vgg16", "--input", "3x16x16"], "at least 32"),
        (["conv 8 5x5, maxpool 2, conv 4 7x7", "--input", "3x16x16"], "reached by 8x6x6 and needs at least 8x7x7"),
    ],
)
def test_mistakes_are_named(arguments, message):
    outcome = run("summary", *arguments)
    assert outcome.status == 2 and message in outcome.err and not outcome.out
