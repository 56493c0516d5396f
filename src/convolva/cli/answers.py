"""What `convolva predict` does once its arguments are read. A plain call comes here without Typer."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from itertools import combinations
from pathlib import Path

from convolva.data.sources import Frame, ImageSource, Page, Video
from convolva.errors import InputError
from convolva.host.atomic import writable
from convolva.host.console import note, printable, progress
from convolva.model import Failure, Model
from convolva.model.inputs import Listed, inputs_at
from convolva.model.outputs import drawn, with_masks
from convolva.model.tables import DEEPLABCUT_ENDING, Writer, counts_table, table
from convolva.tasks.decoder import Result
from convolva.tasks.dense.measurements import PixelSize
from convolva.tasks.thresholds import Threshold


@dataclass(frozen=True)
class Files:
    """What is written beside the printed answers. The fields are the flags."""

    csv: Path | None = None
    counts: Path | None = None
    draw: Path | None = None
    explain: Path | None = None
    masks: Path | None = None
    labels: Path | None = None
    report: Path | None = None

    def __post_init__(self) -> None:
        given = {name: path for name, path in asdict(self).items() if path}
        for first, second in combinations(given, 2):
            path, other = given[first].resolve(), given[second].resolve()
            if second != "labels":
                clash = path == other
            elif first in ("csv", "counts"):
                clash = path == other or (path.parent == other and path.name.endswith(DEEPLABCUT_ENDING))
            else:
                clash = False  # tables can share a folder with images
            if clash:
                raise InputError(
                    f"--{first} and --{second} would write the same files in {given[first]}. Give each its own."
                )


def print_answers(
    predictor: Model,
    images: Sequence[str],
    as_json: bool,
    threshold: Threshold = None,
    files: Files = Files(),
    pixel_size: str | None = None,
    every: int = 1,
    track: bool = False,
) -> None:
    config, size = predictor.config, _pixel_size(predictor, files, pixel_size)
    named = [one for path in images for one in inputs_at(path)]
    inputs = [source for _, source in named]
    videos = [source for source in inputs if isinstance(source, Video)]
    for flag, given in {"--track": track, "--every": every != 1, "--report": files.report}.items():
        if given and not videos:
            raise InputError(f"{flag} is for videos, and none was given. Give one, such as clip.mp4, or leave it out.")
    # Trajectories, and DeepLabCut's individuals, need ids.
    track = track or bool(videos and predictor.decoder.has_objects and (files.labels or files.report))
    answers = predictor.answers(named, threshold, every, track)
    total = len(inputs) + sum(_frames_in(video, every) - 1 for video in videos)
    if files.masks:
        answers = with_masks(answers, files.masks, inputs, config)
    if files.draw:
        answers = drawn(answers, files.draw, inputs, names=config.names)
    if files.explain and predictor.explainer:  # a model without heatmaps is refused here, before any answer
        answers = drawn(answers, files.explain, inputs, partial(predictor.explain, threads=1), config.names)
    failures = count = 0
    with ExitStack() as stack:
        writers = [stack.enter_context(writer) for writer in _writers(predictor, inputs, files, size, every, track)]
        # On a terminal, a few answers show their own progress.
        show = bool(videos) or (total > 1 and not (sys.stdout and sys.stdout.isatty()))
        advance = stack.enter_context(progress("Predicting", total, show=show))
        for result, source in answers:
            print(json.dumps(result.json()) if as_json else printable(result.line()))
            failures, count = failures + isinstance(result, Failure), count + 1
            for write in writers:
                write(result, source)
            advance(1)
    if failures:
        things = "images" if not videos else "frames" if len(videos) == len(inputs) else "images and frames"
        raise InputError(f"{failures} of {count} {things} could not be read, or do not suit the model")


def _pixel_size(predictor: Model, files: Files, text: str | None) -> PixelSize | None:
    size = None if text is None else PixelSize.of(text)
    if (files.masks or size) and not predictor.decoder.has_masks:
        flag = "--masks" if files.masks else "--pixel-size"
        raise InputError(
            f"{flag} needs masks, and the task {predictor.config.task} has none. Train with --task segment or semantic."
        )
    if size and not files.csv:
        raise InputError(
            "--pixel-size applies to the measurements of --csv FILE. Add that: other answers are in pixels."
        )
    return size


def _frames_in(video: Video, every: int) -> int:
    from convolva.data.video import length_of

    return -(-length_of(video) // every)


def _writers(
    predictor: Model, inputs: Sequence[Listed], files: Files, size: PixelSize | None, every: int, track: bool
) -> Iterator[AbstractContextManager[Writer]]:
    kinds = set(map(type, inputs))
    places = ["page"] * (Page in kinds) + ["frame", "time"] * (Video in kinds)
    if track:
        yield _census()
    if files.report:
        from convolva.report.video import video_report

        yield video_report(writable(files.report, ".html", ".htm"), predictor.title, predictor.decoder)
    if files.labels:
        from convolva.model.deeplabcut_tables import deeplabcut_tables

        yield deeplabcut_tables(files.labels, inputs, predictor.decoder, every)
    if files.csv:
        yield table(files.csv, predictor.decoder, places, predictor.familiarity is not None, size, ids=track)
    if files.counts:
        yield counts_table(files.counts, predictor.config.names, places)


@contextmanager
def _census() -> Iterator[Writer]:
    """It goes to standard error, which leaves a line for each frame in standard output."""
    from convolva.inference.tracking import Census

    censuses: dict[Video, Census] = {}

    def write(result: Result, source: ImageSource) -> None:
        if isinstance(source, Frame) and not isinstance(result, Failure):
            censuses.setdefault(source.video, Census()).add(result)

    yield write
    for video, census in censuses.items():
        counts = ", ".join(f"{count:,} {label}" for label, count in census.counts().items())
        note(f"Distinct objects in {video.file}: {counts or 'none'}")
