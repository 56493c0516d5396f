"""What inference derives from a network's weights once: packed filters and folded norms."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np

from convolva.host.cache import Cache
from convolva.kernels.compiler.isa import InstructionSet
from convolva.kernels.compiler.memory import Address, Buffer, address_of, allocate, new_buffer
from convolva.kernels.compiler.program import Program, Schedule
from convolva.kernels.operations.array_cache import ArrayCache

PACKED = ArrayCache(Cache("packed", limit=2 << 30))

# Schedules the steps that write something derived from weights at an address.
Derivation = Callable[[Schedule, Address], None]

# Given the key of such a thing, its size in float32s and its derivation, returns where a schedule will find it.
CacheGetter = Callable[[Schedule, Hashable, int, Derivation], Address]


def uncached(s: Schedule, key: Hashable, size: int, derive: Derivation) -> Address:
    """The getter that derives it again at every run, just before its use."""
    derive(s, address := new_buffer(size))
    return address


@dataclass(frozen=True, eq=False)
class _Item:
    key: Hashable  # how it is derived
    weights: tuple[int, ...]  # which ones from, by position
    address: Address
    derive: Derivation


class Derivations:
    """The items that one program wants derived from `weights`. They are passed to it at each run, like those."""

    def __init__(self, isa: InstructionSet, weights: Sequence[Buffer]) -> None:
        self._isa, self._weights = isa, weights
        self._items: dict[Hashable, _Item] = {}
        self._last: tuple[Sequence[_Item], Program] | None = None  # the same weights tend to change again

    @property
    def items(self) -> list[_Item]:
        return list(self._items.values())

    def getter(self, layer: Hashable, weights: tuple[int, ...]) -> CacheGetter:
        """For a layer whose operations and strides `layer` names."""

        def get(s: Schedule, key: Hashable, size: int, derive: Derivation) -> Address:
            item = _Item((layer, key, self._isa), weights, new_buffer(size), derive)
            return self._items.setdefault((item.key, weights), item).address

        return get

    def derive(self, items: Sequence[_Item], addresses: Sequence[int]) -> None:
        """`addresses` are those of the weights, and then of all the items."""
        if self._last is None or self._last[0] != items:
            s = Schedule(self._isa)
            for item in items:
                item.derive(s, item.address)
            self._last = items, Program(s, [*self._weights, *(item.address.buffer for item in self.items)])
        self._last[1].run_at(addresses)


@dataclass(frozen=True)
class Derived:
    """A program's items, for one state of its weights."""

    arrays: Sequence[np.ndarray]
    addresses: Sequence[int]


class WeightCache:
    """Shares items among programs, such as those for other input sizes, for as long as a `Derived` holds them."""

    def __init__(self, fingerprint: bytes | None = None) -> None:
        """With a `fingerprint` of the weights and of the code, items are also kept on disk, for other processes."""
        self._fingerprint, self._arrays = fingerprint, WeakValueDictionary[Hashable, np.ndarray]()

    def derive(self, wanted: Derivations, names: Sequence[Hashable], addresses: Sequence[int]) -> Derived:
        """`names` stand for the content of the weights at these addresses. Only what is new is derived."""
        keys: list[Hashable] = [(item.key, *(names[position] for position in item.weights)) for item in wanted.items]
        found = {key: array for key in keys if (array := self._arrays.get(key)) is not None}
        missing = {key: item for key, item in zip(keys, wanted.items, strict=True) if key not in found}
        file = repr((self._fingerprint, *missing)) if self._fingerprint and missing else None
        stored = PACKED.get(file) if file else None
        new = stored.arrays if stored else [allocate(item.address.buffer.nbytes) for item in missing.values()]
        found.update(zip(missing, new, strict=True))
        derived = Derived([found[key] for key in keys], [address_of(found[key]) for key in keys])
        if missing and not stored:
            wanted.derive(list(missing.values()), [*addresses, *derived.addresses])
            if file:
                PACKED.put(file, new)
        self._arrays.update(found)
        return derived
