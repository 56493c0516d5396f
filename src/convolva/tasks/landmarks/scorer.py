"""How good a keypoint model is: how far its points lie from the labelled ones, in pixels of the original."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from convolva.data.records import Dataset, Finding, counted
from convolva.errors import InputError
from convolva.tasks.calibration import Claims
from convolva.tasks.evaluation import Evaluation
from convolva.tasks.landmarks.poses import poses
from convolva.tasks.landmarks.settings import LandmarksSettings
from convolva.tasks.scorer import Outcome, Scorer, Statistic, Yardstick, widened
from convolva.tasks.spatial.points import point_figures
from convolva.tasks.spatial.scoring import intervals, mean, mean_of_others, unknown_classes, worst

if TYPE_CHECKING:
    from convolva.tasks.config import Config
    from convolva.tasks.decoder import Predictions


class LandmarksScorer(Scorer[LandmarksSettings]):
    settings_type = LandmarksSettings
    lower_is_better = True

    @staticmethod
    def prepare(dataset: Dataset) -> Dataset:
        crowded = [sample.name for sample in dataset.samples if any(one.secondary for one in sample.instances)]
        if not crowded:
            return dataset
        message = f"several objects have keypoints in {counted(len(crowded), 'image')}; the largest one's are used"
        return replace(dataset, findings=(*dataset.findings, Finding("format", message, tuple(crowded))))

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._points: list[list[tuple[float, float]]] = []
        self._scores: list[np.ndarray] = []

    def keep(self, predictions: Predictions) -> None:
        self._points += [list(result.points.values()) for result in predictions.results()]
        self._scores.append(predictions.arrays["scores"])

    def metrics(self) -> dict[str, float]:
        return _means(self._figures())

    def evaluate(self) -> Evaluation:
        samples, names, sizes, scores = self.samples, self.config.names, self._sizes(), np.concatenate(self._scores)
        notes = unknown_classes(
            (point.name for sample in samples for point in sample.subject.points), names, "are not scored"
        )
        labels = poses(samples, names)
        truth, visible = labels[..., :2], labels[..., 2] == 1
        if np.isnan(truth).all():
            raise InputError(f"None of these {len(samples):,} images has a labelled point. Give some that do.")
        figures = self._figures()
        errors, spans = figures["pixel_error"], intervals(figures)
        if spans:
            spans["pck"] = widened(spans["pck"], int(np.nansum(figures["pck"])), np.isfinite(errors).sum())
        by_sight = {"score_visible": scores[visible], "score_hidden": scores[~visible]}
        fractions = truth / sizes[:, None]
        usual = mean_of_others(np.nan_to_num(fractions), np.isfinite(fractions), default=0.5)
        farthest = np.nan_to_num(errors).argmax(1)
        return Evaluation(
            task=self.config.task,
            images=len(samples),
            metrics=_means(figures)
            | {"median_pixel_error": float(np.nanmedian(errors))}
            | {name: mean(values) for name, values in by_sight.items() if values.size},
            intervals=spans,
            per_name={
                name: {"images": int(np.isfinite(truth[:, column, 0]).sum())}
                | _means({figure: values[:, column] for figure, values in figures.items()})
                for column, name in enumerate(names)
            },
            guess="always each point's mean position in the other images",
            guess_metrics=_means(point_figures(usual * sizes[:, None], truth, sizes)),
            worst=worst(
                [sample.name for sample in samples],
                np.nan_to_num(errors).max(1),
                lambda row: f"{names[farthest[row]]} is {errors[row, farthest[row]]:.1f} pixels off",
            ),
            details={"curve": _curve(errors, names)},
            notes=notes,
        )

    def claims(self) -> Claims:
        visible = poses(self.samples, self.config.names)[..., 2] == 1
        return Claims(np.concatenate(self._scores).ravel(), ((self._figures()["pck"] == 1) & visible).ravel())

    def yardstick(self) -> Yardstick:
        return Yardstick(judged=("pixel_error",), floors=("pck",), by_name="pck")

    def resampling(self) -> Statistic:
        errors = self._figures()["pixel_error"]
        return lambda rows: mean(errors[rows])

    def outcomes(self) -> list[Outcome]:
        figures, names = self._figures(), np.array(self.config.names)
        gists = (frozenset(names[row == 1].tolist()) for row in figures["pck"])
        return list(map(Outcome, gists, np.nansum(figures["pixel_error"], 1).tolist()))

    def _figures(self) -> dict[str, np.ndarray]:
        return point_figures(np.array(self._points), poses(self.samples, self.config.names)[..., :2], self._sizes())

    def _sizes(self) -> np.ndarray:
        return np.array([(place.width, place.height) for place in self.placements])


def _means(figures: dict[str, np.ndarray]) -> dict[str, float]:
    return {name: mean(values) for name, values in figures.items()}


def _curve(errors: np.ndarray, names: Sequence[str]) -> dict[str, object]:
    distances = np.linspace(0, 1.5 * np.nanpercentile(errors, 95), 51)
    known = {name: column[~np.isnan(column)] for name, column in zip(names, errors.T, strict=True)}
    lines = {name: (column[:, None] <= distances).mean(0) for name, column in known.items() if len(column)}
    return {"x_name": "pixels", "y_name": "share of points within this distance", "x": distances, "lines": lines}
