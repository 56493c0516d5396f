import sys
from pathlib import Path

import guard_pages
import pytest
import torch
from hypothesis import HealthCheck, settings

from convolva.host import memory
from convolva.kernels.compiler import launch
from convolva.kernels.compiler.isa import supported

settings.register_profile(
    "quick", derandomize=True, max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    """PyTorch seeds itself anew in each process. A test draws the same numbers alone as after any others."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def whole_teams(monkeypatch):
    """Kernels are tested on as many threads as they ask for, however busy the machine is."""
    monkeypatch.setattr(launch, "free_processors", lambda: sys.maxsize)


@pytest.fixture(scope="session")
def shared_data():
    """Real data sets, kept beside the checkout because they are not ours to ship."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("no ../shared/data beside the checkout")
    return folder


@pytest.fixture
def guarded(monkeypatch):
    """Every buffer of every program ends at an unreadable page, so that a stray access kills the test run."""
    guard_pages.install(monkeypatch)


@pytest.fixture(params=[isa.name for isa in supported()])
def each_isa(request, monkeypatch):
    monkeypatch.setenv("CONVOLVA_ISA", request.param)


@pytest.fixture
def spare_memory(monkeypatch):
    """Pretend that a cgroup leaves this many bytes beyond what the process holds, and return the latter."""

    def limit(nbytes):
        held = memory._held()
        monkeypatch.setattr(memory, "memory_limit", lambda: memory.Limit(held + int(nbytes), "the cgroup allows"))
        return held

    return limit
