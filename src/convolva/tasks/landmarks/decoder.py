"""Each point has a heatmap, and each cell says where, seen from its centre, the point lies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from convolva.data.annotations import Annotation
from convolva.data.poses import UNNAMED, box_around
from convolva.tasks.decoder import Array, Decoder, Result
from convolva.tasks.drawing import SURE, Marker
from convolva.tasks.landmarks.settings import LandmarksSettings
from convolva.tasks.spatial import cells
from convolva.tasks.spatial.points import as_keypoints, point_cells, point_columns

if TYPE_CHECKING:
    from convolva.data.resize import Placement

NEAR = 2.0  # in strides: the cells this close to the peak share in the answer


@dataclass(frozen=True)
class Landmarks(Result):
    """Every point, with a score that is low where it is hidden."""

    points: Mapping[str, tuple[float, float]]
    scores: Mapping[str, float]

    def describe(self) -> str:
        return ", ".join(f"{name} ({x:.1f}, {y:.1f}) {self.scores[name]:.0%}" for name, (x, y) in self.points.items())

    def certainty(self) -> float:
        return sum(self.scores.values()) / len(self.scores)

    def places(self) -> dict[str | int, tuple[float, float]]:
        return {name: self.points[name] for name in self.counts()}

    def counts(self) -> dict[str, int]:
        return {name: 1 for name, score in self.scores.items() if score >= SURE}

    def annotations(self) -> list[Annotation]:
        """Most formats want a class and a box with the points."""
        points = as_keypoints(self.points, self.scores)
        return [Annotation(UNNAMED, self.certainty(), box_around(points.values()), points=points)]

    def rows(self) -> list[dict[str, str | float]]:
        return [point_cells(self.points, self.scores)]

    def mark(self, pen: Marker) -> None:
        pen.points(self.points, self.scores)


def votes(xp: ModuleType, maps: Sequence[Array], size: cells.Size) -> tuple[Array, Array]:
    """Heatmap logits (images, points, cells), and where each cell puts each point (images, points, cells, 2)."""
    heatmaps, offsets = maps
    _, points, rows, columns = heatmaps.shape
    offsets = xp.swapaxes(offsets.reshape(-1, points, 2, rows * columns), 2, 3)
    positions = cells.centres(xp, heatmaps, size) + offsets * cells.stride(heatmaps, size)
    return heatmaps.reshape(-1, points, rows * columns), positions


def near(xp: ModuleType, heatmap: Array, size: cells.Size, position: Array) -> Array:
    """Which cells (..., cells) lie around `position` (..., 1, 2)."""
    apart = cells.centres(xp, heatmap, size) - position
    return (apart * apart).sum(-1) <= (NEAR * cells.stride(heatmap, size)) ** 2 * 1.1


class LandmarksDecoder(Decoder[LandmarksSettings]):
    settings_type = LandmarksSettings
    has_thresholds = has_classes = False
    meanings: ClassVar = {
        "points": "The x and y of each of `names`, in pixels of the input.",
        "scores": "The probability that each is in sight and in that place.",
    }

    @property
    def columns(self) -> tuple[str, ...]:
        return point_columns(self.keypoints)

    @property
    def classes(self) -> tuple[str, ...]:
        return (UNNAMED,)

    @property
    def keypoints(self) -> tuple[str, ...]:
        return self.config.names

    def decode(self, xp: ModuleType, maps: Sequence[Array]) -> dict[str, Array]:
        size = self.config.shape[1:]
        if self.settings.loss == "squared":
            rows = maps[0].reshape(-1, len(self.config.names), 3)
            return {
                "points": rows[..., 1:] * cells.constant(xp, size[::-1], rows),
                "scores": xp.clip(rows[..., 0], 0, 1),
            }
        logits, positions = votes(xp, maps, size)
        belief, visibility = cells.softmax(xp, logits)
        # Only the highest peak counts: the mean of two would lie between them, on neither.
        belief = belief * near(xp, maps[0], size, cells.at_peak(xp, logits, cells.centres(xp, maps[0], size)))
        return {"points": cells.average(belief, positions), "scores": cells.sigmoid(xp, visibility) * belief.sum(-1)}

    def heatmaps(self, maps: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [] if self.settings.loss == "squared" else [cells.peak_heatmap(maps[0])]

    def result(self, image: str, arrays: Mapping[str, np.ndarray], placement: Placement) -> Landmarks:
        names, points = self.config.names, placement.to_original(arrays["points"]).round(2).tolist()
        return Landmarks(
            image,
            {name: (x, y) for name, (x, y) in zip(names, points, strict=True)},
            dict(zip(names, arrays["scores"].tolist(), strict=True)),
        )
