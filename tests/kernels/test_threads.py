"""Sharing the OpenMP runtime, the caller's floating-point mode, and the process."""

import ctypes
import ctypes.util
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from kernel_checks import threads
from torch import nn

from convolva.engine import accelerate
from convolva.kernels.compiler import launch, openmp
from convolva.kernels.compiler.dtypes import I64, PTR
from convolva.kernels.compiler.emit import Emitter
from convolva.kernels.compiler.memory import constant
from convolva.kernels.compiler.program import Program, Schedule
from convolva.kernels.compiler.routine import Int64s, routine

NETWORK = """
import os, sys, torch, convolva
net = torch.nn.Sequential(torch.nn.Conv2d(8, 32, 3), torch.nn.ReLU(), torch.nn.Conv2d(32, 8, 1)).eval()
fast, x = convolva.accelerate(net), torch.randn(4, 8, 20, 20)
torch.set_grad_enabled(False)
agrees = lambda: torch.allclose(fast(x), net(x), atol=1e-5)
"""


def run(script, **environment):
    subprocess.run([sys.executable, "-c", script], env=os.environ | environment, check=True, timeout=600)


@routine
def count_calls(e: Emitter, *, counts: Int64s) -> None:
    e.define(I64, f"atomicrmw add {(counts + e.task).address}, i64 1 monotonic")


@pytest.mark.parametrize("team", [1, 2, 3, 5])
def test_every_task_runs_once(team):
    s, counts = Schedule(threads=team), np.zeros((12, 40), np.int64)
    for i, row in enumerate(counts):
        (s.apart(i % team) if 4 <= i < 9 else s).add(
            count_calls(), 3 * i + 1, backwards=i % 3 == 0, counts=constant(row)
        )
    Program(s).run()
    assert counts.tolist() == [[1] * (3 * i + 1) + [0] * (39 - 3 * i) for i in range(12)]


@routine
def name_thread(e: Emitter, *, scratches: Int64s) -> None:
    scratches.of(PTR)[e.task] = e.scratch.address


@pytest.mark.parametrize(("free", "team"), [(9, 4), (3, 3), (0, 2)])
def test_a_team_leaves_busy_processors_alone_but_keeps_half(monkeypatch, free, team):
    monkeypatch.setattr(launch, "free_processors", lambda: free)
    s, scratches = Schedule(threads=4), np.zeros(4, np.int64)
    for thread in range(4):
        s.apart(thread).add(name_thread(), 1, scratches=constant(scratches) + thread)
    Program(s).run()
    assert scratches.all()
    assert len(set(scratches)) == team


def test_results_do_not_depend_on_the_load(monkeypatch):
    fast, x = accelerate(nn.Sequential(nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32)), "fast"), torch.randn(6, 8, 30, 30)

    def gradients(free):
        monkeypatch.setattr(launch, "free_processors", lambda: free)
        return torch.autograd.grad(fast(x).sin().sum(), list(fast.parameters()))

    with threads(2):
        assert all(map(torch.equal, gradients(1), gradients(2)))


def test_the_spare_team_comes_once_and_goes():
    team = openmp.Runtime(openmp.runtime().library, openmp.runtime().gnu)
    before = set(threading.enumerate())
    for _ in range(3):
        team.spin(False)
    parked = set(threading.enumerate()) - before
    assert len(parked) == team.gnu
    team.spin(True)
    for thread in parked:
        thread.join(60)
        assert not thread.is_alive()


def test_the_thread_count_follows_pytorch():
    with threads(3):
        assert Schedule().threads == 3


def test_a_smaller_team_than_asked_for_does_all_the_work():
    run(
        NETWORK + "expected = net(x); torch.set_num_threads(4); assert (fast(x) - expected).abs().max() < 1e-5",
        OMP_THREAD_LIMIT="1",
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_there_is_one_runtime_and_a_forked_child_can_use_it():
    check = """
assert len({line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}) == 1
torch.set_num_threads(2)
assert agrees()
if not os.fork():
    os._exit(not agrees())
assert os.wait()[1] == 0 and agrees()
"""
    run("from convolva.kernels.compiler import openmp; openmp.runtime()" + NETWORK + check)


def test_the_entry_points_of_llvms_runtime():
    """They are the only ones on Windows."""
    if not (name := ctypes.util.find_library("omp") or ctypes.util.find_library("omp5")):
        pytest.skip("LLVM's OpenMP runtime is not installed")
    run(f"""
import ctypes, numpy as np
from convolva.kernels.compiler import openmp
from convolva.kernels.compiler.images import Image
from convolva.kernels.compiler.memory import constant
from convolva.kernels.operations.pointwise import Formula, apply
from convolva.kernels.compiler.program import Program, Schedule
team = openmp.Runtime(ctypes.CDLL({name!r}), gnu=False)
openmp.runtime = lambda: team
s, array = Schedule(threads=3), np.ones(1 << 18, "f")
x = Image(constant(array), 1, 128, 128, 16, 16)
for _ in range(3):
    apply(s, Formula(x, addend=x), x)
Program(s).run()
assert (array == 8).all()
""")


def test_denormals_are_flushed_inside_a_kernel_only():
    leaky, x = nn.LeakyReLU(1e-3), torch.full((1, 16, 2, 2), -1e-37)
    assert not accelerate(leaky)(x).any()
    assert leaky(x).all()


def test_python_threads_share_a_model():
    network = nn.Sequential(nn.Conv2d(16, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3, 2)).eval()
    fast, inputs = accelerate(network, "fast"), [torch.randn(1 + i % 2, 16, 20, 20) for i in range(8)]
    call = torch.no_grad()(fast.__call__)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, inputs * 25))
    assert all(torch.equal(y, call(x)) for x, y in zip(inputs * 25, results, strict=True))
