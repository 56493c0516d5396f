"""A run that is stopped, at whatever moment and however rudely, ends with the weights of one that was not."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from command_line import run
from drawn_classes import QUICK, TINY_NETWORK, weights_of, write_classes
from drawn_files import on_scale, scene, tiff, write
from interruptions import Killed, kill, train_until
from label_writers import labelme, labelme_shape
from safetensors.torch import load_file, save_file
from spatial_cases import NETWORK

import convolva
from convolva import tasks
from convolva.errors import InputError
from convolva.tasks.classify import recipes
from convolva.tasks.detect.learner import DetectLearner
from convolva.training import loop
from convolva.training.checkpoint import Checkpoint

STEPS = 5  # in an epoch of the drawn shapes
OPTIONS = QUICK | {"dropout": 0.3}


@pytest.fixture(autouse=True)
def checkpoint_every_epoch(monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_COST", 1e9)


def figures(folder):
    return [line.rpartition(",")[0] for line in (folder / "metrics.csv").read_text().splitlines()]


@pytest.fixture(scope="module")
def unbroken(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    convolva.train(shapes, folder, **OPTIONS)
    return folder


@pytest.mark.parametrize("step", [0, STEPS + 2, 4 * STEPS - 1])
def test_after_a_kill_with_no_options_repeated(shapes, unbroken, tmp_path, step):
    with pytest.raises(Killed):
        train_until(step, kill, shapes, tmp_path, **OPTIONS)
    convolva.train(shapes, tmp_path, resume=True)
    assert weights_of(tmp_path) == weights_of(unbroken)
    assert figures(tmp_path) == figures(unbroken)
    assert not (tmp_path / "checkpoint.safetensors").exists()


@pytest.mark.parametrize("step", [STEPS - 1, STEPS + 2, 4 * STEPS - 1])
def test_ctrl_c_saves_the_very_step(shapes, unbroken, tmp_path, step):
    with pytest.raises(KeyboardInterrupt):
        train_until(step, lambda: signal.raise_signal(signal.SIGINT), shapes, tmp_path, **OPTIONS)
    train_until(4 * STEPS - step - 1, kill, shapes, tmp_path, resume=True, **OPTIONS)  # one step too many would kill
    assert weights_of(tmp_path) == weights_of(unbroken)
    assert figures(tmp_path) == figures(unbroken)


@pytest.mark.parametrize(
    "options", [{"transfer": "partial", "epochs": 6}, {"transfer": "full", "optimizer": "sgd", "device": "torch-cpu"}]
)
def test_with_cached_stages_a_linear_probe_and_an_ema(shapes, tmp_path, monkeypatch, options):
    propose = recipes.propose
    monkeypatch.setattr(recipes, "propose", lambda *inputs: propose(*inputs).but("", ema=0.3))
    monkeypatch.setattr("convolva.training.validator.Validator.keeps", lambda *_: True)  # or the probe might be kept
    save_file(convolva.nets.create(TINY_NETWORK, 3, size=24).state_dict(), tmp_path / "weights")
    options = OPTIONS | {"weights": tmp_path / "weights", "size": 24, "lr": 1e-3} | options
    convolva.train(shapes, tmp_path / "whole", **options)
    with pytest.raises(Killed):
        train_until(2 * STEPS + 1, kill, shapes, tmp_path / "broken", **options)
    stored = {name.partition("/")[0] for name in load_file(tmp_path / "broken" / "checkpoint.safetensors")}
    assert {"network", "average", "best", "optimizer0"} <= stored  # the names in format 1
    convolva.train(shapes, tmp_path / "broken", resume=True)
    assert weights_of(tmp_path / "broken") == weights_of(tmp_path / "whole")


def test_after_a_real_kill(shapes, tmp_path):
    arguments = ["train", str(shapes), "--model", TINY_NETWORK, "--epochs", "30", "--batch", "16", "--out"]
    saved = tmp_path / "broken" / "checkpoint.safetensors"
    with subprocess.Popen([sys.executable, "-m", "convolva", *arguments, saved.parent, "--quiet"]) as process:
        while not (saved.exists() and saved.stat().st_size > 5000):
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    assert "Resuming" in run(*arguments, saved.parent, "--resume").out
    run(*arguments, tmp_path / "whole")
    assert weights_of(tmp_path / "broken") == weights_of(tmp_path / "whole")


def test_a_full_disk_leaves_the_last_checkpoint_whole(shapes, unbroken, tmp_path, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(OSError, match=r"could not be written: No space left"):
        train_until(2 * STEPS, lambda: monkeypatch.setattr(os, "fsync", refuse), shapes, tmp_path, **OPTIONS)
    monkeypatch.undo()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint.safetensors", "metrics.csv"]
    train_until(2 * STEPS, kill, shapes, tmp_path, resume=True)
    assert weights_of(tmp_path) == weights_of(unbroken)


def test_an_unfinished_run_is_kept_from_other_options_and_other_data(shapes, tmp_path):
    out = tmp_path / "run"
    with pytest.raises(Killed):
        train_until(STEPS + 1, kill, shapes, out, **OPTIONS)
    saved = (out / "checkpoint.safetensors").read_bytes()
    with pytest.raises(InputError, match="unfinished run"):
        convolva.train(shapes, out, **OPTIONS)
    with pytest.raises(InputError, match="begun with --epochs 4"):
        convolva.train(shapes, out, resume=True, epochs=5)
    with pytest.raises(InputError, match="other images"):
        convolva.train(write_classes(tmp_path / "other", each=29), out, resume=True)
    with pytest.raises(InputError, match="nowhere"):
        convolva.train(tmp_path / "nowhere", out, overwrite=True)
    assert (out / "checkpoint.safetensors").read_bytes() == saved


def test_a_model_keeps_its_table_until_it_is_overwritten(shapes, tmp_path):
    convolva.train(shapes, tmp_path / "run", **OPTIONS | {"epochs": 1})
    table = (tmp_path / "run/metrics.csv").read_bytes()
    with pytest.raises(Killed):
        train_until(STEPS + 1, kill, shapes, tmp_path / "run", overwrite=True, **OPTIONS)
    assert (tmp_path / "run/metrics.csv").read_bytes() == table


@pytest.mark.parametrize("task", ["localize", "landmarks", "detect"])
def test_the_other_tasks_resume_from_their_stored_recipes(tmp_path, task):
    (tmp_path / "data").mkdir()
    data = tasks.named(task).write_demo(tmp_path / "data").data
    options = {"task": task, "model": NETWORK, "size": 64, "epochs": 2, "batch": 32}
    convolva.train(data, tmp_path / "unbroken", **options)
    with pytest.raises(KeyboardInterrupt):
        train_until(2, partial(signal.raise_signal, signal.SIGINT), data, tmp_path / "broken", **options)
    convolva.train(data, tmp_path / "broken", resume=True)
    assert weights_of(tmp_path / "broken") == weights_of(tmp_path / "unbroken")


def test_before_and_after_the_heads_own_epochs(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    data, propose = tasks.named("detect").write_demo(tmp_path / "data").data, DetectLearner.propose
    monkeypatch.setattr(DetectLearner, "propose", lambda *inputs: propose(*inputs).but("", head_epochs=3))
    save_file(convolva.nets.create(NETWORK, 3, size=64).state_dict(), tmp_path / "weights")
    options = {"model": NETWORK, "weights": tmp_path / "weights", "size": 64, "epochs": 2, "batch": 1000}
    convolva.train(data, tmp_path / "unbroken", **options)
    interrupt = partial(signal.raise_signal, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train_until(1, interrupt, data, tmp_path / "broken", **options)
    with pytest.raises(KeyboardInterrupt):
        train_until(1, interrupt, data, tmp_path / "broken", resume=True)
    train_until(1, kill, data, tmp_path / "broken", resume=True)  # an epoch is a step, and one is left
    assert weights_of(tmp_path / "broken") == weights_of(tmp_path / "unbroken")
    assert figures(tmp_path / "broken") == figures(tmp_path / "unbroken")


def test_a_run_of_format_1_stays_with_the_folders_beside_labels_that_it_did_not_know(shapes, unbroken, tmp_path):
    data, marker = shutil.copytree(shapes, tmp_path / "data"), tmp_path / "run/checkpoint.safetensors"
    with pytest.raises(Killed):
        train_until(STEPS + 2, kill, data, tmp_path / "run", **OPTIONS)
    saved = Checkpoint.from_bytes(marker.read_bytes(), marker)
    marker.write_bytes(replace(saved, format=1, splits=None).to_bytes())
    box = labelme_shape("thing", "rectangle", (1, 1), (9, 9))
    for name, content in labelme({str(image): [box] for image in data.rglob("*.png")}).items():
        Path(name).write_text(content.replace('"imageHeight": 60', '"imageHeight": 80'))
    convolva.train(data, tmp_path / "run", resume=True, quiet=True)
    assert weights_of(tmp_path / "run") == weights_of(unbroken)


def test_a_run_keeps_its_split_though_a_later_release_would_draw_another(shapes, unbroken, tmp_path, monkeypatch):
    with pytest.raises(Killed):
        train_until(STEPS + 2, kill, shapes, tmp_path, **OPTIONS)
    monkeypatch.setattr("convolva.data.splits.draw_validation", None)
    monkeypatch.setattr("convolva.data.prepare.with_edited", lambda _, duplicates, __: duplicates // 2 * 2)
    convolva.train(shapes, tmp_path, resume=True)
    assert weights_of(tmp_path) == weights_of(unbroken)


def test_a_run_keeps_its_mapping_though_a_later_release_would_choose_another(tmp_path, monkeypatch):
    for index in range(24):
        write(tmp_path / "data" / "ab"[index % 2] / f"{index}.tif", tiff(on_scale(scene(index, 24, 24), 4095)))
    options = {"model": TINY_NETWORK, "transfer": "none", "epochs": 3, "batch": 8}
    unbroken = convolva.train(tmp_path / "data", tmp_path / "unbroken", **options)
    with pytest.raises(Killed):
        train_until(4, kill, tmp_path / "data", tmp_path / "run", **options)
    monkeypatch.setattr("convolva.data.statistics.shared_levels", lambda *_: ((0.0, 9000.0), None))
    assert convolva.train(tmp_path / "data", tmp_path / "run", resume=True).config.resize == unbroken.config.resize
    assert figures(tmp_path / "run") == figures(tmp_path / "unbroken")


def test_resuming_nothing_says_so(shapes, tmp_path):
    outcome = run("train", shapes, "--out", tmp_path, "--resume", "--model", TINY_NETWORK, "--epochs", 1)
    assert (outcome.status, "no run to resume" in outcome.out) == (0, True)


def test_resuming_a_finished_run_changes_nothing(shapes, unbroken):
    before = {path: path.stat().st_mtime_ns for path in unbroken.iterdir()}
    assert convolva.train(shapes, unbroken, resume=True).config.names == ("bars", "disc", "stripes")
    assert {path: path.stat().st_mtime_ns for path in unbroken.iterdir()} == before


def test_a_run_keeps_the_normalisation_that_its_weights_brought(shapes, unbroken, tmp_path):
    options = OPTIONS | {"weights": unbroken / "weights.safetensors", "transfer": "full"}
    with pytest.raises(Killed):
        train_until(STEPS + 2, kill, shapes, tmp_path, **options)
    resumed = convolva.train(shapes, tmp_path, resume=True)
    assert set(resumed.config.mean) == set(convolva.load(unbroken).config.mean)


@pytest.mark.parametrize("flags", [{}, {"overwrite": True}, {"resume": True}])
def test_a_second_run_is_kept_out_of_a_folder_that_is_in_use(shapes, unbroken, tmp_path, flags):
    def intrude():
        with pytest.raises(InputError, match="Another run is training into"):
            convolva.train(shapes, tmp_path, **OPTIONS | flags)

    train_until(1, intrude, shapes, tmp_path, **OPTIONS)
    assert weights_of(tmp_path) == weights_of(unbroken)
    assert not list(tmp_path.glob(".*"))
