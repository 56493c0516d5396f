"""A model's figures on some labelled images, as `eval` prints them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec
import numpy as np
from rich.cells import cell_len, set_cell_size

from convolva.tasks.decoder import plain

Interval = tuple[float, float]  # 95% confidence
# Whose answers were scored: the saved model's, or else those of models that had not yet learned from the image.
Answers = Literal["saved", "out-of-fold", "before-refit"]

WITHOUT_SIMILAR = "without_similar"  # in `details`: the images, metrics and intervals of a second score
GROUPS = "groups"  # likewise: how many the images are in, where that widens the intervals
OPERATING_POINTS = "operating_points"  # likewise
TRIVIAL = "trivial_metrics"  # likewise: those that are not worth showing

_SPLITS = {"train": "Training", "val": "Validation", "test": "Test"}


@dataclass(frozen=True)
class Mistake:
    image: str
    badness: float  # in the task's own measure
    message: str


@dataclass(frozen=True)
class Ruling:
    """The report's verdict in short."""

    approved: bool
    problems: Sequence[str]
    notes: Sequence[str]  # what falls short of being a problem

    def lines(self) -> list[str]:
        reasons = [*(f"Problem: {text}" for text in self.problems), *(f"Note: {text}" for text in self.notes)]
        return [f"Verdict: {'approved' if self.approved else 'not approved'}.", *reasons]

    def __str__(self) -> str:
        return "\n  ".join(self.lines())


@dataclass(frozen=True)
class Evaluation:
    """The fields are the keys that `eval --json` prints."""

    task: str
    images: int
    metrics: Mapping[str, float]  # the first is the headline
    intervals: Mapping[str, Interval]
    per_name: Mapping[str, Mapping[str, int | float]]  # the figures of each class or point
    guess: str  # the baseline, in words: "always the commonest class, hat"
    guess_metrics: Mapping[str, float]
    worst: Sequence[Mistake]
    details: Mapping[str, Any] = field(default_factory=dict)  # the task's own, such as a confusion matrix or a curve
    split: str = "all"
    notes: Sequence[str] = ()
    answers: Answers = "saved"
    fitted: tuple[str, ...] = ()  # metrics that a threshold or the calibration was fitted to, on these very images
    verdict: Ruling | None = None

    def json(self) -> dict[str, Any]:
        return plain(self)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Evaluation:
        """An interval that could not be computed is left out."""
        typed = {
            "metrics": with_nans(fields["metrics"]),
            "intervals": {name: ends for name, ends in fields["intervals"].items() if None not in ends},
            "per_name": {name: with_nans(figures) for name, figures in fields["per_name"].items()},
            "guess_metrics": with_nans(fields["guess_metrics"]),
            "worst": [with_nans(mistake) for mistake in fields["worst"]],
        }
        return msgspec.convert({**fields, **typed}, cls)

    @property
    def trivial(self) -> Collection[str]:
        return self.details.get(TRIVIAL, ())

    @property
    def shown(self) -> dict[str, float]:
        return {name: value for name, value in self.metrics.items() if name not in self.trivial}

    @property
    def columns(self) -> list[str]:
        """The figures of each class or point that are shown."""
        return list(dict.fromkeys(name for row in self.per_name.values() for name in row if name not in self.trivial))

    def without_intervals(self, names: Collection[str]) -> Evaluation:
        """For figures that say nothing of new images."""
        return replace(self, intervals={name: ends for name, ends in self.intervals.items() if name not in names})

    def headline(self) -> str:
        """The metrics with their intervals, and the baseline to hold them against."""
        width = max(map(len, self.shown))
        lines = [self._scored()]
        for name, value in self.shown.items():
            line = f"  {name:<{width}} {cell(value):>7}"
            if name in self.intervals:
                line += "   95% interval {:.3f} to {:.3f}".format(*self.intervals[name])
            if name in self.fitted:
                line += "   fitted on these images, so not a test"
            lines.append(line + (f"   baseline {self.guess_metrics[name]:.3f}" if name in self.guess_metrics else ""))
        return "\n".join([*lines, f"  The baseline is {self.guess}.", *(f"  {note}" for note in self.notes)])

    def _scored(self) -> str:
        how = ", out of fold" if self.answers == "out-of-fold" else ""
        return f"{_SPLITS.get(self.split, 'All')} images: {self.images:,}{how}"

    def _table(self) -> list[list[str]]:
        """A header, and a row for each class or point."""
        columns = self.columns
        return [["", *columns], *([name, *(cell(row.get(c)) for c in columns)] for name, row in self.per_name.items())]

    def _worst(self) -> list[str]:
        return [f"{mistake.image}: {mistake.message}" for mistake in self.worst[:5]]

    def _repr_html_(self) -> str:
        from convolva.tasks import notebook

        def interval(name: str) -> str:
            if name in self.intervals:
                return "{:.3f} to {:.3f}".format(*self.intervals[name])
            return "fitted on these images" if name in self.fitted else "-"

        metrics = (
            [name, cell(v), interval(name), cell(self.guess_metrics.get(name))] for name, v in self.shown.items()
        )
        header, *rows = self._table()
        parts = [notebook.heading(self._scored()), notebook.table(["", "value", "95% interval", "baseline"], metrics)]
        parts += [notebook.soft(" ".join([f"The baseline is {self.guess}.", *self.notes]))]
        parts += [notebook.table(header, rows)] if self.columns else []
        parts += [notebook.heading("Worst images"), notebook.bullets(self._worst())] if self.worst else []
        if self.verdict:
            verdict, *reasons = self.verdict.lines()
            parts += [notebook.heading(verdict), notebook.bullets(reasons)]
        return notebook.html(*parts)

    def __str__(self) -> str:
        columns, rows = self.columns, self._table()
        first, *widths = (max(map(cell_len, column)) for column in zip(*rows, strict=True))
        # A Chinese or Japanese letter takes two columns.
        table = ["  ".join(["", set_cell_size(name, first), *map(str.rjust, cells, widths)]) for name, *cells in rows]
        worst = [f"  {line}" for line in self._worst()]
        parts = [[self.headline()], table if columns else [], ["Worst images:", *worst] if worst else []]
        return "\n\n".join("\n".join(part) for part in [*parts, [str(self.verdict or "")]] if any(part))


def with_nans(figures: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has null in their place."""
    return {name: np.nan if value is None else value for name, value in figures.items()}


def cell(value: float | None) -> str:
    if value is None or np.isnan(value):
        return "-"
    return f"{value:,}" if isinstance(value, int | np.integer) else f"{value:.3f}"
