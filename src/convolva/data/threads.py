"""Work on many pictures at once. Pillow releases the GIL while it decodes and resizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 16  # past this they queue for the GIL


def in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`map`, on every core. An error or Ctrl-C drops the items that have not started."""
    from convolva.kernels.openmp import thread_count

    pool = ThreadPoolExecutor(min(thread_count(), _MOST_THREADS))
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)
