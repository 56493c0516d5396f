"""The sequences of calls that a module has made, as a tree.

A call is known by its function, its constants, and for each tensor either which earlier one it is or, for a new one,
its shape, strides and `requires_grad`. Nothing about the module is assumed: what it does differently takes another
branch, and its tensors are looked at afresh in each call.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

from convolva.engine.execution import Execution
from convolva.graph.calls import substituted
from convolva.graph.nodes import Node, Use

_MOST_STATES = 10_000
_MOST_PROGRAMS = 1000
_MOST_REFUSALS = 256  # remembered in one state
_MOST_FLOATS = 8  # different constants of one function

CONSTANTS = frozenset({int, float, bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format})

# A call returns a new tensor, views of its first operand, that operand itself, or that operand overwritten.
Returns = Literal["new", "views", "same", "overwritten"]


@dataclass(frozen=True, eq=False)
class Handle:
    """The `index`th placeholder since the last flush, or the `index`th source: a tensor that has its values."""

    index: int
    is_source: bool


@cache
def handle(index: int, is_source: bool) -> Handle:
    return Handle(index, is_source)


@dataclass(frozen=True)
class Slot:
    """What a placeholder stands for."""

    use: Use
    root: Handle | None = None  # if it is a view


@dataclass(frozen=True, eq=False)
class Transition:
    """One recorded call. Its arguments have a `Handle` for each tensor."""

    function: Any
    arguments: tuple[Any, Any]  # and keywords
    operands: tuple[Handle, ...]  # each once, in order
    results: tuple[Handle, ...]
    returns: Returns
    template: Tensor | None  # of a new one
    differentiable: bool
    written: tuple[Handle, ...]  # the sources that it updates
    strided: tuple[Handle, ...]  # those that the kernels need a dense copy of
    state: State

    def repeat(self, operands: Sequence[Tensor], in_place: bool = False) -> Any:
        """Have PyTorch make the call. Unless `in_place`, it leaves the first operand as it is."""
        given = dict(zip(self.operands, operands, strict=True))
        if self.returns == "overwritten" and not in_place:
            given[self.operands[0]] = operands[0].clone()
        args, kwargs = substituted(self.arguments, Handle, given.__getitem__)
        return self.function(*args, **kwargs)


@dataclass(eq=False)
class State:
    """The graph after some calls."""

    nodes: tuple[Node, ...] = ()
    slots: tuple[Slot, ...] = ()
    sources: Mapping[Handle, int] = field(default_factory=dict)  # the node of each
    following: dict[Hashable, Transition | None] = field(default_factory=dict)  # None for a call that is PyTorch's
    executions: dict[tuple[Handle, ...], Execution] = field(default_factory=dict)  # by the placeholders still in use
    flushes: bool = False  # at once, because what came next has needed the result without asking


class Memo:
    """For one shape of a module's input. It starts again once it has grown too large."""

    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self._roots: dict[Hashable, State] = defaultdict(State)
        self._floats: dict[Any, set[float]] = defaultdict(set)
        self._states = self._programs = 0
        self.probes: dict[Hashable, Any] = {}  # what PyTorch has answered to each kind of call

    def root(self, circumstances: Hashable) -> State:
        if self._states > _MOST_STATES or self._programs > _MOST_PROGRAMS:
            self._clear()
        return self._roots[circumstances]

    def add_transition(self, state: State, key: Hashable, transition: Transition | None) -> None:
        if transition:
            self._states += 1
        elif len(state.following) > _MOST_REFUSALS:
            state.following = {key: known for key, known in list(state.following.items()) if known}
        state.following[key] = transition

    def add_execution(self, state: State, outputs: tuple[Handle, ...], execution: Execution) -> Execution:
        self._programs += 1
        return state.executions.setdefault(outputs, execution)

    def admits(self, function: Any, floats: set[float]) -> bool:
        """Not constants that keep changing, such as a cumulative average's momentum: each would be compiled anew."""
        if len(known := self._floats[function] | floats) > _MOST_FLOATS:
            return False
        self._floats[function] = known
        return True
