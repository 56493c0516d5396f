"""The shades that anti-aliasing, resizing or JPEG leaves at the edges in a mask, and the values that were painted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from itertools import combinations, combinations_with_replacement
from pathlib import Path

import numpy as np

from convolva.data.formats.mask_pixels import MaskPixels
from convolva.data.formats.mask_values import Masks, pooled_areas
from convolva.data.outlines import UNKNOWN
from convolva.data.records import Encoding
from convolva.errors import InputError

_FLAT = 0.25  # the share of a value's pixels that are inside an area of it, below which it is only found at edges
_RARE = 0.002  # of the areas beside the background, under which a value is there only by chance
_APART = 48  # levels, within which a blurred or compressed colour is still the same
_ROUNDED = 6  # levels, by which a shade that was not compressed may be off a blend of two colours
_DOUBTFUL = 0.6  # the share of the painted pixels that may be void
_FEW = 32  # values, which could all be classes
_MOST_BLENDED = 16  # painted values. Among more, some two of them blend into any shade.


def hardened(masks: Masks, spared: Collection[int], named: Collection[int]) -> dict[Path, MaskPixels] | None:
    """Without shades, if there are such. `named` has the colours that are known to be classes.

    A shade goes to the nearer of the two values that it is a blend of. Where that is in doubt, it becomes void.
    """
    encoding, areas, inner = next(iter(masks.values())).encoding, pooled_areas(masks), Counter[int]()
    if encoding == "palette" or max(areas) < 2 * _APART or any(mask.deep for mask in masks.values()):
        return None
    for mask in masks.values():
        inner.update(mask.inner)
    flat = [value for value, _ in inner.most_common() if value >= 0 and inner[value] >= _FLAT * areas[value]]
    shades, lossy = areas.keys() - set(flat), any(mask.lossy for mask in masks.values())
    # Classes of thin lines have no inside either. They are a few colours, or small indices.
    many = len(shades) > _FEW // 4 if encoding == "colour" else len(shades) > 2 and max(shades - {255}) > _FEW
    blurred = many and (len(shades) > len(flat) or _are_ramps(areas, inner)) and not _are_numbers(masks)
    if not shades or not (lossy or blurred):
        return None
    values = np.array(list(areas))
    anchors = _anchors(values, flat, inner, encoding, _APART if lossy else _APART // 3)
    if encoding == "colour":
        anchors = _with_unblended(anchors, areas, named, 2 * _APART if lossy else _APART)
    nearest = _unblended(_channels(values, encoding), _channels(anchors, encoding), _APART if lossy else 0)
    found = np.array(list(areas.values()))[nearest != 0]
    if not lossy and found[nearest[nearest != 0] < 0].sum() > _DOUBTFUL * found.sum():
        raise InputError(
            f"{next(iter(masks))}: these masks have too many shades to tell their classes, as cut-outs of photos "
            "would. Save each with one flat colour or value for a class"
        )
    code = dict(zip(values.tolist(), np.where(nearest < 0, UNKNOWN, anchors[nearest]).tolist(), strict=True))
    return {file: mask.recoded(encoding, code | {value: value for value in spared}) for file, mask in masks.items()}


def _anchors(values: np.ndarray, flat: list[int], inner: Counter[int], encoding: Encoding, apart: int) -> np.ndarray:
    """The values that were painted: those that fill areas, and the brightest grey, for lines too thin to fill any."""
    least = _RARE * sum(inner[value] for value in flat[1:])
    painted = flat[:1] + [value for value in flat[1:] if inner[value] >= least]
    if encoding == "grey" or not painted:
        painted.append(int(values.max()))
    colours, kept = _channels(np.array(painted), encoding), [0]
    for row, colour in enumerate(colours):
        kept += [row] * bool(abs(colours[kept] - colour).max(1).min() > apart)
    return np.array(painted)[kept]


def _with_unblended(anchors: np.ndarray, areas: Counter[int], named: Collection[int], far: float) -> np.ndarray:
    """With the colours of thin lines and of noisy spots, which fill no area and are no blend of the others either."""
    values, weights = np.array(list(areas)), np.array(list(areas.values()))
    colours, least = _channels(values, "colour"), max(_RARE * (areas.total() - areas[anchors[0]]), _FEW)
    while len(anchors) < _MOST_BLENDED:
        pairs = combinations_with_replacement(_channels(anchors, "colour"), 2)
        off = np.min([_blend(colours, *pair)[1] for pair in pairs], 0)
        if weights[off > far].sum() < least:
            break
        purest = off >= np.quantile(off[off > far], 0.8, weights=weights[off > far], method="inverted_cdf")
        anchors = np.append(anchors, values[(weights * purest).argmax()])
    if not named:
        return anchors
    # Blurring has moved each towards the ground that it lies on.
    known, (ground, *others) = np.array(list(named)), _channels(anchors, "colour")
    for row, colour in enumerate([ground, *others]):
        candidates = _channels(known, "colour")
        apart = np.linalg.norm(candidates - colour, axis=1)
        fitting = (apart <= _APART) | [
            bool(row) and _blend(colour[None], ground, one)[1][0] <= far for one in candidates
        ]
        if fitting.any() and (best := known[fitting][apart[fitting].argmin()]) not in anchors:
            anchors[row] = best
    return anchors


def _unblended(points: np.ndarray, anchors: np.ndarray, noise: float) -> np.ndarray:
    """The row of the anchor that each point stands for, or -1."""
    distances = np.stack([np.linalg.norm(points - anchor, axis=1) for anchor in anchors], 1)
    if len(anchors) <= 2:
        return distances.argmin(1)
    votes = np.zeros(distances.shape, bool)
    for first, second in combinations(range(len(anchors)), 2) if len(anchors) <= _MOST_BLENDED else ():
        share, off = _blend(points, anchors[first], anchors[second])
        votes[np.arange(len(points)), np.where(share < 0.5, first, second)] |= off <= max(noise, _ROUNDED)
    return np.where(distances.min(1) <= noise, distances.argmin(1), np.where(votes.sum(1) == 1, votes.argmax(1), -1))


def _blend(points: np.ndarray, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the blend of two colours that is nearest to each point: the second's share, and how far off it is."""
    way = second - first
    share = ((points - first) @ way / max(way @ way, 1)).clip(0, 1)
    return share, np.linalg.norm(points - first - share[:, None] * way, axis=1)


def _are_ramps(areas: Counter[int], inner: Counter[int]) -> bool:
    """Whether the values other than the two commonest are, taken together, found only at edges."""
    rest = [value for value, _ in areas.most_common()[2:]]
    return sum(inner[value] for value in rest) < _FLAT * sum(areas[value] for value in rest)


def _are_numbers(masks: Masks) -> bool:
    """Whether they count objects that are too small to have an inside: from 1, without a gap, and short of white."""
    gapless = (mask.encoding == "grey" and len(mask.areas) > max(mask.areas) for mask in masks.values())
    return all(gapless) and not all(255 in mask.areas or len(mask.areas) < 2 for mask in masks.values())


def _channels(values: np.ndarray, encoding: Encoding) -> np.ndarray:
    return values[..., None] >> np.array([16, 8, 0]) & 255 if encoding == "colour" else values[..., None]
