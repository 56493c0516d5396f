"""The time of each step of a network, to set against the processor's limits.

python benchmarks/where_time_goes.py resnet50 [--batch 1] [--precision fast] [--train] [--each]
"""

import argparse
import time
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from side_by_side import heading, race, row
from subjects import define

import convolva
from convolva.kernels.compiler import program
from convolva.kernels.compiler.dtypes import I64
from convolva.kernels.compiler.emit import Emitter
from convolva.kernels.compiler.memory import constant
from convolva.kernels.compiler.routine import Int64s, Routine, routine
from convolva.kernels.products.microkernels.base import Microkernel
from convolva.kernels.products.toom_cook import Tiling


@routine
def read_clock(e: Emitter, *, out: Int64s) -> None:
    out[0] = e.call("@llvm.readcyclecounter", I64)


def flattened(fixed):
    for x in fixed:
        yield from flattened(x) if isinstance(x, tuple) else [x]


def name_of(step_routine):
    """With how it was specialised."""
    fixed = list(flattened(step_routine.fixed))
    if parts := [x for x in fixed if isinstance(x, Routine)]:
        return ", then ".join(map(name_of, parts))
    tilings = [f"F({x.outputs}, {x.taps})" for x in fixed if isinstance(x, Tiling)]
    arithmetic = [type(x).__name__ for x in fixed if isinstance(x, Microkernel)]
    return " ".join([step_routine.body.__name__, *tilings, *arithmetic])


def instrument():
    """Make every step of a program read the clock before and after itself."""
    add, compile_steps, stamps, shapes = program.Schedule.add, program.Program.__init__, [], {}

    def add_noted(s, *positional, **arguments):
        add(s, *positional, **arguments)
        images = [f"{key}={value.shape}" for key, value in arguments.items() if hasattr(value, "shape")]
        shapes[id(s.steps), len(s.steps) - 1] = " ".join(images[:2])

    def compile_timed(self, schedule, *passed):
        timed = schedule.fresh()
        for index, step in enumerate(schedule.steps):
            ticks, beside = np.zeros(2, np.int64), replace(timed, owner=step.owner)
            stamps.append((name_of(step.routine), shapes[id(schedule.steps), index], ticks))
            add(beside, read_clock(), 1, out=constant(ticks))
            timed.steps.append(step)
            add(beside, read_clock(), 1, out=constant(ticks) + 1)
        compile_steps(self, timed, *passed)

    program.Schedule.add, program.Program.__init__ = add_noted, compile_timed
    return stamps


def ticks_per_ms():
    s, ticks = program.Schedule(), np.zeros(1, np.int64)
    s.add(read_clock(), 1, out=constant(ticks))
    clock = program.Program(s)
    clock.run()
    first, start = ticks.item(), time.perf_counter()
    time.sleep(0.05)
    clock.run()
    return (ticks.item() - first) / (time.perf_counter() - start) / 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="+")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--precision", default="fast")
    parser.add_argument("--train", action="store_true", help="a forward and a backward pass")
    parser.add_argument("--each", action="store_true", help="a row for each shape, not only for each routine")
    options = parser.parse_args()
    rate, stamps = ticks_per_ms(), instrument()
    for name in options.networks:
        network, precision = define(name), options.precision
        x = torch.randn(options.batch, next(network.parameters()).shape[1], options.size, options.size)
        fast = convolva.accelerate(network, precision) if options.train else convolva.freeze(network, x, precision)
        samples = []

        def call(fast=fast, x=x):
            y = fast(x)
            if options.train:
                fast.zero_grad()
                y.square().sum().backward()

        stamps.clear()
        call()
        for *_, ticks in stamps:
            ticks[:] = 0  # weights that are packed once do not count
        for _ in range(3 if options.batch > 1 else 20):
            call()
            samples.append([ticks[1] - ticks[0] for *_, ticks in stamps])
        totals, counts = defaultdict(float), defaultdict(int)
        for (kind, shapes, _), ticks in zip(stamps, np.median(samples, axis=0), strict=True):
            key = (kind, shapes if options.each else "")
            totals[key] += ticks / rate
            counts[key] += 1
        whole = race({name: call}, rounds=1)[name]
        print(f"\n{name}: {whole:.2f} ms a call, {sum(totals.values()):.2f} ms in steps")
        heading("ms", "Steps", "Routine", "Shapes")
        for key, ms in totals.items() if options.each else sorted(totals.items(), key=lambda item: -item[1]):
            if ms > whole / 500:
                row(f"{ms:.3f}", counts[key], *key)


if __name__ == "__main__":
    main()
