"""A heat map says where the object is and whether there is one; the cells under it vote on its box and class."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from convolva.tasks.decoder import Array, Decoder, Result
from convolva.tasks.drawing import Pen
from convolva.tasks.spatial import cells
from convolva.tasks.spatial.boxes import CORNERS, Corners, around, iou, rounded

if TYPE_CHECKING:
    from PIL import Image

    from convolva.data.resize import Placement

AGREEMENT = 0.5  # a cell votes if its box has this IoU with the peak's; the others see another object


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

    def rows(self) -> list[dict[str, str | float]]:
        if self.label is None or self.box is None:
            return [{"present": "no", "score": self.score}]
        corners = dict(zip(CORNERS, self.box, strict=True))
        return [{"present": "yes", "label": self.label, "score": self.score, **corners}]

    def draw(self, picture: Image.Image) -> None:
        if self.label is not None and self.box is not None:
            Pen(picture).box(self.box, self.label, self.score)


def votes(xp: ModuleType, maps: Sequence[Array], size: cells.Size, reach: float) -> tuple[Array, Array, Array]:
    """Each cell's heat logit, class logits and box, as (pictures, cells, ...)."""
    what, where = (cells.flatten(xp, feature_map) for feature_map in maps)
    return what[..., 0], what[..., 1:], around(xp, cells.centres(xp, maps[0], size), where, reach)


class LocalizeDecoder(Decoder):
    @property
    def columns(self) -> tuple[str, ...]:
        return ("present", "label", "score", *CORNERS)

    def decode(self, xp: ModuleType, maps: Sequence[Array]) -> dict[str, Array]:
        if self.config.settings["loss"] == "squared":
            return self._from_vector(xp, maps[0])
        heat, classes, boxes = votes(xp, maps, self.config.shape[1:], self.config.settings["reach"])
        belief, presence = cells.softmax(xp, heat)
        belief = belief * ((iou(xp, boxes, cells.at_peak(xp, heat, boxes)) >= AGREEMENT) + 1e-12)
        return {
            "presence": cells.sigmoid(xp, presence),
            "box": cells.average(belief, boxes),
            "classes": cells.softmax(xp, cells.average(belief, classes))[0],
        }

    def _from_vector(self, xp: ModuleType, vector: Array) -> dict[str, Array]:
        """The textbook's `[p, x, y, h, w, c1..cn]`."""
        _, height, width = self.config.shape
        vector = xp.clip(vector, 0, 1)
        x, y, h, w = (vector[:, column] for column in range(1, 5))
        box = xp.stack([(x - w / 2) * width, (y - h / 2) * height, (x + w / 2) * width, (y + h / 2) * height], -1)
        return {"presence": vector[:, 0], "box": box, "classes": vector[:, 5:]}

    def result(
        self, image: str, arrays: Mapping[str, np.ndarray], placement: Placement, threshold: float
    ) -> Localization:
        score = float(arrays["presence"])
        if score < threshold:
            return Localization(image, False, None, score, None)
        label = self.config.names[arrays["classes"].argmax()]
        return Localization(image, True, label, score, rounded(placement.to_original(arrays["box"])))
