"""Notices changes to a module, cheaply enough to be asked at every call."""

from __future__ import annotations

from itertools import chain
from operator import attrgetter, is_
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from convolva.graph.trace import HOOKS, held_tensors
from convolva.kernels.emit import I32, I64, PTR, Emitter, Pointer, Value
from convolva.kernels.memory import constant, room
from convolva.kernels.program import Program, Schedule
from convolva.kernels.routine import routine

_SAMPLES = 5  # of each tensor


@routine
def hash_words(e: Emitter, *, addresses: Pointer, count: Value, out: Pointer) -> None:
    digest = e.variable(0)
    for i in e.range(count):
        digest.value = digest.value * 1_000_003 + Pointer(addresses.of(PTR)[i], I32)[0].to(I64)
    out.of(I64)[0] = digest.value


class Watch:
    """A snapshot of a module's structure, settings and tensors."""

    def __init__(self, module: nn.Module) -> None:
        self._modules = list(module.modules())
        self._tensors = list(held_tensors(module).values())
        self._tables: list[Any] = [
            table for owner in self._modules for table in (owner._parameters, owner._buffers) if table
        ]
        self._entries = list(chain.from_iterable(map(dict.values, self._tables)))
        self._states = [vars(owner) for owner in self._modules]
        self._states += [owner._modules for owner in self._modules if owner._modules]
        self._copies = [state.copy() for state in self._states]
        self._hooks = [getattr(owner, hooks) for owner in self._modules for hooks in HOOKS]
        self._hooked, self._handles = any(self._hooks), RemovableHandle.next_id
        self.on_cpu = all(x.device.type == "cpu" and type(x) in (Tensor, nn.Parameter) for x in self._tensors)
        self._addresses = list(map(Tensor.data_ptr, self._tensors)) if self.on_cpu else []
        self._versioned = [x for x in self._tensors if not x.is_inference()]
        self._storages = [x.untyped_storage() for x in self._tensors] if self.on_cpu else []  # keeps the samples valid
        self._sampler: Program | None = None
        self._values: object = None

    def modes(self) -> tuple[bool, ...]:
        return tuple(map(attrgetter("training"), self._modules))

    def same_structure(self) -> bool:
        """Whether everything but the tensors' values and the modules' modes is as it was."""
        entries = list(chain.from_iterable(map(dict.values, self._tables)))
        if len(entries) != len(self._entries) or not all(map(is_, entries, self._entries)):
            return False
        if self._hooked or self._handles != RemovableHandle.next_id:  # a hook may have come or gone
            if any(self._hooks) != self._hooked:
                return False
            self._handles = RemovableHandle.next_id
        if self.on_cpu and list(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            return False
        return self._same_states()

    def _same_states(self) -> bool:
        try:
            if self._states == self._copies:
                return True
            for state, copy in zip(self._states[: len(self._modules)], self._copies, strict=False):
                copy["training"] = state["training"]
            return self._states == self._copies
        except (RuntimeError, ValueError):  # an array was replaced, and arrays have no truth value
            return False

    def same_values(self) -> bool:
        """Whether the tensors are as they were when this was last asked.

        Versions miss writes through `.data` and by fused optimisers. Those change whole tensors, so a few samples of
        each show them.
        """
        digest = np.empty(1, np.int64)
        self._sampler = self._sampler or self._compile_sampler()
        self._sampler.run([digest])
        previous, self._values = self._values, (list(map(attrgetter("_version"), self._versioned)), digest.item())
        return previous == self._values

    def forget_values(self) -> None:
        self._values = None

    def _compile_sampler(self) -> Program:
        # An expanded tensor has more elements than memory.
        spans = [(x.data_ptr(), x.nbytes // 4) for x in self._tensors if x.nbytes >= 4 and 0 not in x.stride()]
        addresses = np.array(
            [start + 4 * (i * (size - 1) // (_SAMPLES - 1)) for start, size in spans for i in range(_SAMPLES)], np.int64
        )
        s, out = Schedule(threads=1), room(2)
        s.add(hash_words(), 1, addresses=constant(addresses), count=len(addresses), out=out)
        return Program(s, [out.buffer])
