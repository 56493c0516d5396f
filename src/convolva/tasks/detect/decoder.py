"""Every cell of every level proposes a box and a class; non-maximum suppression keeps one for each object."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from convolva.tasks.decoder import Array, Decoder, Result
from convolva.tasks.detect.nms import nms
from convolva.tasks.detect.settings import DetectSettings
from convolva.tasks.drawing import Marker
from convolva.tasks.spatial import cells
from convolva.tasks.spatial.boxes import CORNERS, Corners, area, around, rounded

if TYPE_CHECKING:
    from convolva.data.resize import Placement

REACH = 2  # an untrained cell's box reaches this many strides each way
# Of a factorised head:
BINS = 8  # in the distribution over an edge, evenly spaced in the logarithm of its reach
LOG_REACHES = np.linspace(-2.5, 2.5, BINS)
CLASS_LEVELS = 2  # the deepest maps, off which it reads the class
FIRST_OBJECTNESS = -3  # added to the logit, since nearly all cells are background


@dataclass(frozen=True)
class DetectedObject:
    label: str
    score: float
    box: Corners


@dataclass(frozen=True)
class Detection(Result):
    """The objects in an image, best first."""

    objects: tuple[DetectedObject, ...]

    def describe(self) -> str:
        labels = [found.label for found in self.objects]
        return ", ".join(f"{labels.count(label)} {label}" for label in sorted(set(labels))) or "nothing"

    def rows(self) -> list[dict[str, str | float]]:
        """An image without objects keeps one empty row, so that a count can find it."""
        return [
            {"label": found.label, "score": found.score, **dict(zip(CORNERS, found.box, strict=True))}
            for found in self.objects
        ] or [{}]

    def mark(self, pen: Marker) -> None:
        for found in reversed(self.objects):
            pen.box(found.box, found.label, found.score)


def class_logits(xp: ModuleType, maps: Sequence[Array]) -> Array:
    """Of a factorised head, as one map."""
    finest, *others = maps[-CLASS_LEVELS:]
    return sum((cells.resized(xp, one, finest) for one in others), finest)


def by_level(xp: ModuleType, maps: Sequence[Array], settings: DetectSettings) -> Sequence[Array]:
    """For each level, a map of each class's logit and then one of each edge's logarithmic reach."""
    if not settings.factorised:
        return maps
    classes, levels = class_logits(xp, maps), []
    for level in maps[:-CLASS_LEVELS]:
        logits = cells.resized(xp, classes, level)
        shares = logits - cells.softmax(xp, xp.moveaxis(logits, 1, -1))[1][:, None]
        edges = xp.moveaxis(level[:, 1:], 1, -1).reshape(-1, *level.shape[2:], 4, BINS)
        reaches = cells.softmax(xp, edges)[0] @ cells.constant(xp, LOG_REACHES, level)
        levels += [shares + level[:, :1] + FIRST_OBJECTNESS, xp.moveaxis(reaches, -1, 1)]
    return levels


def proposals(xp: ModuleType, maps: Sequence[Array], size: cells.Size) -> tuple[Array, Array]:
    """From the maps `by_level`, class logits and boxes as (images, cells, ...), with the levels end to end."""
    logits = [cells.flatten(xp, class_map) for class_map in maps[::2]]
    boxes = [
        around(xp, cells.centres(xp, box_map, size), cells.flatten(xp, box_map), REACH * cells.stride(box_map, size))
        for box_map in maps[1::2]
    ]
    return xp.concatenate(logits, 1), xp.concatenate(boxes, 1)


class DetectDecoder(Decoder[DetectSettings]):
    settings_type = DetectSettings
    meanings: ClassVar = {
        "boxes": "Each object's x0, y0, x1, y1 in pixels of the input, best first, after non-maximum suppression.",
        "scores": "The probability that each is right, and 0 in spare rows. Keep those that reach `threshold`.",
        "classes": "The index of each in `names`.",
    }

    @property
    def columns(self) -> tuple[str, ...]:
        return ("label", "score", *CORNERS)

    def decode(self, xp: ModuleType, maps: Sequence[Array]) -> dict[str, Array]:
        size, settings = self.config.shape[1:], self.settings
        logits, boxes = proposals(xp, by_level(xp, maps, settings), size)
        scores, classes = cells.sigmoid(xp, xp.amax(logits, -1)), xp.argmax(logits, -1)
        boxes = xp.minimum(xp.clip(boxes, 0, None), cells.constant(xp, size[::-1] * 2, boxes))
        boxes, scores, classes = nms(
            xp, boxes, scores, classes, settings.overlap, settings.limit, settings.overlap_across
        )
        return {"boxes": boxes, "scores": scores, "classes": classes}

    def heatmaps(self, maps: Sequence[np.ndarray]) -> list[np.ndarray]:
        class_maps = by_level(np, maps, self.settings)[::2]
        return [self.calibrate(np, cells.sigmoid(np, class_map.max(1))) for class_map in class_maps]

    def result(self, image: str, arrays: Mapping[str, np.ndarray], placement: Placement) -> Detection:
        boxes = placement.to_original(arrays["boxes"])
        # A box that lay wholly on the letterbox's padding has no area left.
        reported = (arrays["scores"] >= self.thresholds[arrays["classes"]]) & (arrays["scores"] > 0) & (area(boxes) > 0)
        rows = zip(arrays["classes"][reported], arrays["scores"][reported], boxes[reported], strict=True)
        objects = (DetectedObject(self.config.names[label], float(score), rounded(box)) for label, score, box in rows)
        return Detection(image, tuple(objects))
