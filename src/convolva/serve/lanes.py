"""Ordinary uploads are answered on every core, and large ones one at a time, so that clients cannot multiply memory.

Large ones have a thread of their own. Were they to wait for a lock on the cores' threads, they would hold up the rest.
"""

from __future__ import annotations

from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

from fastapi import UploadFile

from convolva.host.threads import thread_count
from convolva.inference.batches import batch_size
from convolva.model.predictor import Model
from convolva.serve.batching import Batcher
from convolva.serve.limits import Limits
from convolva.serve.uploads import answer_uploads
from convolva.tasks.decoder import Failure, Result
from convolva.tasks.thresholds import Threshold

LARGEST_BATCH = 8  # each size has a program of its own, and larger ones gain little


class Answered(NamedTuple):
    results: list[Result]
    pool: Executor  # the threads on which this upload may be decoded again


class Lanes:
    def __init__(self, model: Model, limits: Limits, threshold: Threshold) -> None:
        batch = min(batch_size(model.config, model.backend), LARGEST_BATCH)

        def work(within: Limits, uploads: list[UploadFile], threads: int | None) -> list[list[Result]]:
            # One at a time: until its turn, a large upload waits on the disk.
            files = ((upload.filename or "", upload.file.read()) for upload in uploads)
            return answer_uploads(model, files, batch, within, threads, threshold)

        self._ordinary_bytes = limits.ordinary.megabytes * 1e6
        self._ordinary = Batcher(partial(work, limits.ordinary), thread_count(), batch)
        self._large = Batcher[UploadFile, list[Result]](lambda uploads, _: work(limits, uploads, 1), 1, 1)

    @property
    def unanswered(self) -> int:
        return self._ordinary.unanswered + self._large.unanswered

    async def answer(self, upload: UploadFile) -> Answered:
        if (upload.size or 0) <= self._ordinary_bytes:
            results = await self._ordinary.answer(upload)
            # Only the real limits may refuse a file, so whatever fails under the smaller ones is tried under those.
            if not any(isinstance(result, Failure) for result in results):
                return Answered(results, self._ordinary.pool)
            await upload.seek(0)
        return Answered(await self._large.answer(upload), self._large.pool)
