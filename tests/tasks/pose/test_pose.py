"""The loss against the decoder, and the scores against pycocotools."""

from dataclasses import replace

import numpy as np
import pytest
import spatial_cases
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from spatial_cases import SIZE, blank_maps, config, sample

from convolva.data.augment import Augmentation
from convolva.data.records import Box, Instance, Keypoint
from convolva.inference.scoring import Scored
from convolva.tasks.pose.decoder import PoseDecoder
from convolva.tasks.pose.learner import PoseLearner

SIDED = "eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"
PERSON = ["nose", *(f"{side}_{part}" for part in SIDED for side in ("left", "right"))]


def animal(label, *points):
    """Each point is a name, x, y and perhaps whether it is visible."""
    places = np.array([point[1:3] for point in points])
    return Instance(label, Box(*places.min(0) - 3, *places.max(0) + 3), tuple(Keypoint(*point) for point in points))


def posed(*instances, name="x.png"):
    return replace(sample(name), instances=instances)


def learner_of(settled, samples, mirror=()):
    dataset = spatial_cases.dataset(samples, mirror=mirror)
    return PoseLearner(settled, None, replace(dataset, keypoints=tuple(settled.settings["keypoints"])))


def test_maps_that_minimise_the_loss_decode_to_the_labels():
    """The first two overlap, with each one's `q` nearer to the other's centre."""
    animals = [
        animal("a", ("p", 10.3, 12.1), ("q", 52.5, 30.2)),
        animal("b", ("p", 75.7, 40.4), ("q", 30.9, 33.3)),
        animal("a", ("p", 12.0, 55.5), ("q", 24.4, 50.0, False)),
    ]
    settled, samples = config("pose"), [posed(*animals)]
    learner, placement = learner_of(settled, samples), settled.resize.place(*SIZE[::-1])
    targets = learner.targets(samples, [placement], Augmentation().draw(0, 1, SIZE))
    maps = [one.requires_grad_() for one in blank_maps(settled, 1)]
    optimizer = torch.optim.Adam(maps, 0.3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)
    for _ in range(300):
        optimizer.zero_grad()
        learner.loss(maps, {name: torch.tensor(one.tolist()) for name, one in targets.items()}).backward()
        optimizer.step()
        schedule.step()
    (result,) = PoseDecoder(settled).predictions(["x"], [one.detach().numpy() for one in maps], [placement]).results()
    found = sorted(result.objects, key=lambda one: one.points["p"][1])
    assert [one.label for one in found] == ["a", "b", "a"]
    for ours, theirs in zip(found, animals, strict=True):
        assert np.ravel(list(ours.points.values())) == pytest.approx(
            np.ravel([(p.x, p.y) for p in theirs.points]), abs=0.3
        )
        assert [score > 0.5 for score in ours.scores.values()] == [point.visible for point in theirs.points]


@given(st.integers(0, 999))
def test_a_turned_box_still_fits_its_points_and_a_mirror_swaps_them(seed):
    samples, settled = [posed(animal("a", ("p", 38, 22), ("q", 58, 42)))], config("pose")
    warp = Augmentation(rotate=180, mirror=True).draw(seed, 1, SIZE)
    targets = learner_of(settled, samples, (1, 0)).targets(samples, [settled.resize.place(96, 64)], warp)
    points = targets["points"][0, 0, :, :2]
    assert targets["boxes"][0, 0] == pytest.approx([*points.min(0) - 3, *points.max(0) + 3], abs=1e-3)
    assert points[int(warp.mirrored[0])] == pytest.approx(warp.matrices[0] @ (38, 22, 1), abs=1e-3)


@pytest.mark.parametrize("names", [PERSON, ["p", "q", "r"]], ids=["COCO's", "others"])
@pytest.mark.parametrize("seed", range(3))
def test_oks_map_is_that_of_pycocotools(names, seed):
    rng, shape = np.random.default_rng(seed), (20, 3)
    truth = rng.uniform(15, 45, (*shape, 1, 2)) + rng.uniform(-12, 12, (*shape, len(names), 2))
    points = (truth + rng.normal(0, rng.uniform(0.2, 2.5, (*shape, 1, 1)), truth.shape)).clip(0, 60).round(2)
    labelled = (rng.random(truth.shape[:3]) < 0.8) & (rng.random((*shape, 1)) < 0.9)
    boxes, scores, classes = (
        np.concatenate([truth.min(2), truth.max(2)], -1),
        rng.random(shape),
        rng.integers(2, size=shape),
    )
    samples, annotations, results = [], [], []
    for image in range(shape[0]):
        instances = []
        for row in np.ndindex(shape[1]):
            at, common = (image, *row), {"image_id": image, "category_id": int(classes[image][row])}
            own = tuple(Keypoint(name, *truth[at][k]) for k, name in enumerate(names) if labelled[at][k])
            instances.append(Instance("ab"[classes[at]], box := Box(*boxes[at]), own))
            annotations.append(
                common
                | {
                    "id": len(annotations) + 1,
                    "keypoints": np.c_[truth[at], 2 * labelled[at]].ravel(),
                    "iscrowd": not own,
                }
                | {
                    "num_keypoints": len(own),
                    "area": 0.53 * box.area,
                    "bbox": [*box[:2], *np.subtract(box[2:], box[:2])],
                }
            )
            results.append(
                common | {"score": scores[at], "keypoints": np.c_[points[at], points[at][:, 0]].ravel().tolist()}
            )
        samples.append(posed(*instances, name=str(image)))
    coco = COCO()
    images, categories = [{"id": i} for i in range(shape[0])], [{"id": 0}, {"id": 1}]
    coco.dataset = {"info": {}, "images": images, "categories": categories, "annotations": annotations}
    coco.createIndex()
    theirs = COCOeval(coco, coco.loadRes(results), "keypoints")
    if names != PERSON:
        theirs.params.kpt_oks_sigmas = np.full(3, 0.05)
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    arrays = {"boxes": boxes, "scores": scores, "classes": classes, "points": points, "point_scores": points[..., 0]}
    ours = spatial_cases.scorer(config("pose", keypoints=names), samples, **arrays).evaluate().metrics
    assert [ours["OKS_mAP"], ours["OKS_mAP50"]] == pytest.approx(theirs.stats[:2]) and 0.02 < ours["OKS_mAP"] < 0.9


def test_the_pixel_error_counts_a_bad_pose_and_recall_a_missed_one():
    samples = [posed(animal("a", ("p", 10, 10), ("q", 50, 10)), animal("a", ("p", 80, 55), ("q", 90, 55)))]
    arrays = {"boxes": [[[7, 7, 53, 13]]], "scores": [[0.9]], "classes": [[0]], "point_scores": [[[1, 1]]]}
    metrics = (
        spatial_cases.scorer(config("pose"), samples, points=[[[[13, 14], [50, 25]]]], **arrays).evaluate().metrics
    )
    assert (metrics["pixel_error"], metrics["recall"]) == (10, 0)


def test_intervals_widen_around_their_figures_for_related_images():
    samples = [posed(animal("a", ("p", 10, 10), ("q", 50, 10)), name=str(image)) for image in range(8)]
    points = np.array([(10, 10), (50, 10)]) + np.linspace(1.5, 2, 8).reshape(8, 1, 1, 1)
    arrays = {"boxes": [[[7, 7, 53, 13]]] * 8, "scores": [[0.9]] * 8, "classes": [[0]] * 8}
    scorer = spatial_cases.scorer(config("pose"), samples, points=points, point_scores=np.ones((8, 1, 2)), **arrays)
    alone = scorer.evaluate()
    related = Scored(None, None, [], alone, scorer).in_groups(np.arange(8) // 4).evaluation
    low, high = related.intervals["pixel_error"]
    assert low < alone.intervals["pixel_error"][0] < alone.intervals["pixel_error"][1] < high
    assert related.intervals["pck"][0] < alone.intervals["pck"][0] < alone.metrics["pck"] == 1
