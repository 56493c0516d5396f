import copy
import gc
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_checks import FORWARD, Function, error
from torch import nn

from convolva.engine import Plan, accelerate, plan
from convolva.engine.compiled import CompiledSubgraph
from convolva.errors import InputError
from convolva.host.cache import Cache
from convolva.kernels.compiler import isa
from convolva.kernels.operations import weight_cache


def two_outputs(channels):
    torch.manual_seed(0)
    return Function(lambda m, x: ((y := m.conv(x)), y.flatten(1).relu()), conv=nn.Conv2d(channels, 5, 3, padding=1))


@settings(max_examples=15)
@given(
    shape=st.tuples(st.sampled_from([1, 3, 300]), st.sampled_from([1, 7]), st.sampled_from([1, 9]), st.integers(1, 5)),
    dtype=st.sampled_from([np.uint8, np.float32, np.float64]),
    team=st.integers(1, 3),
)
def test_images_are_normalised_on_the_way_in(guarded, each_isa, shape, dtype, team):
    _, height, width, channels = shape
    rng, network = np.random.default_rng(0), two_outputs(channels)
    images, scale, shift = rng.integers(256, size=shape).astype(dtype), rng.random(channels) / 99, rng.random(channels)
    outputs = Plan.of(network, (channels, height, width), "float32")(images, scale, shift, threads=team)
    exact = network.double()(torch.from_numpy(images * scale + shift).permute(0, 3, 1, 2))
    for ours, theirs in zip(outputs, exact, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=2e-5)


@pytest.mark.parametrize("last", [nn.ReLU(), nn.Softmax(1)], ids=["native", "with a fallback"])
def test_a_plan_is_the_module_in_eval_mode_as_it_was(last):
    network, images = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), last), np.ones((2, 6, 6, 3), np.float32)
    plan = Plan.of(network, (3, 6, 6), "float32")
    assert network.training
    expected = network.eval()(torch.ones(2, 3, 6, 6)).detach()
    network[0].weight.data.zero_()
    np.testing.assert_allclose(plan(images)[0], expected, atol=1e-5)
    with pytest.raises(InputError, match=r"\(n, 6, 6, 3\)"):
        plan(images[:, 1:])


def test_a_plan_with_fallbacks_keeps_to_its_threads():
    seen = []

    def reads_a_value(_, x):
        seen.append(torch.get_num_threads())
        return x.sin() * float(x.max())

    plan = Plan.of(nn.Sequential(nn.Conv2d(3, 4, 3), Function(reads_a_value)), (3, 8, 8), "float32")
    before, ones = torch.get_num_threads(), np.ones(3, np.float32)
    for threads in (1, 3):
        plan(np.zeros((1, 8, 8, 3), np.uint8), ones, ones, threads=threads)
    assert (*seen[-2:], torch.get_num_threads()) == (1, 3, before)


def test_a_cached_plan_needs_no_torch(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVOLVA_CACHE", str(tmp_path))
    total = Plan.cached("key", lambda: two_outputs(3), (3, 8, 8))(np.ones((1, 8, 8, 3), np.uint8))[1].sum()
    script = """
import sys, numpy as np
from convolva.engine import Plan
print(Plan.cached("key", None, (3, 8, 8))(np.ones((1, 8, 8, 3), np.uint8))[1].sum())
assert "torch" not in sys.modules
"""
    assert float(subprocess.check_output([sys.executable, "-c", script], env=os.environ)) == pytest.approx(total)
    assert Plan.cached("another", lambda: nn.ReLU(), (3, 8, 8))(np.ones((1, 8, 8, 3), np.uint8))[0].sum() == 192


class TestPackedWeightsOnDisk:
    images = np.random.default_rng(0).integers(256, size=(1, 8, 8, 16), dtype=np.uint8)

    @pytest.fixture(autouse=True)
    def packings(self, tmp_path, monkeypatch):
        """Plans and packed weights go to folders of the test's own. Returns a list that grows with each packing."""
        for cache, name in ((plan.PLANS, "plans"), (weight_cache.PACKED, "packed")):
            monkeypatch.setitem(vars(cache), "files", Cache(str(tmp_path / name), 1 << 20))
        calls, derive = [], weight_cache.Derivations.derive
        monkeypatch.setattr(weight_cache.Derivations, "derive", lambda *args: calls.append(derive(*args)))
        return calls

    def check(self, network=None, precision="fast"):
        network = network or two_outputs(16)
        ours = Plan.cached("key", lambda: network, (16, 8, 8), precision)(self.images)[0]
        exact, _ = copy.deepcopy(network).double()(torch.from_numpy(self.images).double().permute(0, 3, 1, 2))
        assert error(torch.from_numpy(ours), exact) < FORWARD[precision]
        return ours

    def test_they_are_packed_once(self, packings):
        np.testing.assert_array_equal(self.check(), self.check())
        assert len(packings) == 1

    def test_each_precision_and_instruction_set_has_its_own(self, monkeypatch):
        for each in isa.supported() * 2:
            monkeypatch.setenv("CONVOLVA_ISA", each.name)
            for precision in FORWARD:
                self.check(precision=precision)

    def test_they_follow_the_weights_even_under_the_same_key(self, tmp_path):
        self.check()
        shutil.rmtree(tmp_path / "plans")
        (network := two_outputs(16)).conv.weight.data[0] *= -1
        self.check(network)

    def test_other_code_packs_them_again(self, packings, monkeypatch):
        self.check()
        monkeypatch.setattr(plan, "_version", lambda: "next")
        self.check()
        assert len(packings) == 2

    @pytest.mark.parametrize("folder", ["plans", "packed"])
    def test_damage_is_mended(self, tmp_path, packings, folder):
        self.check()
        gc.collect()  # Windows keeps a file that is mapped
        (file,) = (tmp_path / folder).iterdir()
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 0x40
        file.write_bytes(content)
        self.check(), self.check()
        assert file.read_bytes() != content
        assert len(packings) == 1 + (folder == "packed")

    @pytest.mark.parametrize("folder", ["plans", "packed"])
    def test_a_folder_that_cannot_be_written_is_done_without(self, tmp_path, packings, folder):
        (tmp_path / folder).touch()
        self.check(), self.check()
        assert len(packings) == 2


@torch.no_grad()
def test_a_stream_of_sizes_does_not_grow_memory():
    fast = accelerate(nn.Sequential(nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3)).eval())

    def programs_after(sizes):
        for size in sizes:
            fast(torch.zeros(1, 3, 9, size))
        gc.collect()
        return sum(type(thing) is CompiledSubgraph for thing in gc.get_objects())

    assert programs_after(range(10, 50)) >= programs_after(range(50, 120)) > 0
