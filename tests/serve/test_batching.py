import asyncio
import threading

import pytest

from convolva.serve.batching import Batcher


def test_what_arrives_meanwhile_is_batched_and_a_cancelled_request_is_skipped():
    batches, begun, go_on = [], threading.Event(), threading.Event()

    def work(items, threads):
        batches.append((items, threads))
        begun.set()
        go_on.wait()
        return [-item for item in items]

    async def clients():
        batcher = Batcher(work, cores=1, largest=4)
        first = asyncio.create_task(batcher.answer(0))
        await asyncio.to_thread(begun.wait)
        *rest, impatient = (asyncio.create_task(batcher.answer(item)) for item in range(1, 8))
        await asyncio.sleep(0)
        impatient.cancel()
        await asyncio.wait([impatient])
        go_on.set()
        return await asyncio.gather(first, *rest)

    assert asyncio.run(clients()) == [0, -1, -2, -3, -4, -5, -6]
    assert batches == [([0], None), ([1, 2, 3, 4], 1), ([5, 6], 1)]


def test_a_failed_batch_leaves_the_next_one_alone():
    batcher = Batcher(lambda items, threads: [1 / item for item in items], cores=2, largest=4)
    with pytest.raises(ZeroDivisionError):
        asyncio.run(batcher.answer(0))
    assert asyncio.run(batcher.answer(2)) == 0.5
