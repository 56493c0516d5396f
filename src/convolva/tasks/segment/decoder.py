"""Each pixel says whether it is of an object, and where its centre is. `grouping.py` makes objects of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import InitVar, dataclass, field, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from PIL import Image

from convolva.data.annotations import Annotation
from convolva.data.regions import RLE, Region
from convolva.tasks.decoder import Array
from convolva.tasks.dense.cells import pixels_of
from convolva.tasks.dense.decoder import Cells, DenseDecoder, Masked
from convolva.tasks.dense.stitching import Strips
from convolva.tasks.drawing import Marker
from convolva.tasks.segment import grouping
from convolva.tasks.segment.grouping import FOREGROUND, groups
from convolva.tasks.segment.settings import SegmentSettings
from convolva.tasks.spatial.cells import sigmoid
from convolva.tasks.spatial.objects import DetectedObject, Detection

if TYPE_CHECKING:
    from convolva.data.resize import Placement
    from convolva.tasks.config import Config


@dataclass(frozen=True)
class SegmentedObject(DetectedObject):
    area: int  # pixels
    mask: RLE  # which pycocotools decodes

    @classmethod
    def of(cls, label: str, score: float, region: Region, width: int, height: int) -> SegmentedObject:
        return cls(label, score, region.box, region.area, region.rle(width, height))

    @property
    def region(self) -> Region:
        return Region.of_rle(self.mask)

    def annotation(self) -> Annotation:
        return replace(super().annotation(), region=self.region)


@dataclass(frozen=True)
class Segmentation(Masked, Detection):
    """The objects in an image, best first. No two share a pixel, and `mask` numbers them from 1."""

    objects: tuple[SegmentedObject, ...]
    shape: InitVar[Any] = field(default=None, kw_only=True)  # the image's height and width

    def __post_init__(self, shape: tuple[int, int]) -> None:
        object.__setattr__(self, "shape", shape)

    @property
    def mask(self) -> np.ndarray:
        numbers = np.zeros(vars(self)["shape"], np.uint16 if len(self.objects) < 1 << 16 else np.int32)
        for number, found in enumerate(self.objects, 1):
            found.region.paint(numbers, number)
        return numbers

    @property
    def size(self) -> tuple[int, int]:
        return vars(self)["shape"][::-1]

    def mask_image(self, config: Config) -> Image.Image:
        return Image.fromarray(self.mask)

    def regions(self) -> Iterator[tuple[Cells, Region]]:
        return ((found.cells(), found.region) for found in self.objects)

    def mark(self, pen: Marker) -> None:
        for found in self.objects:
            pen.outline(found.region, found.label, number=found.id)
        pen.tally({label: f"{count:,}" for label, count in self.counts().items()})


class SegmentDecoder(DenseDecoder[SegmentSettings]):
    settings_type = SegmentSettings
    has_objects = True
    meanings: ClassVar = {
        "maps": "For each pixel: the logit that it is of an object; the x and y from it to that object's centre, in "
        "radii; the logarithm of the radius over the one in `settings`; and a logit for each of `names`."
    }

    def decode(self, xp: ModuleType, maps: Sequence[Array]) -> dict[str, Array]:
        return {"maps": pixels_of(xp, maps)}

    def outputs(self, xp: ModuleType, maps: Sequence[Array]) -> dict[str, Array]:
        """Scores come with the objects, and are calibrated then."""
        return self.decode(xp, maps)

    def steps(self) -> list[str]:
        slope, offset = self.config.calibration
        return [
            self._first_step("maps"),
            *grouping.steps(self.settings.radius),
            f"Its score is sigmoid({slope} * logit(raw score) + {offset}). Keep it if that reaches its class's "
            "threshold (in `thresholds`, or else `threshold`).",
            "Resize its mask of 0 and 1 to the original's size bilinearly, with half-pixel centres and no "
            "antialiasing, and keep what is above 0.5.",
        ]

    def assembled(self, strips: Strips, placement: Placement) -> dict[str, np.ndarray]:
        found = sorted(groups(strips, placement, self.settings.radius), key=lambda group: -group.score)
        return {
            "scores": np.array([group.score for group in found], np.float32),
            "classes": np.array([group.label for group in found], np.int32),
            "run_counts": np.array([len(group.region.runs) for group in found], np.int32),
            "runs": np.concatenate([np.zeros((0, 3), np.int32), *(group.region.runs for group in found)]),
        }

    def heatmaps(self, maps: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [sigmoid(np, self.decode(np, maps)["maps"][:, FOREGROUND])]

    def result(self, image: str, arrays: Mapping[str, np.ndarray], placement: Placement) -> Segmentation:
        scores, classes, counts = arrays["scores"], arrays["classes"], arrays["run_counts"]
        ends, size = counts.cumsum(), (placement.width, placement.height)
        objects = (
            SegmentedObject.of(
                self.config.names[classes[row]],
                float(scores[row]),
                Region(arrays["runs"][ends[row] - counts[row] : ends[row]]),
                *size,
            )
            for row in np.flatnonzero((scores >= self.thresholds[classes]) & (counts > 0))
        )
        return Segmentation(image, tuple(objects), shape=size[::-1])
