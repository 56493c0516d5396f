"""Routines: Python functions that emit a native one.

    @routine
    def scale(e: Emitter, ragged: bool, *, x: Floats, count: Value, by: Real) -> None: ...

Positional parameters are fixed when the code is generated, so `scale(False)` names one piece of machine code.
Keyword parameters arrive at run time, as 64-bit words. Sizes travel that way wherever it costs nothing, which lets
all the layers of a network share a few dozen routines and keeps compiling short.

A keyword parameter is annotated as one of these, or as a `NamedTuple` of them, whose fields are read off the argument:

    Value, Real                      an integer, a float32
    Pointer, Bytes, Int32s, Int64s   the address of float32s, or of what the name says. Any other type is refused
    Floats, AnyPointer               the address of any type, for which the routine is compiled anew
"""

from __future__ import annotations

import hashlib
import inspect
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

from convolva.kernels.compiler.dtypes import F32, F64, I32, I64, PTR, U8, VOID, DType
from convolva.kernels.compiler.emit import Emitter, Floats, Index, Pointer, Value
from convolva.kernels.compiler.isa import InstructionSet

Real = Annotated[Value, F32]
Bytes = Annotated[Pointer, U8]
Int32s = Annotated[Pointer, I32]
Int64s = Annotated[Pointer, I64]
Float64s = Annotated[Pointer, F64]
AnyPointer = Annotated[Pointer, None]

_PLAIN: dict[Any, tuple[type, DType | None]] = {
    Value: (Value, I64),
    Index: (Value, I64),
    Pointer: (Pointer, F32),
    Floats: (Floats, None),
}


@dataclass(frozen=True)
class Routine:
    """One piece of machine code."""

    body: Callable[..., None]
    fixed: tuple[Hashable, ...]
    dtypes: tuple[tuple[str, DType], ...] = ()  # of each pointer that takes any type, unless that is float32

    def bind(self, arguments: Mapping[str, Any]) -> tuple[Routine, list[Any]]:
        """The routine for the types of these arguments, and the arguments as words. None stands for zeros."""
        if arguments.keys() != (names := _parameters(self.body).keys()):
            raise TypeError(f"{self.body.__name__}: {sorted(arguments.keys() ^ names)} missing or unknown")
        words, dtypes = [], []
        for (name, *fields), kind, dtype in _signature(self.body):
            word = arguments[name]
            for field in fields:
                word = None if word is None else getattr(word, field)
            if kind is Value:
                word = float(word) if dtype is F32 and not isinstance(word, Value) else word
            elif word is not None and word.dtype != (dtype or F32):
                path = ".".join([name, *fields])
                if dtype:
                    raise TypeError(f"{self.body.__name__}: {path} takes {dtype}, not {word.dtype}")
                dtypes.append((path, word.dtype))
            words.append(word)
        return replace(self, dtypes=tuple(dtypes)) if dtypes else self, words

    def __call__(self, e: Emitter, task: Index | None = None, /, **arguments: Any) -> None:
        """Emit a call from another routine, for that one's task unless given another."""
        callee, words = self.bind(arguments)
        frame = e.stack(I64, len(words))
        for i, word in enumerate(words):
            value = word.address if isinstance(word, Pointer) else e.value(0 if word is None else word)
            (frame + i).of(value.type)[0] = value
        callee.call_on(e, frame, e.task if task is None else e.value(task))

    def call_on(self, e: Emitter, words: Pointer, task: Value) -> None:
        e.callees.append(self)
        e.call(f"@{symbol(self, e.isa)}", VOID, words.address, task, e.scratch.address)

    def __repr__(self) -> str:
        """The same in every process, so that it can be a fixed parameter of another."""
        return repr((self.body.__qualname__, self.fixed, self.dtypes))


def routine(body: Callable[..., None]) -> Callable[..., Routine]:
    return lambda *fixed: Routine(body, fixed)


@cache
def _digest(file: str) -> bytes:
    """Of a routine's own module and of this package: all the Python that decides its IR."""
    return hashlib.sha256(Path(file).read_bytes() + _package_digest()).digest()


@cache
def _package_digest() -> bytes:
    return hashlib.sha256(
        b"".join(Path(file).read_bytes() for file in python_files(Path(__file__).parents[1]))
    ).digest()


def python_files(folder: os.PathLike[str]) -> Iterator[os.DirEntry[str]]:
    """In a fixed order. `Path.rglob` takes several times as long, which a warm start notices."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith(".py"):
            yield entry
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from python_files(entry)


@cache
def symbol(routine: Routine, isa: InstructionSet) -> str:
    """A name that changes whenever the IR can. Emitting the IR to hash it would double the time of a warm start.

    So the `repr` of a fixed parameter must tell its values apart, and be the same in every process.
    """
    recipe = repr((routine, isa)).encode()
    return f"{routine.body.__name__}_{hashlib.sha256(recipe + _digest(inspect.getfile(routine.body))).hexdigest()[:24]}"


@dataclass(frozen=True)
class IrModule:
    ir: str
    callees: tuple[Routine, ...]


def source(routine: Routine, isa: InstructionSet) -> IrModule:
    e, dtypes = Emitter(isa), dict(routine.dtypes)

    def receive(index: int, word: _Word) -> Value | Pointer:
        place, dtype = e.arguments + index, word.dtype or dtypes.get(".".join(word.path), F32)
        return place.of(dtype)[0] if word.kind is Value else word.kind(place.of(PTR)[0], dtype)

    values = (receive(index, word) for index, word in enumerate(_signature(routine.body)))
    routine.body(e, *routine.fixed, **_assemble(routine.body, values))
    return IrModule(e.source(symbol(routine, isa)), tuple(dict.fromkeys(e.callees)))


class _Word(NamedTuple):
    path: tuple[str, ...]  # a parameter, then the fields that lead from it to this word
    kind: type
    dtype: DType | None  # None for a pointer that takes any


@cache
def _parameters(owner: Any) -> dict[str, Any]:
    """The run-time parameters of a routine, or the fields of a record: each a record, or a kind and a type."""
    hints = get_type_hints(owner, include_extras=True)
    names = hints if isinstance(owner, type) else inspect.getfullargspec(owner).kwonlyargs
    return {
        name: get_args(hint) if get_origin(hint := hints[name]) is Annotated else _PLAIN.get(hint, hint)
        for name in names
    }


@cache
def _signature(owner: Any) -> list[_Word]:
    """The parameters in their order, with records taken apart."""
    words = []
    for name, kind in _parameters(owner).items():
        inner = _signature(kind) if isinstance(kind, type) else [_Word((), *kind)]
        words += [_Word((name, *word.path), word.kind, word.dtype) for word in inner]
    return words


def _assemble(owner: Any, values: Iterator[Value | Pointer]) -> dict[str, Any]:
    """The parameters, with records put together again."""
    return {
        name: kind(**_assemble(kind, values)) if isinstance(kind, type) else next(values)
        for name, kind in _parameters(owner).items()
    }
