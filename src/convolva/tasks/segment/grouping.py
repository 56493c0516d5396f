"""From pixels that each point at the centre of their object, to objects.

Following the pointers leads every pixel to a sink, since those near a centre point at it best. So it takes no box, no
suppression and no limit on the count; parts of an object that something hides the middle of come together; and the work
is on the stitched map, so no tile's edge cuts anything. Time and memory go with the pixels of objects.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from convolva.data.regions import Region
from convolva.data.resize import Placement
from convolva.tasks.dense.stitching import Strips, mixed, neighbours
from convolva.tasks.spatial.cells import sigmoid

FOREGROUND, ACROSS, DOWN, RADIUS, CLASSES = range(5)  # the channels of the map. Each class has one, from the last on.

DOUBLINGS = 3  # so a pixel follows 8 pointers
FEWEST = 3  # pixels that end in a sink, below which it is noise
REACH = 0.6  # radii, within which a weaker sink belongs to a stronger
LEAST_SHARE = (
    0.15  # of the area that an object's pixels say it has. Fewer are those between two, which point at neither.
)
ADOPTION = 1.5  # radii, within which such pixels go to the nearest object
LARGEST_LOG = 5


@dataclass(frozen=True)
class _Pixels:
    """Those of the foreground, row by row."""

    places: np.ndarray  # (pixels, 2): x and y
    offsets: np.ndarray  # likewise, to the centre
    radii: np.ndarray
    logits: np.ndarray  # of the foreground
    classes: np.ndarray


@dataclass(frozen=True)
class Group:
    label: int
    score: float
    region: Region  # in the original


def groups(strips: Strips, placement: Placement, radius: float) -> Iterator[Group]:
    """`radius` is the one that the map's are relative to."""
    pixels = _foreground(strips, radius)
    owners = _owners(pixels, *placement.inner_size)
    order = np.argsort(owners, kind="stable")
    bounds = np.searchsorted(owners[order], np.arange(owners.max(initial=-1) + 2))
    for rows in (order[start:stop] for start, stop in pairwise(bounds) if start < stop):
        places = pixels.places[rows]
        if region := _in_original(places, placement):
            score = _score(places, pixels.offsets[rows], pixels.radii[rows], pixels.logits[rows])
            yield Group(int(np.bincount(pixels.classes[rows]).argmax()), score, region)


def steps(radius: float) -> list[str]:
    """`groups` in words, for whoever uses an exported model."""
    return [
        f"Take the pixels whose channel 0 is above 0. Each has the radius r = {radius} * exp(channel 3), and aims at "
        "its own x and y plus r times channels 1 and 2.",
        "Round each aim, and clip it to the map. A pixel leads to the one that it aims at if that was taken, and "
        f"otherwise to itself. Follow {2**DOUBLINGS} leads: the last pixel's rounded aim is the sink. A sink's votes "
        "are the pixels that end in it, and its radius is the mean of theirs.",
        f"From the sink with the most votes down to those with {FEWEST}, row by row among equals: one that is still "
        f"free claims the free sinks within max({REACH} * the lesser of their two radii, 1.5), itself included.",
        f"It is an object if those have {LEAST_SHARE} * pi * its radius ** 2 votes or more. A sink that no object has "
        f"claimed joins the nearest object, if that is within {ADOPTION} of the object's radii.",
        "An object's class is the commonest argmax of its pixels' channels from 4 on. With R = sqrt(its pixels / pi), "
        "its raw score is mean(sigmoid(channel 0)) * exp(-mean(the distance of an aim from the mean aim) / R - "
        "abs(log(mean(r) / R))).",
    ]


def _foreground(strips: Strips, radius: float) -> _Pixels:
    parts, top = [], 0
    for strip in strips:
        y, x = np.nonzero(strip[FOREGROUND] > 0)
        values = np.nan_to_num(strip[:, y, x])
        radii = radius * np.exp(values[RADIUS].clip(-LARGEST_LOG, LARGEST_LOG))
        places, offsets = np.stack([x, y + top], 1).astype(np.int32), (values[[ACROSS, DOWN]] * radii).T
        parts.append((places, offsets, radii, values[FOREGROUND].copy(), values[CLASSES:].argmax(0).astype(np.int16)))
        top += strip.shape[1]
    return _Pixels(*map(np.concatenate, zip(*parts, strict=True)))


def _owners(pixels: _Pixels, width: int, height: int) -> np.ndarray:
    """The object of each pixel, or -1."""
    if not len(pixels.places):
        return np.zeros(0, np.intp)
    (x, y), (across, down) = pixels.places.T, pixels.offsets.T
    own, aims = y * width + x, _aimed_at(y, down, height) * width + _aimed_at(x, across, width)
    following = np.searchsorted(own, aims).clip(0, len(own) - 1).astype(np.int32)
    astray = np.flatnonzero(own[following] != aims)  # at the background, which points nowhere
    following[astray] = astray
    for _ in range(DOUBLINGS):
        following = following[following]
    ends = np.flatnonzero(arrivals := np.bincount(following))
    sinks, sink = np.unique(aims[ends], return_inverse=True)
    votes, radii = (np.bincount(sink, totals[ends]) for totals in (arrivals, np.bincount(following, pixels.radii)))
    owners = np.empty(len(own), np.int32)
    owners[ends] = _objects(np.stack(np.divmod(sinks, width)[::-1], 1), votes, radii / votes)[sink]
    return owners[following]


def _aimed_at(places: np.ndarray, offsets: np.ndarray, length: int) -> np.ndarray:
    return (places + np.rint(offsets).clip(-length, length).astype(np.int32)).clip(0, length - 1)


def _objects(places: np.ndarray, votes: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """The object of each sink, or -1."""
    from scipy.spatial import KDTree

    tree, leaders, reaches = KDTree(places), np.full(len(places), -1), np.maximum(REACH * radii, 1.5)
    for sink in np.argsort(-votes, kind="stable")[: np.count_nonzero(votes >= FEWEST)].tolist():
        if leaders[sink] < 0:
            near = np.array(tree.query_ball_point(places[sink], reaches[sink]))
            # A small object may lie near the middle of a large one.
            mutual = np.hypot(*(places[near] - places[sink]).T) <= reaches[near]
            leaders[near[(leaders[near] < 0) & mutual]] = sink
    areas = np.bincount(leaders[leaders >= 0], votes[leaders >= 0], len(places))
    centres = np.flatnonzero(areas >= np.maximum(LEAST_SHARE * np.pi * radii**2, FEWEST))
    if not len(centres):
        return np.full(len(places), -1)
    distances, nearest = KDTree(places[centres]).query(places)
    adopted = np.where(distances <= ADOPTION * radii[centres[nearest]], nearest, -1)
    return np.where(np.isin(leaders, centres), np.searchsorted(centres, leaders), adopted)


def _score(places: np.ndarray, offsets: np.ndarray, radii: np.ndarray, logits: np.ndarray) -> float:
    """High where the pixels are surely foreground, agree on the centre, and are as many as they say."""
    radius, aims = np.sqrt(len(places) / np.pi), places + offsets
    scatter = np.hypot(*(aims - aims.mean(0)).T).mean() / radius
    return float(sigmoid(np, logits).mean() * np.exp(-scatter - abs(np.log(radii.mean() / radius))))


def _in_original(places: np.ndarray, placement: Placement) -> Region:
    """Resized bilinearly and cut at a half, which smooths the outline and lets no two objects share a pixel."""
    low, high = places.min(0) - 1, places.max(0) + 2
    bitmap = np.zeros((high - low)[::-1], np.float32)
    bitmap[places[:, 1] - low[1], places[:, 0] - low[0]] = 1
    corner = low.tolist()
    for axis, (new, old) in enumerate(zip((placement.width, placement.height), placement.inner_size, strict=True)):
        if new != old:
            corner[axis] = max(int(low[axis]) * new // old, 0)
            spanned = np.arange(corner[axis], min(-(-int(high[axis]) * new // old), new))
            *pair, weight = neighbours(spanned, new, old)
            first, second = (bitmap.take(one - low[axis], 1 - axis, mode="clip") for one in pair)
            bitmap = mixed(first, second, weight[:, None] if axis else weight)
    return Region.of(bitmap > 0.5, *corner)
