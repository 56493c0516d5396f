"""One mapping for all the deep images of a data set, so that a brighter one stays brighter.

The range holds the content that a real share of the images have. Rare images and extremes widen it only a little.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median, median_low

import numpy as np

from convolva.data.levels import REACH, Exposures, common_white, levels_for
from convolva.data.pixels import Levels, Raster
from convolva.data.ranges import ValueRange, extremes, measure
from convolva.data.records import Finding, counted

_GAP = 4  # a factor between the peaks of images that sets some images apart
_USUAL = 0.1  # a real share: of the images, or of those of one class
_FEW_LEVELS = 16  # with fewer, an image is reported; with under half as many, it is as good as lost


@dataclass(frozen=True, slots=True, eq=False)
class Measured:
    """One deep image."""

    values: ValueRange
    classes: frozenset[str]
    bare: bool  # whether only its markers differ from the rest, so that `values` includes those
    in_16_bits: bool
    places: tuple[int, int]  # of its darkest and its brightest pixel

    @classmethod
    def of(cls, raster: Raster, classes: Iterable[str] = ()) -> Measured | None:
        found = measure(raster)
        bare = not (found and found.peak)
        if bare and (ends := extremes(raster)):
            found = ValueRange(*ends, ends, (ends[0], ends[0], ends[1]), 0, ends[1] - ends[0], blank=False)
        if not found:
            return None
        darkest, brightest = (int(np.argmax(raster.values == end)) for end in found.ends)
        return cls(found, frozenset(classes), bare, raster.values.itemsize == 2, (darkest, brightest))


def shared_levels(images: Sequence[Measured], eight_bit: int = 0) -> tuple[Levels, Exposures]:
    """The range of the images that belong together. `eight_bit` counts the other images that were looked at."""
    together = _on_one_scale([one for one in images if not one.bare] or images)
    low, high = _content_range(together)
    reach = REACH * (high - low) or math.inf
    usual = [one.values for one in together if low - reach <= one.values.low and one.values.high <= high + reach]
    low, high = min(one.low for one in usual), max(one.high for one in usual)

    least, greatest = _usual_range(together, lambda values: values.ends)
    darker, brighter = _usual_range(together, lambda values: (values.bulk[1], values.bulk[1]))
    span = median(one.span for one in usual)
    if brighter - darker <= span and not _usual_most(together, lambda values: not values.blank):
        # Nothing else tells these images apart, so the extremes are the content, unless they are the sensor's.
        low = low if _is_fixed([one.places[0] for one in together]) else min(low, least)
        high = high if _is_fixed([one.places[1] for one in together]) else max(high, greatest)
    content = levels_for(low, high)
    if span and _grey_levels(span, content) < _FEW_LEVELS and content[1] > 2 * (high - low):
        content = low, high  # the half of the scale that nothing uses cannot be spared
    # Headroom, so that an extreme is brighter or darker than any content even where it is clipped.
    room = REACH * max(span, brighter - darker)
    if _marks_a_class(together, (low - room, high + room)):
        room = max(room, span * 255 / _FEW_LEVELS / 2)  # all that the content can spare, as resizing dims a small thing
    levels = min(content[0], max(least, low - room)), max(content[1], min(greatest, high + room))

    magnitudes = sorted(one.magnitude for one in usual)
    faintest = min((one.span for one in usual if one.span), default=0.0)
    mixed = eight_bit >= _USUAL * (eight_bit + len(images))
    return levels, Exposures(magnitudes[0], magnitudes[len(usual) // 20], magnitudes[-1], faintest, mixed, content)


def check_levels(images: Mapping[str, ValueRange], levels: Levels) -> Iterator[Finding]:
    """Whether the range leaves the typical one of these images, by their names, too few grey levels."""
    black, white = levels
    contrast = median_low(one.contrast for one in images.values())
    left = _grey_levels(contrast, levels)
    if left >= _FEW_LEVELS or not contrast:  # a flat image loses nothing
        return
    middle = median_low(one.bulk[1] for one in images.values())
    reaches = {name: max(one.ends[1] - middle, middle - one.ends[0]) for name, one in images.items()}
    far = sorted((name for name in images if reaches[name] > (white - black) / 8), key=reaches.__getitem__)[::-1]
    cause = "It was chosen for images with more contrast than these"
    if far:
        low, high = images[far[0]].ends
        cause = (
            f"It is that wide for the values in {counted(len(far), 'image')}, such as {low:g} to {high:g} in {far[0]}; "
            "unless those are what the model should look for, clip them or bring the images to one scale"
        )
    message = (
        f"the range of {black:g} to {white:g} leaves {counted(left, 'grey level')} for the typical image, "
        f"whose values vary by {contrast:g} around {middle:g}. {cause}"
    )
    yield Finding("few-levels", message, tuple(far))


def _grey_levels(span: float, levels: Levels) -> int:
    return 1 + int(255 * span / (levels[1] - levels[0]))


def _content_range(images: Sequence[Measured]) -> Levels:
    """Where the images show a pattern, small spots that most images of every class lack are artefacts on it."""

    def content(values: ValueRange) -> Levels:
        return values.low, values.high

    if 2 * sum(one.values.blank for one in images) >= len(images):
        return _usual_range(images, content)
    bulk, most = _usual_range(images, lambda values: values.bulk[::2]), _usual_range(images, content, 1 / 2)
    return min(bulk[0], most[0]), max(bulk[1], most[1])


def _usual_range(images: Sequence[Measured], ends: Callable[[ValueRange], Levels], share: float = _USUAL) -> Levels:
    low = -_usual_most(images, lambda values: -ends(values)[0], share)
    return low, _usual_most(images, lambda values: ends(values)[1], share)


def _usual_most(images: Sequence[Measured], figure: Callable[[ValueRange], float], share: float = _USUAL) -> float:
    """The highest figure that this share of the images or of a class reach, and two at least if there are four."""
    figures: dict[str | None, list[float]] = defaultdict(list)
    for one in images:
        for name in (None, *one.classes):
            figures[name].append(figure(one.values))
    least = 2 if len(images) > 3 else 1
    shares = ((some, max(least, math.ceil(share * len(some)))) for some in figures.values())
    return max(sorted(some)[-count] for some, count in shares if count <= len(some))


def _marks_a_class(images: Sequence[Measured], reach: Levels) -> bool:
    """Whether most images of one class have values beyond `reach`, and those of another seldom do."""
    beyond = (one for one in images if one.values.ends[0] < reach[0] or one.values.ends[1] > reach[1])
    marked, everywhere = (Counter(name for one in some for name in one.classes or [""]) for some in (beyond, images))
    shares = [marked[name] / count for name, count in everywhere.items()]
    return min(shares) < _USUAL and max(shares) > 1 / 2


def _is_fixed(places: Sequence[int]) -> bool:
    """Whether a few places recur in all but a rare image."""
    recurring = sum(count for count in Counter(places).values() if count > max(1, _USUAL * len(places)))
    return recurring > (1 - _USUAL) * len(places)


def _on_one_scale(images: Sequence[Measured]) -> list[Measured]:
    """Without groups that are far brighter or dimmer all over than the largest, by a scale or past sharing a range."""
    ordered = sorted(images, key=lambda one: one.values.peak)
    gaps = [index for index, (a, b) in enumerate(pairwise(ordered), 1) if b.values.peak > _GAP * a.values.peak]
    groups = [ordered[start:stop] for start, stop in pairwise([0, *gaps, len(ordered)])]
    main = max(groups, key=len)
    everywhere = Counter(name for one in images for name in one.classes)

    def belongs(group: list[Measured]) -> bool:
        if group is main or len(main) < 3 or _are_exposures(*sorted((group, main), key=groups.index)):
            return True
        magnitude, magnitudes = median(one.values.magnitude for one in group), [one.values.magnitude for one in main]
        if min(magnitudes) / 2 <= magnitude <= max(magnitudes) * 2:  # the same background, with spots or without
            return True
        here, in_main = (Counter(name for one in some for name in one.classes) for some in (group, main))
        return any(here[name] > 1 and _GAP * in_main[name] < everywhere[name] for name in here)

    return [one for group in groups if belongs(group) for one in group]


def _are_exposures(dim: list[Measured], bright: list[Measured]) -> bool:
    """Whether two groups differ by something other than the ratio of their scales, and can share a range."""
    peaks = [median(one.values.peak for one in some) for some in (dim, bright)]
    whites = [common_white(some[-1].values.peak, some[-1].in_16_bits) for some in (dim, bright)]
    if not peaks[0] or abs(math.log2(peaks[1] / peaks[0] * whites[0] / whites[1])) < 1 / 2:
        return False
    joint = min(one.values.low for one in dim + bright), max(one.values.high for one in dim + bright)
    return _grey_levels(median(one.values.span for one in dim), joint) >= _FEW_LEVELS / 2
