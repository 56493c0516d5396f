"""What the values of a set of masks mean: classes or objects, and what is void.

One mask cannot tell, so all of a data set's are looked at together.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from convolva.data.formats.mask_names import Key
from convolva.data.formats.mask_pixels import WHITE, MaskPixels
from convolva.data.formats.tree import Wanted
from convolva.data.outlines import MOST_CLASSES, UNKNOWN
from convolva.data.records import BACKGROUND, Legend
from convolva.errors import InputError

FOREGROUND = "foreground"

_VOC_VOID = 0xE0E0C0  # the colour of index 255 in Pascal VOC's palette
_VOID_NAMES = ("void", "ignore", "__ignore__")
_MOSTLY = 0.8  # of the pixels and of the corners, from which white is the background
_FEW = 32  # values, which could all be classes
_SAMPLED = 40  # masks, whose values are taken apart into pieces

Masks = Mapping[Path, MaskPixels]


def pooled_areas(masks: Masks) -> Counter[int]:
    areas = Counter[int]()
    for mask in masks.values():
        areas.update(mask.areas)
    return areas


def value_of(text: str) -> int | None:
    """A number, or a colour as `#rrggbb` or `r,g,b`. Anything else may be the name of a class."""
    text = text.strip()
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        return int(text[1:], 16)
    if not re.fullmatch(r"-?\d+|\(?\d+([, ]+\d+){2}\)?", text):
        return None
    parts = list(map(int, re.findall(r"-?\d+", text)))
    return parts[0] if len(parts) == 1 else int.from_bytes(bytes(parts)) if max(parts) < 256 else None


def asked_void(masks: Masks, ignore: Sequence[str]) -> set[int]:
    """The values that the user named, by number or by colour."""
    void, encoding = set(), next(iter(masks.values())).encoding
    indices = {colour: index for mask in masks.values() for index, colour in mask.palette.items()}
    for text in ignore:
        if (value := value_of(text)) is None:
            continue
        if text.strip().lstrip("-").isdecimal():
            void.add(value * 0x010101 if encoding == "colour" and value < 256 else value)
        else:
            grey = value // 0x010101 if value % 0x010101 == 0 else UNKNOWN
            void.add({"colour": value, "palette": indices.get(value, UNKNOWN), "grey": grey}[encoding])
    return void


def usual_void(masks: Masks, spared: Collection[int]) -> set[int]:
    """255 among indices, as Pascal VOC and most sets since have it; but not as the white of a black and white mask."""
    values, encoding = set(pooled_areas(masks)) - {UNKNOWN}, next(iter(masks.values())).encoding
    if encoding == "colour":
        in_vocs_palette = all(value & 0x3F3F3F == 0 for value in values - {_VOC_VOID})
        return {_VOC_VOID} & values if in_vocs_palette else set()
    top = max(values, default=0)
    others = values - {0, top} - set(spared)
    if top not in (255, 65535) or top - 1 in values or not others:
        return set()
    if others == {1} and not any({1, top} <= mask.areas.keys() for mask in masks.values()):
        return set()  # some files have 0 and 1, and the others 0 and 255
    return {top} if encoding == "palette" or max(others) < max(2 * _FEW, 2 * len(others)) or top > 255 else set()


def are_objects(masks: Masks, void: Collection[int], wanted: Wanted, named: bool) -> bool:
    """Whether the values number the objects of each image. Where either is possible, the task decides.

    An object is in one piece, and an image with more objects has the numbers of one with fewer.
    """
    own = [sorted(mask.areas.keys() - {0, UNKNOWN, *void}) for mask in masks.values()]
    values, most = {value for some in own for value in some}, max(map(len, own))
    if len(values) > MOST_CLASSES:
        return True
    if (legend := wanted.legend) and values <= legend.names_by(next(iter(masks.values())).encoding).keys():
        return False
    if legend and legend.objects and not legend.values and most > 1:
        return True
    if named or most < 2:
        return False
    sampled = [mask for mask, some in zip(masks.values(), own, strict=True) if some]
    regions = (mask.labels.regions() for mask in sampled[:: -(-len(sampled) // _SAMPLED)])
    whole = [
        max(piece.area for piece in region.pieces()) >= 0.9 * region.area
        for by_value in regions
        for value, region in list(by_value.items())[:_FEW]
        if value in values
    ]
    if np.mean(whole) < 0.75:
        return False
    unshared = len(values) > max(_FEW // 4, sum(map(len, own)) / 1.5)  # a class would be in several images
    if most > _FEW or unshared or len(values) > max(_FEW, len(sampled)):
        return True
    first = sorted(values)
    numbered = np.mean([some == first[: len(some)] for some in own]) >= 0.8
    if wanted.kind in ("masks", "boxes"):
        return bool(numbered or len(values) > _FEW // 2)
    varied = len(set(map(len, own)) - {0}) > 2 or most > _FEW // 4
    return bool(numbered and varied and (wanted.kind != "pixels" or most > _FEW // 4))


@dataclass(frozen=True)
class Classes:
    """The class of each value. The first is the background, and values that are not here are void."""

    names: Mapping[int, str]
    legend: Legend

    @property
    def background(self) -> str:
        return next(iter(self.legend.values))


def classes_of(masks: Masks, void: Collection[int], key: Key, wanted: Wanted) -> Classes:
    """By a model's legend, or else the key, or else as their own numbers or colours."""
    areas, encoding = pooled_areas(masks), next(iter(masks.values())).encoding
    values = sorted(areas.keys() - {UNKNOWN, *void})
    if not values:
        raise InputError(f"{next(iter(masks))}: every pixel of every mask is ignored; check --ignore")
    palette = {index: colour for mask in masks.values() for index, colour in mask.palette.items()}
    colours = {value: value for value in values} if encoding == "colour" else palette
    known = wanted.legend.names_by(encoding) if wanted.legend else {}
    given = key.names({value: areas[value] for value in values}, colours, known)
    binary = values[0] == 0 and (len(values) == 2 or (values[1:] == [1, 255] and not given))
    usual = max(values, key=areas.__getitem__)
    white = usual == (WHITE if encoding == "colour" else 255) and (binary or encoding == "colour")
    inverted = white and not (given or known) and _fills(masks, usual)
    if not inverted and (0 in values or encoding != "colour"):
        usual = values[0]
    first = next((value for value in values if given.get(value, "").strip("_").lower() == BACKGROUND), usual)

    def name(value: int) -> str:
        if value in given and (value not in known or given[value] in wanted.names):
            return BACKGROUND if given[value] == "_background_" else given[value]
        if value in known:
            return known[value]
        if binary and value != first:
            return wanted.names[-1] if len(wanted.names) == 1 + (wanted.kind == "pixels") else FOREGROUND
        unnamed = value == first and (value == 0 or binary or inverted or 0 in void)
        return BACKGROUND if unnamed else f"#{value:06x}" if encoding == "colour" else str(value)

    names = {value: name(value) for value in (first, *(sorted(values, key=name) if encoding == "colour" else values))}
    unwanted = {names[first]}.intersection(wanted.ignore)  # `ignoring` takes out any other class
    names = {value: one for value, one in names.items() if one not in unwanted and one.lower() not in _VOID_NAMES}
    by_name = {one: value for value, one in names.items()}
    if wanted.legend and wanted.legend.values:  # these masks may happen to lack the model's background
        by_name = dict([next(iter(wanted.legend.values.items()))]) | by_name
    shown = {one: palette[value] for one, value in by_name.items() if value in palette}
    return Classes(names, Legend(encoding, by_name, shown, tuple(sorted(void)), objects=False))


def _fills(masks: Masks, value: int) -> bool:
    """Whether it is the ground that the rest lie on. A thing that nearly fills the frame still leaves the corners."""
    areas, corners = pooled_areas(masks), np.concatenate([mask.labels.values[[0, -1]] for mask in masks.values()])
    return bool(min(areas[value] / areas.total(), np.mean(corners == value)) > _MOSTLY)
