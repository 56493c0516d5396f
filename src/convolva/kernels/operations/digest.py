"""A 64-bit digest of each of many arrays, at the speed at which memory can be read.

It is UMAC's NH on blocks of 4 KB: the sum of `(a + k) * (b + l)` over pairs of 32-bit words, with random keys for each
place. Two different blocks agree in one lane with a chance of about 2^-32. The words are added in as well, so that a
change to a single one always shows. Sums are stirred between blocks, which makes their order count.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

from convolva.kernels.compiler.dtypes import I32, I64, PTR
from convolva.kernels.compiler.emit import Emitter, Pointer, Value
from convolva.kernels.compiler.memory import constant, new_buffer
from convolva.kernels.compiler.program import Program, Schedule
from convolva.kernels.compiler.routine import Int32s, Int64s, routine

_BLOCK = 1024  # words
_CHUNK = 64 * _BLOCK  # words in a task
_ODD = 0x2545F4914F6CDD1D
_KEYS = np.frombuffer(hashlib.shake_128().digest(I32.nbytes(_BLOCK)), np.int32)  # `np.random` is slow to import


def _stirred(x: Value) -> Value:
    """One to one, so it loses no difference."""
    return (x ^ (x >> 29)) * _ODD


@routine
def digest_chunk(e: Emitter, *, arrays: Int64s, chunks: Int64s, keys: Int32s, out: Int64s) -> None:
    array, start, length = (chunks[e.task * 3 + i] for i in range(3))
    words = Pointer(arrays.of(PTR)[array], I32) + start
    total = e.variable(e.constant(range(e.lanes // 2), I64) + start)
    for first, count in e.blocks(length, _BLOCK):
        for k in e.strips(count):
            data = (words + first)[k]
            keyed = (data + keys[k]).view(I64)
            total.value += (keyed & 0xFFFFFFFF) * (keyed >> 32) + data.view(I64)
        total.value = _stirred(total.value)
    out[e.task] = total.value.reduce(lambda a, b: _stirred(a) + b)


class Digests:
    """For arrays of these numbers of 32-bit words, wherever they lie. Equal contents have equal digests."""

    def __init__(self, s: Schedule, sizes: Sequence[int]) -> None:
        chunks = [(i, at, min(_CHUNK, size - at)) for i, size in enumerate(sizes) for at in range(0, size, _CHUNK)]
        self._chunks, self._firsts = len(chunks), np.flatnonzero([at == 0 for _, at, _ in chunks])
        arrays, out = new_buffer(len(sizes), I64), new_buffer(len(chunks), I64)
        table = constant(np.array(chunks, np.int64))
        s.add(digest_chunk(), len(chunks), arrays=arrays, chunks=table, keys=constant(_KEYS), out=out)
        self._program = Program(s, [arrays.buffer, out.buffer])

    def __call__(self, addresses: Sequence[int]) -> np.ndarray:
        parts = np.empty(self._chunks, np.int64)
        self._program.run([np.array(addresses, np.int64), parts])
        return np.add.reduceat(parts, self._firsts)
