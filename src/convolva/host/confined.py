"""A child process that is stopped as soon as it takes too much memory or time, and the child's side of talking to it.

Messages are bytes, each after its length, on the child's standard input and output.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

import psutil

_GLANCE = 0.005  # seconds between looks at its memory, in which it can fill some tens of megabytes
_LENGTH = 8  # bytes


class OverMemory(Exception):
    pass


class OverTime(Exception):
    pass


@dataclass(frozen=True)
class Channel:
    """Both methods raise a `ConnectionError` once the other side has gone."""

    incoming: IO[bytes]
    outgoing: IO[bytes]

    def send(self, *messages: bytes) -> None:
        try:
            for message in messages:
                self.outgoing.writelines([len(message).to_bytes(_LENGTH), message])
            self.outgoing.flush()
        except OSError as error:  # Windows calls a closed pipe an invalid argument
            raise ConnectionError from error

    def receive(self) -> bytes:
        return self._read(int.from_bytes(self._read(_LENGTH)))

    def _read(self, count: int) -> bytes:
        if len(content := self.incoming.read(count)) < count:
            raise ConnectionError
        return content


def to_parent() -> Channel:
    """For the child to call when it is ready. Its resident memory is counted from here."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches it too, and it ends when its parent does
    channel = Channel(sys.stdin.buffer, os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # what a library prints is no message
    channel.send(str(os.getpid()).encode())  # on Windows, what the parent started may be only a launcher
    return channel


class Confined:
    """Runs a module, which calls `to_parent`. One thread at a time may use it."""

    def __init__(self, module: str) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-P", "-m", module]
        started = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        assert started.stdin and started.stdout
        self._channel = Channel(started.stdout, started.stdin)
        self._process = psutil.Process(int(self._channel.receive()))
        self._at_rest = self._process.memory_info().rss
        self._talker = ThreadPoolExecutor(1, "convolva-confined")
        self._stop = weakref.finalize(self, _stop, self._process, started)

    def ask(self, messages: Sequence[bytes], memory: float, seconds: float) -> bytes:
        """Its reply. Raises `OverMemory`, `OverTime`, or a `ConnectionError` if it crashes, and then it is stopped."""
        reply, deadline = self._talker.submit(self._exchange, messages), time.monotonic() + seconds
        try:
            while wait([reply], _GLANCE).not_done:
                with suppress(psutil.NoSuchProcess):  # the reply will say so
                    if self._process.memory_info().rss - self._at_rest > memory:
                        raise OverMemory
                if time.monotonic() > deadline:
                    raise OverTime
            return reply.result()
        except BaseException:
            self._stop()
            raise

    def _exchange(self, messages: Sequence[bytes]) -> bytes:
        self._channel.send(*messages)
        return self._channel.receive()


def _stop(process: psutil.Process, started: subprocess.Popen[bytes]) -> None:
    with suppress(psutil.NoSuchProcess):
        process.kill()
    with suppress(OSError), started:  # which closes the pipes, and waits
        pass
