"""From uploaded files to results: one for an image, and one for each page of a stack."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from convolva.data.resize import Resize
from convolva.data.sources import Header, ImageSource, UnreadableImage, open_image, pages_of
from convolva.model.predictor import Model
from convolva.serve.limits import Limits
from convolva.serve.memory import bytes_to_answer
from convolva.tasks.decoder import Failure, Result
from convolva.tasks.thresholds import Threshold


def answer_uploads(
    model: Model,
    files: Iterable[tuple[str, bytes]],
    batch: int,
    limits: Limits,
    threads: int | None,
    threshold: Threshold,
) -> list[list[Result]]:
    """The results of each file, from batches of at most `batch` images."""
    outcomes: list[int | Failure] = []  # how many images each file has

    def images() -> Iterator[tuple[str, ImageSource]]:
        for name, content in files:
            try:
                sources = _images_within(content, limits, model.config.resize)
            except UnreadableImage as error:
                outcomes.append(Failure(name, error.reason))
            else:
                outcomes.append(len(sources))
                yield from ((name, source) for source in sources)

    remaining, results = images(), list[Result]()
    while answered := model.answer(islice(remaining, batch), threads, threshold, limits.pixels):
        results += answered
    in_order = iter(results)
    return [[outcome] if isinstance(outcome, Failure) else list(islice(in_order, outcome)) for outcome in outcomes]


def body_of(results: Sequence[Result]) -> dict[str, Any]:
    """The response for one file."""
    first = results[0].json()
    return first if results[0].page is None else {**first, "pages": [result.json() for result in results]}


def _images_within(content: bytes, limits: Limits, resize: Resize) -> Sequence[ImageSource]:
    """The image, or the pages of a stack. Raises `UnreadableImage` if they are over the limits."""
    images: Sequence[ImageSource] = pages_of(content, limits.pages) or [content]
    pixels = 0
    for image in images:
        try:
            with open_image(image, limits.pixels) as stored:
                header, needed = stored.header, bytes_to_answer(content, stored, resize)
        except UnreadableImage:
            if len(images) == 1:
                raise
            continue  # a page gets an error of its own, and is never decoded
        pixels += header.width * header.height
        _require_room(header, needed, limits)
    if pixels > limits.pixels:
        reason = f"its {len(images):,} pages together are over the limit of {limits.pixels / 1e6:.0f} megapixels"
        raise UnreadableImage("the upload", f"{reason}; split or shrink it")
    return images


def _require_room(header: Header, needed: float, limits: Limits) -> None:
    if max(header.width, header.height) > limits.side:
        reason = f"{header.width} x {header.height} pixels is over the limit of {limits.side:,} a side; shrink it"
        raise UnreadableImage("the upload", reason)
    if needed > limits.memory * 1e6:
        reason = f"decoding it may take {needed / 1e6:,.0f} MB, over the limit of {limits.memory:g} MB of memory"
        raise UnreadableImage("the upload", f"{reason} (--max-memory); shrink it, or save it as an ordinary JPEG")
