"""Targets, loss, decoder and result are four accounts of one geometry, and must agree."""

import numpy as np
import pytest
import torch
from spatial_cases import SIZE, blank_maps, config, dataset, predictions, sample

from convolva import tasks
from convolva.data.augment import Augmentation
from convolva.tasks.spatial import cells

CASES = [
    ("localize", "heatmap"),
    ("localize", "squared"),
    ("landmarks", "heatmap"),
    ("landmarks", "squared"),
    ("detect", "focal"),
    ("detect", "factorised"),
]


def configured(task, loss):
    """A detector has one loss, and two heads."""
    return config(task, factorised=loss == "factorised") if task == "detect" else config(task, loss=loss)


def fitted(task, loss, samples):
    """The results that are decoded from maps which were fitted, as free numbers, to these labels."""
    settled = configured(task, loss)
    learner = tasks.named(task).learner(settled, None, dataset(samples))
    placements = predictions(settled, samples).placements
    targets = learner.targets(samples, placements, Augmentation().draw(0, len(samples), SIZE))
    targets = {name: torch.from_numpy(array) for name, array in targets.items()}
    maps = [one.requires_grad_() for one in blank_maps(settled, len(samples))]
    steps = 120
    optimizer = torch.optim.Adam(maps, betas=(0.8, 0.9))
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.3 * (1 - step / steps) ** 2
        optimizer.zero_grad()
        learner.loss(maps, targets).backward()
        optimizer.step()
    arrays = tasks.named(task).decoder(settled).decode(np, [one.detach().numpy() for one in maps])
    return predictions(settled, samples, **arrays).results()


@pytest.mark.parametrize("loss", ["heatmap", "squared"])
def test_a_localizer_gives_back_its_labels(loss):
    box = 31.5, 20, 150, 90.25
    found, empty = fitted("localize", loss, [sample(boxes=[("b", *box)], size=(100, 200)), sample()])
    assert (found.present, found.label) == (True, "b")
    assert found.box == pytest.approx(box, abs=0.5)
    assert empty.json() == {
        "image": "x.png",
        "present": False,
        "label": None,
        "score": pytest.approx(0, abs=0.05),
        "box": None,
    }


@pytest.mark.parametrize("loss", ["heatmap", "squared"])
def test_keypoints_come_back_to_a_fraction_of_a_pixel_and_hidden_ones_score_low(loss):
    samples = [
        sample(points=[("a", 13.3, 150.6), ("b", 99.5, 0.4, False)], size=(200, 100)),
        sample(points=[("b", 40.25, 31.75)]),
    ]
    both, one = fitted("landmarks", loss, samples)
    assert [*both.points["a"], *both.points["b"], *one.points["b"]] == pytest.approx(
        [13.3, 150.6, 99.5, 0.4, 40.25, 31.75], abs=0.2
    )
    assert min(both.scores["a"], one.scores["b"]) > 0.8
    assert max(both.scores["b"], one.scores["a"]) < 0.2


@pytest.mark.parametrize("head", ["focal", "factorised"])
def test_a_detector_gives_back_its_labels(head):
    boxes = [("a", 4, 6, 60, 70), ("a", 40, 30, 110, 96), ("b", 150, 100, 166, 118)]
    found, empty = fitted("detect", head, [sample(boxes=boxes, size=(128, 192)), sample()])
    objects = sorted(found.objects, key=lambda one: one.box)
    assert [one.label for one in objects] == ["a", "a", "b"]
    np.testing.assert_allclose([one.box for one in objects], [box[1:] for box in boxes], atol=0.75)
    assert (found.describe(), empty.describe(), empty.rows()) == ("2 a, 1 b", "nothing", [{}])


@pytest.mark.parametrize(("task", "loss"), CASES)
def test_numpy_and_torch_decode_alike(task, loss):
    settled = configured(task, loss)
    torch.manual_seed(0)
    maps = [torch.randn_like(one) for one in blank_maps(settled, 3)]
    decoder = tasks.named(task).decoder(settled)
    ours, theirs = decoder.decode(np, [one.numpy() for one in maps]), decoder.decode(torch, maps)
    assert list(ours) == list(theirs)
    for name, array in ours.items():
        np.testing.assert_allclose(array, theirs[name], atol=1e-3)


@pytest.mark.parametrize(("task", "loss"), CASES)
def test_a_batch_without_labels_has_finite_gradients(task, loss):
    settled, samples = configured(task, loss), [sample(), sample()]
    learner = tasks.named(task).learner(settled, None, dataset(samples))
    targets = learner.targets(samples, predictions(settled, samples).placements, Augmentation().draw(0, 2, SIZE))
    maps = [one.requires_grad_() for one in blank_maps(settled, 2)]
    learner.loss(maps, {name: torch.from_numpy(array) for name, array in targets.items()}).backward()
    assert all(one.grad.isfinite().all() for one in maps)


@pytest.mark.parametrize(("task", "loss"), CASES)
def test_extreme_maps_give_finite_answers_with_the_decoders_columns(task, loss):
    settled = configured(task, loss)
    rng, decoder = np.random.default_rng(0), tasks.named(task).decoder(settled)
    maps = [rng.normal(0, 300, one.shape).astype(np.float32) for one in blank_maps(settled, 1)]
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        arrays = decoder.decode(np, maps)
    assert all(np.isfinite(array).all() for array in arrays.values())
    (result,) = predictions(settled, [sample()], **arrays).results(0)
    assert set(result.rows()[0]) == set(decoder.columns)


@pytest.mark.parametrize("size", [(8, 12), (7, 5), (2, 3)])
def test_maps_are_resized_as_pytorch_resizes_them(size):
    maps = torch.randn(2, 3, 4, 6)
    expected = torch.nn.functional.interpolate(maps, size, mode="bilinear")
    np.testing.assert_allclose(cells.resized(np, maps.numpy(), np.zeros(size)), expected, atol=1e-5)
