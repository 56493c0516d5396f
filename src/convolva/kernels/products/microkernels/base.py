"""The contract between a microkernel and the routines that are built around it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from convolva.host.precision import Precision
from convolva.kernels.compiler.dtypes import DType
from convolva.kernels.compiler.emit import Emitter, Index, Pointer, Value, Variable
from convolva.kernels.compiler.images import Matrix
from convolva.kernels.compiler.isa import InstructionSet
from convolva.kernels.compiler.rounding import Count, ceil_div
from convolva.kernels.products.packing import WORD, PanelWidth


@dataclass(frozen=True)
class Microkernel(ABC):
    """How a tile of a matrix product is summed in registers, and how its operands are packed for that.

    A subclass is an arithmetic. An instance is that arithmetic on one instruction set, and a fixed parameter of every
    routine that multiplies.
    """

    isa: InstructionSet = field(repr=False)  # a routine's symbol has it already
    rows: int  # of the tile: MR
    vectors: int  # registers across the tile
    rate: float  # multiply-adds in the time of one in float32
    packing_cost: float = 0  # of one value of a left operand, in the unit of `InstructionSet.costs`
    processor: str = ""  # by its name in LLVM, if only that one has this rate

    operand: ClassVar[DType]
    accumulator: ClassVar[DType]
    precision: ClassVar[Precision]  # the strictest that it meets
    block: ClassVar[int] = 1024  # the most terms summed in registers: KC. Blocks are added up in float32
    scales: ClassVar[int] = 0  # words that follow each block of a packed line
    # Where there are scales: the variance that rounding adds to a sum, over the square of the product of its two.
    rounding_variance: ClassVar[float] = 0
    balanced: ClassVar[bool] = False  # whether weights are divided by their `balance`, and activations multiplied

    # The tile

    @property
    def panel(self) -> int:
        """Columns across the tile: NR."""
        return self.vectors * self.isa.lanes

    def heights(self, of_panel: bool = False) -> tuple[int, ...]:
        """The tile's rows, then those of ever shorter tiles for what is left over.

        For the rows `of_panel`, it gives up a row if that leaves nothing over.
        """
        rows = self.rows - (of_panel and self.rows > 4 and self.panel % (self.rows - 1) == 0)
        return rows, *(1 << level for level in reversed(range((rows - 1).bit_length())))

    def tiles(self, rows: Value, columns: Value) -> Value:
        """How many there are in a product."""
        return ceil_div(rows, self.rows) * ceil_div(columns, self.panel)

    def cost(self, columns: int) -> float:
        """Of one term of one row, in float32 multiply-adds. A narrow tile waits for its loads, which take as long."""

        def of_tile(vectors: int) -> float:
            return max(vectors / self.rate, (1 + vectors / self.rows) / self.terms_per_word) if vectors else 0

        whole, rest = columns // self.panel, self.last_panel(columns).vectors
        return (whole * of_tile(self.vectors) + of_tile(rest)) * self.isa.lanes

    def last_panel(self, columns: int) -> PanelWidth:
        """What is left of `columns` after the whole panels."""
        return PanelWidth(ceil_div(columns % self.panel, self.isa.lanes), self.isa.ragged(columns))

    # Packing

    @property
    def terms_per_word(self) -> int:
        return WORD.bits // self.operand.bits

    def depth(self, terms: Count) -> Count:
        """The words that these terms fill."""
        return ceil_div(terms, self.terms_per_word)

    def line_words(self, terms: Count) -> Count:
        """The length of a packed line, with its scales."""
        return self.depth(terms) + ceil_div(terms, self.block) * self.scales

    def reads(self, dtype: DType) -> bool:
        """Whether rows of this type are a left operand as they lie, without `pack_rows`."""
        return dtype == self.operand and not self.scales

    def known_length(self, terms: int) -> int:
        """`terms`, if rows of that length are worth a `pack_rows` of their own. Otherwise 0."""
        return 0

    @abstractmethod
    def pack_rows(
        self, e: Emitter, known: int, source: Matrix, count: Index, terms: Value, balance: Pointer, target: Matrix
    ) -> None:
        """Emit the packing of `count` rows of a left operand, of any length. `known` is their `known_length`.

        Each term is multiplied by its `balance`, which may be null unless this microkernel is `balanced`.
        """

    @abstractmethod
    def pack_columns(
        self, e: Emitter, width: PanelWidth, source: Matrix, terms: Value, columns: Index, target: Matrix
    ) -> None:
        """Emit the packing of one block of one panel. Lanes past the last of the `columns` are written too."""

    # Arithmetic

    @abstractmethod
    def multiply_add(self, total: Value, a: Value, b: Value) -> Value:
        """`total` plus, in each lane, the dot product of two words."""

    def accumulate(
        self,
        tile: Sequence[Sequence[Variable]],
        depth: Value,
        left: Callable[[int, Value], Value],
        right: Callable[[Value], Sequence[Value]],
    ) -> None:
        """Emit the inner loop. `left(i, k)` is word `k` of row `i` in every lane, and `right(k)` that of the panel."""
        for k in depth.e.range(depth):
            self.add_word(tile, k, left, right)

    def add_word(
        self,
        tile: Sequence[Sequence[Variable]],
        k: Value,
        left: Callable[[int, Value], Value],
        right: Callable[[Value], Sequence[Value]],
    ) -> None:
        weights = right(k)
        for i, totals in enumerate(tile):
            a = left(i, k)
            for total, b in zip(totals, weights, strict=True):
                total.value = self.multiply_add(total.value, a, b)

    @abstractmethod
    def finish(self, total: Value, row_scale: Callable[[int], Value], column_scale: Callable[[int], Value]) -> Value:
        """One register of a summed tile, as float32. The two functions load that one of each operand's `scales`."""
