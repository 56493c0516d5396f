"""PyTorch's OpenMP runtime, shared without importing torch: two pools that spin on the same cores ruin each other."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from convolva.kernels.compiler.isa import Unavailable

_SYSTEM_NAMES = ("libgomp.so.1", "libomp.so.5", "libomp.so", "libomp.dylib", "libiomp5md.dll")
_SOFT_PAUSE = 1


class _Location(ctypes.Structure):
    """The `ident_t` that every call into LLVM's and Intel's runtimes starts with."""

    _fields_ = (("flags", ctypes.c_int32 * 4), ("source", ctypes.c_char_p))


class Runtime:
    """Forks a team of threads, through GNU's entry points or, where those are missing, through `__kmpc`."""

    def __init__(self, library: ctypes.CDLL, gnu: bool) -> None:
        self.library, self.gnu = library, gnu
        self._location = _Location((0, 2, 0, 0), b";convolva;kernels;0;0;;")
        names = "omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier" if gnu else "__kmpc_barrier"
        functions = [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names]
        self.services = (*functions, ctypes.addressof(self._location))
        self._fork = library["GOMP_parallel" if gnu else "__kmpc_fork_call"]
        self._fork.restype = None
        self._released = threading.Event()
        self._released.set()

    def fork(self, function: int, argument: int, threads: int) -> None:
        """Run `function` on at most `threads` threads, without the GIL, and wait for them all."""
        if self.gnu:
            self._fork(ctypes.c_void_p(function), ctypes.c_void_p(argument), threads, 0)
        else:
            here = ctypes.byref(self._location)
            self.library["__kmpc_push_num_threads"](here, self.library["__kmpc_global_thread_num"](here), threads)
            self._fork(here, 1, ctypes.c_void_p(function), ctypes.c_void_p(argument))

    def spin(self, allowed: bool) -> None:
        """Whether idle threads may spin for their usual milliseconds, in PyTorch's regions too.

        GNU's runtime has no call for this, but spins only briefly while it has more threads than there are processors.
        So a spare team is parked, on a thread whose end disbands it. Other runtimes are left as they are.
        """
        if allowed:
            self._released.set()
        elif self.gnu and self._released.is_set():
            self._released.clear()
            threading.Thread(target=self._park, daemon=True).start()

    def _park(self) -> None:
        idle = self.services[0]  # a function that does nothing, and ignores its argument
        self.fork(idle, 0, self.library.omp_get_num_procs() + 1)
        self._released.wait()


@cache
def runtime() -> Runtime:
    """The copy already loaded, else the one that torch will load, else the system's."""
    torch = find_spec("torch")
    folder = Path(torch.origin).parent if torch and torch.origin else Path(sys.prefix)
    bundled = [path for name in ("libgomp*", "libomp.*", "libiomp5md.*") for path in folder.glob(f"lib/{name}")]
    bundled += folder.parent.glob("torch.libs/libgomp*")
    attempts = [(path.name, os.RTLD_NOLOAD) for path in bundled if hasattr(os, "RTLD_NOLOAD")]
    for name, mode in attempts + [(str(name), ctypes.DEFAULT_MODE) for name in (*bundled, *_SYSTEM_NAMES)]:
        with suppress(OSError):
            library = ctypes.CDLL(name, mode)
            if hasattr(os, "register_at_fork") and hasattr(library, "omp_pause_resource_all"):
                # A child would otherwise wait for ever on threads that only its parent has.
                os.register_at_fork(before=lambda library=library: library.omp_pause_resource_all(_SOFT_PAUSE))
            return Runtime(library, gnu=hasattr(library, "GOMP_parallel"))
    raise Unavailable("no OpenMP runtime was found")
