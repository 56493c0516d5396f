"""The instances of a batch as arrays, which a warp moves and a loss reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from convolva.data.records import Instance
from convolva.data.resize import Placement

SPARE = -1  # the class of a row that holds no instance


@dataclass(frozen=True, slots=True, eq=False)
class Instances:
    """A row for each instance of each image, in pixels of the network's input. What is not labelled is NaN."""

    classes: np.ndarray  # (images, instances)
    ignore: np.ndarray  # likewise
    boxes: np.ndarray  # (images, instances, 4)
    points: np.ndarray  # (images, instances, keypoints, 3), as `keypoint_table` gives them

    @classmethod
    def placed(
        cls,
        images: Sequence[Sequence[Instance]],
        placements: Sequence[Placement],
        classes: Sequence[str] = (),
        keypoints: Sequence[str] = (),
    ) -> Instances:
        """Classes and keypoints are matched by name. An instance of a class that is not among them is ignored."""
        shape = len(images), max(1, *map(len, images))
        boxes, points = np.full((*shape, 4), np.nan), np.full((*shape, len(keypoints), 3), np.nan)
        labels, ignore = np.full(shape, SPARE), np.zeros(shape, bool)
        index = {name: label for label, name in enumerate(classes)}
        for image, (instances, placement) in enumerate(zip(images, placements, strict=True)):
            rows = image, slice(len(instances))
            labels[rows] = [index.get(one.label, 0) for one in instances]
            ignore[rows] = [one.ignore or bool(index and one.label not in index) for one in instances]
            boxes[rows] = placement.to_network(box_table(instances))
            if keypoints:
                points[rows] = keypoint_table(instances, keypoints)
                points[image, ..., :2] = placement.to_network(points[image, ..., :2])
        return cls(labels, ignore, boxes, points)


def without_spare_rows(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Arrays (images, instances, ...) with `classes` among them. A crop holds few of its image's objects."""
    spare = arrays["classes"] == SPARE
    rows = np.arange(len(spare))[:, None], np.argsort(spare, 1, kind="stable")[:, : max((~spare).sum(1).max(), 1)]
    return {name: array[rows] for name, array in arrays.items()}


def box_table(instances: Sequence[Instance]) -> np.ndarray:
    """(instances, 4): x0, y0, x1 and y1."""
    return np.array([one.box or (np.nan,) * 4 for one in instances], float).reshape(-1, 4)


def keypoint_table(instances: Sequence[Instance], names: Sequence[str]) -> np.ndarray:
    """(instances, names, 3): x, y, and 1 for a visible keypoint or 0 for a hidden one."""
    columns = {name: column for column, name in enumerate(names)}
    table = np.full((len(instances), len(names), 3), np.nan)
    for row, instance in enumerate(instances):
        for point in instance.points:
            if point.name in columns:
                table[row, columns[point.name]] = point.x, point.y, point.visible
    return table
