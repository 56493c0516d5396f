"""A heatmap says where the object is and whether there is one, and the cells under it vote on its box and class.

Those cells are far from the edges, so the cells along each edge then move it to where they see it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from convolva.data.annotations import Annotation
from convolva.tasks.decoder import Array, Decoder, Result
from convolva.tasks.drawing import Marker
from convolva.tasks.localize.settings import LocalizeSettings
from convolva.tasks.spatial import cells
from convolva.tasks.spatial.boxes import CORNERS, Corners, around, centre, iou, rounded

if TYPE_CHECKING:
    from convolva.data.resize import Placement

AGREEMENT = 0.5  # a cell votes if its box has this IoU with the peak's; the others see another object
BAND = 0.12  # how far to each side of an edge its cells are heard, as a share of the box
REFINEMENTS = 2
BOX_OUTPUTS = 12  # numbers in a cell, four each for its box's reach, how surely it sees each edge, and how far away


@dataclass(frozen=True)
class Localization(Result):
    """`score` is the probability that an object is present. Without one, there is no label and no box."""

    present: bool
    label: str | None
    score: float
    box: Corners | None

    def describe(self) -> str:
        if self.box is None:
            return f"nothing {1 - self.score:.0%}"
        return f"{self.label} {self.score:.0%} at [{', '.join(f'{edge:.0f}' for edge in self.box)}]"

    def certainty(self) -> float:
        return max(self.score, 1 - self.score)

    def places(self) -> dict[str | int, tuple[float, float]]:
        return {self.label: centre(self.box)} if self.label is not None and self.box else {}

    def counts(self) -> dict[str, int]:
        return {self.label: 1} if self.label is not None and self.present else {}

    def annotations(self) -> list[Annotation]:
        return [] if self.label is None else [Annotation(self.label, self.score, self.box)]

    def rows(self) -> list[dict[str, str | float]]:
        if self.label is None or self.box is None:
            return [{"present": "no", "score": self.score}]
        corners = dict(zip(CORNERS, self.box, strict=True))
        return [{"present": "yes", "label": self.label, "score": self.score, **corners}]

    def mark(self, pen: Marker) -> None:
        if self.label is not None and self.box is not None:
            pen.box(self.box, self.label, self.score)


def votes(xp: ModuleType, maps: Sequence[Array], size: cells.Size, reach: float) -> tuple[Array, Array, Array]:
    """Each cell's heatmap logit, class logits and box, as (images, cells, ...)."""
    class_map, box_map = (cells.flatten(xp, feature_map) for feature_map in maps)
    return class_map[..., 0], class_map[..., 1:], around(xp, cells.centres(xp, maps[0], size), box_map[..., :4], reach)


def refine(xp: ModuleType, box_map: Array, size: cells.Size, box: Array) -> Array:
    """Each edge of `box` (..., images, 4) where the cells along it put it."""
    stride, centres, box_map = cells.stride(box_map, size), cells.centres(xp, box_map, size), cells.flatten(xp, box_map)
    edges = []
    for edge in range(4):
        axis, other = edge % 2, 1 - edge % 2
        band = BAND * xp.clip(box[..., axis + 2, None] - box[..., axis, None], stride, None) + stride / 2
        across = (centres[:, axis] - box[..., edge, None]) / band
        beyond = xp.maximum(box[..., other, None] - centres[:, other], centres[:, other] - box[..., other + 2, None])
        beyond = xp.clip(beyond, 0, None) / stride
        weights, _ = cells.softmax(xp, box_map[..., 4 + edge] - (across * across + beyond * beyond) / 2)
        edges.append((weights * (centres[:, axis] + stride * box_map[..., 8 + edge])).sum(-1))
    return xp.stack(edges, -1)


class LocalizeDecoder(Decoder[LocalizeSettings]):
    settings_type = LocalizeSettings
    meanings: ClassVar = {
        "presence": "The probability that there is an object. Under `threshold`, ignore the other outputs.",
        "box": "Its x0, y0, x1, y1 in pixels of the input.",
        "classes": "Its score for each of `names`. The highest is its class.",
    }
    scores = "presence"

    @property
    def columns(self) -> tuple[str, ...]:
        return ("present", "label", "score", *CORNERS)

    def decode(self, xp: ModuleType, maps: Sequence[Array]) -> dict[str, Array]:
        if self.settings.loss == "squared":
            return self._from_vector(xp, maps[0])
        size = self.config.shape[1:]
        heatmap, classes, boxes = votes(xp, maps, size, self.settings.reach)
        belief, presence = cells.softmax(xp, heatmap)
        belief = belief * ((iou(xp, boxes, cells.at_peak(xp, heatmap, boxes)) >= AGREEMENT) + 1e-12)
        box = cells.average(belief, boxes)
        for _ in range(REFINEMENTS):
            box = refine(xp, maps[1], size, box)
        return {
            "presence": cells.sigmoid(xp, presence),
            "box": xp.concatenate([xp.minimum(box[:, :2], box[:, 2:]), xp.maximum(box[:, :2], box[:, 2:])], -1),
            "classes": cells.softmax(xp, cells.average(belief, classes))[0],
        }

    def _from_vector(self, xp: ModuleType, vector: Array) -> dict[str, Array]:
        """The textbook's `[p, x, y, h, w, c1..cn]`."""
        _, height, width = self.config.shape
        vector = xp.clip(vector, 0, 1)
        x, y, h, w = (vector[:, column] for column in range(1, 5))
        box = xp.stack([(x - w / 2) * width, (y - h / 2) * height, (x + w / 2) * width, (y + h / 2) * height], -1)
        return {"presence": vector[:, 0], "box": box, "classes": vector[:, 5:]}

    def heatmaps(self, maps: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [] if self.settings.loss == "squared" else [cells.peak_heatmap(maps[0][:, :1])]

    def result(self, image: str, arrays: Mapping[str, np.ndarray], placement: Placement) -> Localization:
        score, likeliest = float(arrays["presence"]), arrays["classes"].argmax()
        if score < self.thresholds[likeliest]:
            return Localization(image, False, None, score, None)
        label = self.config.names[likeliest]
        return Localization(image, True, label, score, rounded(placement.to_original(arrays["box"])))
