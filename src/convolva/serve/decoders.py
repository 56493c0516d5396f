"""Uploads are decoded in other processes, so that no file can exhaust the server's memory, hang it or crash it."""

from __future__ import annotations

from collections.abc import Iterator
from queue import Empty, LifoQueue

import msgspec

from convolva.data import bounded
from convolva.data.bounded import Job, Reply
from convolva.data.resize import Resize
from convolva.host.confined import Confined, OverMemory, OverTime
from convolva.serve.limits import Limits

_SLACK = 64e6  # bytes, for the codecs' own code and what the allocator keeps of earlier images


class Decoders:
    """One for each thread that decodes at the same time, started when it is first needed."""

    def __init__(self, resize: Resize, limits: Limits) -> None:
        self._resize, self._limits = resize, limits
        self._idle = LifoQueue[Confined]()

    def warm_up(self) -> None:
        self._idle.put(self._take())

    def replies(self, content: bytes, shown: bool = False) -> Iterator[Reply]:
        """One for each page. One without a page, after some with, says that the whole file has failed."""
        limits, process = self._limits, self._take()
        messages = [msgspec.msgpack.encode(Job(self._resize, limits.bounds, shown)), content]
        memory = limits.memory * 1e6 + _SLACK + len(content)
        try:
            while True:
                reply = msgspec.msgpack.decode(process.ask(messages, memory, limits.decode_seconds), type=Reply)
                if reply.last:
                    self._idle.put(process)
                    break
                messages = [b""]
                yield reply
        except OverMemory:
            reply = Reply(limits.bounds.over_memory("went"))
        except OverTime:
            reply = Reply(f"decoding it went over the limit of {limits.decode_seconds:g} seconds")
        except ConnectionError:
            reply = Reply("its decoder crashed; the file may be damaged")
        yield reply

    def _take(self) -> Confined:
        try:
            return self._idle.get_nowait()
        except Empty:
            return Confined(bounded.__name__)
