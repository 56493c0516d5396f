"""Timing whole processes, start-up included."""

import json
import os
import resource
import subprocess
import sys
import time
from dataclasses import dataclass

CONVOLVA = (sys.executable, "-m", "convolva")

# Keeps glibc from handing large buffers back to the system at every step, which PyTorch needs to be at its best.
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}


@dataclass(frozen=True)
class Finished:
    seconds: float
    peak_megabytes: float
    output: str
    cpu_seconds: float


def run(*command, **environment):
    """From a small process of its own, because on Linux a child's peak memory starts at its parent's."""
    measuring = [sys.executable, __file__, *map(str, command)]
    printed = subprocess.run(measuring, stdout=subprocess.PIPE, env=os.environ | environment, check=True).stdout
    return Finished(*json.loads(printed))


if __name__ == "__main__":
    began = time.perf_counter()
    output = subprocess.run(sys.argv[1:], stdout=subprocess.PIPE, text=True, check=True).stdout
    seconds, usage = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(json.dumps([seconds, megabytes, output, usage.ru_utime + usage.ru_stime]))
