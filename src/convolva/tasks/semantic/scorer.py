"""How good a semantic segmentation is: the IoU of each class, over all the pixels of all the images."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from convolva.data.outlines import painted
from convolva.data.records import BACKGROUND
from convolva.tasks.calibration import Claims
from convolva.tasks.evaluation import Evaluation
from convolva.tasks.operating_points import Candidates
from convolva.tasks.scorer import THRESHOLDS, Outcome, Scorer, Statistic, Yardstick, bootstrap_interval
from convolva.tasks.semantic.decoder import SemanticDecoder
from convolva.tasks.semantic.settings import SemanticSettings
from convolva.tasks.spatial.scoring import mean, unknown_classes, worst

if TYPE_CHECKING:
    from convolva.tasks.config import Config
    from convolva.tasks.decoder import Predictions

_SAMPLED = 100_000  # pixels, that stand for them all in calibration
_AT_ONCE = 1 << 22  # pixels


class _Pixels(NamedTuple):
    """How many pixels of each image have each answer and each label. Any threshold's figures follow from it."""

    image: np.ndarray
    best: np.ndarray  # of the classes beside the background
    score: np.ndarray
    truth: np.ndarray
    number: np.ndarray


class SemanticScorer(Scorer[SemanticSettings]):
    settings_type = SemanticSettings

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._places = {name: place for place, name in enumerate(config.names)}  # and then those that it does not know
        self._kept: list[_Pixels] = []

    def keep(self, predictions: Predictions) -> None:
        vars(self).pop("_pixels", None)
        for row, placement in enumerate(predictions.placements):
            lengths, classes, scores = (predictions.arrays[name][row] for name in ("lengths", "classes", "scores"))
            sample = self.samples[image := len(self._kept)]
            labels = [0 if i.ignore else self._places.setdefault(i.label, len(self._places)) for i in sample.instances]
            truth, kinds = painted(sample, labels, placement.width, placement.height).ravel(), len(self._places) + 1
            levels, level = np.unique(scores, return_inverse=True)
            answers, answer = np.unique(classes.astype(np.int32) * len(levels) + level, return_inverse=True)
            pairs = np.repeat(answer.astype(np.int32) * kinds + 1, lengths) + truth
            parts = np.array_split(pairs, 1 + len(pairs) // _AT_ONCE)
            table = sum(np.bincount(part, minlength=len(answers) * kinds) for part in parts)
            table = np.reshape(table, (-1, kinds))[:, 1:]  # without the unknown
            answer, label = table.nonzero()
            best, level = np.divmod(answers[answer], len(levels))
            self._kept.append(_Pixels(np.full(len(label), image), best, levels[level], label, table[answer, label]))

    def metrics(self) -> dict[str, float]:
        figures = self._figures(self._areas().sum(0))
        return {name: figures[name] for name in ("mIoU", "dice")}

    def evaluate(self) -> Evaluation:
        names, areas, count = list(self._places), self._areas(), len(self.samples)
        labelled = (name for sample in self.samples for name in sample.classes)
        notes = unknown_classes(labelled, self.config.names, "count as missed")
        total, metrics = areas.sum(0), self._figures(areas.sum(0))
        commonest = self._scored[total[2, self._scored].argmax()]
        guessed = np.zeros_like(total)
        guessed[:, commonest], guessed[2] = (total[2, commonest], total[2].sum(), 0), total[2]
        missed, added = ((areas[:, axis, 1:] - areas[:, 0, 1:]).sum(1) for axis in (2, 1))
        return Evaluation(
            task=self.config.task,
            images=count,
            metrics=metrics,
            intervals={
                name: bootstrap_interval(self._statistic(areas, name), count)
                for name, value in metrics.items()
                if count > 1 and not np.isnan(value)
            },
            per_name={
                name: {key: float(shares[place]) for key, shares in _shares(total).items()}
                | {"images": int(np.count_nonzero(areas[:, 2, place]))}
                for place, name in enumerate(names)
                if total[1:, place].any()
            },
            guess=f"every pixel as {names[commonest]}",
            guess_metrics={name: self._figures(guessed)[name] for name in ("mIoU", "dice")},
            worst=worst(
                [sample.name for sample in self.samples],
                (missed + added) / areas[:, 2].sum(1).clip(1),
                lambda row: (
                    f"{areas[row, 2, 1:].sum():,} pixels labelled, {missed[row]:,} missed, {added[row]:,} added"
                ),
            ),
            details={"threshold": self.config.threshold},
            notes=notes,
        )

    def claims(self) -> Claims:
        best, score, truth, _ = self._sample()
        either = (truth == best) | (truth == 0)
        return Claims(score[either], truth[either] > 0)

    def candidates(self) -> dict[str, Candidates]:
        best, score, truth, step = self._sample()
        return {
            name: Candidates(score[best == place], truth[best == place] == place, int((truth == place).sum()), step)
            for place, name in enumerate(self.config.names)
            if place
        }

    def yardstick(self) -> Yardstick:
        return Yardstick(("mIoU",), ("recall", "precision"), "recall")

    def resampling(self) -> Statistic:
        return self._statistic(self._areas(), "mIoU")

    def outcomes(self) -> list[Outcome]:
        shared, found, labelled = np.moveaxis(self._areas()[..., self._scored].sum(2), 1, 0)
        errors = (found + labelled - 2 * shared) / (found + labelled - shared).clip(1)
        return [Outcome(round(error, 2), error) for error in errors.tolist()]

    def threshold(self) -> float:
        """The one with the highest mIoU."""
        each = np.ones(len(self.config.names))
        scores = [self._figures(self._areas(threshold * each).sum(0))["mIoU"] for threshold in THRESHOLDS]
        return float(THRESHOLDS[np.argmax(np.nan_to_num(scores).round(3))])

    @cached_property
    def _pixels(self) -> _Pixels:
        return _Pixels(*map(np.concatenate, zip(*self._kept, strict=True)))

    @property
    def _scored(self) -> np.ndarray:
        """The classes that means are over. A background fills most of an image, and would flatter them."""
        return np.arange(self.config.names[0].lower() == BACKGROUND, len(self._places))

    def _areas(self, thresholds: np.ndarray | None = None) -> np.ndarray:
        """(images, 3, classes): the pixels that are found rightly, that are found, and that are labelled."""
        pixels, shape = self._pixels, (len(self.samples), len(self._places))
        thresholds = SemanticDecoder(self.config).thresholds if thresholds is None else thresholds
        found = pixels.best * (pixels.score >= thresholds[pixels.best])
        tallies = (
            (found, pixels.number * (found == pixels.truth)),
            (found, pixels.number),
            (pixels.truth, pixels.number),
        )
        tables = (np.bincount(pixels.image * shape[1] + label, number, np.prod(shape)) for label, number in tallies)
        return np.stack([table.reshape(shape) for table in tables], 1).astype(np.int64)

    def _figures(self, total: np.ndarray) -> dict[str, float]:
        means = {"mIoU" if name == "IoU" else name: mean(one[self._scored]) for name, one in _shares(total).items()}
        return means | {"pixel_accuracy": float(total[0].sum() / total[2].sum()) if total[2].any() else np.nan}

    def _statistic(self, areas: np.ndarray, name: str) -> Statistic:
        return lambda rows: self._figures(areas[rows].sum(0))[name]

    def _sample(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        """The answer, score and label of every so many pixels, and how many that is."""
        pixels, ends = self._pixels, self._pixels.number.cumsum()
        step = 1 + int(pixels.number.sum()) // _SAMPLED
        rows = np.searchsorted(ends, np.arange(0, pixels.number.sum(), step), side="right")
        return pixels.best[rows], pixels.score[rows], pixels.truth[rows], step


def _shares(total: np.ndarray) -> dict[str, np.ndarray]:
    """Of each class, from its three areas. They are NaN where it is neither found nor labelled."""
    shared, found, labelled = total
    with np.errstate(invalid="ignore"):
        return {
            "IoU": shared / (found + labelled - shared),
            "dice": 2 * shared / (found + labelled),
            "precision": shared / found,
            "recall": shared / labelled,
        }
