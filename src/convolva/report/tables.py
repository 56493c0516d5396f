"""The confusion matrix and the figures of each class, cut to what a reader can take in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

MOST_CLASSES = 20
MOST_PAIRS = 10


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


def columns_of(per_name: Mapping[str, Mapping[str, float]]) -> list[str]:
    return list(dict.fromkeys(column for figures in per_name.values() for column in figures))
