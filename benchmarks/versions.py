"""`accelerate` in this tree beside another version's. Each has a process of its own, and they take turns.

git worktree add ../other COMMIT
python benchmarks/versions.py ../other/src [--inference NAME:BATCH...] [--training NAME:BATCH...] [--rounds 15]

The loss is the median over rounds. In inference, it leaves out the time of one read of the weights.
"""

import argparse
import os
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import steps
import torch
from processes import TUNED_MALLOC
from side_by_side import heading, race, row
from subjects import define, noise

import convolva


def work(mode, name, batch):
    """Time one round for each line of input."""
    os.nice(1)  # or else each would take the other's turn for a busy neighbour, and give up a thread
    network, x = define(name).train(mode == "training"), noise(name, int(batch))
    torch.set_grad_enabled(mode == "training")
    call = steps.stepper(network, x, "fast") if network.training else partial(convolva.accelerate(network, "fast"), x)
    for _ in range(3):
        call()
    for _ in sys.stdin:
        print(race({name: call}, rounds=1)[name], flush=True)


def ask(worker):
    print(file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def measure(trees, mode, subject, rounds):
    """For each round, each tree's milliseconds."""
    command = [sys.executable, __file__, "--worker", mode, *subject.rsplit(":", 1)]
    start = partial(subprocess.Popen, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    first, second = (os.environ | TUNED_MALLOC | {"PYTHONPATH": str(tree)} for tree in trees)
    with start(env=first) as other, start(env=second) as this:
        return [(ask(other), ask(this)) for _ in range(1 + rounds)][1:]


def main():
    # Not at the top, where a worker would import them too: the other tree may lack what they need.
    from live import reading
    from networks import NETWORKS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the folder that holds the other version's package")
    parser.add_argument("--inference", nargs="*", default=[f"{name}:32" for name in NETWORKS])
    parser.add_argument("--training", nargs="*", default=steps.NETWORKS)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if not (options.other / "convolva").is_dir():
        parser.error(f"{options.other} has no convolva in it")
    trees = options.other.resolve(), Path(__file__).resolve().parents[1] / "src"
    heading("Network:batch", "Mode", "Other", "This", "Reading the weights", "Loss")
    for mode in ("inference", "training"):
        for subject in getattr(options, mode):
            network = define(subject.rpartition(":")[0])
            read = race({"reading": reading(network)})["reading"] if mode == "inference" else 0.0
            times = measure(trees, mode, subject, options.rounds)
            loss = statistics.median((this - read) / other - 1 for other, this in times)
            medians = map(statistics.median, zip(*times, strict=True))
            row(subject, mode, *(f"{ms:.2f} ms" for ms in (*medians, read)), f"{loss:.1%}")


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--worker"] else main()
