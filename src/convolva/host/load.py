"""How many processors other processes leave to this one, as of the last half second."""

from __future__ import annotations

import sys
import time
from dataclasses import dataclass

_PERIOD = 0.5  # seconds: many ticks of the system's accounts, and longer than a whole `predict` of one image
_UNLIMITED = sys.maxsize


@dataclass(frozen=True)
class _Reading:
    when: float
    taken: float | None = None  # seconds that others have had of our processors, from any origin
    free: int = _UNLIMITED


_last = _Reading(time.monotonic())


def free_processors() -> int:
    """Any number, while others take less than half of one."""
    global _last
    if (now := time.monotonic()) - (last := _last).when >= _PERIOD:
        processors, taken = _accounts()
        busy = 0 if taken is None or last.taken is None else round((taken - last.taken) / (now - last.when))
        _last = _Reading(now, taken, processors - busy if busy > 0 else _UNLIMITED)
    return _last.free


def _accounts() -> tuple[int, float | None]:
    """The logical processors that this process may use, and the seconds for which others have used them.

    Linux counts the time of processes that were made `nice` apart. They give way, so it is left out.
    """
    import psutil

    try:
        process, times = psutil.Process(), psutil.cpu_times(percpu=True)
        allowed = set(process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(times)))
    except (OSError, psutil.Error):  # a sandbox that hides /proc
        return 0, None
    used = sum(each.user + each.system for number, each in enumerate(times) if number in allowed)
    return len(allowed), used - time.process_time()
