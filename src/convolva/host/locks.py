"""Keeping a second process away from what one is writing."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from convolva.errors import InputError


@contextmanager
def locked(file: Path, refusal: str) -> Iterator[None]:
    """Hold this lock file, or raise the `refusal`. The system lets go of the lock however the process ends."""
    lock = FileLock(file)
    # A file system without locks must not stop the work, and a folder that cannot be written is reported as it begins.
    with suppress(OSError, NotImplementedError):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise InputError(refusal) from None
    try:
        yield
    finally:
        with suppress(OSError):  # while it is held, or another process could lock a file that is about to go
            file.unlink()
        lock.release()
