"""Captions, boxes, outlines and points, drawn so that they read on an image of any size and colour."""

from __future__ import annotations

import colorsys
import zlib
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Protocol

import numpy as np
from PIL import Image, ImageDraw

from convolva.data.regions import Region
from convolva.tasks.fonts import default_font, legible

Colour = tuple[int, ...]

# Light enough for black text. Neighbours differ most, so the first few suit colour-blind readers too.
_FIRST = ("ffb000", "4db8ff", "ff6fb5", "52e07c", "b48cff", "fff45c", "ff6b52", "5cf2e6", "d2a679", "c9d1dc")
_GOLDEN = 0.618034  # steps of this share of the colour wheel keep any run of hues apart
_TINT = 80  # of 255
SURE = 0.5  # a point that scores less is drawn hollow


class Marker(Protocol):
    """What a prediction is drawn with: a `Pen` on pixels, or the report's `Sketch` in SVG."""

    def caption(self, text: str) -> None: ...

    def box(
        self, box: Sequence[float], label: str, score: float, named: bool = True, number: int | None = None
    ) -> None:
        """`number` is the id of an object that is tracked, which then decides its colour."""

    def outline(self, region: Region, label: str, filled: bool = False, number: int | None = None) -> None:
        """Of an object, or `filled` of a class."""

    def tally(self, amounts: Mapping[str, str]) -> None:
        """A legend of how much there is of each class. It comes last."""

    def points(self, points: Mapping[str, Sequence[float]], scores: Mapping[str, float], named: bool = True) -> None:
        """Each has the colour of its place among them."""


class Palette:
    """A colour for each class, by its place among a model's `names`, so that it has one colour in every image."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        self._places = {name: place for place, name in enumerate(names)}
        self._objects = count() if len(names) == 1 else None

    def of_object(self, name: str) -> Colour:
        """With one class, colours are free to tell neighbours apart."""
        return nth_colour(next(self._objects) % len(_FIRST)) if self._objects else self[name]

    def __getitem__(self, name: str) -> Colour:
        if name not in self._places:  # then its spelling chooses, among the colours that are free
            taken, wanted = set(self._places.values()), zlib.crc32(name.encode(errors="replace"))
            near = ((wanted + step) % len(_FIRST) for step in range(len(_FIRST)))
            self._places[name] = next((place for place in near if place not in taken), len(taken))
        return nth_colour(self._places[name])


class Pen:
    def __init__(self, image: Image.Image, names: Sequence[str] = ()) -> None:
        self._palette = Palette(names)
        self._image, self._canvas = image, ImageDraw.Draw(image)
        self._width, self._height = image.size
        self._line = max(1, round(max(image.size) / 400))
        self._size = max(10, round(max(image.size) / 50))

    def caption(self, text: str) -> None:
        self._tag(text, 0, 0, (255, 255, 255))

    def box(
        self, box: Sequence[float], label: str, score: float, named: bool = True, number: int | None = None
    ) -> None:
        colour = id_colour(number) if number else self._palette[label]
        thin = _line_around(min(box[2] - box[0], box[3] - box[1]), self._line)
        self._canvas.rectangle(tuple(box), outline=colour, width=self._line if named else thin)
        if text := " ".join([f"#{number}"] * bool(number) + [label, f"{score:.2f}"] * named):
            self._tag(text, box[0], box[1] - self._tag_height, colour)

    def outline(self, region: Region, label: str, filled: bool = False, number: int | None = None) -> None:
        colour = id_colour(number) if number else self._palette[label] if filled else self._palette.of_object(label)
        draw_outline(self._image, region, colour, _line_around(region.area**0.5, self._line), filled)
        if number:
            self._tag(f"#{number}", region.box[0], region.box[1] - self._tag_height, colour)

    def tally(self, amounts: Mapping[str, str]) -> None:
        for row, (label, amount) in enumerate(list(amounts.items())[: self._height // self._tag_height]):
            self._tag(f"{label}: {amount}", 0, row * self._tag_height, self._palette[label])

    def points(self, points: Mapping[str, Sequence[float]], scores: Mapping[str, float], named: bool = True) -> None:
        """Dots, named in a legend at the far side of the image: beside them, the names would hide one another."""
        radius = 1.5 + self._line
        on_left = sum(x for x, _ in points.values()) > len(points) * self._width / 2
        if named and len(points) * self._tag_height <= self._height:
            for index, name in enumerate(points):
                corner = 0 if on_left else self._width, index * self._tag_height
                self._tag(f"{name} {scores[name]:.2f}", *corner, nth_colour(index))
        for index, (name, (x, y)) in enumerate(points.items()):
            colour = nth_colour(index)
            fill, outline = (colour, "black") if scores[name] >= SURE else (None, colour)
            self._canvas.circle((x - 0.5, y - 0.5), radius, fill, outline)

    @property
    def _tag_height(self) -> int:
        return round(default_font(self._size).getbbox("Ag")[3]) + self._line

    def _tag(self, text: str, x: float, y: float, colour: Colour) -> None:
        """Text on a patch of colour, moved as far as it takes to stay in the image."""
        text, font = legible(" ".join(text.split()), self._size)
        width = font.getlength(text) + 2 * self._line
        x, y = max(0, min(x, self._width - width)), max(0, y)
        self._canvas.rectangle((x, y, x + width, y + self._tag_height), colour)
        baseline = y + default_font(self._size).getbbox("A")[3]  # fonts differ in the room that they leave above it
        self._canvas.text((x + self._line, baseline), text, "black", font, anchor="ls")


def _line_around(side: float, widest: int) -> int:
    """The width of a line that leaves an object of this side in view."""
    return max(min(widest, round(side / 16)), 1)


def draw_outline(image: Image.Image, region: Region, colour: Colour, line: int, filled: bool = False) -> None:
    """Just inside the region, so that two that touch both show. A `filled` one is tinted too."""
    inside = bitmap = region.bitmap()
    for _ in range(line):
        padded = np.pad(inside, 1)
        inside = inside & padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    opacity = np.where(inside, np.uint8(_TINT * filled), bitmap * np.uint8(255))
    if region:
        image.paste(colour, region.box, Image.fromarray(opacity))


def id_colour(number: int) -> Colour:
    return nth_colour(number - 1)


def nth_colour(index: int) -> Colour:
    if index < len(_FIRST):
        return tuple(bytes.fromhex(_FIRST[index]))
    hue, saturation = index * _GOLDEN % 1, (0.3, 0.65)[index % 2]
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, saturation, 0.9))
