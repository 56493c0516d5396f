"""Tells PyTorch's own functions from what has been put in their place, before this was imported or after."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from functools import cache
from operator import is_
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from convolva.graph.torch_internals import BUILTIN_MODULES, DISPATCHERS, TENSOR_BASE, TENSOR_MODULE

_BUILTIN = BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
_FUNCTIONAL = vars(functional)
_AT_IMPORT: dict[Any, dict[str, Any]] = {owner: dict(vars(owner)) for owner in (torch, functional, Tensor)}


def _is_own(function: Any) -> bool:
    """`functools.wraps` copies a function's `__module__`, but not its globals."""
    if type(function) is not FunctionType:
        return isinstance(function, _BUILTIN)
    home = function.__globals__.get("__name__", "")
    return home.partition(".")[0] == "torch" and (home == function.__module__ or function in DISPATCHERS)


def _belongs(function: Any, name: str) -> bool:
    return _is_own(function) and function.__name__.lstrip("_") == name.lstrip("_")


def _candidates(owner: Any, name: str) -> Iterator[Any]:
    if name in _AT_IMPORT[owner]:
        yield _AT_IMPORT[owner][name]
        # It had been replaced by then. If anything can still call it, the garbage collector knows of it.
        if owner is not torch:
            home = _FUNCTIONAL if owner is functional else vars(TENSOR_MODULE)
            yield from (each for each in (*DISPATCHERS, *gc.get_referrers(home)) if _is_named(each, owner, name))
    if owner is Tensor:
        yield getattr(TENSOR_BASE, name, None)


def _is_named(function: Any, owner: Any, name: str) -> bool:
    if type(function) is not FunctionType:
        return False
    if owner is Tensor:
        return function.__qualname__ == f"Tensor.{name}"
    return function.__module__ == functional.__name__ and function.__name__ == name


@cache
def original(owner: Any, name: str) -> Any:
    """PyTorch's own function of this name in `torch`, `functional` or `Tensor`, or None."""
    return next((each for each in _candidates(owner, name) if _belongs(each, name)), None)


def unpatched(function: Any) -> Any:
    """PyTorch names a call by what now stands in the function's place. A patch there must not run a second time.

    Only a mode's handler may call this, since `handle_torch_function` and its caller are looked for on the stack.
    """
    caller = (frame := sys._getframe(1).f_back) and frame.f_back
    if caller and caller.f_globals is _FUNCTIONAL:
        name = caller.f_code.co_name.lstrip("_")
        if _FUNCTIONAL.get(name) is function:
            return original(functional, name) or function
    if not _is_own(function):
        for name, present in list(vars(Tensor).items()):
            if present is function:
                return original(Tensor, name) or function
    return function


def intact_test(function: FunctionType) -> Callable[[], bool]:
    """Whether all that one of PyTorch's functions calls in turn is PyTorch's own, as `torch.batch_norm` may not be."""
    used = (DISPATCHERS[function]["if_false"] if function in DISPATCHERS else function).__code__.co_names
    entries = [
        (space, name)
        for module in (torch, functional, *BUILTIN_MODULES)
        for name in used
        if callable((space := vars(module)).get(name)) or (module in BUILTIN_MODULES and hasattr(module, name))
    ]
    spaces, names = [space for space, _ in entries], [name for _, name in entries]
    own = [
        value if value is None or isinstance(value, type) or _belongs(value, name) else object()
        for name, value in zip(names, map(dict.get, spaces, names), strict=True)
    ]
    return lambda: all(map(is_, map(dict.get, spaces, names), own))
