"""Against scikit-learn, on the masks that a user gets."""

from dataclasses import replace

import mask_cases
import numpy as np
import pytest
import spatial_cases
from scipy import special
from sklearn import metrics

from convolva.data.outlines import painted
from convolva.data.resize import Placement
from convolva.tasks.semantic.decoder import SemanticDecoder
from convolva.tasks.semantic.scorer import SemanticScorer


@pytest.fixture(scope="module")
def case():
    return mask_cases.noisy("semantic", 12, np.random.default_rng(0))


@pytest.mark.parametrize("threshold", [0.5, 0.9, {"a": 0.2, None: 0.7}], ids=str)
def test_the_figures_are_scikit_learns_without_the_void_pixels(case, threshold):
    config, samples, predictions = case
    truth = np.ravel([painted(one, [" ab".index(i.label) for i in one.instances], 96, 64) for one in samples])
    found = np.ravel([result.mask for result in predictions.results(threshold)])
    truth, found = truth[truth >= 0], found[truth >= 0]
    scorer = SemanticScorer.over(config.at(threshold), [predictions], samples)
    scores = {"mIoU": metrics.jaccard_score, "dice": metrics.f1_score}
    scores |= {"precision": metrics.precision_score, "recall": metrics.recall_score}
    expected = {name: score(truth, found, labels=[1, 2], average="macro") for name, score in scores.items()}
    evaluation = scorer.evaluate()
    assert evaluation.metrics == pytest.approx(expected | {"pixel_accuracy": metrics.accuracy_score(truth, found)})
    assert [one["IoU"] for one in evaluation.per_name.values()] == pytest.approx(
        metrics.jaccard_score(truth, found, average=None)
    )
    constant = (metrics.jaccard_score(truth, 0 * truth + label, labels=[1, 2], average="macro") for label in (1, 2))
    assert evaluation.guess_metrics["mIoU"] == pytest.approx(max(constant))


def test_calibration_brings_scores_nearer_to_how_often_they_are_right(case):
    config, samples, predictions = case
    before = SemanticScorer.over(config, [predictions], samples)
    config = replace(config, calibration=before.calibration())
    after = SemanticScorer.over(config, [predictions.decoded_by(SemanticDecoder(config))], samples)
    assert after.claims().error < before.claims().error / 2


def test_at_a_half_a_pixel_has_the_argmax_of_its_logits():
    logits = np.random.default_rng(0).normal(0, 4, (4, 50, 70)).astype(np.float32)
    decoder, placement = SemanticDecoder(spatial_cases.config("semantic", "wxyz")), Placement.unchanged(70, 50)
    arrays = decoder.assembled(np.split(logits[1:] - logits[0], [7, 30], 1), placement)
    result = decoder.result("x", arrays, placement)
    np.testing.assert_array_equal(result.mask, logits.argmax(0))
    assert list(result.areas.values()) == np.bincount(result.mask.ravel()).tolist()


def test_no_pixel_is_rounded_across_a_calibrated_threshold():
    logits = np.random.default_rng(1).normal(0, 2, (2, 50, 70)).astype(np.float32)
    config = replace(spatial_cases.config("semantic", "xyz"), calibration=(0.7, -0.4)).at({"y": 0.23, None: 0.81})
    decoder, placement = SemanticDecoder(config), Placement.unchanged(70, 50)
    arrays = decoder.calibrated(np, decoder.assembled([logits], placement))
    best, scores = logits.argmax(0), special.expit(0.7 * logits.max(0) - 0.4)
    expected = (best + 1) * (scores >= np.array([0.23, 0.81])[best])
    np.testing.assert_array_equal(decoder.result("x", arrays, placement).mask, expected)
