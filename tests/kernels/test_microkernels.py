"""The routines around a microkernel ask its record, and assume nothing about which one it is."""

import subprocess
import sys

import pytest
import torch
from kernel_checks import check_inference, check_training, force_method
from torch import nn

from convolva.kernels.compiler import isa
from convolva.kernels.compiler.dtypes import F16, F32
from convolva.kernels.compiler.images import Image, Window
from convolva.kernels.compiler.isa import INSTRUCTION_SETS
from convolva.kernels.compiler.memory import new_buffer
from convolva.kernels.compiler.program import Schedule
from convolva.kernels.operations import convolution
from convolva.kernels.products.microkernels import microkernels
from convolva.kernels.products.microkernels.base import Microkernel
from convolva.kernels.products.microkernels.float32 import Float32
from convolva.kernels.products.microkernels.inner_product import InnerProductInt16
from convolva.kernels.products.microkernels.int16 import ScaledInt16
from convolva.kernels.products.toom_cook import Tiling
from convolva.kernels.products.weights import Filters


class Float16(Microkernel):
    """Unlike either real one: two terms to a word, but no scales and no balance, and short blocks."""

    operand, accumulator, precision, block = F16, F32, "fast", 256

    def reads(self, dtype):
        return False  # an odd row would end in half a word

    def pack_rows(self, e, known, source, count, terms, balance, target):
        for i in e.range(count):
            target.row(i)[self.depth(terms) - 1] = 0.0
            for k in e.strips(terms):
                target.row(i).of(F16).floats[k] = source.row(i)[k]

    def pack_columns(self, e, width, source, terms, columns, target):
        interleaved = [lane + second for lane in range(e.lanes) for second in (0, e.lanes)]
        for ks in e.unrolled(terms, 2, 1):
            for strip in width.strips(e, columns):
                even, odd, *_ = *(source.row(k)[strip] for k in ks), e.zeros()
                target.row(ks[0] // 2)[e.strip(strip.start)] = even.shuffle(interleaved, odd).to(F16).view(F32)

    def multiply_add(self, total, a, b):
        products, lanes = a.view(F16).to(F32) * b.view(F16).to(F32), 2 * total.type.lanes
        return total + products.shuffle(range(0, lanes, 2)) + products.shuffle(range(1, lanes, 2))

    def finish(self, total, row_scale, column_scale):
        return total


@pytest.mark.parametrize(
    ("arithmetic", "rows", "vectors"),
    [(Float32, 4, 3), (ScaledInt16, 9, 1), (InnerProductInt16, 7, 3), (Float16, 5, 2)],
    ids=str,
)
@pytest.mark.parametrize(
    ("kernel", "stride", "tiling"),
    [(1, 1, None), (3, 2, None), (3, 1, Tiling(2, 3))],
    ids=["1x1", "im2col", "winograd"],
)
def test_another_tile_or_arithmetic_is_only_a_record(
    guarded, each_isa, monkeypatch, tmp_path, arithmetic, rows, vectors, kernel, stride, tiling
):
    monkeypatch.setenv("CONVOLVA_CACHE", str(tmp_path))  # a symbol does not follow edits to this file
    force_method(monkeypatch, lambda target: arithmetic(target, rows, vectors, rate=1), tiling)
    torch.manual_seed(0)
    layer, x = nn.Conv2d(267, 107, kernel, stride, kernel // 2), torch.randn(2, 267, 9, 11)
    check_inference(layer, x, precision=arithmetic.precision)
    check_training(layer, x, arithmetic.precision)


@pytest.mark.parametrize("inputs", [1, 4, 6, 11, 96, 301, 1029])
@pytest.mark.parametrize("scale", [1, 1e-20, 1e20])
def test_the_inner_product_leaves_room_to_add_two_elements(guarded, each_isa, monkeypatch, inputs, scale):
    """Each row and each column has nearly all of its norm in one element, and those of a pair meet."""
    force_method(monkeypatch, lambda target: InnerProductInt16(target, 7, 3, rate=1))
    torch.manual_seed(0)
    layer, x = nn.Linear(inputs, 53, bias=False), torch.randn(31, inputs) / 100
    layer.weight.data /= 100
    layer.weight.data[range(53), torch.arange(53) % 4 % inputs] = 1
    x[range(31), torch.arange(31) % 4 % inputs] = 1
    check_inference(layer, x * scale, precision="fast")
    check_training(layer, x * scale, "fast")


@pytest.mark.parametrize(("rate", "chosen"), [(2, ScaledInt16), (1, Float32)])
def test_the_cost_rule_follows_the_rate(monkeypatch, rate, chosen):
    records = [Float32(isa.AVX2, 6, 2, rate=1), ScaledInt16(isa.AVX2, 6, 2, rate, packing_cost=4)]
    monkeypatch.setattr(convolution, "microkernels", lambda *_: records)
    filters = Filters.of(new_buffer(256 * 256), (256, 256, 1, 1), (256, 1, 1, 1))
    method = convolution.choose(Schedule(isa.AVX2), Image.new(1, 56, 56, 256), filters, Window(), "fast", False)
    assert type(method.micro) is chosen


@pytest.mark.parametrize("target", INSTRUCTION_SETS.values(), ids=INSTRUCTION_SETS)
def test_every_instruction_set_has_float32_and_its_tiles_fit_its_registers(target):
    assert {micro.operand for micro in microkernels(target, "float32")} == {F32}
    for micro in microkernels(target, "fast"):
        assert micro.rows * micro.vectors + micro.vectors + 1 <= target.registers


def test_symbols_are_the_same_in_every_process():
    script = """
from convolva.kernels.compiler.routine import symbol
from convolva.kernels.products.matmul import PanelWidth, multiply_panel
from convolva.kernels.products.microkernels import MICROKERNELS
for micro in MICROKERNELS:
    print(symbol(multiply_panel(micro, PanelWidth(1), None), micro.isa))
"""
    first, second = (subprocess.check_output([sys.executable, "-c", script]).split() for _ in range(2))
    assert first == second
    assert len(set(first)) == len(first) > 1
