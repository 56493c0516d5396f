"""A function's graph as a whole, from running it on tensors that have shapes but no data.

Shapes are plain numbers to it, so ordinary Python works, including what stops torch.fx. The graph holds for one input
shape. `summary` reads it, and `freeze` runs it if every node has a kernel. What a graph cannot show raises
`Untraceable`: reading a tensor's values, or writing through an alias.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from convolva.graph import torch_internals
from convolva.graph.calls import QUERIES, Caller, name_of
from convolva.graph.nodes import Foreign, Graph, Input, Use, Weight
from convolva.graph.patches import unpatched
from convolva.graph.recognise import recognise
from convolva.graph.recorder import Recorder, Unmatched
from convolva.graph.side_effects import Untraceable, unchanged
from convolva.graph.torch_internals import TreeSpec, tree_flatten, tree_leaves, tree_unflatten


@dataclass(frozen=True)
class Trace:
    graph: Graph
    weights: dict[int, Tensor]


def _held_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers and tensors that are plain attributes, by name."""
    attributes = {
        f"{path}.{name}".lstrip("."): value
        for path, owner in module.named_modules()
        for name, value in vars(owner).items()
        if isinstance(value, Tensor)
    }
    return dict(module.named_parameters()) | dict(module.named_buffers()) | attributes


def _twin(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _repeat(function: Any, leaves: list[Any], structure: TreeSpec, copies: bool, *tensors: Tensor) -> Any:
    """Make a recorded call on real tensors. One that writes to its first tensor gets a copy if it `copies`."""
    given = [tensors[0].clone(), *tensors[1:]] if copies else list(tensors)
    supply = iter(given)
    args, kwargs = tree_unflatten([next(supply) if leaf is Tensor else leaf for leaf in leaves], structure)
    result = function(*args, **kwargs)
    return given[0] if copies else result


def _foreign_macs(name: str, tensors: list[Tensor], result: Tensor) -> int:
    if name in ("linear", "matmul", "bmm", "mm"):
        return result.numel() * tensors[0].shape[-1]
    if name.startswith("conv") and name[-2:] in ("1d", "2d", "3d"):
        return (tensors[0] if "transpose" in name else result).numel() * tensors[1].shape[1:].numel()
    return 0


class Tracer(Recorder, TorchFunctionMode):
    """`held` are the tensors that the function may use beside its arguments. `caller` names the nodes."""

    def __init__(self, dtype: torch.dtype, held: Mapping[str, Tensor], caller: Callable[[], str], strict: bool) -> None:
        Recorder.__init__(self, dtype, differentiable=False)
        TorchFunctionMode.__init__(self)
        self.weights: dict[int, Tensor] = {}
        self._caller, self._strict, self._held = caller, strict, {id(x): name for name, x in reversed([*held.items()])}
        self._uses: dict[int, Use | None] = {}  # by the tensor's id; None once it was written through an alias
        self._family: dict[int, list[Tensor]] = {}  # the tensors that share its memory. This also keeps ids unique

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(function := unpatched(function))
        if name == "device":
            return torch.device("cpu")
        if function in QUERIES or name == torch_internals.SET_GRAD_ENABLED:
            return function(*args, **kwargs)
        with suppress(Unmatched):
            return recognise(self, function, args, kwargs)
        if self._strict:
            raise Untraceable(f"its call of {name} has no kernel")
        return self._foreign(function, args, kwargs)

    # What tensors stand for

    def _remember(self, x: Tensor, use: Use, alias_of: Tensor | None = None) -> Tensor:
        self._uses[id(x)] = use
        self._family[id(x)] = self._family[id(alias_of)] if alias_of is not None else []
        self._family[id(x)].append(x)
        return x

    def use(self, x: Tensor) -> Use:
        if id(x) in self._held and id(x) not in self._uses:
            self.weights[len(self.nodes)] = x
            self._remember(x, self.append(Weight(isinstance(x, nn.Parameter)), x.shape, name=self._held[id(x)]))
        use = self._uses.get(id(x))
        if use is None:
            raise Untraceable("it uses a tensor that it does not hold, or one that it changed through a view")
        return use

    # Recording

    def caller(self) -> str:
        return self._caller()

    def input(self, x: Tensor) -> Tensor:
        return self._remember(_twin(x), self.append(Input(), x.shape, name="input"))

    def stand_in(self, use: Use, shape: Sequence[int], alias_of: Tensor | None = None) -> Tensor:
        return self._remember(torch.empty(shape, dtype=self.dtype, device="meta"), use, alias_of)

    def overwrite(self, x: Tensor, new: Tensor) -> Tensor:
        """Its aliases then stand for nothing."""
        family = self._family[id(x)]
        origin = self._uses[id(family[0])]
        if origin and isinstance(self.nodes[origin.node].op, Input | Weight):
            raise Untraceable("it changes its input or its weights in place")
        self._uses.update(dict.fromkeys(map(id, family)))
        self._uses[id(x)] = self.use(new)
        return x

    def _foreign(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = name_of(function)
        leaves, structure = tree_flatten((tuple(args), kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        template = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        uses = tuple(self.use(self._reshaped(x)) for x in tensors)
        # A count of batches needs no meta kernel, and those take a second to import.
        if name == "add_" and len(tensors) == 1 and self.is_held(tensors[0]) and not tensors[0].is_floating_point():
            return tensors[0]

        retypes = name == "view" and isinstance(args[-1], torch.dtype)
        if retypes or name in ("as_strided", "view_as_complex", "storage_offset"):
            raise Untraceable(f"its call of {name} depends on how a tensor lies in memory")
        twins = [_twin(x) for x in tensors]
        # Stand-ins do not lie in memory as PyTorch's own results would, so a view of one might not be possible.
        function = {Tensor.view: Tensor.reshape, Tensor.view_as: Tensor.reshape_as}.get(function, function)
        result = _repeat(function, template, structure, False, *twins)
        written = [torch_internals.version(x) > 0 for x in twins]
        results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if any(written[1:]) or kwargs.get("out") is not None or (tensors and not results and not any(written)):
            raise Untraceable(f"its call of {name} cannot be recorded")
        if not results and not tensors:
            return result

        first = twins[0] if any(written) else results[0]
        call = partial(_repeat, function, template, structure, any(written))
        arguments = tree_unflatten([tuple(x.shape) if isinstance(x, Tensor) else x for x in leaves], structure)
        op = Foreign(name, call, uses, macs=_foreign_macs(name, twins, first), arguments=arguments)
        whole = self.append(op, first.shape, [use.node for use in uses])
        if any(written):
            if first.shape != tensors[0].shape:
                raise Untraceable(f"it reshapes a tensor in place, with {name}")
            return self.overwrite(tensors[0], self._remember(first, whole))

        def returned(y: Tensor, use: Use) -> Tensor:
            shared = (
                x for x, twin in zip(tensors, twins, strict=True) if y.untyped_storage() is twin.untyped_storage()
            )
            return self._remember(_twin(y), use, alias_of=next(shared, None))

        if isinstance(result, Tensor):
            return returned(result, whole)
        if len(results) != len(result):
            raise Untraceable(f"the result of {name} cannot be recorded")
        items = (
            self.append(Foreign("item", itemgetter(i), (whole,)), y.shape, [whole.node]) for i, y in enumerate(result)
        )
        return type(result)([returned(y, use) for y, use in zip(result, items, strict=True)])

    def _reshaped(self, x: Tensor) -> Tensor:
        """A reshaped vector of weights is recorded only once PyTorch turns out to need it."""
        use = self.use(x)
        if use.view or self.nodes[use.node].shape == x.shape:
            return x
        op = Foreign("reshape", partial(torch.reshape, shape=x.shape), (use,))
        return self._remember(_twin(x), self.append(op, x.shape, [use.node]), alias_of=x)


def record(
    function: Callable[..., Any],
    x: Tensor,
    held: Mapping[str, Tensor],
    caller: Callable[[], str] = str,
    strict: bool = False,
) -> Trace:
    """Trace a call on a tensor like `x`. If it is `strict`, an operation without a kernel is `Untraceable` too."""
    tracer = Tracer(x.dtype, held, caller, strict)
    try:
        with torch.inference_mode(False), torch.no_grad():
            given = tracer.input(x)
            with tracer:
                results = tree_leaves(function(given))
            outputs = tuple(tracer.use(tracer._reshaped(y)) for y in results if isinstance(y, Tensor))
    except Untraceable:
        raise
    except Exception as error:
        raise Untraceable(str(error).removesuffix(".")) from error
    if not all(isinstance(y, Tensor | int | float | str | None) for y in results):
        raise Untraceable("it returns an object that may hide tensors")
    return Trace(Graph(tuple(tracer.nodes), outputs), tracer.weights)


def trace(module: nn.Module, shape: Sequence[int]) -> Graph:
    """The graph of a module, in the mode that it is in, for inputs of `shape` (channels, height, width)."""
    x = torch.empty(2, *shape, dtype=next((p.dtype for p in module.parameters()), torch.float32), device="meta")
    try:
        with unchanged(module):
            return record(module, x, _held_tensors(module), Caller(module)).graph
    except Untraceable as error:
        raise Untraceable(f"The network cannot be traced: {error}.") from error.__cause__
