"""Times contenders in turns, so that a slow moment of the machine costs them all alike."""

import os
import statistics
import sys
import time


def restart_with(environment):
    """Run this script again with settings that are only read when a process starts."""
    if any(os.environ.get(name) != value for name, value in environment.items()):
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | environment)


def race(contenders, rounds=3, seconds=0.1):
    """Milliseconds for each: the best of its rounds, a round being the median of the calls that fit in `seconds`."""
    for call in contenders.values():
        call()
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(0.04)  # until the last contender's threads have stopped spinning
            times = []
            while sum(times) < seconds:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            best[name] = min(best[name], statistics.median(times) * 1e3)
    return best


def error(result, exact):
    return float((result.double() - exact).norm() / exact.norm())


def row(*cells):
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def heading(*cells):
    row(*cells)
    row(*["---"] * len(cells))


def geometric_mean(name, ratios):
    print(f"\n{name}: {statistics.geometric_mean(ratios):.2f} times as a geometric mean, {min(ratios):.2f} at least")
