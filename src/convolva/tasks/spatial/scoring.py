"""What these scorers have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from convolva.data.instances import box_table
from convolva.errors import InputError
from convolva.tasks.evaluation import Interval, Mistake
from convolva.tasks.scorer import WORST, bootstrap_interval
from convolva.tasks.spatial.boxes import Corners, rounded

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from convolva.data.records import Instance
    from convolva.data.resize import Placement


def mean(values: np.ndarray) -> float:
    """Of the values that are not NaN, and NaN without any."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else np.nan


def mean_of_others(sums: np.ndarray, counts: np.ndarray, default: ArrayLike) -> np.ndarray:
    """For each image (a row), the mean over all the others: a baseline must not be fitted to what it is scored on."""
    others = counts.sum(0) - counts
    return np.where(others > 0, (sums.sum(0) - sums) / others.clip(1), default)


def mean_boxes(objects: Sequence[Sequence[Instance]], places: Sequence[Placement]) -> list[Corners]:
    """For each image, the mean box of the others' objects, as fractions of their sizes; or else the whole image."""
    sizes = np.array([(place.width, place.height) * 2 for place in places])
    sums, counts = np.array([box_table(some).sum(0) for some in objects]), np.array([[len(some)] for some in objects])
    return list(map(rounded, mean_of_others(sums / sizes, counts, (0, 0, 1, 1)) * sizes))


def intervals(figures: Mapping[str, np.ndarray]) -> dict[str, Interval]:
    """For the mean of each figure. A row is an image, drawn whole: errors within one image go together.

    One image alone shows no spread, and gets no interval.
    """

    def interval(values: np.ndarray) -> Interval:
        return bootstrap_interval(lambda rows: mean(values[rows]), len(values))

    known = {name: np.isfinite(values).reshape(len(values), -1).any(1).sum() for name, values in figures.items()}
    return {name: interval(values) for name, values in figures.items() if known[name] > 1}


def worst(images: Sequence[str], badness: np.ndarray, message: Callable[[int], str]) -> list[Mistake]:
    rows = np.argsort(-badness, kind="stable")[:WORST]
    return [Mistake(images[row], float(badness[row]), message(row)) for row in rows if badness[row] > 0]


def unknown_classes(labelled: Iterable[str], known: Sequence[str], fate: str) -> list[str]:
    """A note on the names in the labels that the model was not trained on. Without one in common, no score."""
    given = set(labelled)
    unknown = sorted(given - set(known))
    if unknown and len(unknown) == len(given):
        raise InputError(
            f"The model knows none of the names in these labels ({', '.join(unknown[:8])}). "
            f"Name them as the model does ({', '.join(known[:8])})."
        )
    return [f"Names that the model was not trained on {fate}: {', '.join(unknown)}."] if unknown else []
