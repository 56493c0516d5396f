"""The per-user cache of things derived from code and weights. Losing any of it costs only time."""

from __future__ import annotations

import hashlib
import io
import mmap
import os
import struct
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from convolva.host.atomic import unique_draft


@dataclass(frozen=True)
class Cache:
    """A folder of files, from which the least recently used go once it passes `limit` bytes."""

    name: str
    limit: int

    @property
    def folder(self) -> Path:
        return Path(os.environ.get("CONVOLVA_CACHE") or platformdirs.user_cache_dir("convolva")) / self.name

    def path(self, key: str) -> Path:
        return self.folder / hashlib.sha256(key.encode()).hexdigest()[:40]

    def get(self, key: str) -> bytes | None:
        """What was put under `key`, unless it is missing or damaged."""
        try:
            with self._opened(key) as file:
                checksum, content = file.read(4), file.readall()
        except OSError:
            return None
        return content if checksum == _checksum(key, content) else None

    def put(self, key: str, content: bytes) -> None:
        self.write(key, [_checksum(key, content), content])

    def mapped(self, key: str) -> mmap.mmap | None:
        """What was written under `key`, read-only and unchecked. Replacing or deleting the file leaves it as it is."""
        try:
            with self._opened(key) as file:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError):  # the second, for an empty file
            return None

    def write(self, key: str, parts: Sequence[bytes | memoryview]) -> None:
        """Atomically, with no checksum. On a full or read-only disk, do nothing."""
        if sum(memoryview(part).nbytes for part in parts) > self.limit:
            return
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            draft = unique_draft(self.folder)
            try:
                with draft.open("xb") as file:
                    file.writelines(parts)
                draft.replace(self.path(key))
            finally:
                draft.unlink(missing_ok=True)

    def trim(self) -> None:
        with suppress(OSError):  # another process may be trimming too
            kept = 0
            for entry in sorted(os.scandir(self.folder), key=lambda entry: -entry.stat().st_mtime_ns):
                kept += entry.stat().st_size
                if kept > self.limit:
                    with suppress(OSError):  # Windows keeps a file that is mapped
                        Path(entry).unlink()

    def _opened(self, key: str) -> io.FileIO:
        path = self.path(key)
        with suppress(OSError):
            os.utime(path)
        return path.open("rb", buffering=0)


def _checksum(key: str, content: bytes) -> bytes:
    return struct.pack("<I", zlib.crc32(content, zlib.crc32(key.encode())))
