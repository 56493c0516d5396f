"""Calls a function with its operations deferred to the kernels, and keeps what that has compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from convolva.engine.deferred.memo import Memo
from convolva.engine.deferred.session import Observer, Session
from convolva.engine.deferred.shortcuts import Shortcuts
from convolva.engine.lru_cache import LruCache
from convolva.engine.native_call import Context
from convolva.graph import torch_internals
from convolva.graph.calls import tensors_in
from convolva.host.precision import Precision
from convolva.kernels.compiler.isa import Unavailable
from convolva.kernels.compiler.program import Program, Schedule

_KEPT_SHAPES = 32


@cache
def kernels_can_run() -> bool:
    try:
        Program(Schedule()).run()
    except Unavailable:
        return False
    return True


def obstacle(arguments: Sequence[Any]) -> str | None:
    """Why a call on these is wholly PyTorch's, if it is."""
    modes = torch_internals.function_modes()
    own = [mode for mode in modes if isinstance(mode, Session)]
    if len(own) < len(modes) or (
        not own and torch_internals.ThreadState(*torch_internals.ThreadState.now()).transformed
    ):
        return "autocast is on, or PyTorch is tracing or transforming it"
    if not all(x.is_cpu for x in tensors_in(arguments)):
        return "its input is not on the CPU"
    return None if kernels_can_run() else "generated code cannot run on this machine"


class Runner:
    def __init__(self, precision: Precision) -> None:
        self._context, self._memos = Context(precision), LruCache[Memo](_KEPT_SHAPES)
        self._shortcuts = Shortcuts()

    def __call__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        observer: Observer | None = None,
    ) -> Any:
        if torch.compiler.is_compiling() or obstacle((args, kwargs)):
            return function(*args, **kwargs)
        shapes = tuple(x.shape for x in tensors_in((args, kwargs)) if not x.is_nested)
        memo = self._memos.get(shapes, Memo)
        self._context.weights.calls += 1
        outer = torch_internals.function_modes()
        if isinstance(function, nn.Module) and len(args) == 1 and not (kwargs or outer or observer):
            return self._shortcuts.call(function, args[0], partial(Session, memo, self._context))
        with outer[-1].switched(memo, self._context) if outer else Session(memo, self._context, observer):
            return function(*args, **kwargs)
