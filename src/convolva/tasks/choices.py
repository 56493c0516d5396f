"""What trials on the user's data decide of a recipe, and the questions that they ask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convolva import nets
from convolva.data.resize import Resize
from convolva.tasks.options import Options
from convolva.tasks.recipe import Recipe

LARGE_BACKBONE = "convnext_tiny"


@dataclass(frozen=True)
class Choices:
    """The defaults stand where no trial is run."""

    enlargement: float = 1.0  # of the input's sides
    large: bool = False  # the large backbone, in place of the task's small one
    deepest: bool = True  # its last stage suits the images as it is
    turns: tuple[str, ...] = ()  # those of the task's `turns` that the data augmentation has
    kept: Resize | None = None  # of the model that the run goes on from, whose tiles and scale stay


@dataclass(frozen=True)
class Question:
    choice: str  # a field of `Choices`
    answers: tuple[Any, ...]  # the cautious one first. Each has to beat the one before it, or the rest are not tried.
    field: str  # of the recipe, which gets the outcome as its reason
    words: Callable[[Recipe], str]  # for an answer
    margin: float  # what an answer must save to be worth its time, as a share of the error of always the mean


@dataclass(frozen=True)
class TrialRows:
    """What a trial regresses, as (images, rows, ...). A row is a whole image, or a place in one."""

    features: np.ndarray
    values: np.ndarray
    earlier: np.ndarray | None = None  # the features of the stage before the last, for `DEPTH`

    @classmethod
    def joined(cls, parts: Sequence[TrialRows]) -> TrialRows:
        columns = zip(*((part.features, part.values, part.earlier) for part in parts), strict=True)
        return cls(*(np.concatenate(arrays) for arrays in columns if arrays[0] is not None))


@dataclass(frozen=True)
class ProbeScore:
    """The headline metric of a linear probe, on images that it was not fitted to."""

    metric: str
    value: float
    images: int


def is_large(network: str) -> bool:
    return nets.describe(network) == nets.describe(LARGE_BACKBONE)


def backbone(small: str, options: Options, choices: Choices) -> str:
    """Whoever names a transfer mode or a file of weights means the small one."""
    open_to_trial = not (options.transfer or options.weights)
    return options.model or (LARGE_BACKBONE if choices.large and open_to_trial else small)


SIZE = Question("enlargement", (1.0, 1.4, 2.0, 2.8), "size", lambda one: f"{one.size[1]}x{one.size[0]}", margin=0.04)
# The small backbone is going to be fine-tuned, which makes up for a small lead.
BACKBONE = Question("large", (False, True), "model", lambda one: one.model, margin=0.08)
DEPTH = Question(
    "deepest",
    (False, True),
    "transfer",
    lambda one: "the pretrained last stage" if one.transfer == "head" else "the stage before the last",
    margin=0.08,
)
