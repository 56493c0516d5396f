"""Two models on the same images. A paired interval is far narrower than two separate ones would suggest."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convolva.data.formats.data_frames import Data, source_of
from convolva.errors import InputError
from convolva.inference.scoring import Scored
from convolva.model.evaluating import gather_evidence
from convolva.model.predictor import Model, load
from convolva.report.evidence import Evidence
from convolva.report.metrics import metric
from convolva.tasks.decoder import plain
from convolva.tasks.evaluation import Interval
from convolva.tasks.scorer import ACROSS_FOLDS, Scorer, bootstrap_interval, design_effect, inflated

_ROUNDS = 400
_SHOWN = 10  # disagreements


@dataclass(frozen=True)
class Disagreement:
    image: str
    label: str  # what it is labelled as, in short
    answers: tuple[str, str]
    better: int | None  # which model is nearer the labels: 0, 1 or neither


@dataclass(frozen=True)
class Comparison:
    """The fields are the keys that `compare --json` prints."""

    models: tuple[str, str]
    split: str
    images: int
    metric: str
    values: tuple[float, float]
    difference: float  # the second's value less the first's
    interval: Interval
    better: int | None  # 0 or 1, where the whole interval is on that model's side
    disagreements: Sequence[Disagreement]  # those that matter most come first
    notes: Sequence[str]

    def json(self) -> dict[str, Any]:
        return plain(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """For a notebook."""
        printer.text(str(self))

    def __str__(self) -> str:
        width, (first, second) = max(map(len, self.models)), self.models
        lines = [f"{self.metric} on {self.images:,} images ({self.split})"]
        lines += [f"  {name:<{width}} {value:7.3f}" for name, value in zip(self.models, self.values, strict=True)]
        spread = "95% paired interval {:+.3f} to {:+.3f}".format(*self.interval)
        lines += [f"  {second} less {first}: {self.difference:+.3f}, {spread}", *(f"  {n}" for n in self.notes), ""]
        tie = "These images do not show that either is better."
        lines += [tie if self.better is None else f"{self.models[self.better]} is better."]
        wins = [sum(one.better == side for one in self.disagreements) for side in (0, 1)]
        tally = f"They disagree on {len(self.disagreements):,}: {first} wins {wins[0]:,}, and {second} {wins[1]:,}."
        lines += [tally if self.disagreements else "They agree on every image."]
        lines += [f"  {one.image} ({one.label}): {' | '.join(one.answers)}" for one in self.disagreements[:_SHOWN]]
        return "\n".join(lines + ["  --json lists them all."] * (len(self.disagreements) > _SHOWN))


def compare(
    first: Model | str | os.PathLike[str],
    second: Model | str | os.PathLike[str],
    data: Data,
    split: str | None = None,
    label_column: str | None = None,
) -> Comparison:
    """Score two models of one task on the images of `data` that neither has learned from.

    print(convolva.compare("run", "run-2", "new-photos/"))
    """
    a, b = (one if isinstance(one, Model) else load(one) for one in (first, second))
    if a.config.task != b.config.task:
        raise InputError(f"{a.title} does {a.config.task} and {b.title} does {b.config.task}. Give two of one task.")
    both = [_evidence(one, data, split, label_column, quiet=one is b) for one in (a, b)]
    names = set.intersection(*map(_fair, both))
    if not names:
        raise InputError(
            f"{source_of(data)} has no image that both models can be scored on and that neither has learned from. "
            "Give new images, or compare their validation answers with --split val."
        )
    kept = [np.array([sample.name in names for sample in one.scored.samples]) for one in both]
    x, y = (one.scored.among(rows) for one, rows in zip(both, kept, strict=True))
    name, other = (next(iter(one.evaluation.metrics)) for one in (x, y))
    if name != other:
        raise InputError(f"{a.title} is scored by {name} and {b.title} by {other}, so they cannot be compared.")
    values = x.evaluation.metrics[name], y.evaluation.metrics[name]
    interval = paired_interval(x.scorer, y.scorer, metric(name).share)
    variance = max(_design_effect(x, y, one.groups, rows) for one, rows in zip(both, kept, strict=True))
    variance *= ACROSS_FOLDS if "out-of-fold" in (x.evaluation.answers, y.evaluation.answers) else 1
    interval = inflated(interval, values[1] - values[0], variance, share=False)
    if metric(name).share:
        interval = max(interval[0], -1.0), min(interval[1], 1.0)
    low, high = sorted(both[0].sign * end for end in interval)
    titles = (a.title, b.title) if a.title != b.title else (f"{a.path or a.title} (1)", f"{b.path or b.title} (2)")
    notes = _notes(dict(zip(titles, (x.evaluation.notes, y.evaluation.notes), strict=True)))
    if left_out := max(one.evaluation.images for one in both) - len(names):
        notes.append(f"Images that one of them has learned from, or has no answer for, are left out: {left_out:,}.")
    better = 1 if low > 0 else 0 if high < 0 else None
    difference, disagreements = values[1] - values[0], _disagreements(x, y)
    return Comparison(
        titles, x.evaluation.split, len(names), name, values, difference, interval, better, disagreements, notes
    )


def paired_interval(first: Scorer[Any], second: Scorer[Any], share: bool) -> Interval:
    """For the second's headline metric less the first's, over the same images drawn again with replacement."""
    count, (before, after) = len(first.samples), (first.resampling(), second.resampling())
    low, high = bootstrap_interval(lambda rows: after(rows) - before(rows), count, _ROUNDS)
    if not share or math.isnan(low):
        return low, high
    # Resampling is too sure where they differ on few images, and sees no doubt at all where they differ on none.
    middle = (low + high) / 2
    return min(low - 1 / count, middle - 3 / count), max(high + 1 / count, middle + 3 / count)


def _evidence(model: Model, data: Data, split: str | None, label_column: str | None, quiet: bool) -> Evidence:
    try:
        return gather_evidence(model.subject(), data, split, label_column, quiet)
    except InputError as error:
        raise InputError(f"{model.title} cannot be scored. {error}") from error


def _design_effect(x: Scored, y: Scored, groups: np.ndarray | None, kept: np.ndarray) -> float:
    """Frames of one clip favour one model together, and so say less than as many separate images."""
    if groups is None or len(np.unique(groups[kept])) == kept.sum():
        return 1
    gains = [a.error - b.error for a, b in zip(x.scorer.outcomes(), y.scorer.outcomes(), strict=True)]
    return design_effect(np.array(gains, float), groups[kept])


def _notes(by_model: dict[str, Sequence[str]]) -> list[str]:
    """With its model's name, unless both have it."""
    shared = set.intersection(*map(set, by_model.values()))
    notes = (note if note in shared else f"{title}: {note}" for title, some in by_model.items() for note in some)
    return list(dict.fromkeys(notes))


def _fair(evidence: Evidence) -> set[str]:
    samples, learned = evidence.scored.samples, evidence.learned
    return {sample.name for row, sample in enumerate(samples) if learned is None or not learned[row]}


def _disagreements(x: Scored, y: Scored) -> list[Disagreement]:
    pairs = list(zip(x.scorer.outcomes(), y.scorer.outcomes(), strict=True))
    gains = {row: a.error - b.error for row, (a, b) in enumerate(pairs) if a.gist != b.gist}
    answers = [[result.describe() for batch in one.batches for result in batch.results()] for one in (x, y)]
    samples = x.samples
    return [
        Disagreement(
            samples[row].name,
            samples[row].describe(),
            (answers[0][row], answers[1][row]),
            int(gains[row] > 0) if gains[row] else None,
        )
        for row in sorted(gains, key=lambda row: -abs(gains[row]))
    ]
