"""The calls that have been recorded since the last flush."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from convolva.engine.deferred.cuts import find_cuts, run_in_parts
from convolva.engine.deferred.matching import match
from convolva.engine.deferred.memo import CONSTANTS, Handle, Memo, Transition, handle
from convolva.engine.deferred.placeholder import Link, Placeholder, Replayed, fill, release
from convolva.engine.execution import Execution
from convolva.engine.native_call import Context
from convolva.graph import torch_internals
from convolva.graph.calls import tensors_in
from convolva.graph.nodes import Graph
from convolva.graph.recorder import Unmatched
from convolva.graph.torch_internals import ThreadState, no_dispatch_modes, no_function_modes, storage_id

_NewSources = dict[int, Handle]  # by their ids


class Pending:
    """It reads its sources at the flush, so its owner flushes before anything that `concerns` it."""

    def __init__(self, memo: Memo, context: Context, thread_state: ThreadState, private: bool = False) -> None:
        """The placeholders of a `private` one never reach the module."""
        self._private = private
        self._memo, self._context, self.thread_state = memo, context, thread_state
        self._dispatch_keys = torch_internals.dispatch_keys()
        self._state = memo.root((thread_state.grad, thread_state.inference, bool(thread_state.saved_tensor_hooks)))
        self.calls: list[Transition] = []
        self.done = False
        self._lock = threading.RLock()  # another thread may need a placeholder
        self.sources: list[Tensor] = []
        self._pins: list[weakref.ref[Tensor]] = []  # `swap_tensors` is not heard, but refuses a tensor that has one
        self._handles: dict[int, Handle] = {}  # of the sources, by their ids
        self._copies: dict[int, Tensor] = {}  # that the flush reads in place of some of them
        self._read: set[int] = set()  # their storages
        self._written: set[int] = set()
        self._placeholders: list[weakref.ref[Placeholder]] = []
        self._replayed: dict[Transition, Replayed] = {}
        self._lent: list[torch_internals.StorageWeakRef] = []  # the memory of placeholders, where they need any

    def concerns(self, arguments: Iterable[Any], only_reads: bool = False) -> bool:
        """Whether a call on these could need a result, or change a source."""
        busy = self._written if only_reads else self._read
        for x in tensors_in(arguments):
            if not torch_internals.is_plain(x) or storage_id(storage := x.untyped_storage()) in busy:
                return True
            if not storage.resizable() and not only_reads:  # it may be a source's memory, by way of DLPack
                return True
        return False

    def record(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """What the call returns, with placeholders for tensors. Raises `Unmatched` if it cannot be deferred."""
        with self._lock:
            if self.done:
                raise Unmatched
            operands: dict[Handle, Tensor] = {}
            new: _NewSources = {}
            key = (
                function,
                self._key(args, operands, new),
                (kwargs and (*kwargs, self._key(kwargs.values(), operands, new))) or (),
            )
            try:
                call = self._state.following[key]
            except KeyError:
                with no_function_modes(), no_dispatch_modes():
                    handles = {id(x): known for known, x in operands.items()}
                    call = match(self._memo, self._state, function, args, kwargs, handles)
                self._memo.add_transition(self._state, key, call)
            if call is None or ((call.written or self._written) and self._conflicts(call, operands)):
                raise Unmatched
            exposed = self._take(call, new, operands)
            self.calls.append(call)
            self._state = call.state
            result = self._result(call, args, kwargs, operands)
            if call.state.flushes or exposed:
                self.flush()
            return result

    def _key(self, values: Iterable[Any], operands: dict[Handle, Tensor], new: _NewSources) -> Hashable:
        """Names some arguments. It notes their tensors in `operands`, and in `new` those that it has not met."""
        key: list[Any] = []
        for x in values:
            kind = type(x)
            if kind in CONSTANTS:
                key.append(x)
            elif kind is Placeholder:
                if x.debtor is not self:
                    raise Unmatched
                operands[x.handle] = x
                key.append(x.handle)
            elif kind is Parameter or kind is Tensor:
                if known := self._handles.get(id(x)) or new.get(id(x)):
                    operands[known] = x
                    key.append(known)
                    continue
                try:
                    strides, _ = x.stride(), x.untyped_storage()
                except RuntimeError as error:  # sparse, nested, or wrapped by `torch.func`
                    raise Unmatched from error
                if x.dtype is not torch.float32 or not x.is_cpu or x.is_neg():
                    raise Unmatched
                known = new[id(x)] = handle(len(self.sources) + len(new), True)
                operands[known] = x
                key.append((kind, x.shape, strides, x.requires_grad))
            elif kind is tuple and len(x) == 2 and type(x[0]) is type(x[1]) is int:
                key.append(x)
            elif kind is slice:
                key.append((slice, self._key((x.start, x.stop, x.step), operands, new)))
            elif kind is list or kind is tuple or kind is torch.Size:
                key.append((kind, self._key(x, operands, new)))
            else:
                raise Unmatched
        return tuple(key)

    def _conflicts(self, call: Transition, operands: dict[Handle, Tensor]) -> bool:
        """Fusion may reorder calls, so none may use what another updates."""
        for known, x in operands.items():
            used = self._read if known in call.written else self._written
            if known.is_source and storage_id(x.untyped_storage()) in used:
                return True
        return False

    def _take(self, call: Transition, new: _NewSources, operands: dict[Handle, Tensor]) -> bool:
        """Add the call's new sources. Returns whether it updates one that could be read without our hearing."""
        exposed = False
        for identity, known in new.items():
            self.sources.append(x := operands[known])
            self._pins.append(weakref.ref(x))
            self._read.add(storage_id(storage := x.untyped_storage()))
            if storage.resizable():
                self._handles[identity] = known
            elif known in call.written:
                exposed = True
            else:  # its memory is also NumPy's, a file's or another process's, so each use has it as it is then
                with no_dispatch_modes():
                    self._copies[known.index] = x.clone()
        for known in call.strided:
            with no_dispatch_modes():
                self._copies[known.index] = operands[known].contiguous()
        for known in call.written:
            self._written.add(storage_id(operands[known].untyped_storage()))
        return exposed

    def _result(
        self, call: Transition, args: Sequence[Any], kwargs: dict[str, Any], operands: dict[Handle, Tensor]
    ) -> Any:
        first = operands[call.operands[0]]
        if call.returns == "views":
            with no_function_modes(), no_dispatch_modes():
                result = call.function(*args, **kwargs)
            for view, known in zip(result if isinstance(result, tuple) else [result], call.results, strict=True):
                self._hand_out(view, known).root = vars(first).get("root", first)
            return result
        if call.returns == "same":
            return first
        template = call.template if torch_internals.GUARDS_READS or call.template is None else self._lend(call.template)
        if call.differentiable:
            with no_function_modes(), no_dispatch_modes():
                result = Link.apply(self._replayed, call, template, *map(operands.__getitem__, call.operands))
        elif template is None:
            return first
        else:
            with no_dispatch_modes():
                result = template.data
        return result if result is first else self._hand_out(result, call.results[0])

    def _lend(self, template: Tensor) -> Tensor:
        """Where PyTorch cannot refuse a read, an alias that we have not heard of must have memory to read.

        Any use of that alias `concerns` us, and the flush then finds that the memory is still held.
        """
        with no_function_modes(), no_dispatch_modes():
            x, memory = torch_internals.unwritable_like(template)
        self._lent.append(memory)
        self._read.add(memory.cdata)
        self._written.add(memory.cdata)
        return x

    def _hand_out(self, x: Any, known: Handle) -> Placeholder:
        x.__class__, x.debtor, x.handle = Placeholder, self, known
        self._placeholders.append(weakref.ref(x))
        return x

    def flush(self, unseen: bool = False) -> None:
        """Run the calls, and fill the placeholders that are still in use. `unseen` code may hold their links."""
        with self._lock:
            if self.done or not self.calls:
                return
            self.done = True
            self._pins.clear()
            # Inside a custom autograd function, gradients have been turned off without a call that we would hear.
            linked = (unseen or not torch.is_grad_enabled()) and any(call.differentiable for call in self.calls)
            # Checkpointing needs a second run to save the same tensors as the first, so there nothing is learned.
            if (unseen or linked) and not self.thread_state.saved_tensor_hooks:
                self._state.flushes = True
            alive = [x for reference in self._placeholders if (x := reference()) is not None]
            roots = [x for x in alive if "root" not in vars(x)]
            sources = [self._copies.get(i, x) for i, x in enumerate(self.sources)] if self._copies else self.sources
            with torch_internals.restored(self.thread_state, self._dispatch_keys):
                try:
                    if not (linked or self._private) and (cuts := find_cuts(self.calls, roots)):
                        new_part = partial(Pending, self._memo, self._context, self.thread_state, private=True)
                        run_in_parts(self.calls, sources, alive, cuts, new_part)
                    else:
                        outputs = tuple(x.handle for x in roots)
                        values = self._replay(sources, outputs) if linked else self.program(outputs)(sources)
                        fill(roots, values, [x for x in alive if "root" in vars(x)], attach=not linked)
                finally:
                    for x in alive:
                        release(x)
            if not all(memory.expired() for memory in self._lent):
                raise RuntimeError(torch_internals.UNSEEN)

    def root_handle(self, x: Any) -> Handle | None:
        """If this is one of its placeholders, and not a view."""
        return x.handle if type(x) is Placeholder and x.debtor is self and "root" not in vars(x) else None

    def program(self, outputs: tuple[Handle, ...]) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
        """The calls so far, as a function from sources to these placeholders' values."""
        state = self._state
        if (execution := state.executions.get(outputs)) is None:
            graph = Graph(state.nodes, tuple(state.slots[known.index].use for known in outputs))
            execution = self._memo.add_execution(
                state, outputs, Execution(graph, self._context, self.thread_state.grad)
            )
        return lambda sources: execution({node: sources[known.index] for known, node in state.sources.items()})

    def _replay(self, sources: Sequence[Tensor], outputs: tuple[Handle, ...]) -> Sequence[Tensor]:
        """Have PyTorch make the calls after all, for their links to differentiate."""
        values = {handle(index, True): x for index, x in enumerate(sources)}
        for call in self.calls:
            operands = [values[known] for known in call.operands]
            self._replayed[call] = Replayed(call.repeat, [x.clone() for x in operands])
            result = call.repeat(operands, in_place=True)  # which the operand's views must see
            values.update(zip(call.results, result if isinstance(result, tuple) else [result], strict=True))
        return [values[known].clone() for known in outputs]
