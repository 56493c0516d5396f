"""A model's predictions on some images, held against their labels."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from convolva import tasks
from convolva.data.records import counted
from convolva.errors import InputError
from convolva.tasks.evaluation import GROUPS, OPERATING_POINTS, WITHOUT_SIMILAR, Answers, Evaluation, cell
from convolva.tasks.operating_points import operating_points
from convolva.tasks.scorer import ACROSS_FOLDS, design_effect, inflated

if TYPE_CHECKING:
    from convolva.data.records import Sample
    from convolva.data.store import Store
    from convolva.tasks.config import Config
    from convolva.tasks.decoder import Predictions, Result
    from convolva.tasks.scorer import Scorer

NEGLIGIBLE = 0.02  # the share of the scored images that may leak without changing a score much
_NOTABLE = 1.2  # times the variance

_ANSWERS = {
    "out-of-fold": "These answers are out of fold: each is from a model that was fitted without its image. The saved "
    "model was then fitted to all of them, so `predict` does better on these files than it will on new ones.",
    "before-refit": "These answers are from before the last layer was fitted once more, to these images too. So "
    "`predict` does better on these files than it will on new ones.",
}


@dataclass(frozen=True)
class Scored:
    """Some images of a store, with a model's predictions and its score on them."""

    store: Store
    indices: np.ndarray
    batches: Sequence[Predictions]
    evaluation: Evaluation
    scorer: Scorer[Any]

    @classmethod
    def of(
        cls, config: Config, store: Store, indices: np.ndarray, batches: Iterable[Predictions], split: str
    ) -> Scored:
        batches = list(batches)
        scorer = tasks.named(config.task).scorer.over(config, batches, store.samples_at(indices))
        evaluation, candidates = scorer.evaluate(), scorer.candidates()
        details = {**evaluation.details, **({OPERATING_POINTS: operating_points(candidates)} if candidates else {})}
        return cls(store, indices, batches, replace(evaluation, split=split, details=details), scorer)

    @property
    def samples(self) -> list[Sample]:
        return self.store.samples_at(self.indices)

    def result(self, row: int) -> Result:
        """The prediction for `indices[row]`."""
        for predictions in self.batches:
            if row < len(predictions.images):
                return predictions.result(row)
            row -= len(predictions.images)
        raise IndexError(row)

    def among(self, kept: np.ndarray) -> Scored:
        """Scored anew, on the rows that are marked."""
        masks = np.split(kept, np.cumsum([len(batch.images) for batch in self.batches]))
        batches = (batch[np.flatnonzero(here)] for batch, here in zip(self.batches, masks, strict=False) if here.any())
        anew = Scored.of(self.scorer.config, self.store, self.indices[kept], batches, self.evaluation.split)
        return anew.by(self.evaluation.answers)

    def also_without(self, flattering: np.ndarray, where: str = "an earlier split") -> Scored:
        """With a second score, which leaves out these images of the store: they resemble ones that were learned."""
        kept = ~np.isin(self.indices, flattering)
        if kept.all():
            return self
        count, where = int(kept.sum()), "another fold" if self.evaluation.answers == "out-of-fold" else where
        second: dict[str, Any] = {"images": count, "metrics": {}, "intervals": {}}
        note = f"Every image looks much like one in {where}, so the figures may flatter."
        if count:
            note = f"Images that look much like one in {where}: {len(kept) - count:,}."
            with suppress(InputError):  # what is left may have no label that can be scored
                rest = self.among(kept).evaluation
                second |= {"metrics": rest.metrics, "intervals": rest.intervals}
                name, value = next(iter(rest.metrics.items()))
                note += f" On the other {count:,}, {name} is {cell(value)}."
        return self._with(details={**self.evaluation.details, WITHOUT_SIMILAR: second}).noting(note)

    def by(self, answers: Answers) -> Scored:
        scored = self._inflated(ACROSS_FOLDS) if answers == "out-of-fold" else self
        return self if answers == "saved" else scored._with(answers=answers).noting(_ANSWERS[answers])

    def in_groups(self, groups: np.ndarray) -> Scored:
        """With intervals for related images. `groups` is equal for the rows of one patient, clip or original."""
        if (count := len(np.unique(groups))) == len(groups):
            return self
        variance = design_effect(np.array([one.error for one in self.scorer.outcomes()], float), groups)
        note = f"The intervals allow for the images being in only {counted(count, 'group')}."
        if variance <= _NOTABLE:
            return self._inflated(variance)
        return self._inflated(variance)._with(details={**self.evaluation.details, GROUPS: count}).noting(note)

    def as_fitted(self) -> Scored:
        """On the images that chose the threshold and the calibration."""
        fitted = self.scorer.fitted_metrics()
        scored = replace(self, evaluation=self.evaluation.without_intervals(fitted))._with(fitted=fitted)
        if not (own := self.scorer.config.thresholds):
            return scored
        return scored.noting(
            f"The threshold of {', '.join(own)} was fitted to its recall here, which is no test of it."
        )

    def as_learned(self, learned: np.ndarray) -> Scored:
        """Where the model has learned from more than a few of the images, nothing follows for new ones."""
        return self._with(intervals={}) if learned.mean() > NEGLIGIBLE else self

    def noting(self, *notes: str) -> Scored:
        return self._with(notes=[*self.evaluation.notes, *notes])

    def _inflated(self, variance: float) -> Scored:
        metrics, intervals, errors = self.evaluation.metrics, {}, self.scorer.unbounded
        for name, ends in self.evaluation.intervals.items():
            low, high = inflated(ends, metrics[name], variance, share=name not in errors)
            intervals[name] = max(low, 0.0), high if name in errors else min(high, 1.0)
        return self._with(intervals=intervals)

    def _with(self, **fields: Any) -> Scored:
        return replace(self, evaluation=replace(self.evaluation, **fields))
