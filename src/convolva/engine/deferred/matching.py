"""A call that the memo has not met in this state: what it adds to the graph, and what PyTorch would return."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from convolva.engine.deferred.memo import Handle, Memo, Returns, Slot, State, Transition, handle
from convolva.engine.native_call import is_dense
from convolva.graph.calls import substituted, tensors_in
from convolva.graph.nodes import Input, Node, Use, Weight
from convolva.graph.ops import Activate, Add, ChannelSlice, Gate, native
from convolva.graph.recognise import recognise
from convolva.graph.recorder import Recorder, Unmatched, require
from convolva.graph.torch_internals import storage_id, tree_leaves, without_memory

_PROBED_IMAGES = 2


class _Matcher(Recorder):
    """Carries a state one call further."""

    def __init__(self, state: State, handles: Mapping[int, Handle]) -> None:
        super().__init__(torch.float32, torch.is_grad_enabled())
        self.nodes, self.slots, self.sources = list(state.nodes), list(state.slots), dict(state.sources)
        self.overwrote = False
        self._handles = handles  # of the call's tensors, by their ids
        self._made: dict[int, tuple[Tensor, Use]] = {}  # the tensors are kept so that their ids stay their own

    def use(self, x: Tensor) -> Use:
        if id(x) in self._made:
            return self._made[id(x)][1]
        known = self._handles[id(x)]
        if not known.is_source:
            return self.slots[known.index].use
        if known not in self.sources:
            held = isinstance(x, nn.Parameter) or x.ndim not in (2, 4)
            self.sources[known] = self.append(Weight(x.requires_grad) if held else Input(), x.shape).node
        return Use(self.sources[known])

    def caller(self) -> str:
        return ""

    def stand_in(self, use: Use, shape: Sequence[int], alias_of: Tensor | None = None) -> Tensor:
        x = torch.empty(shape, dtype=self.dtype, device="meta")
        self._made[id(x)] = x, use
        return x

    def overwrite(self, x: Tensor, new: Tensor) -> Tensor:
        """Only PyTorch can write to a source, or to memory of which a view has only a part."""
        known = self._handles[id(x)]
        require(not known.is_source)
        root = self.slots[known.index].root or known
        family = {i: slot for i, slot in enumerate(self.slots) if i == root.index or slot.root is root}
        require(len({slot.use.node for slot in family.values()}) == 1)
        for i, slot in family.items():
            self.slots[i] = Slot(Use(self.use(new).node, slot.use.view), slot.root)
        self.overwrote = True
        return x


@dataclass(frozen=True)
class _Probe:
    """How PyTorch's result relates to the first operand."""

    same: bool
    view: bool
    strides: tuple[int, ...]
    requires_grad: bool


def match(
    memo: Memo, state: State, function: Any, args: Sequence[Any], kwargs: dict[str, Any], handles: Mapping[int, Handle]
) -> Transition | None:
    """None for a call that is PyTorch's to make. `handles` are those of its tensors, by their ids."""
    try:
        return _transition(memo, state, function, tuple(args), kwargs, handles)
    except Unmatched:
        return None


def _transition(
    memo: Memo,
    state: State,
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    handles: Mapping[int, Handle],
) -> Transition:
    operands = list({id(x): x for x in tensors_in((args, kwargs))}.values())
    require(operands and all(id(x) in handles for x in operands))
    t = _Matcher(state, handles)
    returned = recognise(t, function, args, kwargs)
    added = [node for node in t.nodes[len(state.nodes) :] if node.is_native and not isinstance(node.op, ChannelSlice)]
    require(_is_worth_starting(added) or not all(handles[id(x)].is_source for x in operands))
    require(memo.admits(function, {x for x in tree_leaves((args, kwargs)) if isinstance(x, float)}))

    weights = {node for each in added for node in each.weights}
    batched = [bool(added) and t.use(x).node not in weights and not t.is_held(x) for x in operands]
    probe = _probed(memo, function, args, kwargs, operands, batched)
    first, results = handles[id(operands[0])], list(returned) if isinstance(returned, tuple) else [returned]
    require(probe.same == (returned is operands[0]) and not (probe.view and first.is_source))
    returns: Returns
    if probe.same:
        returns, produced = "overwritten" if t.overwrote else "same", [first]
    else:
        root = (t.slots[first.index].root or first) if probe.view else None
        returns, produced = (
            "views" if probe.view else "new",
            [handle(len(t.slots) + i, False) for i in range(len(results))],
        )
        t.slots += [Slot(t.use(y), root) for y in results]

    updated = {each.weights[position] for each in added for position in native(each.op).updated_weights}
    sources = {t.sources[known]: (known, x) for x in operands if (known := handles[id(x)]) in t.sources}
    strided = tuple(known for node, (known, x) in sources.items() if node in weights and not is_dense(x))
    written = tuple(known for node, (known, _) in sources.items() if node in updated)
    require(not {*strided} & {*written})
    return Transition(
        function=function,
        arguments=substituted((args, kwargs), Tensor, lambda x: handles[id(x)]),
        operands=tuple(handles[id(x)] for x in operands),
        results=tuple(produced),
        returns=returns,
        template=without_memory(results[0].shape, probe.strides) if returns == "new" else None,
        differentiable=probe.requires_grad and torch.is_grad_enabled(),
        written=written,
        strided=strided,
        state=State(tuple(t.nodes), tuple(t.slots), t.sources),
    )


def _is_worth_starting(added: Sequence[Node]) -> bool:
    """For a call on sources alone. Arithmetic on vectors is mostly on boxes and scores, whose number keeps changing."""
    return any(node.shape[2:] != (1, 1) or not isinstance(node.op, Activate | Add | Gate) for node in added)


def _probed(
    memo: Memo,
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    operands: Sequence[Tensor],
    batched: Sequence[bool],
) -> _Probe:
    """Have PyTorch make the call on zeros, with a small batch.

    Its rules for the layout of a result differ by operation, backend and release, and the layout decides whether a
    `view` works and a `reshape` copies. This also leaves it to PyTorch to refuse a call.
    """
    places = {id(x): place for place, x in enumerate(operands)}
    kinds = tuple((x.shape, x.stride(), x.requires_grad) for x in operands)
    key = function, repr(substituted((args, kwargs), Tensor, lambda x: [places[id(x)]])), kinds, torch.is_grad_enabled()
    if key not in memo.probes:
        shapes = [
            (min(len(x), _PROBED_IMAGES), *x.shape[1:]) if cut else x.shape
            for x, cut in zip(operands, batched, strict=True)
        ]
        zeros = [
            torch.empty_strided(shape, x.stride(), device="cpu", dtype=x.dtype)
            for x, shape in zip(operands, shapes, strict=True)
        ]
        given, keywords = substituted((args, kwargs), Tensor, lambda x: zeros[places[id(x)]])
        try:
            with torch.no_grad():
                for x in zeros if any(batched) else ():
                    x.zero_()
                result = function(*given, **keywords)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise Unmatched from error
        y = result[0] if isinstance(result, tuple) else result
        shared = storage_id(y.untyped_storage()) == storage_id(zeros[0].untyped_storage())
        memo.probes[key] = _Probe(y is zeros[0], shared, y.stride(), any(x.requires_grad for x in operands))
    return memo.probes[key]
