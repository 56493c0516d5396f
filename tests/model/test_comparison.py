import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from command_line import run
from drawn_classes import QUICK, write_classes
from scipy.stats import binomtest
from small_models import small_model

import convolva
from convolva.model.comparison import paired_interval


def accuracy_of(right):
    return SimpleNamespace(samples=right, resampling=lambda: lambda rows: right[rows].mean())


@pytest.mark.parametrize(("lost", "won", "count"), [(0.01, 0.03, 60), (0.1, 0.2, 150)])
def test_the_paired_interval_holds_the_true_difference(lost, won, count):
    rng, held = np.random.default_rng(0), 0
    for _ in range(100):
        kind = rng.choice(3, count, p=[lost, won, 1 - lost - won])
        low, high = paired_interval(accuracy_of(kind != 1), accuracy_of(kind != 0), share=True)
        held += low <= won - lost <= high
    assert held >= 92


@pytest.mark.parametrize(("won", "lost"), [(0, 0), (3, 0), (4, 0), (8, 0), (12, 8), (25, 8)])
def test_it_excludes_zero_where_mcnemars_test_does(won, lost):
    rows = np.arange(200)
    low, _ = paired_interval(accuracy_of(rows >= won), accuracy_of(rows < 200 - lost), share=True)
    assert (low > 1e-9) == (won > 0 and binomtest(won, won + lost).pvalue < 0.05)


@pytest.fixture(scope="module")
def weak(data, tmp_path_factory):
    return convolva.train(data, tmp_path_factory.mktemp("weak") / "weak", **QUICK | {"epochs": 1, "lr": 1e-4}).path


def test_it_agrees_with_eval_and_predict(run_folder, weak, tmp_path):
    data = write_classes(tmp_path, 20, seed=9)
    comparison = json.loads(run("compare", weak, run_folder, data, "--json").out)
    models = [convolva.load(folder) for folder in (weak, run_folder)]
    assert comparison["values"] == pytest.approx([model.evaluate(data).metrics["accuracy"] for model in models])
    assert comparison["better"] == 1 and 0 < comparison["interval"][0] < comparison["difference"]
    pairs = zip(*(model.predict(data) for model in models), strict=True)
    assert {one["image"] for one in comparison["disagreements"]} == {a.image for a, b in pairs if a.label != b.label}
    assert "run is better" in run("compare", run_folder, weak, data).out


def test_copies_of_the_images_do_not_narrow_the_interval(run_folder, weak, tmp_path):
    data = write_classes(tmp_path, 8, seed=9)
    before = np.ptp(convolva.compare(weak, run_folder, data).interval)
    for path in sorted(data.glob("*/*.png")):
        for copy in range(5):
            shutil.copy(path, path.with_stem(f"{path.stem}-{copy}"))
    assert np.ptp(convolva.compare(weak, run_folder, data).interval) > 0.75 * before


def test_the_model_that_cannot_be_scored_is_named(run_folder, weak, tmp_path):
    write_classes(tmp_path, 3, shapes=["sheep", "goat"])
    assert "weak cannot be scored" in run("compare", weak, run_folder, tmp_path).err


def test_images_that_either_has_learned_from_are_left_out(run_folder, weak, data):
    comparison = convolva.compare(run_folder, weak, data / "train")
    assert comparison.images == convolva.load(weak).evaluate(data, "val").images and "left out" in comparison.notes[-1]


@pytest.mark.parametrize("task", ["detect", "localize", "landmarks", "pose", "semantic", "segment"])
def test_a_model_ties_with_itself_and_is_not_compared_with_another_task(task, run_folder, tmp_path_factory):
    small = small_model(task, tmp_path_factory)
    comparison = convolva.compare(small.folder, small.folder, small.data)
    assert (comparison.difference, comparison.better, comparison.disagreements) == (0, None, [])
    assert "They agree on every image" in str(comparison)
    assert comparison.values[0] == next(iter(convolva.load(small.folder).evaluate(small.data).metrics.values()))
    assert "two of one task" in run("compare", small.folder, run_folder, small.data).err
