"""How to train a classifier on the data at hand."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from convolva import nets
from convolva.data.augment import Augmentation
from convolva.errors import InputError
from convolva.tasks.recipe import Recipe

if TYPE_CHECKING:
    from convolva.data.records import Dataset
    from convolva.data.survey import Survey

BACKBONE = "mobilenet_v3_large"
TINY = 64  # pixels a side, up to which a picture gives a pretrained network little to work with
PLENTY = 10_000  # tiny pictures, from which a small network of their own does as well in less time
IMBALANCE = 3  # the largest class against the smallest
NEARLY_PERFECT = 0.99

_PHOTOS = Augmentation(mirror=True, rotate=10, scale=(0.9, 1.3), shift=0.05, brightness=0.2, contrast=0.2)


def class_sizes(dataset: Dataset) -> np.ndarray:
    sizes = Counter(label for sample in dataset.samples for label in sample.labels)
    return np.array([sizes[name] for name in dataset.names])


def propose(dataset: Dataset, survey: Survey, asked: Mapping[str, Any]) -> Recipe:
    count, sizes = len(dataset.samples), class_sizes(dataset)
    if not dataset.multi_label and len(dataset.names) < 2:
        raise InputError(
            f"{dataset.source} has only the class {dataset.names[0]}, and a classifier needs two classes or more. "
            "Give each class a folder of its own, side by side."
        )
    tiny = max(survey.height, survey.width) <= TINY
    if asked.get("transfer") == "none":
        recipe = _from_scratch(count, survey, asked)
    elif tiny and count >= PLENTY and not asked.keys() & {"transfer", "model", "weights"}:
        recipe = _from_scratch(count, survey, asked)
        recipe = recipe.but(f"{count:,} tiny pictures are enough to learn from", transfer="none")
    else:
        recipe = _transferred(count, survey, asked)
    present = sizes[sizes > 0]
    if not dataset.multi_label and present.max() >= IMBALANCE * present.min():
        why = f"the largest class has {present.max() / present.min():.0f} times the pictures of the smallest"
        recipe = recipe.but(why, balance=True)
    if dataset.multi_label:
        recipe = replace(recipe, label_smoothing=0.0)
    return replace(recipe, validation=min(0.15, 3000 / count), settings={"multi_label": dataset.multi_label})


def revise(recipe: Recipe, metrics: Mapping[str, float]) -> Recipe:
    name, score = next(iter(metrics.items()))
    alone = f"the head alone reaches {score:.1%} {name}"
    if score >= NEARLY_PERFECT:
        return recipe.but(f"{alone}, which leaves nothing to tune for", transfer="head")
    return recipe.but(f"{alone}; tuning the later stages usually adds a few points", transfer="partial")


def _transferred(count: int, survey: Survey, asked: Mapping[str, Any]) -> Recipe:
    model, transfer = asked.get("model", BACKBONE), asked.get("transfer", "partial")
    usual = nets.describe(model).size
    size, why = _size(survey, asked, side=int(np.clip(3 * _side(survey), usual * 3 / 7, usual)))
    epochs = int(np.clip(round(8 * (1000 / count) ** 0.4), 3, 20))
    return Recipe(
        model=model,
        size=size,
        fit="stretch",
        transfer=transfer,
        frozen=3,
        keep_statistics=True,
        epochs=epochs,
        batch=32,
        loss="cross-entropy",
        lr=2e-4,
        dropout=0.2,
        label_smoothing=0.0 if transfer == "head" else 0.1,
        augmentation=_PHOTOS,
        views=None if "minutes" in asked else 4,
        reasons={"model": "pretrained on ImageNet, with the best features for its cost", "size": why},
    )


def _from_scratch(count: int, survey: Survey, asked: Mapping[str, Any]) -> Recipe:
    description = nets.describe(asked["model"]) if "model" in asked else None
    if description is None or description.kind == "line":
        side = min(_side(survey), TINY if description is None else 224)
    else:
        side = int(np.clip(_side(survey), min(description.size, 96), description.size))
    size, why = _size(survey, asked, side)
    small = max(size) <= TINY
    return Recipe(
        model=asked.get("model") or _small_network(size),
        size=size,
        fit="stretch",
        transfer="none",
        epochs=int(np.clip(round(8 * (60_000 / count) ** 0.4), 8, 60)),
        batch=128 if small and count >= PLENTY else 32,
        loss="cross-entropy",
        lr=3e-3,
        weight_decay=0.05,
        warmup=0.2,
        schedule="linear",
        label_smoothing=0.1,
        augmentation=Augmentation(mirror=True, shift=0.04) if small else _PHOTOS,
        reasons={"model": "small, to suit the pictures and learn quickly from scratch", "size": why},
    )


def _small_network(size: tuple[int, int]) -> str:
    """A line of 3x3 layers that halves the picture until at most 8 cells are left a side."""
    widths = [32]
    while min(size) >> (len(widths) - 1) > 8 and len(widths) < 6:
        widths.append(min(2 * widths[-1], 256))
    blocks = [f"conv {width} 3x3 same, bn, relu" for width in widths]
    stages = [blocks[0], *(f"maxpool 2, {block}, {block}" for block in blocks[1:] or blocks)]
    return ", ".join([*stages, "gap"])


def _side(survey: Survey) -> int:
    return round(math.sqrt(survey.height * survey.width))


def _size(survey: Survey, asked: Mapping[str, Any], side: int) -> tuple[tuple[int, int], str]:
    if "size" in asked:
        return (asked["size"], asked["size"]), ""
    if side > TINY:
        side = 32 * round(side / 32) if side % 32 and side < 224 else side
    return (side, side), f"the pictures are about {survey.width}x{survey.height}"
