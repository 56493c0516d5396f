"""The microkernels of each instruction set. The cost rule chooses among them, and takes the first of equals."""

from __future__ import annotations

from convolva.host.precision import Precision
from convolva.kernels.compiler import jit
from convolva.kernels.compiler.isa import AVX2, AVX512, NEON, InstructionSet
from convolva.kernels.products.microkernels.base import Microkernel
from convolva.kernels.products.microkernels.float32 import Float32
from convolva.kernels.products.microkernels.inner_product import InnerProductInt16
from convolva.kernels.products.microkernels.int16 import ScaledInt16

MICROKERNELS: tuple[Microkernel, ...] = (
    Float32(AVX512, rows=6, vectors=4, rate=1),
    ScaledInt16(AVX512, rows=6, vectors=4, rate=2, packing_cost=4),
    InnerProductInt16(AVX512, rows=7, vectors=3, rate=2.5, packing_cost=6, processor="znver5"),
    InnerProductInt16(AVX512, rows=7, vectors=2, rate=2.4, packing_cost=6, processor="znver5"),
    Float32(AVX2, rows=6, vectors=2, rate=1),
    ScaledInt16(AVX2, rows=6, vectors=2, rate=2, packing_cost=4),
    Float32(NEON, rows=6, vectors=4, rate=1),
)


def microkernels(isa: InstructionSet, precision: Precision) -> list[Microkernel]:
    """Those that are precise enough, and that suit this processor."""
    _, processor, _ = jit.processor(isa)
    suited = (micro for micro in MICROKERNELS if micro.isa is isa and micro.processor in ("", processor))
    return [micro for micro in suited if micro.precision in ("float32", precision)]


def panel(isa: InstructionSet) -> int:
    """The channels that a thread takes at a time in a product, for the kernels between two products to keep to."""
    return microkernels(isa, "float32")[0].panel
