"""How good a localizer is: the overlap of its boxes, and how often presence and class are right."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from convolva.data.records import Dataset, Finding, Instance, Sample, counted, largest
from convolva.tasks.calibration import Claims
from convolva.tasks.evaluation import TRIVIAL, Evaluation
from convolva.tasks.localize.decoder import Localization
from convolva.tasks.localize.settings import LocalizeSettings
from convolva.tasks.operating_points import Candidates
from convolva.tasks.scorer import THRESHOLDS, Outcome, Scorer, Statistic, Yardstick, proportion_interval
from convolva.tasks.spatial.boxes import iou
from convolva.tasks.spatial.scoring import intervals, mean, mean_boxes, unknown_classes, worst

if TYPE_CHECKING:
    from convolva.data.resize import Placement
    from convolva.tasks.config import Config
    from convolva.tasks.decoder import Predictions


class LocalizeScorer(Scorer[LocalizeSettings]):
    settings_type = LocalizeSettings

    @staticmethod
    def prepare(dataset: Dataset) -> Dataset:
        dataset = dataset.as_boxes()
        several = tuple(sample.name for sample in dataset.samples if len(sample.classes) > 1)
        if not several:
            return dataset
        samples = tuple(
            replace(sample, instances=(one,)) if (one := largest(sample.objects)) else sample
            for sample in dataset.samples
        )
        message = (
            f"several boxes in {counted(len(several), 'image')} of {len(samples):,}: localize uses the largest in "
            "each. To find them all, use --task detect"
        )
        finding = Finding("several-boxes", message, several)
        return replace(dataset, samples=samples, findings=(*dataset.findings, finding))

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._results: list[Localization] = []
        self._presence: list[np.ndarray] = []
        self._likeliest: list[np.ndarray] = []

    def keep(self, predictions: Predictions) -> None:
        self._results += predictions.results()
        self._presence.append(predictions.arrays["presence"])
        self._likeliest.append(predictions.arrays["classes"].argmax(1))

    def metrics(self) -> dict[str, float]:
        return _means(_figures(self._results, self.samples))

    def evaluate(self) -> Evaluation:
        results, samples = self._results, self.samples
        truth = [largest(sample.objects) for sample in samples]
        notes = unknown_classes((one.label for one in truth if one), self.config.names, "count as wrong")
        if _all_present(samples):
            notes.append("Every image has an object, so the score says nothing of images without one.")
        figures = _figures(results, samples)
        verdicts = {name: figures[name][~np.isnan(figures[name])] for name in ("presence_accuracy", "class_accuracy")}
        labels = np.array([one.label if one else None for one in truth])
        guess, guesses = _guess(self.placements, truth)
        return Evaluation(
            task=self.config.task,
            images=len(samples),
            metrics=_means(figures),
            intervals=intervals({"iou": figures["iou"]})
            | {name: proportion_interval(int(hits.sum()), len(hits)) for name, hits in verdicts.items() if len(hits)},
            per_name={
                name: {"images": int(np.sum(labels == name))}
                | _means({figure: values[labels == name] for figure, values in figures.items()})
                for name in sorted({one.label for one in truth if one})
            },
            guess=guess,
            guess_metrics=_means(_figures(guesses, samples)),
            worst=worst(
                [sample.name for sample in samples],
                _badness(figures),
                lambda row: _mistake(results[row], truth[row], figures["iou"][row]),
            ),
            details={"curve": _curve(figures["iou"]), TRIVIAL: self.trivial_metrics(samples, _means(figures))},
            notes=notes,
        )

    def claims(self) -> Claims:
        present = np.array([bool(sample.objects) for sample in self.samples])
        scored = present | np.array([not sample.boxed for sample in self.samples])
        return Claims(np.concatenate(self._presence)[scored], present[scored])

    def yardstick(self) -> Yardstick:
        decisions = "presence_accuracy", "class_accuracy"
        return Yardstick(judged=("iou",), floors=("iou",), by_name="class_accuracy", decisions=decisions)

    def resampling(self) -> Statistic:
        overlaps = _figures(self._results, self.samples)["iou"]
        return lambda rows: mean(overlaps[rows])

    def outcomes(self) -> list[Outcome]:
        figures = _figures(self._results, self.samples)
        gists = zip((result.label for result in self._results), (figures["iou"] >= 0.5).tolist(), strict=True)
        return list(map(Outcome, gists, _badness(figures).tolist()))

    def candidates(self) -> dict[str, Candidates]:
        scores, likeliest = np.concatenate(self._presence), np.concatenate(self._likeliest)
        truth = np.array([one.label if (one := largest(sample.objects)) else "" for sample in self.samples])
        return {
            name: Candidates(scores[likeliest == label], truth[likeliest == label] == name, np.sum(truth == name))
            for label, name in enumerate(self.config.names)
        }

    def fitted_metrics(self) -> tuple[str, ...]:
        return ("presence_accuracy",) if 0 < self.claims().right.mean() < 1 else ()

    def trivial_metrics(self, samples: Sequence[Sample], metrics: Mapping[str, float]) -> tuple[str, ...]:
        """A missed object lowers both, and that is worth showing."""
        foregone = {"presence_accuracy": _all_present(samples), "class_accuracy": len(self.config.names) == 1}
        return tuple(name for name in foregone if foregone[name] and metrics.get(name) == 1)

    def threshold(self) -> float:
        """The threshold that gets presence right most often, where the images show both cases."""
        claims = self.claims()
        scores, present = claims.scores, claims.right
        if present.all() or not present.any():
            return self.config.threshold
        return float(max(THRESHOLDS, key=lambda threshold: np.sum((scores >= threshold) == present)))


def _all_present(samples: Sequence[Sample]) -> bool:
    return all(sample.boxed for sample in samples)


def _figures(results: Sequence[Localization], samples: Sequence[Sample]) -> dict[str, np.ndarray]:
    """A value for each image, NaN where it does not apply. A missed object has no overlap and the wrong class."""
    overlap, presence, label = np.full((3, len(samples)), np.nan)
    for row, (result, sample) in enumerate(zip(results, samples, strict=True)):
        if truth := largest(sample.objects):
            overlap[row] = iou(np, np.array(result.box), np.array(truth.box)) if result.present else 0
            label[row] = result.label == truth.label
        if truth or not sample.boxed:
            presence[row] = result.present == (truth is not None)
    return {"iou": overlap, "presence_accuracy": presence, "class_accuracy": label}


def _badness(figures: dict[str, np.ndarray]) -> np.ndarray:
    """A false alarm or a miss is worse than any box, and a wrong class adds to a poor one."""
    return np.sum([np.nan_to_num(1 - values) for values in figures.values()], 0)


def _means(figures: dict[str, np.ndarray]) -> dict[str, float]:
    return {name: mean(values) for name, values in figures.items()}


def _guess(places: Sequence[Placement], truth: Sequence[Instance | None]) -> tuple[str, list[Localization]]:
    if not (labels := Counter(one.label for one in truth if one)):
        return "always nothing", [Localization("", False, None, 0, None)] * len(truth)
    label, boxes = labels.most_common(1)[0][0], mean_boxes([[one] if one else [] for one in truth], places)
    guesses = [Localization("", True, label, 1, box) for box in boxes]
    return f"always the other images' mean box and the commonest class, {label}", guesses


def _mistake(result: Localization, truth: Instance | None, overlap: float) -> str:
    if truth is None:
        return f"nothing, taken for {result.label} ({result.score:.0%})"
    if not result.present:
        return f"{truth.label}, missed ({result.score:.0%})"
    return truth.label + (f", taken for {result.label}" if result.label != truth.label else "") + f", IoU {overlap:.2f}"


def _curve(overlaps: np.ndarray) -> dict[str, object]:
    levels, known = np.linspace(0, 1, 51), overlaps[~np.isnan(overlaps)]
    lines = {"all": (known[:, None] >= levels).mean(0)} if len(known) else {}
    return {"x_name": "IoU", "y_name": "share of objects with at least this IoU", "x": levels, "lines": lines}
