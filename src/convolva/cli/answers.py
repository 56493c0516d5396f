"""What `convolva predict` does once its arguments are read. A plain call comes here without Typer."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from convolva.data.sources import Page
from convolva.errors import InputError
from convolva.host.console import printable, progress
from convolva.model import Failure, Model
from convolva.model.inputs import images_at
from convolva.model.outputs import drawn, table
from convolva.tasks.thresholds import Threshold


def print_answers(
    predictor: Model,
    images: Sequence[str],
    as_json: bool,
    threshold: Threshold = None,
    csv: Path | None = None,
    draw: Path | None = None,
    explain: Path | None = None,
) -> None:
    named = [image for path in images for image in images_at(path)]
    sources = [source for _, source in named]
    stacks = any(isinstance(source, Page) for source in sources)
    failures = 0
    results = predictor.stream_named(named, threshold)
    if draw:
        results = drawn(results, draw, sources, names=predictor.config.names)
    if explain and predictor.explainer:  # a model without heatmaps is refused here, before any answer
        results = drawn(results, explain, sources, partial(predictor.explain, threads=1), predictor.config.names)
    with ExitStack() as stack:
        can_tell = predictor.familiarity is not None
        write = stack.enter_context(table(csv, predictor.decoder, stacks, can_tell)) if csv else None
        # On a terminal the answers themselves show the progress.
        watched = sys.stdout and sys.stdout.isatty()
        advance = stack.enter_context(progress("Predicting", len(sources), show=len(sources) > 1 and not watched))
        for result in results:
            print(json.dumps(result.json()) if as_json else printable(result.line()))
            failures += isinstance(result, Failure)
            if write:
                write(result)
            advance(1)
    if failures:
        raise InputError(f"{failures} of {len(sources)} images could not be read, or do not suit the model")
