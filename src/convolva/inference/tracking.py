"""Tracking by detection: an id for each object of a video, from where it was and how it moved.

Each frame's objects are assigned to tracks by the Hungarian method, on how much likelier each pair is than a new
object. Frames are held back until it is clear whether their new objects are real. Of the libraries that do this,
Norfair needs NumPy 1, and the others OpenCV or PyTorch.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, groupby
from statistics import median
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from convolva.data.sources import Frame
from convolva.inference.motion import Motion
from convolva.tasks.decoder import Answer, Result
from convolva.tasks.spatial.boxes import area, intersection
from convolva.tasks.spatial.objects import DetectedObject, Detection

SIGHTINGS = 3  # that make an object real. One on top of another, which may be that one found twice, counts a quarter.
PATIENCE, PATIENCE_FRAMES = 2.0, (5, 120)  # seconds for which an object may be out of sight, within so many frames

_HELD = 16  # frames at most, for which an object may be in doubt
_FLICKER = 2  # frames in a row that it may be missed in meanwhile
_LONG_INTERVAL = 0.5  # seconds between frames, from which one sighting has to do
_LEAP = 4  # sizes from a lost object, within which one that appears from nowhere is that one
_OTHER_SIZE = 0.4  # the logarithm of a ratio of sizes, from which two sightings far apart are of two things
_EDGE = 0.1  # of its size from the image's edge, within which an object may be coming or going
_OUTLINE = 32  # points at most, by which shapes are compared
_COVERED = 0.3  # of a box, from which another is on top of it
# As negative logarithms of likelihoods: a new object; another class; a lost object that turns up at the edge; and a
# shape that is off by its own size.
_NEW, _OTHER_CLASS, _AT_THE_EDGE, _OTHER_SHAPE = 5.0, 2.5, 2.5, 4.0


@dataclass(slots=True, eq=False)
class _Track:
    motion: Motion
    size: float
    shape: np.ndarray  # its `outline`, from its centre
    born: int  # these two count the frames that the tracker is given
    seen: int
    entered: bool  # at the edge
    origin: complex
    last: complex  # where it was seen
    sightings: float = 0.0
    labels: Counter[str] = field(default_factory=Counter)
    id: int | None = None
    alive: bool = True
    leapt: bool = False  # to where it was last seen, from beyond where it was expected

    @property
    def label(self) -> str:
        return self.labels.most_common(1)[0][0]


@dataclass(frozen=True)
class _Sightings:
    """The objects of a frame, one a row."""

    objects: Sequence[DetectedObject]
    centres: np.ndarray
    sizes: np.ndarray
    shapes: np.ndarray
    boxes: np.ndarray
    at_edge: np.ndarray

    @classmethod
    def of(cls, objects: Sequence[DetectedObject], frame: Frame) -> _Sightings:
        boxes = np.array([one.box for one in objects], float)
        centres, sizes = (boxes[:, :2] + boxes[:, 2:]) @ (0.5, 0.5j), (boxes[:, 2:] - boxes[:, :2]).max(1).clip(4)
        clearance = np.minimum(boxes[:, :2], (frame.width, frame.height) - boxes[:, 2:]).min(1)
        shapes = np.full((len(objects), _OUTLINE), np.nan, complex)
        for row, one in enumerate(objects):
            outline = np.array(one.outline()[:_OUTLINE]) @ (1, 1j)
            shapes[row, : len(outline)] = outline - centres[row]
        return cls(objects, centres, sizes, shapes, boxes, clearance < _EDGE * sizes)


def tracked(answers: Iterable[Answer]) -> Iterator[Answer]:
    """With an id for each object of a video, from 1 in each. Objects that only flicker are taken out."""
    for video, some in groupby(answers, lambda answer: isinstance(answer[1], Frame) and answer[1].video):
        yield from (Tracker().follow if video else iter)(some)


class Tracker:
    """Of one video."""

    def __init__(self) -> None:
        self._tracks: list[_Track] = []
        self._ids, self._now = count(1), -1
        self._time, self._interval = 0.0, 1 / 30  # the usual seconds between frames,
        self._intervals: deque[float] = deque(maxlen=15)  # of these

    def follow(self, answers: Iterable[Answer]) -> Iterator[Answer]:
        held: deque[tuple[Answer, list[_Track]]] = deque()
        for result, frame in answers:
            assert isinstance(frame, Frame)
            held.append(((result, frame), self._update(result.objects, frame) if isinstance(result, Detection) else []))
            while held and all(track.id or not track.alive for track in held[0][1]):
                yield _with_ids(*held.popleft())
        for track in self._tracks:  # the video ends before these could prove themselves
            if not track.id and track.sightings > self._now - track.born >= min(self._now, 1):
                self._confirm(track)
        yield from (_with_ids(*one) for one in held)

    def _update(self, objects: Sequence[DetectedObject], frame: Frame) -> list[_Track]:
        """The track of each object."""
        passed = max((frame.time or 0) - self._time, 0) if self._now >= 0 else 0.0
        self._intervals.extend([passed] * bool(passed))
        usual = median(self._intervals or [self._interval])
        for track in self._tracks:
            track.motion.velocity *= usual / self._interval
            track.motion.predict(passed / usual or 1)
        self._now, self._time, self._interval = self._now + 1, frame.time or 0, usual
        owners = self._observe(_Sightings.of(objects, frame)) if objects else []
        for track in self._tracks:
            if not track.id and track.sightings >= (SIGHTINGS if self._interval < _LONG_INTERVAL else 1):
                self._confirm(track)
        for track in self._tracks:
            track.alive &= self._may_return(track, frame)
        self._tracks = [track for track in self._tracks if track.alive]
        return owners

    def _observe(self, found: _Sightings) -> list[_Track]:
        owners: dict[int, _Track] = {}
        for real in (True, False):  # so that no passing duplicate takes an object from its track
            free = np.array([row for row in range(len(found.objects)) if row not in owners], int)
            if len(free) and (tracks := [one for one in self._tracks if bool(one.id) == real]):
                gains = (_NEW - self._costs(tracks, found)[:, free]).clip(0)
                pairs = zip(*linear_sum_assignment(gains, maximize=True), strict=True)
                owners |= {int(free[column]): tracks[row] for row, column in pairs if gains[row, column]}
        leaps = self._leaps(found, owners)
        owners |= leaps
        unseen = [one for one in self._tracks if one.id and one not in owners.values()]
        hiding = np.array([one.motion.position for one in unseen], complex)
        for row, one in enumerate(found.objects):
            centre, size = complex(found.centres[row]), float(found.sizes[row])
            if track := leaps.get(row):
                track.motion = Motion(centre, centre - track.last)
            elif track := owners.get(row):
                # A box that is cut by the edge, or is around two objects, has its centre elsewhere.
                merged = bool((abs(hiding - centre) < size).any())
                track.motion.update(centre, track.size, 0.1 * merged + 0.02 * found.at_edge[row])
                if not merged:
                    track.size, track.shape = (track.size + size) / 2, found.shapes[row]
            else:
                now, entered = self._now, bool(found.at_edge[row])
                track = owners[row] = _Track(Motion(centre), size, found.shapes[row], now, now, entered, centre, centre)
                self._tracks.append(track)
            track.seen, track.last, track.leapt = self._now, centre, row in leaps
            track.labels[one.label] += 1
        real_boxes = found.boxes[[row for row, track in owners.items() if track.id]]
        for row, track in owners.items():
            if not track.id:
                box = found.boxes[row]
                shares = intersection(np, box, real_boxes) / np.minimum(area(box), area(real_boxes)).clip(1)
                track.sightings += 1 if shares.max(initial=0) < _COVERED else 0.25
        return [owners[row] for row in range(len(found.objects))]

    def _leaps(self, found: _Sightings, owners: Mapping[int, _Track]) -> dict[int, _Track]:
        """What is left over, frame after frame, is one thing that moves too far to be followed, and no flicker."""
        free = [row for row in range(len(found.objects)) if row not in owners]
        tracks = [one for one in self._tracks if one.seen == self._now - 1 and (one.leapt or not one.id)]
        tracks = [one for one in tracks if one not in owners.values()]
        gains = np.zeros((len(tracks), len(free)))
        for own, track in zip(gains, tracks, strict=True):
            alike = abs(np.log(found.sizes[free] / track.size)) < _OTHER_SIZE
            alike &= np.array([found.objects[row].label == track.label for row in free], bool)
            own[:] = alike / (1 + abs(found.centres[free] - track.motion.position))
        pairs = zip(*linear_sum_assignment(gains, maximize=True), strict=True)
        return {free[column]: tracks[row] for row, column in pairs if gains[row, column]}

    def _costs(self, tracks: Sequence[_Track], found: _Sightings) -> np.ndarray:
        """(tracks, objects). Errors follow Student's t, since an animal now and then darts off."""

        def column(values: Iterable[Any]) -> np.ndarray:
            return np.array(list(values))[:, None]

        sizes = (column(one.size for one in tracks) + found.sizes) / 2
        variances = column(one.motion.variance for one in tracks)
        apart = abs(column(one.motion.position for one in tracks) - found.centres) / sizes
        costs = 3 * np.log1p(apart**2 / (2 * variances)) + np.log(variances)
        costs += _OTHER_CLASS * (column(one.label for one in tracks) != [one.label for one in found.objects])
        costs += _AT_THE_EDGE * (column(one.seen < self._now - _FLICKER for one in tracks) & found.at_edge)
        rows, columns = (costs < _NEW).nonzero()
        unlike = abs(np.array([one.shape for one in tracks])[rows] - found.shapes[columns])
        unlike = np.nansum(unlike, 1) / np.isfinite(unlike).sum(1).clip(1)
        costs[rows, columns] += _OTHER_SHAPE * unlike / sizes[rows, columns]
        return costs

    def _confirm(self, track: _Track) -> None:
        """Things do not appear from nowhere. One that seems to is a lost one that has leapt, or turned while hidden."""

        def distance(lost: _Track) -> float:
            return min(abs(track.origin - place) for place in (lost.last, lost.motion.position)) / lost.size

        lost = (one for one in self._tracks if one.id and one.alive and one.seen < track.born)
        nearest = min((one for one in lost if one.label == track.label), key=distance, default=None)
        if nearest and not track.entered and distance(nearest) < _LEAP:
            track.id, nearest.alive = nearest.id, False
        else:
            track.id = next(self._ids)

    def _may_return(self, track: _Track, frame: Frame) -> bool:
        missed, place = self._now - track.seen, track.motion.position
        if not track.id:
            return missed <= _FLICKER and self._now - track.born < _HELD
        inside = 0 <= place.real <= frame.width and 0 <= place.imag <= frame.height
        patience = min(max(PATIENCE / self._interval, PATIENCE_FRAMES[0]), PATIENCE_FRAMES[1])
        return missed <= (patience if inside else _FLICKER)


def _with_ids(answer: Answer, tracks: Sequence[_Track]) -> Answer:
    result, frame = answer
    if not isinstance(result, Detection):
        return answer
    pairs = zip(result.objects, tracks, strict=True)
    return result.having([replace(one, id=track.id) for one, track in pairs if track.id]), frame


class Census:
    """The distinct objects of a tracked video. Each is of the class that it was given most often."""

    def __init__(self) -> None:
        self._labels: dict[int, Counter[str]] = {}

    def add(self, result: Result) -> None:
        for one in result.objects if isinstance(result, Detection) else ():
            if one.id:
                self._labels.setdefault(one.id, Counter())[one.label] += 1

    def counts(self) -> dict[str, int]:
        return dict(sorted(Counter(labels.most_common(1)[0][0] for labels in self._labels.values()).items()))
