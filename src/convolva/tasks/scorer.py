"""What a task does to judge its predictions against labels. No PyTorch here."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from convolva.tasks.decoder import Predictions, plain

if TYPE_CHECKING:
    from convolva.data.records import Dataset, Sample
    from convolva.tasks.config import Config

Interval = tuple[float, float]  # 95% confidence

WORST = 20  # how many of the worst pictures an evaluation names


@dataclass(frozen=True)
class Mistake:
    image: str
    badness: float  # in the task's own measure
    message: str


@dataclass(frozen=True)
class Evaluation:
    """The fields are the keys that `eval --json` prints."""

    task: str
    images: int
    metrics: Mapping[str, float]  # the first is the headline
    intervals: Mapping[str, Interval]
    per_name: Mapping[str, Mapping[str, float]]  # the figures of each class or point
    guess: str  # what a trivial guess would be: "always the commonest class, hat"
    guess_metrics: Mapping[str, float]
    worst: Sequence[Mistake]
    details: Mapping[str, Any] = field(default_factory=dict)  # the task's own, such as a confusion matrix or a curve
    split: str = "all"
    notes: Sequence[str] = ()

    def json(self) -> dict[str, Any]:
        return plain(self)


class Scorer(ABC):
    """Samples come in the order of the predictions, with their labels in pixels of the original picture.

    Classes and points are matched to `config.names` by name.
    """

    lower_is_better = False  # of the headline metric

    def __init__(self, config: Config) -> None:
        self.config = config

    @staticmethod
    def prepare(dataset: Dataset) -> Dataset:
        """The labels as this task takes them, to train or to evaluate. What that changed joins the findings."""
        return dataset

    @abstractmethod
    def metrics(self, predictions: Predictions, samples: Sequence[Sample]) -> dict[str, float]:
        """The few quick figures that each epoch shows. The first is the headline, which picks the best model."""

    @abstractmethod
    def evaluate(self, predictions: Predictions, samples: Sequence[Sample]) -> Evaluation:
        """Everything that `eval` and the report show."""

    def tune(self, predictions: Predictions, samples: Sequence[Sample]) -> Config:
        """The configuration with whatever the validation split decides, such as the threshold."""
        return self.config


def proportion_interval(hits: int, count: int) -> Interval:
    """Wilson's interval, which stays honest for few pictures and at 100%."""
    z2 = 1.959964**2
    centre = (hits + z2 / 2) / (count + z2)
    reach = (z2 * (hits * (count - hits) / count + z2 / 4)) ** 0.5 / (count + z2)
    return max(centre - reach, 0.0), min(centre + reach, 1.0)


def bootstrap_interval(statistic: Callable[[np.ndarray], float], count: int, rounds: int = 200) -> Interval:
    """The spread of `statistic(indices)` over pictures drawn again with replacement."""
    rng = np.random.default_rng(0)
    low, high = np.nanpercentile([statistic(rng.integers(count, size=count)) for _ in range(rounds)], (2.5, 97.5))
    return float(low), float(high)
