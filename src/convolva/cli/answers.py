"""What `convolva predict` does once its arguments are read. A plain call comes here without Typer."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from convolva.data.sources import Frame, ImageSource, Video
from convolva.errors import InputError
from convolva.host.console import note, printable, progress
from convolva.model import Failure, Model
from convolva.model.inputs import inputs_at
from convolva.model.outputs import Writer
from convolva.model.writing import Files, Job
from convolva.tasks.decoder import Result
from convolva.tasks.thresholds import Threshold


def print_answers(
    predictor: Model,
    images: Sequence[str],
    as_json: bool,
    threshold: Threshold = None,
    files: Files | None = None,
    every: int = 1,
    track: bool = False,
) -> None:
    named = [one for path in images for one in inputs_at(path)]
    videos = [source for _, source in named if isinstance(source, Video)]
    job, failures, count = Job(predictor, named, files or Files(), every, track), 0, 0
    with ExitStack() as stack:
        tally = stack.enter_context(_census()) if job.track else None
        answers = stack.enter_context(job.answers(threshold))
        total = len(named) + sum(_frames_in(video, every) - 1 for video in videos)
        # On a terminal, a few answers show their own progress.
        show = bool(videos) or (total > 1 and not (sys.stdout and sys.stdout.isatty()))
        advance = stack.enter_context(progress("Predicting", total, show=show))
        for result, source in answers:
            print(json.dumps(result.json()) if as_json else printable(result.line()))
            failures, count = failures + isinstance(result, Failure), count + 1
            if tally:
                tally(result, source)
            advance(1)
    if failures:
        things = "images" if not videos else "frames" if len(videos) == len(named) else "images and frames"
        raise InputError(f"{failures} of {count} {things} could not be read, or do not suit the model")


def _frames_in(video: Video, every: int) -> int:
    from convolva.data.video import length_of

    return -(-length_of(video) // every)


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
