"""The instruction sets that kernels are generated for. Each one is a row of data."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from convolva.errors import InputError
from convolva.kernels.compiler.dtypes import F32, DType
from convolva.kernels.compiler.rounding import round_up


class Unavailable(RuntimeError):
    """Generated code cannot run on this machine, so the work is PyTorch's."""


@dataclass(frozen=True)
class Costs:
    """What the cost rule charges, in the multiply-adds of float32 lanes that a core could have done instead."""

    im2col: float = 2  # one value of a patch
    transform: float = 8  # one value of one of Winograd's planes, in or out
    read_weight: float = 22  # one word that is not in the core's own cache
    pack_weight: float = 100  # one word, when training


@dataclass(frozen=True, eq=False)
class InstructionSet:
    """Its microkernels are listed in `products.microkernels`."""

    name: str
    architecture: str
    baseline: str  # the oldest processor that has it, by its name in LLVM
    features: tuple[str, ...]
    lanes: int  # float32 values in a register
    registers: int
    l1_bytes: int = 16 << 10  # what can be counted on to stay in a core's first-level cache
    l2_bytes: int = 512 << 10  # and in its second
    costs: Costs = Costs()
    stores_halves: bool = False  # whether `fast` may keep images in float16: the tests of its range are written for x86

    def lanes_of(self, dtype: DType) -> int:
        return self.lanes * F32.bits // dtype.bits

    def padded(self, count: int) -> int:
        """`count` rounded up to whole registers."""
        return round_up(count, self.lanes)

    def ragged(self, count: int) -> bool:
        """Whether `count` values end in the middle of a register."""
        return count % self.lanes != 0


AVX512 = InstructionSet(
    "avx512", "x86_64", "skylake-avx512", ("avx512bw", "avx512dq", "avx512vl"), 16, 32, stores_halves=True
)
AVX2 = InstructionSet("avx2", "x86_64", "haswell", ("avx2", "fma", "f16c"), 8, 16, stores_halves=True)
NEON = InstructionSet("neon", "aarch64", "generic", (), 4, 32)

INSTRUCTION_SETS = {isa.name: isa for isa in (AVX512, AVX2, NEON)}  # best first


@cache
def host_features() -> dict[str, bool]:
    """What this processor can do, by LLVM's names."""
    try:
        return dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot ask every operating system on Arm, where NEON is a given
        return {}


@cache
def supported() -> tuple[InstructionSet, ...]:
    """The instruction sets that this processor runs, best first."""
    architecture = llvm.get_process_triple().split("-")[0].replace("arm64", "aarch64")
    return tuple(
        isa
        for isa in INSTRUCTION_SETS.values()
        if isa.architecture == architecture and all(host_features().get(name) for name in isa.features)
    )


def current() -> InstructionSet:
    """The best instruction set here, unless `CONVOLVA_ISA` names another."""
    choices = {isa.name: isa for isa in supported()}
    if not choices:
        raise Unavailable("this processor has neither AVX2 nor NEON")
    name = os.environ.get("CONVOLVA_ISA", "").lower() or next(iter(choices))
    if name not in choices:
        raise InputError(f"CONVOLVA_ISA is {name!r}, which this processor does not run. Use {' or '.join(choices)}.")
    return choices[name]
