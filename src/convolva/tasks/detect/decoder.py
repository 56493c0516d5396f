"""Every cell of every level proposes a box and a class; non-maximum suppression keeps one for each object."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from convolva.tasks.decoder import Array, Decoder
from convolva.tasks.detect.merging import STEPS, merged
from convolva.tasks.detect.nms import nms
from convolva.tasks.detect.settings import DetectSettings
from convolva.tasks.spatial import cells
from convolva.tasks.spatial.boxes import CORNERS, area, around, rounded
from convolva.tasks.spatial.objects import DetectedObject, Detection

if TYPE_CHECKING:
    from convolva.data.resize import Placement
    from convolva.data.tiles import Layout

REACH = 2  # an untrained cell's box reaches this many strides each way
# Of a factorised head:
BINS = 8  # in the distribution over an edge, evenly spaced in the logarithm of its reach
LOG_REACHES = np.linspace(-2.5, 2.5, BINS)
CLASS_LEVELS = 2  # the deepest maps, off which it reads the class
FIRST_OBJECTNESS = -3  # added to the logit, since nearly all cells are background


def class_logits(xp: ModuleType, maps: Sequence[Array]) -> Array:
    """Of a factorised head, as one map."""
    finest, *others = maps[-CLASS_LEVELS:]
    return sum((cells.resized(xp, one, finest) for one in others), finest)


def levels_of(maps: Sequence[Array], settings: DetectSettings) -> Sequence[Array]:
    """A map of each level of the pyramid, which has its rows and columns."""
    return maps[:-CLASS_LEVELS] if settings.factorised else maps[::2]


def score_logits(xp: ModuleType, maps: Sequence[Array], settings: DetectSettings) -> Array:
    """(images, classes, cells), with the levels end to end. Sums along a short last axis would be slow."""

    def joined(each_level: Iterable[Array]) -> Array:
        return xp.concatenate([one.reshape(-1, one.shape[1], math.prod(one.shape[2:])) for one in each_level], 2)

    levels = levels_of(maps, settings)
    if not settings.factorised:
        return joined(levels)
    classes = class_logits(xp, maps)
    logits = joined(cells.resized(xp, classes, level) for level in levels)
    logits = logits - xp.amax(logits, 1)[:, None]
    objectness = joined(level[:, :1] for level in levels) + FIRST_OBJECTNESS
    return logits + (objectness - xp.log(xp.exp(logits).sum(1))[:, None])


def proposed_boxes(
    xp: ModuleType,
    maps: Sequence[Array],
    size: cells.Size,
    settings: DetectSettings,
    at: tuple[Array | slice, Array | slice] = (slice(None), slice(None)),
) -> Array:
    """(images, cells, 4), or only those `at` some images and cells, which are two indices that broadcast."""
    levels, chosen = levels_of(maps, settings), at[1]
    reaches = xp.concatenate([cells.flatten(xp, one) for one in (levels if settings.factorised else maps[1::2])], 1)[at]
    if settings.factorised:
        # The clip stands in for taking off the largest.
        odds = xp.exp(xp.clip(reaches[..., 1:], -30, 30))
        edges = np.eye(4).repeat(BINS, 0)  # which sums each edge's bins
        weighted, total = (cells.constant(xp, one, odds) for one in (edges * np.tile(LOG_REACHES, 4)[:, None], edges))
        reaches = (odds @ weighted) / (odds @ total)
    centres = xp.concatenate([cells.centres(xp, level, size) for level in levels])
    strides = np.concatenate([np.full((math.prod(one.shape[2:]), 1), cells.stride(one, size)) for one in levels])
    return around(xp, centres[chosen], reaches, cells.constant(xp, REACH * strides, reaches)[chosen])


class DetectDecoder(Decoder[DetectSettings]):
    settings_type = DetectSettings
    can_tile = has_objects = True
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
        logits, boxes = score_logits(xp, maps, settings), proposed_boxes(xp, maps, size, settings)
        scores, classes = cells.sigmoid(xp, xp.amax(logits, 1)), xp.argmax(logits, 1)
        boxes = xp.minimum(xp.clip(boxes, 0, None), cells.constant(xp, size[::-1] * 2, boxes))
        boxes, scores, classes = nms(
            xp, boxes, scores, classes, settings.overlap, settings.limit, settings.overlap_across
        )
        return {"boxes": boxes, "scores": scores, "classes": classes}

    def merged(self, layout: Layout, tiles: Iterable[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        return merged(layout, [{name: array[tile["scores"] > 0] for name, array in tile.items()} for tile in tiles])

    def steps(self) -> list[str]:
        return STEPS if self.config.resize.tiled else []

    def heatmaps(self, maps: Sequence[np.ndarray]) -> list[np.ndarray]:
        logits = score_logits(np, maps, self.settings)
        grids = [level.shape[2:] for level in levels_of(maps, self.settings)]
        parts = np.split(self.calibrate(np, cells.sigmoid(np, logits.max(1))), np.cumsum(np.prod(grids, 1))[:-1], 1)
        return [part.reshape(-1, *grid) for part, grid in zip(parts, grids, strict=True)]

    def result(self, image: str, arrays: Mapping[str, np.ndarray], placement: Placement) -> Detection:
        boxes = placement.to_original(arrays["boxes"])
        # A box that lay wholly on the letterbox's padding has no area left.
        reported = (arrays["scores"] >= self.thresholds[arrays["classes"]]) & (arrays["scores"] > 0) & (area(boxes) > 0)
        rows = zip(arrays["classes"][reported], arrays["scores"][reported], boxes[reported], strict=True)
        objects = (DetectedObject(self.config.names[label], float(score), rounded(box)) for label, score, box in rows)
        return Detection(image, tuple(objects))
