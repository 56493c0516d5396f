import csv
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from drawn_classes import QUICK, SHAPES, TINY_NETWORK, draw, write_classes
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import convolva
from convolva.errors import InputError
from convolva.tasks.recipe import Recipe
from convolva.training.loader import steps_per_epoch
from convolva.training.run import Clock
from convolva.training.trainer import Trainer, learning_rate
from convolva.training.validator import Validator


def history_of(folder):
    with (folder / "metrics.csv").open() as file:
        return [{name: float(cell) for name, cell in row.items()} for row in csv.DictReader(file)]


def record_of(folder):
    return json.loads((folder / "training.json").read_text())


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("pretrained") / "weights.safetensors"
    save_file(convolva.nets.create(TINY_NETWORK, 3, size=24).state_dict(), path)
    return {"weights": path, "size": 24, "lr": 1e-3}


@pytest.fixture
def keep_last(monkeypatch):
    monkeypatch.setattr(Validator, "keeps", lambda *_: True)


@pytest.mark.parametrize(
    ("options", "changed"), [({"transfer": "head"}, []), ({"frozen": 2}, [2]), ({"transfer": "full"}, [0, 1, 2])]
)
def test_each_transfer_mode_changes_only_its_own_stages(shapes, pretrained, keep_last, tmp_path, options, changed):
    convolva.train(shapes, tmp_path, **QUICK | pretrained | options)
    before, after = load_file(pretrained["weights"]), load_file(tmp_path / "weights.safetensors")
    stages = {name.split(".")[1] for name in after.keys() & before.keys() if not torch.equal(before[name], after[name])}
    assert sorted(map(int, stages)) == changed
    assert history_of(tmp_path)[0]["epoch"] == 0


def test_caching_frozen_stages_changes_nothing(shapes, pretrained, keep_last, tmp_path, monkeypatch):
    options = QUICK | pretrained | {"frozen": 1, "augment": False, "precision": "float32", "optimizer": "sgd"}
    inputs, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, batch, lr: inputs.extend(batch.inputs) or step(self, batch, lr))
    convolva.train(shapes, tmp_path / "cached", **options)
    monkeypatch.setattr("convolva.training.descent.CACHE_LIMIT", 0)
    convolva.train(shapes, tmp_path / "live", **options)
    assert (inputs[0].shape[1], inputs[-1].shape[1]) == (8, 3)
    cached, live = (load_file(tmp_path / name / "weights.safetensors") for name in ("cached", "live"))
    torch.testing.assert_close(cached, live, rtol=1e-3, atol=1e-4)


def test_the_linear_probe_is_refitted_on_drawn_validation_images_and_never_on_given_ones(shapes, pretrained, tmp_path):
    options = QUICK | pretrained | {"transfer": "head"}
    convolva.train(shapes, tmp_path / "drawn", **options)
    assert "then fitted to all" in record_of(tmp_path / "drawn")["evaluations"][0]["notes"][0]
    val = write_classes(tmp_path / "val", each=20, seed=5)
    model = convolva.train(shapes, tmp_path / "given", val=val, **options)
    assert record_of(tmp_path / "given")["evaluations"][0]["notes"] == []
    assert model.evaluate(val).metrics["accuracy"] == pytest.approx(history_of(tmp_path / "given")[0]["val_accuracy"])


def test_the_test_split_steers_nothing(tmp_path):
    for name, seed in (("one", 1), ("other", 2)):
        write_classes(tmp_path / name / "train", each=12)
        write_classes(tmp_path / name / "test", each=10 * seed, seed=seed, side=24 * seed)
        convolva.train(tmp_path / name, tmp_path / f"{name}-run", **QUICK | {"epochs": 2})
    one, other = (load_file(tmp_path / f"{name}-run" / "weights.safetensors") for name in ("one", "other"))
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def test_divergence_stops_the_run_and_keeps_the_best_model(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("convolva.training.loop.learning_rate", lambda _, done: 0.02 if done < 0.6 else 1e6)
    val = write_classes(tmp_path / "val", each=10, seed=5)
    with pytest.raises(InputError, match=r"diverged.*is saved in.*--lr 0.002"):
        convolva.train(shapes, tmp_path / "run", val=val, **QUICK | {"epochs": 10})
    history = history_of(tmp_path / "run")
    assert len(history) == 6
    kept = convolva.load(tmp_path / "run").evaluate(val).metrics["accuracy"]
    assert kept == pytest.approx(history[record_of(tmp_path / "run")["best_epoch"] - 1]["val_accuracy"])
    assert kept > 0.6


def test_divergence_in_the_first_epoch_leaves_the_folder_free(shapes, tmp_path):
    with pytest.raises(InputError, match="no model to keep"):
        convolva.train(shapes, tmp_path, **QUICK | {"lr": 1e6, "optimizer": "sgd"})
    assert list(tmp_path.iterdir()) == []


def test_minutes_fit_the_schedule_to_the_clock(shapes, tmp_path, monkeypatch):
    steps, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, batch, lr: steps.append(lr) or step(self, batch, lr))
    monkeypatch.setattr(Clock, "seconds", lambda _: 2.0 * len(steps))
    convolva.train(shapes, tmp_path, **QUICK | {"epochs": None, "minutes": 2})
    assert 100 < 2 * len(steps) <= 120
    assert steps[-1] < max(steps) / 10


def test_metrics_csv_has_every_epoch(shapes, tmp_path):
    convolva.train(shapes, tmp_path, **QUICK)
    history = history_of(tmp_path)
    assert [row["epoch"] for row in history] == [1, 2, 3, 4]
    assert {f"{side}_{name}" for side in ("train", "val") for name in ("loss", "accuracy", "top5")} < history[0].keys()
    assert history[-1]["train_loss"] < history[0]["train_loss"]


def test_without_validation_nothing_is_called_that_and_the_last_epoch_is_kept(shapes, pretrained, tmp_path):
    convolva.train(shapes, tmp_path, **QUICK | pretrained | {"val": 0})
    record = record_of(tmp_path)
    assert not [column for column in history_of(tmp_path)[0] if column.startswith("val")] and record["best_epoch"] == 4
    assert "figures flatter" in record["evaluations"][0]["notes"][0] and not record["evaluations"][0]["intervals"]


def test_several_labels_from_a_table(tmp_path):
    rng, rows = np.random.default_rng(0), ["file,labels"]
    for index in range(160):
        shapes = [shape for shape in SHAPES[::2] if rng.random() < 0.5] or ["disc"]
        draw(shapes, rng, 32).save(tmp_path / f"{index}.png")
        rows.append(f"{index}.png,{';'.join(shapes)}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    model = convolva.train(tmp_path / "labels.csv", tmp_path / "run", **QUICK | {"epochs": 12})
    answers = model.predict([draw(["bars", "stripes"], rng, 32) for _ in range(10)])
    assert answers[0].json().keys() == {"image", "labels", "unfamiliar"}
    assert sum({one.label for one in answer.labels} == {"bars", "stripes"} for answer in answers) >= 7


def test_training_leaves_the_callers_random_numbers_alone(shapes, tmp_path):
    state = torch.get_rng_state()
    convolva.train(shapes, tmp_path, **QUICK | {"epochs": 1, "dropout": 0.5})
    assert torch.equal(torch.get_rng_state(), state)


def test_two_processes_learn_what_one_does(tmp_path):
    """Without batch norm and augmentation, the mean of two half batches' gradients is the whole batch's."""
    data, val = write_classes(tmp_path / "data", each=16), write_classes(tmp_path / "val", each=4, seed=1)
    options = {"model": "conv 8 3x3, relu, conv 8 3x3, relu, gap", "epochs": 1, "batch": 8, "optimizer": "sgd"}
    options |= {"val": val, "precision": "float32", "lr": 0.1, "device": "cpu"}
    convolva.train(data, tmp_path / "one", augment=False, **options)
    flags = [str(word) for name, value in options.items() for word in (f"--{name}", value)]
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = ["--nproc-per-node", "2", "-m", "convolva", "train", data, "--out", tmp_path / "two", "--no-augment"]
    done = subprocess.run([*launch, *command, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Saved") == 1
    one, two = (load_file(tmp_path / name / "weights.safetensors") for name in ("one", "two"))
    torch.testing.assert_close(one, two, rtol=1e-3, atol=1e-5)


def test_the_schedules_are_pytorchs():
    recipe = Recipe(
        model="", size=(1, 1), fit="stretch", transfer="none", epochs=1, batch=2, loss="", lr=0.5, warmup=0.2
    )
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 80)
    for step in range(20, 100):
        assert learning_rate(recipe, step / 100) == pytest.approx(cosine.get_last_lr()[0])
        optimizer.step()
        cosine.step()
    assert learning_rate(recipe, 0.1) == pytest.approx(0.25)
    assert learning_rate(replace(recipe, schedule="linear"), 0.8) == pytest.approx(0.125)


@given(st.integers(1, 4), st.integers(0, 3000), st.integers(2, 300))
def test_no_process_gets_a_lone_image(processes, more, batch):
    count = 2 * processes + more
    batches = np.array_split(np.arange(count), steps_per_epoch(count, batch, processes))
    assert min(len(one[processes - 1 :: processes]) for one in batches) >= 2
    assert max(map(len, batches)) <= max(batch, 4 * processes)
