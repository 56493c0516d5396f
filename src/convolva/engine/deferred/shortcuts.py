"""A call that goes straight to its program, without the module's Python.

That is for a call in which only PyTorch's code or ours has run, and has done nothing but defer operations. Such code
does the same again for as long as its `Guards` hold.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.overrides import handle_torch_function

from convolva.engine.deferred.guards import Codes, Guards
from convolva.engine.deferred.memo import Handle
from convolva.engine.deferred.pending import Pending
from convolva.engine.deferred.placeholder import fill
from convolva.engine.deferred.session import Observer, Session
from convolva.graph.recorder import Unmatched, require
from convolva.graph.torch_internals import LAYER_MODULES, ThreadState, is_plain, no_function_modes, without_memory

_TRUSTED: tuple[str, ...] = *LAYER_MODULES, "torchvision.models.", "torchvision.ops.", "convolva.nets."
_TRUSTED += "torch.jit._trace.is_tracing", "torchvision.utils._log_api_usage_once"  # as each of its operations begins
_HANDLERS = handle_torch_function.__code__, Session.__torch_function__.__code__
_PERIOD = 32  # watching is slow, so of this many calls that have no shortcut, only three are watched
_KEPT_KINDS = 32  # of input and mode

NewSession = Callable[[Observer | None], Session]


class _Watch:
    """Notes the Python that runs, outside the session's handler. Anything that rules out a shortcut ends it."""

    def __init__(self) -> None:
        self.codes: Codes = {}
        self._handler: FrameType | None = None

    def run(self, module: nn.Module, x: Tensor) -> Any:
        sys.setprofile(self._event)
        try:
            return module(x)
        finally:
            if sys.getprofile() == self._event:
                sys.setprofile(None)

    def give_up(self, *_: object) -> None:
        if sys.getprofile() == self._event:
            sys.setprofile(None)
        self.codes, self._handler = {}, None

    def _event(self, frame: FrameType, event: str, _: object) -> None:
        if self._handler:
            if event == "return" and frame is self._handler:
                self._handler = None
        elif event == "call" and (code := frame.f_code) not in self.codes:
            names = frame.f_globals
            if code in _HANDLERS:
                self._handler = frame
            elif code.co_filename == names.get("__file__") and f"{names['__name__']}.{code.co_name}".startswith(
                _TRUSTED
            ):
                self.codes[code] = names
            else:
                self.give_up()


@dataclass(frozen=True)
class _Shortcut:
    guards: Guards
    program: Callable[[Sequence[Tensor]], Sequence[Tensor]]
    sources: Sequence[Tensor | None]  # None for the input
    template: Tensor  # of the result

    def __call__(self, x: Tensor) -> Tensor:
        with no_function_modes():
            values = self.program([x if source is None else source for source in self.sources])
            fill([result := self.template.data], values, [], attach=True)
        return result


def _shortcut(guards: Guards, pending: Pending, x: Tensor, output: Handle, result: Tensor) -> _Shortcut:
    held = set(map(id, guards.tensors))
    require(id(x) not in held and all(source is x or id(source) in held for source in pending.sources))
    require(not any(call.written or call.strided for call in pending.calls))
    sources = [None if source is x else source for source in pending.sources]
    return _Shortcut(guards, pending.program((output,)), sources, without_memory(result.shape, result.stride()))


def _kind_of_call(module: nn.Module, x: Any) -> Hashable:
    """None for one that can have no shortcut."""
    state = ThreadState(*ThreadState.now())
    if type(x) is not Tensor or not is_plain(x) or x.is_nested or vars(x) or state.saved_tensor_hooks:
        return None
    return id(module), state, x.dtype, x.shape, x.stride(), x.requires_grad


@dataclass
class _History:
    """Of one kind of call."""

    shortcut: _Shortcut | None = None
    misses: int = 0
    codes: Codes = field(default_factory=dict)  # that ran when it was last watched


class Shortcuts:
    def __init__(self) -> None:
        self._histories: dict[Hashable, _History] = {}

    def call(self, module: nn.Module, x: Any, new_session: NewSession) -> Any:
        kind = _kind_of_call(module, x)
        if history := self._histories.get(kind):
            if shortcut := history.shortcut:
                if shortcut.guards.hold():
                    return shortcut(x)
                for each in list(self._histories.values()):  # the others too would keep alive what has been replaced
                    each.shortcut = None
            history.misses += 1
            if history.misses % _PERIOD < 3 and sys.getprofile() is None:
                return _watched(history, module, x, new_session)
        elif kind:  # a first call has much to do already
            self._histories = dict([*self._histories.items(), (kind, _History())][-_KEPT_KINDS:])
        with new_session(None):
            return module(x)


def _watched(history: _History, module: nn.Module, x: Tensor, new_session: NewSession) -> Any:
    """The guards are made beforehand, for the code that ran last time, so that a change during the call shows."""
    guards, watch = None, _Watch()
    with suppress(Unmatched):
        guards = Guards(module, history.codes) if history.codes else None
    with (session := new_session(watch.give_up)):
        result = watch.run(module, x)
        pending = session.uninterrupted()
        output = pending and pending.root_handle(result)
    history.codes = watch.codes if output else {}
    if guards and pending and output and watch.codes.keys() == guards.codes.keys() and guards.hold():
        with suppress(Unmatched):
            history.shortcut = _shortcut(guards, pending, x, output, result)
    return result
