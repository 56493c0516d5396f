"""Running a network over many pictures, a batch at a time. No PyTorch here."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from convolva import tasks
from convolva.kernels.openmp import thread_count
from convolva.tasks.decoder import Predictions

if TYPE_CHECKING:
    from convolva.backend import Backend
    from convolva.data.store import Store
    from convolva.tasks.config import Config

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_MOST_WORKERS = 32  # more would queue for the GIL


def batch_size(config: Config, backend: Backend) -> int:
    """Enough pixels to spread the cost of reading the weights, and few enough to stay near the processor."""
    pixels = 224 * 224 * (8 if backend.ours else 32)
    return min(max(pixels // (config.resize.height * config.resize.width), 1), 256)


def in_batches(work: Callable[[list[Item], int | None], Answer], items: Iterable[Item], size: int) -> Iterator[Answer]:
    """`work(batch, threads)` for each batch, in order, with only a few batches in memory.

    Given enough batches, each core takes whole ones and runs the kernels on its own thread. Then no core waits while
    another decodes a picture, and no kernel's threads spin against a decoder.
    """
    cores = thread_count()
    remaining = iter(items)
    batches = iter(lambda: list(islice(remaining, size)), [])
    first = list(islice(batches, min(cores, _MOST_WORKERS)))
    workers = len(first)
    if workers < 2:
        yield from (work(batch, None) for batch in chain(first, batches))
        return
    pending: deque[Future[Answer]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for batch in chain(first, batches):
            pending.append(pool.submit(work, batch, cores // workers))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def gather(config: Config, store: Store, indices: np.ndarray, batches: Iterable[Sequence[Any]]) -> Predictions:
    """The predictions for these pictures of the store, from the raw maps of each batch in turn."""
    decoder = tasks.decoder_for(config.task)(config)
    decoded = [decoder.outputs(np, maps) for maps in batches]
    return Predictions(
        decoder,
        [store.samples[index].name for index in indices],
        {name: np.concatenate([arrays[name] for arrays in decoded]) for name in decoded[0]},
        [store.placements[index] for index in indices],
    )
