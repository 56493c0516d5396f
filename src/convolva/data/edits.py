"""Which similar images are edited duplicates: cropped, padded, rotated or recoloured, and otherwise the same.

Both are read again. One warp and one change of colours must explain their difference everywhere, and they must share
more than an outline, because any two discs pass that test.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from convolva.data.alignment import align, blurred, grid, texture, warped, window
from convolva.data.duplicates import LUMA, TINY, Families, Fingerprints, contrast, joined
from convolva.data.images import UnreadableImage
from convolva.data.similarity import Matches
from convolva.host.threads import in_threads

_CLOSE_UP = 128  # cells a side, at most
_SOFTENING = 0.9  # cells of blur, beside which that of interpolation is small
_NOISE = 7.0  # grey levels that compression and a rough model of the colours may leave in a cell
_DRIFT = 0.3  # of the local contrast, which resampling may leave
_HUE = 0.4  # of a change of tint, which may show in the grey levels: programs differ in how they turn hues
_CLIPPED = 235  # above this, some of a cell's pixels may have been cut off at white
_LEFT_OVER, _LEFT_OVER_IF_TINY = 0.12, 0.025  # of the spread of the grey levels
_EXPLAINS = 3  # an edit takes away all but this part of the difference
_SPOT, _SPOT_CONTRAST = 0.05, 8  # a spot: at most this share of the area, changed so many times more than the rest
_SHARED_DETAIL, _LEAST_OVERLAP = 0.25, 0.3  # of the area
_LARGEST_SHARE, _LARGEST_FAMILY = 0.1, (8, 64)  # of the images, within these bounds on their number


def with_edited(prints: Fingerprints, duplicates: np.ndarray, matches: Matches) -> np.ndarray:
    """`duplicates`, with the families joined that are edits of each other."""
    # The strongest links that join the similar images are enough, so fewer pairs are read than there are images.
    linked = Families(len(duplicates))
    tried = [row for row, pair in enumerate(matches.pairs.tolist()) if linked.join(*pair)]
    tried.sort(key=lambda row: linked.first(matches.pairs[row, 0]))
    close_up = lru_cache(256)(partial(_close_up, prints))
    verdicts = in_threads(lambda row: _is_edit(prints, close_up, matches, row), tried)
    edits = [matches.pairs[row].tolist() for row, verdict in zip(tried, verdicts, strict=True) if verdict]
    families = joined(len(duplicates), [*enumerate(duplicates.tolist()), *edits])
    # So many that look alike are no copies, but parts off a production line, which may be a whole class. Small flaws
    # break those into several families, so all the edits among one set of similar images count together.
    sets = linked.firsts()[duplicates]
    sizes = np.bincount(sets[np.unique(np.array(edits, np.intp))], minlength=len(sets))
    most = np.clip(_LARGEST_SHARE * len(np.unique(duplicates)), *_LARGEST_FAMILY)
    return np.where(sizes[sets] > most, duplicates, families)


def _close_up(prints: Fingerprints, index: int, side: int, part: tuple[float, ...]) -> np.ndarray:
    """Red, green and blue planes."""
    width, height = (round(side / (end - start)) for start, end in (part[::2], part[1::2]))
    left, top = min(round(part[0] * width), width - side), min(round(part[1] * height), height - side)
    image = (
        prints.decoded(index, width // 2, height // 2).resized(width, height).crop((left, top, left + side, top + side))
    )
    return np.asarray(image.convert("RGB")).transpose(2, 0, 1).copy()


def _is_edit(prints: Fingerprints, close_up: Callable[..., np.ndarray], matches: Matches, row: int) -> bool:
    pair, parts, warp = matches.pairs[row], matches.parts[row], matches.warps[row]
    smallest = int(prints.sizes[pair].min())
    side = int(np.clip(smallest // 32 * 16, 32, _CLOSE_UP))
    try:
        a, b = (close_up(one, side, tuple(part)).astype(np.float32) for one, part in zip(pair, parts, strict=True))
    except UnreadableImage:
        return False
    first, second = (texture(_grey(one)[None], min(side, _CLOSE_UP // 2)) for one in (a, b))
    (warp,) = align(first, second, warp[None], 2)
    # One thing that moved can pull the warp along, although most of the image agrees better without it.
    flip = warp.round()
    misfits = np.abs(warped(second.repeat(2, 0), np.stack([flip, warp]), first.shape[1]) - first).reshape(2, -1)
    without, within = np.median(misfits[:, window(first.shape[1]) > 0], 1)
    still = without < 1.2 * within and np.abs(warp - flip).max() < 0.02
    b = warped(b, np.tile(flip if still else warp, (3, 1, 1)), side)
    if _shared_detail(a, b) < _SHARED_DETAIL:
        return False
    both = _overlap(warp, side)
    if both.mean() < _LEAST_OVERLAP:
        return False
    limit = (_LEFT_OVER if smallest > TINY else _LEFT_OVER_IF_TINY) * _grey(a)[both].std()
    changes = np.abs(blurred(a - b, side, _SOFTENING))[:, both]
    # A tone curve could explain a spot that is darker than all else. But a true one would have changed more than that.
    if np.quantile(changes.max(0), 1 - _SPOT) < changes.max() / _SPOT_CONTRAST:
        return not still and _explains(a, a, b, both, _DRIFT, limit)
    if still:  # where hardly anything was changed, as between video frames, it is for `find_duplicates` to say
        limit = min(limit, np.sqrt(np.square(changes).mean()) / _EXPLAINS)
    # Clipping and taking the colour out cannot be undone, and either image may be the original.
    drift = _DRIFT / 3 if still else _DRIFT
    return any(
        _explains(one, _recoloured(one, other, both), other, both, drift, limit) for one, other in ((a, b), (b, a))
    )


def _shared_detail(a: np.ndarray, b: np.ndarray) -> float:
    """The share of the area in which both curve the same way. Flat parts add nothing, and nor does unrelated noise."""
    side = min(a.shape[1], _CLOSE_UP // 2)
    grey = blurred(np.stack([_grey(a), _grey(b)]), side, 0.5)
    around = grey[:, 2:, 1:-1] + grey[:, :-2, 1:-1] + grey[:, 1:-1, 2:] + grey[:, 1:-1, :-2]
    curves = ((around - 4 * grey[:, 1:-1, 1:-1]) / 1.5).clip(-1, 1)
    return float(np.average(curves.prod(0).ravel(), weights=window(side - 2)))


def _overlap(warp: np.ndarray, side: int) -> np.ndarray:
    """The cells that both images cover. Where one is rotated, either may have corners that were filled in."""
    places = np.square(np.stack([grid(side)[:2], warp[:2] @ grid(side)]))
    inside = (places < (1 - 6 / side) ** 2).all((0, 1))
    if np.abs(warp[:2, :2]).min(1).sum() > 0.01:
        inside &= (np.square(places).sum(1) < 0.6).all(0)
    return inside.reshape(side, side)


def _explains(
    original: np.ndarray, recoloured: np.ndarray, edited: np.ndarray, both: np.ndarray, drift: float, limit: float
) -> bool:
    """Whether the original, once `recoloured`, has the grey levels of the other."""
    bright = np.maximum(recoloured, edited).max(0) > _CLIPPED
    planes = np.stack([_grey(recoloured), _grey(edited), bright, np.ptp(recoloured - original, axis=0)])
    *greys, clipped, tinted = blurred(planes, len(both), _SOFTENING)
    errors = np.abs(greys[0] - greys[1])
    allowed = (_NOISE + drift * contrast(np.stack(greys)).max(0)) * np.where(clipped > 0.05, 2, 1)
    excess = (errors - _HUE * tinted).clip(0)
    return bool((excess <= allowed)[both].all() and np.sqrt(np.square(excess[both]).mean()) <= limit)


def _recoloured(original: np.ndarray, edited: np.ndarray, both: np.ndarray) -> np.ndarray:
    """The nearest that a tone curve and a change of hue and saturation bring the original to the edited image."""
    grey = _grey(original)
    tone = grey - grey[both].mean()
    tints = [plane - grey for plane in (original[0], original[2], original.max(0), original.min(0))]
    terms = np.stack([np.ones_like(tone), tone, *tints, tone * tone / 255, tone * tone * tone / 255**2])
    # Means over blocks, in which noise and what is left of the warp cancel out.
    blocks, inside = len(both) // 4, both[2::4, 2::4]
    some, targets, clipped = (
        blurred(planes, blocks, 0.3)[:, inside].astype(np.float64)
        for planes in (terms, edited, ((edited < 3) | (edited > _CLIPPED)).astype(np.float32))
    )
    weights = []
    for target, trust in zip(targets, 1e-3 + (clipped < 0.05), strict=True):
        # The ridge keeps a small thing of a colour of its own from being explained away.
        ridge = np.diag([0, 1e-3, *[0.05] * (len(terms) - 2)]) * trust.sum()
        weights.append(np.linalg.solve((some * trust) @ some.T + ridge, some @ (target * trust)))
    return np.tensordot(np.array(weights, np.float32), terms, 1).clip(0, 255)


def _grey(planes: np.ndarray) -> np.ndarray:
    return (LUMA @ planes.reshape(3, -1)).reshape(planes.shape[1:])
