"""What a task does to score its predictions against labels. No PyTorch here."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from convolva.tasks.calibration import Calibration, Claims, fit_odds
from convolva.tasks.config import Config, Settings, TaskPart

if TYPE_CHECKING:
    from convolva.data.records import Dataset, Sample
    from convolva.data.resize import Placement
    from convolva.tasks.decoder import Predictions
    from convolva.tasks.evaluation import Evaluation, Interval
    from convolva.tasks.operating_points import Candidates

Statistic = Callable[[np.ndarray], float]  # of some rows, which may repeat

WORST = 20  # how many of the worst images an evaluation names
# To choose among. Of those that do equally well, the first is the nearest to a half.
THRESHOLDS = sorted(np.arange(1, 20) / 20, key=lambda threshold: abs(threshold - 0.5))
# The models of different folds share most of their images, so their errors go together. This is the limit, for many
# folds, of Nadeau and Bengio's correction to the variance, 1 + k / (k - 1).
ACROSS_FOLDS = 2
_Z2 = 1.959964**2


@dataclass(frozen=True)
class Yardstick:
    """The metrics that a verdict goes by."""

    judged: tuple[str, ...]  # one of them has to beat the baseline by a wide margin
    floors: tuple[str, ...]  # shares that have to reach a half. The first does not change with the images' size.
    by_name: str  # the share of each class or keypoint that is got right,
    support: str = "images"  # and of how many
    decisions: tuple[str, ...] = ()  # further shares that have to beat the baseline, where that leaves room
    errors: tuple[str, ...] = ()  # counts that must not be clearly worse than the baseline's


class Outcome(NamedTuple):
    """Of one image. Two models disagree on it where their gists differ."""

    gist: Hashable
    error: float


class Scorer(TaskPart[Settings], ABC):
    """Takes predictions a batch at a time, keeps of each image only what its metrics need, and then answers.

        scorer = task.scorer(config)
        for predictions, samples in batches:
            scorer.update(predictions, samples)
        scorer.evaluate()

    Labels are in pixels of the original image. Classes and keypoints are matched to `config.names` by name.
    """

    lower_is_better = False  # of the headline metric
    unbounded = ("pixel_error", "count_error")  # any other metric that has an interval is a share

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.samples: list[Sample] = []
        self.placements: list[Placement] = []

    @classmethod
    def over(cls, config: Config, batches: Iterable[Predictions], samples: Iterable[Sample]) -> Self:
        """A scorer that has taken these batches, of these samples in turn."""
        scorer, remaining = cls(config), iter(samples)
        for predictions in batches:
            scorer.update(predictions, list(islice(remaining, len(predictions.images))))
        return scorer

    @staticmethod
    def prepare(dataset: Dataset) -> Dataset:
        """The labels as this task takes them, to train or to evaluate. What that changed joins the findings."""
        return dataset

    def update(self, predictions: Predictions, samples: Sequence[Sample]) -> None:
        self.samples += samples
        self.placements += predictions.placements
        self.keep(predictions)

    @abstractmethod
    def keep(self, predictions: Predictions) -> None:
        """Note what the metrics need of a batch. Its arrays may be too large to hold for every image."""

    @abstractmethod
    def metrics(self) -> dict[str, float]:
        """The few quick figures that each epoch shows. The first is the headline, which picks the best model."""

    @abstractmethod
    def evaluate(self) -> Evaluation:
        """Everything that `eval` and the report show."""

    @abstractmethod
    def claims(self) -> Claims:
        """Each score that the model gave, and whether the thing that it scored is so."""

    @abstractmethod
    def yardstick(self) -> Yardstick: ...

    @abstractmethod
    def resampling(self) -> Statistic:
        """The headline metric, had these rows been scored."""

    @abstractmethod
    def outcomes(self) -> list[Outcome]: ...

    def candidates(self) -> dict[str, Candidates]:
        """Of each class, for a task that has thresholds."""
        return {}

    def fitted_metrics(self) -> tuple[str, ...]:
        """Those that `calibration` and `threshold` make look their best on the images that they are fitted to."""
        return ()

    def trivial_metrics(self, samples: Sequence[Sample], metrics: Mapping[str, float]) -> tuple[str, ...]:
        """Those that are perfect for want of a wrong answer. Files keep them, and people are not shown them."""
        return ()

    def calibration(self) -> Calibration:
        """Under which these uncalibrated scores would be right as often as they say."""
        return fit_odds(self.claims())

    def threshold(self) -> float:
        """The confidence threshold that suits these images best."""
        return self.config.threshold


def proportion_interval(hits: float, count: float) -> Interval:
    """Wilson's interval, which stays honest for few images and at 100%."""
    centre = (hits + _Z2 / 2) / (count + _Z2)
    reach = (_Z2 * (hits * (count - hits) / count + _Z2 / 4)) ** 0.5 / (count + _Z2)
    return max(centre - reach, 0.0), min(centre + reach, 1.0)


def bootstrap_interval(statistic: Statistic, count: int, rounds: int = 200) -> Interval:
    """The spread of `statistic(indices)` over images drawn again with replacement."""
    rng = np.random.default_rng(0)
    low, high = np.nanpercentile([statistic(rng.integers(count, size=count)) for _ in range(rounds)], (2.5, 97.5))
    return float(low), float(high)


def widened(interval: Interval, hits: float, count: float) -> Interval:
    """A bootstrap of a share, and at least Wilson's interval: where all is right, resampling sees no doubt at all."""
    low, high = proportion_interval(hits, count)
    return min(interval[0], low), max(interval[1], high)


def inflated(interval: Interval, value: float, variance: float, share: bool) -> Interval:
    """For a figure with so many times the variance. A share gets Wilson's interval for that much fewer images."""
    end = max(interval, key=lambda end: abs(end - value) * (0 < end < 1))
    if not share or not 0 < end < 1 or end == value:
        low, high = (value + variance**0.5 * (end - value) for end in interval)
        return low, high
    count = _Z2 * end * (1 - end) / (end - value) ** 2 / variance
    return widened(interval, value * count, count)


def design_effect(errors: np.ndarray, groups: np.ndarray) -> float:
    """How many times the variance of a mean error is raised by errors that go together within groups."""
    members = np.unique(groups, return_inverse=True)[1]
    sizes, centred = np.bincount(members), errors - errors.mean()
    most = float(sizes @ sizes / len(errors))  # where a group is no more than one image
    if len(sizes) < 2 or not centred.any():
        return most
    freedom = len(sizes) - 1
    between = np.square(np.bincount(members, centred)).sum() * len(sizes) / freedom
    # A few groups may agree by chance. This is the series for Student's t over the normal's 97.5% point.
    student = 1 + 1.21 / freedom + 1.44 / freedom**2 + 1.3 / freedom**3
    return float(min(max(between / (centred @ centred), 1) * student**2, most))
