"""Everything that some code can reach from a module, and a quick test that none of it has changed.

Objects are compared by identity, and tensors by their layout too. No version counter is trusted.
"""

from __future__ import annotations

import builtins
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from itertools import chain
from operator import is_
from types import BuiltinFunctionType, CodeType, FunctionType, GetSetDescriptorType, MethodDescriptorType, ModuleType
from typing import Any

from torch import Tensor, nn

from convolva.engine.deferred.memo import CONSTANTS
from convolva.graph.recorder import require
from convolva.graph.torch_internals import is_plain, layout_test

Codes = dict[CodeType, dict[str, Any]]  # each with its globals

_PACKAGES = "torch", "torchvision", "convolva", "math", "warnings"  # not `random`, `time` or NumPy
_CONTAINERS = tuple, list, set, dict, OrderedDict
_STATELESS = GetSetDescriptorType, MethodDescriptorType, property, staticmethod, classmethod
_HEAP_TYPE = 1 << 9  # among the flags of a class that can be patched


class Guards:
    """Raises `Unmatched` if the code names an object that could change unnoticed, such as an array."""

    def __init__(self, module: nn.Module, codes: Codes) -> None:
        self.codes = codes
        self.tensors: list[Tensor] = []
        self._names = {name for code in codes for name in (*code.co_names, *code.co_consts) if type(name) is str}
        self._seen: dict[int, Any] = {}
        self._containers: list[Any] = []
        self._entries: dict[Hashable, tuple[dict[str, Any], str]] = {}  # of namespaces too large to compare whole
        self._attributes: list[tuple[object, str]] = []
        self._follow(module)
        self._follow(nn.Parameter)  # for the methods of tensors
        for code, namespace in codes.items():
            self._follow_globals(code, namespace)
        filled = [each for each in self._containers if each]
        self._views = [*filled, *(each.values() for each in filled if isinstance(each, Mapping))]
        self._columns = [*zip(*self._entries.values(), strict=True)], [*zip(*self._attributes, strict=True)]
        self._lengths, self._objects = list(map(len, self._containers)), list(self._present_objects())
        self._has_same_layouts = layout_test(self.tensors)

    def hold(self) -> bool:
        try:
            return (
                list(map(len, self._containers)) == self._lengths
                and all(map(is_, self._present_objects(), self._objects))
                and self._has_same_layouts()
            )
        except RuntimeError:  # another thread has changed a dictionary meanwhile
            return False

    def _present_objects(self) -> Iterator[object]:
        entries, attributes = self._columns
        return chain(*self._views, map(dict.get, *entries), map(getattr, *attributes))

    def _follow(self, value: Any) -> None:
        kind = type(value)
        if kind in CONSTANTS or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if kind is Tensor or kind is nn.Parameter:
            require(is_plain(value) and not value.is_nested)
            self.tensors.append(value)
        elif kind in _CONTAINERS:
            if kind is not tuple:
                self._containers.append(value)
            for item in list(value.values() if isinstance(value, dict) else value):
                self._follow(item)
        elif isinstance(value, nn.Module):
            self._attributes += [(value, "__class__"), (value, "__dict__")]
            self._follow_members(value)
            self._follow(kind)
        elif isinstance(value, type):
            if value.__flags__ & _HEAP_TYPE:
                self._attributes.append((value, "__bases__"))
                self._follow_members(value)
                self._follow(value.__bases__)
        elif isinstance(value, FunctionType):
            if value.__code__ in self.codes:
                cells = value.__closure__ or ()
                self._attributes += [(value, "__code__"), (value, "__defaults__")]
                self._attributes += [(cell, "cell_contents") for cell in cells]
                for cell in cells:
                    self._follow(cell.cell_contents)
        elif kind is BuiltinFunctionType:  # not the method of a list, say, or of a random generator
            require(value.__module__ or value.__self__ is None)
        else:
            require(kind in _STATELESS)

    def _follow_members(self, owner: object) -> None:
        self._containers.append(members := vars(owner))
        for name, value in list(members.items()):
            # Special methods run without being named, and a child's name may be computed.
            if name in self._names or issubclass(type(value), FunctionType | nn.Module):
                self._follow(value)

    def _follow_globals(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """And whatever it might look up in the Python modules among them, as in `functional.conv2d`."""
        spaces = [namespace, vars(builtins)]
        for space in spaces:
            for name in (name for name in code.co_names if name in space or space is namespace):
                self._entries[id(space), name] = space, name
                if not isinstance(value := space.get(name), ModuleType):
                    self._follow(value)
                elif all(vars(value) is not known for known in spaces):
                    require(value.__name__.partition(".")[0] in _PACKAGES)
                    spaces.append(vars(value))
                    if type(value) is not ModuleType:  # it computes attributes, and a new entry would hide one
                        self._follow_new_entries(value)

    def _follow_new_entries(self, module: ModuleType) -> None:
        if id(module) not in self._seen:
            self._seen[id(module)] = module
            self._containers.append(vars(module))
