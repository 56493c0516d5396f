import json
import re
import subprocess
import sys

import pytest
from command_line import run
from drawn_classes import QUICK, TINY_NETWORK, weights_of, write_classes

import convolva
from convolva.tasks.options import OPTIONS


def test_help_shows_every_option_and_imports_nothing_slow():
    script = """
import sys
from convolva.cli.application import application
application()(["train", "--help"], standalone_mode=False)
print(sorted(sys.modules.keys() & {"numpy", "torch", "PIL"}))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    flags = {
        flag.replace("-", "_")
        for line in re.findall(r"(?m)^  (--.*?)(?:  |$)", printed)
        for flag in re.findall(r"--([a-z-]+)", line)
    }
    assert flags >= {
        *(name.rstrip("_") for name in OPTIONS),
        "batch_size",
        "no_augment",
        "no_flip",
        "no_balance",
        "out",
        "resume",
        "overwrite",
    }
    assert printed.endswith("\n[]\n")


@pytest.mark.parametrize("name", OPTIONS)
def test_every_flag_reaches_training_under_its_own_name(name, monkeypatch):
    calls = []
    monkeypatch.setattr("convolva.training.train.train", lambda *_, **keywords: calls.append(keywords))
    kind = OPTIONS[name].values.typed_as
    assert run("train", "data", "--" + name.rstrip("_").replace("_", "-"), *([] if kind is bool else [1])).status == 0
    assert {key: value for key, value in calls[0].items() if value} == {name: kind("1")}


def test_batch_size_is_batch(tmp_path):
    data = write_classes(tmp_path / "data", each=8)
    for flag in ("batch", "batch-size"):
        run(
            "train",
            data,
            "--out",
            tmp_path / flag,
            "--model",
            TINY_NETWORK,
            "--epochs",
            1,
            "--lr",
            0.02,
            f"--{flag}",
            5,
        )
    convolva.train(data, tmp_path / "keyword", **QUICK | {"epochs": 1, "batch": None, "batch_size": 5})
    assert weights_of(tmp_path / "batch") == weights_of(tmp_path / "batch-size") == weights_of(tmp_path / "keyword")
    record = json.loads((tmp_path / "batch-size" / "training.json").read_text())
    assert record["options"]["batch"] == record["recipe"]["batch"] == 5
