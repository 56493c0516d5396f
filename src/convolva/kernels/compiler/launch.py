"""Runs a whole list of steps in one parallel region.

A step is a routine, a number of tasks and their arguments. Each thread starts on its own run of tasks, which keeps
it on the data that it wrote in the step before, and then takes what slower threads have left. No result depends on
which thread ran a task. A step with an owner is that thread's alone, and nobody waits between two such steps.

A team waits at every step for a member that has lost its core to another process. So while others keep cores busy, a
smaller team runs the same tasks.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from convolva.host.load import free_processors
from convolva.kernels.compiler import jit, openmp
from convolva.kernels.compiler.dtypes import I32, I64, PTR, U8, VOID
from convolva.kernels.compiler.emit import Emitter, Pointer, Value
from convolva.kernels.compiler.isa import InstructionSet
from convolva.kernels.compiler.memory import address_of, allocate
from convolva.kernels.compiler.rounding import CACHE_LINE, ceil_div, round_up
from convolva.kernels.compiler.routine import routine

HEADER = 7  # words before the first step
_COUNTERS = 4 * CACHE_LINE  # at the start of each thread's scratch: two task counters, on cache lines of their own
_OTHER = 2 * I64.per_cache_line  # where the second counter is


@contextmanager
def _flushing_denormals(e: Emitter) -> Iterator[None]:
    """Denormal numbers are up to a hundred times slower. The caller's mode is put back afterwards."""
    if e.isa.architecture == "x86_64":
        saved, changed = e.stack(I32), e.stack(I32)
        e.call("@llvm.x86.sse.stmxcsr", VOID, saved.address)
        changed[0] = saved[0] | 0x8040
        e.call("@llvm.x86.sse.ldmxcsr", VOID, changed.address)
        yield
        e.call("@llvm.x86.sse.ldmxcsr", VOID, saved.address)
    else:
        mode = e.call("@llvm.aarch64.get.fpcr", I64)
        e.call("@llvm.aarch64.set.fpcr", VOID, mode | 1 << 24)
        yield
        e.call("@llvm.aarch64.set.fpcr", VOID, mode)


@routine
def run_steps(e: Emitter, gnu: bool) -> None:
    # GNU's runtime passes our pointer first. The other passes the thread's id first and our pointer third.
    words = e.arguments if gnu else e.scratch.of(I64)
    thread_num, num_threads, barrier, location, scratch = (words.of(PTR)[i] for i in range(5))
    scratch_bytes, steps = words[5], words[6]
    me, team = (e.call(function.name, I32).to(I64) for function in (thread_num, num_threads))

    def wait() -> None:
        e.call(barrier.name, VOID, *([] if gnu else [location, e.arguments.of(I32)[0]]))

    mine = Pointer(scratch, U8) + me * scratch_bytes
    mine.of(I64)[0] = 0
    cursor, previous, parity = e.variable((words + HEADER).address), e.variable(-1), e.variable(0)
    with _flushing_denormals(e):
        for _ in e.range(steps):
            step = Pointer(cursor.value, I64)
            owner, condition, arguments = step[2], Pointer(step.of(PTR)[3], I64), step + 5

            def run(task: Value, step: Pointer = step, arguments: Pointer = arguments) -> None:
                e.call(step.of(PTR)[0].name, VOID, arguments.address, task, (mine + _COUNTERS).address)

            with e.when((owner | previous.value) < 0):
                wait()
            count = e.variable(e.max(step[1], -step[1]))
            with e.when(condition.given):
                count.value = e.select(condition[0].equals(0), 0, count.value)
            tasks = count.value
            with e.when((owner >= 0) & (owner % team).equals(me)):
                for task in e.range(tasks):
                    run(task)
            with e.when(owner < 0):
                mine.of(I64)[_OTHER - parity.value] = 0  # nobody looks at the other counter during this step
                for turn in e.range(e.select(tasks > team, team, 1)):
                    whose = (me + turn) % team
                    counter = (Pointer(scratch, U8) + whose * scratch_bytes).of(I64) + parity.value
                    first, stop = (ceil_div(tasks * i, team) for i in (whose, whose + 1))
                    with e.repeat() as as_long_as:
                        taken = e.define(I64, f"atomicrmw add {counter.address}, i64 1 monotonic")
                        as_long_as(first + taken < stop)
                        run(e.select(step[1] < 0, stop - 1 - taken, first + taken))
                parity.value = _OTHER - parity.value
            cursor.value, previous.value = (arguments + step[4]).address, owner


class _Scratch(threading.local):
    """Scratch memory belongs to the calling thread, so that several may run kernels at once."""

    buffer = allocate(0)

    def reserve(self, nbytes: int) -> np.ndarray:
        if self.buffer.size < nbytes:
            self.buffer = allocate(nbytes)
        return self.buffer


_scratch = _Scratch()


def launch(words: np.ndarray, steps: int, scratch_bytes: int, isa: InstructionSet, threads: int) -> None:
    """Run the steps in `words`, whose header is filled in here, giving each thread `scratch_bytes`."""
    team = openmp.runtime()
    size = _COUNTERS + round_up(scratch_bytes, CACHE_LINE)
    words[:HEADER] = *team.services, address_of(_scratch.reserve(size * threads)), size, steps
    free = free_processors()
    if threads > 1:
        team.spin(threads <= free)
        threads = max(min(threads, free), ceil_div(threads, 2))  # a full machine still owes us a share of its time
    team.fork(jit.address(run_steps(team.gnu), isa), address_of(words), threads)
