"""The rule for each of PyTorch's functions, and the readers of arguments that rules share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from convolva.graph.patches import original
from convolva.graph.recorder import Recorder, Unmatched, require
from convolva.kernels.compiler.images import Pair

Rule = Callable[..., Tensor]
RULES: dict[Any, Rule] = {}
MOVES_ONLY: set[Any] = set()  # the functions that compute nothing, and are worth recording only between kernels


def rule(
    names: str, in_place: str = "", moves_only: bool = False, owners: Sequence[Any] = (torch, functional, Tensor)
) -> Callable[[Rule], Rule]:
    """For every function and method of these names."""

    def functions(names: str) -> list[Any]:
        return [function for name in names.split() for owner in owners if (function := original(owner, name))]

    def register(function: Rule) -> Rule:
        def overwriting(t: Recorder, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return t.overwrite(x, function(t, x, *args, **kwargs))

        RULES.update(dict.fromkeys(functions(names), function) | dict.fromkeys(functions(in_place), overwriting))
        MOVES_ONLY.update(functions(names) if moves_only else ())
        return function

    return register


def number(value: object) -> float:
    if not isinstance(value, int | float):
        raise Unmatched
    return float(value)


def pair(value: int | Sequence[int]) -> Pair:
    values = [value] if isinstance(value, int) else list(value)
    require(len(values) in (1, 2) and all(isinstance(v, int) for v in values))
    return values[0], values[-1]
