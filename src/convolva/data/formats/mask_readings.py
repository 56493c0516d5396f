"""The ways to read a set of masks: as classes, as objects, as a file for each of either, or as both in two files."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np

from convolva.data.formats import mask_values
from convolva.data.formats.collector import Collector
from convolva.data.formats.mask_names import Key
from convolva.data.formats.mask_pairs import MaskFile
from convolva.data.formats.mask_pixels import MaskPixels, in_one_encoding
from convolva.data.formats.mask_shades import hardened
from convolva.data.formats.mask_values import Classes, Masks
from convolva.data.outlines import UNKNOWN
from convolva.data.records import (
    BACKGROUND,
    VOID,
    Legend,
    counted,
    some_of,
)
from convolva.data.regions import Region
from convolva.errors import InputError

OBJECT = "object"  # the class of objects that have no other

_NEGATIVE = 0.7  # by how much a mask's share of black differs from the usual one, if it is inverted
_OF_OBJECTS = re.compile(r"segmentationobject|instance", re.IGNORECASE)

Pairs = dict[Path, list[MaskFile]]
Labelled = list[tuple[str, Region]]


@dataclass(frozen=True)
class Reading:
    """The regions of each photo with their classes, of which `VOID` is one."""

    regions: Mapping[Path, Labelled]
    legend: Legend
    words: str  # how the values were taken


def interpreted(collector: Collector, pairs: Pairs, masks: Masks, key: Key) -> Reading:
    files = [one.path for some in pairs.values() for one in some]
    depth = len(collector.tree.folder.parts)
    of_objects = {file for file in files if _OF_OBJECTS.search("/".join(file.parts[depth:]))}
    both = {photo: some for photo, some in pairs.items() if len(some) == 2 == len({o.path in of_objects for o in some})}
    if both and 2 * len(both) > sum(len(some) > 1 for some in pairs.values()):
        return _classes_and_objects(collector, pairs, masks, key, of_objects)
    tags = {one.tag for some in pairs.values() for one in some}
    single = all(len(some) == 1 for some in pairs.values())
    masks, void, remarks = _cleaned(collector, {file: masks[file] for file in files}, key)
    binary = all(len(mask.areas.keys() - {0, UNKNOWN, *void}) < 2 for mask in masks.values())
    tags_are_classes = binary and 1 < len(tags) <= max(len(pairs) / 2, 2) and "" not in tags
    if single and not tags_are_classes:
        own = {photo: masks[one.path] for photo, (one,) in pairs.items()}
        numbered = not binary and len(of_objects) == len(files) and collector.tree.wanted.kind != "pixels"
        if numbered or mask_values.are_objects(masks, void, collector.tree.wanted, named=_names_several(key)):
            return _as_objects(collector, own, void, key, remarks)
        _note_negatives(collector, masks)
        return _as_classes(own, mask_values.classes_of(masks, void, key, collector.tree.wanted), remarks)
    if not binary:
        first, second, *_ = next(some for some in pairs.values() if len(some) > 1)
        raise _rivals(first.path, second.path)
    return _as_layers(collector, pairs, masks, void, key, remarks)


def _note_negatives(collector: Collector, masks: Masks) -> None:
    """A few black and white masks among many may have been saved the other way round."""
    shares = {file: mask.areas[0] / mask.areas.total() for file, mask in masks.items() if len(mask.areas) == 2}
    usual = float(np.median(list(shares.values()))) if shares else 0.5
    odd = [file for file, share in shares.items() if abs(share - usual) > _NEGATIVE]
    if odd and 4 * len(odd) < len(shares):
        collector.note("bad-label", f"{some_of(odd)} may have black and white the other way round than the rest", *odd)


def _names_several(key: Key) -> bool:
    return max(len(key.listed), len(key.by_number), len(key.by_colour)) > 2


def _rivals(first: Path, second: Path) -> InputError:
    return InputError(f"{first} and {second} are two masks of the same things; move one set out of the folder")


def _cleaned(collector: Collector, masks: Masks, key: Key) -> tuple[Masks, set[int], str]:
    """In one encoding and with hard edges; their void values; and what there is to say of that."""
    wanted, masks, remarks = collector.tree.wanted, in_one_encoding(masks), ""
    void = mask_values.asked_void(masks, wanted.ignore)
    if void and not wanted.legend and not void <= mask_values.pooled_areas(masks).keys():
        collector.note("masks", f"some value of --ignore {' '.join(wanted.ignore)} is in none of the masks")
    named = {*key.by_colour, *(wanted.legend.names_by("colour") if wanted.legend else ())}
    if hard := hardened(masks, void, named):
        masks, remarks = hard, ". Shades at edges go to the nearer value, or are ignored where that is in doubt"
    encoding, legend = next(iter(masks.values())).encoding, wanted.legend
    if legend and legend.values:
        void |= set(legend.void if legend.encoding == encoding else ())
    if "none" not in wanted.ignore:
        void |= mask_values.usual_void(masks, void) - set(legend.names_by(encoding) if legend else ())
    if ignored := sorted(void & mask_values.pooled_areas(masks).keys() - {UNKNOWN}):
        shown = [f"#{value:06x}" if encoding == "colour" else value for value in ignored]
        remarks += f". Pixels of {some_of(shown)} are neither learnt nor scored"
        remarks += "" if wanted.ignore or legend else " (--ignore none makes that a class)"
    return masks, void, remarks


def _as_classes(masks: Mapping[Path, MaskPixels], classes: Classes, remarks: str) -> Reading:
    def regions(mask: MaskPixels) -> Labelled:
        named = ((classes.names.get(value, VOID), region) for value, region in mask.labels.regions().items())
        return [(name, region) for name, region in named if name != classes.background]

    colour = classes.legend.encoding == "colour"
    shown = {f"#{value:06x}" if colour else str(value): name for value, name in classes.names.items()}
    meanings = [value if value == name else f"{value} ({name})" for value, name in shown.items()]
    words = f"the values of the masks are taken as classes: {some_of(meanings, 12)}"
    words += remarks if classes.background == BACKGROUND else f". {classes.background} is the background{remarks}"
    return Reading({photo: regions(mask) for photo, mask in masks.items()}, classes.legend, words)


def _lone_name(collector: Collector, key: Key) -> str:
    """For objects whose masks name no class."""
    wanted = collector.tree.wanted
    listed = key.listed or tuple({**key.by_number, **key.by_colour}.values())
    for names in (wanted.names[wanted.kind == "pixels" :], listed[len(listed) > 1 :]):
        if len(names) == 1:
            return names[0]
    return OBJECT


def _as_objects(
    collector: Collector, masks: Mapping[Path, MaskPixels], void: set[int], key: Key, remarks: str
) -> Reading:
    name, ignored = _lone_name(collector, key), {UNKNOWN, *void}
    regions = {
        photo: [
            (VOID if value in ignored else name, one)
            for value, one in mask.labels.regions().items()
            if value or 0 in void
        ]
        for photo, mask in masks.items()
    }
    most = max(len(mask.areas.keys() - {0, *ignored}) for mask in masks.values())
    words = f"the values of the masks are taken as objects, up to {most:,} in an image{remarks}"
    return Reading(regions, Legend(void=tuple(sorted(void)), objects=True), words)


def _as_layers(collector: Collector, pairs: Pairs, masks: Masks, void: set[int], key: Key, remarks: str) -> Reading:
    """Black and white files, each of an object or of a class, which its name or its folder says."""
    tags = Counter(one.tag for some in pairs.values() for one in some)
    named = len(tags) > 1 and "" not in tags and max(tags.values()) > 1
    objects = not named or any(len({one.tag for one in some}) < len(some) for some in pairs.values())
    lone, regions = _lone_name(collector, key), dict[Path, Labelled]()
    for photo, some in pairs.items():
        layers = [(one, masks[one.path].labels.regions()) for one in some]
        regions[photo] = [
            (VOID if value in (UNKNOWN, *void) else one.tag if named else lone, region)
            for one, by_value in layers
            for value, region in by_value.items()
            if value
        ]
    if not objects or max(map(len, pairs.values())) == 2:
        _refuse_second_opinions(pairs, regions)
    names = sorted({name for some in regions.values() for name, _ in some} - {VOID})
    values = {} if objects else {name: value for value, name in enumerate([BACKGROUND, *names])}
    words = f"each mask file is taken as {'an object' if objects else f'a class: {some_of(names, 12)}'}{remarks}"
    return Reading(regions, Legend(values=values, objects=objects), words)


def _refuse_second_opinions(pairs: Pairs, regions: Mapping[Path, Labelled]) -> None:
    """Two people's masks of one image cover much the same pixels, and two classes or objects do not."""
    several = [photo for photo, some in pairs.items() if len(some) > 1][:20]
    alike = [
        photo
        for photo in several
        if any(a.area + b.area > 1.6 * Region.union([a, b]).area for (_, a), (_, b) in combinations(regions[photo], 2))
    ]
    if 2 * len(alike) > len(several):
        raise _rivals(*(one.path for one in pairs[alike[0]][:2]))


def _classes_and_objects(collector: Collector, pairs: Pairs, masks: Masks, key: Key, of_objects: set[Path]) -> Reading:
    """As Pascal VOC has them: one mask gives each pixel its class, and another its object."""
    by_class, by_object = (
        {photo: one.path for photo, some in pairs.items() for one in some if (one.path in of_objects) == wanted}
        for wanted in (False, True)
    )
    cleaned, void, remarks = _cleaned(collector, {file: masks[file] for file in by_class.values()}, key)
    classes = mask_values.classes_of(cleaned, void, key, collector.tree.wanted)
    reading = _as_classes({photo: cleaned[file] for photo, file in by_class.items()}, classes, remarks)
    if collector.tree.wanted.kind == "pixels":
        return reading
    numbered, regions = in_one_encoding({file: masks[file] for file in by_object.values()}), dict[Path, Labelled]()
    for photo in (photo for photo in by_class if photo in by_object):
        values, objects = cleaned[by_class[photo]].labels.array(), numbered[by_object[photo]].labels.regions()
        named = [(classes.names.get(_commonest(values, one), VOID), one) for value, one in objects.items() if value]
        regions[photo] = [(name, one) for name, one in named if name != classes.background]
    words = f"{reading.words}. {counted(len(by_object), 'further mask')} number the objects"
    return Reading(regions, replace(classes.legend, objects=True), words)


def _commonest(values: np.ndarray, region: Region) -> int:
    left, top, right, bottom = region.box
    found, counts = np.unique(values[top:bottom, left:right][region.bitmap()], return_counts=True)
    return int(found[counts.argmax()])
