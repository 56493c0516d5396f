"""A small emitter of LLVM IR, so that a kernel can be written as its mathematics.

Python runs once, while the kernel is generated: its loops unroll and its numbers become constants.
What happens at run time is a `Value`, and the loops and branches of an `Emitter`:

    for row in e.range(rows):
        for c in e.strips(channels, ragged):
            (y + row * pitch)[c] = (x + row * pitch)[c] * scale[c] + 1.0

The IR is generic, with no processor's intrinsics in it. It is written as text, which is several times
quicker than building it from objects.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, Self, TypeVar, cast

from convolva.kernels.compiler.dtypes import BOOL, F16, F32, I32, I64, PTR, VOID, DType
from convolva.kernels.compiler.isa import InstructionSet

_UNROLLED = 16  # registers in the longest run that `strips` unrolls, when its length is known


def _arithmetic(integer: str, real: str = "", swap: bool = False) -> Callable[[Value, Value | float], Value]:
    def operator(self: Value, other: Value | float) -> Value:
        a, b = self.e.alike(other, self) if swap else self.e.alike(self, other)
        return self.e.define(a.type, f"{real + ' contract' if a.type.real else integer} {a}, {b.name}")

    return operator


def _comparison(integer: str, real: str) -> Callable[[Value, Value | float], Value]:
    def operator(self: Value, other: Value | float) -> Value:
        a, b = self.e.alike(self, other)
        test = f"fcmp {real}" if a.type.real else f"icmp {integer}"
        return self.e.define(BOOL.times(a.type.lanes), f"{test} {a}, {b.name}")

    return operator


class Value:
    """A number or a vector known at run time. Numbers and scalars spread across the lanes of a vector."""

    __slots__ = ("e", "name", "type")

    def __init__(self, e: Emitter, type: DType, name: str) -> None:
        self.e, self.type, self.name = e, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("this value is known only at run time: use Emitter.when or Emitter.select")

    __add__, __radd__ = _arithmetic("add", "fadd"), _arithmetic("add", "fadd", swap=True)
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swap=True)
    __mul__, __rmul__ = _arithmetic("mul", "fmul"), _arithmetic("mul", "fmul", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swap=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")  # of numbers that are never negative
    __and__, __or__, __xor__, __lshift__, __rshift__ = map(_arithmetic, ("and", "or", "xor", "shl", "lshr"))
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")
    equals, differs = _comparison("eq", "oeq"), _comparison("ne", "une")
    unordered = _comparison("", "uno")  # whether either is a NaN
    within = _comparison("ult", "")  # 0 <= self < other

    def __neg__(self) -> Value:
        return self.e.define(self.type, f"fneg {self}") if self.type.real else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.e.call(f"@llvm.fabs.{self.type.suffix}", self.type, self)

    def __divmod__(self, other: Value | int) -> tuple[Value, Value]:
        return self // other, self % other

    def sqrt(self) -> Value:
        return self.e.call(f"@llvm.sqrt.{self.type.suffix}", self.type, self)

    def to(self, scalar: DType) -> Value:
        """The same number in another type. Bytes are unsigned."""
        target, signed = scalar.times(self.type.lanes), self.type.bits > 8
        if target == self.type:
            return self
        if self.type.real:
            how = "fptosi" if not target.real else "fpext" if target.bits > self.type.bits else "fptrunc"
        elif target.real:
            how = "sitofp" if signed else "uitofp"
        else:
            how = "trunc" if target.bits < self.type.bits else "sext" if signed else "zext"
        result = self.e.define(target, f"{how} {self} to {target}")
        if self.type.name == F16.name:  # or LLVM would compare and select in float16, which it has to emulate
            return self.e.call(f"@llvm.arithmetic.fence.{target.suffix}", target, result)
        return result

    def view(self, scalar: DType) -> Value:
        """The same bits as another type."""
        target = scalar.times(self.type.lanes * self.type.bits // scalar.bits)
        return self.e.define(target, f"bitcast {self} to {target}")

    def shuffle(self, order: Iterable[int], other: Value | None = None) -> Value:
        """Lanes picked from this vector followed by `other`."""
        picks = self.e.constant(list(order), I32)
        second = self if other is None else other
        return self.e.define(self.type.times(picks.type.lanes), f"shufflevector {self}, {second}, {picks}")

    def lane(self, index: int) -> Value:
        return self.e.define(self.type.times(0), f"extractelement {self}, i32 {index}")

    def spread(self, lanes: int) -> Value:
        """This scalar in every lane."""
        one = self.e.define(self.type.times(1), f"insertelement {self.type.times(1)} poison, {self}, i32 0")
        return one.shuffle([0] * lanes)

    def reduce(self, combine: Callable[[Value, Value], Value] = __add__) -> Value:
        """All lanes combined into a scalar."""
        half = self.type.lanes // 2
        if not half:
            return self.lane(0)
        return combine(self.shuffle(range(half)), self.shuffle(range(half, 2 * half))).reduce(combine)


Index = Value | int


@dataclass(frozen=True)
class Strip:
    """A vector's worth of consecutive elements. Those that the mask leaves out are not touched, and read as 0."""

    start: Index
    lanes: int
    mask: Value | None = None


@dataclass(frozen=True)
class Pointer:
    """An address. Index it with a number for one element, or with a `Strip` for a vector of them."""

    address: Value
    dtype: DType = F32

    def __add__(self, elements: Index) -> Self:
        e = self.address.e
        offset = e.value(elements)
        moved = e.define(PTR.times(offset.type.lanes), f"getelementptr {self.dtype}, {self.address}, {offset}")
        return self.at(moved)

    def at(self, address: Value) -> Self:
        """A pointer like this one, somewhere else."""
        return type(self)(address, self.dtype)

    def of(self, dtype: DType) -> Pointer:
        """The same memory as another type."""
        return Pointer(self.address, dtype)

    @property
    def floats(self) -> Floats:
        return Floats(self.address, self.dtype)

    def __getitem__(self, where: Strip | Index) -> Value:
        e, (address, kind, mask) = self.address.e, self._locate(where)
        if mask is None:
            return e.define(kind, f"load {kind}, {address}, align 1")
        return e.call(f"@llvm.masked.load.{kind.suffix}.p0", kind, address, e.value(1, I32), mask, e.value(0, kind))

    def __setitem__(self, where: Strip | Index, value: Value | float) -> None:
        e, (address, kind, mask) = self.address.e, self._locate(where)
        if mask is None:
            e.write(f"store {e.value(value, kind)}, {address}, align 1")
        else:
            e.call(f"@llvm.masked.store.{kind.suffix}.p0", VOID, e.value(value, kind), address, e.value(1, I32), mask)

    def _locate(self, where: Strip | Index) -> tuple[Value, DType, Value | None]:
        if isinstance(where, Strip):
            return (self + where.start).address, self.dtype.times(where.lanes), where.mask
        return (self + where).address, self.dtype, None

    def gather(self, offsets: Value) -> Value:
        """The elements at a vector of offsets."""
        e, lanes = self.address.e, offsets.type.lanes
        kind, addresses = self.dtype.times(lanes), (self + offsets).address
        arguments = addresses, e.value(1, I32), e.value(1, BOOL.times(lanes)), e.value(0, kind)
        return e.call(f"@llvm.masked.gather.{kind.suffix}.{addresses.type.suffix}", kind, *arguments)

    def pick(self, offsets: Pointer, where: Strip) -> Value:
        """The elements at a strip of a table of offsets, which must be valid in the masked lanes too.

        It loads them one by one, which is several times quicker than `gather` on AMD's processors.
        """
        e, kind = self.address.e, self.dtype.times(where.lanes)
        vector = e.value(0, kind)
        for lane in range(where.lanes):
            element = self[offsets[where.start + lane]]
            vector = e.define(kind, f"insertelement {vector}, {element}, i32 {lane}")
        return vector

    def follow(self, index: Index) -> Value:
        """The address stored in a table. It is read at each use, which is cheaper than the spills of hoisting it."""
        return self.address.e.define(PTR, f"load volatile ptr, {(self + index).address}")

    def prefetch(self) -> None:
        """Start moving this cache line to the second-level cache. Any address is harmless."""
        e = self.address.e
        e.call("@llvm.prefetch.p0", VOID, self.address, *(e.value(flag, I32) for flag in (0, 2, 1)))

    def prefetch_share(self, rows: int, c: Strip) -> None:
        """Of some rows that start here, as much as one strip of each. A loop over strips fetches them in order."""
        for offset in range(0, rows * c.lanes, self.dtype.per_cache_line):
            (self + c.start * rows + offset).prefetch()

    def otherwise(self, other: Pointer, keep: Value) -> Self:
        """This address where `keep` holds, and `other` where it does not."""
        return self.at(keep.e.select(keep, self.address, other.address))

    @property
    def given(self) -> Value:
        """Whether the address is not null."""
        return self.address.differs(0)


class Floats(Pointer):
    """Numbers that a routine sees as float32, however they are stored: widened as they load, narrowed as they store.

    Every image is read and written through this, so a kernel is written once for all storage types.
    """

    def __getitem__(self, where: Strip | Index) -> Value:
        return super().__getitem__(where).to(F32)

    def __setitem__(self, where: Strip | Index, value: Value | float) -> None:
        if not self.dtype.real:
            raise TypeError(f"float32 cannot be stored as {self.dtype}")
        super().__setitem__(where, self.address.e.value(value, F32).to(self.dtype))


_P = TypeVar("_P", bound=Pointer)


class Variable:
    """A value that loops and branches may change. It lives in a register."""

    def __init__(self, first: Value) -> None:
        self.type, self.slot = first.type, first.e.stack(first.type)
        self.value = first

    @property
    def value(self) -> Value:
        return self.slot[0]

    @value.setter
    def value(self, new: Value | float) -> None:
        self.slot[0] = new


class Emitter:
    """Writes one function, `void(ptr arguments, i64 task, ptr scratch)`."""

    def __init__(self, isa: InstructionSet) -> None:
        self.isa, self.lanes = isa, isa.lanes
        self.arguments = Pointer(Value(self, PTR, "%arguments"), I64)
        self.task = Value(self, I64, "%task")
        self.scratch = Floats(Value(self, PTR, "%scratch"))
        self.null = Floats(self.value(0, PTR))
        self.callees: list[Any] = []
        self._declarations: dict[str, str] = {}
        self._entry: list[str] = []
        self._body: list[str] = []
        self._names = count()

    def source(self, name: str) -> str:
        head = f"define void @{name}(ptr %arguments, i64 %task, ptr %scratch) nounwind {{"
        return "\n".join([*self._declarations.values(), head, *self._entry, *self._body, "ret void", "}"])

    def write(self, instruction: str) -> None:
        self._body.append(instruction)

    def define(self, type: DType, instruction: str) -> Value:
        name = f"%v{next(self._names)}"
        self.write(f"{name} = {instruction}")
        return Value(self, type, name)

    def call(self, function: str, result: DType, *arguments: Value) -> Value:
        """Call `@name`, or the address in `%name`."""
        if function.startswith("@"):
            self._declarations[function] = f"declare {result} {function}({', '.join(str(a.type) for a in arguments)})"
        instruction = f"call {result} {function}({', '.join(map(str, arguments))})"
        if result != VOID:
            return self.define(result, instruction)
        self.write(instruction)
        return Value(self, VOID, "")

    # Values

    def value(self, x: Value | float, type: DType | None = None) -> Value:
        """`x` as a value of `type`, which is a 64-bit integer or a float32 unless given."""
        if isinstance(x, Value):
            if type and type.name != x.type.name:
                raise TypeError(f"expected {type.name}, got {x.type.name}")
            return x.spread(type.lanes) if type and type.lanes and not x.type.lanes else x
        type = type or (I64 if isinstance(x, int) else F32)
        if x == 0:
            return Value(self, type, "zeroinitializer")
        literal = _literal(x, type)
        return Value(self, type, f"splat ({type.name} {literal})" if type.lanes else literal)

    def constant(self, numbers: Sequence[float], scalar: DType) -> Value:
        elements = ", ".join(f"{scalar} {_literal(x, scalar)}" for x in numbers)
        return Value(self, scalar.times(len(numbers)), f"<{elements}>")

    def alike(self, a: Value | float, b: Value | float) -> tuple[Value, Value]:
        type = max((x.type for x in (a, b) if isinstance(x, Value)), key=lambda t: t.lanes, default=None)
        return self.value(a, type), self.value(b, type)

    def select(self, condition: Value, yes: Value | float, no: Value | float) -> Value:
        a, b = self.alike(yes, no)
        type = a.type.times(a.type.lanes or condition.type.lanes)
        return self.define(type, f"select {condition}, {self.value(a, type)}, {self.value(b, type)}")

    def max(self, x: Value | float, floor: Value | float) -> Value:
        """The larger. A NaN in `x` stays, and so it does in `min`."""
        a, b = self.alike(x, floor)
        return self.select(a < b, b, a)

    def min(self, x: Value | float, ceiling: Value | float) -> Value:
        a, b = self.alike(x, ceiling)
        return self.select(a > b, b, a)

    def maximum(self, a: Value, b: Value) -> Value:
        """The larger, or a NaN if either is one."""
        return self.select(b.differs(b), b, self.max(a, b))

    def zeros(self, scalar: DType = F32) -> Value:
        return self.value(0, scalar.times(self.lanes))

    def variable(self, first: Value | float) -> Variable:
        return Variable(self.value(first))

    def stack(self, element: DType, count: int = 1) -> Pointer:
        """Memory on the stack, for small tables."""
        name = f"%v{next(self._names)}"
        self._entry.append(f"{name} = alloca [{count} x {element}], align {64 if count > 8 else 8}")
        return Pointer(Value(self, PTR, name), element)

    def strip(self, start: Index = 0, stop: Index | None = None, lanes: int = 0) -> Strip:
        """The vector that begins at `start`, cut short at `stop`."""
        lanes = lanes or self.lanes
        if stop is None:
            return Strip(start, lanes)
        return Strip(start, lanes, self.constant(range(lanes), I32) < self.min(stop - start, lanes).to(I32))

    # Control flow

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._names)}" for _ in range(count)]

    def _jump(self, target: str, then: str) -> None:
        self.write(f"br label %{target}\n{then}:")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, done = self._labels(2)
        self.write(f"br {condition}, label %{body}, label %{done}\n{body}:")
        yield
        self._jump(done, done)

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """Loop until the function that this yields is called with a false condition."""
        head, done = self._labels(2)

        def as_long_as(condition: Value) -> None:
            (body,) = self._labels(1)
            self.write(f"br {condition}, label %{body}, label %{done}\n{body}:")

        self._jump(head, head)
        yield as_long_as
        self._jump(head, done)

    def range(self, first: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
        """A loop at run time. Its body is emitted once, so it must not `break`."""
        first, stop = (0, first) if stop is None else (first, stop)
        counter = self.variable(first)
        with self.repeat() as as_long_as:
            index = counter.value
            as_long_as(index < stop)
            yield index
            counter.value = self.define(I64, f"add nsw {index}, {self.value(step).name}")

    def blocks(self, total: Index, size: Index) -> Iterator[tuple[Value, Value]]:
        """The start and length of each block of at most `size`."""
        for start in self.range(0, total, size):
            yield start, self.min(total - start, size)

    def unrolled(self, total: Index, *sizes: int) -> Iterator[list[Value]]:
        """Indices in groups of the first size while they last, then of the next. The last size should be 1."""
        done: Index = 0
        for size in sizes:
            stop = total - (total - done) % size
            for first in self.range(done, stop, size):
                yield [first + i for i in range(size)]
            done = stop

    def strips(self, total: Index, ragged: bool = True, lanes: int = 0) -> Iterator[Strip]:
        """Each vector of `total` elements. Unless told that none is ragged, this emits the body again for the last."""
        lanes = lanes or self.lanes
        whole = total - total % lanes
        short = isinstance(whole, int) and whole <= _UNROLLED * self.lanes
        for start in range(0, cast(int, whole), lanes) if short else self.range(0, whole, lanes):
            yield Strip(start, lanes)
        if total != whole if isinstance(total, int) else ragged:
            with self.when(self.value(whole) < total):
                yield self.strip(whole, total, lanes)

    def pieces(self, total: int) -> Iterator[Strip]:
        """Whole vectors, then the rest in ever narrower ones, which is cheaper than a mask."""
        yield from self.strips(start := total - total % self.lanes)
        for lanes in (self.lanes >> level for level in range(1, self.lanes.bit_length())):
            if total & lanes:
                yield Strip(start, lanes)
                start += lanes

    def opaque(self, pointer: _P) -> _P:
        """The same address, which LLVM can no longer see through. It costs no instruction."""
        return pointer.at(self.define(PTR, f'call ptr asm "", "=r,0"({pointer.address}) readnone'))

    def any(self, conditions: Value) -> Value:
        return self.call(f"@llvm.vector.reduce.or.{conditions.type.suffix}", BOOL, conditions)


def transpose(vectors: Sequence[Value]) -> list[Value]:
    """Of a square, by exchanging the corners of ever smaller blocks."""
    rows, lanes = list(vectors), len(vectors)
    for size in (lanes >> level for level in range(1, lanes.bit_length())):
        low = [j + (lanes - size) * bool(j & size) for j in range(lanes)]
        for i in (i for i in range(lanes) if not i & size):
            a, b = rows[i], rows[i + size]
            rows[i], rows[i + size] = a.shuffle(low, b), a.shuffle([j + size for j in low], b)
    return rows


def four_totals(vectors: Sequence[Value], combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """The sums of four vectors as one of four lanes, in far fewer shuffles than four reductions take."""
    lanes = vectors[0].type.lanes

    def fold(a: Value, b: Value, run: int) -> Value:
        picks = [i - i % (2 * run) + i % run + lanes * (i // run % 2) for i in range(lanes)]
        return combine(a.shuffle(picks, b), a.shuffle([pick + run for pick in picks], b))

    total = fold(fold(vectors[0], vectors[1], 1), fold(vectors[2], vectors[3], 1), 2)
    while (half := total.type.lanes // 2) >= 4:
        total = combine(total.shuffle(range(half)), total.shuffle(range(half, 2 * half)))
    return total


def _literal(x: float, type: DType) -> str:
    if not type.real:
        return str(int(x))
    code = type.numpy.char  # LLVM wants the digits of a double that the type holds exactly
    return "0x" + struct.pack(">d", *struct.unpack(code, struct.pack(code, x))).hex()
