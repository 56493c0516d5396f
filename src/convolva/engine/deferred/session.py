"""Hears every call into PyTorch that a `forward` makes, and keeps its meaning while deferring what it can."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from convolva.engine.deferred.memo import Memo
from convolva.engine.deferred.pending import Pending
from convolva.engine.deferred.placeholder import Placeholder
from convolva.engine.native_call import Context
from convolva.graph import torch_internals
from convolva.graph.calls import QUERIES, name_of
from convolva.graph.dropout import DROPOUTS, as_product
from convolva.graph.patches import unpatched
from convolva.graph.recognise import MOVES_ONLY, has_rule
from convolva.graph.recorder import Unmatched
from convolva.graph.torch_internals import DispatchHook, ThreadState, no_function_modes, no_subclass_functions

# Told of each call that PyTorch makes in the kernels' stead, with its arguments.
Observer = Callable[[Any, Sequence[Any]], None]

# Those that write nothing and cost next to nothing.
_VIEWS = {function for function in MOVES_ONLY if function.__name__ not in ("dropout", "dropout2d")}


class Session(TorchFunctionMode):
    """One call of a module, on one thread.

    Python's calls arrive at the function mode. Those of scripted or compiled code do not, so a hook in the
    dispatcher listens too.
    """

    def __init__(self, memo: Memo, context: Context, observer: Observer | None = None) -> None:
        super().__init__()
        self._memo, self._context, self._observer = memo, context, observer
        self._pending: Pending | None = None
        self._started = 0  # how many there have been
        self._hook = DispatchHook(self._dispatch)
        # Checkpointing inside the module runs a part of it again later, on PyTorch, which has to save the same tensors.
        self._outer_hooks = ThreadState(*ThreadState.now()).saved_tensor_hooks
        self._passing: Any = None  # the function of a call that does not concern what is pending

    def __enter__(self) -> None:
        self._hook.__enter__()
        super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._hook.__exit__(*exception)
        torch_internals.explain(exception[1])
        self.flush()

    @contextmanager
    def switched(self, memo: Memo, context: Context) -> Iterator[None]:
        """To an accelerated module inside this one, which has a precision of its own."""
        self.flush()
        outer, (self._memo, self._context) = (self._memo, self._context), (memo, context)
        try:
            yield
        finally:
            self._memo, self._context = outer
            self.flush()

    def uninterrupted(self) -> Pending | None:
        """All the calls that have been deferred, unless there has been a flush."""
        return self._pending if self._started == 1 and self._pending and not self._pending.done else None

    def flush(self, unseen: bool = False) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.flush(unseen)

    @torch_internals.never_compiled
    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        torch_internals.leave_compiled_code()
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        function = unpatched(function)
        on_placeholder = bool(args) and type(args[0]) is Placeholder
        if has_rule(function):
            if on_placeholder and function in DROPOUTS:
                function, args, kwargs = self._hook.unheard(as_product, (function, *args), kwargs)
            if on_placeholder or function not in MOVES_ONLY:
                try:
                    return self._record(function, args, kwargs)
                except Unmatched:
                    pass
        elif function in QUERIES:
            if not on_placeholder:
                return function(*args, **kwargs)
            with no_subclass_functions():
                return function(*args, **kwargs)
        elif on_placeholder and function is torch.Tensor.new_empty:  # it reads no values: timm's DropPath begins so
            with no_subclass_functions():
                return self._hook.unheard(function, args, kwargs)
        if self._pending and self._has_to_wait(self._pending, function, args, kwargs):
            self.flush()
        if self._observer and (on_placeholder or function not in _VIEWS):
            self._observer(function, (args, kwargs))
        if not self._pending:
            return self._hook.unheard(function, args, kwargs)
        self._passing = function
        try:
            return function(*args, **kwargs)
        finally:
            self._passing = None

    def _record(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        state, pending = ThreadState.now(1), self._pending
        if pending:
            if state == pending.thread_state:
                try:
                    return pending.record(function, args, kwargs)
                except Unmatched:
                    if not pending.done and not pending.concerns((args, kwargs)):
                        raise
            self.flush()
            if function in MOVES_ONLY:
                raise Unmatched
        thread_state = ThreadState(*ThreadState.now(1))
        if thread_state.transformed or thread_state.saved_tensor_hooks != self._outer_hooks:
            raise Unmatched
        pending = Pending(self._memo, self._context, thread_state)
        result = pending.record(function, args, kwargs)
        self._started += 1
        if not pending.done:
            self._pending = pending
        return result

    def _has_to_wait(self, pending: Pending, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if (
            torch.is_grad_enabled() != pending.thread_state.grad
            or name_of(function) == torch_internals.SET_GRAD_ENABLED
        ):
            return True
        return pending.concerns((args, kwargs), only_reads=function in _VIEWS)

    def _dispatch(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with no_function_modes():
            pending = self._pending
            if (
                pending
                and not pending.done
                and (self._passing is None or pending.concerns((args, kwargs), self._passing in _VIEWS))
            ):
                self.flush(unseen=True)
                if self._observer:
                    self._observer(operator, (args, kwargs))
            return operator(*args, **kwargs)
