"""Objects that were found, matched to those that were labelled, by COCO's rules.

`COCOeval` visits every pair in Python at each IoU level, and prints as it goes. Here only the pairs that
overlap are visited, and the tests hold the result to `COCOeval`'s.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from convolva.data.records import VOID

if TYPE_CHECKING:
    from convolva.data.records import Instance, Sample
    from convolva.tasks.spatial.objects import DetectedObject

RECALLS = np.linspace(0, 1, 101)
LEVELS = np.linspace(0.5, 0.95, 10)  # of IoU
_COCO_LIMIT = 100  # objects of a class in an image
_ROWS = 256  # of a table of overlaps at a time

# Of some objects of the image with this number, what pycocotools takes the IoU of: boxes, or masks.
Shapes = Callable[[int, Any], Any]
# Of the shapes that were found, those that were labelled, and which of these are crowds: a table of overlaps.
Similarity = Callable[[Any, Any, list[bool]], np.ndarray]


@dataclass(frozen=True)
class Matches:
    """The first axis of `right`, `excused` and `precision` is COCO's ten IoU levels, from 0.5 to 0.95."""

    # For each object that was found, best first:
    image: np.ndarray
    label: np.ndarray
    score: np.ndarray
    right: np.ndarray
    excused: np.ndarray  # it lies on a crowd or a difficult object

    labelled: np.ndarray  # (images, classes)

    @cached_property
    def precision(self) -> np.ndarray:
        """(levels, recalls, classes), NaN for a class that is not labelled."""
        return self._precision(np.ones(len(self.labelled), int))

    def tally(self, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many objects are reported, and how many of them rightly at IoU 0.5, as (images, classes)."""
        found, right = np.zeros((2, *self.labelled.shape), int)
        reported = (self.score >= thresholds[self.label]) & ~self.excused[0]
        np.add.at(found, (self.image, self.label), reported)
        np.add.at(right, (self.image, self.label), reported & self.right[0])
        return found, right

    def resampled(self, images: np.ndarray) -> np.ndarray:
        """Mean average precision at each level, had these images been scored, some of them several times."""
        averages = self._precision(np.bincount(images, minlength=len(self.labelled))).mean(1)
        averages = averages[:, ~np.isnan(averages[0])]
        return averages.mean(1) if averages.size else np.full(len(LEVELS), np.nan)

    def _precision(self, times: np.ndarray) -> np.ndarray:
        """The best precision at each recall or above, where each image counts so many times."""
        totals = times @ self.labelled
        curves = np.full((len(LEVELS), len(RECALLS), len(totals)), np.nan)
        for label in np.flatnonzero(totals):
            rows = np.flatnonzero(self.label == label)
            weights = times[self.image[rows]] * ~self.excused[:, rows]
            right, claimed = (weights * self.right[:, rows]).cumsum(1), weights.cumsum(1)
            precision = np.pad(right / claimed.clip(1), ((0, 0), (0, 1)))
            envelope = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
            for level, (best, recall) in enumerate(zip(envelope, right / totals[label], strict=True)):
                curves[level, :, label] = best[np.searchsorted(recall, RECALLS)]
        return curves


def boxes_of(image: int, objects: Sequence[DetectedObject] | Sequence[Instance]) -> np.ndarray:
    boxes = np.array([one.box for one in objects], float).reshape(-1, 4)
    boxes[:, 2:] -= boxes[:, :2]
    return boxes


def iou_of(found: Any, truth: Any, crowd: list[bool]) -> np.ndarray:
    from pycocotools.mask import iou

    return iou(found, truth, crowd)


def match(
    found: Sequence[Sequence[DetectedObject]],
    samples: Sequence[Sample],
    names: Sequence[str],
    shapes: Shapes = boxes_of,
    similarity: Similarity = iou_of,
) -> Matches:
    index = {name: label for label, name in enumerate(names)}
    labelled = np.zeros((len(samples), len(names)), int)
    truth: dict[tuple[int, int], list[Instance]] = defaultdict(list)
    for image, sample in enumerate(samples):
        for instance in sample.boxed:
            if instance.label in index:
                truth[index[instance.label], image].append(instance)
                labelled[image, index[instance.label]] += not instance.ignore
            elif instance.label == VOID and instance.ignore:
                for label in range(len(names)):
                    truth[label, image].append(instance)
    claims: dict[tuple[int, int], list[DetectedObject]] = defaultdict(list)
    for image, objects in enumerate(found):
        for one in sorted(objects, key=lambda one: -one.score):
            claims[index[one.label], image].append(one)

    # COCO's limit would cap the recall of images that hold more.
    limit = _COCO_LIMIT if labelled.max() <= _COCO_LIMIT else 2 * labelled.max()
    groups = {group: claims[group][:limit] for group in sorted(claims)}
    score = np.array([one.score for objects in groups.values() for one in objects], float)
    order = np.argsort(-score, kind="stable")
    label, image = np.array([group for group in groups for _ in groups[group]], int).reshape(-1, 2)[order].T
    outcomes = (
        _assign(
            shapes(group[1], objects), shapes(group[1], truth[group]), [one.ignore for one in truth[group]], similarity
        )
        for group, objects in groups.items()
    )
    right, excused = np.concatenate([np.empty((2, len(LEVELS), 0), bool), *outcomes], 2)[..., order]
    return Matches(image, label, score[order], right, excused, labelled)


def _assign(found: Any, truth: Any, ignored: list[bool], similarity: Similarity) -> np.ndarray:
    """`right` and `excused`, stacked, for the objects of one class in one image.

    Best first, each takes the free label that it overlaps most. Failing that, any crowd that it lies on excuses it.
    """
    right, excused = outcome = np.zeros((2, len(LEVELS), len(found)), bool)
    crowd = np.array(ignored, bool)
    free, levels = np.tile(~crowd, (len(LEVELS), 1)), np.arange(len(LEVELS))
    for row, overlaps in _overlaps(found, truth, ignored, similarity):
        near = np.flatnonzero(overlaps >= LEVELS[0])[::-1]  # of equal overlaps, COCO takes the last
        enough = overlaps[near] >= LEVELS[:, None]
        offers = overlaps[near] * (enough & free[:, near])
        right[:, row] = matched = offers.any(1)
        excused[:, row] = ~matched & (enough & crowd[near]).any(1)
        free[levels, near[offers.argmax(1)]] &= ~matched
    return outcome


def _overlaps(found: Any, truth: Any, crowd: list[bool], similarity: Similarity) -> Iterator[tuple[int, np.ndarray]]:
    """For each object that reaches the lowest level with some label, its row and its IoU with them all."""
    for start in range(0, len(found) if crowd else 0, _ROWS):
        table = similarity(found[start : start + _ROWS], truth, crowd)
        yield from ((start + row, table[row]) for row in np.flatnonzero(table.max(1) >= LEVELS[0]).tolist())
