"""How good a classifier is.

The metrics are a few lines of NumPy each, checked against scikit-learn's, which take a second to import.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from convolva.errors import InputError
from convolva.tasks.calibration import UNCHANGED, Calibration, Claims, fit_temperature
from convolva.tasks.classify.decoder import TOP, UNSURE, ClassifyDecoder
from convolva.tasks.classify.labels import UNKNOWN, class_indices, label_matrix
from convolva.tasks.classify.settings import ClassifySettings
from convolva.tasks.evaluation import TRIVIAL, Evaluation, Mistake
from convolva.tasks.operating_points import Candidates
from convolva.tasks.scorer import (
    THRESHOLDS,
    WORST,
    Outcome,
    Scorer,
    Statistic,
    Yardstick,
    bootstrap_interval,
    proportion_interval,
    widened,
)

if TYPE_CHECKING:
    from convolva.data.records import Sample
    from convolva.tasks.config import Config
    from convolva.tasks.decoder import Predictions


class ClassifyScorer(Scorer[ClassifySettings]):
    settings_type = ClassifySettings

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._decoder = ClassifyDecoder(config)
        self._scores: list[np.ndarray] = []

    def keep(self, predictions: Predictions) -> None:
        self._scores.append(predictions.arrays["scores"])

    def metrics(self) -> dict[str, float]:
        scores, samples, names = np.concatenate(self._scores), self.samples, self.config.names
        if self.settings.multi_label:
            return _label_metrics(scores, label_matrix(samples, names), self.config.threshold)
        ranks = _ranks(scores, class_indices(samples, names))
        return {"accuracy": float(np.mean(ranks == 0)), "top5": float(np.mean(ranks < TOP))}

    def evaluate(self) -> Evaluation:
        scores, samples = np.concatenate(self._scores), self.samples
        given = {label for sample in samples for label in sample.labels}
        unknown = sorted(given - set(self.config.names))
        if unknown and len(unknown) == len(given):
            raise InputError(
                f"The model knows none of these images' classes ({_some(unknown)}). "
                f"Name them as the model does ({_some(self.config.names)})."
            )
        if self.settings.multi_label:
            evaluation, fate = self._evaluate_labels(scores, samples), "are not scored"
        else:
            evaluation, fate = self._evaluate_classes(scores, samples), "count as wrong"
        notes = [f"Classes that the model was not trained on {fate}: {_some(unknown)}."] if unknown else []
        if absent := [name for name in self.config.names if name not in given]:
            notes.append(f"The score says nothing of classes that have no image here: {_some(absent)}.")
        metrics = {**evaluation.metrics, "calibration_error": self.claims().error}
        details = {**evaluation.details, TRIVIAL: self.trivial_metrics(samples, metrics)}
        return replace(evaluation, metrics=metrics, notes=notes, details=details)

    def claims(self) -> Claims:
        scores, samples, names = np.concatenate(self._scores), self.samples, self.config.names
        if self.settings.multi_label:
            return Claims(scores.ravel(), label_matrix(samples, names).ravel())
        return Claims(scores.max(1), scores.argmax(1) == class_indices(samples, names))

    def yardstick(self) -> Yardstick:
        if self.settings.multi_label:
            return Yardstick(judged=("mAP",), floors=("f1",), by_name="recall", decisions=("f1",))
        return Yardstick(judged=("accuracy", "balanced_accuracy"), floors=("accuracy",), by_name="recall")

    def resampling(self) -> Statistic:
        scores, truth = np.concatenate(self._scores), label_matrix(self.samples, self.config.names)
        if self.settings.multi_label:
            return lambda rows: _mean_precision(scores[rows], truth[rows])
        right = (self._given(scores) & truth).any(1)
        return lambda rows: float(right[rows].mean())

    def outcomes(self) -> list[Outcome]:
        names = np.array(self.config.names)
        gists = [frozenset(names[row].tolist()) for row in self._given(np.concatenate(self._scores))]
        errors = (len(gist ^ set(sample.labels)) for gist, sample in zip(gists, self.samples, strict=True))
        return list(map(Outcome, gists, errors if self.settings.multi_label else map(bool, errors)))

    def candidates(self) -> dict[str, Candidates]:
        scores, truth = np.concatenate(self._scores).T, label_matrix(self.samples, self.config.names).T
        return {name: Candidates(scores[i], truth[i], truth[i].sum()) for i, name in enumerate(self.config.names)}

    def fitted_metrics(self) -> tuple[str, ...]:
        calibrated = self.config.calibration != UNCHANGED
        return ("f1",) * self.settings.multi_label + ("calibration_error",) * calibrated

    def trivial_metrics(self, samples: Sequence[Sample], metrics: Mapping[str, float]) -> tuple[str, ...]:
        return ("top5",) if len(self.config.names) <= TOP and not self.settings.multi_label else ()

    def _given(self, scores: np.ndarray) -> np.ndarray:
        """Whether each image (a row) is given each label."""
        if self.settings.multi_label:
            return scores >= self._decoder.thresholds
        return self._decoder.choose(scores)[:, None] == np.arange(scores.shape[1])

    def calibration(self) -> Calibration:
        if self.settings.multi_label:
            return super().calibration()
        return fit_temperature(np.concatenate(self._scores), class_indices(self.samples, self.config.names))

    def threshold(self) -> float:
        if not self.settings.multi_label:
            return 0.0
        scores, truth = np.concatenate(self._scores), label_matrix(self.samples, self.config.names)
        return float(max(THRESHOLDS, key=lambda threshold: _f1(scores >= threshold, truth)))

    def _evaluate_classes(self, scores: np.ndarray, samples: Sequence[Sample]) -> Evaluation:
        if several := next((sample for sample in samples if len(sample.labels) != 1), None):
            raise InputError(
                f"{several.name} has {len(several.labels)} labels, and this model gives each image one class. "
                "Evaluate it on images with one label each."
            )
        names, count = self.config.names, len(samples)
        truth, chosen = class_indices(samples, names), self._decoder.choose(scores)
        ranks, right = _ranks(scores, truth), chosen == truth
        hits = {"accuracy": int(right.sum()), "top5": int(np.sum(ranks < TOP))}
        members = np.unique([sample.labels[0] for sample in samples], return_inverse=True)[1]
        balanced = float(np.mean(np.bincount(members, right) / np.bincount(members)))
        # A mean of recalls is as sure as a share of this many images: a rare class makes them few.
        effective = float((members.max() + 1) ** 2 / np.sum(1 / np.bincount(members)))
        sizes = Counter(sample.labels[0] for sample in samples)
        commonest, most = sizes.most_common(1)[0]
        every = [*names, *sorted(sizes.keys() - set(names))]
        rows = np.arange(count)
        answers = ["(unsure)" if index == UNSURE else names[index] for index in chosen]
        sureness = np.where(chosen == UNSURE, scores.max(1), scores[rows, chosen])
        margins = sureness - np.where(truth == UNKNOWN, 0, scores[rows, truth])
        confused = Counter(zip((sample.labels[0] for sample in samples), answers, strict=True))
        guess = f"always the commonest class, {commonest}"
        guessed = {"accuracy": most / count, "balanced_accuracy": 1 / len(sizes)}
        if len(sizes) == 1:  # which nobody could have known beforehand
            guess, guessed = "a class drawn at random", dict.fromkeys(guessed, 1 / len(names))
        return Evaluation(
            task=self.config.task,
            images=count,
            metrics={name: hit / count for name, hit in hits.items()} | {"balanced_accuracy": balanced},
            intervals={name: proportion_interval(hit, count) for name, hit in hits.items()}
            | {"balanced_accuracy": proportion_interval(balanced * effective, effective)},
            per_name=_per_name(every, chosen[:, None] == np.arange(len(every)), label_matrix(samples, every)),
            guess=guess,
            guess_metrics=guessed,
            worst=[
                Mistake(
                    samples[row].name,
                    float(margins[row]),
                    f"{samples[row].labels[0]}, {_taken_for(chosen[row], names, sureness[row])}",
                )
                for row in _worst(margins, ~right)
            ],
            # Only the cells that are not zero: 1,000 classes would have a million.
            details={
                "confusion": [{"label": a, "predicted": b, "images": n} for (a, b), n in sorted(confused.items())]
            },
        )

    def _evaluate_labels(self, scores: np.ndarray, samples: Sequence[Sample]) -> Evaluation:
        names, count, threshold = np.array(self.config.names), len(samples), self._decoder.thresholds
        truth, given = label_matrix(samples, self.config.names), scores >= threshold
        exact = (given == truth).all(1)
        hits, claims = (given & truth).sum(1), given.sum(1) + truth.sum(1)
        frequencies = np.broadcast_to(truth.mean(0), truth.shape)
        precisions = _average_precisions(scores, truth)
        errors = np.abs(scores - truth).max(1)

        def mistake(row: int) -> Mistake:
            wrong = {"missed": names[truth[row] & ~given[row]], "added": names[given[row] & ~truth[row]]}
            message = "; ".join(f"{verb} {_some(labels)}" for verb, labels in wrong.items() if len(labels))
            return Mistake(samples[row].name, float(errors[row]), message)

        metrics, cases = _label_metrics(scores, truth, threshold), max(int(truth.sum()), 1)
        spreads = {
            "mAP": bootstrap_interval(lambda rows: _mean_precision(scores[rows], truth[rows]), count, rounds=50),
            "f1": bootstrap_interval(lambda rows: 2 * hits[rows].sum() / max(claims[rows].sum(), 1), count),
        }
        return Evaluation(
            task=self.config.task,
            images=count,
            metrics=metrics,
            intervals={name: widened(spread, metrics[name] * cases, cases) for name, spread in spreads.items()}
            | {"exact_match": proportion_interval(int(exact.sum()), count)},
            per_name={
                name: {**figures, "average_precision": precisions[self.config.names.index(name)]}
                for name, figures in _per_name(self.config.names, given, truth).items()
            },
            guess="always the commonest labels",
            guess_metrics=_label_metrics(frequencies, truth, 0.5) | {"f1": _best_constant_f1(truth)},
            worst=[mistake(row) for row in _worst(errors, ~exact)],
        )


def _ranks(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """How many classes come before the right one. Ties go to the first, as they do in a prediction."""
    right = scores[np.arange(len(truth)), truth][:, None]
    before = (scores > right) | ((scores == right) & (np.arange(scores.shape[1]) < truth[:, None]))
    return np.where((truth == UNKNOWN) | np.isnan(right[:, 0]), np.inf, before.sum(1))


def _label_metrics(scores: np.ndarray, truth: np.ndarray, threshold: float | np.ndarray) -> dict[str, float]:
    given = scores >= threshold
    return {
        "mAP": _mean_precision(scores, truth),
        "f1": _f1(given, truth),
        "exact_match": float((given == truth).all(1).mean()),
    }


def _f1(given: np.ndarray, truth: np.ndarray) -> float:
    return float(2 * (given & truth).sum() / max(given.sum() + truth.sum(), 1))


def _best_constant_f1(truth: np.ndarray) -> float:
    """Of giving every image the same few labels."""
    hits = np.sort(truth.sum(0))[::-1].cumsum()
    return float(np.max(2 * hits / (len(truth) * np.arange(1, len(hits) + 1) + hits[-1])))


def _mean_precision(scores: np.ndarray, truth: np.ndarray) -> float:
    """Over the labels that some image has."""
    return float(np.nanmean(_average_precisions(scores, truth))) if truth.any() else 0.0


def _average_precisions(scores: np.ndarray, truth: np.ndarray) -> list[float]:
    """For each label, the mean precision at the scores of the images that have it."""
    precisions = []
    for column, has in zip(scores.T, truth.T, strict=True):
        right = np.sort(column[has])
        found = len(right) - np.searchsorted(right, right)
        claimed = len(column) - np.searchsorted(np.sort(column), right)
        precisions.append(float(np.mean(found / claimed)) if len(right) else np.nan)
    return precisions


def _per_name(names: Sequence[str], given: np.ndarray, truth: np.ndarray) -> dict[str, dict[str, float]]:
    counts = zip(names, (given & truth).sum(0).tolist(), given.sum(0).tolist(), truth.sum(0).tolist(), strict=True)
    return {
        name: {
            "images": labelled,
            "precision": right / claimed if claimed else np.nan,
            "recall": right / labelled if labelled else np.nan,
            "f1": 2 * right / (claimed + labelled),
        }
        for name, right, claimed, labelled in counts
        if claimed or labelled
    }


def _worst(badness: np.ndarray, wrong: np.ndarray) -> list[int]:
    order = np.argsort(-badness, kind="stable")
    return order[wrong[order]][:WORST].tolist()


def _some(names: Sequence[str] | np.ndarray, most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _taken_for(chosen: int, names: Sequence[str], score: float) -> str:
    if chosen == UNSURE:
        return f"and no class reaches its threshold (the best has {score:.0%})"
    return f"taken for {names[chosen]} ({score:.0%})"
