"""Large arrays in the user's cache, which are mapped and not read, so that every process shares one copy.

A file is a table of int64s (the number of arrays, then their sizes), a seal, and the arrays, each on a cache line. The
seal is a hash of the key, the sizes and each array's digest. It is checked as the file is mapped, and digests come at
the speed of memory: a CRC would take as long as the packing that the file saves.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from convolva.host.cache import Cache
from convolva.kernels.compiler import isa
from convolva.kernels.compiler.dtypes import I32, I64
from convolva.kernels.compiler.memory import address_of
from convolva.kernels.compiler.program import Schedule
from convolva.kernels.compiler.rounding import CACHE_LINE, round_up
from convolva.kernels.operations.digest import Digests

_SEAL_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Mapped:
    arrays: Sequence[np.ndarray]  # of read-only bytes
    fingerprint: bytes  # of their key and their content


@dataclass(frozen=True)
class ArrayCache:
    files: Cache

    def put(self, key: str, arrays: Sequence[np.ndarray]) -> None:
        """Each is contiguous, and one or more whole 32-bit words."""
        table = np.array([len(arrays), *(array.nbytes for array in arrays)], np.int64)
        parts = table.data, memoryview(_seal(key, arrays)), *(array.data for array in arrays)
        self.files.write(key, [each for part in parts for each in (part, bytes(-part.nbytes % CACHE_LINE))])
        self.files.trim()

    def get(self, key: str) -> Mapped | None:
        """What was put under `key`, unless it is missing or damaged."""
        if (file := self.files.mapped(key)) is None or len(file) % CACHE_LINE:
            return None
        words = np.frombuffer(file, np.int64)
        if not 0 < (count := int(words[0])) < len(words):
            return None
        sizes = [_SEAL_BYTES, *words[1 : 1 + count].tolist()]
        *starts, end = accumulate(round_up(size, CACHE_LINE) for size in (I64.nbytes(1 + count), *sizes))
        if min(sizes) < I32.itemsize or end != len(file):
            return None
        seal, *arrays = (np.frombuffer(file, np.uint8, size, at) for size, at in zip(sizes, starts, strict=True))
        return Mapped(arrays, seal.tobytes()) if seal.tobytes() == _seal(key, arrays) else None


def _seal(key: str, arrays: Sequence[np.ndarray]) -> bytes:
    sizes = [array.nbytes for array in arrays]
    s = Schedule(isa.supported()[0])  # digests differ by instruction set, and a user may change the current one
    digests = Digests(s, [size // I32.itemsize for size in sizes])(list(map(address_of, arrays)))
    return hashlib.sha256(repr((key, sizes, digests.tolist())).encode()).digest()
