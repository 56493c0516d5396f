"""What is emitted, and how it is cached."""

import os
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from convolva.errors import InputError
from convolva.host.cache import Cache
from convolva.kernels.compiler import isa, jit
from convolva.kernels.compiler.dtypes import F16, F32, I16, U8
from convolva.kernels.compiler.emit import Emitter, Pointer
from convolva.kernels.compiler.images import Image, Window
from convolva.kernels.compiler.isa import AVX2, AVX512, INSTRUCTION_SETS, NEON
from convolva.kernels.compiler.launch import run_steps
from convolva.kernels.compiler.memory import Buffer, MemoryPool, address_of, arrange, new_buffer
from convolva.kernels.compiler.program import Program, Schedule
from convolva.kernels.compiler.routine import AnyPointer, routine, source, symbol
from convolva.kernels.operations.activations import Activation
from convolva.kernels.operations.depthwise import Sliding, Stencil, slide
from convolva.kernels.operations.pointwise import Formula, apply
from convolva.kernels.products.matmul import multiply_panel
from convolva.kernels.products.microkernels import MICROKERNELS, microkernels
from convolva.kernels.products.packing import PanelWidth
from convolva.kernels.products.toom_cook import Tiling
from convolva.kernels.products.weights import Filters, pack_weights


def tile_of(micro, activation=None):
    return multiply_panel(micro, PanelWidth(micro.vectors), activation)


INSTRUCTIONS = {F32: ("vfmadd", "fmla"), I16: ("vpdpwssd", "vpmaddwd")}
REGISTERS = {AVX512: "zmm", AVX2: "ymm", NEON: "4s"}


@pytest.mark.parametrize("micro", MICROKERNELS, ids=lambda micro: f"{micro.isa.name}-{type(micro).__name__}")
def test_generic_ir_becomes_the_instruction(micro):
    lines = jit.assembly(tile_of(micro), micro.isa).splitlines()
    found = [x for x in lines if x.strip().startswith(INSTRUCTIONS[micro.operand]) and REGISTERS[micro.isa] in x]
    assert len(found) >= sum(micro.heights()) * micro.vectors  # one for each register of each tile


def test_the_processors_dot_product_is_used():
    if not jit.host_features().get("avx512vnni"):
        pytest.skip("no AVX-512 VNNI")
    assert "vpmaddwd" not in jit.assembly(tile_of(microkernels(AVX512, "fast")[-1]), AVX512)


def test_neon_cross_compiles():
    assert "fpcr" in jit.assembly(run_steps(True), NEON).lower()
    for each in (
        slide(Sliding(Stencil(Window((3, 3)), 4), 1, True, Activation("silu"), True)),
        pack_weights(microkernels(NEON, "fast")[-1], Tiling(4, 3), False),
    ):
        assert "fmla" in jit.assembly(each, NEON)
        assert "llvm.x86" not in source(each, NEON).ir


def test_an_instruction_set_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.setenv("CONVOLVA_ISA", "mmx")
    with pytest.raises(InputError, match="CONVOLVA_ISA"):
        isa.current()


def test_symbols_tell_code_apart():
    routines = [tile_of(MICROKERNELS[0], Activation("leaky_relu", leak)) for leak in (0.1, 0.2)]
    assert len({symbol(routine, target) for routine in routines for target in INSTRUCTION_SETS.values()}) == 6


@pytest.mark.parametrize("tiling", [Tiling(2, 3), Tiling(4, 3), Tiling(2, 5)], ids=str)
def test_winograd_matrices_correlate(tiling):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=tiling.side), rng.normal(size=tiling.taps)
    y = np.array(tiling.a).T @ ((np.array(tiling.g) @ w) * (np.array(tiling.bt) @ x))
    np.testing.assert_allclose(y, np.correlate(x, w))


def test_a_routine_is_compiled_anew_only_for_other_types():
    def compiled(dtype):
        s, x = Schedule(), Image.new(1, 1, 1, 4, dtype)
        apply(s, Formula(x), x.blank())
        return symbol(s.steps[0].routine, s.isa)

    assert compiled(F32) == compiled(F32) != compiled(F16) != compiled(U8) != compiled(F32)


@routine
def copy_bits(e: Emitter, *, x: AnyPointer, y: Pointer) -> None:
    y[0] = x[0]


def test_types_are_never_mixed_in_silence():
    s = Schedule()
    s.add(copy_bits(), 1, x=new_buffer(1, F16), y=new_buffer(1))
    with pytest.raises(TypeError, match="expected float, got half"):
        Program(s)


def test_the_documented_example_runs(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "kernels.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (tmp_path / "example.py").write_text(example)
    subprocess.run([sys.executable, tmp_path / "example.py"], check=True)


def test_shapes_are_checked_before_any_kernel_runs():
    with pytest.raises(ValueError, match="do not fit"):
        Image(new_buffer(99), 1, 5, 5, 4, 4)
    with pytest.raises(ValueError, match="do not fit"):
        Filters.of(new_buffer(71), (2, 4, 3, 3), (36, 9, 3, 1))
    s, x, y = Schedule(), Image.new(1, 2, 2, 4), Image.new(1, 2, 2, 4)
    with pytest.raises(ValueError, match="expected an image"):
        apply(s, Formula(x), Image.new(1, 2, 2, 3))
    apply(s, Formula(x), y)
    program, good = Program(s, [x.data.buffer, y.data.buffer]), np.zeros(16, np.float32)
    for bad in (good[:15], np.zeros(16), np.zeros(32, np.float16), np.zeros(32, np.float32)[::2], None):
        with pytest.raises(ValueError, match=r"contiguous bytes|not passed"):
            program.run([good, bad])


def test_buffers_that_live_together_never_overlap():
    rng = np.random.default_rng(0)
    lives = {Buffer(int(rng.integers(1, 20_000)), U8): (i // 2, i // 2 + int(rng.integers(6))) for i in range(200)}
    offsets, size = arrange(lives)
    for moment in range(110):
        spans = sorted(
            (offsets[b], offsets[b] + b.nbytes) for b, (first, last) in lives.items() if first <= moment <= last
        )
        assert all(a[1] <= b[0] for a, b in zip(spans, [*spans[1:], (size,)], strict=False))
    assert size < sum(buffer.nbytes for buffer in lives) / 5


def test_a_pool_lends_a_block_again_only_when_every_view_is_gone():
    pool = MemoryPool()
    view = pool.take(1 << 18).reshape(256, 1024)[3:].T
    first = address_of(view) - 3 * 1024
    other = pool.take(1 << 18)
    assert address_of(other) != first
    del view
    assert address_of(pool.take(1 << 18)) == first


def test_a_pool_lets_go_of_sizes_that_do_not_come_back():
    pool = MemoryPool()
    tracemalloc.start()
    for step in range(100):
        pool.take((1 << 18) + 400 * step)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 4 * (1 << 18)


class TestCache:
    SCRIPT = """
import sys, numpy as np
from convolva.kernels.compiler import jit
from convolva.kernels.operations.convolution import Convolution
from convolva.kernels.compiler.images import Image, Window
from convolva.kernels.compiler.memory import constant
from convolva.kernels.compiler.program import Program, Schedule
from convolva.kernels.products.weights import Filters
emitted, source = [], jit.source
jit.source = lambda *args: emitted.append(1) or source(*args)
s, x, y = Schedule(), np.ones(16, "f"), np.zeros(16, "f")
layer = Convolution(Filters.of(constant(np.ones(256, "f")), (16, 16, 1, 1), (16, 1, 1, 1)), Window(), "float32")
layer.forward(s, *(Image(constant(a), 1, 1, 1, 16, 16) for a in (x, y)))
Program(s).run()
assert (y == 16).all() and "torch" not in sys.modules
print(len(emitted))
"""

    def compiled(self, folder):
        environment = os.environ | {"CONVOLVA_CACHE": str(folder)}
        return int(subprocess.check_output([sys.executable, "-c", self.SCRIPT], env=environment))

    def test_a_second_process_compiles_only_what_is_damaged(self, tmp_path):
        cold = self.compiled(tmp_path)
        assert cold > 2
        assert self.compiled(tmp_path) == 0
        victim = max((tmp_path / "code").iterdir(), key=lambda path: path.stat().st_size)
        victim.write_bytes(victim.read_bytes()[:-9])
        assert 0 < self.compiled(tmp_path) < cold

    def test_works_from_memory_where_nothing_can_be_written(self, tmp_path):
        (tmp_path / "file").touch()
        assert self.compiled(tmp_path / "file" / "cache") > 2

    def test_the_least_recently_used_go(self, tmp_path, monkeypatch):
        monkeypatch.setenv("CONVOLVA_CACHE", str(tmp_path))
        cache = Cache("test", limit=250)
        for age, key in enumerate("abc"):
            cache.put(key, bytes(100))
            os.utime(cache.path(key), (age, age))
        cache.get("a")
        cache.trim()
        assert [cache.get(key) for key in "abc"] == [bytes(100), None, bytes(100)]


def test_the_guard_pages_catch_a_stray_read():
    script = """
import guard_pages, pytest
from convolva.kernels.compiler.images import Image
from convolva.kernels.operations.pointwise import Formula, apply
from convolva.kernels.compiler.program import Program, Schedule
guard_pages.install(pytest.MonkeyPatch())
s, x = Schedule(), Image.new(1, 1, 1, 17)
apply(s, Formula(x), x.blank())
object.__setattr__(x.data.buffer, "nbytes", 64)
Program(s).run()
"""
    tests = Path(__file__).parents[1]
    done = subprocess.run([sys.executable, "-X", "faulthandler", "-c", script], cwd=tests, capture_output=True)
    assert done.returncode and re.search(rb"Segmentation fault|Bus error|access violation", done.stderr)
