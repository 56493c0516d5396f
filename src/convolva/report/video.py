"""The page on videos: trajectories, counts over time, and the least certain frames, in bounded memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from convolva.data.images import read_image
from convolva.data.sources import Frame, ImageSource, Video
from convolva.errors import InputError
from convolva.host.atomic import write_together
from convolva.inference.tracking import Census
from convolva.report import charts
from convolva.report.markup import render
from convolva.report.sketch import Sketch, css, data_uri
from convolva.tasks.decoder import Decoder, Failure, Result
from convolva.tasks.drawing import Palette, id_colour, nth_colour

DOUBTFUL = 8  # frames that are shown
_CHART_STEPS, _PATH_STEPS, _MOST_PLACES = 200, 4000, 40_000  # at most
_SIGNATURE = b"Convolva video report</title>"
_SHOWN = 720  # pixels a side
_GAP = 0.5  # seconds out of sight that break a trajectory's line


@dataclass(frozen=True)
class Doubtful:
    result: Result
    sketch: Sketch
    download: str  # the whole frame, as a data URI


@dataclass(frozen=True)
class Trajectory:
    name: str
    colour: str
    lines: list[list[tuple[float, float]]]


@dataclass(frozen=True)
class Section:
    """What the page shows of one video."""

    file: Path
    frames: int
    lost: int
    unfamiliar: int
    seconds: float
    distinct: Mapping[str, int]
    backdrop: Sketch
    trajectories: list[Trajectory]
    chart: charts.Chart
    doubtful: list[Doubtful]


class _Stretches:
    """A value for each of at most `most` stretches of frames, which double in length as the frames come."""

    def __init__(self, most: int, join: Callable[[Any, Any], Any]) -> None:
        self.values: list[Any] = []
        self._most, self._join, self._length, self._count = most, join, 1, 0

    def add(self, value: Any) -> None:
        if self._count % self._length:
            self.values[-1] = self._join(self.values[-1], value)
        else:
            if len(self.values) >= self._most:
                self.halve()
                return self.add(value)
            self.values.append(value)
        self._count += 1

    def halve(self) -> None:
        odd = self.values[-1:] * (len(self.values) % 2)
        self.values, self._length = [*map(self._join, self.values[::2], self.values[1::2]), *odd], 2 * self._length


class _Summary:
    def __init__(self, first: Frame, result: Result, decoder: Decoder[Any]) -> None:
        self._first, self._names, self._has_objects = first, decoder.config.names, decoder.has_objects
        self._census, self._tally, self._seconds = Census(), Counter[str](), 0.0
        self._counts = _Stretches(_CHART_STEPS, np.add)
        self._places = _Stretches(_PATH_STEPS, lambda earlier, _: earlier)
        # One from each stretch, since the neighbours of a doubtful frame would teach nothing more.
        self._doubtful = _Stretches(2 * DOUBTFUL, lambda *two: min(two, key=lambda one: one[0]))
        self._before: Mapping[str, int] | None = None
        self.add(result, first)

    def add(self, result: Result, frame: Frame) -> None:
        counts, self._seconds = result.counts(), result.time or 0
        self._tally.update(frames=1, unfamiliar=int(bool(result.unfamiliar)))
        self._census.add(result)
        self._counts.add(np.array([1, self._seconds, *(counts.get(name, 0) for name in self._names)]))
        self._places.add((self._seconds, result.places()))
        if not self._tally["frames"] % 256 and sum(len(one) for _, one in self._places.values) > _MOST_PLACES:
            self._places.halve()
        # What was missed has no score, and shows only in the count.
        changed = self._has_objects and self._before not in (None, counts)
        self._doubtful.add((result.certainty() / (1 + changed), result, frame))
        self._before = counts

    def section(self, lost: int) -> Section:
        doubtful = sorted(self._doubtful.values, key=lambda one: one[0])[:DOUBTFUL]
        return Section(
            Path(self._first.file),
            self._tally["frames"],
            lost,
            self._tally["unfamiliar"],
            self._seconds,
            self._census.counts(),
            self._sketch(Image.fromarray(read_image(self._first))),
            list(self._trajectories()),
            self._chart(),
            [self._shown(result, frame) for _, result, frame in doubtful],
        )

    def _sketch(self, image: Image.Image) -> Sketch:
        return Sketch(data_uri(image, _SHOWN), *image.size, Palette(self._names))

    def _shown(self, result: Result, frame: Frame) -> Doubtful:
        result.mark(sketch := self._sketch(image := Image.fromarray(read_image(frame))))
        return Doubtful(result, sketch, data_uri(image, max(image.size), quality=95))

    def _trajectories(self) -> Iterator[Trajectory]:
        lines: dict[str | int, list[list[tuple[float, float]]]] = {}
        last: dict[str | int, tuple[int, float]] = {}
        for step, (time, places) in enumerate(self._places.values):
            for key, (x, y) in places.items():
                if key not in last or (step - last[key][0] > 1 and time - last[key][1] > _GAP):
                    lines.setdefault(key, []).append([])
                lines[key][-1].append((round(x, 1), round(y, 1)))
                last[key] = step, time
        for key, own in lines.items():
            colour = id_colour(key) if isinstance(key, int) else nth_colour(self._names.index(key))
            yield Trajectory(f"#{key}" if isinstance(key, int) else key, css(colour), own)

    def _chart(self) -> charts.Chart:
        sums = np.array(self._counts.values)
        times, counts = sums[:, 1] / sums[:, 0], sums[:, 2:] / sums[:, :1]
        commonest = sorted(
            np.argsort(-counts.sum(0), kind="stable")[: min(charts.MOST_LINES, counts.any(0).sum()) or 1]
        )
        lines = {self._names[place]: np.stack([times, counts[:, place]], 1) for place in commonest}
        note = "What --counts has for each frame." if sums[0, 0] == 1 else f"Means of {sums[0, 0]:,.0f} frames each."
        return charts.Chart.of("counts over time", note, ("seconds", "count"), lines, finest=(0, 1), spanning=[(0, 0)])


@contextmanager
def video_report(path: Path, title: str, decoder: Decoder[Any]) -> Iterator[Callable[[Result, ImageSource], None]]:
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if _SIGNATURE not in file.read(1 << 14):
                raise InputError(
                    f"--report would overwrite {path}, which is not a page on videos. Give it another name."
                )
    sections: list[Section] = []
    summaries: dict[Video, _Summary] = {}
    lost, answered = Counter[Video](), set[Video]()

    def finish() -> None:
        sections.extend(summaries.pop(video).section(lost[video]) for video in list(summaries))

    def write(result: Result, source: ImageSource) -> None:
        if not isinstance(source, Frame):
            return
        if isinstance(result, Failure):
            lost[source.video] += 1
            return
        if source.video not in summaries:
            finish()
            answered.add(source.video)
            summaries[source.video] = _Summary(source, result, decoder)
        else:
            summaries[source.video].add(result, source)

    def save(interrupted: bool) -> None:
        finish()
        if sections:
            unread = [one.file for one in lost if one not in answered]
            about = {"title": title, "config": decoder.config, "unread": unread, "interrupted": interrupted}
            write_together({path: render("report/video.html", sections=sections, plot=charts, **about)})

    try:
        yield write
    except KeyboardInterrupt:
        save(interrupted=True)
        raise
    save(interrupted=False)
