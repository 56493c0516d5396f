"""The values of mask files, exactly as they were saved: grey levels, the indices of a palette, or colours."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image

from convolva.data.images import upright
from convolva.data.pixels import Raster
from convolva.data.records import Encoding
from convolva.data.regions import LabelImage
from convolva.data.sources import open_image

WHITE = 0xFFFFFF
_GREY = 0x010101  # a grey level times this is its colour
_FAINT = 16  # of 255: the least opacity of paint
_TINT = 24  # levels between the channels of a grey that a JPEG has tinted


@dataclass(frozen=True, slots=True)
class MaskPixels:
    labels: LabelImage
    encoding: Encoding
    palette: Mapping[int, int] = field(default_factory=dict)  # the colour of each index that is used
    lossy: bool = False
    deep: bool = False
    areas: Counter[int] = field(default_factory=Counter)  # by value
    inner: Counter[int] = field(default_factory=Counter)  # the pixels that equal the next to the right and below

    def recoded(self, encoding: Encoding, code: Mapping[int, int]) -> MaskPixels:
        """With each value replaced."""
        old = np.array(sorted(self.areas))
        values = np.array([code[value] for value in old.tolist()])[np.searchsorted(old, self.labels.values)]
        areas, inner = Counter[int](), Counter[int]()
        for value, area in self.areas.items():
            areas[code[value]] += area
            inner[code[value]] += self.inner[value]
        return replace(self, labels=self.labels.with_values(values), encoding=encoding, areas=areas, inner=inner)


def read_mask(file: Path) -> MaskPixels:
    """Raises `UnreadableImage`."""
    with open_image(file) as stored:
        if pages := stored.others():
            raise ValueError(f"it has {pages}; save each image and each mask as a file of its own")
        pixels, lossy = stored.read(), stored.coarseness > 0 and file.suffix.lower() != ".gif"
        values, encoding = _codes(pixels, lossy)
        colours = pixels.getpalette() if isinstance(pixels, Image.Image) and encoding == "palette" else None
    values = upright(values, stored.header)
    labels = LabelImage.of(values)
    corner = values[:-1, :-1]
    flat = LabelImage.of(np.where((corner == values[1:, :-1]) & (corner == values[:-1, 1:]), corner, np.int32(-2)))
    areas, table = _areas(labels), bytes(colours or ())
    palette = {index: int.from_bytes(table[3 * index : 3 * index + 3]) for index in areas} if colours else {}
    return MaskPixels(labels, encoding, palette, lossy, isinstance(pixels, Raster), areas, _areas(flat))


def _areas(labels: LabelImage) -> Counter[int]:
    values, which = np.unique(labels.values, return_inverse=True)
    return Counter(dict(zip(values.tolist(), np.bincount(which, labels.lengths).astype(int).tolist(), strict=True)))


def _numbers(raster: Raster) -> np.ndarray:
    """Of 16 or 32 bits. What is negative, or no number, becomes -1."""
    values = raster.values[..., 0]
    if (raster.values != raster.values[..., :1]).any() and raster.values.shape[2] > 1:
        raise ValueError("a mask of 16-bit colour cannot be read; save it as grey, or with 8 bits")
    if values.dtype.kind == "f":
        values = np.nan_to_num(values, nan=-1, posinf=-1, neginf=-1)
        if (values != values.round()).any():
            raise ValueError("its values are not whole numbers; threshold it, and save it with 8 or 16 bits")
    return (
        values if values.dtype == np.uint16 else np.where((values < 0) | (values >= 2**31), -1, values.astype(np.int32))
    )


def _codes(image: Image.Image | Raster, lossy: bool) -> tuple[np.ndarray, Encoding]:
    if isinstance(image, Raster):
        return _numbers(image), "grey"
    if image.mode == "P":
        return np.asarray(image), "palette"
    if image.mode in ("1", "L"):
        return np.asarray(image.convert("L")), "grey"
    pixels = np.asarray(image.convert("RGBA"))
    colours = (np.ascontiguousarray(pixels).view(">u4")[..., 0] >> 8).astype(np.int32)
    if (clear := _unpainted(pixels[..., 3])).any():  # a layer that was painted over the image, perhaps in black
        colours = np.where(clear, 0, np.where(colours, colours, WHITE))
    if lossy and np.ptp(pixels[::3, ::3, :3], axis=2).max() <= _TINT:
        return np.asarray(image.convert("L")), "grey"
    return colours, "colour"


def _unpainted(opacity: np.ndarray) -> np.ndarray:
    """What has under half of the faintest paint's opacity. That fills areas, where a soft edge does not."""
    inside = opacity[:-1, :-1][(opacity[:-1, :-1] == opacity[1:, :-1]) & (opacity[:-1, :-1] == opacity[:-1, 1:])]
    filled, total = (np.bincount(one.ravel(), minlength=256) for one in (inside, opacity))
    paints = np.flatnonzero((filled > total / 2) & (np.arange(256) >= _FAINT))
    return opacity < max(paints.min(initial=opacity.max()), _FAINT) / 2


def in_one_encoding(masks: Mapping[Path, MaskPixels]) -> dict[Path, MaskPixels]:
    """Indices, if every file has the same palette. Otherwise what a viewer shows: greys if it can be, or colours.

    Programs that shrink PNG files give each a palette of its own, in which an index means nothing.
    """
    pairs = {pair for mask in masks.values() for pair in mask.palette.items()}
    shown = {mask.palette.get(v, v) for mask in masks.values() if mask.encoding != "grey" for v in mask.areas}
    grey = all(colour % _GREY == 0 for colour in shown)
    shared = len(pairs) == len(dict(pairs)) and not any(mask.encoding == "colour" for mask in masks.values())
    if pairs and shared and not (grey and len(shown) == len(pairs)):
        return {file: replace(mask, encoding="palette") for file, mask in masks.items()}

    def converted(mask: MaskPixels) -> MaskPixels:
        if mask.encoding == "grey":
            return mask if grey else mask.recoded("colour", {value: value * _GREY for value in mask.areas})
        code = {value: mask.palette.get(value, value) // (_GREY if grey else 1) for value in mask.areas}
        return replace(mask.recoded("grey" if grey else "colour", code), palette={})

    return {file: converted(mask) for file, mask in masks.items()}
