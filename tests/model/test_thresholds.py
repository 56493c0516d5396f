"""Operating points: thresholds for each class, what they cost, and the one that reaches a recall."""

import csv
import json
from collections import Counter

import numpy as np
import pytest
from command_line import run
from drawn_classes import QUICK, SHAPES
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import precision_score, recall_score
from small_models import FORMULA, SCRIPT, small_model
from starlette.testclient import TestClient

import convolva
from convolva.serve.app import application
from convolva.tasks.operating_points import LEVELS, Candidates


@given(st.integers(0, 99))
def test_the_table_is_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    right = np.arange(50) < 20
    scores = (rng.random(50) * 0.7 + 0.3 * right).round(1)
    table = Candidates(scores, right, 20).at(LEVELS)
    for row, reported in enumerate(scores >= LEVELS[:, None]):
        theirs = precision_score(right, reported, zero_division=np.nan), recall_score(right, reported)
        np.testing.assert_allclose([table["precision"][row], table["recall"][row]], theirs)
        assert table["false_alarms"][row] == np.sum(reported & ~right)


@pytest.mark.parametrize(("recall", "count"), [(0.9, 20), (0.8, 12), (0.95, 100)])
def test_a_threshold_reaches_its_recall_on_new_cases_and_is_not_much_lower_than_it_needs(recall, count):
    draws = np.random.default_rng(0).random((2000, count))
    reached = [1 - Candidates(scores, np.ones(count, bool), count).threshold_for(recall, 0.5) for scores in draws]
    assert recall - 0.005 < np.mean(reached) < recall + 1 / count


def answers(*arguments):
    outcome = run("predict", *arguments, "--json")
    assert outcome.status == 0, outcome.err
    return [json.loads(line) for line in outcome.out.splitlines()]


@pytest.mark.parametrize("level", [0.02, 0.98])
def test_a_class_is_the_answer_exactly_where_it_reaches_its_own_threshold(run_folder, data, level):
    flag = "--threshold", f"disc={level}"
    given = answers(run_folder, data / "test", *flag)
    reached = [next(one["score"] for one in answer["top"] if one["label"] == "disc") >= level for answer in given]
    assert [answer["label"] == "disc" for answer in given] == reached and None not in [one["label"] for one in given]
    assert given != answers(run_folder, data / "test")
    evaluation = json.loads(run("eval", run_folder, data, *flag, "--json").out)
    points, row = evaluation["details"]["operating_points"], LEVELS.tolist().index(level)
    assert evaluation["per_name"]["disc"]["recall"] == points["classes"]["disc"]["recall"][row]
    assert evaluation["metrics"]["accuracy"] == pytest.approx(np.mean([f"{a['label']}" in a["image"] for a in given]))


@pytest.mark.parametrize("task", ["detect", "localize"])
def test_predict_eval_and_serve_agree_on_a_class_of_objects(task, tmp_path_factory):
    small = small_model(task, tmp_path_factory)
    model, threshold = convolva.load(small.folder), {None: 0.1, FORMULA: 1}
    given = answers(small.folder, small.data / "test", "--threshold", "0.1", "--threshold", f"{FORMULA}=100%")
    found = Counter(one["label"] for answer in given for one in answer.get("objects", [answer]))
    assert found[SCRIPT] + found["triangle"] and not found[FORMULA]
    figures = model.evaluate(small.data, threshold=threshold).per_name[FORMULA]
    assert figures.get("recall", figures.get("class_accuracy")) == 0
    with TestClient(application(model, threshold=threshold)) as client, open(given[0]["image"], "rb") as file:  # noqa: PTH123
        served = client.post("/predict", files={"image": file}).json()
    assert [one["label"] for one in served.get("objects", [served])] == [
        one["label"] for one in given[0].get("objects", given[:1])
    ]


def test_training_saves_the_threshold_that_reaches_a_recall(data, tmp_path):
    weak = QUICK | {"epochs": 2, "val": 0.4}
    plain = convolva.train(data, tmp_path / "plain", **weak).evaluate(data, "val").per_name
    name = min(plain, key=lambda name: plain[name]["recall"])
    convolva.train(data, tmp_path / "run", recall=[f"{name}=0.9"], **weak)
    model = convolva.load(tmp_path / "run")
    evaluation = model.evaluate(data, "val")
    assert plain[name]["recall"] < 0.9 <= evaluation.per_name[name]["recall"] and list(model.config.thresholds) == [
        name
    ]
    assert "no test of it" in str(evaluation)
    assert model.evaluate(data, "val", threshold=0).per_name[name] == pytest.approx(plain[name], nan_ok=True)


def test_the_table_has_every_classes_score_and_replaces_an_earlier_one(run_folder, data, tmp_path):
    for _ in range(2):
        given = answers(run_folder, data / "test", "--csv", tmp_path / "answers.csv")
    with (tmp_path / "answers.csv").open(encoding="utf-8-sig") as file:
        for row, answer in zip(csv.DictReader(file), given, strict=True):
            assert {name: float(row[f"score_{name}"]) for name in SHAPES} == {
                x["label"]: x["score"] for x in answer["top"]
            }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["predict", "MODEL", "DATA", "--threshold", "disk=0.3"], "Did you mean one of: disc"),
        (["eval", "MODEL", "DATA", "--threshold", "disc=30"], "from 0 to 1"),
        (["predict", "MODEL", "DATA", "--threshold", "disc"], "CLASS=0.9"),
        (["predict", "MODEL", "DATA", "--threshold", "0.1", "--threshold", "0.2"], "twice"),
        (["train", "DATA", "--out", "OUT", "--recall", "0.9"], "CLASS=R"),
        (["train", "DATA", "--out", "OUT", "--transfer", "none", "--recall", "cat=0.9"], "no class 'cat'"),
        (["train", "DATA", "--out", "OUT", "--folds", "3", "--val", "0.2"], "Leave one out"),
    ],
)
def test_mistakes_are_named(run_folder, data, tmp_path, arguments, cause):
    outcome = run(*({"MODEL": run_folder, "DATA": data, "OUT": tmp_path / "run"}.get(word, word) for word in arguments))
    assert outcome.status == 2 and cause in outcome.err


def test_too_few_cases_never_raise_a_threshold_and_are_a_problem(data, tmp_path):
    model = convolva.train(data / "train", tmp_path, recall={"disc": 0.98}, **QUICK | {"epochs": 10})
    assert model.config.thresholds["disc"] <= 1 / 3
    assert any("too few to set" in problem for problem in model.evaluate(data / "train", "val").verdict.problems)
