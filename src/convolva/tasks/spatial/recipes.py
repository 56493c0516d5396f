"""The part of a recipe that these tasks share, and the measurements of the data that they choose the rest from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from convolva.data.images import UnreadableImage, read_header
from convolva.data.instances import box_table
from convolva.data.records import counted
from convolva.errors import InputError
from convolva.tasks.choices import Choices, backbone, is_large
from convolva.tasks.recipe import Recipe

if TYPE_CHECKING:
    from convolva.data.augment import Augmentation
    from convolva.data.records import Dataset, Sample
    from convolva.tasks.options import Options
    from convolva.tasks.spatial.cells import Size

STEP = 32  # the input's sides are multiples of the coarsest stride, so that each level halves exactly
LARGEST = 1024  # pixels a side, unless the user asks for more
_MEASURED = 400  # images
REUSES, MOST_VIEWS = 11, 16  # a head sees each cached view of an image about so often
HEAD_EFFORT = 1.5  # a head's steps alone are cheap, and it gains from more
MANY = 2000  # images, which a small backbone is fine-tuned on sooner than the large one's maps are cached


@dataclass(frozen=True)
class LabelSizes:
    """Labelled images spread over the data, with their widths and heights."""

    samples: Sequence[Sample]
    sizes: np.ndarray

    @classmethod
    def of(cls, dataset: Dataset) -> LabelSizes:
        """Of the images that have a box or a point to learn from, whichever the data's kind is."""
        labelled = [one for one in dataset.samples if (one.subject.points if dataset.kind == "points" else one.classes)]
        sizes = {}
        for sample in labelled[:: math.ceil(len(labelled) / _MEASURED) or 1]:
            with suppress(UnreadableImage):  # it is named when the images are decoded
                header = read_header(sample.image)
                sizes[sample] = header.width, header.height
        if not sizes:
            raise InputError(f"{dataset.source} has no readable training image with {dataset.kind}. Label some.")
        return cls(list(sizes), np.array(list(sizes.values())))

    def objects(self) -> tuple[np.ndarray, np.ndarray]:
        """The class of each box, and its width and height as shares of its image's longer side."""
        images = zip(self.samples, self.sizes.max(1), strict=True)
        boxes = np.concatenate([box_table(one.objects) / side for one, side in images])
        return np.array([label for one in self.samples for label in one.classes]), boxes[:, 2:] - boxes[:, :2]

    def longer_side(self, needed: float, least: int, most: int, enlargement: float = 1.0) -> int:
        """As near to `needed` as the limits allow. Images gain from being enlarged, but only up to a point."""
        own = float(np.median(self.sizes.max(1)))
        side = min(max(needed, min(least, own), 4 * STEP), most, max(2 * own, 4 * STEP))
        return multiple(max(side, min(side * enlargement, own, LARGEST)))

    def shape(self, longer: int) -> Size:
        """The smallest input with this longer side in which nearly all the images are as large as they can be."""
        width, height = np.percentile(self.sizes / self.sizes.max(1, keepdims=True), 85, axis=0)
        longer = max(2 * STEP, multiple(longer))
        # Rounded up, unless that would be almost all padding.
        sides = (STEP * math.ceil(longer * side / max(width, height) / STEP - 0.05) for side in (height, width))
        rows, columns = (max(2 * STEP, side) for side in sides)
        return rows, columns


def large_size(sizes: np.ndarray, labels: np.ndarray) -> float:
    """What a model has to span. A few large objects count if they are a class, or have half of the objects' area."""
    by_class = (np.percentile(sizes[labels == label], 75) for label in set(labels))
    by_area = np.quantile(sizes, 0.5, weights=sizes**2, method="inverted_cdf")
    return float(max(np.percentile(sizes, 95), *by_class, by_area))


def backbone_for(dataset: Dataset, small: str, options: Options, choices: Choices) -> str:
    return backbone(small, options, choices if len(dataset.samples) <= MANY else Choices())


def wants_standardising(recipe: Recipe) -> bool:
    """Whether the head has to take the backbone's maps at whatever scale they come."""
    return recipe.transfer == "head" or is_large(recipe.model)


def starting_recipe(
    dataset: Dataset,
    options: Options,
    *,
    model: str,
    size: Size,
    effort: float,
    loss: str,
    augmentation: Augmentation,
    crops: int = 0,
) -> Recipe:
    """A head on cached features, and then fine-tuning, unless the backbone is the large one.

    A run has `effort / sqrt(images)` epochs: more images take longer, but each needs to be seen less often.
    With tiles, each of an image's `crops` counts as an image.
    """
    images, count, scratch = len(dataset.samples), len(dataset.samples) * (crops or 1), options.transfer == "none"
    frozen = options.transfer == "head" or (is_large(model) and not options.transfer)
    usual = min(max(round(effort * (HEAD_EFFORT if frozen else 1) / math.sqrt(count)), 10), 300) * (3 if scratch else 1)
    epochs = options.epochs or usual
    recipe = Recipe(
        model=model,
        size=size,
        fit="letterbox",
        crops=crops,
        transfer="partial",
        frozen=2,
        epochs=epochs,
        usual_epochs=usual,
        batch=4 if count < 500 else 8 if count < 4000 else 16,
        loss=options.loss or loss,
        lr=2e-3,
        backbone_lr=1.0 if scratch else 0.4,
        weight_decay=0.05,
        clip=10.0,
        ema=0.15,
        augmentation=augmentation,
        validation=min(0.2, max(0.1, 10 / images)),
        validate_every=1 if options.minutes is not None else math.ceil(epochs / (4 if count < 200 or frozen else 8)),
        reasons={"epochs": f"for {counted(images, 'image')}", "transfer": "edges and textures are learned already"},
    )
    if frozen:
        recipe = recipe.but("fine-tuning this network would take many times as long", transfer="head")
        views = min(max(round(usual / REUSES), 1), MOST_VIEWS)
        recipe = replace(recipe, views=views, lr=6e-3, backbone_lr=0.1)
    elif not scratch and epochs >= 12 and not options.minutes:  # a short run has no time to spare
        recipe = replace(recipe, head_epochs=epochs // 4)
    # Dense layers on a flattened map have a wide input, on which the usual rate takes too long a step.
    return replace(recipe, lr=5e-4) if recipe.loss == "squared" and not scratch else recipe


def multiple(length: float) -> int:
    return STEP * round(length / STEP)
