"""A schedule collects steps. A program is those steps compiled, with their buffers planned.

s, x = Schedule(), new_buffer(100)
s.add(scale(False), tasks=1, x=x, count=100, by=2.0)
Program(s, [x.buffer]).run([array])
"""

from __future__ import annotations

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from convolva.host.threads import thread_count
from convolva.kernels.compiler import isa, jit
from convolva.kernels.compiler.emit import Emitter, Value
from convolva.kernels.compiler.images import Image
from convolva.kernels.compiler.isa import InstructionSet
from convolva.kernels.compiler.launch import HEADER, launch
from convolva.kernels.compiler.memory import Address, Buffer, address_of, allocate, arrange
from convolva.kernels.compiler.rounding import ceil_div
from convolva.kernels.compiler.routine import Routine, routine

ABSENT = -1  # in place of the address of a buffer that no step uses
_TASK_BYTES = 64 << 10  # a task that streams less memory than this is not worth handing out


@dataclass(frozen=True)
class Partition:
    """`total` things in nearly equal `pieces`, each a whole number of units but for the last."""

    total: int
    pieces: int
    unit: int

    @property
    def longest(self) -> int:
        return min(self.total, ceil_div(ceil_div(self.total, self.unit), self.pieces) * self.unit)


class PartitionArg(NamedTuple):
    """A `Partition` in a routine."""

    total: Value
    pieces: Value
    unit: Value

    def piece(self, index: Value) -> tuple[Value, Value]:
        """Its start and its length."""
        units = ceil_div(self.total, self.unit)
        start, stop = (ceil_div(units * i, self.pieces) * self.unit for i in (index, index + 1))
        return start, index.e.min(stop, self.total) - start


@dataclass(frozen=True)
class Step:
    routine: Routine
    tasks: int  # negative to go backwards
    scratch_bytes: int
    words: list[Any]
    owner: int  # the thread that runs all of its tasks, or -1 for the whole team
    condition: Address | None  # of an int64; where that is 0 by the time of the step, it has no tasks
    writes: tuple[Image, Partition] | None  # if each task finishes one piece of that image's pixels

    @property
    def buffers(self) -> list[Buffer]:
        return [word.buffer for word in (self.condition, *self.words) if isinstance(word, Address)]


@routine
def in_turn(e: Emitter, first: Routine, words: int, second: Routine) -> None:
    first.call_on(e, e.arguments, e.task)
    second.call_on(e, e.arguments + words, e.task)


@dataclass
class Schedule:
    """Steps in order. Every task of a step ends before the next step starts."""

    isa: InstructionSet = field(default_factory=isa.current)
    threads: int = field(default_factory=thread_count)
    direct: bool = False  # so that each result is computed only from the values that it depends on
    steps: list[Step] = field(default_factory=list)
    owner: int = -1
    condition: Address | None = None

    @property
    def buffers(self) -> dict[Buffer, None]:
        """Those that its steps touch, in order."""
        return {buffer: None for step in self.steps for buffer in step.buffers}

    def fresh(self) -> Schedule:
        """An empty one for the same processor."""
        return Schedule(self.isa, self.threads, self.direct)

    def only_if(self, condition: Address) -> Schedule:
        """Adds steps that are skipped while the int64 at `condition`, which an earlier step writes, is 0."""
        return replace(self, condition=condition)

    def apart(self, thread: int) -> Schedule:
        """Adds steps for one thread alone. Threads run theirs side by side, and meet again at the next shared step."""
        return replace(self, threads=1, owner=thread)

    def add(
        self,
        routine: Routine,
        tasks: int,
        scratch_bytes: int = 0,
        backwards: bool = False,
        writes: tuple[Image, Partition] | None = None,
        **arguments: Any,
    ) -> None:
        """Run `routine` once for each task, which has `scratch_bytes` to work in. A pointer may be None.

        Going `backwards`, each thread starts with its last task, whose data the step before has left in cache.
        """
        routine, words = routine.bind(arguments)
        self.steps.append(
            Step(routine, -tasks if backwards else tasks, scratch_bytes, words, self.owner, self.condition, writes)
        )

    def pieces_just_written(self, image: Image) -> Partition | None:
        """Of its pixels, if each task of the last step finishes one."""
        for last in self.steps[-1:]:
            if last.writes and (last.writes[0], last.owner, last.condition) == (image, self.owner, self.condition):
                return last.writes[1]
        return None

    def add_to_last(self, routine: Routine, **arguments: Any) -> None:
        """Run it at the end of each task of the last step, while what that has written is in the cache."""
        last, (routine, words) = self.steps[-1], routine.bind(arguments)
        both = in_turn(last.routine, len(last.words), routine)
        self.steps[-1] = replace(last, routine=both, words=[*last.words, *words], writes=None)

    def partition(self, total: int, most: int, unit: int = 1) -> Partition:
        """Nearly equal pieces of whole units, near `most` or below, and the same number for each thread."""
        pieces = ceil_div(ceil_div(total, most), self.threads) * self.threads
        return Partition(total, min(pieces, ceil_div(total, unit)), unit)

    def streaming_partition(self, total: int, bytes_each: int) -> Partition:
        """For work that is bound by memory."""
        return self.partition(total, max(1, _TASK_BYTES // bytes_each, total // (8 * self.threads)))


def _lifetimes(steps: Sequence[Step]) -> tuple[dict[Buffer, tuple[int, int]], dict[Buffer, int]]:
    """Each buffer's first and last step, and the one thread that uses it, or -1."""
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    owners: dict[Buffer, int] = {}
    for i, step in enumerate(steps):
        for buffer in step.buffers:
            lifetimes[buffer] = lifetimes.get(buffer, (i, i))[0], i
            owners[buffer] = step.owner if owners.get(buffer, step.owner) == step.owner else -1
    # Steps of different owners run at the same time, whatever their order here.
    shared = [-1, *(i for i, step in enumerate(steps) if step.owner < 0), len(steps)]
    for buffer, (first, last) in lifetimes.items():
        if owners[buffer] < 0:
            before, after = shared[bisect_right(shared, first) - 1], shared[bisect_left(shared, last)]
            lifetimes[buffer] = min(first, before + 1), max(last, after - 1)
    return lifetimes, owners


class Program:
    """Compiled steps. `passed` buffers come with each run, and the others without content share an arena."""

    def __init__(self, schedule: Schedule, passed: Sequence[Buffer] = ()) -> None:
        self.isa, self.threads, self.passed = schedule.isa, schedule.threads, list(passed)
        steps = schedule.steps
        self.scratch_bytes = max((step.scratch_bytes for step in steps), default=0)

        lifetimes, owners = _lifetimes(steps)
        self.fixed = [buffer for buffer in lifetimes if buffer.content is not None]
        for buffer in (*self.fixed, *self.passed):
            lifetimes.pop(buffer, None)
        offsets: dict[Buffer, int] = {}
        self.arena_bytes = 0
        for owner in set(owners.values()):
            mine = {buffer: life for buffer, life in lifetimes.items() if owners[buffer] == owner}
            placed, self.arena_bytes = arrange(mine, self.arena_bytes)
            offsets |= placed
        self.planned = list(offsets)
        self._offsets = np.array(list(offsets.values()), np.int64)
        self._fixed = np.array([0, *(address_of(b.content) for b in self.fixed if b.content is not None)], np.int64)

        slots = {buffer: slot for slot, buffer in enumerate([*self.fixed, *self.planned, *self.passed], 1)}
        self._numbers, self._bases = self._encode(steps, slots)
        self._steps = len(steps)

    def _encode(self, steps: Sequence[Step], slots: dict[Buffer, int]) -> np.ndarray:
        """Each word as a number, and the slot of the buffer whose address is to be added to it."""
        words = [(0, 0)] * HEADER
        for step in steps:
            head = jit.address(step.routine, self.isa), step.tasks, step.owner, step.condition, len(step.words)
            for word in (*head, *step.words):
                if isinstance(word, Address):
                    words.append((word.offset, slots[word.buffer]))
                elif type(word) is float:
                    words.append((struct.unpack("i", struct.pack("f", word))[0], 0))
                else:
                    words.append((word or 0, 0))
        return np.array(words, np.int64).T.copy()

    def place(self, arena: np.ndarray) -> np.ndarray:
        """The address of each planned buffer."""
        if arena.nbytes < self.arena_bytes:
            raise ValueError("the arena is too small")
        return self._offsets + address_of(arena)

    def run(self, arrays: Sequence[np.ndarray | None] = (), arena: np.ndarray | None = None) -> None:
        """Run on an array for each passed buffer, or None for one that no step uses."""
        addresses = []
        for buffer, array in zip(self.passed, arrays, strict=True):
            if array is not None and not buffer.matches(array):
                wanted = f"{buffer.nbytes} contiguous bytes of {buffer.dtype.numpy}"
                raise ValueError(f"expected {wanted}, got {array.dtype} {array.shape}")
            addresses.append(ABSENT if array is None else address_of(array))
        self.run_at(addresses, arena)

    def run_at(self, addresses: Sequence[int], arena: np.ndarray | None = None) -> None:
        """`run`, for a caller who vouches that each address holds what its buffer describes."""
        if len(addresses) != len(self.passed):
            raise ValueError(f"expected {len(self.passed)} addresses, got {len(addresses)}")
        arena = allocate(self.arena_bytes) if arena is None else arena
        starts = np.concatenate([self._fixed, self.place(arena), np.array(addresses, np.int64)])[self._bases]
        if starts.min() == ABSENT:
            raise ValueError("a buffer that these steps use was not passed")
        launch(self._numbers + starts, self._steps, self.scratch_bytes, self.isa, self.threads)
