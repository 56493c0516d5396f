"""The commands, among files that other programs have open, folders that cannot be written, and pipes that close."""

import csv
import errno
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
from command_line import run
from drawn_classes import TINY_NETWORK, weights_of, write_classes
from windows_files import open_in_a_spreadsheet, unwritable

from convolva.training import train as training
from convolva.training.run import TrainingRun

QUICKLY = ("--model", TINY_NETWORK, "--epochs", 3)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("shapes"), each=6)


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "run"
    assert run("train", data, "--out", out, *QUICKLY).status == 0
    return out


@pytest.fixture
def out(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def column(table, name):
    with table.open(encoding="utf-8-sig") as file:
        return [row[name] for row in csv.DictReader(file)]


def train_with_open(name, epochs, data, out, monkeypatch):
    """A file of the run is opened after the first of these epochs, and closed after the last."""
    announce = TrainingRun.announce

    def announcing(self, history, learner):
        announce(self, history, learner)
        if len(history) == epochs[0]:
            program.enter_context(open_in_a_spreadsheet(out / name))
        if len(history) == epochs[-1]:
            program.close()

    monkeypatch.setattr(TrainingRun, "announce", announcing)
    with ExitStack() as program:
        return run("train", data, "--out", out, *QUICKLY)


def test_metrics_catch_up_once_the_spreadsheet_is_closed(data, trained, tmp_path, monkeypatch):
    outcome = train_with_open("metrics.csv", (1, 2), data, tmp_path, monkeypatch)
    assert (outcome.status, column(tmp_path / "metrics.csv", "epoch")) == (0, ["1", "2", "3"])
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in trained.iterdir()}


def test_metrics_that_stay_open_are_saved_beside(data, trained, tmp_path, monkeypatch):
    outcome = train_with_open("metrics.csv", (1, None), data, tmp_path, monkeypatch)
    assert (outcome.status, weights_of(tmp_path) == weights_of(trained)) == (0, True)
    assert "metrics-2.csv" in outcome.err
    assert [column(tmp_path / name, "epoch") for name in ("metrics.csv", "metrics-2.csv")] == [["1"], ["1", "2", "3"]]


def test_a_checkpoint_that_a_backup_holds_does_not_cost_the_run(data, trained, tmp_path, monkeypatch):
    outcome = train_with_open("checkpoint.safetensors", (1, None), data, tmp_path, monkeypatch)
    assert (outcome.status, weights_of(tmp_path) == weights_of(trained)) == (0, True)
    assert "no longer needed" in outcome.err


@pytest.mark.parametrize("name", ["config.json", "weights.safetensors", "training.json", "report.html"])
def test_a_failed_save_leaves_the_earlier_model_and_can_be_resumed(data, out, name):
    def model():
        return {path.name: path.read_bytes() for path in out.iterdir() if path.stem not in ("metrics", "checkpoint")}

    before, command = model(), ("train", data, "--out", out, *QUICKLY, "--seed", 1, "--overwrite")
    with open_in_a_spreadsheet(out / name):
        outcome = run(*command)
    assert (outcome.status, f"{name} is open in another program" in outcome.err) == (1, True)
    assert model() == before
    assert run(*command, "--resume").status == 0
    assert model().keys() == before.keys() and weights_of(out) != before["weights.safetensors"]


def test_a_model_may_replace_the_weights_that_it_began_from(data, out):
    """Windows does not replace a file that is mapped into memory."""
    before = weights_of(out)
    outcome = run("train", data, "--out", out, *QUICKLY, "--overwrite", "--weights", out / "weights.safetensors")
    assert (outcome.status, weights_of(out) != before, list(out.glob(".*"))) == (0, True, [])


def test_answers_go_beside_a_table_that_is_open(data, trained, tmp_path):
    table = tmp_path / "answers.csv"
    run("predict", trained, data / "disc", "--csv", table)
    with open_in_a_spreadsheet(table):
        outcome = run("predict", trained, data, "--csv", table)
    assert (outcome.status, "answers-2.csv" in outcome.err) == (0, True)
    assert [len(column(path, "image")) for path in (table, tmp_path / "answers-2.csv")] == [6, 18]


def test_a_drawing_that_is_open_is_named_and_the_rest_are_drawn(data, trained, tmp_path):
    run("predict", trained, data / "disc" / "00.png", "--draw", tmp_path)
    with open_in_a_spreadsheet(tmp_path / "00.png"):
        outcome = run("predict", trained, data / "disc", "--draw", tmp_path)
    assert (outcome.status, "00.png is open" in outcome.err, len(list(tmp_path.iterdir()))) == (0, True, 6)


def test_labels_that_are_open_are_read(data, tmp_path):
    labels = tmp_path / "labels.csv"
    labels.write_text("image,label\n" + "".join(f"{path},{path.parent.name}\n" for path in data.glob("*/*")))
    with open_in_a_spreadsheet(labels):
        assert "18 images" in run("check", labels).out


@pytest.mark.parametrize(
    "command",
    [
        "train DATA --out .",
        "train DATA --out run",
        "demo --out .",
        "predict RUN DATA --csv answers.csv",
        "predict RUN DATA --draw .",
        "predict RUN DATA --explain .",
        "eval RUN DATA --report report.html",
        "export RUN --out model.onnx",
        "filter IMAGE --kernel box --out blurred.png",
    ],
)
def test_an_unwritable_folder_is_refused_before_any_work(data, trained, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    names = {"DATA": data, "RUN": trained, "IMAGE": data / "disc" / "00.png"}
    with unwritable(tmp_path):
        outcome = run(*(names.get(word, word) for word in command.split()))
    assert (outcome.status, outcome.out, "denied" in outcome.err) == (2, "", True)


def test_so_is_that_of_an_unfinished_run(data, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("convolva.training.loop.CHECKPOINT_COST", float("inf"))
    monkeypatch.setattr(training, "finish", interrupt)
    run("train", data, "--out", tmp_path, *QUICKLY)
    with unwritable(tmp_path):
        outcome = run("train", data, "--out", tmp_path, "--resume")
    assert (outcome.status, outcome.out, "cannot be written" in outcome.err) == (2, "", True)


AS_ON_WINDOWS = f"""
import io, os, sys
from convolva.cli import main
class Output(io.FileIO):
    def write(self, content):
        try:
            return super().write(content)
        except BrokenPipeError:
            raise OSError({errno.EINVAL}, "Invalid argument") from None
sys.stdout = io.TextIOWrapper(io.BufferedWriter(Output(1, "w", closefd=False)))
main()
"""


@pytest.mark.parametrize("start", [("-m", "convolva"), ("-c", AS_ON_WINDOWS)], ids=["as it is", "as on Windows"])
@pytest.mark.parametrize("command", ["--help", "predict RUN DATA", "predict RUN DATA DATA DATA DATA --json"])
def test_a_closed_pipe_is_quiet(data, trained, start, command):
    reading, writing = os.pipe()
    os.close(reading)
    words = [{"DATA": data, "RUN": trained}.get(word, word) for word in command.split()]
    with os.fdopen(writing, "wb") as pipe:
        done = subprocess.run([sys.executable, *start, *words], stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (1, b"")
