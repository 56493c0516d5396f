"""From uploaded files to results: one for an image, and one for each page of a stack."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from convolva.model.predictor import Model
from convolva.serve.decoders import Decoders
from convolva.tasks.decoder import Failure, Result
from convolva.tasks.thresholds import Threshold


def answer_uploads(
    model: Model,
    files: Iterable[tuple[str, bytes]],
    decoders: Decoders,
    batch: int,
    threads: int | None,
    threshold: Threshold,
) -> list[list[Result]]:
    """The results of each file, from batches of at most `batch` images."""
    results: dict[int, list[Result]] = {}
    remaining = ((i, name, reply) for i, (name, content) in enumerate(files) for reply in decoders.replies(content))
    while some := list(islice(remaining, batch)):
        images = [(name, reply.image) for _, name, reply in some if not isinstance(reply.image, str)]
        answers = iter(model.answer(images, threads, threshold))
        for i, name, reply in some:
            result = Failure(name, reply.image) if isinstance(reply.image, str) else next(answers)
            if reply.page is None:
                results[i] = [result]
            else:
                results.setdefault(i, []).append(replace(result, page=reply.page))
    return list(results.values())


def body_of(results: Sequence[Result]) -> dict[str, Any]:
    """The response for one file."""
    first = results[0].json()
    return first if results[0].page is None else {**first, "pages": [result.json() for result in results]}
