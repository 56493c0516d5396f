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

    def next(self) -> _Reading:
        """Linux counts the time of processes that were made `nice` apart. They give way, so it is left out."""
        import psutil

        try:
            process, times, now = psutil.Process(), psutil.cpu_times(percpu=True), time.monotonic()
            ours = set(process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(times)))
        except (OSError, psutil.Error):  # a sandbox that hides /proc
            return _Reading(time.monotonic())
        taken = sum(each.user + each.system for i, each in enumerate(times) if i in ours) - time.process_time()
        busy = 0 if self.taken is None else round((taken - self.taken) / (now - self.when))
        return _Reading(now, taken, len(ours) - busy if busy > 0 else _UNLIMITED)


_last = _Reading(time.monotonic())
if "torch" in sys.modules:  # beside which psutil costs nothing to import, and the first answer comes a period sooner
    _last = _last.next()


def free_processors() -> int:
    """Any number, while others take less than half of one."""
    global _last
    if time.monotonic() - (last := _last).when >= _PERIOD:
        _last = last.next()
    return _last.free
