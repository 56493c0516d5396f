"""Ordinary uploads are answered on every core, and large ones one at a time, so that clients cannot multiply memory.

Large ones have a thread of their own. Were they to wait for a lock on the cores' threads, they would hold up the rest.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from fastapi import UploadFile

from convolva.data.sources import Shrunk
from convolva.host.threads import thread_count
from convolva.inference.batches import batch_size
from convolva.model.predictor import Model
from convolva.serve.batching import Batcher
from convolva.serve.decoders import Decoders
from convolva.serve.limits import Limits
from convolva.serve.uploads import answer_uploads
from convolva.tasks.decoder import Failure, Result
from convolva.tasks.thresholds import Threshold

LARGEST_BATCH = 8  # each size has a program of its own, and larger ones gain little


class Lane:
    """Threads, and the processes that decode for them within these limits. It never takes more than its `cores`."""

    def __init__(self, model: Model, limits: Limits, threshold: Threshold, cores: int, uploads: int) -> None:
        batch = 1 if model.config.resize.tiled else min(batch_size(model.config, model.backend), LARGEST_BATCH)
        self.decoders = decoders = Decoders(model.config.resize, limits)

        def work(some: list[UploadFile], threads: int | None) -> list[list[Result]]:
            # One at a time: until its turn, a large upload waits on the disk.
            files = ((upload.filename or "", _content(upload)) for upload in some)
            return answer_uploads(model, files, decoders, batch, 1 if cores == 1 else threads, threshold)

        self.batcher = Batcher(work, cores, min(batch, uploads))

    async def show(self, upload: UploadFile, draw: Callable[[Shrunk | str], bytes]) -> bytes:
        """What `draw` makes of the upload, decoded again for a person."""
        work = self.batcher.pool.submit(lambda: draw(next(self.decoders.replies(_content(upload), shown=True)).image))
        return await asyncio.wrap_future(work)


class Answered(NamedTuple):
    results: list[Result]
    lane: Lane


class Lanes:
    def __init__(self, model: Model, limits: Limits, threshold: Threshold) -> None:
        self._ordinary_bytes = limits.ordinary.megabytes * 1e6
        self._ordinary = Lane(model, limits.ordinary, threshold, thread_count(), LARGEST_BATCH)
        self._large = Lane(model, limits, threshold, 1, 1)
        self._ordinary.decoders.warm_up()

    @property
    def unanswered(self) -> int:
        return self._ordinary.batcher.unanswered + self._large.batcher.unanswered

    async def answer(self, upload: UploadFile) -> Answered:
        if (upload.size or 0) <= self._ordinary_bytes:
            results = await self._ordinary.batcher.answer(upload)
            # Only the real limits may refuse a file, so whatever fails under the smaller ones is tried under those.
            if not any(isinstance(result, Failure) for result in results):
                return Answered(results, self._ordinary)
        return Answered(await self._large.batcher.answer(upload), self._large)


def _content(upload: UploadFile) -> bytes:
    upload.file.seek(0)
    return upload.file.read()
