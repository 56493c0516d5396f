"""Calls into PyTorch, as a function mode sees them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

_SIZE_QUERIES = "shape size numel nelement __len__ stride is_contiguous"
_OTHER_QUERIES = (
    "dim ndim ndimension dtype element_size is_floating_point is_complex requires_grad device get_device "
    "layout is_cpu is_cuda is_mps is_sparse is_nested is_quantized is_mkldnn"
)


def _queries(names: str) -> frozenset[Any]:
    found = [getattr(owner, name) for name in names.split() for owner in (Tensor, torch) if hasattr(owner, name)]
    return frozenset(each if callable(each) else each.__get__ for each in found)


# What can be answered without a tensor's values, and changes nothing.
SIZE_QUERIES = _queries(_SIZE_QUERIES)
QUERIES = SIZE_QUERIES | _queries(_OTHER_QUERIES)


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", None) or getattr(function, "name", str(function))
    return function.__self__.__name__ if name in ("__get__", "__set__") else name


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    """Among these arguments, and in the lists, tuples, dictionaries and slices among them."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)
        elif isinstance(value, dict):
            yield from tensors_in(value.values())
        elif isinstance(value, slice):
            yield from tensors_in((value.start, value.stop, value.step))


def substituted(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """An argument, with everything of this `kind` in it replaced."""
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        items = [substituted(item, kind, replace) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {name: substituted(item, kind, replace) for name, item in value.items()}
    if isinstance(value, slice):
        return slice(*substituted((value.start, value.stop, value.step), kind, replace))
    return value


class Caller:
    """Gives the path of the innermost module, of those in `root`, whose method is running."""

    def __init__(self, root: nn.Module) -> None:
        self._paths = {id(owner): path for path, owner in root.named_modules()}

    def __call__(self) -> str:
        frame: FrameType | None = sys._getframe()
        while frame := frame and frame.f_back:
            if frame.f_code.co_varnames[:1] == ("self",) and id(frame.f_locals.get("self")) in self._paths:
                return self._paths[id(frame.f_locals["self"])]
        return ""
