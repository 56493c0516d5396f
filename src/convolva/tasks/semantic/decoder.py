"""Each pixel has its likeliest class beside the background, and a score: the probability of that class against it.

At a threshold of a half that is the argmax. An image's scores are kept as runs, so another threshold needs no network.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from PIL import Image

from convolva.data.annotations import Annotation
from convolva.data.records import Legend
from convolva.data.regions import LabelImage, Region
from convolva.errors import InputError
from convolva.tasks.decoder import Array
from convolva.tasks.dense.cells import pixels_of
from convolva.tasks.dense.decoder import Cells, DenseDecoder, Masked
from convolva.tasks.dense.stitching import Strips, at_original_size
from convolva.tasks.drawing import Marker, nth_colour
from convolva.tasks.semantic.settings import SemanticSettings
from convolva.tasks.spatial import cells
from convolva.tasks.spatial.boxes import CORNERS

if TYPE_CHECKING:
    from convolva.data.resize import Placement
    from convolva.tasks.config import Config

# A logit is kept in sixteenths while it is in doubt, and then in whole numbers, which make long runs. The steps are
# counted from the threshold in force, so rounding moves no pixel across it.
_FINE, _DOUBT, _SURE = 16, 3, 8


@dataclass(frozen=True)
class PixelClasses(Masked):
    """How many pixels each class has. `mask` has the place of each pixel's class among the keys of `areas`."""

    areas: Mapping[str, int]
    runs: InitVar[Any] = field(default=None, kw_only=True)  # the shape, and the length and class of each along the rows
    doubt: InitVar[float] = field(default=0.0, kw_only=True)

    def __post_init__(self, runs: tuple[tuple[int, int], np.ndarray, np.ndarray], doubt: float) -> None:
        vars(self).update(runs=runs, doubt=doubt)

    def certainty(self) -> float:
        """The Dice score that its own probabilities expect."""
        return 1 - vars(self)["doubt"]

    @property
    def mask(self) -> np.ndarray:
        shape, lengths, classes = vars(self)["runs"]
        return np.repeat(classes, lengths).reshape(shape)

    @property
    def size(self) -> tuple[int, int]:
        return vars(self)["runs"][0][::-1]

    def counts(self) -> dict[str, int]:
        return dict(self.areas)

    def describe(self) -> str:
        shares = self._shares()
        return ", ".join(f"{name} {share}" for name, share in shares.items()) or f"all {next(iter(self.areas))}"

    def annotations(self) -> list[Annotation]:
        return [Annotation(name, None, piece.box, piece) for name, piece in self._pieces()]

    def regions(self) -> Iterator[tuple[Cells, Region]]:
        for name, piece in self._pieces():
            yield dict(zip(("label", *CORNERS), (name, *piece.box), strict=True)), piece

    def mark(self, pen: Marker) -> None:
        for name, region in self._classes():
            pen.outline(region, name, filled=True)
        pen.tally(self._shares())

    def mask_image(self, config: Config) -> Image.Image:
        """With the values that the training masks had, or else with each class's place among the names."""
        legend = config.legend if config.legend and config.legend.values else Legend()
        values = np.array([legend.values.get(name, place) for place, name in enumerate(config.names)])
        if legend.encoding == "colour":
            return Image.fromarray((values[:, None] >> [16, 8, 0]).astype(np.uint8)[self.mask])
        image = Image.fromarray(values.astype(np.uint8 if values.max() < 256 else np.uint16)[self.mask])
        if legend.encoding == "palette":
            palette = np.zeros((256, 3), np.uint8)
            for place, (name, value) in enumerate(zip(config.names, values, strict=True)):
                palette[value] = list(legend.colours[name].to_bytes(3)) if name in legend.colours else nth_colour(place)
            image.putpalette(palette.tobytes())
        return image

    def _classes(self) -> list[tuple[str, Region]]:
        names = list(self.areas)
        return [(names[place], region) for place, region in LabelImage.of(self.mask).regions().items() if place]

    def _pieces(self) -> Iterator[tuple[str, Region]]:
        """The connected pieces of each class but the background."""
        return ((name, piece) for name, whole in self._classes() for piece in whole.pieces())

    def _shares(self) -> dict[str, str]:
        """Of the classes that are there, but the background."""
        total, (_, *others) = sum(self.areas.values()), self.areas.items()
        return {
            name: f"{100 * area / total:.3g}%" if area > total / 1e5 else "<0.001%" for name, area in others if area
        }


def refuse_background(names: Sequence[str], given: Collection[str], flag: str) -> None:
    if names[0] in given:
        raise InputError(f"{flag} {names[0]}: pixels get that class when no other reaches its threshold. Name another.")


class SemanticDecoder(DenseDecoder[SemanticSettings]):
    settings_type = SemanticSettings
    meanings: ClassVar = {
        "mask": "The index in `names` of each pixel of the input, at the model's thresholds.",
        "logits": "For each of `names` but the first, which is the background: its calibrated log-odds against that.",
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        refuse_background(config.names, config.thresholds, "--threshold")

    @property
    def classes(self) -> tuple[str, ...]:
        return self.config.names[1:]

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(name for name in super().columns if name != "score")

    def decode(self, xp: ModuleType, maps: Sequence[Array]) -> dict[str, Array]:
        logits = pixels_of(xp, maps)
        return {"logits": logits[:, 1:] - logits[:, :1]}

    def outputs(self, xp: ModuleType, maps: Sequence[Array]) -> dict[str, Array]:
        slope, offset = self.config.calibration
        logits = slope * self.decode(xp, maps)["logits"] + offset
        best, least = xp.argmax(logits, 1), cells.constant(xp, self.thresholds[1:], logits)
        return {"mask": (best + 1) * (cells.sigmoid(xp, xp.amax(logits, 1)) >= least[best]), "logits": logits}

    def steps(self) -> list[str]:
        return [
            self._first_step("logits"),
            "Resize it to the original's size bilinearly, with half-pixel centres and no antialiasing.",
            "A pixel has the class of its highest logit if the sigmoid of that reaches the class's threshold (in "
            "`thresholds`, or else `threshold`), and is otherwise the first of `names`. `mask` is this for the input.",
        ]

    def assembled(self, strips: Strips, placement: Placement) -> dict[str, np.ndarray]:
        parts, edges = [], self._edges
        for strip in at_original_size(strips, placement):
            best = strip.argmax(0).ravel() if len(strip) > 1 else np.zeros(strip[0].size, np.uint8)
            margins = np.nan_to_num(strip.max(0).ravel() - edges[best], nan=-_SURE).clip(-_SURE, _SURE)
            coarse = np.rint(margins) * _FINE
            levels = np.where(abs(margins) < _DOUBT, np.floor(margins * _FINE), coarse).astype(np.int16)
            starts = np.flatnonzero(np.concatenate([[True], (levels[1:] != levels[:-1]) | (best[1:] != best[:-1])]))
            parts.append((np.diff(starts, append=len(levels)).astype(np.int32), best[starts], levels[starts]))
        lengths, best, levels = map(np.concatenate, zip(*parts, strict=True))
        scores = cells.sigmoid(np, edges[best] + (levels + np.float32(0.5)) / _FINE)
        return {"lengths": lengths, "classes": (best + 1).astype(np.uint8), "scores": scores}

    @property
    def _edges(self) -> np.ndarray:
        """For each class but the background, the uncalibrated logit at which it reaches its threshold."""
        (slope, offset), thresholds = self.config.calibration, self.thresholds[1:]
        with np.errstate(divide="ignore"):
            return ((np.log(thresholds / (1 - thresholds)) - offset) / slope).clip(-_SURE, _SURE).astype(np.float32)

    def heatmaps(self, maps: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [cells.sigmoid(np, self.outputs(np, maps)["logits"].max(1))]

    def result(self, image: str, arrays: Mapping[str, np.ndarray], placement: Placement) -> PixelClasses:
        names, lengths = self.config.names, arrays["lengths"]
        classes = arrays["classes"] * (arrays["scores"] >= self.thresholds[arrays["classes"]])
        areas = np.bincount(classes, lengths, len(names)).astype(int).tolist()
        runs = (placement.height, placement.width), lengths, classes
        scores = arrays["scores"].astype(float)
        doubt = lengths @ np.where(classes, 1 - scores, scores) / max(lengths @ scores + sum(areas[1:]), 1)
        return PixelClasses(image, dict(zip(names, areas, strict=True)), runs=runs, doubt=float(doubt))
