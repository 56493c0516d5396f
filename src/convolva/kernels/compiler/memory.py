"""Memory as kernels see it: buffers that have a size and a type long before they have an address.

Sizes and offsets are in bytes. Only a typed `Address` counts in elements, as a pointer does.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from convolva.host.memory import reserve
from convolva.kernels.compiler.dtypes import F32, I32, DType
from convolva.kernels.compiler.rounding import CACHE_LINE, round_up

_HUGE_PAGE = 2 << 20
_SMALL = 64 << 10  # the allocator keeps blocks this small by itself


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def allocate(nbytes: int) -> np.ndarray:
    """Uninitialised bytes that start on a cache line, or on a huge page when they are many."""
    alignment = _HUGE_PAGE if nbytes >= _HUGE_PAGE else CACHE_LINE
    reserve(raw := np.empty(nbytes + alignment, np.uint8))
    skip = -address_of(raw) % alignment
    return raw[skip : skip + nbytes]


class MemoryPool:
    """Lends out memory, and takes it back when the last view of it is gone.

    The allocator returns large blocks to the system, and faulting them in again at every step can halve the speed
    of training. A pool keeps at most as much idle memory as it has ever had out at once.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._returned: deque[np.ndarray] = deque()  # a finalizer may run while the lock is held
        self._idle: list[np.ndarray] = []
        self._out = self._peak = 0

    def take(self, nbytes: int) -> np.ndarray:
        if nbytes < _SMALL:
            return allocate(nbytes)
        with self._lock:
            while self._returned:
                self._idle.append(self._returned.popleft())
                self._out -= self._idle[-1].size
            fits = [i for i, block in enumerate(self._idle) if nbytes <= block.size <= 2 * nbytes]
            block = self._idle.pop(min(reversed(fits), key=lambda i: self._idle[i].size)) if fits else allocate(nbytes)
            self._out += block.size
            self._peak = max(self._peak, self._out)
            while sum(idle.size for idle in self._idle) > self._peak:
                del self._idle[0]
        loan = np.asarray(block[:nbytes].data)  # views of this refer to it, and not to the block
        weakref.finalize(loan, self._returned.append, block).atexit = False
        return loan


@dataclass(frozen=True, eq=False)
class Buffer:
    """One without `content` is either passed to a program or placed in its arena."""

    nbytes: int
    dtype: DType
    content: np.ndarray | None = None

    def matches(self, array: np.ndarray) -> bool:
        return array.nbytes == self.nbytes and array.dtype == self.dtype.numpy and array.flags.c_contiguous


@dataclass(frozen=True)
class Address:
    """A place in a buffer, `offset` bytes from its start."""

    buffer: Buffer
    offset: int = 0

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    def __add__(self, elements: int) -> Address:
        return Address(self.buffer, self.offset + self.dtype.nbytes(elements))

    def require(self, elements: int) -> Address:
        nbytes = self.dtype.nbytes(elements)
        if not 0 <= self.offset <= self.buffer.nbytes - nbytes:
            raise ValueError(f"{nbytes} bytes at {self.offset} do not fit in a buffer of {self.buffer.nbytes}")
        return self


def new_buffer(elements: int, dtype: DType = F32) -> Address:
    return Address(Buffer(dtype.nbytes(elements), dtype))


def constant(array: np.ndarray) -> Address:
    """A buffer that is this array."""
    if not array.flags.c_contiguous:
        raise ValueError("kernels need contiguous arrays")
    return Address(Buffer(array.nbytes, DType.of(array), array))


def offset_table(offsets: np.ndarray) -> Address:
    """Offsets for `Pointer.pick`, the last one repeated to the end of the widest register."""
    table = np.full(round_up(len(offsets), I32.per_cache_line), offsets[-1], np.int32)
    table[: len(offsets)] = offsets
    return constant(table)


def empty(elements: int) -> np.ndarray:
    """Uninitialised float32s that start on a cache line."""
    return allocate(F32.nbytes(elements)).view(np.float32)


def zeros(elements: int) -> Address:
    """These read as zeros in any narrower type too, so they can pad any image."""
    array = empty(elements)
    array.fill(0)
    return constant(array)


class Block:
    """Buffers side by side in one piece of memory, which outlives the program that it is passed to."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.buffers = buffers
        *self.starts, self.nbytes = accumulate((round_up(b.nbytes, CACHE_LINE) for b in buffers), initial=0)

    def addresses(self, memory: np.ndarray) -> list[int]:
        base = address_of(memory)
        return [base + start for start in self.starts]


@dataclass
class _Slot:
    nbytes: int
    last: int
    tenants: list[Buffer]


def arrange(lifetimes: Mapping[Buffer, tuple[int, int]], start: int = 0) -> tuple[dict[Buffer, int], int]:
    """Offsets in an arena from `start` on, and their end, for buffers given in order with their first and last steps.

    Buffers take turns in a few slots, so that a network keeps returning to memory that is in cache. Each sits in the
    middle of its slot, so that the thread that writes its first half owned those lines before as well.
    """
    slots: list[_Slot] = []
    for buffer, (first, last) in lifetimes.items():
        size = buffer.nbytes
        free = [slot for slot in slots if slot.last < first and slot.nbytes <= 64 * size]
        slot = min(free, key=lambda slot: (slot.nbytes < size, abs(slot.nbytes - size)), default=None)
        if slot is None:
            slots.append(slot := _Slot(0, last, []))
        slot.nbytes, slot.last = max(slot.nbytes, round_up(size, CACHE_LINE)), last
        slot.tenants.append(buffer)
    offsets: dict[Buffer, int] = {}
    for slot in slots:
        for buffer in slot.tenants:
            offsets[buffer] = start + (slot.nbytes - buffer.nbytes) // 2 // CACHE_LINE * CACHE_LINE
        start += slot.nbytes
    return offsets, start
