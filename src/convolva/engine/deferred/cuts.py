"""A flush in parts, where the module has kept a result that later calls have read.

Its owner may ask for that result's gradient, as Grad-CAM does, so autograd has to pass through that very tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from convolva.engine.deferred.memo import Handle, Transition, handle
from convolva.engine.deferred.placeholder import Placeholder, fill, release
from convolva.graph.calls import substituted
from convolva.graph.recorder import Unmatched


class Part(Protocol):
    done: bool

    def record(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...

    def flush(self) -> None: ...


def find_cuts(calls: Sequence[Transition], roots: Sequence[Placeholder]) -> dict[int, Handle]:
    """Those of the roots, by the position of the call that last wrote each."""
    wanted, slots = {x.handle for x in roots if x.requires_grad}, calls[-1].state.slots
    written: dict[Handle, int] = {}
    cuts: dict[Handle, int] = {}
    for position, call in enumerate(calls if len(wanted) > 1 else ()):
        if call.returns in ("new", "overwritten"):
            read = (slots[known.index].root or known for known in call.operands if not known.is_source)
            cuts |= {known: written[known] for known in read if known in written}
            if (result := slots[call.results[0].index].root or call.results[0]) in wanted:
                written[result] = position
                cuts.pop(result, None)
    return {position: known for known, position in cuts.items()}


def run_in_parts(
    calls: Sequence[Transition],
    sources: Sequence[Tensor],
    alive: Sequence[Placeholder],
    cuts: Mapping[int, Handle],
    new_part: Callable[[], Part],
) -> None:
    """Defer the calls again, with a flush at each cut. From there on they take the tensor that the module has."""
    values: dict[Handle, Any] = {handle(index, True): x for index, x in enumerate(sources)}
    last_use = {known: position for position, call in enumerate(calls) for known in call.operands}
    kept = {x.handle: x for x in alive}
    root_of = {x.handle: vars(x).get("root", x).handle for x in alive}
    filled: dict[Handle, Tensor] = {}
    part, slots = new_part(), calls[-1].state.slots

    def settle(roots: Sequence[Handle]) -> None:
        part.flush()
        views = [known for known, root in root_of.items() if root in roots and known is not root]
        fill([kept[known] for known in roots], [values[known] for known in roots], [kept[v] for v in views], True)
        for known in (*roots, *views):
            release(kept[known])
            filled[known] = values[known] = kept.pop(known)
        for known, view in values.items():  # one that was made before its root's last write has to follow the root
            if not known.is_source and known not in filled and (root := slots[known.index].root or known) in roots:
                filled[known] = values[known] = filled[root].as_strided(view.shape, view.stride())

    for position, call in enumerate(calls):
        part = new_part() if part.done else part
        values |= {
            known: filled.get(known, y) for known, y in zip(call.results, _made(part, call, values), strict=True)
        }
        # What is still held at a flush would be computed in memory of its own.
        for known in {*call.operands, *call.results}:
            if last_use.get(known, position) == position and (known not in kept or root_of[known] is not known):
                del values[known]
        if position in cuts:
            settle([cuts[position]])
    settle([known for known in kept if root_of[known] is known])


def _made(part: Part, call: Transition, values: Mapping[Handle, Tensor]) -> Sequence[Tensor]:
    args, kwargs = substituted(call.arguments, Handle, values.__getitem__)
    try:
        result = part.record(call.function, args, kwargs)
    except Unmatched:
        part.flush()
        result = call.function(*args, **kwargs)
    return result if isinstance(result, tuple) else [result]
