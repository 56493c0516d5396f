import itertools
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from spatial_cases import config, predictions, sample, scorer

from convolva.errors import InputError
from convolva.tasks.detect.decoder import DetectedObject
from convolva.tasks.spatial.matching import match

CONFIG = config("detect")


def noisy(seed, images=8):
    """Labels, some of them crowds, and predictions that are a little off, doubled or of the wrong class."""
    rng = np.random.default_rng(seed)
    low = rng.uniform(3, 35, (images, 6, 2))
    boxes, classes = (
        np.concatenate([low, low + rng.uniform(15, 25, low.shape)], -1),
        rng.integers(2, size=(images, 6)),
    )
    samples = [
        sample(f"{row}.png", [("ab"[classes[row, k]], *boxes[row, k], k == 4) for k in range(rng.integers(1, 7))])
        for row in range(images)
    ]
    boxes, classes = np.tile(boxes, (1, 2, 1)), np.tile(classes, (1, 2))
    arrays = {
        "boxes": boxes + rng.uniform(-3, 3, boxes.shape),
        "classes": classes ^ (rng.random(classes.shape) < 0.2),
        "scores": -np.sort(-rng.uniform(0.06, 1, classes.shape)),
    }
    return samples, arrays


def cocoeval(samples, found, limits=(1, 10, 100)):
    def entry(row, label, x0, y0, x1, y1):
        return {"image_id": row, "category_id": "ab".index(label), "bbox": [x0, y0, x1 - x0, y1 - y0], "area": 1}

    truth = COCO()
    labelled = [(row, instance) for row, one in enumerate(samples) for instance in one.instances]
    truth.dataset = {
        "images": [{"id": row} for row in range(len(samples))],
        "categories": [{"id": 0}, {"id": 1}],
        "annotations": [
            entry(row, one.label, *one.box) | {"id": k, "iscrowd": one.ignore}
            for k, (row, one) in enumerate(labelled, 1)
        ],
    }
    truth.createIndex()
    found = [entry(row, o.label, *o.box) | {"score": o.score} for row, objects in enumerate(found) for o in objects]
    coco = COCOeval(truth, truth.loadRes(found), "bbox")
    coco.params.maxDets = limits
    coco.evaluate()
    coco.accumulate()
    return coco


def official(samples, results):
    coco = cocoeval(samples, [result.objects for result in results])
    coco.summarize()
    return coco.stats[:2]


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_map_and_its_bootstrap_are_what_pycocotools_summarises(seed):
    samples, arrays = noisy(seed)
    results = predictions(CONFIG, samples, **arrays).results(0)
    assert list(scorer(CONFIG, samples, **arrays).metrics().values()) == pytest.approx(official(samples, results))

    rows = np.random.default_rng(seed).integers(len(samples), size=len(samples))
    levels = match([result.objects for result in results], samples, "ab").resampled(rows)
    expected = official([samples[row] for row in rows], [results[row] for row in rows])
    assert (levels.mean(), levels[0]) == pytest.approx(expected)


def packed(rng, count, room):
    """Boxes on a coarse grid, so that overlaps tie and fall exactly on the levels."""
    low = rng.integers(room, size=(count, 2))
    boxes = np.hstack([low, low + rng.integers(3, 6, (count, 2))]).tolist()
    return list(zip(rng.choice(["a", "b"], count).tolist(), boxes, strict=True))


@given(st.integers(0, 1000), st.integers(0, 30), st.integers(1, 250), st.integers(1, 6))
def test_every_curve_is_that_of_pycocotools_through_ties_crowds_and_its_limit(seed, labels, claims, room):
    rng = np.random.default_rng(seed)
    samples = [
        sample(boxes=[(name, *box, rng.random() < 0.1) for name, box in packed(rng, count, room)])
        for count in (labels, labels // 3, 0)
    ]
    found = [
        [DetectedObject(name, rng.integers(1, 6) / 5, box) for name, box in packed(rng, count, room)]
        for count in (claims, claims // 9, 2)
    ]
    expected = cocoeval(samples, found, [100]).eval["precision"][..., 0, 0]
    np.testing.assert_allclose(np.nan_to_num(match(found, samples, "ab").precision, nan=-1), expected)


def test_a_crowded_image_scores_as_in_pycocotools_with_its_limit_raised():
    rng = np.random.default_rng(0)
    samples = [sample(boxes=[("a", *box) for _, box in packed(rng, 140, 12)])]
    found = [[DetectedObject("a", rng.random(), box) for _, box in packed(rng, 300, 12)]]
    expected = cocoeval(samples, found, [280]).eval["precision"][..., 0, 0, 0]
    np.testing.assert_allclose(match(found, samples, "ab").precision[..., 0], expected)


def test_the_python_that_scoring_runs_grows_only_in_proportion_to_an_images_boxes():
    def lines_run(count):
        corners = [(x, y, x + 12, y + 12) for y, x in (16 * np.stack(divmod(np.arange(count), 60), 1)).tolist()]
        scores = np.random.default_rng(0).random(count).tolist()
        found = [DetectedObject("a", score, box) for score, box in zip(scores, corners, strict=True)]
        samples, lines, before = [sample(boxes=[("a", *box) for box in corners])], itertools.count(), sys.gettrace()

        def trace(*_):
            next(lines)
            return trace

        sys.settrace(trace)
        try:
            matches = match([found], samples, "a")
        finally:
            sys.settrace(before)
        assert matches.right.all() and matches.right.shape == (10, count)
        return next(lines)

    assert lines_run(3000) <= 10 * lines_run(300)


def test_scoring_neither_prints_nor_replaces_standard_output(capsys):
    samples, arrays = noisy(0)
    found, streams = [result.objects for result in predictions(CONFIG, samples, **arrays).results(0)], set()
    sys.setprofile(lambda *_: streams.add(sys.stdout))  # as another thread would find it at any moment
    try:
        match(found, samples, "ab")
    finally:
        sys.setprofile(None)
    assert streams == {sys.stdout}
    assert capsys.readouterr().out == ""


def test_the_chosen_threshold_finds_as_many_as_are_labelled():
    samples, arrays = noisy(0, images=30)
    chosen = replace(CONFIG, threshold=scorer(CONFIG, samples, **arrays).threshold())
    metrics = scorer(chosen, samples, **arrays).evaluate().metrics
    assert metrics["found"] == metrics["labelled"] == sum(len(one.classes) for one in samples)


def test_counts_and_mistakes():
    samples = [sample("right", [("a", 0, 0, 20, 20)]), sample("wrong", [("a", 0, 0, 20, 20), ("c", 40, 0, 60, 20)])]
    boxes = [[[0, 0, 20, 20], [70, 30, 90, 50]]] * 2
    scored = scorer(CONFIG, samples, boxes=boxes, classes=[[0, 1]] * 2, scores=[[0.9, 0.2], [0.9, 0.8]])
    evaluation = scored.evaluate()
    assert evaluation.metrics == pytest.approx(
        {
            "mAP50-95": 0.5,
            "mAP50": 0.5,
            "precision": 2 / 3,
            "recall": 2 / 3,
            "found": 3,
            "labelled": 3,
            "count_error": 0,
        }
    )
    assert [(one.image, one.badness) for one in evaluation.worst] == [("wrong", 2)]
    assert evaluation.per_name["c"]["recall"] == 0
    assert "count as missed: c" in evaluation.notes[0]


def test_more_objects_than_cocos_limit_can_all_be_found():
    boxes = [[x, y, x + 4, y + 4] for x in range(0, 96, 6) for y in range(0, 60, 6)]
    samples = [sample(boxes=[("a", *box) for box in boxes])]
    scored = scorer(CONFIG, samples, boxes=[boxes], classes=[[0] * 160], scores=[[0.9] * 160])
    evaluation = scored.evaluate()
    assert evaluation.metrics["mAP50"] == pytest.approx(1)
    assert max(evaluation.intervals[name][0] for name in ("recall", "mAP50")) < 0.99  # 160 of 160 is not certainty


@pytest.mark.parametrize(("boxes", "expected"), [([], None), ([("a", 0, 0, 9, 9)], 0)])
def test_finding_nothing(boxes, expected):
    samples = [sample(boxes=boxes), sample()]
    scored = scorer(CONFIG, samples, boxes=np.zeros((2, 1, 4)), classes=[[0]] * 2, scores=[[0.0]] * 2)
    assert scored.evaluate().json()["metrics"]["mAP50"] == expected
    assert scored.threshold() > 0


def test_labels_with_no_known_class_are_refused():
    samples, arrays = noisy(0)
    other = replace(CONFIG, names=("x", "y"))
    with pytest.raises(InputError, match="knows none"):
        scorer(other, samples, **arrays).evaluate()


def test_the_baseline_is_not_told_the_only_box_of_a_class():
    samples = [sample(f"{row}.png", [(name, 5, 5, 30, 30, False)]) for row, name in enumerate("aab")]
    evaluation = scorer(CONFIG, samples, **noisy(0, images=3)[1]).evaluate()
    assert evaluation.guess_metrics["mAP50"] == pytest.approx(0.5)
