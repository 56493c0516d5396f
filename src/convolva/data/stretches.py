"""Which images are frames of one video, and the stretches of time in which a drawn split keeps them together."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np

from convolva.data.records import Moment, Sample

# So many stretches at least, of all the frames and of each video's, so that a split can have several.
OF_ALL, OF_EACH = 20, 5

# `frame_000123` from CVAT and FFmpeg's examples, `clip_mp4-123` from Roboflow, and `clip.mp4#t=4` or `clip.mp4_123`.
_FRAME = re.compile(r"(.*?(?:(?<![a-z])frame|[._-](?:mp4|mov|avi|mkv))[^a-z\d]*(?:t=)?)(\d{1,12})(?!\d)")


def moment_of(sample: Sample) -> Moment | None:
    """What its labels say, or else its file's name."""
    if sample.moment:
        return sample.moment
    path = PurePath(sample.name)
    found = _FRAME.match(path.stem.lower())
    return Moment(str(path.parent / found[1]), int(found[2])) if found else None


def stretches(samples: Sequence[Sample], duplicates: np.ndarray) -> np.ndarray:
    """For each sample, the first of its stretch or its duplicates.

    Duplicates follow the first of them. Otherwise an empty cage, which is always the same, would tie all into one.
    """
    videos: dict[tuple[str, str | None], list[tuple[int, int]]] = defaultdict(list)
    totals = Counter[str | None]()
    for index, sample in enumerate(samples):
        if duplicates[index] == index and (moment := moment_of(sample)):
            videos[moment.video, sample.split].append((moment.frame, index))
            totals[sample.split] += 1
    firsts = np.arange(len(samples))
    for (_, split), frames in videos.items():
        count = min(max(math.ceil(OF_ALL * len(frames) / totals[split]), OF_EACH), len(frames))
        for stretch in np.array_split([index for _, index in sorted(frames)], count):
            firsts[stretch] = stretch.min()
    return firsts[duplicates]
