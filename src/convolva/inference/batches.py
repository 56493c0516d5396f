"""Running a network over many images, a batch at a time. No PyTorch here."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from convolva import tasks
from convolva.host.threads import MOST_WORKERS, in_threads, thread_count
from convolva.tasks.decoder import Predictions

if TYPE_CHECKING:
    from convolva.data.store import Store
    from convolva.inference.backend import Backend
    from convolva.tasks.config import Config

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def batch_size(config: Config, backend: Backend) -> int:
    """Enough pixels to spread the cost of reading the weights, and few enough to stay near the processor."""
    pixels = 224 * 224 * (8 if backend.ours else 32)
    return min(max(pixels // (config.resize.height * config.resize.width), 1), 256)


def in_batches(
    work: Callable[[list[Item], int | None], Answer],
    items: Iterable[Item],
    size: int,
    most: Callable[[Item], int] | None = None,
) -> Iterator[Answer]:
    """`work(batch, threads)` for each batch, in order, with only a few batches in memory.

    `most` says of an item how many of its like a batch has room for, where that may be fewer than `size`.

    Given enough batches, each core takes whole ones and runs the kernels on its own thread. Then no core waits while
    another decodes an image, and no kernel's threads spin against a decoder.
    """
    cores, remaining = thread_count(), iter(items)
    batches = ([item, *islice(remaining, (min(size, most(item)) if most else size) - 1)] for item in remaining)
    first = list(islice(batches, min(cores, MOST_WORKERS)))
    workers = max(len(first), 1)
    threads = cores // workers if workers > 1 else None
    return in_threads(lambda batch: work(batch, threads), chain(first, batches), workers)


def decoded(
    config: Config, store: Store, indices: np.ndarray, batches: Iterable[Sequence[np.ndarray]]
) -> Iterator[Predictions]:
    """The predictions for these images of the store, from the raw maps of each batch in turn."""
    decoder, remaining = tasks.named(config.task).decoder(config), iter(indices)
    for maps in batches:
        batch = list(islice(remaining, len(maps[0])))
        names, placements = [store.samples[index].name for index in batch], [store.placements[index] for index in batch]
        yield decoder.predictions(names, maps, placements)
