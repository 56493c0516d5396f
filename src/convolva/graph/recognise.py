"""Records a call into PyTorch by its rule in `graph.rules`."""

from __future__ import annotations

from collections.abc import Sequence
from types import FunctionType
from typing import Any

from convolva.graph.patches import intact_test
from convolva.graph.recorder import Recorder, Unmatched, require
from convolva.graph.rules.table import MOVES_ONLY, RULES

__all__ = ["MOVES_ONLY", "has_rule", "recognise"]

_INTACT = {function: intact_test(function) for function in RULES if isinstance(function, FunctionType)}


def has_rule(function: Any) -> bool:
    """Not while anything that it calls in turn is patched, since no kernel would run the patch."""
    return function in RULES and (function not in _INTACT or _INTACT[function]())


def recognise(t: Recorder, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Record a call by its rule, and return what stands for its result. Without a rule that matches, raise."""
    require(has_rule(function))
    try:
        return RULES[function](t, *args, **kwargs)
    except (TypeError, AttributeError, IndexError, ZeroDivisionError) as error:  # arguments that the rule does not know
        raise Unmatched from error
