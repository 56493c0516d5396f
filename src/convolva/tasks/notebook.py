"""How answers and figures show in a notebook. Every text is escaped, and the colours are the notebook's own."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup
from PIL import Image

from convolva.data.images import decode_image
from convolva.data.regions import Region
from convolva.data.sources import ImageSource
from convolva.tasks.drawing import Marker, Pen

_SOFT = "opacity: .7"
_ALONE, _IN_A_GRID = 560, 300  # pixels a side. An image is drawn on at the size that it is shown at.


def html(*parts: str) -> str:
    """The classes keep MathJax from typesetting a name with dollar signs in it."""
    whole = Markup('<div class="tex2jax_ignore mathjax_ignore" style="{}">{}</div>')
    return str(whole.format("display: grid; gap: .6em; overflow-wrap: anywhere", Markup().join(parts)))


def heading(title: str, remark: str = "") -> Markup:
    return Markup('<div><b>{}</b> <span style="{}">{}</span></div>').format(title, _SOFT, remark)


def soft(text: str) -> Markup:
    return Markup('<div style="{}">{}</div>').format(_SOFT, text)


def bullets(items: Iterable[str]) -> Markup:
    listed = Markup().join(Markup("<li>{}</li>").format(item) for item in items)
    return listed and Markup('<ul style="margin: 0; padding-left: 1.4em">{}</ul>').format(listed)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], align: str = "right") -> Markup:
    """The first cell of a row names it."""

    def row(cells: Sequence[str], tag: str) -> Markup:
        cell = Markup('<{0} style="text-align: {1}; padding: .25em .7em; overflow-wrap: break-word">{2}</{0}>')
        joined = Markup().join(cell.format(tag, align if place else "left", text) for place, text in enumerate(cells))
        return joined and Markup("<tr>{}</tr>").format(joined)

    whole = Markup('<div style="{}"><table style="{}"><thead>{}</thead><tbody>{}</tbody></table></div>')
    style = "margin: 0; border-collapse: collapse; table-layout: auto; font-variant-numeric: tabular-nums"
    body = Markup().join(row(cells, "td") for cells in rows)
    return whole.format("overflow: auto; max-height: 28em", style, row(header, "th"), body)


def figure(picture: Image.Image | None, *captions: str) -> Markup:
    shown = Markup()
    if picture:
        picture.save(content := io.BytesIO(), "jpeg", quality=88, subsampling=0)
        tag = Markup('<img src="data:image/jpeg;base64,{}" alt="" style="display: block; margin: 0 0 .3em; {}">')
        shown = tag.format(base64.b64encode(content.getbuffer()).decode(), "max-width: 100%")
    return Markup("<div>{}{}</div>").format(shown, Markup().join(captions))


def grid(figures: Iterable[str]) -> Markup:
    style = f"display: grid; grid-template-columns: repeat(auto-fill, min({_IN_A_GRID}px, 100%)); gap: 1em"
    return Markup('<div style="{}">{}</div>').format(style, Markup().join(figures))


def picture(source: ImageSource, mark: Callable[[Marker], None], names: Sequence[str], alone: bool) -> Image.Image:
    """At one size, so that the marks read on a digit as on a slide. Raises `UnreadableImage`."""

    def size(width: int, height: int) -> tuple[int, int]:
        scale = (_ALONE if alone else _IN_A_GRID) / max(width, height)
        return max(round(width * scale), 1), max(round(height * scale), 1)

    decoded = decode_image(source, lambda header: size(header.width, header.height))
    original = decoded.header.width, decoded.header.height
    image = decoded.resized(*size(*original)).convert("RGB")
    mark(_Scaled(Pen(image, names), np.divide(image.size, original), image.size))
    return image


@dataclass(frozen=True)
class _Scaled:
    """A `Marker` for a copy of the image at another size."""

    pen: Pen
    scale: np.ndarray  # across and down
    size: tuple[int, int]

    def caption(self, text: str) -> None:
        """There is room for it under the image."""

    def box(
        self, box: Sequence[float], label: str, score: float, named: bool = True, number: int | None = None
    ) -> None:
        self.pen.box((np.tile(self.scale, 2) * box).tolist(), label, score, named, number)

    def outline(self, region: Region, label: str, filled: bool = False, number: int | None = None) -> None:
        self.pen.outline(region.warped(np.eye(2, 3) * self.scale[:, None], *self.size), label, filled, number)

    def tally(self, amounts: Mapping[str, str]) -> None:
        self.pen.tally(amounts)

    def points(self, points: Mapping[str, Sequence[float]], scores: Mapping[str, float], named: bool = True) -> None:
        self.pen.points({name: (self.scale * point).tolist() for name, point in points.items()}, scores, named)
