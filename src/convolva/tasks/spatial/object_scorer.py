"""How well objects are found: COCO's mean average precision, and the counts at the model's threshold."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from convolva.data.records import Instance, counted
from convolva.tasks.calibration import Claims
from convolva.tasks.config import Config, Settings
from convolva.tasks.evaluation import Evaluation, Interval
from convolva.tasks.operating_points import Candidates
from convolva.tasks.scorer import Outcome, Scorer, Statistic, Yardstick, bootstrap_interval, widened
from convolva.tasks.spatial.matching import RECALLS, Matches, boxes_of, iou_of, match
from convolva.tasks.spatial.objects import DetectedObject
from convolva.tasks.spatial.scoring import mean, mean_boxes, unknown_classes, worst

if TYPE_CHECKING:
    from convolva.tasks.decoder import Decoder, Predictions

LOWEST_THRESHOLD = 0.05  # a weak model does not make up its count with guesses
_ROUNDS = 100


class ObjectScorer(Scorer[Settings]):
    decoder_type: ClassVar[type[Decoder[Any]]]
    measure: ClassVar = "IoU"  # of `similarity`
    headlines: ClassVar = "mAP50-95", "mAP50"  # the names of the mean over all its levels, and of the lowest

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.found: list[Sequence[DetectedObject]] = []
        self._matches: Matches | None = None

    def keep(self, predictions: Predictions) -> None:
        self.found += [result.objects for result in predictions.results(threshold=0)]
        self._matches = None

    def metrics(self) -> dict[str, float]:
        return self._means(self.matches().precision)

    def evaluate(self) -> Evaluation:
        samples = self.samples
        notes = unknown_classes(
            (name for sample in samples for name in sample.classes), self.config.names, "count as missed"
        )
        names, matches = self._names(), self.matches()
        labelled, (found, right) = matches.labelled, self._tally()
        missed, added = (labelled - right).sum(1), (found - right).sum(1)
        guessed = match(self.guesses(), samples, names, self.shapes, self.similarity)
        counts = labelled.sum(1)
        return Evaluation(
            task=self.config.task,
            images=len(samples),
            metrics=self._means(matches.precision) | self.counting(labelled, found, right),
            intervals=_intervals(matches, found, right, self.counting, self.headlines) if labelled.any() else {},
            per_name={
                name: self._means(matches.precision[..., label])
                | self.counting(labelled[:, [label]], found[:, [label]], right[:, [label]])
                for label, name in enumerate(names)
                if labelled[:, label].any() or found[:, label].any()
            },
            guess="always each class's mean box in the other images, and the median count",
            guess_metrics=self._means(guessed.precision) | {"count_error": mean(abs(counts - np.median(counts)))},
            worst=worst(
                [sample.name for sample in samples],
                missed + added,
                lambda row: f"{counts[row]} labelled, {missed[row]} missed, {counted(added[row], 'false positive')}",
            ),
            details={"threshold": self.config.threshold, "curve": _curve(matches, names, self.measure)},
            notes=notes,
        )

    def claims(self) -> Claims:
        matches = self.matches()
        scored = ~matches.excused[0]
        return Claims(matches.score[scored], matches.right[0, scored])

    def yardstick(self) -> Yardstick:
        return Yardstick(
            self.headlines[1:], ("recall", "precision"), "recall", support="labelled", errors=("count_error",)
        )

    def resampling(self) -> Statistic:
        return lambda rows: float(self.matches().resampled(rows).mean())

    def outcomes(self) -> list[Outcome]:
        names, labelled, (found, right) = self._names(), self.matches().labelled, self._tally()
        gists = (
            frozenset((names[label], some[label], hits[label]) for label in np.flatnonzero(some))
            for some, hits in zip(found, right, strict=True)
        )
        return list(map(Outcome, gists, (labelled + found - 2 * right).sum(1).tolist()))

    def candidates(self) -> dict[str, Candidates]:
        matches = self.matches()
        rows = (np.flatnonzero((matches.label == label) & ~matches.excused[0]) for label in itertools.count())
        return {
            name: Candidates(matches.score[own], matches.right[0, own], labelled)
            for name, own, labelled in zip(self.config.names, rows, matches.labelled.sum(0), strict=False)
        }

    def fitted_metrics(self) -> tuple[str, ...]:
        return ("found",)

    def threshold(self) -> float:
        """The threshold at which as many objects are found as were labelled, so that a count leans neither way."""
        matches = self.matches()
        labelled = matches.labelled.sum()
        if not labelled:
            return self.config.threshold
        scores = np.pad(matches.score[~matches.excused[0]], (0, labelled + 1))
        between = (scores[labelled - 1] + scores[labelled]) / 2
        return round(max(float(between), LOWEST_THRESHOLD), 4)

    def _tally(self) -> tuple[np.ndarray, np.ndarray]:
        return self.matches().tally(self.decoder_type(self.config).thresholds)

    def _names(self) -> list[str]:
        unknown = {name for sample in self.samples for name in sample.classes} - set(self.config.names)
        return [*self.config.names, *sorted(unknown)]

    def matches(self) -> Matches:
        self._matches = self._matches or match(self.found, self.samples, self._names(), self.shapes, self.similarity)
        return self._matches

    def shapes(self, image: int, objects: Sequence[DetectedObject] | Sequence[Instance]) -> Any:
        """What objects and labels are matched by."""
        return boxes_of(image, objects)

    def similarity(self, found: Any, truth: Any, crowd: list[bool]) -> np.ndarray:
        return iou_of(found, truth, crowd)

    def guesses(self) -> list[list[DetectedObject]]:
        """The baseline's objects in each image."""
        objects = [sample.objects for sample in self.samples]
        boxes = {
            name: mean_boxes([[one for one in some if one.label == name] for some in objects], self.placements)
            for name in {one.label for some in objects for one in some}
        }
        return [[DetectedObject(name, 1.0, own[row]) for name, own in boxes.items()] for row in range(len(objects))]

    def _means(self, precision: np.ndarray) -> dict[str, float]:
        return _mean_precisions(precision, self.headlines)

    def counting(self, labelled: np.ndarray, found: np.ndarray, right: np.ndarray) -> dict[str, float]:
        """From counts (images, classes). `count_error` is by how many objects an image's count is off, on average."""
        return {
            "precision": right.sum() / found.sum() if found.any() else np.nan,
            "recall": right.sum() / labelled.sum() if labelled.any() else np.nan,
            "found": int(found.sum()),
            "labelled": int(labelled.sum()),
            "count_error": mean(abs(found.sum(1) - labelled.sum(1))),
        }


def _mean_precisions(precision: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    return dict(zip(names, (mean(precision), mean(precision[0])), strict=True))


def _intervals(
    matches: Matches,
    found: np.ndarray,
    right: np.ndarray,
    figures: Callable[..., dict[str, float]],
    names: Sequence[str],
) -> dict[str, Interval]:
    count = len(found)
    draws = np.array(
        [matches.resampled(rows) for rows in np.random.default_rng(0).integers(count, size=(_ROUNDS, count))]
    )
    spreads, labelled = dict(zip(names, (draws.mean(1), draws[:, 0]), strict=True)), matches.labelled.sum()

    def mean_precision(name: str) -> Interval:
        low, high = np.nanpercentile(spreads[name], (2.5, 97.5))
        return widened((low, high), round(_mean_precisions(matches.precision, names)[name] * labelled), labelled)

    def counting(name: str) -> Interval:
        return bootstrap_interval(lambda rows: figures(matches.labelled[rows], found[rows], right[rows])[name], count)

    shares = {"threat_score": labelled + found.sum() - right.sum(), "precision": found.sum(), "recall": labelled}
    shares = {name: shares[name] for name in figures(matches.labelled, found, right) if name in shares}
    return (
        {name: mean_precision(name) for name in spreads}
        | {name: widened(counting(name), right.sum(), total) for name, total in shares.items() if total}
        | {"count_error": counting("count_error")}
    )


def _curve(matches: Matches, names: Sequence[str], measure: str) -> dict[str, object]:
    lines = {name: line for name, line in zip(names, matches.precision[0].T, strict=True) if not np.isnan(line[0])}
    return {"x_name": "recall", "y_name": f"precision at {measure} 0.5", "x": RECALLS, "lines": lines}
