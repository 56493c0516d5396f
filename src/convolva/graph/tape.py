"""Every call into PyTorch that one run of a function makes, to be made again without the function.

The run is a real one, so values, aliases and scripted code are what they are. Whatever does not depend on the inputs
is computed then, and kept as a constant.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from convolva.errors import InputError
from convolva.graph import torch_internals
from convolva.graph.calls import QUERIES, SIZE_QUERIES, name_of, substituted, tensors_in
from convolva.graph.patches import unpatched
from convolva.graph.torch_internals import DispatchHook, TreeSpec, storage_id, tree_flatten, tree_unflatten


class NotRepeatable(InputError):
    """The same calls would not give the right result for other inputs."""


@dataclass(frozen=True)
class Register:
    """Stands for a tensor."""

    index: int


@dataclass(frozen=True)
class Call:
    function: Any
    arguments: tuple[Any, Any]  # and keywords, with registers for tensors
    operands: tuple[Register, ...]
    results: tuple[Register, ...]  # of the tensors in what it returns


@dataclass(frozen=True)
class Tape:
    """Its inputs are the first registers."""

    calls: Sequence[Call]
    constants: dict[Register, Tensor]
    results: list[Any]  # the leaves of what the function returned
    structure: TreeSpec
    answers: Sequence[Any]  # what it read of values that depend on the inputs

    def __post_init__(self) -> None:
        last = {register: i for i, call in enumerate(self.calls) for register in (*call.operands, *call.results)}
        spent: list[list[Register]] = [[] for _ in self.calls]
        for register, i in last.items():
            if register not in self.constants and register not in self.results:
                spent[i].append(register)
        object.__setattr__(self, "_spent", spent)

    _spent: Sequence[Sequence[Register]] = field(init=False, repr=False)  # after each call

    def __call__(self, *inputs: Tensor) -> Any:
        values = self.constants | {Register(i): x for i, x in enumerate(inputs)}
        for call, spent in zip(self.calls, self._spent, strict=True):
            args, kwargs = substituted(call.arguments, Register, values.__getitem__)
            values.update(zip(call.results, tensors_in([call.function(*args, **kwargs)]), strict=True))
            for register in spent:
                values.pop(register, None)
        leaves = substituted(self.results, Register, lambda r: values[r].clone() if r in self.constants else values[r])
        return tree_unflatten(leaves, self.structure)

    def repeats(self, other: Tape) -> bool:
        """Whether the two make the same calls, on the same constants."""
        return self.has_constants_of(other) and repr((self.calls, self.results)) == repr((other.calls, other.results))

    def has_constants_of(self, other: Tape) -> bool:
        pairs = ((x, other.constants[register]) for register, x in self.constants.items())
        return self.constants.keys() == other.constants.keys() and all(_same(x, y) for x, y in pairs)

    def owning(self, module: nn.Module) -> Tape:
        """With copies of the constants that this module does not hold, such as globals."""
        own = {_storage(x) for x in (*module.parameters(), *module.buffers())}
        return replace(self, constants={r: x if _storage(x) in own else x.clone() for r, x in self.constants.items()})


def _same(x: Tensor, y: Tensor) -> bool:
    return x.shape == y.shape and x.dtype == y.dtype and (x.is_set_to(y) or x.allclose(y, 0, 0, equal_nan=True))


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor], answers: Sequence[Any] | None) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.answers: list[Any] = []
        self.registers = WeakIdKeyDictionary({x: Register(i) for i, x in enumerate(inputs)})
        self.count = len(inputs)
        self.held: dict[Register, Tensor] = {}  # the tensors that were there before
        self.varying = {Register(i) for i in range(len(inputs))}  # with the inputs, or at random
        self.ragged: set[Register] = set()  # their shapes depend on the inputs' values
        self.written: set[Register] = set()  # the first register of each piece of memory that a call overwrites
        self.memory = {Register(i): Register(i) for i in range(len(inputs))}  # for each register, that first one
        self.hook = DispatchHook(self._dispatch)
        self._given = None if answers is None else deque(answers)
        self._operators: list[tuple[Any, list[Tensor]]] | None = None  # that the present call has come down to

    def register(self, x: Tensor) -> Register:
        if x not in self.registers:
            self.held[self._new(x, [])] = x
        return self.registers[x]

    def _new(self, x: Tensor, operands: Sequence[Tensor]) -> Register:
        register, self.count = Register(self.count), self.count + 1
        shared = (self.registers[other] for other in operands if _storage(other) == _storage(x))
        self.memory[register] = self.memory.get(next(shared, register), register)
        self.registers[x] = register
        return register

    @torch_internals.never_compiled
    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        torch_internals.leave_compiled_code()
        function, kwargs = unpatched(function), kwargs or {}
        if function in SIZE_QUERIES and self.registers.get(args[0]) in self.ragged:
            raise NotRepeatable("the shapes of its tensors depend on their values")
        if function in QUERIES or name_of(function) == torch_internals.SET_GRAD_ENABLED:
            return function(*args, **kwargs)
        if name_of(function) == "data" and function.__name__ == "__set__":
            raise NotRepeatable("it assigns to the `data` of a tensor as it runs")
        return self._record(function, args, kwargs, [])

    def _dispatch(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with torch_internals.no_function_modes():
            noted = operator, list(torch_internals.written_by(operator, args, kwargs))
            if self._operators is None:  # from scripted code
                return self._record(operator, args, kwargs, [noted])
            self._operators.append(noted)
            return operator(*args, **kwargs)

    def _record(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], operators: list[Any]) -> Any:
        tensors = list(tensors_in((args, kwargs)))
        operands, arguments = tuple(map(self.register, tensors)), substituted((args, kwargs), Tensor, self.register)
        self._operators = operators
        try:
            result = function(*args, **kwargs)
        finally:
            self._operators = None
        tags = {tag for operator, _ in operators for tag in getattr(operator, "tags", ())}
        changed = {_storage(x) for _, written in operators for x in written}
        written = {
            self.memory[register] for x, register in zip(tensors, operands, strict=True) if _storage(x) in changed
        }
        varies = any(self.memory[register] in self.varying or register in self.varying for register in operands)
        returned = list(tensors_in([result]))
        if not returned and not written:
            if varies:
                self.answers.append(result := self._given.popleft() if self._given else result)
            return result
        results = tuple(self._new(y, tensors) for y in returned)
        self.written |= written
        if varies or torch.Tag.nondeterministic_seeded in tags:
            self.varying.update(results, written)
        unknown = any(getattr(operator, "namespace", "") not in ("aten", "prim") for operator, _ in operators)
        by_value = not tags.isdisjoint((torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output))
        if not self.ragged.isdisjoint(operands) or (varies and (unknown or by_value)):
            self.ragged.update(results)
        self.calls.append(Call(function, arguments, operands, results))
        return result


def _storage(x: Tensor) -> int:
    return storage_id(x.untyped_storage()) if torch_internals.is_plain(x) else id(x)


def record_tape(function: Callable[..., Any], inputs: Sequence[Tensor], like: Tape | None = None) -> Tape:
    """Where the function reads a value, it is given the same answer as in the tape that this is to be `like`."""
    inputs = [x.detach().clone() for x in inputs]
    recorder = _Recorder(inputs, like.answers if like else None)
    with torch.no_grad():
        with recorder.hook, recorder:
            leaves, structure = tree_flatten(function(*inputs))
        if not all(isinstance(leaf, Tensor | int | float | str | None) for leaf in leaves):
            raise NotRepeatable("it returns an object that may hide tensors")
        if not recorder.written.isdisjoint(recorder.held):
            raise NotRepeatable("it changes its own tensors as it runs")
        results = substituted(leaves, Tensor, recorder.register)
        return _renumbered(_folded(recorder, results, structure), len(inputs))


def _folded(recorder: _Recorder, results: list[Any], structure: TreeSpec) -> Tape:
    """With the calls on constants made now. A new tensor, such as `zeros(batch)`, may have the batch size in it."""
    constants, calls = dict(recorder.held), []
    for call in recorder.calls:
        fixed = not any(r in recorder.varying or recorder.memory[r] in recorder.written for r in call.results)
        if fixed and call.results and call.operands and all(register in constants for register in call.operands):
            args, kwargs = substituted(call.arguments, Register, constants.__getitem__)
            made = list(tensors_in([call.function(*args, **kwargs)]))
            if made[0].numel() == constants[call.operands[0]].numel():
                constants.update(zip(call.results, made, strict=True))
                continue
        calls.append(call)
    used = {register for call in calls for register in call.operands} | {r for r in results if isinstance(r, Register)}
    kept = {register: x.detach() for register, x in constants.items() if register in used}
    return Tape(calls, kept, results, structure, recorder.answers)


def _renumbered(tape: Tape, inputs: int) -> Tape:
    """In the order of use. What left no call, such as `torch.compile` looking at a tensor, then leaves no gap."""
    numbers = {Register(index): Register(index) for index in range(inputs)}

    def anew(register: Register) -> Register:
        return numbers.setdefault(register, Register(len(numbers)))

    calls = [
        Call(
            call.function,
            substituted(call.arguments, Register, anew),
            tuple(map(anew, call.operands)),
            tuple(map(anew, call.results)),
        )
        for call in tape.calls
    ]
    results = substituted(tape.results, Register, anew)
    return replace(tape, calls=calls, results=results, constants={anew(r): x for r, x in tape.constants.items()})
