import numpy as np
import pytest
import torch
from spatial_cases import SIZE, blank_maps, config, dataset, predictions, sample, scorer

from convolva.data.augment import Augmentation
from convolva.errors import InputError
from convolva.tasks.choices import Choices
from convolva.tasks.landmarks.decoder import LandmarksDecoder
from convolva.tasks.landmarks.learner import LandmarksLearner
from convolva.tasks.options import Options

CONFIG = config("landmarks")


def targets(samples, warp, settled=CONFIG):
    learner = LandmarksLearner(settled, None, dataset(samples, mirror=(1, 0)))
    return learner, learner.targets(samples, predictions(settled, samples).placements, warp)


def test_two_peaks_give_one_of_them_and_half_the_score():
    heatmaps = np.full((1, 2, 8, 12), -20, np.float32)
    heatmaps[0, 0, 3, [1, 10]], heatmaps[0, 1, 3, 1] = 9, 9
    arrays = LandmarksDecoder(CONFIG).decode(np, [heatmaps, np.zeros((1, 4, 8, 12), np.float32)])
    np.testing.assert_allclose(arrays["points"], [[[12, 28], [12, 28]]], atol=1e-3)
    np.testing.assert_allclose(arrays["scores"], [[0.5, 1]], atol=1e-3)


def test_a_mirror_swaps_left_and_right_with_their_visibility():
    warp = Augmentation().draw(0, 1, SIZE)
    warp.matrices[:, 0] = -1, 0, 96
    _, moved = targets([sample(points=[("a", 10, 20), ("b", 30, 40, False)])], warp)
    assert moved["points"].tolist() == [[[66, 40], [86, 20]]]
    assert moved["visible"].tolist() == [[False, True]]


def test_an_unlabelled_keypoint_trains_no_position_and_an_unlabelled_image_nothing():
    learner, moved = targets([sample(points=[("a", 10, 20)]), sample()], Augmentation().draw(0, 2, SIZE))
    heatmaps, offsets = (one.requires_grad_() for one in blank_maps(CONFIG, 2))
    learner.loss([heatmaps, offsets], {name: torch.from_numpy(array) for name, array in moved.items()}).backward()
    assert offsets.grad[0, :2].any()
    assert not offsets.grad[0, 2:].any()
    assert heatmaps.grad[0, 1].unique().numel() == 1  # the whole map sinks evenly, which lowers only the score
    assert not heatmaps.grad[1].any()


def test_training_windows_keep_labels_on_their_marks():
    settled, count = config("landmarks", window=[32, 48]), 60
    samples = [sample(points=[("a", 80.5, 12.5), ("b", 84.5, 16.5)])] * count
    pixels = np.zeros((count, *SIZE, 3), np.uint8)
    pixels[:, 11:14, 79:82] = 255
    warp = Augmentation(rotate=180, scale=(0.9, 1.2), border="black").draw(0, count, SIZE)
    learner, _ = targets(samples, warp, settled)
    warp = learner.crop(samples, predictions(settled, samples).placements, warp, (0,))
    points, images = targets(samples, warp, settled)[1]["points"][:, 0], warp.images(pixels)
    seen = np.flatnonzero(np.isfinite(points[:, 0]))
    x, y = points[seen].astype(int).T
    assert images.shape == (count, 32, 48, 3)
    assert 0.7 * count < len(seen) < count
    assert images[seen, y, x].min() > 200


def test_only_a_small_subject_is_trained_in_windows():
    def window(span, **options):
        samples = [sample(points=[("a", 10, 10), ("b", 10 + span, 10)], size=(480, 640))] * 9
        return LandmarksLearner.propose(dataset(samples), None, Options(**options), Choices()).settings["window"]

    assert window(100)
    assert not any([window(500), window(0), window(100, loss="squared"), window(100, model="mobilenet_v3_large")])


def test_metrics():
    samples = [sample("near", points=[("a", 10, 10), ("b", 70, 10)]), sample("far", points=[("b", 20, 20)])]
    points = [[(13, 14), (70, 11)], [(0, 0), (32, 20)]]
    scored = scorer(CONFIG, samples, points=points, scores=[[0.9, 0.8], [0.1, 0.7]])
    evaluation = scored.evaluate()
    assert evaluation.metrics == pytest.approx(
        {"pixel_error": 6, "pck": 2 / 3, "median_pixel_error": 5, "score_visible": 0.8, "score_hidden": 0.1}
    )
    assert evaluation.per_name["b"] == pytest.approx({"images": 2, "pixel_error": 6.5, "pck": 0.5})
    # Each `b` is guessed where the other is, and the only `a` at the centre of its image.
    assert evaluation.guess_metrics["pixel_error"] == pytest.approx((2 * np.hypot(50, 10) + np.hypot(38, 22)) / 3)
    assert evaluation.worst[0].message == "b is 12.0 pixels off"


def test_images_without_points_cannot_be_scored():
    scored = scorer(CONFIG, [sample()], points=np.zeros((1, 2, 2)), scores=np.zeros((1, 2)))
    with pytest.raises(InputError, match="labelled point"):
        scored.evaluate()
