"""Objects are peaks of a heatmap of their centres, and each says roughly where its points are.

Every keypoint has a heatmap too. The peak there that best fits an object's guess makes that guess exact. So the time
of the network does not depend on how many objects there are, and no step needs a loop.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from convolva.data.annotations import Annotation
from convolva.tasks.decoder import Array, Decoder
from convolva.tasks.drawing import Marker
from convolva.tasks.pose.settings import PoseSettings
from convolva.tasks.spatial import cells
from convolva.tasks.spatial.boxes import CORNERS, area, around, rounded
from convolva.tasks.spatial.objects import DetectedObject, Detection
from convolva.tasks.spatial.points import as_keypoints, point_cells, point_columns

if TYPE_CHECKING:
    from convolva.data.resize import Placement

FLOOR = 0.05  # a peak that scores less is nothing, at any threshold
TRUST = 0.15  # how far off an object's guess of a point may be, as a share of its box's longer side
SAME = 0.12  # two objects are one if their points are this near on average, likewise


@dataclass(frozen=True)
class PosedObject(DetectedObject):
    """Every point of its class, with a score that is low where it is hidden."""

    points: Mapping[str, tuple[float, float]]
    scores: Mapping[str, float]

    def cells(self) -> dict[str, str | float]:
        return super().cells() | point_cells(self.points, self.scores)

    def annotation(self) -> Annotation:
        return replace(super().annotation(), points=as_keypoints(self.points, self.scores))

    def outline(self) -> Sequence[Sequence[float]]:
        return list(self.points.values())


@dataclass(frozen=True)
class Poses(Detection):
    """The objects in an image, best first."""

    objects: tuple[PosedObject, ...]

    def certainty(self) -> float:
        return min((one.score * sum(one.scores.values()) / len(one.scores) for one in self.objects), default=1.0)

    def mark(self, pen: Marker) -> None:
        super().mark(pen)
        for one in self.objects:
            pen.points(one.points, one.scores, named=False)


class Maps(NamedTuple):
    """The head's two outputs, taken apart. Each is (images, channels, rows, columns)."""

    points: Array  # a logit for each keypoint
    centres: Array  # and for each class
    objects: Array  # at a centre: the box's four reaches, and the x and y to each keypoint
    offsets: Array  # at a keypoint: the x and y to it, in strides

    @classmethod
    def of(cls, maps: Sequence[Array], keypoints: int) -> Maps:
        logits, numbers = maps
        split = 4 + 2 * keypoints
        return cls(logits[:, :keypoints], logits[:, keypoints:], numbers[:, :split], numbers[:, split:])


def guesses(xp: ModuleType, rows: Array, centres: Array, reach: float) -> tuple[Array, Array]:
    """From `Maps.objects` at some cells (..., channels): boxes (..., 4) and points (..., keypoints, 2)."""
    ways = xp.stack([rows[..., 4::2], rows[..., 5::2]], -1)
    return around(xp, centres, rows[..., :4], reach), centres[..., None, :] + reach * ways


class PoseDecoder(Decoder[PoseSettings]):
    settings_type = PoseSettings
    has_objects = True
    meanings: ClassVar = {
        "boxes": "Each object's x0, y0, x1, y1 in pixels of the input, best first.",
        "scores": "The probability that each is right, and 0 in spare rows. Keep those that reach `threshold`.",
        "classes": "The index of each in `names`.",
        "points": "For each object, the x and y of each of the `keypoints` in `settings`, in pixels of the input.",
        "point_scores": "From 0 to 1, how surely each of those is in sight and in that place.",
    }

    @property
    def keypoints(self) -> tuple[str, ...]:
        return tuple(self.settings.keypoints)

    @property
    def columns(self) -> tuple[str, ...]:
        return "label", "score", *CORNERS, *point_columns(self.keypoints)

    def decode(self, xp: ModuleType, maps: Sequence[Array]) -> dict[str, Array]:
        size, parts, limit = self.config.shape[1:], Maps.of(maps, len(self.keypoints)), self.settings.limit
        centres = cells.centres(xp, parts.centres, size)
        scores, at = (one[:, 0] for one in cells.peaks(xp, xp.amax(parts.centres, 1)[:, None], limit))
        rows, logits = (cells.rows_at(xp, cells.flatten(xp, one), at) for one in (parts.objects, parts.centres))
        boxes, rough = guesses(xp, rows, centres[at], self.settings.reach)
        sides, classes = xp.amax(boxes[..., 2:] - boxes[..., :2], -1), xp.argmax(logits, -1)
        points, point_scores = self._refined(xp, parts, rough, sides, scores)

        owned = cells.constant(xp, self._owned, scores)[classes]
        owned = owned / owned.sum(-1)[..., None]
        scores = scores * (scores >= FLOOR) * (1 + (point_scores * owned).sum(-1)) / 2
        apart = points[:, :, None] - points[:, None]
        apart = (xp.sqrt((apart * apart).sum(-1)) * owned[:, None]).sum(-1)
        outranked = ((apart < SAME * sides[:, None]) & (scores[:, None] > scores[..., None])).any(-1)
        scores, order = cells.highest(xp, scores * ~outranked, scores.shape[1])

        def ranked(array: Array) -> Array:
            kept = (scores > 0)[(..., *[None] * (array.ndim - 2))]
            return cells.rows_at(xp, array, order) * kept

        boxes = xp.minimum(xp.clip(boxes, 0, None), cells.constant(xp, size[::-1] * 2, boxes))
        arrays = {"boxes": boxes, "classes": classes, "points": points, "point_scores": point_scores}
        return {"scores": scores, **{name: ranked(array) for name, array in arrays.items()}}

    def _refined(self, xp: ModuleType, parts: Maps, rough: Array, sides: Array, sure: Array) -> tuple[Array, Array]:
        """Points (images, objects, keypoints, 2) and their scores. Where no peak fits, the guess stays."""
        size, (_, count, rows, columns) = self.config.shape[1:], parts.points.shape
        stride = cells.stride(parts.points, size)
        heights, at = cells.peaks(xp, parts.points, 2 * self.settings.limit)
        offsets = parts.offsets.reshape(-1, count, 2, rows * columns)
        offsets = xp.swapaxes(cells.along(xp, offsets, xp.stack([at, at], 2), 3), 2, 3)
        places = cells.centres(xp, parts.points, size)[at] + stride * offsets

        spreads = xp.clip(TRUST * sides, stride, None)[..., None, None]
        across, down = ((places[:, None, ..., axis] - rough[..., axis, None]) / spreads for axis in (0, 1))
        fits = heights[:, None] * xp.exp(-(across * across + down * down) / 2)
        claims = fits * sure[..., None, None]  # a hidden point must not take a neighbour's peak
        fits = fits * (3 * claims >= xp.amax(claims, 1)[:, None])
        scores, best = xp.amax(fits, -1), xp.swapaxes(xp.argmax(fits, -1), 1, 2)
        exact = xp.swapaxes(cells.along(xp, places, xp.stack([best, best], -1), 2), 1, 2)
        return xp.where((scores >= FLOOR)[..., None], exact, rough), scores * (scores >= FLOOR)

    @property
    def _owned(self) -> list[list[bool]]:
        """For each class, whether it has each keypoint."""
        skeletons = (self.settings.skeletons.get(name, self.keypoints) for name in self.config.names)
        return [[name in own for name in self.keypoints] for own in skeletons]

    def heatmaps(self, maps: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [cells.sigmoid(np, maps[0].max(1))]

    def result(self, image: str, arrays: Mapping[str, np.ndarray], placement: Placement) -> Poses:
        scores, classes, boxes = arrays["scores"], arrays["classes"], placement.to_original(arrays["boxes"])
        objects = []
        for row in np.flatnonzero((scores >= self.thresholds[classes]) & (scores > 0) & (area(boxes) > 0)):
            label, places = self.config.names[classes[row]], placement.to_original(arrays["points"][row]).round(2)
            own = self.settings.skeletons.get(label, self.keypoints)
            points = {name: (x, y) for name, (x, y) in zip(self.keypoints, places.tolist(), strict=True) if name in own}
            heights = zip(self.keypoints, arrays["point_scores"][row].tolist(), strict=True)
            sure = {name: height for name, height in heights if name in own}
            objects.append(PosedObject(label, float(scores[row]), rounded(boxes[row]), points, sure))
        return Poses(image, tuple(objects))
