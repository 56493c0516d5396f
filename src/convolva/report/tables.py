"""The confusion matrix and the figures of each class, cut to what a reader can take in."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from convolva.tasks.evaluation import Evaluation
    from convolva.tasks.scorer import Yardstick

MOST_CLASSES = 20
MOST_PAIRS = 10
_LONGEST_HEADER = 14  # letters
_ONE_LINE = 48  # letters of headers side by side


@dataclass(frozen=True)
class Confusion:
    names: Sequence[str]  # all of them, or else those that are confused most
    left_out: int
    cells: Counter[tuple[str, str]]  # by label and answer
    totals: Counter[str]  # by label
    pairs: Sequence[tuple[str, str]]  # the commonest mistakes

    @classmethod
    def of(cls, rows: Sequence[Mapping[str, Any]], order: Sequence[str]) -> Confusion:
        cells = Counter({(row["label"], row["predicted"]): row["images"] for row in rows})
        totals = Counter[str]()
        for (label, _), count in cells.items():
            totals[label] += count
        wrong = [pair for pair, _ in cells.most_common() if pair[0] != pair[1]]
        present = list(dict.fromkeys(name for pair in [*wrong, *cells] for name in pair))
        place = {name: index for index, name in enumerate(order)}
        names = sorted(present[:MOST_CLASSES], key=lambda name: place.get(name, len(order)))
        return cls(names, len(present) - len(names), cells, totals, wrong[:MOST_PAIRS])

    @property
    def headers(self) -> Literal["level", "upright", "numbered"]:
        """How the columns are named. A name is never cut, since many may differ only in the part that would go."""
        longest = max(map(len, self.names))
        if longest > _LONGEST_HEADER:
            return "numbered"
        return "level" if longest * len(self.names) <= _ONE_LINE else "upright"


@dataclass(frozen=True)
class ClassTable:
    columns: Sequence[str]  # first the one that the rows are sorted by
    rows: Mapping[str, Mapping[str, float]]  # the worst first

    @classmethod
    def of(cls, evaluation: Evaluation, yardstick: Yardstick) -> ClassTable:
        """Of two that are as bad, the one with more cases is surer to be so. Those without any come last."""
        per_name = evaluation.per_name

        def rank(name: str) -> tuple[float, float]:
            share = per_name[name][yardstick.by_name]
            return math.inf if math.isnan(share) else share, -per_name[name][yardstick.support]

        first = [name for name in (yardstick.by_name, yardstick.support) if name not in evaluation.trivial]
        columns = list(dict.fromkeys(first + evaluation.columns))
        return cls(columns, {name: per_name[name] for name in sorted(per_name, key=rank)})
