"""Runs kernels on memory that has an unreadable page on each side."""

import ctypes
import itertools
import mmap
import sys
from contextlib import contextmanager

import numpy as np

from convolva.kernels.compiler import launch
from convolva.kernels.compiler.program import ABSENT, Program
from convolva.kernels.compiler.rounding import round_up

PAGE = mmap.PAGESIZE
_sides = itertools.cycle([True, True, False])


def _make_unreadable(start, size):
    if sys.platform == "win32":
        no_access, before = 1, ctypes.c_ulong()
        assert ctypes.windll.kernel32.VirtualProtect(start, size, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(start, size, 0) == 0


@contextmanager
def _dying_at_a_fault():
    """Windows would look up the stack for a handler, lose its way in code that has no unwind tables, and hang."""
    if sys.platform != "win32":
        yield
        return
    system, access_violation, this_process = ctypes.WinDLL("kernel32"), 0xC0000005, ctypes.c_void_p(-1)
    system.AddVectoredExceptionHandler.restype = ctypes.c_void_p

    @ctypes.WINFUNCTYPE(ctypes.c_long, ctypes.POINTER(ctypes.POINTER(ctypes.c_ulong)))
    def handle(record):
        if record[0][0] == access_violation:
            system.TerminateProcess(this_process, ctypes.c_ulong(access_violation))
        return 0

    handler = system.AddVectoredExceptionHandler(False, handle)  # after faulthandler's, which names the test
    try:
        yield
    finally:
        system.RemoveVectoredExceptionHandler(ctypes.c_void_p(handler))


def fenced(nbytes, at_end=True):
    """Bytes that read as NaN, and that touch the fence at their end or at their start."""
    inner = round_up(nbytes, PAGE)
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * PAGE), np.uint8)
    pages[:] = 0xFF
    for fence in (0, PAGE + inner):
        _make_unreadable(ctypes.c_void_p(pages.ctypes.data + fence), ctypes.c_size_t(PAGE))
    start = PAGE + (inner - nbytes if at_end else 0)
    return pages[start : start + nbytes]


def install(monkeypatch):
    """Move each buffer to fenced memory for the length of each run: passed, fixed, planned and scratch alike."""
    run = Program.run_at

    def fenced_run(program, addresses, arena=None):
        at_end = next(_sides)
        originals = [*addresses, *(buffer.content.ctypes.data for buffer in program.fixed)]
        views = [
            None
            if address == ABSENT
            else np.frombuffer((ctypes.c_char * buffer.nbytes).from_address(address), np.uint8)
            for address, buffer in zip(originals, [*program.passed, *program.fixed], strict=True)
        ]
        copies = [None if view is None else fenced(len(view), at_end) for view in views]
        pairs = [(view, copy) for view, copy in zip(views, copies, strict=True) if view is not None]
        for view, copy in pairs:
            copy[:] = view
        planned = [fenced(buffer.nbytes, at_end) for buffer in program.planned]
        with monkeypatch.context() as patch, _dying_at_a_fault():
            patch.setattr(program, "place", lambda _: np.array([a.ctypes.data for a in planned], np.int64))
            patch.setattr(
                program, "_fixed", np.array([0, *(a.ctypes.data for a in copies[len(addresses) :])], np.int64)
            )
            patch.setattr(launch._Scratch, "reserve", lambda _, nbytes: scratch.append(fenced(nbytes)) or scratch[-1])
            scratch = []
            run(program, [ABSENT if a is None else a.ctypes.data for a in copies[: len(addresses)]], arena)
        for view, copy in pairs:
            if not np.array_equal(view, copy):
                view[:] = copy

    monkeypatch.setattr(Program, "run_at", fenced_run)
