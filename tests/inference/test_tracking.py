"""On the boxes of simulated objects, whose identities are known."""

import numpy as np
import pytest

from convolva.data.sources import Frame, Video
from convolva.inference.tracking import Census, tracked
from convolva.tasks.spatial.boxes import area, intersection
from convolva.tasks.spatial.objects import DetectedObject, Detection

SIZE = 480, 320


def ids(frames, times=None, video=None):
    """`frames` has the boxes of each frame, by the true name of their object. Returns the ids of each name."""
    video, found = video or Video("a.mp4"), {}
    answers = (
        (
            Detection("a.mp4", tuple(DetectedObject("thing", name, tuple(box)) for name, box in boxes.items())),
            Frame(video, number, times[number] if times else number / 30, *SIZE, None),
        )
        for number, boxes in enumerate(frames)
    )
    census, results = Census(), list(tracked(answers))
    assert [frame.number for _, frame in results] == list(range(len(frames)))
    for result, _ in results:
        census.add(result)
        assert len({one.id for one in result.objects}) == len(result.objects)
        for one in result.objects:
            found.setdefault(one.score, set()).add(one.id)
    assert sum(census.counts().values()) == len(set().union(*found.values()))
    return found


def box(x, y, half=15):
    return x - half, y - half, x + half, y + half


def crowd(seed, every=1):
    """Fifty that come in, cross and go. Boxes jitter, drop out, are cut by the edge, hide one another, or are false."""
    rng, half = np.random.default_rng(seed), np.array(SIZE) / 2
    headings = np.exp(2j * np.pi * rng.random(50))
    velocities = np.c_[headings.real, headings.imag] * rng.uniform(2, 6, (50, 1))
    middles, radii, times = (
        half + rng.uniform(-0.6, 0.6, (50, 2)) * half,
        rng.uniform(11, 18, (50, 1)),
        rng.uniform(200, 700, 50),
    )
    for now in range(0, 900, every):
        centres = middles + velocities * (now - times)[:, None]
        boxes = (np.c_[centres - radii, centres + radii] + rng.normal(0, 1, (50, 4))).clip(0, SIZE * 2)
        covered = np.triu(intersection(np, boxes[:, None], boxes), 1).max(1) > 0.5 * area(boxes)
        seen = (area(boxes) > radii[:, 0] ** 2) & ~covered & (rng.random(50) > 0.05)
        false = {-1: box(*rng.uniform(20, 300, 2))} if rng.random() < 0.05 else {}
        yield {name: boxes[name] for name in np.flatnonzero(seen).tolist()} | false


@pytest.mark.parametrize(("seed", "every"), [(0, 1), (1, 1), (2, 1), (3, 2), (4, 3)])
def test_fifty_that_cross_are_counted_to_within_one(seed, every):
    found = ids(list(crowd(seed, every)), times=[now / 30 for now in range(0, 900, every)])
    assert abs(len(set().union(*found.values())) - 50) <= 1


def test_two_that_pass_through_each_other_keep_their_ids():
    frames = [
        {0: box(100 + 4 * now, 160)} | ({1: box(340 - 4 * now, 163)} if abs(now - 30) > 3 else {}) for now in range(60)
    ]
    assert ids(frames) == {0: {1}, 1: {2}}


def test_an_id_lasts_through_a_short_occlusion_and_a_leap_but_not_a_long_absence():
    walk = [{0: box(60 + 2 * now, 100)} for now in range(150)]
    assert ids([{} if 30 <= now < 70 else one for now, one in enumerate(walk)]) == {0: {1}}
    assert ids(walk[:50] + [{0: box(160, 190)}] * 20) == {0: {1}}
    assert ids(walk[:20] + [{}] * 100 + walk[20:40]) == {0: {1, 2}}


def test_one_that_comes_in_is_not_the_one_that_has_just_gone():
    going = [{0: np.clip(box(440 + 4 * now, 100), 0, 480)} for now in range(12)]
    assert ids([*going, *[{}] * 6, *({1: one[0]} for one in reversed(going))]) == {0: {1}, 1: {2}}


def test_a_flicker_and_a_passing_duplicate_get_no_id():
    frames = [{0: box(100, 100)} for _ in range(40)]
    frames[5][1] = frames[6][1] = box(300, 200)
    for frame in frames[20:26]:
        frame[2] = box(108, 104, 12)
    assert ids(frames) == {0: {1}}


@pytest.mark.parametrize("seed", range(5))
def test_what_moves_many_sizes_a_frame_is_no_flicker(seed):
    places = np.random.default_rng(seed).uniform(20, 300, (30, 2))
    assert ids([{0: box(20 + 60 * now, 50, 6), 1: box(200, 250)} for now in range(8)]) == {0: {1}, 1: {2}}
    frames = [{0: box(*place, 3)} for place in places]
    assert len(ids(frames)[0]) <= 2


def test_motion_goes_by_the_time_and_not_by_the_frames():
    times = np.cumsum([0.04] * 12 + [0.4] + [0.04] * 5).tolist()
    frames = [{row: box(20 + 80 * row + 200 * time, 100, 10) for row in range(3)} for time in times]
    assert ids(frames, times) == {0: {1}, 1: {2}, 2: {3}}


@pytest.mark.parametrize("count", [1, 2])
def test_a_very_short_video_keeps_its_objects(count):
    assert ids([{0: box(100, 100)}] * count) == {0: {1}}
