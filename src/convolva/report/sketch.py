"""An image with its prediction and its labels, as data for an SVG. Names stay sharp text, in any script."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from convolva.data.outlines import regions_of
from convolva.data.regions import Region
from convolva.tasks.drawing import SURE, Colour, Palette, draw_outline, nth_colour

if TYPE_CHECKING:
    from convolva.data.records import Keypoint, Sample

_TINY = 96  # pixels a side, up to which JPEG's blocks would show
_OVERLAY = 960  # pixels, of the longer side
_LABEL = (255, 255, 255)
_CLOSEST = 0.25  # the smallest share of an image that a close-up shows


@dataclass(frozen=True)
class Mark:
    name: str
    score: float
    place: Sequence[float]  # a box or a point
    colour: str

    @property
    def sure(self) -> bool:
        return self.score >= SURE


@dataclass
class Sketch:
    """A `Marker`. Coordinates are pixels of the original image, whatever the size and shape of `source`."""

    source: str  # a data URI
    width: int
    height: int
    palette: Palette
    labels: Sample | None = None
    boxes: list[Mark] = field(default_factory=list)
    dots: list[Mark] = field(default_factory=list)
    outlines: list[tuple[Region, Colour, bool]] = field(default_factory=list)  # and whether each is filled
    amounts: Mapping[str, str] | None = None
    masks: bool = False  # the labels are shown by their outlines

    def caption(self, text: str) -> None:
        """A page has room for it under the image."""

    def box(
        self, box: Sequence[float], label: str, score: float, named: bool = True, number: int | None = None
    ) -> None:
        self.boxes.append(Mark(label, score, box, css(self.palette[label])))

    def outline(self, region: Region, label: str, filled: bool = False, number: int | None = None) -> None:
        self.outlines.append((region, self.palette[label] if filled else self.palette.of_object(label), filled))

    def tally(self, amounts: Mapping[str, str]) -> None:
        self.amounts = amounts

    @property
    def overlay(self) -> str | None:
        """The outlines, as a data URI. Thousands of paths would make a page slow, and pixels do not."""
        labels = self.labels.objects if self.labels and self.masks else ()
        shown = [(region, _LABEL, False) for region in regions_of(labels, self.width, self.height)] + self.outlines
        if not shown:
            return None
        size = [max(round(side * _OVERLAY / max(self.width, self.height)), 1) for side in (self.width, self.height)]
        image, matrix = (
            Image.new("RGBA", (size[0], size[1])),
            np.eye(2, 3) * [[size[0] / self.width], [size[1] / self.height]],
        )
        for region, colour, filled in shown:
            draw_outline(image, region.warped(matrix, *size), (*colour, 255), 3 if colour is _LABEL else 2, filled)
        return data_uri(image)

    def points(self, points: Mapping[str, Sequence[float]], scores: Mapping[str, float], named: bool = True) -> None:
        for index, (name, point) in enumerate(points.items()):
            self.dots.append(Mark(name, scores[name], point, css(nth_colour(index))))

    @property
    def labelled_points(self) -> list[tuple[Keypoint, Mark | None]]:
        """Each with the nearest dot of its name. Points without a box are of the image's one subject."""
        if not (self.dots and self.labels):
            return []
        points = [
            point for one in (self.labels.instances if self.boxes else [self.labels.subject]) for point in one.points
        ]
        namesakes = ([dot for dot in self.dots if dot.name == point.name] for point in points)
        return [
            (point, min(dots, key=lambda dot: math.dist(dot.place, (point.x, point.y)), default=None))
            for point, dots in zip(points, namesakes, strict=True)
        ]

    @property
    def labelled(self) -> list[Mark]:
        """The boxes of the labels."""
        return [
            Mark(f"{one.label} (not scored)" if one.ignore else one.label, 1, one.box, css(self.palette[one.label]))
            for one in (self.labels.instances if self.labels and not (self.dots or self.masks) else ())
            if one.box
        ]

    @property
    def legend(self) -> dict[str, str]:
        if self.amounts:
            return {f"{name}: {amount}": css(self.palette[name]) for name, amount in self.amounts.items()}
        return {mark.name: mark.colour for mark in [*self.dots, *reversed(self.boxes), *self.labelled]}

    @property
    def view(self) -> tuple[float, float, float, float]:
        """Left, top, width and height: the whole image, or a close-up where points are held against their labels."""
        size = np.array([self.width, self.height])
        if not (pairs := self.labelled_points):
            return 0, 0, self.width, self.height
        corners = [corner for box in self.boxes for corner in (box.place[:2], box.place[2:])]
        places = np.array([*((one.x, one.y) for one, _ in pairs), *(dot.place for _, dot in pairs if dot), *corners])
        extent = size * np.clip(1.8 * (np.ptp(places, 0) / size).max(), _CLOSEST, 1)
        corner = ((places.min(0) + places.max(0) - extent) / 2).clip(0, size - extent)
        return *corner.round(1).tolist(), *extent.round(1).tolist()


def css(colour: Colour) -> str:
    return "#" + bytes(colour).hex()


def as_image(pixels: np.ndarray) -> Image.Image:
    """From height x width x 1 or 3."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def data_uri(image: Image.Image, longest: int | None = None, quality: int = 82) -> str:
    """As a JPEG within `longest` pixels a side, or without that, exactly."""
    if longest and max(image.size) > longest:
        image = image.copy()
        image.thumbnail((longest, longest), Image.Resampling.BILINEAR)
    kind, content = "jpeg" if longest and max(image.size) > _TINY else "png", io.BytesIO()
    image.save(content, kind, quality=quality, compress_level=1)
    return f"data:image/{kind};base64,{base64.b64encode(content.getbuffer()).decode()}"
