"""How good poses are: COCO's mean average precision by object keypoint similarity (OKS), and the error in pixels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from convolva.data.instances import box_table, keypoint_table
from convolva.data.records import Sample
from convolva.tasks.evaluation import Evaluation
from convolva.tasks.pose.decoder import PoseDecoder, PosedObject
from convolva.tasks.pose.settings import PoseSettings
from convolva.tasks.scorer import bootstrap_interval, widened
from convolva.tasks.spatial.boxes import area
from convolva.tasks.spatial.object_scorer import ObjectScorer
from convolva.tasks.spatial.objects import DetectedObject
from convolva.tasks.spatial.points import point_figures
from convolva.tasks.spatial.scoring import mean, mean_of_others, unknown_classes

if TYPE_CHECKING:
    from convolva.data.records import Instance
    from convolva.tasks.decoder import Predictions

SIGMA = 0.05  # of a keypoint, relative to its object's size, unless all are COCO's for a person
FILLED = 0.53  # the share of its box that is taken for an object's area, as for CrowdPose
_SIDED = {
    "eye": 0.025,
    "ear": 0.035,
    "shoulder": 0.079,
    "elbow": 0.072,
    "wrist": 0.062,
    "hip": 0.107,
    "knee": 0.087,
    "ankle": 0.089,
}
COCO_SIGMAS = {"nose": 0.026} | {
    f"{side}_{part}": sigma for part, sigma in _SIDED.items() for side in ("left", "right")
}


class PoseScorer(ObjectScorer[PoseSettings]):
    settings_type = PoseSettings
    decoder_type = PoseDecoder
    measure = "OKS"
    headlines = "OKS_mAP", "OKS_mAP50"

    def update(self, predictions: Predictions, samples: Sequence[Sample]) -> None:
        """As in COCO, an object without a labelled point is neither missed nor found."""
        known = set(self.settings.keypoints)

        def scored(one: Instance) -> Instance:
            return one if any(point.name in known for point in one.points) else replace(one, ignore=True)

        super().update(predictions, [replace(one, instances=tuple(map(scored, one.instances))) for one in samples])

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"pixel_error": mean(self._figures()[1]["pixel_error"])}

    def evaluate(self) -> Evaluation:
        labelled = (point.name for sample in self.samples for one in sample.instances for point in one.points)
        notes = unknown_classes(labelled, self.settings.keypoints, "are not scored")
        evaluation, (images, figures) = super().evaluate(), self._figures()
        errors, count = figures["pixel_error"], len(self.samples)
        ours, intervals = {name: mean(values) for name, values in figures.items()}, {}
        if np.isfinite(errors).any():
            ours["median_pixel_error"] = float(np.nanmedian(errors))
        for name, values in figures.items() if len(set(images)) > 1 else ():
            sums, counts = (
                np.bincount(images, one.sum(1), count) for one in (np.nan_to_num(values), np.isfinite(values))
            )
            intervals[name] = _interval(sums[counts > 0], counts[counts > 0])
        if intervals:
            intervals["pck"] = widened(intervals["pck"], int(np.nansum(figures["pck"])), np.isfinite(errors).sum())
        first = {name: evaluation.metrics[name] for name in self.headlines}
        by_keypoint = {name: mean(column) for name, column in zip(self.settings.keypoints, errors.T, strict=True)}
        return replace(
            evaluation,
            metrics=first | ours | dict(evaluation.metrics),
            intervals={**evaluation.intervals, **intervals},
            guess="always each class's mean pose in the other images, and the median count",
            details={**evaluation.details, "pixel_error": by_keypoint},
            notes=[*evaluation.notes, *notes],
        )

    def shapes(self, image: int, objects: Sequence[DetectedObject] | Sequence[Instance]) -> np.ndarray:
        """(objects, keypoints + 2, 2): the points, NaN where there is none, and then the corners of the box."""
        names: list[str] = self.settings.keypoints
        some: Any = objects
        if some and isinstance(some[0], PosedObject):
            points = np.array([[one.points.get(name, (np.nan,) * 2) for name in names] for one in some])
        else:
            points = keypoint_table(some, names)[..., :2]
        return np.concatenate([points, box_table(some).reshape(-1, 2, 2)], 1)

    def similarity(self, found: np.ndarray, truth: np.ndarray, crowd: list[bool]) -> np.ndarray:
        names = self.settings.keypoints
        sigmas = [COCO_SIGMAS[name] for name in names] if set(names) == COCO_SIGMAS.keys() else SIGMA
        return oks(found[:, :-2], truth[:, :-2], truth[:, -2:].reshape(-1, 4), np.asarray(sigmas))

    def guesses(self) -> list[list[DetectedObject]]:
        names, boxes = self.settings.keypoints, super().guesses()
        sizes = np.array([(place.width, place.height) for place in self.placements])[:, None]
        usual = {}
        for label in {one.label for one in boxes[0]}:
            tables = [
                self.shapes(0, [one for one in sample.objects if one.label == label])[:, :-2] for sample in self.samples
            ]
            sums, counts = (np.array([figure(one).sum(0) for one in tables]) for figure in (np.nan_to_num, np.isfinite))
            usual[label] = mean_of_others(sums / sizes, counts, 0.5) * sizes
        return [
            [
                PosedObject(one.label, 1.0, one.box, dict(zip(names, usual[one.label][row], strict=True)), {})
                for one in some
            ]
            for row, some in enumerate(boxes)
        ]

    def _figures(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """For each labelled object that has a reported one on it, however bad its pose: its image, and each point's."""
        thresholds = dict(zip(self.config.names, PoseDecoder(self.config).thresholds, strict=True))
        nothing = np.zeros((0, len(self.settings.keypoints), 2))
        images, points, truths = list[int](), [nothing], [nothing]
        for image, (objects, sample) in enumerate(zip(self.found, self.samples, strict=True)):
            found = self.shapes(image, [one for one in objects if one.score >= thresholds[one.label]])[:, :-2]
            labels = self.shapes(image, sample.objects)
            truth, reach = labels[:, :-2], np.linalg.norm(labels[:, -1] - labels[:, -2], axis=-1) / 2
            apart = np.linalg.norm(found[:, None] - truth, axis=-1)
            shared = np.isfinite(apart).sum(-1)
            nearness = (1 - np.nansum(apart, -1) / shared.clip(1) / reach).clip(0) * (shared > 0)
            rows, columns = linear_sum_assignment(nearness, maximize=True)
            rows, columns = (side[nearness[rows, columns] > 0] for side in (rows, columns))
            images += [image] * len(rows)
            points.append(found[rows])
            truths.append(truth[columns])
        sizes = np.array([(place.width, place.height) for place in self.placements])[images]
        return np.array(images, int), point_figures(np.concatenate(points), np.concatenate(truths), sizes)


def oks(found: np.ndarray, truth: np.ndarray, boxes: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
    """(found, labelled), from points (objects, keypoints, 2) and the labels' boxes.

    A label without points is as near as its box is, once that is three times as wide and high.
    """
    labelled, sides = np.isfinite(truth).all(-1), boxes[:, None, 2:] - boxes[:, None, :2]
    beyond = np.maximum(boxes[:, None, :2] - sides - found[:, None], found[:, None] - boxes[:, None, 2:] - sides).clip(
        0
    )
    blank = ~labelled.any(1)
    apart = np.square(np.where(blank[:, None, None], beyond, found[:, None] - truth)).sum(-1)
    alike = np.exp(-apart / (8 * sigmas**2 * (FILLED * area(boxes)[:, None] + np.spacing(1))))
    counted = labelled | blank[:, None]
    return np.nansum(alike * counted, -1) / counted.sum(1)


def _interval(sums: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    return bootstrap_interval(lambda rows: sums[rows].sum() / counts[rows].sum(), len(sums))
