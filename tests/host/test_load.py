"""Free processors, from written-out accounts of their time."""

from types import SimpleNamespace

import psutil
import pytest

from convolva.host import load


@pytest.fixture
def second(monkeypatch):
    """Lets a second pass on four processors, of which we may use three, and returns how many are then free."""
    now, own, times = [0.0], [0.0], [SimpleNamespace(user=9.0, system=9.0) for _ in range(4)]
    monkeypatch.setattr(load, "time", SimpleNamespace(monotonic=lambda: now[0], process_time=lambda: own[0]))
    monkeypatch.setattr(load, "_last", load._Reading(0.0))
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: times)
    monkeypatch.setattr(psutil, "Process", lambda: SimpleNamespace(cpu_affinity=lambda: [0, 1, 3]))

    def pass_a_second(used, ours):
        now[0], own[0] = now[0] + 1, own[0] + ours
        for each, seconds in zip(times, used, strict=True):
            each.user += seconds
        return min(load.free_processors(), 99)

    return pass_a_second


def test_only_what_others_take_of_our_processors_counts(second):
    assert second([1, 1, 1, 1], ours=0) == 99  # one reading tells nothing
    assert second([1, 1, 1, 1], ours=3) == 99
    assert second([1, 1, 0, 1], ours=2.3) == 2
    assert second([1, 1, 0, 1], ours=1) == 1
    assert second([1, 0.3, 1, 0], ours=1) == 99


def test_a_sandbox_that_keeps_no_accounts_limits_nothing(second, monkeypatch):
    def hidden(percpu):
        raise FileNotFoundError

    assert [second([0] * 4, ours=2) for _ in range(3)] == [99] * 3
    monkeypatch.setattr(psutil, "cpu_times", hidden)
    assert [second([1] * 4, ours=0) for _ in range(3)] == [99] * 3
