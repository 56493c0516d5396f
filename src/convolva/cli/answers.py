"""What `convolva predict` does once its arguments are read. A plain call comes here without Typer."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from itertools import combinations
from pathlib import Path

from convolva.data.sources import Page
from convolva.errors import InputError
from convolva.host.console import printable, progress
from convolva.model import Failure, Model
from convolva.model.inputs import images_at
from convolva.model.outputs import drawn, with_masks
from convolva.model.tables import counts_table, table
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

    def __post_init__(self) -> None:
        given = [(f"--{name}", path) for name, path in asdict(self).items() if path]
        for (first, path), (second, other) in combinations(given, 2):
            if path.resolve() == other.resolve():
                raise InputError(f"{first} and {second} would write the same files in {path}. Give each its own.")


def print_answers(
    predictor: Model,
    images: Sequence[str],
    as_json: bool,
    threshold: Threshold = None,
    files: Files = Files(),
    pixel_size: str | None = None,
) -> None:
    config, size = predictor.config, None if pixel_size is None else PixelSize.of(pixel_size)
    if (files.masks or size) and not predictor.decoder.has_masks:
        flag = "--masks" if files.masks else "--pixel-size"
        raise InputError(
            f"{flag} needs masks, and the task {config.task} has none. Train with --task segment or semantic."
        )
    if size and not files.csv:
        raise InputError(
            "--pixel-size applies to the measurements of --csv FILE. Add that: other answers are in pixels."
        )
    named = [image for path in images for image in images_at(path)]
    sources = [source for _, source in named]
    stacks = any(isinstance(source, Page) for source in sources)
    failures = 0
    results = predictor.stream_named(named, threshold)
    if files.masks:
        results = with_masks(results, files.masks, sources, config)
    if files.draw:
        results = drawn(results, files.draw, sources, names=config.names)
    if files.explain and predictor.explainer:  # a model without heatmaps is refused here, before any answer
        results = drawn(results, files.explain, sources, partial(predictor.explain, threads=1), config.names)
    with ExitStack() as stack:
        can_tell, writers = predictor.familiarity is not None, []
        if files.csv:
            writers.append(stack.enter_context(table(files.csv, predictor.decoder, stacks, can_tell, size)))
        if files.counts:
            writers.append(stack.enter_context(counts_table(files.counts, config.names, stacks)))
        # On a terminal the answers themselves show the progress.
        watched = sys.stdout and sys.stdout.isatty()
        advance = stack.enter_context(progress("Predicting", len(sources), show=len(sources) > 1 and not watched))
        for result, source in zip(results, sources, strict=True):
            print(json.dumps(result.json()) if as_json else printable(result.line()))
            failures += isinstance(result, Failure)
            for write in writers:
                write(result, source)
            advance(1)
    if failures:
        raise InputError(f"{failures} of {len(sources)} images could not be read, or do not suit the model")
