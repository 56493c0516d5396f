"""Each fault is planted in an otherwise healthy run, and must be the only one that is named."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from convolva.data.records import Finding, Sample
from convolva.data.resize import Resize
from convolva.data.store import decode
from convolva.inference.scoring import Scored
from convolva.report.checklist import CHECKLIST
from convolva.report.evidence import Evidence
from convolva.report.run_record import Epoch, RunRecord
from convolva.report.verdict import verdict_on
from convolva.tasks.classify.decoder import ClassifyDecoder
from convolva.tasks.config import Config
from convolva.tasks.decoder import Predictions
from convolva.tasks.options import Options
from convolva.tasks.recipe import Recipe

CONFIG = Config("classify", "lenet", ("a", "b"), Resize(16, 16), (0.5,) * 3, (0.25,) * 3, 0, {"multi_label": False})
RECIPE = Recipe(model="lenet", size=(16, 16), fit="stretch", transfer="none", epochs=6, batch=32, loss="", lr=0.01)
FALLING = [0.7, 0.45, 0.35, 0.31, 0.3, 0.3]
STEEP = [1, 0.9, 0.8, 0.7, 0.6, 0.5]


def evidence(train=FALLING, val=FALLING, fit=0.92, right=0.9, sure=0.9, brightest=255, count=400, **changes):
    pixels = np.random.default_rng(0).integers(brightest, size=(count, 16, 16, 3), dtype=np.uint8)
    samples = [Sample(f"{row}.png", pixels[row], ("ab"[row % 2],)) for row in range(count)]
    chosen = (np.arange(count) + (np.arange(count) >= right * count)) % 2
    store, scores = decode(samples, CONFIG.resize), np.where(np.eye(2)[chosen], sure, 1 - sure)
    predictions = Predictions(ClassifyDecoder(CONFIG), [s.name for s in samples], {"scores": scores}, store.placements)
    scored = Scored.of(CONFIG, store, np.arange(count), [predictions], "test")
    history = [
        Epoch(number, {"loss": ours, "accuracy": fit}, {"loss": theirs, "accuracy": right}, 0.01, number)
        for number, (ours, theirs) in enumerate(zip(train, val, strict=True), 1)
    ]
    best = min(history, key=lambda epoch: epoch.val["loss"])
    validation = replace(scored.evaluation, split="val", intervals=changes.pop("intervals", {}))
    run = RunRecord(Options(), RECIPE, 900, {"a": 450, "b": 450}, history, best, False, [validation], [], [])
    findings, learned = changes.pop("findings", ()), np.arange(count) < changes.pop("learned", 0)
    return Evidence("run", Path("data"), scored, findings, 1300, replace(run, **changes), learned, finds_copies=True)


def test_a_healthy_run_gets_no_advice():
    verdict = verdict_on(evidence())
    assert {check.level for check in verdict.checks.values()} == {"good"}
    assert verdict.approved and verdict.advice == []
    assert verdict.summary.startswith("On 400 test images, its accuracy is 90.0%")


def some(kind, count):
    return [Finding(kind, "", (f"{number}.png",)) for number in range(count)]


@pytest.mark.parametrize(
    ("fault", "topic", "level", "advice"),
    [
        ({"train": STEEP, "val": STEEP, "right": 0.8, "sure": 0.8, "fit": 0.8}, "Length of the run", "note", "s 12"),
        ({"findings": some("leak", 40)}, "Leaks", "warning", "overlap"),
        ({"findings": some("leak", 1)}, "Leaks", "note", "overlap"),
        ({"learned": 40}, "Leaks", "warning", "never seen"),
        ({"learned": 3}, "Leaks", "note", ""),
        ({"intervals": {"accuracy": (0.97, 1.0)}}, "Leaks", "note", "--group"),
        ({"right": 1.0, "sure": 0.99}, "Leaks", "note", "--group"),
        ({"findings": some("unreadable", 300)}, "Images used", "warning", "Mend"),
        ({"findings": some("bad-label", 3)}, "Images used", "note", "Mend"),
        ({"options": Options(recall={"a": 0.99})}, "Recall", "warning", "--folds"),
        ({"options": Options(recall={"a": 0.91})}, "Recall", "note", ""),
    ],
)
def test_each_fault_of_the_outcome_is_named_with_its_cure(fault, topic, level, advice):
    verdict = verdict_on(evidence(**fault))
    assert {name: check.level for name, check in verdict.checks.items() if check.level != "good"} == {topic: level}
    assert advice in verdict.checks[topic].advice and verdict.approved == (level == "note")


@pytest.mark.parametrize(
    ("fault", "topic", "level", "advice"),
    [
        ({"val": [0.7, 0.4, 0.45, 0.5, 0.6, 0.7]}, "Overfitting", "warning", "--weight-decay"),
        ({"fit": 1.0, "right": 0.7, "sure": 0.7}, "Overfitting", "warning", "Add training images"),
        ({"fit": 1.0}, "Overfitting", "note", "Add training images"),
        ({"train": [0.7, 0.4, 1.5, 0.4, 0.3, 0.3]}, "Learning rate", "warning", "--lr 0.001"),
        ({"train": [0.69] * 6}, "Learning rate", "warning", "--lr 0.1"),
        ({"brightest": 12}, "Input normalisation", "warning", "exposure"),
        ({"counts": {"a": 896, "b": 4}}, "Amount of data", "warning", "such as b"),
        ({"count": 30}, "Amount of data", "note", "more images"),
        ({"findings": some("conflict", 1)}, "Labels", "warning", "conflicting"),
        ({"sure": 0.999}, "Confidence", "note", ""),
    ],
)
def test_the_checklist_names_each_fault_and_never_overrules_a_good_result(fault, topic, level, advice):
    planted = evidence(**fault)
    check, verdict = CHECKLIST[topic](planted), verdict_on(planted)
    assert check.level == level and advice in check.advice
    assert {name: one.level for name, one in verdict.checks.items() if one.level != "good"} == {topic: "note"}


def test_what_the_users_threshold_costs_is_not_blamed_on_the_data():
    dropped = replace(evidence(intervals={"accuracy": (0.97, 1.0)}), own_thresholds=False)
    assert verdict_on(dropped).checks["Leaks"].level == "good"
    failing = verdict_on(replace(evidence(right=0.3), own_thresholds=False)).checks["Classes"]
    assert "--threshold that you gave" in failing.text and "own threshold" in failing.advice


@pytest.mark.parametrize(("one_fold", "said"), [(0.8, "90.0% in validation"), (0.94, "94.0% in validation")])
def test_overfitting_is_judged_by_the_whole_validation_unless_a_threshold_lowered_it(one_fold, said):
    best = Epoch(6, {"loss": 0.3, "accuracy": 1.0}, {"loss": 0.3, "accuracy": one_fold}, 0.01, 6)
    assert said in CHECKLIST["Overfitting"](evidence(best=best, options=Options(recall={"a": 0.9}))).text


def test_a_class_just_under_a_half_of_many_is_not_called_too_few():
    check = verdict_on(evidence(right=0.48)).checks["Classes"]
    assert check.level == "note" and "48.0% of 200" in check.text and "few" not in check.text


def test_an_error_above_the_baselines_is_not_called_better(monkeypatch):
    healthy = evidence()
    yardstick, scored, evaluation = (
        replace(healthy.yardstick, errors=("count_error",)),
        healthy.scored,
        healthy.evaluation,
    )
    monkeypatch.setattr(Evidence, "yardstick", yardstick)
    counting = replace(
        evaluation,
        metrics={**evaluation.metrics, "count_error": 3.6},
        intervals={**evaluation.intervals, "count_error": (1.8, 5.4)},
        guess_metrics={**evaluation.guess_metrics, "count_error": 3.4},
    )
    check = verdict_on(replace(healthy, scored=replace(scored, evaluation=counting))).checks["Result"]
    assert check.level == "note" and "count error is 3.60, against 3.40" in check.text


def test_wide_letters_keep_the_columns_of_the_printed_table():
    evaluation = evidence().evaluation
    text = str(replace(evaluation, per_name={"猫猫": {"f1": 0.5}, "abcd": {"f1": 0.5}, "a": {"f1": 0.5}}))
    assert "  猫猫  0.500\n  abcd  0.500\n  a     0.500" in text


def test_a_run_that_diverged_is_not_approved():
    verdict = verdict_on(evidence(diverged=True))
    assert len(verdict.problems) == 2 and "--lr 0.001" in verdict.advice[0]


@pytest.mark.parametrize(
    ("similar", "level", "text"),
    [
        (range(10), "note", "is 89.7%, against 90.0%"),
        (range(300), "warning", "is 60.0%, against 90.0%"),
        (range(400), "warning", "too few"),
    ],
)
def test_the_score_without_similar_images_warns_where_it_is_clearly_lower(similar, level, text):
    whole = evidence()
    check = verdict_on(replace(whole, scored=whole.scored.also_without(np.array(similar)))).checks["Similar images"]
    assert check.level == level and text in check.text


@pytest.mark.parametrize(
    ("right", "count", "words", "blames_labels"),
    [(0.52, 400, "not clearly better", True), (0.62, 400, "only a little better", True), (0.75, 8, "only 8", False)],
)
def test_a_model_that_is_hardly_better_than_a_guess_hears_that_first(right, count, words, blames_labels):
    verdict = verdict_on(evidence(right=right, sure=right, fit=right, count=count))
    assert words in verdict.problems[0] and verdict.advice[0].startswith("Do not rely")
    assert ("Labels" in verdict.checks) == blames_labels
