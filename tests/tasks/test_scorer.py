"""What holds for every task's scorer."""

from dataclasses import replace
from functools import cache
from itertools import pairwise

import mask_cases
import numpy as np
import pytest
import spatial_cases
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from spatial_cases import SIZE, predictions, sample

from convolva import tasks
from convolva.data.records import Keypoint, Sample
from convolva.data.resize import Resize
from convolva.tasks.calibration import UNCHANGED
from convolva.tasks.config import Config
from convolva.tasks.scorer import design_effect, inflated, proportion_interval

COUNT = 48


def classified(rng, multi_label):
    config = Config("classify", "", tuple("abc"), Resize(*SIZE), (0,), (1,), settings={"multi_label": multi_label})
    truth = rng.random((COUNT, 3)) < 0.4 if multi_label else np.eye(3, dtype=bool)[rng.integers(3, size=COUNT)]
    labels = [tuple(np.array(config.names)[row].tolist()) for row in truth]
    samples = [Sample(f"{row}.png", np.zeros((8, 8, 3)), names) for row, names in enumerate(labels)]
    return config, samples, {"scores": softmax(truth + rng.normal(size=truth.shape), 1)}


def cornered(one):
    return replace(one, points=(Keypoint("p", *one.box[:2]), Keypoint("q", *one.box[2:])))


def located(rng, task):
    """Images of two sizes, some of them empty, and answers that are near their labels more often than not."""
    scales, counts = rng.integers(1, 3, COUNT), np.arange(COUNT) % 3
    low = rng.uniform(5, 30, (COUNT, 2, 2))
    boxes, classes = np.concatenate([low, low + rng.uniform(15, 25, low.shape)], -1), rng.integers(2, size=(COUNT, 2))
    samples = []
    for row, (scale, count) in enumerate(zip(scales, counts, strict=True)):
        if task == "landmarks":
            labels = {"points": [("ab"[k], *boxes[row, 0, 2 * k : 2 * k + 2] * scale) for k in range(count)]}
        else:
            labels = {"boxes": [("ab"[classes[row, k]], *boxes[row, k] * scale) for k in range(count)]}
        samples.append(sample(f"{row}.png", size=(SIZE[0] * scale, SIZE[1] * scale), **labels))
    if task == "pose":
        samples = [replace(one, instances=tuple(map(cornered, one.instances))) for one in samples]
    boxes = boxes + rng.normal(0, 1.5, boxes.shape)
    scores = 0.1 + 0.6 * rng.random((COUNT, 2)) + 0.25 * (np.arange(2) < counts[:, None])
    arrays = {
        "localize": {"presence": scores[:, 0], "box": boxes[:, 0], "classes": np.eye(2)[classes[:, 0]]},
        "landmarks": {"points": boxes[:, 0].reshape(-1, 2, 2), "scores": scores},
        "detect": {"boxes": boxes, "scores": scores, "classes": classes},
    }
    arrays["pose"] = arrays["detect"] | {"points": boxes.reshape(-1, 2, 2, 2), "point_scores": np.ones((COUNT, 2, 2))}
    return spatial_cases.config(task), samples, arrays[task]


@cache
def case(name):
    rng = np.random.default_rng(0)
    if name in ("semantic", "segment"):
        config, samples, answers = mask_cases.noisy(name, COUNT, rng)
        return config, samples, answers.arrays
    return classified(rng, name != "classify") if name in ("classify", "multi-label") else located(rng, name)


def batch(name, start, stop):
    config, samples, arrays = case(name)
    return predictions(config, samples[start:stop], **{key: array[start:stop] for key, array in arrays.items()})


def answers(scorer):
    claims = scorer.claims()
    figures = scorer.metrics(), scorer.evaluate().json(), scorer.calibration(), scorer.threshold()
    return *figures, claims.scores.tolist(), claims.right.tolist()


@cache
def at_once(name):
    config, samples, _ = case(name)
    scorer = tasks.named(config.task).scorer.over(config, [batch(name, 0, COUNT)], samples)
    assert scorer.calibration() != UNCHANGED and scorer.evaluate().worst  # so there is something to compare
    return answers(scorer)


@pytest.mark.parametrize("name", [*tasks.TASKS, "multi-label"])
@settings(max_examples=6)
@given(cuts=st.sets(st.integers(1, COUNT - 1), min_size=1))
def test_any_division_into_batches_scores_as_one_batch_does(name, cuts):
    config, samples, _ = case(name)
    batches = (batch(name, *ends) for ends in pairwise([0, *sorted(cuts), COUNT]))
    assert answers(tasks.named(config.task).scorer.over(config, batches, samples)) == at_once(name)


@pytest.mark.parametrize("name", [*tasks.TASKS, "multi-label"])
def test_asking_between_batches_changes_no_later_answer(name):
    config, samples, _ = case(name)
    scorer, so_far = tasks.named(config.task).scorer(config), []
    for start, stop in pairwise([0, 7, 8, COUNT]):
        scorer.update(batch(name, start, stop), samples[start:stop])
        so_far.append(scorer.metrics())
    assert so_far[0] != so_far[-1] and answers(scorer) == at_once(name)


@given(st.integers(20, 400), st.floats(0, 1), st.sampled_from([1, 2, 9]))
def test_an_inflated_share_has_wilsons_interval_for_fewer_images(count, share, variance):
    value = round(share * count) / count
    ours = inflated(proportion_interval(value * count, count), value, variance, share=True)
    assert ours == pytest.approx(proportion_interval(value * count / variance, count / variance), abs=1e-6)


@pytest.mark.parametrize("alike", [0, 0.5, 1])
def test_the_design_effect_is_how_much_more_the_mean_of_grouped_errors_varies(alike):
    rng, groups = np.random.default_rng(0), np.arange(200) // 5
    draws = [alike**0.5 * rng.normal(size=40)[groups] + (1 - alike) ** 0.5 * rng.normal(size=200) for _ in range(400)]
    measured = 200 * np.var([errors.mean() for errors in draws])
    assert np.mean([design_effect(errors, groups) for errors in draws]) == pytest.approx(measured, rel=0.2)
